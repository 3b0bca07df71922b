"""Converts PyTorch tensors to and from the core's views.

This module imports PyTorch, so `encode` and `decode` import it only when they need it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _core
from .._cuda import handle_of
from .._distributed import shards
from .._types import Error, Tagged

_COMPRESSED_LAYOUTS = {
    "torch.sparse_csr": torch.sparse_csr,
    "torch.sparse_csc": torch.sparse_csc,
    "torch.sparse_bsr": torch.sparse_bsr,
    "torch.sparse_bsc": torch.sparse_bsc,
}
# The tags of tensors that are stored as several dense parts.
COMPOSITE_TAGS = frozenset({"torch.sparse_coo", "torch.quantized", *_COMPRESSED_LAYOUTS})


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error("unsupported", f"this PyTorch has no dtype {name!r}")
    return dtype


# Makes views of the tensors that nearly all states consist of, several times as fast as Python code can.
VIEWER = _core.Viewer(
    (torch.Tensor, torch.nn.Parameter),
    # A quantized tensor's bytes mean nothing without its scales.
    {
        it: dtype_name(it)
        for it in vars(torch).values()
        if type(it) is torch.dtype and dtype_name(it)[0] != "q"
    },
    handle_of,
)


def _constant_named(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.layout | torch.memory_format | torch.qscheme):
        raise ValueError(f"this PyTorch has no {name!r}")
    return constant


CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "torch.Size": torch.Size,
    "torch.dtype": dtype_named,
    "torch.device": torch.device,
    "torch.constant": _constant_named,
}


def encode_constant(value: Any) -> Any:
    """Encodes a value of PyTorch that is not a tensor. Returns None for any other value."""
    if isinstance(value, torch.Size):
        return Tagged("torch.Size", tuple(value))
    if isinstance(value, torch.dtype):
        return Tagged("torch.dtype", dtype_name(value))
    if isinstance(value, torch.device):
        return Tagged("torch.device", str(value))
    if isinstance(value, torch.layout | torch.memory_format | torch.qscheme):
        return Tagged("torch.constant", str(value).removeprefix("torch."))
    return str(value) if isinstance(value, torch.torch_version.TorchVersion) else None


def without_subclass(value: Any) -> Any:
    """Returns a dense tensor of a subclass as a plain tensor, for where the live one supplies the class."""
    if (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        or shards.is_sharded(value)
        or not is_viewable(value)
    ):
        return value
    return torch.Tensor._make_subclass(torch.Tensor, value)


def is_viewable(tensor: Any) -> bool:
    """Whether the core can read and write the tensor's values directly in its memory, through view_of()."""
    return (
        isinstance(tensor, torch.Tensor)
        and _why_unstorable(tensor) is None
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether elements overlap in memory, as after expand(). Such a tensor can't be written to."""
    return tensor.layout == torch.strided and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def describe(tensor: torch.Tensor) -> str:
    """Returns the dtype and shape as messages show them, such as "float32[2, 3]"."""
    tag = _tag_of(tensor)
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{f' ({tag})' if tag in COMPOSITE_TAGS else ''}"


def _tag_of(tensor: torch.Tensor) -> str:
    return "torch.quantized" if tensor.is_quantized else str(tensor.layout)


def same_shape_and_dtype(saved: _core.SavedTensor, tensor: torch.Tensor) -> bool:
    return saved.shape == tuple(tensor.shape) and saved.dtype == dtype_name(tensor.dtype)


def view_of(tensor: torch.Tensor) -> _core.TensorView:
    """Returns a view of the tensor's memory. For a DTensor, it is a view of this rank's shard."""
    if view := VIEWER.view(tensor):
        return view
    if shards.is_sharded(tensor):
        view = view_of(shards.local_part(tensor))
        view.set_shard(tensor.shape, *shards.position_of(tensor))
        return view
    device = handle_of(tensor.get_device()) if tensor.is_cuda else None
    return _core.TensorView(
        tensor, tensor.data_ptr(), dtype_name(tensor.dtype), tensor.shape, tensor.stride(), device
    )


def devices_of(tensors: Iterable[torch.Tensor]) -> list[_core.Device]:
    return [handle_of(index) for index in dict.fromkeys(it.device.index for it in tensors if it.is_cuda)]


def dense_bytes(tensor: torch.Tensor) -> int:
    """Returns the size of a dense tensor's values, and 0 for any other tensor."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
    return tensor.nbytes if is_dense else 0


def _why_unstorable(tensor: torch.Tensor) -> str | None:
    """Returns the reason why the tensor can't be stored, or None if it can."""
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(tensor):
            return "a lazy parameter has no values before the first forward pass"
        if shards.is_sharded(tensor):
            local = shards.local_part(tensor)
            cause = shards.why_unstorable(tensor) or _why_unstorable(local)
            return cause or (
                None if is_viewable(local) else "a DTensor must be dense, and on the CPU or a GPU"
            )
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"a {kind.__name__} keeps its values elsewhere, and can't be stored"
    if tensor.is_meta:
        return "a tensor on the meta device has no values"
    return "a nested tensor can't be stored" if tensor.is_nested else None


def _quantized_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _quantized_parts(tensor: torch.Tensor) -> dict[str, Any]:
    packed = encode(_quantized_bytes(tensor.clone(memory_format=torch.contiguous_format)))
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"bytes": packed, "scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "bytes": packed,
        "scale": encode(tensor.q_per_channel_scales()),
        "zero_point": encode(tensor.q_per_channel_zero_points()),
        "axis": tensor.q_per_channel_axis(),
    }


