"""What the Lightning and Hugging Face adapters have in common. In both, the framework owns the loop."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from . import _core
from ._arguments import health_settings, names_of
from ._checkpoint import is_bookkeeping
from ._data import rng
from ._distributed import shards
from ._encoding.decode import Decoder
from ._encoding.encode import encode
from ._encoding.nodes import set_per_rank
from ._manager import Manager
from ._state.base import State, tensors_in
from ._store import Store
from ._training.metrics import StepMetrics
from ._types import CheckpointInfo, Error, PathLike, Progress, logger

# A framework's entry with fewer bytes of tensors than this is saved by every rank.
_PER_RANK_BYTES = 1 << 20


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Patches a method until the block ends: a call becomes `wrapper(original, *args, **kwargs)`."""
    if not hasattr(owner, name):
        raise Error(
            "unsupported",
            f"this version of {type(owner).__module__} has no {name}, which libckpt needs; "
            "install a version that docs/frameworks.md lists",
        )
    method, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, method)
        else:
            delattr(owner, name)


class DeferredState(State):
    """Saves what `capture` returns. A restore only fills `restored`, which the adapter applies later."""

    def __init__(self, capture: Callable[[], dict[str, Any]]) -> None:
        self._capture = capture
        self.restored: Any = None

    def capture(self) -> Any:
        entries = self._capture()
        encoded = encode(entries)
        # Loaders and callbacks differ between ranks, and one replicated tensor in an entry would make the
        # core keep only rank 0's values. So only large entries, such as averaged weights, are replicated.
        for key, value in entries.items() if isinstance(encoded, dict) else ():
            if sum(it.numel() * it.element_size() for it in tensors_in(value)) < _PER_RANK_BYTES:
                set_per_rank(encoded.get(key))
        return encoded

    def check(self, saved: Any, check: _core.Check) -> None:
        pass

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        self.restored = Decoder(loader).decode(saved)


