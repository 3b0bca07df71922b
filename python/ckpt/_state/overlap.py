"""What the overlapped mode needs from PyTorch: version counters, and word of each optimizer step."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._distributed import shards

Changed = Callable[[], str | None]


class Steady:
    """The tensors that a capture has left to be copied late."""

    def __init__(self) -> None:
        self._tensors: dict[Any, weakref.ref[torch.Tensor]] = {}  # no watch() may follow

    def mark(self, prefix: tuple[Any, ...], values: Mapping[Any, Any], encoded: Mapping[Any, Any]) -> None:
        """Scalars are left out, since a scheduler may set them at any time."""
        for key, value in values.items():
            view = encoded[key]
            if type(view) is _core.TensorView and value.ndim and not value.is_inference():
                view.set_steady()
                self._tensors[*prefix, key] = weakref.ref(value)

    def watch(self) -> Changed:
        tensors = {path: it for path, held in self._tensors.items() if (it := held()) is not None}
        self._tensors = {}
        versions = [it._version for it in tensors.values()]
        # Setting .data, as Module.to() does, would free the memory under the copy.
        storages = [shards.local_part(it).untyped_storage() for it in tensors.values()]

        def changed(_held: object = storages) -> str | None:
            for (path, tensor), version in zip(tensors.items(), versions, strict=True):
                if tensor._version != version:
                    return ".".join(map(str, path))
            return None

        return changed


def hook_optimizers(core: _core.Manager) -> RemovableHandle:
    """All of them: one that is not tracked may still update a tracked model."""

    def before_step(_optimizer: object, _args: object, _kwargs: object) -> None:
        core.before_update()

    return register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
