"""Finds the options of optimizers and schedulers that the code has changed since the saved run.

The live values can't show that, because schedulers and some optimizers move them. So a checkpoint also holds
the options that its run started with, and only these are compared with what the code gives now.
libckpt/torch/src/optimizer_options.hpp does the same for LibTorch.
"""

import contextlib
import copy
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._types import logger
from .base import State

Options = dict[str, Any]  # plain values by their path, such as "param_groups.0.lr"

_NO_OPTIONS = {"params", "param_names", "initial_lr", "train_mode", "last_epoch", "_step_count", "_last_lr"}
# A checkpoint of another tool or of release 0.1.0 has only the live values. No usual scheduler moves these.
_CONSTANT = {"lr", "betas", "momentum", "eps", "weight_decay", "gamma", "step_size", "milestones", "T_max"}
# The options that PyTorch's schedulers set.
_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "max_momentum", "base_momentum"}
_MOST_NAMED = 6


def _plain(value: Any) -> Any:
    """Returns the value as JSON would give it back. Raises TypeError unless it is small and plain."""
    if isinstance(value, torch.Tensor | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Sequence | Mapping) and not isinstance(value, bytes) and len(value) <= 256:
        return [_plain(it) for it in (value.items() if isinstance(value, Mapping) else value)]
    raise TypeError