def scalars_of(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics that are single numbers, as floats."""

    def is_scalar(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)

    return {name: float(value) for name, value in metrics.items() if is_scalar(value)}


def warn_of_early_stop() -> None:
    logger.warning(
        "this run has stopped early because of its early-stopping callback, and trains no further; to go "
        "on, roll it back to an earlier checkpoint with `ckpt rollback`"
    )


class FrameworkRun:
    """Owns the Manager and the patches to the framework's objects during one call of fit() or train().

    Closing `cleanup` undoes the patches and releases the store.
    """

    def __init__(self, directory: PathLike, options: Mapping[str, Any]) -> None:
        options = dict(options)
        if all(options.get(it) is None for it in ("every", "every_epochs", "every_seconds", "max_overhead")):
            options["every_epochs"] = 1
        self._directory = _core.directory_to_write(os.fsencode(directory))
        self._keeps_best = False
        self._places = [self._directory, *filter(None, [options.get("mirror")])]
        # The framework chooses the batch size, and would ignore advice to use smaller micro-batches.
        options["health"] = {"shrink_micro_batch": False} | health_settings(options.get("health", True))
        self.cleanup = ExitStack()
        self.manager = Manager(self._directory, **options)
        self.cleanup.callback(self.manager._release)
        self.cleanup.push(lambda _kind, error, _traceback: self.manager._record_failure(error))
        self.manager._data_order.has_loader = True
        self.at = Progress()
        self.metrics: dict[str, float] = {}  # the results of any validation since the last step
        # The number of ranks that train on different batches. None means all of them.
        self.replicas: int | None = None
        # After a resume from a checkpoint that no adapter wrote, its entries that are not tracked.
        self.imported: dict[str, Any] | None = None
        self._parts: set[str] = set()
        self._loss: Any = None
        self._rng: dict[str, Any] = {}
        self._gpus: list[torch.device] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Patches a method until the run ends: a call becomes `wrapper(original, *args, **kwargs)`."""
        self.cleanup.enter_context(wrapped(owner, name, wrapper))

    def track(self, **things: Any) -> None:
        self.manager.track(**things)
        self._parts.update(things)

    def latest(self) -> CheckpointInfo | None:
        """Returns the latest checkpoint, from the mirror if this host's disk has none."""
        for place in self._places:
            try:
                return Store(place).find("latest")
            except Error as error:
                if error.code != "not_found":
                    raise
        return None

    def _resume_imported(self, options: Mapping[str, Any], counters: str) -> bool:
        """Resumes from an imported checkpoint. Returns False if the latest one has the part `counters`."""
        latest = self.latest()
        if latest is None:
            return False
        with Store(latest.path.parent).open(latest.id) as checkpoint:
            parts = checkpoint._core.state() if checkpoint._core else {}
            if counters in parts:
                return False
            others = [key for key, it in parts.items() if key not in self._parts and not is_bookkeeping(it)]
            # Lightning restores its own file's other entries. For any other file, resume() warns of them.
            others = [str(it) for it in others] if counters == "lightning" and "loops" in parts else []
            # These options choose among the weights of init_from, which a run with a checkpoint never reads.
            unused = ("init_from", "only", "skip") if options.get("init_from") else ()
            options = {name: it for name, it in options.items() if name not in unused}
            skipped = names_of(options.get("skip"))
            options["skip"] = [*skipped, counters, *others]
            self.at = self.manager.resume(**options)
            self.imported = checkpoint.load([it for it in others if it not in skipped])
        return True

    def resume(self, model: torch.nn.Module, options: Mapping[str, Any], counters: str) -> None:
        """Resumes the run. `counters` names the tracked state that holds the framework's step and epoch."""
        if not options.get("init_from"):
            if counters in names_of(options.get("skip")):
                raise Error(
                    "invalid_argument",
                    f"'{counters}' holds the step and the epoch, so a resume can't skip it; to start at "
                    "step 0 from these weights, use a new directory and init_from",
                )
            if only := names_of(options.get("only")):
                options = {**options, "only": [*only, counters]}
        try:
            self.at = self.manager.resume(**options)
        except Error as error:
            if error.code != "mismatch":
                raise
            mismatch: Error | None = error
        else:
            mismatch = None
        # This is outside the `except` block, so that an error of the second try stands alone.
        if mismatch and not self._resume_imported(options, counters):
            raise mismatch
        self._keeps_best = self.manager._core.keeps_best()
        self._gpus = list(dict.fromkeys(it.device for it in model.parameters() if it.is_cuda))
        self._rng = rng.capture(self._gpus)

    def share_resumed_rng(self, group: Any) -> None:
        """Gives all ranks of the process group `group` the resumed generators of its first rank."""
        shared = [self._rng]
        torch.distributed.broadcast_object_list(shared, torch.distributed.get_global_rank(group, 0), group)
        self._rng = shared[0]

    def restore_resumed_rng(self) -> None:
        """Resets the global generators to their state after resume().

        The framework's set-up draws from them between resume() and the first batch.
        """
        rng.restore(self._rng, self._gpus)

    def record_batch(self, batch: Any, loss: Any) -> None:
        """Counts the batch's samples and adds `loss` to the step's loss, which may span several batches."""
        first = next((it for it in tensors_in(batch) if it.dim() > 0), ())
        samples = len(first) * (self.replicas or self.at.world_size)
        self.at.samples += samples
        self.at.epoch_samples += samples
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            value: Any = loss.detach()
            value = value.full_tensor() if shards.is_sharded(value) else value
            self._loss = value if self._loss is None else self._loss + value

    def is_in_window(self) -> bool:
        """Whether the next batch is one that the run leaves out."""
        skip = self.manager._data_order.skip
        return skip is not None and skip.is_pending(self.at)

    def drop_batches(self, count: int) -> None:
        if skip := self.manager._data_order.skip:
            skip.drop(self.at, count)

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

        After a preemption signal, it raises SystemExit once this step is on disk. It does so too when a
        rewind is due, and leaves that to the next start, because a framework's loop can't go back.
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
        advice, is_rewind_due = self.manager._end_step(self.at, StepMetrics(loss, metrics))
        if is_rewind_due:
            self.manager._core.order_rewind()
            self.manager._release()
            raise SystemExit(_core.EXIT_PREEMPTED)
        if advice.stop:
            self.manager.close(self.at)
            raise SystemExit(_core.EXIT_PREEMPTED)
        if metrics and self._keeps_best and not advice.saved:
            self.manager.record(self.at, **metrics)
