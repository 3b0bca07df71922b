"""Reads the structure of a saved tree without decoding it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from .. import _core
from .._types import Tagged

MISSING = "ckpt.missing"
PACKED = "ckpt.packed"

# The key of the entry that holds the versions of a module's classes, and that entry's tag.
METADATA_KEY = "_metadata"
METADATA = "torch.metadata"

Path = tuple[Any, ...]


def has_tag(saved: Any, *tags: str) -> TypeGuard[Tagged]:
    return isinstance(saved, Tagged) and saved.tag in tags


def fields_of(saved: Any, *tags: str) -> dict[str, Any]:
    """Returns the map inside a node with one of these tags. For any other node it is empty."""
    return saved.value if has_tag(saved, *tags) and isinstance(saved.value, dict) else {}


def unpacked(saved: Any) -> Any:
    """Returns the list, tuple or dict that a packed node holds. Any other node is returned as it is."""
    return _core.unpack(saved.value) if has_tag(saved, PACKED) and type(saved.value) is bytes else saved


def entries_of(saved: Any) -> dict[Any, Any] | None:
    """Returns the undecoded entries of a saved dict or OrderedDict, or None for any other value."""
    saved = unpacked(saved.value if has_tag(saved, "python.OrderedDict") else saved)
    return saved if isinstance(saved, dict) else None


def child_of(live: Any, key: Any) -> Any:
    """Returns `live[key]`, or None if `live` has no such child."""
    if isinstance(live, Mapping):
        return live.get(key)
    return live[key] if isinstance(live, list | tuple) and type(key) is int and 0 <= key < len(live) else None


def nodes_in(saved: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields every tagged node and every tensor of a tree with its path, parents first."""
    if isinstance(saved, dict | list | tuple):
        for key, child in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from nodes_in(child, (*path, key))
    elif isinstance(saved, Tagged):
        yield path, saved
        yield from nodes_in(saved.value, path)
    elif isinstance(saved, _core.SavedTensor | _core.TensorView | _core.TensorViews):
        yield path, saved


def set_per_rank(encoded: Any) -> None:
    for _, node in nodes_in(encoded):
        if isinstance(node, _core.TensorView | _core.TensorViews):
            node.set_per_rank()
