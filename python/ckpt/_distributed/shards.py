"""Finds where this rank's shard of a DTensor lies in the whole tensor."""

import functools
import sys
from typing import Any, NamedTuple

import torch


class ShardPosition(NamedTuple):
    """The fields of ckpt::Shard (ckpt/value.hpp) that differ between ranks."""

    offset: tuple[int, ...]
    copies: int  # how many ranks hold this same shard
    copy: int  # this rank's index among them; negative if this rank leaves the writing to the others


def is_sharded(tensor: Any) -> bool:
    # This module is slow to import, and no DTensor can exist unless it has been imported already.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return local


def why_unstorable(tensor: Any) -> str | None:
    """Returns the reason why the DTensor can't be stored, or None if it can."""
    if any(it.is_partial() for it in tensor.placements):
        return "a DTensor with a Partial placement has not been reduced yet; redistribute it first"
    if tensor.device_mesh.get_coordinate() is None:
        return "a DTensor whose mesh leaves out this rank can't be stored"
    if _local_shape_and_offset(tensor.shape, tensor.device_mesh, tensor.placements)[0] != tuple(
        tensor._local_tensor.shape
    ):
        return (
            f"a DTensor placed as {tensor.placements} can't be stored: its shards are not contiguous blocks"
        )
    return None


@functools.lru_cache(maxsize=4096)
def _local_shape_and_offset(
    shape: torch.Size, mesh: Any, placements: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local_shape, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(local_shape), tuple(offset)


def position_of(tensor: Any) -> ShardPosition:
    mesh, copies, copy = tensor.device_mesh, 1, 0
    for size, position, placement in zip(mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True):
        if placement.is_replicate():
            copies, copy = copies * size, copy * size + position
    # A mesh that covers only some ranks is taken to be one of several replicas. The mesh that contains rank 0
    # writes for all of them.
    if mesh.size() < torch.distributed.get_world_size() and 0 not in mesh.mesh:
        copy = -1
    return ShardPosition(_local_shape_and_offset(tensor.shape, mesh, tensor.placements)[1], copies, copy)
