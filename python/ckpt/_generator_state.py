"""A random generator of the trainer's own."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import _core
from ._random import bytes_of, json_of, numpy_state_of, python_state_of, state_tensor
from ._state import State, Undo
from ._types import Error


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Its state without tensors, which is also how C++ stores a torch.Generator."""
    if isinstance(generator, torch.Generator):
        return lambda: bytes_of(generator.get_state()), lambda it: generator.set_state(state_tensor(it))
    if isinstance(generator, random.Random):
        return lambda: json_of(generator.getstate()), lambda it: generator.setstate(python_state_of(it))
    if isinstance(generator, np.random.RandomState):
        return lambda: json_of(generator.get_state(legacy=False)), lambda it: generator.set_state(
            numpy_state_of(it)
        )
    bits = generator.bit_generator
    return lambda: json_of(bits.state), lambda it: setattr(bits, "state", numpy_state_of(it))


GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class GeneratorState(State):
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._get, self._set = _accessors(generator)

    def capture(self) -> Any:
        return self._get()

    def check(self, saved: Any, check: _core.Check) -> None:
        try:
            _accessors(copy.deepcopy(self._generator))[1](saved)
        except (TypeError, ValueError, LookupError, RuntimeError):
            raise Error("mismatch", "it is the state of another kind of generator") from None

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._set(saved)

    def mark(self) -> Undo:
        state = self._get()

        def undo() -> None:
            self._set(state)

        return undo
