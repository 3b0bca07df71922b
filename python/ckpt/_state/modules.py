"""The state adapter for a torch.nn.Module."""

import inspect
from collections.abc import Iterable
from functools import cache, partial
from itertools import chain, product
from typing import Any

import torch
from torch import nn

from .. import _core
from .._distributed import shards, wrappers
from .._encoding import subclasses, tensors
from .._encoding.decode import Decoder, with_metadata
from .._encoding.encode import encode_module_state
from .._encoding.nodes import METADATA, METADATA_KEY, entries_of, fields_of, has_tag, set_per_rank
from .._types import Error
from .base import State, Undo
from .emptied import EmptiedModule, untied_names
from .in_place import IS_ON_META, InPlaceDecoder, InPlaceReads
from .outline import ModuleCache
from .overlap import FindChanged, SteadyTensors
from .own_loading import OwnLoading, metadata_to_store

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


class _Members:
    """What a save needs to know of a module's parts. Tensors are known by their ids."""

    def __init__(self, root: nn.Module, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.buffers = {id(it) for module in modules for it in module._buffers.values()}
        self.parameter_names = {id(it): unwrapped_name(root, name) for name, it in root.named_parameters()}
        self.unwrap = cache(partial(unwrapped_name, root))
        self._parameters = {id(it) for module in modules for it in module._parameters.values()}
        self._embeddings = [it for it in modules if "max_norm" in vars(it)]

    def steady_parameters(self) -> set[int]:
        """Returns the parameters that change only in the optimizer's step.

        That excludes the weights of an embedding with max_norm, which change in the forward pass.
        """
        renormalized = (it for it in self._embeddings if it.max_norm is not None)
        return self._parameters.difference(id(it._parameters.get("weight")) for it in renormalized)


def _is_tensor_entry(name: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not name.endswith("_extra_state")


def _takes_keep_vars(module: nn.Module) -> bool:
    """A module's own state_dict() may take no arguments."""
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(it.name == "keep_vars" or it.kind is it.VAR_KEYWORD for it in parameters)


def _differing_names(saved: dict[Any, Any], live: dict[str, Any]) -> set[Any]:
    """Returns the names that only one side has, and those of parameters whose shapes differ."""
    return (saved.keys() ^ live.keys()) | {
        name
        for name, it in saved.items()
        if isinstance(it, _core.SavedTensor)
        and type(live.get(name)) is nn.Parameter
        and it.shape != tuple(live[name].shape)
    }


class ModuleState(State):
    has_selectable_entries = True

    def __init__(self, module: nn.Module, reads: InPlaceReads, overlap: bool) -> None:
        self.module = module
        self._reads = reads
        self._steady = SteadyTensors() if overlap else None
        self._unwrap = partial(unwrapped_name, module)
        self._members = ModuleCache(module, partial(_Members, module))
        self._keeps_vars = _takes_keep_vars(module)
        self._emptied: EmptiedModule | None = None
        self._warned: set[str] = set()

    def _state_dict(self) -> dict[str, Any]:
        return self.module.state_dict(keep_vars=True) if self._keeps_vars else self.module.state_dict()

    def _entries(self) -> dict[str, Any]:
        return {self._unwrap(name): value for name, value in self._state_dict().items()}

    def _saved_entries(self, saved: Any, live: Iterable[str]) -> dict[Any, Any]:
        entries = {key: it for key, it in (entries_of(saved) or {}).items() if not has_tag(it, METADATA)}
        return {name: entries[key] for key, name in match_names(entries, list(live)).items()}

    def parameter_names(self) -> dict[int, str]:
        """Maps the id() of each parameter to its name. A tied parameter gets its first name."""
        return self._members.get().parameter_names

    def holds_weights(self) -> bool:
        return True

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return chain(self.module.parameters(), self.module.buffers())

    def capture(self) -> Any:
        state, members = self._state_dict(), self._members.get()
        entries = {members.unwrap(name): value for name, value in state.items()}
        metadata = metadata_to_store(members.modules, getattr(state, "_metadata", {}), self._unwrap)
        encoded = encode_module_state(entries, metadata)
        # Buffers are saved per rank, because each rank's forward passes update them differently.
        for node in [encoded[name] for name, it in entries.items() if id(it) in members.buffers]:
            if isinstance(node, _core.TensorView) or has_tag(node, "torch.subclass"):
                set_per_rank(node)
        if self._steady:
            steady = members.steady_parameters()
            self._steady.mark((), {name: it for name, it in entries.items() if id(it) in steady}, encoded)
        return encoded

    def watch(self) -> FindChanged | None:
        return self._steady.watch() if self._steady else None

    def check(self, saved: Any, check: _core.Check) -> None:
        if entries_of(saved) is None:
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and a module here")
            return
        live, own = self._entries(), OwnLoading(self.module, self._unwrap)
        self._emptied = self._emptied or EmptiedModule(self.module)
        entries = self._saved_entries(saved, live)
        present = {id(it) for name, it in live.items() if name in entries and isinstance(it, torch.Tensor)}
        for name, value in live.items():
            if not check.wanted(name):
                continue
            if name not in entries:
                # A safetensors file stores tied weights under only one of their names.
                if id(value) not in present and not own.may_be_absent(name):
                    check.mismatch(name, "is not in the checkpoint")
            elif _is_tensor_entry(name, value) and not own.decides(name):
                self._reads.check(name, entries[name], value, check)
        for name in entries:
            if name not in live and check.wanted(str(name)) and not own.may_be_absent(name):
                check.mismatch(str(name), "is only in the checkpoint")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        before, own = self._state_dict(), OwnLoading(self.module, self._unwrap)
        keys = {self._unwrap(key): key for key in before}
        live = {name: before[key] for name, key in keys.items()}
        entries = self._saved_entries(saved, keys)
        if not entries.keys() <= (entries_of(saved) or {}).keys():
            loader.warn(
                "the saved names contain a wrapper's 'module' or '_orig_mod', and were matched without it"
            )
        entries = {name: it for name, it in entries.items() if loader.wanted(str(name))}
        wanted = {name: it for name, it in live.items() if loader.wanted(name)}
        values = {name: it for name, it in live.items() if name not in wanted}
        values |= self._read(entries, wanted, own, loader)
        state = {key: values.pop(name) for name, key in keys.items() if name in values}
        state |= {own.key_of(name): it for name, it in values.items()}
        metadata = fields_of((entries_of(saved) or {}).get(METADATA_KEY), METADATA)
        differing = _differing_names(entries, wanted)
        versions = own.metadata(
            getattr(before, "_metadata", {}),
            Decoder(loader).decode(metadata) if metadata else None,
            entries,
            differing,
            partial(self._warn_once, loader),
        )
        loader.wait()
        self._load(with_metadata(state, versions), before, own, loader)
        self._compare_after_loading(entries, own, loader)

    def _read(
        self, entries: dict[Any, Any], live: dict[str, Any], own: OwnLoading, loader: _core.Loader
    ) -> dict[Any, Any]:
        """Starts to read the saved entries, and returns the values to give load_state_dict()."""
        values = {}
        copies, in_place = Decoder(loader), InPlaceDecoder(loader, self._reads)
        for name, entry in entries.items():
            value: Any = live.get(name)
            if own.decides(name) or not _is_tensor_entry(str(name), value):
                # The module's code may still need the live value. A copy of a weight waits on the host.
                is_weight = type(value) is nn.Parameter and isinstance(entry, _core.SavedTensor)
                values[name] = copies.decode(entry, None if is_weight else value)
            elif tensors.is_viewable(value) and isinstance(entry, _core.SavedTensor):
                loader.read_into(entry, tensors.view_of(value))
                values[name] = value
            else:
                values[name] = in_place.decode(entry, value)
        tied = {id(live[name]): it for name, it in values.items() if isinstance(live.get(name), torch.Tensor)}
        return {name: tied[id(it)] for name, it in live.items() if id(it) in tied} | values

    def _load(self, state: Any, live: dict[str, Any], own: OwnLoading, loader: _core.Loader) -> None:
        """Loads the entries that were not read in place, and runs the module's load hooks."""
        # Copying a dense tensor onto itself does nothing, but a subclass may not know how to copy at all.
        done = [
            key
            for key, it in state.items()
            if it is live.get(key)
            and subclasses.is_wrapper(shards.local_part(it))
            and not own.may_be_absent(self._unwrap(key))
        ]
        try:
            if not done or own.has_own_method:
                result = self.module.load_state_dict(state)
            else:
                for key in done:
                    del state[key]
                result = self.module.load_state_dict(state, strict=False)
                if odd := [it for it in (*result.missing_keys, *result.unexpected_keys) if it not in done]:
                    raise KeyError(", ".join(odd))
        except (Error, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The module's own code may raise anything to refuse a state.
            raise Error(
                "mismatch",
                f"the load_state_dict() of {type(self.module).__name__} refuses it, and the tracked state is "
                f"now partly restored: {type(error).__name__}: {error}",
            ) from error
        missing = getattr(result, "missing_keys", ())
        if left := [self._unwrap(it) for it in missing if it in live and it not in done]:
            self._warn_once(loader, f"load_state_dict() has left {', '.join(left[:5])} as it was")

    def _compare_after_loading(self, entries: dict[Any, Any], own: OwnLoading, loader: _core.Loader) -> None:
        """Says where the module is still not what was saved."""
        named = chain(self.module.named_parameters(remove_duplicate=False), self.module.named_buffers())
        live = {self._unwrap(name): it for name, it in named}
        cast = []
        for name, entry in entries.items():
            if name not in live or not isinstance(entry, _core.SavedTensor):
                continue
            if live[name].is_meta:
                raise Error("mismatch", f"{name} {IS_ON_META}")
            if own.decides(name) and entry.dtype != (dtype := tensors.dtype_name(live[name].dtype)):
                cast.append(f"{name} is {entry.dtype} in the checkpoint, and was converted to {dtype}")
        emptied = self._emptied.warnings(untied_names(entries, live)) if self._emptied else []
        for message in cast[:1] + emptied:
            self._warn_once(loader, message)

    def _warn_once(self, loader: _core.Loader, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            loader.warn(message)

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
