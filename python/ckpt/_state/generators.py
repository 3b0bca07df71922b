"""The state adapter for a random generator that the trainer created."""

import copy
from typing import Any

from .. import _core
from .._data.rng import accessors
from .._types import Error
from .base import State, Undo


class GeneratorState(State):
    is_per_rank = True

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._get, self._set = accessors(generator)

    def capture(self) -> Any:
        return self._get()

    def check(self, saved: Any, check: _core.Check) -> None:
        try:
            # A check must change nothing, so the saved state is tried on a copy.
            accessors(copy.deepcopy(self._generator))[1](saved)
        except (TypeError, ValueError, LookupError, RuntimeError):
            raise Error("mismatch", "it is the state of another kind of generator") from None

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self._set(saved)

    def mark(self) -> Undo:
        state = self._get()

        def undo() -> None:
            self._set(state)

        return undo
