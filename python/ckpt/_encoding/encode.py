"""Converts Python values to the core's state tree. Tensors become views of their live memory.

A type that the tree lacks becomes a Tagged value. docs/format.md lists the tags. A value that can't be stored
becomes a node that says why, so that it never keeps the rest of the state from the disk.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from .. import _core
from .._types import Error, Tagged
from . import arrays, objects
from .nodes import METADATA, METADATA_KEY, MISSING, PACKED, set_per_rank
from .scope import Scope, active_scope, name_of

# The factories that a defaultdict may have without being allowed.
FACTORIES: dict[str | None, Any] = {None: None} | {it.__name__: it for it in (int, float, list, dict, set)}

_SCALARS = frozenset({type(None), bool, float})
_CONTAINERS = frozenset({dict, list, tuple})

# Room is left for what the core adds, and for the levels of one object's own node.
_MAX_NODES = _core.MAX_TREE_NODES - 100_000
_MAX_BYTES = _core.MAX_INDEX_BYTES - (64 << 20)
_MAX_CONTAINER_DEPTH = _core.MAX_TREE_DEPTH - 4
_MAX_OBJECT_DEPTH = _core.MAX_TREE_DEPTH - 10

# A container is packed if it has about this many values, in at least this many items of its own.
_PACKED_VALUES, _PACKED_ITEMS = 10_000, 16

# A container of at least this many tensors, and of nothing else, goes to the core in one call.
_MANY_TENSORS = 256

# LibTorch and the optimizer's adapter read these entries of an optimizer's state as they are in the tree.
_OPTIMIZER_STRUCTURE = frozenset({"state", "param_groups", "params", "param_names"})

# In torch.optim, state tensors with these names have the shape of their parameter.
PER_ELEMENT_STATE = frozenset(
    ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum"]
)


class _TooLargeError(Exception):
    """Unwinds to the container that has used up most of a limit."""


def encode(value: Any, path: str = "", *, by_state_dict: bool = False, scope: Scope | None = None) -> Any:
    """Returns the tree for `value`. `path` is its name, if it is not the whole of a tracked part.

    With `by_state_dict`, an object that has state_dict() and load_state_dict() is stored through them.
    """
    return _Encoder(scope or active_scope(), path, by_state_dict).value(value, 1)


def encode_module_state(entries: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> Any:
    """Returns the tree for a module's state_dict(), with its `_metadata` if that is given."""
    return _Encoder(active_scope(), "", False).module_state(entries, metadata, 1)