def encode(tensor: torch.Tensor) -> Any:
    if view := VIEWER.view(tensor):
        return view
    if is_viewable(tensor):
        return view_of(tensor)
    if reason := _why_unstorable(tensor):
        raise Error("invalid_argument", reason)
    tensor = tensor.detach()
    tag = _tag_of(tensor)
    if tag == "torch.strided":
        return view_of(tensor.resolve_conj().resolve_neg().cpu())
    if tag == "torch.quantized":
        parts = _quantized_parts(tensor)
    elif tag == "torch.sparse_coo":
        indices, values = encode(tensor._indices()), encode(tensor._values())
        parts = {"indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    elif tag in _COMPRESSED_LAYOUTS:
        by_rows = tag.endswith("r")
        parts = {
            "compressed_indices": encode(tensor.crow_indices() if by_rows else tensor.ccol_indices()),
            "plain_indices": encode(tensor.col_indices() if by_rows else tensor.row_indices()),
            "values": encode(tensor.values()),
        }
    else:
        raise Error("invalid_argument", f"a tensor of layout {tag} can't be stored")
    return Tagged(tag, {"shape": tuple(tensor.shape), "dtype": dtype_name(tensor.dtype), **parts})


def assemble(tag: str, parts: dict[str, Any]) -> torch.Tensor:
    """Builds a sparse or quantized tensor on the CPU. Its `parts` must have been read already."""
    shape = parts["shape"]
    if tag == "torch.sparse_coo":
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            shape,
            device="cpu",
            is_coalesced=parts["coalesced"],
            check_invariants=True,
        )
    if tag in _COMPRESSED_LAYOUTS:
        indices = (parts["compressed_indices"], parts["plain_indices"])
        return torch.sparse_compressed_tensor(
            *indices,
            parts["values"],
            shape,
            layout=_COMPRESSED_LAYOUTS[tag],
            device="cpu",
            check_invariants=True,
        )
    make: Callable[..., torch.Tensor]
    if "axis" in parts:
        make = torch._empty_per_channel_affine_quantized
        scheme = {"scales": parts["scale"], "zero_points": parts["zero_point"], "axis": parts["axis"]}
    else:
        make = torch._empty_affine_quantized
        scheme = {"scale": parts["scale"], "zero_point": parts["zero_point"]}
    tensor = make(shape, dtype=dtype_named(parts["dtype"]), device="cpu", **scheme)
    _quantized_bytes(tensor).copy_(parts["bytes"])
    return tensor
