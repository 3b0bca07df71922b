"""Finds the submodules that have load hooks or their own loading, and so decide what fits them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

# The loading code of these parts of PyTorch changes no value, so their tensors can be read in place. Nearly
# every large model has some of them.
_TRANSPARENT = (
    "torch.nn.modules.",
    "torch.distributed.fsdp.",
    "torch.distributed._composable.",
    "torch.distributed.algorithms._checkpoint.",
)


def _is_transparent(function: Any) -> bool:
    function = getattr(function, "hook", function)  # PyTorch wraps each pre-hook.
    return str(getattr(function, "__module__", "")).startswith(_TRANSPARENT)


def _changes_entries(module: nn.Module) -> bool:
    functions = (module._load_from_state_dict, *module._load_state_dict_pre_hooks.values())
    return not all(map(_is_transparent, functions))


def _is_from_torch(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _has_own_version(module: nn.Module) -> bool:
    return "_version" in vars(module) or any(
        "_version" in vars(it) for it in type(module).__mro__ if not it.__module__.startswith("torch.nn.")
    )


def _ancestors(name: str) -> Iterator[str]:
    """Yields the names of the modules that an entry lies in, the innermost first and the root last."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def metadata_to_store(
    modules: Iterable[nn.Module], metadata: Mapping[str, Any], unwrap: Callable[[str], str]
) -> dict[str, Any] | None:
    """Returns a state_dict()'s metadata, or None if it says nothing that a later load could need."""
    has_more_than_versions = any(it.keys() - {"version"} for it in metadata.values())
    by_class = {type(it): it for it in modules}.values()
    if has_more_than_versions or any(
        _has_own_version(it) or not _is_transparent(it._load_from_state_dict) for it in by_class
    ):
        return {unwrap(name): it for name, it in metadata.items()}
    return None


class OwnLoading:
    """Says which entries of a module's state go through its own loading code. Names have no wrappers."""

    def __init__(self, root: nn.Module, unwrap: Callable[[str], str]) -> None:
        self._unwrap = unwrap
        self._modules: dict[str, tuple[str, nn.Module]] = {}
        self._deciding: set[str] = set()
        self._lenient: set[str] = set()
        self.has_own_method = not _is_transparent(root.load_state_dict)
        if self.has_own_method:
            self._deciding.add("")
        for path, module in root.named_modules(remove_duplicate=False):
            name = self._name_of(path)
            self._modules[name] = (path, module)
            if _changes_entries(module):
                self._deciding.add(name)
            if not all(map(_is_transparent, module._load_state_dict_post_hooks.values())):
                self._lenient.add(name)

    def _name_of(self, path: str) -> str:
        return _without_checkpointing(self._unwrap(path))

    def decides(self, name: Any) -> bool:
        """Whether the module's own code gets the saved entry before anything is copied, and may change it."""
        return bool(self._deciding) and not self._deciding.isdisjoint(_ancestors(str(name)))

    def may_be_absent(self, name: Any) -> bool:
        """Whether the module may accept an entry that only one side has."""
        owner = self._modules.get(str(name).rpartition(".")[0], ("", None))[1]
        is_late_addition = isinstance(owner, _NormBase) and str(name).endswith("num_batches_tracked")
        return is_late_addition or self.decides(name) or not self._lenient.isdisjoint(_ancestors(str(name)))

    def key_of(self, name: Any) -> str:
        """Returns the key that load_state_dict() expects for an entry that the live state lacks."""
        owner = next((it for it in _ancestors(str(name)) if it in self._modules), "")
        path = _without_checkpointing(self._modules[owner][0])
        return f"{path}.{str(name).removeprefix(owner).lstrip('.')}".lstrip(".")

    def metadata(
        self,
        live: Mapping[str, Any],
        saved: Mapping[str, Any] | None,
        restored: Iterable[Any],
        differing: Iterable[Any],
        warn: Callable[[str], None],
    ) -> OrderedDict[str, Any]:
        """Returns the metadata to load with, so that each module sees the version that saved its entries.

        `restored` names the entries from the checkpoint, and `differing` those that don't match a live one.
        """
        metadata = OrderedDict(live)
        touched = {it for name in restored for it in _ancestors(str(name))}
        changed = {it for name in differing for it in _ancestors(str(name))}
        for path in live:
            name = self._name_of(path)
            module = self._modules.get(name, ("", None))[1]
            if name not in touched or module is None:
                continue
            if isinstance(module, _NormBase) and not _changes_entries(module):
                metadata[path] = {"version": 1} if name in changed else live[path]
            elif saved is not None:
                metadata[path] = saved.get(self._unwrap(path), saved.get(name, live[path]))
            elif name in changed and module._version != 1:
                metadata[path] = {"version": 1}
            elif module._version != 1 and _changes_entries(module) and not _is_from_torch(type(module)):
                warn(
                    f"the checkpoint does not say which version of {type(module).__name__} saved it, "
                    f"so it is loaded as version {module._version}"
                )
        return metadata


def _without_checkpointing(path: str) -> str:
    """Removes the part of a name that activation checkpointing adds, as its state_dict hook does."""
    return ".".join(it for it in path.split(".") if it != "_checkpoint_wrapped_module")
