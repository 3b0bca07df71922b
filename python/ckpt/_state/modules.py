"""The state adapter for a torch.nn.Module."""

from collections.abc import Iterable
from itertools import chain, product
from typing import Any

import torch
from torch import nn

from .. import _core
from .._distributed import wrappers
from .._encoding import tensors
from .._encoding.decode import Decoder, entries_of
from .._encoding.encode import encode
from .base import State, Undo
from .in_place import InPlaceReads
from .overlap import FindChanged, SteadyTensors

_WRAPPER_CHILDREN = ("module", "_orig_mod")


def _wrapped_child(module: nn.Module | None) -> str | None:
    """If `module` is a DDP, DataParallel or torch.compile wrapper, returns the name of the module inside."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if module is not None and "_orig_mod" in module._modules else None


def unwrapped_name(root: nn.Module, name: str) -> str:
    """Removes the parts that DDP and torch.compile add to a name, at any depth.

    A real child that happens to be called `module` keeps its name.
    """
    if not any(child in name for child in _WRAPPER_CHILDREN):
        return name
    kept = []
    module: nn.Module | None = root
    for part in name.split("."):
        # A wrapper's state_dict hook may have removed its part of the name already, so step into the wrapper.
        while module is not None and (child := _wrapped_child(module)) and child != part:
            module = module._modules[child]
        if _wrapped_child(module) is None:
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def match_names(saved: Iterable[Any], live: Iterable[str]) -> dict[Any, Any]:
    """Maps each saved name to its live name, or to itself if it has none.

    A state_dict() that the user saved directly may still have the wrappers' parts in its names. A name
    without an exact match is therefore tried with those parts left out.
    """
    matches = {name: name for name in saved}
    free = set(live).difference(matches)
    for name in set(matches).difference(live):
        choices = [(part, None) if part in _WRAPPER_CHILDREN else (part,) for part in str(name).split(".")]
        if sum(map(len, choices)) - len(choices) > 8:
            continue  # Each optional part doubles the number of names to try.
        for parts in product(*choices):
            if (shorter := ".".join(filter(None, parts))) in free:
                free.remove(shorter)
                matches[name] = shorter
                break
    return matches


def _backup_of(buffer: torch.Tensor) -> torch.Tensor:
    try:
        return buffer.detach().clone()
    except torch.OutOfMemoryError:
        return buffer.detach().cpu()


def _steady_parameters(modules: list[nn.Module]) -> set[int]:
    """Returns the ids of the parameters that change only in the optimizer's step.

    That excludes the weights of an embedding with max_norm, which change in the forward pass.
    """
    renormalized = (
        id(it._parameters.get("weight")) for it in modules if vars(it).get("max_norm") is not None
    )
    return {id(it) for module in modules for it in module._parameters.values()}.difference(renormalized)


class ModuleState(State):
    def __init__(self, module: nn.Module, reads: InPlaceReads, overlap: bool) -> None:
        self.module = module
        self._reads = reads
        self._steady = SteadyTensors() if overlap else None

    def _entries(self) -> dict[str, Any]:
        state = self.module.state_dict(keep_vars=True)
        return {unwrapped_name(self.module, name): value for name, value in state.items()}

    def _saved_entries(self, saved: Any, live: Iterable[str]) -> dict[Any, Any]:
        entries = entries_of(saved) or {}
        return {name: entries[key] for key, name in match_names(entries, list(live)).items()}

    def parameter_names(self) -> dict[int, str]:
        """Maps the id() of each parameter to its name. A tied parameter gets its first name."""
        return {id(it): unwrapped_name(self.module, name) for name, it in self.module.named_parameters()}

    def holds_weights(self) -> bool:
        return True

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(chain(self.module.parameters(), self.module.buffers()))

    def capture(self) -> Any:
        entries = self._entries()
        encoded = encode(entries)
        # Buffers are saved per rank, because each rank's forward passes update them differently.
        modules = list(self.module.modules())
        buffers = {id(it) for module in modules for it in module._buffers.values()}
        for name, value in entries.items():
            if isinstance(encoded[name], _core.TensorView) and id(value) in buffers:
                encoded[name].set_per_rank()
        if self._steady:
            steady = _steady_parameters(modules)
            self._steady.mark((), {name: it for name, it in entries.items() if id(it) in steady}, encoded)
        return encoded

    def watch(self) -> FindChanged | None:
        return self._steady.watch() if self._steady else None

    def check(self, saved: Any, check: _core.Check) -> None:
        if entries_of(saved) is None:
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and a module here")
            return
        live = self._entries()
        entries = self._saved_entries(saved, live)
        present = {id(it) for name, it in live.items() if name in entries and isinstance(it, torch.Tensor)}
        for name, value in live.items():
            if not check.wanted(name):
                continue
            if name not in entries and id(value) in present:
                continue  # A safetensors file stores tied weights under only one of their names.
            if name not in entries:
                check.mismatch(name, "is not in the checkpoint")
            elif isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                self._reads.check(name, entries[name], value, check)
        for name in entries:
            if name not in live and check.wanted(str(name)):
                check.mismatch(str(name), "is only in the checkpoint")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        state = self.module.state_dict(keep_vars=True)
        keys = {unwrapped_name(self.module, key): key for key in state}
        entries = self._saved_entries(saved, keys)
        if entries.keys() != (entries_of(saved) or {}).keys():
            loader.warn(
                "the saved names have a wrapper's 'module' or '_orig_mod' in them, which was left out"
            )
        decoder = Decoder(loader)
        for name, key in keys.items():
            if not loader.wanted(name) or name not in entries:
                continue
            if tensors.is_viewable(state[key]) and not name.endswith("_extra_state"):
                loader.read_into(entries[name], tensors.view_of(state[key]))
            else:
                state[key] = decoder.decode(entries[name], state[key])
        loader.wait()
        # This loads the entries that were not read in place, and runs the module's load hooks. It copies
        # nothing for the tensors that were.
        self.module.load_state_dict(state)

    # A forward pass may update buffers, such as BatchNorm's, before it fails. So they are backed up.
    def mark(self) -> Undo:
        backups = [
            (module._buffers, name, buffer, None if buffer is None else _backup_of(buffer))
            for module in self.module.modules()
            for name, buffer in module._buffers.items()
        ]

        def undo() -> None:
            wrappers.reset_after_failed_pass(self.module)
            self.module.zero_grad(set_to_none=True)
            for buffers, name, buffer, backup in backups:
                buffers[name] = buffer
                if buffer is not None and backup is not None and not tensors.is_expanded(buffer):
                    buffer.detach().copy_(backup)

        return undo
