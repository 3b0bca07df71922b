"""Finds what Module.to_empty() has undone and no checkpoint restores: ties, and non-persistent buffers.

to_empty() leaves no mark on a module, so uninitialized memory is recognized by its contents.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from .. import _core
from .._distributed import shards
from .._encoding import tensors

_LAYERS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.modules.conv._ConvNd)
_SAMPLED_VALUES, _SAMPLED_LAYERS = 4096, 64


def _sample(tensor: torch.Tensor) -> torch.Tensor | None:
    if not tensors.is_viewable(tensor):
        return None
    local = shards.local_part(tensor).detach()
    return local.view(-1)[:_SAMPLED_VALUES].cpu() if local.numel() and local.is_contiguous() else None


def _is_garbage(values: torch.Tensor) -> bool:
    """Whether the values look uninitialized. Leftover pointers and sizes read as tiny or huge numbers."""
    if values.dtype == torch.bool:
        return bool((values.view(torch.uint8) > 1).any())
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_floating_point():
        return values.dtype in (torch.int32, torch.int64) and bool((values.double().abs() > 2**30).any())
    if values.itemsize == 1:
        return False
    size, limits = values.double().abs(), torch.finfo(values.dtype)
    is_tiny = (size > 0) & (size < max(limits.tiny, 1e-36))
    is_huge = (size > 1e20) & (size < limits.max)  # A mask may hold the largest number, or infinity.
    return bool((size.isnan() | is_tiny | is_huge).any())


def _is_unwritten(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version == 0


def _names(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _memory_of(tensor: torch.Tensor) -> int:
    return shards.local_part(tensor).data_ptr() if tensors.is_viewable(tensor) else id(tensor)


def untied_names(saved: Mapping[Any, Any], live: Mapping[str, Any]) -> list[str]:
    """Returns the pairs of parameters that are one tensor in `saved`, and two in `live`."""
    first: dict[int, str] = {}
    pairs = []
    for name, entry in saved.items():
        if isinstance(entry, _core.SavedTensor) and isinstance(live.get(name), nn.Parameter):
            other = first.setdefault(entry.id, name)
            if other != name and _memory_of(live[other]) != _memory_of(live[name]):
                pairs.append(f"{name} and {other}")
    return pairs


class EmptiedModule:
    """Looks at a module's weights before they are first restored, and at its buffers afterwards."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._has_blank_weights = self._has_new_weights = False
        if not self._buffers():
            return
        layers = islice((it for it in module.modules() if isinstance(it, _LAYERS)), _SAMPLED_LAYERS)
        weights = [it for layer in layers if (it := layer._parameters.get("weight")) is not None]
        weights = weights or list(islice(module.parameters(), _SAMPLED_LAYERS))
        samples = [it for it in map(_sample, weights) if it is not None]
        zeros = sum(not it.count_nonzero() for it in samples if it.itemsize > 1)
        self._has_blank_weights = any(map(_is_garbage, samples)) or 2 * zeros > len(samples)
        # A layer initializes its weights in place. Weights that were never written have been replaced since.
        self._has_new_weights = any(_is_unwritten(it) for it in weights if tensors.is_viewable(it))

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, module in self._module.named_modules()
            for name in sorted(module._non_persistent_buffers_set)
            if (buffer := module._buffers.get(name)) is not None
        }

    def _blank_buffers(self, is_untied: bool) -> list[str]:
        buffers = self._buffers()
        blank = [name for name, it in buffers.items() if it.is_meta]
        if not (self._has_blank_weights or self._has_new_weights or is_untied):
            return blank
        samples = {name: it for name, buffer in buffers.items() if (it := _sample(buffer)) is not None}
        if not (self._has_blank_weights or is_untied):
            # A copied model has new weights too, and a mask or a table of primes may look like garbage.
            return blank + [name for name, it in samples.items() if it.itemsize > 1 and it.isnan().any()]
        garbage = [name for name, it in samples.items() if _is_garbage(it)]
        unwritten = [name for name in samples if _is_unwritten(buffers[name])]
        # Fresh memory is all zeros, but so are some buffers. If another has real values, all were recomputed.
        is_all_zero = not any(it.view(torch.uint8).any() for it in samples.values())
        is_untouched = self._has_blank_weights and (bool(garbage) or is_all_zero)
        return blank + [name for name in samples if name in garbage or (is_untouched and name in unwritten)]

    def warnings(self, untied: list[str]) -> list[str]:
        found = []
        if untied:
            found.append(
                f"{_names(untied)} are tied in the checkpoint but not here, and will train apart; to_empty() "
                "unties weights, so tie them again before you create the optimizer"
            )
        if blank := self._blank_buffers(bool(untied)):
            found.append(
                f"the non-persistent buffers {_names(blank)} seem to be uninitialized, as after "
                "to_empty(); no checkpoint holds them, so compute them again"
            )
        return found
