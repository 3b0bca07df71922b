"""The state adapter for a model of Transformers 5, which also restores what save_pretrained() wrote.

That method writes some models in an older layout. For example, it splits the one tensor that holds all of a
layer's experts into a tensor for each.
"""

import re
import sys
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn

from .. import _core
from .._distributed import shards
from .._encoding.decode import Decoder
from .._encoding.nodes import entries_of
from .._types import Error
from .in_place import IS_ON_META
from .modules import ModuleState, unwrapped_name

_CONVERSIONS = "transformers.core_model_loading"


def pretrained_model_in(module: nn.Module) -> nn.Module | None:
    """Returns the model of Transformers 5 that `module` is, or wraps for DDP or torch.compile."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not hasattr(sys.modules.get(_CONVERSIONS), "revert_weight_conversion"):
        return None
    inner: nn.Module | None = module
    while inner is not None and not isinstance(inner, base):
        inner = inner._modules.get("module", inner._modules.get("_orig_mod"))
    return inner


def _fill(live: torch.Tensor, whole: torch.Tensor) -> None:
    local = shards.local_part(live.detach())
    if shards.is_sharded(live):
        offset = shards.position_of(live).offset
        whole = whole[
            tuple(slice(start, start + size) for start, size in zip(offset, local.shape, strict=True))
        ]
    local.copy_(whole)


class PretrainedState(ModuleState):
    def _as_saved(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns `weights` as save_pretrained() would write them."""
        convert = sys.modules[_CONVERSIONS].revert_weight_conversion
        return dict(convert(pretrained_model_in(self.module), weights))

    def _weights_to_convert(self, saved: Any) -> dict[str, torch.Tensor] | None:
        """Returns the live weights if `saved` holds them in save_pretrained()'s layout, and not in theirs."""
        entries = entries_of(saved) or {}
        state = self.module.state_dict(keep_vars=True)
        live = {unwrapped_name(self.module, name): it for name, it in state.items()}
        if entries.keys() <= live.keys() or not all(isinstance(it, torch.Tensor) for it in live.values()):
            return None
        blanks = {name: torch.empty(it.shape, dtype=it.dtype, device="meta") for name, it in live.items()}
        try:
            expected = self._as_saved(blanks)
        except Exception:  # Transformers can't convert this model, so the usual check lists what differs.
            return None
        # A safetensors file stores tied weights under only one of their names.
        uses = Counter(id(it) for it in live.values())
        for name in [it for it in live if it in expected and it not in entries]:
            if uses[id(live[name])] > 1:
                uses[id(live.pop(name))] -= 1
                del expected[name]
        fits = expected.keys() == entries.keys() and all(
            isinstance(it, _core.SavedTensor) and it.shape == tuple(expected[name].shape)
            for name, it in entries.items()
        )
        return live if fits else None

    def check(self, saved: Any, check: _core.Check) -> None:
        live = self._weights_to_convert(saved)
        if live is None:
            super().check(saved, check)
            return
        dtypes = {f"torch.{it.dtype}" for it in (entries_of(saved) or {}).values()}
        for name, value in live.items():
            if check.wanted(name) and value.is_meta:
                check.mismatch(name, IS_ON_META)
            elif check.wanted(name) and str(value.dtype) not in dtypes:
                check.mismatch(name, f"is {value.dtype} here, and the checkpoint has no tensor of that dtype")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        live = self._weights_to_convert(saved)
        if live is None:
            super().restore(saved, loader)
            return
        # A conversion may join several weights of a layer, so it gets a layer at a time.
        layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, value in live.items():
            prefix = re.match(r".*?\.\d+\.", name)
            layers[prefix[0] if prefix else name.rpartition(".")[0]][name] = value
        for layer in layers.values():
            if any(map(loader.wanted, layer)):
                self._restore_layer(layer, entries_of(saved) or {}, loader)

    def _restore_layer(
        self, layer: dict[str, torch.Tensor], entries: dict[Any, Any], loader: _core.Loader
    ) -> None:
        """Numbers the layer's elements and converts those numbers, which shows where each saved one belongs.

        The conversion in the other direction exists only as a part of from_pretrained().
        """
        sizes = [it.numel() for it in layer.values()]
        numbers = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64)
        numbered = zip(layer.items(), numbers.split(sizes), strict=True)
        places = self._as_saved({name: part.view(it.shape) for (name, it), part in numbered})
        # Each dtype has a buffer, and only the pages that are written take memory.
        values = {it.dtype: torch.empty(sum(sizes), dtype=it.dtype) for it in layer.values()}
        is_filled = {dtype: torch.zeros(sum(sizes), dtype=torch.bool) for dtype in values}
        for name, place in places.items():
            tensor = Decoder(loader).decode(entries.get(name))
            loader.wait()
            if tensor is not None and tensor.dtype in values and tensor.shape == place.shape:
                values[tensor.dtype][place] = tensor
                is_filled[tensor.dtype][place] = True
        for index, (name, live) in enumerate(layer.items()):
            if not is_filled[live.dtype].split(sizes)[index].all():
                raise Error(
                    "mismatch",
                    f"{name} can't be put together as {live.dtype} from what save_pretrained() wrote; load "
                    "that with from_pretrained(), save it with save_original_format=False, and import that",
                )
            if loader.wanted(name):
                _fill(live, values[live.dtype].split(sizes)[index].view(live.shape))
