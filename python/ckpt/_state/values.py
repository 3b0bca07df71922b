"""The state adapters for plain containers, tensors and arrays. All of them restore in place."""

from collections import deque
from typing import Any

import numpy as np
import torch

from .. import _core
from .._encoding import arrays, tensors
from .._encoding.decode import Decoder, child_of, decode_without_tensors, entries_of
from .._encoding.encode import encode
from .._types import Tagged
from .base import State, Undo, tensors_in
from .in_place import InPlaceDecoder, InPlaceReads, describe_saved

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
CONTAINERS = (dict, list, set, deque)


def _refill(container: Container, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _reuse_containers(live: Any, new: Any, taken: set[int]) -> Any:
    """Returns the value `new`, moved into the live containers wherever the types match.

    The trainer may hold references to those containers. `taken` has the ids of the ones already reused.
    """
    if not isinstance(live, CONTAINERS) or type(live) is not type(new) or id(live) in taken:
        return new
    taken.add(id(live))
    if isinstance(new, dict):
        new = {key: _reuse_containers(child_of(live, key), value, taken) for key, value in new.items()}
    elif isinstance(new, list):
        new = [_reuse_containers(child_of(live, key), value, taken) for key, value in enumerate(new)]
    _refill(live, new)
    return live


def _as_builtin(container: Container) -> Any:
    """Copies the contents to a dict or list. The class is not stored, since a restore refills in place."""
    return dict(container) if isinstance(container, dict) else list(container)


class ContainerState(State):
    def __init__(self, container: Container, reads: InPlaceReads) -> None:
        self._container = container
        self._reads = reads

    def capture(self) -> Any:
        return encode(_as_builtin(self._container))

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(tensors_in(self._container))

    def check(self, saved: Any, check: _core.Check) -> None:
        self._reads.prepare()
        if isinstance(self._container, dict):
            fits = entries_of(saved) is not None or (isinstance(saved, Tagged) and saved.tag == "python.dict")
        else:
            fits = isinstance(saved, list)
        if fits:
            self._check_parameters("", saved, _as_builtin(self._container), check)
        else:
            kind = type(self._container).__name__
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and a {kind} here")

    # Parameters must be restored in place, or an optimizer would keep updating the replaced ones.
    def _check_parameters(self, path: str, saved: Any, live: Any, check: _core.Check) -> None:
        if isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf:
            self._reads.check(path, saved, live, check)
        elif isinstance(live, dict | list | tuple) and path.count(".") < 8:
            for key, value in live.items() if isinstance(live, dict) else enumerate(live):
                inner = child_of(entries_of(saved) or saved, key)
                self._check_parameters(f"{path}.{key}" if path else str(key), inner, value, check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        live = _as_builtin(self._container)
        new = InPlaceDecoder(loader, self._reads).decode(saved, live)
        loader.wait()
        _refill(self._container, _reuse_containers(live, _as_builtin(new), set()))

    def mark(self) -> Undo:
        containers: dict[int, tuple[Container, Any]] = {}
        scalars: list[tuple[torch.Tensor, torch.Tensor]] = []
        parameters: list[torch.Tensor] = []
        waiting: list[Any] = [self._container]
        while waiting:
            value = waiting.pop()
            if isinstance(value, torch.Tensor) and value.requires_grad:
                parameters.append(value)
            elif isinstance(value, torch.Tensor) and value.numel() == 1:
                scalars.append((value, value.clone()))
            elif isinstance(value, CONTAINERS) and id(value) not in containers:
                containers[id(value)] = (value, _as_builtin(value))
                # This runs at every step, so it does not search long sequences, such as a history of losses.
                waiting.extend(
                    value.values() if isinstance(value, dict) else value if len(value) <= 256 else ()
                )

        def undo() -> None:
            for container, contents in containers.values():
                _refill(container, contents)
            for tensor, backup in scalars:
                tensor.detach().copy_(backup)
            for parameter in parameters:
                parameter.grad = None

        return undo


class TensorState(State):
    def __init__(self, tensor: torch.Tensor, reads: InPlaceReads) -> None:
        self._tensor = tensor
        self._reads = reads

    def capture(self) -> Any:
        return encode(self._tensor)

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of([self._tensor])

    def holds_weights(self) -> bool:
        return self._tensor.requires_grad

    def check(self, saved: Any, check: _core.Check) -> None:
        self._reads.check("", saved, self._tensor, check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        if tensors.is_viewable(self._tensor):
            loader.read_into(saved, tensors.view_of(self._tensor))
            return
        values = Decoder(loader).decode(saved, self._tensor)
        loader.wait()
        with torch.no_grad():
            self._tensor.copy_(values)

    def mark(self) -> Undo:
        return ContainerState([self._tensor], self._reads).mark()


class ArrayState(State):
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def capture(self) -> Any:
        return encode(self._array)

    def check(self, saved: Any, check: _core.Check) -> None:
        inner = saved.value if isinstance(saved, Tagged) and saved.tag == "numpy.ndarray" else saved
        if isinstance(inner, tuple) and inner is not saved:
            array = decode_without_tensors(saved)
            form = arrays.describe(array)
        else:
            form = describe_saved(inner)
        if form != arrays.describe(self._array):
            check.mismatch("", f"is {form} in the checkpoint and {arrays.describe(self._array)} here")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        values = Decoder(loader).decode(saved)
        loader.wait()
        self._array[...] = values
