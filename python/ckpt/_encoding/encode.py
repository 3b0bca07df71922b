"""Converts Python values to the core's state tree. Tensors become views of their live memory.

A type that the tree lacks becomes a Tagged value. docs/format.md lists the tags.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, Self

import numpy as np

from .._types import Error, Tagged
from . import arrays

# The factories that a stored defaultdict may have. They are the only callables that a file can name.
FACTORIES: dict[str | None, Any] = {None: None} | {it.__name__: it for it in (int, float, list, dict, set)}

_PRIMITIVES = frozenset({type(None), bool, float, str, bytes})
_MAX_DEPTH = 100
_NO_KEY = object()  # None can't mean this, because None is a valid key of a dict.


class _UnstorableError(Exception):
    """Collects the path to a value that can't be stored, while the recursion unwinds."""

    def __init__(self, code: str, reason: str) -> None:
        self.code = code
        self.reason = reason
        self.path: list[str] = []

    def prepend(self, key: Any) -> Self:
        if key is not _NO_KEY:
            self.path.insert(0, str(key))
        return self


def encode(value: Any, path: str = "") -> Any:
    """Returns the tree for `value`. `path` is the name of `value` in error messages."""
    try:
        return _encode(value, 0)
    except _UnstorableError as failure:
        where = ".".join(([path] if path else []) + failure.path[:12])
        raise Error(failure.code, f"{where}: {failure.reason}" if where else failure.reason) from None


def _is_int64(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _encode(value: Any, depth: int, key: Any = _NO_KEY) -> Any:
    """`key` is the value's key or index in its container, for the path in an error message."""
    kind = type(value)
    if kind in _PRIMITIVES or (kind is int and _is_int64(value)):
        return value
    try:
        if depth > _MAX_DEPTH:
            raise Error("invalid_argument", f"it contains itself, or is nested over {_MAX_DEPTH} deep")
        return _ENCODERS.get(kind, _encode_other)(value, depth + 1)
    except Error as error:
        raise _UnstorableError(error.code, str(error)).prepend(key) from None
    except _UnstorableError as failure:
        failure.prepend(key)
        raise


def _encode_items(values: Iterable[Any], depth: int) -> list[Any]:
    return [_encode(value, depth, index) for index, value in enumerate(values)]


def _encode_entries(mapping: Mapping[Any, Any], depth: int) -> Any:
    if all(type(key) is str or _is_int64(key) for key in mapping):
        return {key: _encode(value, depth, key) for key, value in mapping.items()}
    pairs = [(_encode(key, depth, key), _encode(value, depth, key)) for key, value in mapping.items()]
    return Tagged("python.dict", pairs)


def _encode_ordered(mapping: OrderedDict[Any, Any], depth: int) -> Any:
    # A module's state_dict() is stored as an untagged dict, so that C++ can read it too.
    is_module_state = hasattr(mapping, "_metadata")
    entries = _encode_entries(mapping, depth)
    return entries if is_module_state else Tagged("python.OrderedDict", entries)


def _encode_defaultdict(mapping: defaultdict[Any, Any], depth: int) -> Tagged:
    for name, factory in FACTORIES.items():
        if mapping.default_factory is factory:
            return Tagged("python.defaultdict", (name, _encode_entries(mapping, depth)))
    raise Error("invalid_argument", f"a defaultdict of {mapping.default_factory!r} can't be stored")


def _encode_other(value: Any, _depth: int) -> Any:
    if "torch" in sys.modules:
        import torch

        from . import tensors

        if isinstance(value, torch.Tensor):
            # PyTorch is optional, so its types are registered only when the first tensor is seen.
            _ENCODERS[torch.Tensor] = _ENCODERS[torch.nn.Parameter] = tensors.encode_fast
            return tensors.encode(value)
        if isinstance(value, torch.Size):
            return Tagged("torch.Size", tuple(value))
        if isinstance(value, torch.dtype):
            return Tagged("torch.dtype", tensors.dtype_name(value))
        if isinstance(value, torch.device):
            return Tagged("torch.device", str(value))
    if isinstance(value, np.generic):
        return arrays.encode_scalar(value)
    if isinstance(value, np.dtype):
        return arrays.encode_dtype(value)
    advice = "track it by itself, or save its state_dict()"
    if not hasattr(value, "state_dict"):
        advice = "turn it into numbers, text, containers or tensors"
    kind = type(value)
    raise Error("invalid_argument", f"a {kind.__module__}.{kind.__qualname__} can't be stored; {advice}")


# Encoders are looked up by exact type, because an instance of a subclass would be restored as its base class.
_ENCODERS: dict[type, Callable[[Any, int], Any]] = {
    dict: _encode_entries,
    list: _encode_items,
    tuple: lambda it, depth: tuple(_encode_items(it, depth)),
    int: lambda it, _: Tagged("python.int", it.to_bytes(it.bit_length() // 8 + 1, "little", signed=True)),
    complex: lambda it, _: Tagged("python.complex", (it.real, it.imag)),
    bytearray: lambda it, _: Tagged("python.bytearray", bytes(it)),
    range: lambda it, depth: Tagged(
        "python.range", tuple(_encode_items((it.start, it.stop, it.step), depth))
    ),
    set: lambda it, depth: Tagged("python.set", _encode_items(it, depth)),
    frozenset: lambda it, depth: Tagged("python.frozenset", _encode_items(it, depth)),
    deque: lambda it, depth: Tagged("python.deque", (_encode_items(it, depth), it.maxlen)),
    Counter: lambda it, depth: Tagged("python.Counter", _encode_entries(it, depth)),
    OrderedDict: _encode_ordered,
    defaultdict: _encode_defaultdict,
    PosixPath: lambda it, _: Tagged("python.Path", str(it)),
    PurePosixPath: lambda it, _: Tagged("python.PurePosixPath", str(it)),
    PureWindowsPath: lambda it, _: Tagged("python.PureWindowsPath", str(it)),
    np.ndarray: lambda it, _: arrays.encode_array(it),
    Tagged: lambda it, depth: Tagged(it.tag, _encode(it.value, depth)),
}