def encode_unpacked(value: Any) -> Any:
    """Returns a tree with a node for every value, so that the core can compare two such trees."""
    encoder = _Encoder(Scope(), "", False)
    encoder.packs = False
    return encoder.value(value, 0)


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_int64(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_long(container: Any) -> bool:
    """Estimates the number of values in a container from its first item."""
    count = len(container)
    if count < _PACKED_ITEMS:
        return False
    first = next(iter(container.values() if type(container) is dict else container))
    for _ in range(3):
        if type(first) in (list, tuple) and first:
            count, first = count * len(first), first[0]
    return count >= _PACKED_VALUES


def _views_of(container: Any) -> _core.TensorViews | None:
    if "torch" not in sys.modules:
        return None
    from .tensors import VIEWER

    return VIEWER.views(container)


def _has_versions(state: Any) -> bool:
    """Whether a state_dict()'s metadata says more than that of torch.nn's own layers always does."""
    return any(
        it != {"version": 2 if f"{name}.running_mean".lstrip(".") in state else 1}
        for name, it in state._metadata.items()
    )


class _Encoder:
    """Encodes one value. Each method takes the depth that its result has in the tree."""

    packs = True

    def __init__(self, scope: Scope, path: str, by_state_dict: bool) -> None:
        self._scope = scope
        self._label = path or scope.part
        self._by_state_dict = by_state_dict
        self._in_object = False
        self._in_optimizer = False
        self._nodes = 0
        self._bytes = 0
        self._open: set[int] = set()  # the containers that are being encoded within the innermost object
        # The objects seen so far, with their fields. Each is kept alive, so that its id() is not used again.
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}

    def value(self, value: Any, depth: int, key: Any = None) -> Any:
        """`key` is the value's key in its dict, if it has one."""
        kind = type(value)
        if kind in _SCALARS or (kind is int and _is_int64(value)) or (kind is str and len(value) < 64):
            return value
        if kind in _DENSE_TENSORS:
            try:
                return self._tensor(value, depth, key)
            except Error as error:
                return Tagged(MISSING, str(error))
        if id(value) in self._open:
            return Tagged(MISSING, "it contains itself")
        if depth > (_MAX_CONTAINER_DEPTH if kind in _CONTAINERS else _MAX_OBJECT_DEPTH):
            return Tagged(MISSING, f"it is nested over {_MAX_OBJECT_DEPTH} deep")
        nodes, size, seen = self._nodes, self._bytes, len(self._seen)
        self._open.add(id(value))
        try:
            if kind in _CONTAINERS:
                return self._container(value, depth, key)
            self._count(nodes=4)
            return _ENCODERS.get(kind, _Encoder._other)(self, value, depth)
        except _TooLargeError as error:
            if 2 * (self._nodes - nodes) < _MAX_NODES and 2 * (self._bytes - size) < _MAX_BYTES:
                raise
            reason = str(error)
        except Error as error:
            reason = str(error)
        except MemoryError:
            raise
        except Exception as error:  # Even looking at an object runs its own code, which may raise anything.
            if kind in _CONTAINERS or has_state_dict(value) or kind in _ENCODERS:
                raise
            reason = f"a {name_of(kind)} can't be stored: {error!r}"
        finally:
            self._open.discard(id(value))
        self._nodes, self._bytes = nodes, size
        while len(self._seen) > seen:
            self._seen.popitem()
        return Tagged(MISSING, reason)

    def _count(self, nodes: int = 0, size: int = 0) -> None:
        """Takes room in the index. It is called before the memory for that room is spent."""
        self._nodes += nodes
        self._bytes += size
        if self._nodes > _MAX_NODES:
            raise _TooLargeError(f"it has more than {_MAX_NODES} values; keep them in tensors or arrays")
        if self._bytes > _MAX_BYTES:
            raise _TooLargeError(f"it is over {_MAX_BYTES >> 20} MiB; keep it in tensors or arrays")

    def counted(self, data: Any) -> Any:
        self._count(size=len(data))
        return data

    def _container(self, container: Any, depth: int, key: Any = None) -> Any:
        is_plain = self.packs and not (self._in_object or self._in_optimizer)
        if is_plain and len(container) >= _MANY_TENSORS and (views := _views_of(container)):
            self._count(nodes=len(container) * (2 if type(container) is dict else 1))
            return views
        if self.packs and _is_long(container) and not (self._in_optimizer and key in _OPTIMIZER_STRUCTURE):
            plain, dtype = arrays.as_numbers(container)
            packed = _core.pack(plain, _MAX_CONTAINER_DEPTH - depth, _MAX_BYTES - self._bytes)
            if packed is not None:
                node = Tagged(PACKED, self.counted(packed))
                return node if dtype is None else Tagged("numpy.scalars", (dtype, node))
        if type(container) is dict:
            return self._entries(container, depth)
        self._count(nodes=len(container))
        return type(container)([self.value(it, depth + 1) for it in container])

    def items(self, values: Collection[Any], depth: int) -> Any:
        return self._container(list(values), depth)

    def entries(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        return self._container(dict(mapping), depth)

    def _entries(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        self._count(nodes=2 * len(mapping))
        if not all(type(key) is str or _is_int64(key) for key in mapping):
            return Tagged("python.dict", self.items(mapping.items(), depth + 1))
        was_in_optimizer = self._in_optimizer
        self._in_optimizer |= "param_groups" in mapping
        try:
            return {key: self.value(it, depth + 1, key) for key, it in mapping.items()}
        finally:
            self._in_optimizer = was_in_optimizer

    def ordered(self, mapping: Any, depth: int) -> Any:
        if not isinstance(getattr(mapping, "_metadata", None), Mapping):
            return Tagged("python.OrderedDict", self.entries(mapping, depth + 1))
        return self.module_state(mapping, mapping._metadata if _has_versions(mapping) else None, depth)

    # A module's state_dict() is stored as an untagged dict of untagged tensors, so that C++ can read it too.
    def module_state(self, entries: Mapping[str, Any], metadata: Mapping[str, Any] | None, depth: int) -> Any:
        if "torch" in sys.modules:
            from .tensors import without_subclass

            entries = {
                name: it
                if type(it) in _DENSE_TENSORS or str(name).endswith("_extra_state")
                else without_subclass(it)
                for name, it in entries.items()
            }
        encoded = self._entries(entries, depth)
        if metadata is not None and isinstance(encoded, dict):
            encoded[METADATA_KEY] = Tagged(METADATA, self._entries(metadata, depth + 2))
        return encoded

    def default_dict(self, mapping: defaultdict[Any, Any], depth: int) -> Any:
        for name, factory in FACTORIES.items():
            if mapping.default_factory is factory:
                return Tagged("python.defaultdict", (name, self.entries(mapping, depth + 2)))
        return self._object(mapping, depth)

    def array(self, array: np.ndarray, depth: int) -> Any:
        if array.dtype == object:
            return Tagged("numpy.objects", (array.shape, self.items(array.ravel(), depth + 2)))
        self._count(nodes=array.ndim, size=arrays.bytes_in_index(array))
        return arrays.encode_array(array)

    def _tensor(self, tensor: Any, depth: int, key: Any) -> Any:
        view = _DENSE_TENSORS[type(tensor)](tensor)
        # A new optimizer has no tensor that shows the strides of a matrix such as a basis from an SVD.
        keeps_details = self._in_object or (
            self._in_optimizer and key not in PER_ELEMENT_STATE and tensor.ndim == 2
        )
        return self._with_details(tensor, view, {}) if keeps_details else view

    def _with_details(self, tensor: Any, view: Any, fields: dict[str, Any]) -> Any:
        from . import subclasses

        if isinstance(view, _core.TensorView) and (fields := fields | subclasses.details_of(tensor)):
            self._count(nodes=10 + tensor.ndim)
            return Tagged("torch.Tensor", fields | {"data": view})
        return view

    def _other(self, value: Any, depth: int) -> Any:
        if "torch" in sys.modules:
            import torch

            from . import tensors

            if isinstance(value, torch.Tensor):
                # PyTorch is optional, so its types are registered only when the first tensor is seen.
                _DENSE_TENSORS[torch.Tensor] = _DENSE_TENSORS[torch.nn.Parameter] = tensors.encode
                is_dense = type(value) in _DENSE_TENSORS
                return self._tensor(value, depth, None) if is_dense else self._subclass(value, depth)
            if (encoded := tensors.encode_constant(value)) is not None:
                return encoded
        if isinstance(value, np.generic):
            return arrays.encode_scalar(value)
        if isinstance(value, np.dtype):
            return arrays.encode_dtype(value)
        if isinstance(value, type) or (callable(value) and objects.is_importable(value)):
            return Tagged("python.global", self._name(value))
        return self._object(value, depth)

    def _name(self, thing: Any) -> str:
        self._scope.held[name := name_of(thing)] = thing
        return name

    def _subclass(self, tensor: Any, depth: int) -> Any:
        import torch

        from .._distributed import shards
        from . import subclasses, tensors

        if torch.nn.parameter.is_lazy(tensor):
            return Tagged("torch.lazy", isinstance(tensor, torch.nn.Parameter))
        if subclasses.is_wrapper(tensor):
            fields = self._fields(_taken_apart(subclasses.take_apart, tensor), depth)
            return Tagged(
                "torch.subclass", {"class": self._name(type(tensor))} | subclasses.outline_of(tensor) | fields
            )
        if not shards.is_sharded(tensor):
            view = tensors.encode(tensor)
            attributes = self._fields({"attributes": objects.attributes_of(tensor)}, depth)
            return self._with_details(tensor, view, {"class": self._name(type(tensor))} | attributes)
        if not subclasses.is_wrapper(shards.local_part(tensor)):
            return tensors.encode(tensor)
        # Each rank saves its own inner tensors, because they need not be boxes of a larger tensor.
        if (reason := shards.why_unstorable(tensor)) or not subclasses.is_evenly_sharded(tensor):
            raise Error(
                "unsupported", reason or "a tensor subclass in shards of unequal size can't be stored"
            )
        local = self._subclass(shards.local_part(tensor), depth + 2)
        set_per_rank(local)
        return Tagged("torch.sharded", subclasses.layout_of_shards(tensor) | {"local": local})

    def _fields(self, fields: dict[str, Any], depth: int) -> dict[str, Any]:
        """Encodes the fields of an object, whose own node is at `depth`."""
        before = self._in_object, self._by_state_dict
        self._in_object = "state_dict" not in fields
        self._by_state_dict &= self._in_object
        try:
            self._count(nodes=2 * len(fields) + 10)
            return {name: self.value(it, depth + 2) for name, it in fields.items()}
        finally:
            self._in_object, self._by_state_dict = before

    def _object(self, value: Any, depth: int) -> Any:
        # A scheduler may hold its optimizer, for example. A copy of that would update nothing after a resume.
        for name, tracked in self._scope.tracked.items():
            if value is tracked and depth > 1:
                return Tagged("ckpt.tracked", name)
        if id(value) in self._seen:
            node = self._seen[id(value)][1]
            if "id" not in node:
                node["id"] = f"{self._label}#{next(self._scope.numbers)}"
            return Tagged("python.same", node["id"])
        if self._by_state_dict and has_state_dict(value):
            fields = {"state_dict": value.state_dict()}
        else:
            fields = _taken_apart(objects.take_apart, value)
        node = {"class": self._name(type(value))}
        was_open = self._open
        if "arguments" not in fields:  # Such an object can be created first, and so may refer to itself.
            self._seen[id(value)], self._open = (value, node), set()
        try:
            node.update(self._fields(fields, depth))
        finally:
            self._open = was_open
        return Tagged("python.object", node)


def _taken_apart(take_apart: Callable[[Any], dict[str, Any]], value: Any) -> dict[str, Any]:
    try:
        return take_apart(value)
    except MemoryError:
        raise
    except Exception as error:  # It runs the class's own __getstate__, which may raise anything.
        if callable(value) and hasattr(value, "__qualname__"):
            raise Error("unsupported", f"the function {value.__qualname__} can't be stored") from None
        raise Error("unsupported", f"a {name_of(type(value))} can't be stored: {error}") from None


_DENSE_TENSORS: dict[type, Callable[[Any], Any]] = {}

# Encoders are looked up by exact type, because an instance of a subclass would be restored as its base class.
_ENCODERS: dict[type, Callable[[_Encoder, Any, int], Any]] = {
    str: lambda self, it, _: self.counted(it),
    bytes: lambda self, it, _: self.counted(it),
    int: lambda _, it, __: Tagged("python.int", it.to_bytes(it.bit_length() // 8 + 1, "little", signed=True)),
    complex: lambda _, it, __: Tagged("python.complex", (it.real, it.imag)),
    bytearray: lambda self, it, _: Tagged("python.bytearray", bytes(self.counted(it))),
    range: lambda self, it, depth: Tagged(
        "python.range", self.value((it.start, it.stop, it.step), depth + 1)
    ),
    set: lambda self, it, depth: Tagged("python.set", self.items(it, depth + 1)),
    frozenset: lambda self, it, depth: Tagged("python.frozenset", self.items(it, depth + 1)),
    deque: lambda self, it, depth: Tagged("python.deque", (self.items(it, depth + 2), it.maxlen)),
    Counter: lambda self, it, depth: Tagged("python.Counter", self.entries(it, depth + 1)),
    OrderedDict: _Encoder.ordered,
    defaultdict: _Encoder.default_dict,
    PosixPath: lambda _, it, __: Tagged("python.Path", str(it)),
    PurePosixPath: lambda _, it, __: Tagged("python.PurePosixPath", str(it)),
    PureWindowsPath: lambda _, it, __: Tagged("python.PureWindowsPath", str(it)),
    np.ndarray: _Encoder.array,
    np.memmap: lambda self, it, depth: self.array(np.asarray(it), depth),
    Tagged: lambda self, it, depth: Tagged(it.tag, self.value(it.value, depth + 1)),
}
