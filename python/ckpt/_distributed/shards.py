"""Where this rank's part of a DTensor lies in the whole."""

import functools
import sys
from typing import Any, NamedTuple

import torch


class Placement(NamedTuple):
    """As in ckpt::Shard."""

    offset: tuple[int, ...]
    copies: int
    copy: int


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and there if any DTensor is
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return local


def refusal(tensor: Any) -> str | None:
    if any(it.is_partial() for it in tensor.placements):
        return "a DTensor with a Partial placement holds terms of a sum; redistribute it first"
    if tensor.device_mesh.get_coordinate() is None:
        return "a DTensor whose mesh leaves out this rank can't be stored"
    if _box(tensor.shape, tensor.device_mesh, tensor.placements)[0] != tuple(tensor._local_tensor.shape):
        return f"a DTensor placed as {tensor.placements} is not cut into boxes, and can't be stored"
    return None


@functools.lru_cache(maxsize=4096)
def _box(shape: torch.Size, mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local_shape, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(local_shape), tuple(offset)


def placement_of(tensor: Any) -> Placement:
    mesh, copies, copy = tensor.device_mesh, 1, 0
    for size, position, placement in zip(mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True):
        if placement.is_replicate():
            copies, copy = copies * size, copy * size + position
    # A mesh of some of the ranks has replicas beside it, and the one with rank 0 writes for them all.
    if mesh.size() < torch.distributed.get_world_size() and 0 not in mesh.mesh:
        copy = -1
    return Placement(_box(tensor.shape, mesh, tensor.placements)[1], copies, copy)
