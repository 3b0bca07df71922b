"""ckpt.Manager, which connects a Python training loop to the core's Manager."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, Unpack

from . import _core
from ._arguments import (
    Retention,
    counts_of,
    int_if_whole,
    mirror_settings,
    names_of,
    numbers_of,
    setting_texts,
)
from ._encoding.config import encode_config
from ._encoding.decode import decode_without_tensors
from ._training.metrics import StepMetrics
from ._training.tensorboard import TensorBoardLogger
from ._types import Advice, MicroBatch, PathLike, Progress, logger
from ._versions import require_version

Batch = TypeVar("Batch")


def _release(core: _core.Manager, tensorboard: TensorBoardLogger | None = None) -> None:
    """Releases the store, and then lets a signal that never led to a stop end the process."""
    try:
        core.release()
        if tensorboard:
            tensorboard.close()
    finally:
        if core.has_unanswered_signal():
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # A stream may be closed, or None.
                    stream.flush()
        core.release_signals()


def _release_core(core: _core.Manager) -> None:
    """Releases the core's Manager when its Python object is collected, or at exit.

    Releasing waits for the core's threads. The garbage collector may be running on one of them, and a thread
    can't wait for itself. So on a thread that Python did not start, a new thread does the release.
    """
    if any(
        it.ident == threading.get_ident() and type(it).__name__ != "_DummyThread"
        for it in threading.enumerate()
    ):
        _release(core)
    else:
        threading.Thread(target=_release, args=(core,)).start()


class Manager:
    """Saves and resumes one training run. It is the only writer of the run's directory.

    Use it from one thread at a time. If a save fails in the background, the next call that saves or waits
    raises the error, once. With several ranks, each rank has a Manager and makes the same calls.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
        max_overhead: float | None = None,
        rewind: bool = False,
        config: Any = None,
        health: Mapping[str, Any] | bool = True,
        micro_batch_size: int | None = None,
        async_: bool = True,
        overlap: bool = False,
        share_unchanged: bool = True,
        max_staging_bytes: int | str | None = None,
        threads: int | None = None,
        log_every: int | None = None,
        readings_every: int | None = None,
        tensorboard: Any = None,
        distributed: bool = True,
        rank_timeout_seconds: float | None = None,
        mirror: PathLike | None = None,
        mirror_timeout_seconds: float | None = None,
        **retention: Unpack[Retention],
    ) -> None:
        """Creates the directory if needed. Raises an Error with the code "busy" if another trainer has it.

        every, every_epochs, every_seconds: how often to save. They can be combined.
        max_overhead: save as often as this fraction of the training time allows, such as 0.01.
        rewind: if True, a lasting divergence of the loss makes after_step go back to a good checkpoint, and
            leave out the data at which the loss rose. It changes `at` in place, and batches() follows.
        config: a value to store in every checkpoint. It must hold no tensors.
        health: the health guard's settings by name. False switches off everything but signal handling.
        micro_batch_size: the size that run_micro_batches starts with. The default is the whole batch.
        async_: if False, every save is durable when it returns, and needs no staging memory.
        overlap: if True, parameters and optimizer state are copied during the next step. See before_update().
        share_unchanged: if True, minor checkpoints share the files of tensors that have not changed.
        max_staging_bytes: the most host memory that a snapshot may take. The default is the free memory.
            A larger state is streamed to disk while training waits.
        log_every, readings_every: the number of steps between step lines, and between health readings, in
            events.jsonl. The defaults are 1 and 100, and 0 means never. log_every=0 also switches off the
            detection of loss spikes.
        tensorboard: a folder or a SummaryWriter that receives the same metrics and readings.
        distributed: if False, this process saves the run alone, even under torchrun.
        rank_timeout_seconds: how long one rank waits for another. The default is 600.
        mirror: a directory, or a URL such as "s3://lab/gpt", that each checkpoint is copied to in the
            background. On a machine without the run, resume() takes it from there.
        mirror_timeout_seconds: how long close() and a preemption wait for the mirror. The default is 600.
        retention: settings to write to ckpt.toml. For each setting the latest change wins, whether it was
            made here or in that file.
        """
        # PyTorch and the modules that use it are imported late, so that Store works without it.
        import torch

        require_version("PyTorch", torch.__version__)
        from ._data.epochs import DataOrder
        from ._data.workers import signal_watchers
        from ._distributed.ranks import ranks_of_job
        from ._resumes import Resumes
        from ._state.options import DeclaredOptions
        from ._state.overlap import hook_optimizers
        from ._state.steps import Steps
        from ._state.tracking import TrackedStates
        from ._training.runtime import Runtime

        ranks = ranks_of_job(directory, rank_timeout_seconds) if distributed else None
        self._data_order = DataOrder(ranks.world_size() if ranks else 1)
        self._options = DeclaredOptions()
        self._runtime = Runtime(self._data_order, self._options)
        self._tracked = TrackedStates(bool(overlap))
        if isinstance(max_staging_bytes, str):
            max_staging_bytes = _core.parse_size(max_staging_bytes)
        settings = {
            "every": int_if_whole(every),
            "every_epochs": int_if_whole(every_epochs),
            "every_seconds": every_seconds,
            "max_overhead": max_overhead,
            "rewind": rewind,
            "health": dict(health) if isinstance(health, Mapping) else {"enabled": health},
            "micro_batch_size": micro_batch_size,
            "async_": async_,
            "overlap": overlap,
            "share_unchanged": share_unchanged,
            "max_staging_bytes": int_if_whole(max_staging_bytes),
            "threads": threads,
            "log_every": int_if_whole(log_every),
            "readings_every": int_if_whole(readings_every),
            "retention": setting_texts(retention),
            "ranks": ranks,
            "rank_timeout_seconds": rank_timeout_seconds,
            "runtime": self._runtime,
            **mirror_settings(mirror, mirror_timeout_seconds),
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        is_rank_zero = not ranks or ranks.rank() == 0
        self._tensorboard = (
            TensorBoardLogger(directory, tensorboard) if tensorboard is not None and is_rank_zero else None
        )
        self._core = _core.Manager(os.fsencode(directory), settings | {"config": encode_config(config)})
        signal_watchers.add(self)
        self._steps = Steps(self._core, self._data_order)
        self._resumes = Resumes(self._core, self._runtime, self._options, self._steps, self._data_order)
        self._at: Progress | None = None
        self._has_stepped = False
        # A finalizer also runs at exit, before the interpreter is torn down.
        weakref.finalize(self, _release_core, self._core)
        self._overlap = overlap
        if overlap:
            weakref.finalize(self, hook_optimizers(self._core).remove)

    @property
    def _watched_signals(self) -> list[int]:
        return self._core.signals if self._core.is_open() else []

    def track(self, /, **things: Any) -> None:
        """Registers objects to save and restore, by name. Call it before resume().

        It accepts anything with state_dict() and load_state_dict(), and also dicts, lists, sets, deques,
        tensors, arrays and random generators.
        """
        self._track(things, per_rank=False)

    def track_per_rank(self, /, **things: Any) -> None:
        """Like track(), for objects whose tensors differ between ranks.

        Random generators and data loaders are always saved per rank.
        """
        self._track(things, per_rank=True)

    def _track(self, things: Mapping[str, Any], per_rank: bool) -> None:
        from ._data.loaders import has_state, is_prepared
        from ._state.model_files import MODEL_FILES
        from ._state.overlap import hook_mode_switches

        for name, thing in things.items():
            if is_prepared(thing) and not has_state(thing):
                continue  # It has a state_dict() that can't work, and batches() restores its place.
            state = self._tracked.state_of(name, thing)
            self._core.track(name, self._tracked.part(name, state), per_rank or state.is_per_rank)
            self._tracked.add(name, state, thing)
            if files := self._tracked.model_files_to_track(name, thing):
                self._core.track(MODEL_FILES, self._tracked.part(MODEL_FILES, files), False)
            self._runtime.buckets.watch(thing)
            self._options.watch(name, thing)
            self._steps.watch(thing)
            if self._overlap:
                weakref.finalize(self, hook_mode_switches(thing, self._core))

    def stored_config(self) -> Any:
        """Returns the config of the checkpoint that resume() would restore, or None in a new directory."""
        return decode_without_tensors(self._core.stored_config())

    def resume(
        self,
        *,
        required: bool = False,
        init_from: PathLike | None = None,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        accept_unhealthy: bool = False,
        allow_missing: str | Iterable[str] | None = None,
        keep_new_options: bool = False,
    ) -> Progress:
        """Restores the tracked objects and the global generators from the newest good checkpoint.

        Returns the position to continue from. In a new directory its counts are zero. After a step, it
        raises "invalid_state" if there is no checkpoint to go back to.

        allow_missing: tracked names or paths that start afresh if the checkpoint lacks them.
        keep_new_options: if the code has changed an option of an optimizer or a scheduler since the saved
            run, keep the new value. By default the saved one replaces it, with a warning.
        """
        options = (bool(required), os.fsencode(init_from or ""), names_of(only), names_of(skip))
        self._at = self._resumes.resume(
            lambda: self._core.resume(*options, bool(accept_unhealthy), names_of(allow_missing)),
            bool(keep_new_options),
        )
        return self._at

    def batches(self, loader: Iterable[Batch], at: Progress) -> Iterator[Batch]:
        """Yields the remaining batches of the current epoch.

        It calls start_epoch(at) before an epoch's first batch, and at.next_epoch() after the last.
        """

        def start() -> Iterator[Batch]:
            self._data_order.note_loader(at)
            if at.batch_index == 0:
                self._at = at
                self._steps.start_epoch(at, in_batches=True)
            return self._data_order.follow(loader, at, self._tracked.has)

        yield from self._resumes.follow(loader, at, start)

    def after_step(
        self, at: Progress, /, loss: SupportsFloat | None = None, **metrics: SupportsFloat | None
    ) -> Advice:
        """Logs the step, saves if a save is due, and runs the health guard.

        Call it after each optimizer step and at.advance(). The usual metrics are learning_rate and grad_norm.
        A loss or metric on a GPU is read later, once a second, so that this call does not wait for the GPU.
        With `rewind` it may restore the tracked state and `at`. If no rewind can help, it raises an Error.
        """
        advice, is_rewind_due = self._end_step(at, StepMetrics(loss, metrics))
        if is_rewind_due:
            self._resumes.rewind(at)
            advice.micro_batch_size = self.micro_batch_size
        return advice

    def _end_step(self, at: Progress, metrics: StepMetrics) -> tuple[Advice, bool]:
        is_first = not self._has_stepped and self._core.is_open()
        if is_first:
            self._has_stepped = True
            # The trainer may have called signal.signal() since the Manager was created. This puts our
            # handlers back in front, and they still call the trainer's.
            _core.reclaim_signals(self._core.signals)
        if self._overlap and self._tracked.has_optimizer:
            self._core.end_hooked_step(self._tracked.has_scaler)
        if self._tensorboard:
            self._tensorboard.poll()
        self._at, self._resumes.has_left_loop = at, False
        advice, is_rewind_due = self._steps.after_step(at, metrics)
        if is_first and not advice.saved:  # A save has warned already.
            self._core.warn_of_unstorable_state()
        return advice, is_rewind_due

    def before_update(self) -> None:
        """With `overlap`, waits until the snapshot that after_step began has been copied.

        Every optimizer's step() calls it automatically. Call it yourself before you change a parameter in any
        other way, or that save fails, and before you replay a step from a CUDA graph.
        """
        self._core.before_update()

    def start_epoch(self, at: Progress) -> None:
        """Takes the `every_epochs` save. Call it before an epoch's first batch unless you use batches()."""
        self._at = at
        if not self._resumes.has_left_loop:
            self._steps.start_epoch(at)

    def save(
        self,
        at: Progress,
        /,
        *,
        major: bool = False,
        loss: SupportsFloat | None = None,
        **metrics: SupportsFloat,
    ) -> None:
        """Saves a checkpoint now. Returns once the tracked state may be changed again.

        While gradients are being accumulated, the checkpoint to resume from follows after the next step.
        """
        self._at = at
        if not self._resumes.has_left_loop:
            self._steps.save(at, bool(major), StepMetrics(loss, metrics)())

    def record(self, at: Progress, /, **metrics: SupportsFloat) -> None:
        """Attaches metrics to the checkpoint of `at.step`, and saves one if there is none.

        It also saves one if the weights have changed since then. Rank 0 may call it without the other ranks.
        """
        if not self._resumes.has_left_loop:
            self._steps.record(at, numbers_of(metrics))

    def run_micro_batches(self, at: Progress, batch_size: int, run: Callable[[MicroBatch], Any]) -> Any:
        """Runs a step's forward and backward passes in slices, and returns the weighted sum of the losses.

        When memory runs out, it drops the gradients, restores the random generators and the buffers, halves
        the slice and starts the batch again. If a slice of one sample does not fit, it saves the previous
        step and raises "out_of_memory". So call it before the step changes anything that is tracked.

        With several ranks it raises at once, and the restarted job uses a smaller slice.
        """
        from ._training.out_of_memory import translate_out_of_memory

        total: Any = None

        def run_slice(begin: int, size: int, weight: float) -> None:
            nonlocal total
            loss = translate_out_of_memory(lambda: run(MicroBatch(begin, size, weight)))
            if loss is not None:
                loss = weight * (loss.detach() if hasattr(loss, "detach") else loss)
                total = loss if begin == 0 or total is None else total + loss

        self._core.run_micro_batches(counts_of(self._data_order.position(at)), batch_size, run_slice)
        return total

    def tune_batch_size(
        self,
        step: Callable[[int], object],
        *,
        min_size: int = 1,
        max_size: int = 4096,
        steps: int = 5,
        headroom: float = 0.05,
        max_slowdown: float = 0.1,
        timeout_seconds: float = 60,
        again: bool = False,
    ) -> int:
        """Finds the best number of samples per pass and rank, makes it the micro-batch size, and returns it.

        `step(n)` must run a whole training step on n samples. The tracked state is restored afterwards. The
        result is stored, so after a restart it is returned without calling `step`, unless `again` is set.

        steps: how many steps are timed at each size, after one warm-up step.
        headroom: how far a step's peak memory must stay under the health guard's memory threshold.
        max_slowdown: the search ends once samples per second fall this far below the best so far.
        timeout_seconds: how long a rank that ran out of memory waits for the others.
        """
        from ._training.out_of_memory import translate_out_of_memory

        def try_size(size: int) -> None:
            translate_out_of_memory(lambda: step(size))

        counts = (int_if_whole(min_size), int_if_whole(max_size), int_if_whole(steps))
        return self._core.tune_batch_size(
            try_size, counts, (headroom, max_slowdown, timeout_seconds), bool(again)
        )

    @property
    def micro_batch_size(self) -> int:
        """The current micro-batch size. 0 means the whole batch."""
        return self._core.micro_batch_size()

    def wait(self) -> None:
        """Returns once every save so far is durable."""
        if self._core.is_open():
            self._core.wait()

    def close(self, at: Progress | None = None) -> None:
        """Saves the last step if it is unsaved, waits for all saves, and releases the store.

        Calling it again does nothing. If a signal came too late for after_step to return `stop`, and the
        program has no handler for it, that signal now ends the process.
        """
        if self._core.is_open():
            self._close(at)
            self._release()

    def _close(self, at: Progress | None) -> None:
        if self._core.is_open():
            self._resumes.check_may_close()
            self._steps.close(at or self._at)

    def _release(self) -> None:
        _release(self._core, self._tensorboard)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes the Manager.

        After an exception it only waits for the save in progress, since the state may be from half a step.
        """
        try:
            if error is None:
                self.close()
            elif isinstance(error, SystemExit):
                self._record_failure(error)
                self.wait()  # This raises if a save failed, which the exit code would otherwise hide.
            else:
                self._record_failure(error)
        finally:
            self._release()

    def _record_failure(self, error: BaseException | None) -> None:
        """Records a fatal out-of-memory error, so that the restart uses smaller batches.

        For `ckpt status`, Ctrl-C and an exit without an error are recorded as a requested stop. Any error is
        logged if a signal is about to end the process, because its traceback would be lost.
        """
        from ._training.out_of_memory import out_of_memory_cause

        if isinstance(error, Exception) and self._core.has_unanswered_signal():
            logger.error("training has failed", exc_info=error)
        is_wanted = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)
        if is_wanted and self._core.is_open():
            self._core.note_requested_end()
        if (cause := out_of_memory_cause(error)) and self._core.is_open():
            self._core.note_out_of_memory(cause)
