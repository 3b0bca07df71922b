"""Finds each parameter's elements in the flat shards of FullyShardedDataParallel (FSDP1).

FSDP's own sharded state dict gathers every parameter before it cuts it again. That takes collectives and
GPU memory, which a save on one rank or near the memory limit can't have. So this reads FSDP's private
bookkeeping, and views the shards where they lie.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .._types import Error

# The offset and the shape of a box.
Box = tuple[tuple[int, ...], tuple[int, ...]]


def fsdp_modules(module: nn.Module) -> dict[str, Any]:
    # This package is slow to import, and no such module can exist unless it has been imported already.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return {
        name: it
        for name, it in module.named_modules()
        if fsdp and isinstance(it, fsdp.FullyShardedDataParallel)
    }


def is_flattened(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def clean_name(name: str) -> str:
    """Removes the parts that FSDP and activation checkpointing add to a name."""
    return name.replace("_fsdp_wrapped_module.", "").replace("_checkpoint_wrapped_module.", "")


def boxes_of_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cuts a range of a row-major tensor's elements into boxes, in the order of the elements."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if rows := 0 if within else (stop - start) // row:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(within + stop - start, row)
            for offset, size in boxes_of_range(shape[1:], within, end):
                yield (index, *offset), (1, *size)
            start += end - within


class Span(NamedTuple):
    """The range of one original parameter's elements that this rank holds. It may be empty."""

    names: list[str]  # A tied parameter has several.
    whole: torch.Tensor  # A stand-in on the meta device, with the parameter's shape and memory layout.
    start: int
    stop: int
    offset: int  # Where the range begins in the rank's flat shard.
    original: torch.Tensor | None  # With use_orig_params, the parameter that optimizers see.
    handle: Any

    @property
    def shard(self) -> torch.Tensor:
        flat = self.handle.flat_param
        # The first forward pass sets _local_shard, and from then on `flat` may be the gathered parameters.
        shard: torch.Tensor = getattr(flat, "_local_shard", flat).detach()
        return shard

    @property
    def is_written_here(self) -> bool:
        """With several replicas of the shards, the one that includes rank 0 writes for all of them."""
        if not self.handle.uses_sharded_strategy:
            return dist.get_rank() == 0
        return 0 in dist.get_process_group_ranks(self.handle.process_group)

    def boxes(self, flat: torch.Tensor, offset: int) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
        """Views the range, which begins at `flat[offset]`, as boxes. Yields each with its offset."""
        if flat.ndim > 1:  # Without sharding, an original parameter's state has its whole shape.
            yield (0,) * flat.ndim, flat.detach()
            return
        # FSDP flattens a parameter in the order of its memory, which for channels_last is not row-major.
        order = sorted(range(self.whole.ndim), key=lambda it: -self.whole.stride()[it])
        inverse = [order.index(it) for it in range(self.whole.ndim)]
        for corner, size in boxes_of_range(tuple(self.whole.permute(order).shape), self.start, self.stop):
            box = flat.detach().view(-1).narrow(0, offset, math.prod(size)).view(size)
            yield tuple(corner[it] for it in inverse), box.permute(inverse)
            offset += box.numel()


def _spans_of_handle(handle: Any, prefix: str) -> Iterator[Span]:
    flat = handle.flat_param
    if any(it is not None for it in flat._param_extensions):
        raise Error("unsupported", "FSDP1 over tensor parallelism can't be tracked; use fully_shard")
    for index, (shape, place) in enumerate(zip(flat._shapes, flat._shard_param_infos, strict=True)):
        name, module, _ = flat._param_infos[index]
        tied = [
            ".".join(filter(None, (it.module_name, it.param_name)))
            for it in flat._shared_param_infos
            if it.prim_module is module and it.prim_param_name == name
        ]
        whole = torch.empty(shape, dtype=flat.dtype, device="meta")
        if hasattr(flat, "_contiguities") and not flat._contiguities[index]:
            whole = whole.as_strided(shape, flat._strides[index])
        start = place.intra_param_start_idx or 0
        yield Span(
            [clean_name(prefix + it) for it in (flat._fqns[index], *tied)],
            whole,
            start,
            start + (place.numel_in_shard or 0),
            place.offset_in_shard or 0,
            flat._params[index] if flat._params else None,
            handle,
        )


def spans_of(module: nn.Module) -> list[Span]:
    return [
        span
        for name, it in fsdp_modules(module).items()
        if it._handle is not None
        for span in _spans_of_handle(it._handle, f"{name}." if name else "")
    ]


def drop_gathered(handle: Any) -> None:
    """Frees parameters that an evaluation left gathered. The next pass would use them, and not the shards."""
    if (
        hasattr(handle.flat_param, "_local_shard")
        and handle.uses_sharded_strategy
        and not handle.needs_unshard()
    ):
        handle.reshard(free_unsharded_flat_param=True)
