"""Wraps each tracked part's adapter, and checks that the objects in its saved state can be rebuilt."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _core
from .._encoding import classes
from .._encoding.nodes import MISSING, Path, entries_of, fields_of, has_tag, nodes_in
from .._encoding.scope import Scope
from .base import State, StateDictState


@dataclass
class SharedByParts:
    """What the parts of one Manager know of each other."""

    states: Mapping[str, State]
    tracked: dict[str, Any] = field(default_factory=dict)
    held: dict[str, Any] = field(default_factory=dict)


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Part:
    """Passes the core's calls on to an adapter, within the scope that its encoders and decoders need."""

    def __init__(self, name: str, state: State, shared: SharedByParts) -> None:
        self._name = name
        self._state = state
        self._shared = shared

    def __getattr__(self, method: str) -> Any:
        return getattr(self._state, method)

    def _scope(self, **options: Any) -> Scope:
        return Scope(self._name, self._shared.tracked, self._shared.held, **options)

    def _restoring(self, saved: Any) -> Scope:
        surveys = self._surveys()
        return self._scope(survey=lambda: surveys, is_restore=True, saved=saved)

    def _surveys(self) -> Iterator[None]:
        for state in (
            self._state,
            *(it for it in self._shared.states.values() if it is not self._state),
        ):
            # A state that can't be captured before its first step holds no class yet.
            with self._scope().active(), contextlib.suppress(Exception):
                state.survey()
            yield

    def _chosen(self, saved: Any, selection: _core.Check | _core.Loader) -> Any:
        if not self._state.has_selectable_entries:
            return saved
        return {key: it for key, it in (entries_of(saved) or {}).items() if selection.wanted(str(key))}

    # An imported object that can't be rebuilt stays a Tagged value, since the trainer may never use it. An
    # optimizer does use all of its state, so there it is a mismatch.
    # A dense tensor of an unknown subclass becomes a plain one.
    def _may_stay_inert(self, node: Any) -> bool:
        is_optimizer = isinstance(self._state, StateDictState) and isinstance(
            self._state.owner, torch.optim.Optimizer
        )
        return has_tag(node, "torch.Tensor") or (has_tag(node, *classes.IMPORTED) and not is_optimizer)

    def capture(self) -> Any:
        with self._scope().active():
            return self._state.capture()

    def check(self, saved: Any, check: _core.Check) -> None:
        if has_tag(saved, MISSING):
            return
        scope, chosen = self._restoring(saved), self._chosen(saved, check)
        reasons: dict[str, Path] = {}
        for path, node, reason in classes.obstacles(chosen, scope):
            if not self._may_stay_inert(node):
                reasons.setdefault(reason, path)
        for path, node in nodes_in(chosen):
            if (mesh := fields_of(node, "torch.sharded").get("mesh")) and node.value.get("ranks") != _ranks():
                reason = (
                    f"is a tensor subclass in shards, which resumes only on {node.value.get('ranks')} ranks"
                )
                reasons.setdefault(f"{reason}, with a mesh of {list(mesh)}", path)
        for reason, path in reasons.items():
            check.mismatch(_dotted(path), reason)
        with scope.active():
            self._state.check(saved, check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        if has_tag(saved, MISSING):
            return
        scope = self._restoring(saved)
        for path, node, reason in classes.obstacles(self._chosen(saved, loader), scope):
            is_dense = has_tag(node, "torch.Tensor")
            outcome = "is a plain tensor now" if is_dense else "keeps its live value, or else is inert data"
            loader.warn(f"{_dotted(path) or 'it'} {reason}. It {outcome}")
            break
        with scope.active():
            self._state.restore(saved, loader)


def _ranks() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
