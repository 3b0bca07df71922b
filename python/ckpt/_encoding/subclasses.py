"""Takes apart and rebuilds the tensors that have more to them than their values.

This module imports PyTorch, so `encode` and `decode` import it only when they need it.
"""

from typing import Any

import numpy as np
import torch

from .._distributed import shards
from . import tensors
from .objects import attributes_of, set_attributes


def is_wrapper(tensor: Any) -> bool:
    """Whether this is a tensor subclass that keeps its values in inner tensors, and not a DTensor."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        and not (shards.is_sharded(tensor) or tensor.is_nested or tensor.is_meta)
    )


def take_apart(tensor: Any) -> dict[str, Any]:
    """Returns the fields of a wrapper: its inner tensors, or without __tensor_flatten__ its attributes."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return {"tensors": {name: getattr(tensor, name) for name in names}, "context": context}
    fields: dict[str, Any] = {"attributes": attributes_of(tensor)}
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        if tensor.data_ptr():
            fields["data"] = torch.Tensor._make_subclass(torch.Tensor, tensor)
    return fields


def outline_of(tensor: torch.Tensor) -> dict[str, Any]:
    dtype = tensors.dtype_name(tensor.dtype)
    return {"shape": tuple(tensor.shape), "stride": tuple(tensor.stride()), "dtype": dtype}


def is_unchanged(saved: Any, live: Any) -> bool:
    """Whether decoded fields are those of the live wrapper, because its own inner tensors were read into."""
    if saved is live:
        return True
    if type(saved) is not type(live) or isinstance(live, torch.Tensor | np.ndarray):
        return False
    if isinstance(live, dict):
        return saved.keys() == live.keys() and all(is_unchanged(saved[key], it) for key, it in live.items())
    if isinstance(live, list | tuple):
        return len(saved) == len(live) and all(map(is_unchanged, saved, live))
    return (saved == live) is True


def rebuild(kind: Any, fields: dict[str, Any]) -> torch.Tensor:
    """Builds a wrapper. Its inner tensors must have been read already."""
    if not issubclass(kind, torch.Tensor):
        raise TypeError("it is no subclass of torch.Tensor")
    shape, stride = torch.Size(fields["shape"]), fields["stride"]
    tensor: torch.Tensor
    if "tensors" in fields:
        tensor = kind.__tensor_unflatten__(fields["tensors"], fields["context"], shape, stride)
        return tensor
    if "data" in fields:
        tensor = torch.Tensor._make_subclass(kind, fields["data"])
    else:
        inner = [it.device for it in fields["attributes"].values() if isinstance(it, torch.Tensor)]
        dtype, device = tensors.dtype_named(fields["dtype"]), inner[0] if inner else torch.device("cpu")
        tensor = torch.Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)
    set_attributes(tensor, fields["attributes"])
    return tensor


def details_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns what a dense tensor would lose if only its values were stored.

    Strides matter because PyTorch chooses kernels by them, and two kernels may round differently.
    """
    details: dict[str, Any] = {}
    if not (
        shards.is_sharded(tensor) or tensor.is_contiguous() or _may_overlap(tensor.shape, tensor.stride())
    ):
        details["stride"] = tuple(tensor.stride())
    if tensor.requires_grad and tensor.is_leaf:
        details["requires_grad"] = True
    if type(tensor) is torch.nn.Parameter:
        details["parameter"] = True
    return details


def _may_overlap(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    end = 1
    for step, size in sorted(zip(stride, shape, strict=True)):
        if size > 1 and step < end:
            return True
        end += step * (size - 1)
    return False


def empty_strided(shape: tuple[int, ...], stride: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    if _may_overlap(shape, stride):
        raise ValueError("its elements overlap")
    return torch.empty_strided(shape, stride, dtype=like.dtype, device=like.device)


def with_details(data: torch.Tensor, kind: Any, fields: dict[str, Any]) -> torch.Tensor:
    """Returns a tensor with the memory of `data`, of the saved class if `kind` is given."""
    requires_grad = bool(fields.get("requires_grad"))
    if kind is not None:
        tensor: torch.Tensor = torch.Tensor._make_subclass(kind, data, requires_grad)
        return tensor
    if fields.get("parameter"):
        return torch.nn.Parameter(data, requires_grad)
    return data.requires_grad_() if requires_grad else data


def layout_of_shards(tensor: Any) -> dict[str, Any]:
    """Describes how a DTensor is divided, so that a restore can tell whether each rank's part still fits."""
    placements = [getattr(it, "dim", None) for it in tensor.placements]
    mesh, ranks = tuple(tensor.device_mesh.shape), torch.distributed.get_world_size()
    return {"shape": tuple(tensor.shape), "ranks": ranks, "mesh": mesh, "dims": placements}


def why_shards_differ(saved: dict[str, Any], live: Any) -> str | None:
    """Returns the reason why a saved part of a sharded wrapper is not this rank's part of `live`, or None."""
    if shards.is_sharded(live) and all(saved.get(key) == it for key, it in layout_of_shards(live).items()):
        return None
    return (
        f"is a tensor subclass in shards, which fits only a DTensor of shape {list(saved.get('shape', ()))} "
        f"that is divided in the same way over a mesh of {list(saved.get('mesh', ()))} ranks"
    )


def is_evenly_sharded(tensor: Any) -> bool:
    copies = shards.position_of(tensor).copies
    return bool(shards.local_part(tensor).numel() * tensor.device_mesh.size() == tensor.numel() * copies)


def as_shard(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Returns a DTensor that is divided as `like` is, with `local` as this rank's part."""
    spec = like._spec
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    # DTensor.from_local() would make a view of `local`, and a subclass may lose some of its fields in a view.
    tensor: torch.Tensor = type(like)(
        local, type(spec)(spec.mesh, spec.placements, meta), requires_grad=False
    )
    return tensor
