"""Chooses the state adapter for each object that a trainer tracks."""

from typing import Any

import numpy as np
import torch

from .._data.loaders import has_state
from .._data.rng import GENERATORS
from .._types import Error, logger
from .base import State, StateDictState
from .generators import GeneratorState
from .in_place import InPlaceReads
from .modules import ModuleState
from .optimizers import OptimizerState
from .values import CONTAINERS, ArrayState, ContainerState, TensorState


class TrackedStates:
    """The state adapters of one Manager, by name."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self.has_optimizer = False
        self._states: dict[str, State] = {}
        self._modules: list[ModuleState] = []
        self._reads = InPlaceReads()

    def state_of(self, name: str, thing: Any) -> State:
        if isinstance(thing, State):
            return thing
        if isinstance(thing, torch.nn.Module):
            return ModuleState(thing, self._reads, self._overlap)
        if isinstance(thing, torch.optim.Optimizer):
            return OptimizerState(thing, self._modules, self._overlap)
        if has_state(thing):
            return StateDictState(thing)
        if isinstance(thing, CONTAINERS):
            return ContainerState(thing, self._reads)
        if isinstance(thing, torch.Tensor):
            return TensorState(thing, self._reads)
        if isinstance(thing, np.ndarray):
            return ArrayState(thing)
        if isinstance(thing, GENERATORS):
            return GeneratorState(thing)
        advice = "give it state_dict() and load_state_dict(), or keep its values in a dict and track that"
        if isinstance(thing, torch.utils.data.DataLoader):
            advice = "iterate over manager.batches(loader, at) instead"
        raise Error("invalid_argument", f"can't track '{name}', a {type(thing).__name__}: {advice}")

    def add(self, name: str, state: State) -> None:
        self._states[name] = state
        self.has_optimizer |= isinstance(state, OptimizerState)
        if isinstance(state, ModuleState):
            self._modules.append(state)

    def has(self, thing: Any) -> bool:
        """Whether `thing` is tracked through its state_dict()."""
        return any(isinstance(it, StateDictState) and it.owner is thing for it in self._states.values())

    def warn_about_unsavable_state(self) -> None:
        """Tries to capture each state now, because the first save may be hours away."""
        for name, state in self._states.items():
            try:
                state.capture()
            except Error as error:
                logger.warning("as it is now, '%s' can't be saved: %s", name, error)
