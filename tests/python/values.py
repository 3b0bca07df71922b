"""Something of every kind that a state may hold."""

from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import torch

import ckpt

MATRIX = torch.tensor([[0.0, 1.5, 0, 0], [2, 0, 0, -3], [0, 0, 0, 0], [0, 4, 0, 5]])
PLAIN = [
    *(None, True, 0, -(2**63), 2**63, -(2**200), 0.1, -0.0, float("nan"), float("inf"), 1 - 2j),
    *("", "é\0\U0001f600", "\udc80", b"\0\xff", bytearray(b"ab"), range(1, 9, 2)),
    *((), (1, (2, [3])), {1: "a", "1": "b"}, {(1, 2): 3, None: 4, 0.5: 5, True: 6, 2**70: 7}),
    *({1, "a", (2, 3)}, frozenset({4}), Counter({30: 1, 80: 2}), OrderedDict(b=1, a=2)),
    *(defaultdict(list, a=[1]), deque([1, 2], maxlen=5)),
    *(Path("a b/ü"), PurePosixPath("/x"), PureWindowsPath("C:/x"), ckpt.Tagged("my.Type", [1])),
    *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), np.dtype("float32")),
    *(np.float32(0.1), np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("é"), np.str_("")),
    *(np.datetime64("2026-01-02"), np.uint64(2**64 - 1)),
]
ARRAYS = [
    *(np.arange(6.0).reshape(2, 3).T, np.arange(5)[::-1], np.array(3), np.zeros((0, 2), np.uint32)),
    *(np.array(["a", "bcd"]), np.arange(3, dtype=">i4"), np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")])),
    *(np.array([(1, 2.5)] * 3, [("a", "i1"), ("b", "f8")])["b"], np.broadcast_to(np.arange(2), (3, 2))),
]
TENSORS = [
    *(MATRIX.T, MATRIX[1:, ::2], torch.tensor(3), torch.empty(0, 2), torch.ones(1).expand(3, 2)),
    *(torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag, MATRIX > 0),
    *(MATRIX.to(it) for it in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int16)),
    torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    *(MATRIX.to_sparse(), torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)),
    *(MATRIX.to_sparse_csr(), MATRIX.to_sparse_csc(), MATRIX.to_sparse_bsr(2), MATRIX.to_sparse_bsc(2)),
    torch.quantize_per_tensor(MATRIX, 0.1, 3, torch.qint8),
    torch.quantize_per_channel(MATRIX, torch.arange(1.0, 5), torch.arange(4), 0, torch.quint8),
]
