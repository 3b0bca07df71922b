"""Converts a checkpoint's state tree to Python values. It never imports or calls a name from a file."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .. import _core
from .._types import Error, Tagged
from . import arrays
from .encode import FACTORIES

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
    "python.set": set,
    "python.frozenset": frozenset,
    "python.deque": lambda it: deque(*it),
    "python.dict": dict,
    "python.Counter": lambda it: Counter(dict(it)),
    "python.OrderedDict": OrderedDict,
    "python.defaultdict": lambda it: defaultdict(FACTORIES[it[0]], it[1]),
    "python.Path": Path,
    "python.PurePosixPath": PurePosixPath,
    "python.PureWindowsPath": PureWindowsPath,
    "numpy.ndarray": lambda it: arrays.array_from_bytes(*it),
    "numpy.scalar": lambda it: arrays.array_from_bytes(*it)[()],
    "numpy.dtype": arrays.dtype_of,
}


def entries_of(saved: Any) -> dict[Any, Any] | None:
    """Returns the undecoded entries of a saved dict or OrderedDict, or None for any other value."""
    if isinstance(saved, Tagged) and saved.tag == "python.OrderedDict":
        saved = saved.value
    return saved if isinstance(saved, dict) else None


def child_of(live: Any, key: Any) -> Any:
    """Returns `live[key]`, or None if `live` has no such child."""
    if isinstance(live, Mapping):
        return live.get(key)
    return live[key] if isinstance(live, list | tuple) and type(key) is int and 0 <= key < len(live) else None


class Decoder:
    """Decodes saved values. The tensors that it returns hold their data only after `reader.wait()`.

    Tensors that were tied when they were saved are decoded as one object.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._decoded: dict[tuple[str, int], Any] = {}

    def decode(self, saved: Any, live: Any = None) -> Any:
        """Decodes `saved` to replace `live`. Each tensor goes to the device of the one that it replaces."""
        if isinstance(saved, _core.SavedTensor):
            return self.tensor(saved, live)
        if isinstance(saved, dict):
            return {key: self.decode(value, child_of(live, key)) for key, value in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(self.decode(value, child_of(live, key)) for key, value in enumerate(saved))
        if not isinstance(saved, Tagged):
            return saved
        try:
            return self._tagged(saved.tag, saved.value, live)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            raise Error(
                "unsupported", f"the checkpoint holds a {saved.tag!r} of an unknown form: {error}"
            ) from None

    def allocate(self, saved: _core.SavedTensor, live: Any) -> "torch.Tensor":
        """Returns the tensor to read `saved` into."""
        import torch

        from .._distributed import shards
        from . import tensors

        if shards.is_sharded(live) and saved.shape == tuple(live.shape):
            return torch.empty_like(live, dtype=tensors.dtype_named(saved.dtype))
        device = live.device if isinstance(live, torch.Tensor) and live.is_cuda else "cpu"
        return torch.empty(saved.shape, dtype=tensors.dtype_named(saved.dtype), device=device)

    def tensor(self, saved: _core.SavedTensor, live: Any) -> Any:
        from . import tensors

        if ("torch", saved.id) not in self._decoded:
            self._decoded["torch", saved.id] = tensor = self.allocate(saved, live)
            self.reader.read_into(saved, tensors.view_of(tensor))
        return self._decoded["torch", saved.id]

    def _array(self, saved: _core.SavedTensor) -> Any:
        if ("numpy", saved.id) not in self._decoded:
            self._decoded["numpy", saved.id] = array = np.empty(saved.shape, saved.dtype)
            self.reader.read_into(saved, arrays.view_of(array))
        return self._decoded["numpy", saved.id]

    def _tagged(self, tag: str, value: Any, live: Any) -> Any:
        if tag == "numpy.ndarray" and isinstance(value, _core.SavedTensor):
            return self._array(value)
        if tag == "python.defaultdict":
            live = (None, live)  # This mirrors the saved form, which is (factory name, entries).
        value = self.decode(value, live if tag in _BUILDERS else None)
        if tag in _BUILDERS:
            return _BUILDERS[tag](value)
        return self._torch_value(tag, value, live) if tag.startswith("torch.") else Tagged(tag, value)

    def _torch_value(self, tag: str, value: Any, live: Any) -> Any:
        import torch

        from . import tensors

        builders: dict[str, Callable[[Any], Any]] = {
            "torch.Size": torch.Size,
            "torch.dtype": tensors.dtype_named,
            "torch.device": torch.device,
        }
        if tag not in builders and tag not in tensors.COMPOSITE_TAGS:
            return Tagged(tag, value)
        if tag in tensors.COMPOSITE_TAGS:
            # A sparse or quantized tensor can be assembled only after its parts have been read.
            self.reader.wait()
        try:
            built = builders[tag](value) if tag in builders else tensors.assemble(tag, value)
        except RuntimeError as error:
            raise ValueError(error) from None
        return (
            built.to(live.device)
            if tag in tensors.COMPOSITE_TAGS and isinstance(live, torch.Tensor)
            else built
        )


class _NoTensors:
    def read_into(self, saved: _core.SavedTensor, target: _core.TensorView, /) -> None:
        raise Error("unsupported", "the checkpoint holds a tensor where none can be")

    def wait(self) -> None:
        pass


def decode_without_tensors(saved: Any) -> Any:
    return Decoder(_NoTensors()).decode(saved)