def _leaves(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if key in _NO_OPTIONS:
            continue
        if isinstance(value, list) and value and all(isinstance(it, dict) for it in value):
            for index, it in enumerate(value):
                yield from _leaves(it, f"{prefix}{key}.{index}.")
            continue
        with contextlib.suppress(TypeError):
            yield f"{prefix}{key}", _plain(value)


def _is_same(first: Any, second: Any) -> bool:
    return bool(first == second) or json.dumps(first) == json.dumps(second)  # NaN is not equal to itself.


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def _copy_of(scheduler: Any, state: Any) -> Any:
    """Copies a scheduler's state, which may refer to its optimizer."""
    return copy.deepcopy(state, {id(scheduler.optimizer): scheduler.optimizer})


def _scheduled_options(optimizer: Any) -> list[dict[str, Any]]:
    return copy.deepcopy([{key: it[key] for key in _SCHEDULED if key in it} for it in optimizer.param_groups])


def _is_scheduler(thing: Any) -> bool:
    """Other libraries have base classes of their own. A model or a trainer may also have an `optimizer`."""
    is_named_so = "sched" in f"{type(thing).__module__}.{type(thing).__name__}".lower()
    return hasattr(thing, "optimizer") and (isinstance(thing, LRScheduler) or is_named_so)


def _steps_of(scheduler: Any) -> int:
    """Returns the scheduler's count of steps. A ChainedScheduler has none, but those inside it do."""
    return (
        int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _steps_of(scheduler._schedulers[0])
    )


class _Part:
    """An optimizer or a scheduler."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self.is_optimizer = isinstance(thing, torch.optim.Optimizer)
        self.from_code = self.live()
        self.in_force = self.from_code  # the starting options that the live ones derive from
        self.fresh_state: Any = None

    def live(self) -> Options:
        if not self.is_optimizer:
            state = self.thing.state_dict()
            return dict(_leaves(state)) if isinstance(state, Mapping) else {}
        groups = [it | {"lr": it.get("initial_lr", it.get("lr"))} for it in self.thing.param_groups]
        return dict(_leaves({"param_groups": groups}))

    def guess_saved(self, has_scheduler: bool) -> Options:
        """Returns those restored options that are sure to be the ones that the saved run started with."""

        def is_constant(path: str) -> bool:
            *owner, key = path.split(".")
            group = self.thing.param_groups[int(owner[1])] if self.is_optimizer else {}
            if key == "lr":
                return "initial_lr" in group or not has_scheduler
            return key in _CONSTANT and not (key in ("betas", "momentum") and "max_momentum" in group)

        return {path: it for path, it in self.live().items() if is_constant(path)}

    def replaced(self, saved: Options) -> Options:
        """Returns the saved options that have replaced other ones from the code."""
        live = self.live()
        return {
            path: saved[path]
            for path, it in self.from_code.items()
            if path in saved and not _is_same(saved[path], it) and not _is_same(live.get(path), it)
        }

    def keep_new(self, replaced: Options) -> None:
        if not self.is_optimizer:
            state = self.thing.state_dict()
            for key in replaced.keys() & state.keys():
                new = self.from_code[key]
                state[key] = (
                    type(state[key])(dict(new)) if isinstance(state[key], dict) else copy.deepcopy(new)
                )
            self.thing.load_state_dict(state)
            return
        for path, old in replaced.items():
            _, index, key = path.split(".", 2)
            group, new = self.thing.param_groups[int(index)], self.from_code[path]
            if key == "lr" and "initial_lr" in group:
                _set(group, "initial_lr", new)
            # The new rate keeps the decay that the old one has had.
            if key == "lr" and old and new is not None:
                new *= float(group["lr"]) / old
            _set(group, key, new)


class DeclaredOptions:
    """The options that the code gave to the tracked optimizers and schedulers."""

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}
        self._late_schedulers: list[Any] = []
        self._has_resumed = False
        self._text: str | None = None
        self.resumed: str | None = None

    def watch(self, name: str, thing: Any) -> None:
        if type(thing).__name__ == "AcceleratedScheduler":
            thing = thing.scheduler
        if isinstance(thing, torch.optim.Optimizer) or _is_scheduler(thing):
            self._parts[name], self._text = _Part(thing), None
        elif isinstance(thing, State) and hasattr(thing, "restored"):
            self._late_schedulers.append(thing)

    def capture(self) -> str | None:
        if self._text is None and self._parts:
            self._text = json.dumps({name: it.in_force for name, it in self._parts.items()})
        return self._text

    def before_resume(self, keep_new: bool) -> None:
        self.resumed = None
        if self._has_resumed:
            return
        self._has_resumed, self._text = True, None
        for part in self._parts.values():
            part.from_code = part.in_force = part.live()
            if keep_new and part.is_optimizer:
                part.fresh_state = _scheduled_options(part.thing)
            elif keep_new:
                part.fresh_state = _copy_of(part.thing, part.thing.state_dict())

    def after_resume(self, keep_new: bool, rank: int) -> None:
        stored = json.loads(self.resumed or "{}")
        has_scheduler = not all(it.is_optimizer for it in self._parts.values())
        replaced: dict[str, Options] = {}
        for name, part in self._parts.items():
            if found := part.replaced(stored[name] if name in stored else part.guess_saved(has_scheduler)):
                replaced[name] = found
            is_known = name in stored and not keep_new
            part.in_force = part.from_code | (found if is_known else {})
        self._text = None
        if keep_new:
            self._keep_new(replaced)
        elif replaced and rank == 0:
            self._warn(replaced)

    def _warn(self, replaced: dict[str, Options]) -> None:
        lines = [
            f"{name}.{path} is {old!r}, not {self._parts[name].from_code[path]!r}"
            for name, options in replaced.items()
            for path, old in options.items()
            if not path.endswith("base_lrs")  # These repeat the optimizer's learning rates.
        ]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
        if lines:
            logger.warning(
                "the saved options have replaced those from the code: %s. To keep the new ones, resume with "
                "keep_new_options=True",
                "; ".join(lines),
            )

    def _keep_new(self, replaced: dict[str, Options]) -> None:
        for name, options in replaced.items():
            self._parts[name].keep_new(options)
        for name, part in self._parts.items():
            if not part.is_optimizer:
                continue
            groups = part.thing.param_groups
            own = {
                key: it
                for key, it in self._parts.items()
                if not it.is_optimizer and it.thing.optimizer.param_groups is groups
            }
            is_rate_new = any(it.rpartition(".")[2] in _SCHEDULED for it in replaced.get(name, ()))
            if own and (is_rate_new or own.keys() & replaced.keys()):
                _run_schedule_again(part, list(own.values()))
            # A framework's scheduler gets its restored state only once the framework has built it.
            for late in self._late_schedulers if is_rate_new else ():
                if isinstance(late.restored, dict) and len(late.restored.get("base_lrs", ())) == len(groups):
                    late.restored["base_lrs"] = [it.get("initial_lr", it["lr"]) for it in groups]
                    late.restored["_last_lr"] = [it["lr"] for it in groups]


def _run_schedule_again(optimizer: _Part, schedulers: list[_Part]) -> None:
    """Takes the new schedulers from their start to the restored step, if they depend on nothing else."""
    groups = optimizer.thing.param_groups
    is_repeatable = all(
        isinstance(it.thing, LRScheduler) and not isinstance(it.thing, ReduceLROnPlateau) and it.fresh_state
        for it in schedulers
    )
    if not is_repeatable or len(optimizer.fresh_state or ()) != len(groups):
        return
    restored = [(it.thing, _copy_of(it.thing, it.thing.state_dict())) for it in schedulers]
    reached = _scheduled_options(optimizer.thing)

    def start_from(options: list[dict[str, Any]], states: list[tuple[Any, Any]]) -> None:
        for group, values in zip(groups, options, strict=True):
            for key, value in values.items():
                _set(group, key, value)
        for scheduler, state in states:
            scheduler.load_state_dict(_copy_of(scheduler, state))

    try:
        targets = [_steps_of(it.thing) for it in schedulers]
        start_from(optimizer.fresh_state, [(it.thing, it.fresh_state) for it in schedulers])
        with warnings.catch_warnings(action="ignore"):  # They warn that the optimizer has not stepped.
            for part, target in zip(schedulers, targets, strict=True):
                for _ in range(target - _steps_of(part.thing)):
                    part.thing.step()
    except (ValueError, TypeError, AttributeError) as error:
        start_from(reached, restored)
        logger.warning(
            "the new schedule can't be run up to this step, so it goes on from the saved rate: %s", error
        )
