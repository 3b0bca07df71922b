"""Decides which saved objects can be rebuilt, without rebuilding any."""

import enum
from collections.abc import Iterator
from typing import Any

from .._types import Tagged
from . import objects
from .nodes import MISSING, Path, fields_of, has_tag, nodes_in
from .scope import Scope, name_of

# An imported pickle's objects and names have these tags.
IMPORTED = ("pickle.object", "pickle.global")

_NAMED = ("python.global", "pickle.global")
_WITH_CLASS = ("python.object", "pickle.object", "torch.subclass", "torch.Tensor")


def name_in(node: Any) -> str | None:
    """Returns the name of the class or function that is needed to rebuild `node` itself."""
    fields = fields_of(node, *_WITH_CLASS)
    name = node.value if has_tag(node, *_NAMED) else None if "state_dict" in fields else fields.get("class")
    return name if isinstance(name, str) else None


def find(node: Tagged, scope: Scope, live: Any = None) -> Any:
    """Returns the class or function that `node` names, or None if it may not be used."""
    name = name_in(node)
    if name is None:
        return None
    if node.tag not in _NAMED and name_of(type(live)) == name:
        return type(live)  # Two classes may have one name, and the one in this very place is the best match.
    found = objects.standard_class(name) if scope.is_restore or node.tag not in IMPORTED else None
    found = scope.find(name) if found is None else found
    return found if node.tag in _NAMED or isinstance(found, type) else None


def _obstacle(node: Any, scope: Scope) -> str | None:
    if has_tag(node, "ckpt.tracked") and str(node.value) not in scope.tracked:
        return f"refers to '{node.value}', which is not tracked here"
    if has_tag(node, "torch.sharded") and not scope.is_restore:
        return "is one rank's part of a tensor"
    if (name := name_in(node)) is None:
        return None
    if (found := find(node, scope)) is None:
        what = name if node.tag in _NAMED else f"a {name}"
        return (
            f"is {what}, which the tracked state does not hold here; if you trust it, call "
            f"torch.serialization.add_safe_globals([{name.rpartition('.')[2]}]) before resume()"
        )
    if node.tag == "pickle.object":
        has_cycle = any(has_tag(it, "pickle.cycle") for _, it in nodes_in(node))
        if has_cycle or objects.fields_of_import(found, node.value) is None:
            return f"is an imported {name}, which only running its pickle could rebuild"
    elif node.tag == "python.object" and issubclass(found, enum.Enum):
        if objects.member_of(found, node.value) is None:
            return f"is {name}.{node.value.get('member')}, and that class has no such member here"
    return None


def obstacles(saved: Any, scope: Scope) -> Iterator[tuple[Path, Tagged, str]]:
    """Yields each node that can't be rebuilt, with its path and the reason."""
    dropped: set[int] = set()
    for path, node in nodes_in(saved):
        if isinstance(node, Tagged) and id(node) not in dropped and (reason := _obstacle(node, scope)):
            if has_tag(node, "torch.Tensor"):  # It becomes a plain tensor, and its attributes are not needed.
                dropped.update(id(it) for _, it in nodes_in(node))
            yield path, node, reason


def is_whole(saved: Any, scope: Scope) -> bool:
    """Whether `saved` can be rebuilt with all that it holds. A class's own code is never given inert data."""
    lacks_value = any(
        has_tag(it, MISSING) or "state_dict" in fields_of(it, "python.object") for _, it in nodes_in(saved)
    )
    return not lacks_value and not any(obstacles(saved, scope))
