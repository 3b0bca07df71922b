"""Converts a checkpoint's state tree to Python values. It never imports or calls a name from a file."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from .. import _core
from .._types import Error, Tagged
from . import arrays, classes, objects
from .encode import FACTORIES, has_state_dict
from .forms import exactly, plain
from .nodes import METADATA, METADATA_KEY, MISSING, PACKED, child_of, fields_of, has_tag, nodes_in, unpacked
from .scope import Scope, active_scope
from .special import special_for

if TYPE_CHECKING:
    import torch


class Reader(Protocol):
    """Reads saved tensors. read_into() queues a read, and wait() completes all queued reads."""

    def read_into(self, saved: _core.SavedTensor, target: _core.TensorView, /) -> None: ...
    def wait(self) -> None: ...


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "python.int": lambda it: int.from_bytes(it, "little", signed=True),
    "python.complex": lambda it: complex(*it),
    "python.bytearray": lambda it: bytearray(memoryview(it)),
    "python.range": lambda it: range(*it),
    "python.Path": Path,
    "python.PurePosixPath": PurePosixPath,
    "python.PureWindowsPath": PureWindowsPath,
    "numpy.ndarray": lambda it: arrays.array_from_bytes(*it),
    "numpy.scalar": lambda it: arrays.array_from_bytes(*it)[()],
    "numpy.scalars": lambda it: list(np.array(it[1], arrays.dtype_of(it[0]))),
    "numpy.dtype": arrays.dtype_of,
}
# These hold any values, so each checks only its own outer form.
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "python.deque": lambda it: deque(exactly(exactly(it, tuple)[0], list), plain(it[1])),
    "python.Counter": lambda it: Counter(exactly(it, dict)),
    "python.OrderedDict": lambda it: OrderedDict(exactly(it, dict)),
    "python.defaultdict": lambda it: defaultdict(FACTORIES[exactly(it, tuple)[0]], exactly(it[1], dict)),
    "numpy.objects": lambda it: np.fromiter(exactly(exactly(it, tuple)[1], list), object).reshape(
        plain(it[0])
    ),
}
_OBJECTS = ("python.object", "pickle.object", "torch.subclass")

# The result for a value that the checkpoint lacks and that has no live value. Its dict or set leaves it out.
_ABSENT = object()


def _holds_inert_keys(saved: Any, decoded: Any) -> bool:
    """Whether a dict within a tagged node had to stay a list of pairs, so that the node can't be built."""
    inner = exactly(decoded, tuple)[-1] if has_tag(saved, "python.defaultdict") else decoded
    return has_tag(inner, "python.dict")


def with_metadata(entries: Mapping[Any, Any], metadata: Any) -> dict[Any, Any]:
    """Returns the entries as a module's state_dict() would."""
    state = OrderedDict(entries)
    vars(state)["_metadata"] = metadata
    return state


