"""The state adapter for a module that holds FullyShardedDataParallel (FSDP1) modules.

It stores what the module's state_dict() would hold without FSDP: the original names and whole shapes.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _core
from .._distributed import flat_shards
from .._distributed.flat_shards import Span
from .._encoding import tensors
from .._encoding.decode import Decoder
from .._encoding.encode import encode
from .._encoding.nodes import entries_of
from .._types import Tagged
from .base import State
from .in_place import describe_saved
from .modules import match_names, unwrapped_name

_BOXES_TAG = "ckpt.boxes"  # libckpt/src/pipeline/scattered.hpp describes it.


def _views(span: Span, flat: torch.Tensor, offset: int) -> list[_core.TensorView]:
    views = []
    for corner, box in span.boxes(flat, offset):
        views.append(tensors.view_of(box))
        views[-1].set_shard(span.whole.shape, corner, 1, 0 if span.is_written_here else -1)
    return views


def capture_span(name: str, span: Span, flat: torch.Tensor, offset: int) -> Any:
    """Captures this rank's range of the tensor `name`. The range begins at `flat[offset]`."""
    if dist.get_world_size() == 1 and span.stop > span.start:
        return tensors.view_of(next(span.boxes(flat, offset))[1])
    if not span.whole.numel():
        return encode(torch.empty_like(span.whole, dtype=flat.dtype, device="cpu"))
    return Tagged(_BOXES_TAG, (name, _views(span, flat, offset)))


def boxes_in(saved: Any) -> list[_core.SavedTensor] | None:
    """The tuner restores a rank's own capture, in which the boxes have not been joined."""
    return list(saved.value[1]) if isinstance(saved, Tagged) and saved.tag == _BOXES_TAG else None


def restore_span(saved: Any, span: Span, flat: torch.Tensor, offset: int, loader: _core.Loader) -> None:
    boxes = boxes_in(saved)
    for index, view in enumerate(_views(span, flat, offset)):
        loader.read_into(boxes[index] if boxes else saved, view)


class FsdpModuleState(State):
    holds_local_shards = True
    has_selectable_entries = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.spans = flat_shards.spans_of(module)
        self._spans_by_name = {self._name(name): it for it in self.spans for name in it.names}

    def _name(self, key: str) -> str:
        return flat_shards.clean_name(unwrapped_name(self.module, key))

    def _other_entries(self) -> dict[str, tuple[nn.Module, str, Any]]:
        """Returns what FSDP does not shard, each with its module and its name there.

        state_dict() can't be used for this, because FSDP's hooks would gather the parameters.
        """
        entries = {}
        for prefix, part in self.module.named_modules(remove_duplicate=False):
            own: dict[str, Any] = {}
            part._save_to_state_dict(own, "", keep_vars=True)
            for key, value in own.items():
                name = self._name(f"{prefix}.{key}" if prefix else key)
                if name not in self._spans_by_name and not flat_shards.is_flattened(value):
                    entries[name] = (part, key, value)
        return entries

    def _saved_entries(self, saved: Any) -> dict[Any, Any]:
        entries = entries_of(saved) or {}
        names = match_names(entries, [*self._spans_by_name, *self._other_entries()])
        return {name: entries[key] for key, name in names.items()}

    def parameter_names(self) -> dict[int, str]:
        """Maps the id() of each span's stand-in, and of each parameter that FSDP ignores, to its name."""
        others = {id(it[2]): name for name, it in reversed(self._other_entries().items())}
        return others | {id(it.whole): self._name(it.names[0]) for it in self.spans}

    def holds_weights(self) -> bool:
        return True

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return [*(it.shard for it in self.spans), *self.module.buffers()]

    def capture(self) -> Any:
        captured = {
            name: capture_span(self._name(it.names[0]), it, it.shard, it.offset)
            for name, it in self._spans_by_name.items()
        }
        for name, (part, key, value) in self._other_entries().items():
            captured[name] = encode(value, name)
            if key in part._buffers and isinstance(captured[name], _core.TensorView):
                captured[name].set_per_rank()
        return captured

    def check(self, saved: Any, check: _core.Check) -> None:
        if entries_of(saved) is None:
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and a module here")
            return
        entries = self._saved_entries(saved)
        live = {name: it.whole for name, it in self._spans_by_name.items()}
        live |= {name: it[2] for name, it in self._other_entries().items()}
        present = {id(it) for name, it in live.items() if name in entries and isinstance(it, torch.Tensor)}
        for name in filter(check.wanted, map(str, live | entries)):
            there, here = entries.get(name), live.get(name)
            if name not in live:
                check.mismatch(name, "is only in the checkpoint")
            elif name not in entries:
                if id(here) not in present:  # A file may hold tied weights under only one of their names.
                    check.mismatch(name, "is not in the checkpoint")
            elif isinstance(here, torch.Tensor) and not self._fits(name, there, here):
                check.mismatch(
                    name, f"is {describe_saved(there)} in the checkpoint and {tensors.describe(here)} here"
                )

    def _fits(self, name: str, saved: Any, live: torch.Tensor) -> bool:
        if name.endswith("_extra_state") or boxes_in(saved) is not None:
            return True
        if not isinstance(saved, _core.SavedTensor) or saved.shape != tuple(live.shape):
            return False
        # With mixed precision, FSDP changes the dtype of the buffers in its first forward pass.
        return name not in self._spans_by_name or tensors.same_shape_and_dtype(saved, live)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        entries = {name: it for name, it in self._saved_entries(saved).items() if loader.wanted(str(name))}
        for span in self.spans:
            flat_shards.drop_gathered(span.handle)
            if names := [it for it in map(self._name, span.names) if it in entries]:
                restore_span(entries[names[0]], span, span.shard, span.offset, loader)
        others = {name: it for name, it in self._other_entries().items() if name in entries}
        decoded = {name: Decoder(loader).decode(entries[name], it[2]) for name, it in others.items()}
        loader.wait()
        for name, (part, key, live) in others.items():
            if key == "_extra_state":
                part.set_extra_state(decoded[name])
            else:
                live.detach().copy_(decoded[name])
