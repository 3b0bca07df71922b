"""What the Lightning and Hugging Face adapters have in common. In both, the framework owns the loop."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from . import _core
from ._arguments import names_of
from ._data import rng
from ._encoding.decode import Decoder
from ._encoding.encode import encode
from ._manager import Manager
from ._state.base import State, tensors_in
from ._store import Store
from ._types import Error, PathLike, Progress


class DeferredState(State):
    """Saves what `capture` returns. A restore only fills `restored`, which the adapter applies later."""

    def __init__(self, capture: Callable[[], Any]) -> None:
        self._capture = capture
        self.restored: Any = None

    def capture(self) -> Any:
        return encode(self._capture())

    def check(self, saved: Any, check: _core.Check) -> None:
        pass

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self.restored = Decoder(loader).decode(saved)


def scalars_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics that are single numbers, as floats."""

    def is_scalar(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)

    return {name: float(value) for name, value in metrics.items() if is_scalar(value)}


class FrameworkRun:
    """Owns the Manager and the patches to the framework's objects during one call of fit() or train().

    Closing `cleanup` undoes the patches and releases the store.
    """

    def __init__(self, directory: PathLike, options: Mapping[str, Any]) -> None:
        options = dict(options)
        if not options.keys() & {"every", "every_epochs", "every_seconds"}:
            options["every_epochs"] = 1
        self._directory = _core.directory_to_write(os.fsencode(directory))
        self._keeps_best = False
        health = options.get("health", True)
        # The framework chooses the batch size, and would ignore advice to use smaller micro-batches.
        options["health"] = {"shrink_micro_batch": False} | (
            dict(health) if isinstance(health, Mapping) else {"enabled": health}
        )
        self.cleanup = ExitStack()
        self.manager = Manager(self._directory, **options)
        self.cleanup.callback(self.manager._release)
        self.cleanup.push(lambda _kind, error, _traceback: self.manager._record_failure(error))
        self.at = Progress()
        self.metrics: dict[str, float] = {}  # the results of any validation since the last step
        self._loss: Any = None
        self._rng: dict[str, Any] = {}
        self._gpus: list[torch.device] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Patches a method until the run ends: a call becomes `wrapper(original, *args, **kwargs)`."""
        if not hasattr(owner, name):
            raise Error(
                "unsupported", f"this version of {type(owner).__module__} has no {name}, which libckpt needs"
            )
        method, was_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
        self.cleanup.callback(lambda: setattr(owner, name, method) if was_own else delattr(owner, name))

    def resume(self, model: torch.nn.Module, options: Mapping[str, Any], counters: str) -> None:
        """Resumes the run. `counters` names the tracked state that holds the framework's step and epoch."""
        if not options.get("init_from"):
            if counters in names_of(options.get("skip")):
                raise Error(
                    "invalid_argument",
                    f"a run can't go on without '{counters}'; to start anew, use init_from",
                )
            if only := names_of(options.get("only")):
                options = {**options, "only": [*only, counters]}
        self.at = self.manager.resume(**options)
        self._keeps_best = bool(Store(self._directory).policy().get("keep_best"))
        self._gpus = list(dict.fromkeys(it.device for it in model.parameters() if it.is_cuda))
        self._rng = rng.capture(self._gpus)

    def restore_resumed_rng(self) -> None:
        """Resets the global generators to their state after resume().

        The framework's set-up draws from them between resume() and the first batch.
        """
        rng.restore(self._rng, self._gpus)

    def record_batch(self, batch: Any, loss: Any) -> None:
        """Counts the batch's samples and adds `loss` to the step's loss, which may span several batches."""
        first = next((it for it in tensors_in(batch) if it.dim() > 0), ())
        self.at.samples += len(first) * self.at.world_size
        self.at.epoch_samples += len(first) * self.at.world_size
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def close(self) -> None:
        """Closes the Manager. If a signal came after the last step, it then raises SystemExit."""
        manager = self.manager
        manager._close(self.at)
        is_preempted = manager._core.has_unanswered_signal()
        if is_preempted:
            manager._core.note_stop()
        manager._release()
        if is_preempted:
            raise SystemExit(_core.EXIT_PREEMPTED)

    def finish_step(self, step: int) -> None:
        """Reports the end of a step to the Manager, or of an epoch if `step` has not changed.

        After a preemption signal, it raises SystemExit once this step is on disk.
        """
        loss, metrics = (
            self._loss,
            {name: it for name, it in self.metrics.items() if name not in ("loss", "major")},
        )
        self._loss, self.metrics = None, {}
        if step == self.at.step:
            self.manager.start_epoch(self.at)
            return
        self.at.step = step
        advice = self.manager.after_step(self.at, loss, **metrics)
        if advice.stop:
            self.manager.close(self.at)
            raise SystemExit(_core.EXIT_PREEMPTED)
        if metrics and self._keeps_best and not advice.saved:
            self.manager.record(self.at, **metrics)
