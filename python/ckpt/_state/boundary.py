"""Notices what happens to the weights and gradients between two calls of the Manager.

It goes by PyTorch's version counters, and by samples of the values, because a change through `.data` or by a
fused kernel moves no counter. Taking a sample does not wait for a GPU; only comparing it does.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from .._distributed import shards
from .._encoding.tensors import VIEWER
from .base import tensors_in
from .outline import ModuleCache

_SAMPLE_SIZE = 64


def _values_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Returns this rank's values, or None if they can't be read directly."""
    local = None if tensor is None else shards.local_part(tensor)
    if local is None or type(local) not in (torch.Tensor, nn.Parameter) or local.layout != torch.strided:
        return None
    if local.is_meta or local.is_quantized or local.is_nested or not local.numel():
        return None
    # FSDP frees the memory of a gathered parameter, and keeps the tensor.
    return local.detach() if local.untyped_storage().nbytes() else None


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _Sample:
    """A few of a tensor's values, to compare with later ones."""

    def __init__(self, get: Callable[[], torch.Tensor | None]) -> None:
        self._get = get
        self._form, self._values = self._take()

    def _take(self) -> tuple[Any, torch.Tensor | int | None]:
        """Returns the tensor's form, and the values or a checksum of them."""
        tensor = self._get()
        if (digest := VIEWER.sample(tensor, _SAMPLE_SIZE)) is not None:
            return digest
        if (values := _values_of(tensor)) is None:
            return None, None
        row = values.view(-1) if values.is_contiguous() else values[(0,) * (values.ndim - 1)]
        sample = row[:: row.numel() // _SAMPLE_SIZE | 1].clone(memory_format=torch.contiguous_format)
        return (values.shape, values.dtype, values.device), sample

    def has_changed(self) -> bool:
        form, values = self._take()
        if values is None or self._values is None or form != self._form:
            return False  # FSDP has gathered or cut the tensor, which says nothing about its values.
        if isinstance(values, int) or isinstance(self._values, int):
            return bool(values != self._values)
        return not torch.equal(values.view(torch.uint8), self._values.view(torch.uint8))


def _is_accumulated(gradient: torch.Tensor | None) -> bool:
    """A gradient that is not finite belongs to a step that a GradScaler has skipped."""
    if gradient is not None and gradient.is_sparse:
        gradient = gradient._values()
    values = _values_of(gradient)
    return values is not None and bool(values.any()) and bool(values.isfinite().all())


class Boundary:
    """The tracked weights and their gradients, as they were at the last mark."""

    def __init__(self) -> None:
        self._things: list[Any] = []
        self._walks: list[ModuleCache[list[nn.Module]]] = []
        self._weights: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._samples: list[_Sample] = []
        self._buffers: list[_Sample] = []
        # The ids of the modules that no optimizer trains, and of their weights.
        self._untrained: set[int] = set()
        self._trained_samples: list[_Sample] = []
        # A weight whose gradient the last step has left in place, that gradient, and a sample of it.
        self._gradient: tuple[torch.Tensor, weakref.ref[Any], _Sample] | None = None

    def watch(self, thing: Any) -> None:
        self._things.append(thing)
        if isinstance(thing, nn.Module):
            self._walks.append(ModuleCache(thing, list))
        self._weights, self._versions = [], []

    def _modules(self) -> Iterator[nn.Module]:
        return (it for walk in self._walks for it in walk.get())

    def _find_weights(self) -> list[torch.Tensor]:
        found: list[Any] = [it for module in self._modules() for it in module._parameters.values()]
        for thing in self._things:
            if isinstance(thing, torch.optim.Optimizer):
                found += [it for group in thing.param_groups for it in group["params"]]
            else:
                found += [it for it in tensors_in(thing) if it.requires_grad and it.is_leaf]
        found = found or [it for it in self._things if isinstance(it, torch.Tensor)]
        unique = {id(it): it for it in found if it is not None}.values()
        return [it for it in unique if not nn.parameter.is_lazy(it) and not it.is_inference()]

    def _find_untrained(self) -> set[int]:
        """Finds the parts of a moving average or a teacher that is tracked beside the trained model."""
        optimizers = (it for it in self._things if isinstance(it, torch.optim.Optimizer))
        trained = {id(it) for one in optimizers for group in one.param_groups for it in group["params"]}
        modules = [it for it in self._things if isinstance(it, nn.Module)]
        others = [it for it in modules if trained.isdisjoint(map(id, it.parameters()))]
        if len(others) == len(modules):  # The optimizer has copies of the weights, or there is none.
            return set()
        return {id(it) for module in others for it in (*module.parameters(), *module.modules())}

    def mark_weights(self, is_saved: bool) -> None:
        """Marks the weights. This runs at every step, so it samples all of them only if they were saved."""
        if is_saved or not self._weights:
            self._untrained = self._find_untrained()
            # An unsaved step samples the first weight, so that must be a trained one.
            self._weights = sorted(self._find_weights(), key=lambda it: id(it) in self._untrained)
        self._versions = [it._version for it in self._weights]
        sampled = self._weights
        if not is_saved:
            trained = (it for it in reversed(sampled) if it.requires_grad and id(it) not in self._untrained)
            sampled = [*sampled[:1], *islice(trained, 1)]
        weights = [(it, _Sample(partial(_itself, it))) for it in sampled]
        buffers = [
            (module, _Sample(partial(module._buffers.get, name)))
            for module in (self._modules() if is_saved else ())
            for name in module._buffers.keys() - module._non_persistent_buffers_set
        ]
        self._samples, self._buffers = [it for _, it in weights], [it for _, it in buffers]
        self._trained_samples = [it for owner, it in (*weights, *buffers) if id(owner) not in self._untrained]

    def mark_gradients(self) -> None:
        last = next((it for it in reversed(self._weights) if it.is_leaf and it.grad is not None), None)
        self._gradient = None if last is None else (last, weakref.ref(last.grad), _Sample(lambda: last.grad))

    def have_versions_moved(self) -> bool:
        return self._versions != [it._version for it in self._weights]

    def have_weights_changed(self) -> bool:
        return self.have_versions_moved() or any(it.has_changed() for it in self._samples)

    def has_trained_model_changed(self) -> bool:
        """Goes by the values alone, because putting the same weights back moves the version counters too."""
        return any(it.has_changed() for it in self._trained_samples)

    # Only the values of buffers count, because DDP writes the same ones again in every forward pass.
    def have_buffers_changed(self) -> bool:
        return any(it.has_changed() for it in self._buffers)

    def has_new_gradients(self) -> bool:
        """Whether a backward pass since the mark has left gradients."""
        if self._gradient:
            weight, gradient, sample = self._gradient
            return (weight.grad is not gradient() or sample.has_changed()) and _is_accumulated(weight.grad)
        return any(_is_accumulated(it.grad) for it in self._weights if it.is_leaf)

    def may_hide_gradients(self) -> bool:
        """FSDP2 keeps the gradients to itself while it accumulates them without reducing."""
        return any(map(shards.is_sharded, self._weights))
