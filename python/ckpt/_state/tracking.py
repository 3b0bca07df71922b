"""Chooses the state adapter for each object that a trainer tracks."""

from typing import Any

import numpy as np
import torch

from .._data.loaders import has_state
from .._data.rng import GENERATORS
from .._distributed.flat_shards import fsdp_modules
from .._types import Error
from .base import State, StateDictState
from .fsdp import FsdpModuleState
from .generators import GeneratorState
from .in_place import CONTAINERS, InPlaceReads
from .model_files import ModelFiles
from .modules import ModuleState
from .optimizers import OptimizerState
from .parts import Part, SharedByParts
from .pretrained import PretrainedState, pretrained_model_in
from .sharded_optimizers import ShardedOptimizerState, is_sharded_optimizer
from .values import ArrayState, ContainerState, TensorState


class TrackedStates:
    """The state adapters of one Manager, by name."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self.has_optimizer = False
        self.has_scaler = False
        self._states: dict[str, State] = {}
        self._modules: list[Any] = []
        self._model_files = ModelFiles()
        self._reads = InPlaceReads()
        self._shared = SharedByParts(self._states)

    def state_of(self, name: str, thing: Any) -> State:
        if isinstance(thing, State):
            return thing
        if isinstance(thing, torch.nn.Module):
            if fsdp_modules(thing):
                return FsdpModuleState(thing)
            kind = ModuleState if pretrained_model_in(thing) is None else PretrainedState
            return kind(thing, self._reads, self._overlap)
        if isinstance(thing, torch.optim.Optimizer):
            if is_sharded_optimizer(thing):
                return ShardedOptimizerState(thing, self._modules)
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

    def part(self, name: str, state: State) -> Part:
        """Returns the object whose methods the core calls for this state."""
        return Part(name, state, self._shared)

    def add(self, name: str, state: State, thing: Any) -> None:
        self._states[name] = state
        self._shared.tracked[name] = thing
        self.has_optimizer |= isinstance(state, OptimizerState)
        self.has_scaler |= isinstance(thing, torch.GradScaler) and thing.is_enabled()
        if isinstance(state, ModuleState | FsdpModuleState):
            self._modules.append(state)

    def model_files_to_track(self, name: str, thing: Any) -> ModelFiles | None:
        """Notes the pretrained models in `thing`. For the first of all, it returns the state to track."""
        is_first = not self._model_files.models
        self._model_files.add(name, thing)
        return self._model_files if is_first and self._model_files.models else None

    def has(self, thing: Any) -> bool:
        """Whether `thing` is tracked through its state_dict()."""
        return any(isinstance(it, StateDictState) and it.owner is thing for it in self._states.values())