class Decoder:
    """Decodes saved values. The tensors that it returns hold their data only after `reader.wait()`.

    Tensors that were tied when they were saved are decoded as one object.
    """

    # A tensor inside an object goes where this one is, if it replaces no live tensor.
    neighbor: Any = None

    def __init__(self, reader: Reader, scope: Scope | None = None) -> None:
        self.reader = reader
        self._scope = scope or active_scope()
        self._decoded: dict[tuple[str, int], Any] = {}
        self._in_object = False

    def share_tensors_with(self, other: "Decoder") -> Self:
        """Makes the two decode a tensor that both meet as one object."""
        self._decoded = other._decoded
        return self

    def decode(self, saved: Any, live: Any = None) -> Any:
        """Decodes `saved` to replace `live`. Each tensor goes to the device of the one that it replaces."""
        value = self._decode(saved, live)
        return None if value is _ABSENT else value

    def _decode(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, _core.SavedTensor):
            return self.tensor(saved, live)
        if isinstance(saved, dict):
            return self._entries(saved, live)
        if isinstance(saved, list | tuple):
            return type(saved)(self.decode(value, child_of(live, key)) for key, value in enumerate(saved))
        if not isinstance(saved, Tagged):
            return saved
        try:
            return self._tagged(saved, live)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise Error(
                "unsupported", f"the checkpoint holds a {saved.tag!r} of an unknown form: {error}"
            ) from None

    def _entries(self, saved: Mapping[Any, Any], live: Any) -> dict[Any, Any]:
        if has_tag(metadata := saved.get(METADATA_KEY), METADATA):
            rest = {key: it for key, it in saved.items() if it is not metadata}
            return with_metadata(self._entries(rest, live), exactly(self.decode(metadata.value), dict))
        entries = {}
        for key, child in saved.items():
            if (value := self._decode(child, child_of(live, key))) is not _ABSENT:
                entries[key] = value
            elif isinstance(live, Mapping) and key in live:
                entries[key] = None
        return entries

    def allocate(self, saved: _core.SavedTensor, live: Any) -> "torch.Tensor":
        """Returns the tensor to read `saved` into."""
        import torch

        from .._distributed import shards
        from . import subclasses, tensors

        dtype = tensors.dtype_named(saved.dtype)
        if shards.is_sharded(live) and saved.shape == tuple(live.shape):
            if subclasses.is_wrapper(local := shards.local_part(live)):
                return subclasses.as_shard(torch.empty(local.shape, dtype=dtype, device=local.device), live)
            return torch.empty_like(live, dtype=dtype)
        device = live.device if isinstance(live, torch.Tensor) and live.is_cuda else "cpu"
        return torch.empty(saved.shape, dtype=dtype, device=device)

    def tensor(self, saved: _core.SavedTensor, live: Any, stride: Any = None) -> Any:
        from . import subclasses, tensors

        if ("torch", saved.id) not in self._decoded:
            if not self._in_object and stride is None:
                tensor = self.allocate(saved, live)
            else:
                tensor = Decoder.allocate(
                    self, saved, self.neighbor if live is None and saved.shape else live
                )
                if stride is not None:
                    tensor = subclasses.empty_strided(saved.shape, stride, tensor)
            self._decoded["torch", saved.id] = tensor
            self.reader.read_into(saved, tensors.view_of(tensor))
        return self._decoded["torch", saved.id]

    def takes(self, live: Any) -> bool:
        """Whether the live object is given the saved data, instead of being replaced by a new one."""
        return False

    def merged(self, live: Any, new: Any) -> Any:
        """Returns what to put where `live` was, inside an object that takes() has accepted."""
        return new

    def _array(self, saved: _core.SavedTensor) -> Any:
        if ("numpy", saved.id) not in self._decoded:
            self._decoded["numpy", saved.id] = array = np.empty(saved.shape, saved.dtype)
            self.reader.read_into(saved, arrays.view_of(array))
        return self._decoded["numpy", saved.id]

    def _tagged(self, saved: Tagged, live: Any) -> Any:
        tag, value, scope = saved.tag, saved.value, self._scope
        if tag == PACKED:
            return unpacked(saved)
        if tag == MISSING and scope.is_restore:
            return _ABSENT if live is None else live
        if tag == "numpy.ndarray" and isinstance(value, _core.SavedTensor):
            return self._array(value)
        if tag in ("python.dict", "python.set", "python.frozenset"):
            return self._hashed(saved, live)
        if tag in _OBJECTS:
            return self._object(saved, live)
        if tag == "python.same":
            return self._same(saved, live)
        if tag == "ckpt.tracked" and value in scope.tracked:
            return scope.tracked[value]
        if tag in ("python.global", "pickle.global") and (found := classes.find(saved, scope)) is not None:
            return found
        if tag.startswith("torch."):
            return self._torch_value(saved, live)
        # The live value is put into the saved form.
        if tag == "python.defaultdict":
            live = (None, live)
        elif tag == "python.deque":
            live = (list(live),) if isinstance(live, deque) else None
        value = self.decode(value, live if tag in _CONTAINERS else None)
        if tag in _CONTAINERS and not _holds_inert_keys(saved, value):
            return _CONTAINERS[tag](value)
        return _BUILDERS[tag](plain(value)) if tag in _BUILDERS else Tagged(tag, value)

    def _hashed(self, saved: Tagged, live: Any) -> Any:
        """Decodes a set, or a dict that is stored as pairs. It stays tagged if its keys are inert."""
        is_dict = saved.tag == "python.dict"
        items = saved.value if isinstance(saved.value, list) else plain(self.decode(saved.value))
        # A dict that has parameters for keys must go on having the live ones.
        live_keys = list(live) if is_dict and isinstance(live, Mapping) and len(live) == len(items) else None
        keys = [
            self._decode(key, child_of(live_keys, index) if isinstance(key, _core.SavedTensor) else None)
            for index, key in enumerate(it[0] if is_dict else it for it in items)
        ]
        try:
            hash(tuple(keys))
        except TypeError:
            return Tagged(saved.tag, self.decode(saved.value))
        if is_dict:
            return self._entries(
                {key: it[1] for key, it in zip(keys, items, strict=True) if key is not _ABSENT}, live
            )
        return (set if saved.tag == "python.set" else frozenset)(it for it in keys if it is not _ABSENT)

    def _same(self, saved: Tagged, live: Any) -> Any:
        """Decodes a reference to an object, which an adapter may reach before the object itself."""
        if saved.value in self._scope.built:
            return self._scope.built[saved.value]
        for _, node in nodes_in(self._scope.saved):
            if fields_of(node, "python.object").get("id") == saved.value:
                return self._object(node, live)
        return saved

    @contextmanager
    def _inside_object(self) -> Iterator[None]:
        before, self._in_object = self._in_object, True
        try:
            yield
        finally:
            self._in_object = before

    def _object(self, saved: Tagged, live: Any) -> Any:
        fields, scope = fields_of(saved, *_OBJECTS), self._scope
        if (label := fields.get("id")) in scope.built:
            return scope.built[label]

        def remember(instance: Any) -> Any:
            if label is not None:
                scope.built[label] = instance
            return instance

        if "state_dict" in fields and scope.is_restore:
            return self._load_into(remember(live), fields)
        remember(Tagged("python.same", label))  # Inert data refers to itself in this way.
        kind = classes.find(saved, scope, live)
        is_strict = scope.is_restore and saved.tag not in classes.IMPORTED
        if kind is None or not (is_strict or classes.is_whole(saved, scope)):
            is_kept = scope.is_restore and kind is type(live)
            return remember(live if is_kept else Tagged(saved.tag, self.decode(saved.value)))
        if saved.tag == "pickle.object":
            fields = objects.fields_of_import(kind, fields) or {}
        try:
            with self._inside_object():
                build = self._wrapper if saved.tag == "torch.subclass" else self._instance
                return remember(build(kind, fields, live if type(live) is kind else None, remember))
        except (Error, MemoryError):
            raise
        except Exception as error:  # It runs the class's own __setstate__, which may raise anything.
            if any(has_tag(it, MISSING) for _, it in nodes_in(saved)):
                return remember(_ABSENT if live is None else live)
            raise Error(
                "mismatch", f"a saved {classes.name_in(saved)} can't be rebuilt: {error!r}"
            ) from error

    def _load_into(self, live: Any, fields: dict[str, Any]) -> Any:
        if not has_state_dict(live):
            raise Error("mismatch", f"a saved {fields.get('class')} needs a live one to be loaded into")
        before = live.state_dict()
        # This reads into new memory, because load_state_dict() decides what goes where.
        state: Any = Decoder(self.reader, self._scope).decode(fields["state_dict"], before)
        if hasattr(before, "_metadata") and not hasattr(state, "_metadata"):
            state = with_metadata(state, before._metadata)
        self.reader.wait()
        live.load_state_dict(state)
        return live

    def _instance(self, kind: Any, saved: dict[str, Any], live: Any, remember: Callable[[Any], Any]) -> Any:
        if issubclass(kind, enum.Enum):
            if (member := objects.member_of(kind, self.decode(saved))) is None:
                raise ValueError("it has no such member")
            return member
        if special := special_for(kind):
            state = special.check(self.decode(saved["state"]))
            self.reader.wait()
            if live is None or special.set is None or not self.takes(live):
                return special.make(kind, state)
            special.set(live, state)
            return live
        before = _fields_if_any(objects.take_apart, live)
        in_place = live is not None and objects.is_mutable(kind, saved) and self.takes(live)
        arguments = self.decode(saved.get("arguments", ()), before.get("arguments"))
        instance = remember(live if in_place else objects.create(kind, arguments))
        fields = self.decode({name: it for name, it in saved.items() if name != "arguments"}, before)
        stale = list(before.get("attributes", ())) if in_place else []
        if in_place:
            fields |= {
                name: self.merged(before.get(name), fields[name]) for name in fields if name != "state"
            }
        if "state" in fields:
            self.reader.wait()  # __setstate__ may use the tensors' values.
        objects.fill(instance, fields, stale)
        return instance

    def _wrapper(self, kind: Any, saved: dict[str, Any], live: Any, _remember: object) -> Any:
        from . import subclasses

        before = _fields_if_any(subclasses.take_apart, live)
        fields = self.decode(saved, before)
        for name in fields.keys() & {"tensors", "attributes"}:
            exactly(fields[name], dict)
        if before and subclasses.is_unchanged(
            fields, before | subclasses.outline_of(live) | {"class": fields["class"]}
        ):
            return live
        self.reader.wait()
        return subclasses.rebuild(kind, fields)

    def _torch_value(self, saved: Tagged, live: Any) -> Any:
        import torch

        from . import tensors

        tag = saved.tag
        try:
            if tag == "torch.Tensor":
                return self._tensor_with_details(saved, live)
            if tag == "torch.sharded" and self._scope.is_restore:
                return self._shard(saved.value, live)
            value = self.decode(saved.value)
            if tag == "torch.lazy":
                lazy = torch.nn.UninitializedParameter if value else torch.nn.UninitializedBuffer
                return live if torch.nn.parameter.is_lazy(live) else lazy()
            if tag in tensors.CONSTANTS:
                return tensors.CONSTANTS[tag](plain(value))
            if tag not in tensors.COMPOSITE_TAGS:
                return Tagged(tag, value)
            # A sparse or quantized tensor can be assembled only after its parts have been read.
            self.reader.wait()
            built = tensors.assemble(tag, plain(value))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(error) from None
        return built.to(live.device) if isinstance(live, torch.Tensor) else built

    def _tensor_with_details(self, saved: Tagged, live: Any) -> Any:
        from . import subclasses

        fields = saved.value
        if not isinstance(fields["data"], _core.SavedTensor):
            raise TypeError("it holds no tensor")
        data = self.tensor(fields["data"], live, fields.get("stride"))
        if ("details", fields["data"].id) not in self._decoded:
            # If its class is not allowed, a load gives the plain tensor.
            kind = classes.find(saved, self._scope, live)
            with self._inside_object():
                before = {} if live is None or kind is None else objects.attributes_of(live)
                attributes = self.decode(fields.get("attributes", {}), before) if kind else {}
            tensor = live if data is live else subclasses.with_details(data, kind, fields)
            objects.set_attributes(tensor, exactly(attributes, dict))
            self._decoded["details", fields["data"].id] = tensor
        return self._decoded["details", fields["data"].id]

    def _shard(self, fields: dict[str, Any], live: Any) -> Any:
        from .._distributed import shards
        from . import subclasses

        like, neighbor = live if shards.is_sharded(live) else self.neighbor, self.neighbor
        if reason := subclasses.why_shards_differ(fields, like):
            raise Error("mismatch", f"a saved tensor {reason}")
        self.neighbor = shards.local_part(like)
        try:
            local = self.decode(fields["local"], self.neighbor if like is live else None)
        finally:
            self.neighbor = neighbor
        return live if like is live and local is shards.local_part(live) else subclasses.as_shard(local, like)


def _fields_if_any(take_apart: Callable[[Any], dict[str, Any]], live: Any) -> dict[str, Any]:
    try:
        return {} if live is None else take_apart(live)
    except Exception:  # A live object that can't be stored can still be replaced.
        return {}


class _NoTensors:
    def read_into(self, saved: _core.SavedTensor, target: _core.TensorView, /) -> None:
        raise Error("unsupported", "the checkpoint holds a tensor where only plain values are allowed")

    def wait(self) -> None:
        pass


def decode_without_tensors(saved: Any) -> Any:
    return Decoder(_NoTensors(), Scope()).decode(saved)
