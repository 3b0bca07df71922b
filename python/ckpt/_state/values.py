"""The state adapters for plain containers, tensors and arrays. All of them restore in place."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import _core
from .._data.rng import GENERATORS, accessors
from .._encoding import arrays, objects, tensors
from .._encoding.decode import Decoder, decode_without_tensors
from .._encoding.encode import encode, has_state_dict
from .._encoding.nodes import MISSING, child_of, fields_of, has_tag, unpacked
from .._types import Tagged
from .base import State, Undo, tensors_in
from .in_place import CONTAINERS, Container, InPlaceDecoder, InPlaceReads, describe_saved, refill


def _as_builtin(container: Container) -> Any:
    """Copies the contents to a dict or list. The class is not stored, since a restore refills in place."""
    return dict(container) if isinstance(container, dict) else list(container)


def _contents(saved: Any) -> Any:
    return unpacked(saved.value if has_tag(saved, "python.OrderedDict") else saved)


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _check_state_dicts(path: str, saved: Any, live: Any, check: _core.Check) -> None:
    """Checks that each object that was saved through its state_dict() has a live one to be loaded into."""
    if "state_dict" in (fields := fields_of(saved, "python.object")):
        if not has_state_dict(live):
            check.mismatch(
                path, f"is a {fields.get('class')} in the checkpoint; put one there before resume()"
            )
    elif isinstance(
        saved := saved.value if has_tag(saved, "python.OrderedDict") else saved, dict | list | tuple
    ):
        for key, child in saved.items() if isinstance(saved, dict) else enumerate(saved):
            if isinstance(child, Tagged | dict | list | tuple):
                _check_state_dicts(_joined(path, key), child, child_of(live, key), check)


class ContainerState(State):
    def __init__(self, container: Container, reads: InPlaceReads) -> None:
        self._container = container
        self._reads = reads

    def capture(self) -> Any:
        return encode(_as_builtin(self._container), by_state_dict=True)

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return tensors_in(self._container)

    def check(self, saved: Any, check: _core.Check) -> None:
        self._reads.prepare()
        saved, live = _contents(saved), _as_builtin(self._container)
        if isinstance(live, dict):
            fits = isinstance(saved, dict) or has_tag(saved, "python.dict")
        else:
            fits = isinstance(saved, list) or has_tag(saved, "numpy.scalars")
        if fits:
            self._check_parameters("", saved, live, check)
            _check_state_dicts("", saved, live, check)
        else:
            kind = type(self._container).__name__
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and a {kind} here")

    # Parameters must be restored in place, or an optimizer would keep updating the replaced ones.
    def _check_parameters(self, path: str, saved: Any, live: Any, check: _core.Check) -> None:
        if isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf:
            self._reads.check(path, saved, live, check)
        elif isinstance(live, dict | list | tuple) and path.count(".") < 8:
            if has_tag(saved, MISSING):
                return
            saved = fields_of(saved, "python.object").get("entries", saved)
            saved = _contents(saved)
            for key, value in live.items() if isinstance(live, dict) else enumerate(live):
                if isinstance(value, torch.Tensor | dict | list | tuple):
                    self._check_parameters(_joined(path, key), child_of(saved, key), value, check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        live = _as_builtin(self._container)
        decoder = InPlaceDecoder(loader, self._reads)
        new = decoder.decode(saved, live)
        loader.wait()
        refill(self._container, decoder.merged(live, _as_builtin(new)))

    def mark(self) -> Undo:
        containers: dict[int, tuple[Container, Any]] = {}
        scalars: list[tuple[torch.Tensor, torch.Tensor]] = []
        parameters: list[torch.Tensor] = []
        generators: list[Callable[[], object]] = []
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
            elif isinstance(value, GENERATORS):
                get_state, set_state = accessors(value)
                generators.append(partial(set_state, get_state()))
            elif objects.is_plain_object(value) and not has_state_dict(value):
                waiting.append(vars(value))

        def undo() -> None:
            for reset in generators:
                reset()
            for container, contents in containers.values():
                refill(container, contents)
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
        return encode(tensors.without_subclass(self._tensor))

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return [self._tensor]

    def holds_weights(self) -> bool:
        return self._tensor.requires_grad

    def check(self, saved: Any, check: _core.Check) -> None:
        self._reads.check("", saved, self._tensor, check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._reads.begin()
        if tensors.is_viewable(self._tensor):
            loader.read_into(
                fields_of(saved, "torch.Tensor").get("data", saved), tensors.view_of(self._tensor)
            )
            return
        values = InPlaceDecoder(loader, self._reads).decode(saved, self._tensor)
        loader.wait()
        if values is not self._tensor:
            with torch.no_grad():
                self._tensor.copy_(values)

    def mark(self) -> Undo:
        return ContainerState([self._tensor], self._reads).mark()


class ArrayState(State):
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def capture(self) -> Any:
        return encode(np.asarray(self._array))

    def check(self, saved: Any, check: _core.Check) -> None:
        inner = saved.value if isinstance(saved, Tagged) and saved.tag == "numpy.ndarray" else saved
        if isinstance(inner, tuple) and inner is not saved:
            array = decode_without_tensors(saved)
            form = arrays.describe(array)
        elif has_tag(saved, "numpy.objects"):
            form = f"object{list(saved.value[0])}"
        else:
            form = describe_saved(inner)
        if form != arrays.describe(self._array):
            check.mismatch("", f"is {form} in the checkpoint and {arrays.describe(self._array)} here")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        values = Decoder(loader).decode(saved)
        loader.wait()
        self._array[...] = values
