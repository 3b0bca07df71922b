"""Supports the `overlap` option, in which tensors are copied while the next step runs.

A hook makes each optimizer step wait for that copy. PyTorch's version counters reveal a tensor that was
changed in some other way before it was copied, and checksums one that a kernel has written on a GPU.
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

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums the elements' bits. The sum has their own width, because a wider one would copy the tensor."""
    tensor = shards.local_part(tensor).detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)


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
        # The replay of a CUDA graph moves no version counter. The core itself compares host memory.
        sums = {path: _checksum(it) for path, it in tensors.items() if _is_on_gpu(it)}

        def changed(_keep_alive: object = storages) -> str | None:
            for (path, tensor), version in zip(tensors.items(), versions, strict=True):
                if tensor._version != version:
                    return ".".join(map(str, path))
            # All sums are started before the first is waited for.
            differs = {path: _checksum(tensors[path]) != it for path, it in sums.items()}
            return next((".".join(map(str, path)) for path, it in differs.items() if it), None)

        return changed


def hook_optimizers(core: _core.Manager) -> RemovableHandle:
    """Makes every optimizer in the process call before_update() before it steps.

    Untracked optimizers are included, because they may still update a tracked model.
    """

    def before_step(_optimizer: object, _args: object, _kwargs: object) -> None:
        # While a graph is captured nothing runs, and nothing may wait for the GPU.
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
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
