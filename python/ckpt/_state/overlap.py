"""Supports the `overlap` option, in which tensors are copied while the next step runs.

A hook makes each optimizer step wait for that copy. PyTorch's version counters reveal a tensor that was
changed in some other way before it was copied.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._distributed import shards

# A function that returns the path of a tensor that has changed since it was captured, or None.
FindChanged = Callable[[], str | None]


class SteadyTensors:
    """The tensors of the last capture that may be copied late.

    The core calls a tensor "steady" if it changes only between before_update() and after_step().
    """

    def __init__(self) -> None:
        # The references are weak because a capture is not always followed by watch(), which clears them.
        self._tensors: dict[Any, weakref.ref[torch.Tensor]] = {}

    def mark(self, prefix: tuple[Any, ...], values: Mapping[Any, Any], encoded: Mapping[Any, Any]) -> None:
        """Marks the tensors in `values` as steady, except scalars, which a scheduler may set at any time."""
        for key, value in values.items():
            view = encoded[key]
            if type(view) is _core.TensorView and value.ndim and not value.is_inference():
                view.set_steady()
                self._tensors[*prefix, key] = weakref.ref(value)

    def watch(self) -> FindChanged:
        tensors = {path: it for path, reference in self._tensors.items() if (it := reference()) is not None}
        self._tensors = {}
        versions = [it._version for it in tensors.values()]
        # The returned function keeps the storages alive. Otherwise an assignment to .data, as in Module.to(),
        # would free the memory while it is being copied.
        storages = [shards.local_part(it).untyped_storage() for it in tensors.values()]

        def changed(_keep_alive: object = storages) -> str | None:
            for (path, tensor), version in zip(tensors.items(), versions, strict=True):
                if tensor._version != version:
                    return ".".join(map(str, path))
            return None

        return changed


def hook_optimizers(core: _core.Manager) -> RemovableHandle:
    """Makes every optimizer in the process call before_update() before it steps.

    Untracked optimizers are included, because they may still update a tracked model.
    """

    def before_step(_optimizer: object, _args: object, _kwargs: object) -> None:
        core.before_update()

    return register_optimizer_step_pre_hook(torch.compiler.disable(before_step))


def hook_mode_switches(thing: object, core: _core.Manager) -> Callable[[], None]:
    """Makes a schedule-free optimizer's eval() and train() wait for the copy, since they change the weights.

    Returns a function that removes the hooks.
    """
    is_optimizer = hasattr(thing, "param_groups") and hasattr(thing, "__dict__")
    names = [it for it in ("eval", "train") if is_optimizer and hasattr(type(thing), it)]
    owner = weakref.ref(thing) if names else lambda: None

    def switch(name: str, *args: Any, **kwargs: Any) -> Any:
        core.before_update()
        return getattr(type(owner()), name)(owner(), *args, **kwargs)

    def remove() -> None:
        for name in names:
            getattr(owner(), "__dict__", {}).pop(name, None)

    for name in names:
        vars(thing)[name] = functools.partial(switch, name)
    return remove
