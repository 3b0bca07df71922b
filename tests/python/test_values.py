import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from support import DEVICE, assert_same

import ckpt


def round_trip(directory, value):
    ckpt.save(directory, {"value": value}, step=1)
    return ckpt.load(directory)["value"]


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


@pytest.mark.parametrize("value", PLAIN + ARRAYS + TENSORS, ids=lambda it: type(it).__name__)
def test_a_value_comes_back_as_what_it_was(tmp_path, value):
    if isinstance(value, torch.Tensor) and not value.is_quantized:
        value = value.to(DEVICE)
    loaded = round_trip(tmp_path, value)
    assert type(loaded) is type(value)
    assert_same(loaded, value)
    for attribute in ("maxlen", "default_factory"):
        assert getattr(loaded, attribute, None) == getattr(value, attribute, None)


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(PLAIN + ARRAYS + TENSORS)
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "b.c", "", 0, -7, (1, "x"), 2.5], len(children))
    return rng.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def test_random_trees_come_back_whole(tmp_path):
    trees = [random_tree(random.Random(seed), 4) for seed in range(200)]
    assert_same(round_trip(tmp_path, trees), trees)


def test_tied_tensors_are_stored_once_and_come_back_tied(tmp_path):
    weights = torch.randn(100, 100)
    loaded = round_trip(tmp_path, [weights, weights.detach(), weights[:50]])
    assert loaded[0] is loaded[1]
    assert_same(loaded[2], weights[:50])
    assert ckpt.Store(tmp_path).find(1).tensor_bytes == 150 * 100 * 4


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


class Colour(enum.IntEnum):
    RED = 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: 0, "builtins.function"),
        (Colour.RED, "Colour"),
        (namedtuple("Point", "x")(1), "Point"),
        (torch.nn.ReLU(), "state_dict"),
        (np.array([{}]), "dtype object"),
        (np.ma.array([1]), "MaskedArray"),
        (defaultdict(lambda: 1), "defaultdict"),
        (torch.empty(2, device="meta"), "meta"),
        (torch.nn.UninitializedParameter(), "lazy"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), "NestedTensor"),
        (containing_itself(), "contains itself"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_anything_else_is_refused_with_its_path(tmp_path, value, cause):
    with pytest.raises(ckpt.Error, match=rf"^extra\.history\.1[.0]*: .*{cause}") as refusal:
        ckpt.save(tmp_path / "run", {"extra": {"history": [0, value]}}, step=1)
    assert refusal.value.code == "invalid_argument"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "forged",
    [
        ckpt.Tagged("numpy.ndarray", ("|O", (1,), b"\x01" * 8)),
        ckpt.Tagged("numpy.ndarray", ("<f8", (1000,), b"")),
        ckpt.Tagged("python.defaultdict", ("eval", {})),
        ckpt.Tagged("python.bytearray", 10**12),
        ckpt.Tagged("torch.dtype", "load"),
        ckpt.Tagged(
            "torch.sparse_coo",
            {"shape": (2,), "indices": torch.tensor([[7]]), "values": torch.ones(1), "coalesced": True},
        ),
    ],
    ids=lambda it: it.tag,
)
def test_a_tag_with_the_wrong_contents_is_an_error(tmp_path, forged):
    with pytest.raises(ckpt.Error) as refusal:
        round_trip(tmp_path, forged)
    assert refusal.value.code == "unsupported"
