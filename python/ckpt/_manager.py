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
    check_option_names,
    counts_of,
    health_settings,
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
    """Saves and resumes one training run.

    Open it in a `with` block. Call `track()` for each part of your state, then `resume()`, and then
    `after_step()` after each optimizer step. Leaving the block saves the last step. After an exception it
    only waits for the save in progress, because the state may be from the middle of a step. There is a whole
    loop in docs/python.md.

    A run has one trainer at a time, and only one thread at a time may call its Manager. With several ranks,
    each rank has a Manager and makes the same calls. If a save fails in the background, the next call that
    saves or waits raises that error, once, and the Manager stays usable.

    `every`, `every_epochs`, `every_seconds` and `max_overhead` say when to save. They can be combined, and
    all are off by default.

    Args:
        directory: The run's directory. It is created if needed.
        every: Save every this many steps.
        every_epochs: Save every this many epochs, just before the next epoch's first batch.
        every_seconds: Save after a step if this many seconds have passed since the last save.
        max_overhead: Save as often as this fraction of the training time allows, such as 0.01 for 1%.
        rewind: If True, a divergence of the loss makes `after_step()` go back to a good checkpoint and leave
            out the batches at which the loss rose. See docs/healing.md.
        config: Your run's settings, such as a dict, a dataclass or an `argparse.Namespace`, to store in every
            checkpoint. It must hold no tensors. `resume()` logs how it differs from the saved one.
        health: The health guard saves an emergency checkpoint before memory runs out, watches the GPUs'
            temperature, and turns a preemption signal into a last save; see docs/health.md. True uses its
            defaults, False switches off all but the handling of signals, and a dict changes these settings,
            whose defaults are in parentheses:
            - `enabled` (True): False switches off all but `signals`.
            - `memory_threshold` (0.9): Raise an alarm, and save, when memory use passes this fraction of what
              the process can have.
            - `memory_hysteresis` (0.05): How far under the threshold memory use must fall to end an alarm.
            - `cooldown_seconds` (300): How long it must stay there.
            - `cooldown_steps` (5): The fewest steps between two emergency checkpoints, unless memory is about
              to run out sooner.
            - `trend_steps` (64): Extrapolate a rise in memory use at most this many steps ahead. 0 switches
              that off.
            - `retry_steps` (2): Raise an alarm when the GPU's allocator has had to retry in this many steps
              in a row. 0 switches that off.
            - `shrink_micro_batch` (True): Halve the micro-batch size if a step's own memory has caused an
              alarm, and double it again once there is room.
            - `memory_interval_seconds` (0.005): The shortest time between two readings of memory.
            - `probe_interval_seconds` (60): How often to check temperature, GPU memory errors and free disk
              space. Near a limit, they are checked ten times as often.
            - `max_temperature` (85): `after_step()` pauses while a GPU is hotter than this, in Celsius.
            - `pause_increment_seconds` (0.1): How much each check that finds it too hot adds to that pause.
            - `max_pause_seconds` (2): The longest such pause.
            - `signals` (SIGTERM and SIGUSR1): The signals after which `after_step()` saves and tells the
              trainer to stop.
        micro_batch_size: The number of samples per pass that `run_micro_batches()` starts with. The default
            is the whole batch.
        async_: If True, a save takes a snapshot and writes it in the background. If False, every save is
            durable when it returns, and needs no staging memory.
        overlap: If True, parameters and optimizer state are copied while the next step runs, so that training
            waits less. See `before_update()`.
        share_unchanged: If True, minor checkpoints share the files of tensors that have not changed, such as
            frozen weights, through hard links.
        max_staging_bytes: The most staging memory that a snapshot may take, in bytes or as text such as
            `"8G"`. What does not fit is written while training waits. The default is this rank's share of the
            memory that the host can spare.
        threads: The number of threads that compress and write. The default is one for each of this rank's
            cores, up to 32.
        log_every: Add the loss and the metrics to the run's event log every this many steps. By default that
            is every step. Zero means never, and also switches off the detection of loss spikes, which
            `rewind` needs.
        readings_every: Add readings of memory, temperature and load to the event log every this many steps.
            The default is 100, and 0 means never.
        tensorboard: A folder or a `SummaryWriter` that receives the same metrics and readings.
        distributed: If True, the ranks of a job under torchrun or srun save and resume together. If False,
            this process has the run to itself.
        rank_timeout_seconds: How long one rank waits for another. The default is 600.
        mirror: Where to copy each checkpoint in the background. It is a directory, or a URL such as
            `"s3://lab/gpt"`; `gs://`, `az://` and `rclone:NAME:PATH` work too. On a machine that lacks the
            run, `resume()` takes it from there. See docs/mirror.md.
        mirror_timeout_seconds: How long `close()` and a preemption wait for the mirror. The default is 600.
        **retention: The policy, which says which checkpoints stay; see docs/retention.md. A checkpoint stays
            if any rule keeps it, and if you set none, nothing is deleted. The settings are written to the
            run's `ckpt.toml`. For each one the latest change wins, whether it was made here or in that file.
            A time is a number of seconds, a `timedelta`, or text such as `"7d"`. A size is a number of bytes,
            or text such as `"500G"`. Defaults are in parentheses.
            - `keep_last`: Keep the newest N checkpoints, not counting emergency ones. Without this or
              `keep_within`, all minor checkpoints stay.
            - `major_every`: Save a major checkpoint at each step that is a multiple of N.
            - `keep_major`: Keep only the newest N major checkpoints. By default all stay.
            - `keep_emergency` (2): Keep the newest N emergency checkpoints.
            - `keep_best`: Keep the N good checkpoints with the best value of `best_metric`.
            - `best_metric` (`"loss"`): The metric that decides which checkpoint is the best.
            - `best_mode` (`"min"`): `"min"` if a lower value is better, and `"max"` if a higher one is.
            - `keep_within`: Keep all checkpoints that were saved within this time of the newest.
            - `keep_abandoned_for` (`"7d"`): Keep abandoned checkpoints for this time after their rollback.
            - `max_bytes`: A size that the checkpoints should stay under. To meet it, a prune also deletes
              checkpoints that other rules keep, abandoned ones first. It never deletes a pinned one, nor a
              major or a best one on the live line.
            - `keep_spikes` (3): Keep the last good checkpoint before each of the newest N loss spikes, for 7
              days.
            - `keep_local`: With a mirror, keep only the newest N checkpoints on the local disk. The others
              stay in the mirror.

    Raises:
        Error: With the code `busy` if another trainer has the run open, `invalid_argument` for an option that
            can't be used, and `unsupported` if PyTorch is older than 2.5.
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
        check_option_names(Manager.__init__, retention)
        # PyTorch and the modules that use it are imported late, so that Store works without it.
        import torch

        require_version("PyTorch", torch.__version__)
        from ._data.epochs import DataOrder
        from ._data.workers import signal_watchers
        from ._distributed.ranks import ranks_of_job
        from ._resumes import Resumes
        from ._state.mistakes import LoopMistakes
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
            "health": health_settings(health),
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
        self._mistakes = LoopMistakes(self._steps.have_weights_changed, is_rank_zero)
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
        """Names the objects to save in every checkpoint and to restore in `resume()`. Call it before that.

        Each object is restored in place. The global random generators of Python, NumPy and PyTorch are always
        saved, so you need not track them. See docs/state.md.

        Args:
            **things: The objects, each under the name of its part, as in
                `track(model=model, optimizer=optimizer)`. It accepts anything with `state_dict()` and
                `load_state_dict()`, and also dicts, lists, sets, deques, tensors, arrays and random
                generators. The names `rng` and `ranks` are reserved.

        Raises:
            Error: With the code `invalid_argument` for any other kind of object or a name that is taken, and
                `invalid_state` if `resume()` has already restored a checkpoint.
        """
        self._track(things, per_rank=False)

    def track_per_rank(self, /, **things: Any) -> None:
        """Works like `track()`, for objects whose tensors differ between ranks.

        Each rank saves and restores its own copy. You don't need this for sharded models, random generators
        or data loaders, which `track()` recognizes.

        Args:
            **things: The objects, each under the name of its part.

        Raises:
            Error: In the same cases as `track()`.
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
            self._mistakes.watch(name, thing)
            if self._overlap:
                weakref.finalize(self, hook_mode_switches(thing, self._core))

    def stored_config(self) -> Any:
        """Reads the `config` that the run was saved with. You can call it before you build the model.

        Returns:
            The config in the newest undamaged checkpoint, or None in a new run. A config object, such as a
            dataclass, comes back as a dict.
        """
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
        """Restores the tracked objects and the global random generators from the newest good checkpoint.

        Call it after `track()` and before the first step, also in a new run. It warns of each newer
        checkpoint that it passes over. Calling it again goes back to the newest good checkpoint.

        Args:
            required: If True, a run without a checkpoint is an error.
            init_from: Another run, a checkpoint's folder or a mirror's URL. A new run starts at step 0 with
                the weights from there. Once this run has a checkpoint, the argument is ignored.
            only: Restore only these. Each is the name of a part, `"rng"`, or a path within a module such as
                `"model.head"`. With `init_from`, it chooses only among the weights from there.
            skip: Restore everything but these, which are named as for `only`.
            accept_unhealthy: If True, also take a checkpoint that holds NaN or is suspect.
            allow_missing: Parts or paths that keep their present values if the checkpoint lacks them. Unlike
                with `skip`, a later checkpoint that has them restores them, so this can stay in your code.
            keep_new_options: What to do if your code has changed an option of an optimizer or a scheduler,
                such as the learning rate, since the run was saved. If True, the new value stays. If False,
                the saved one replaces it, with a warning.

        Returns:
            The position to continue from, which is at step 0 in a new run. Pass this same object as `at` to
            the other methods.

        Raises:
            Error: With the code `mismatch` if the checkpoint does not fit the tracked objects; the message
                lists what differs. The code is `damaged` if the run has checkpoints and none is good,
                `not_found` if `required` or `init_from` finds none, and `invalid_state` if training has begun
                and there is none to go back to.
        """
        options = (bool(required), os.fsencode(init_from or ""), names_of(only), names_of(skip))
        self._mistakes.note_resume()
        self._at = self._resumes.resume(
            lambda: self._core.resume(*options, bool(accept_unhealthy), names_of(allow_missing)),
            bool(keep_new_options),
        )
        return self._at

    def batches(self, loader: Iterable[Batch], at: Progress) -> Iterator[Batch]:
        """Iterates over the batches of the current epoch that have not been trained yet.

        After a resume it starts in the middle of the epoch, with the order that the epoch had before. It
        calls `start_epoch(at)` before an epoch's first batch, and `at.next_epoch()` after the last. If the
        loader or its sampler has `set_epoch()`, it calls that too. It also follows a rewind. For streams,
        prefetching and gradient accumulation, see docs/loops.md.

        Args:
            loader: A `DataLoader`, or any other iterable over one epoch's batches.
            at: The position that `resume()` returned.

        Yields:
            The loader's batches.
        """

        def start() -> Iterator[Batch]:
            self._data_order.note_loader(at)
            if at.batch_index == 0:
                self._at = at
                self._mistakes.note_new_epoch()
                self._steps.start_epoch(at, in_batches=True)
            return self._data_order.follow(loader, at, self._tracked.has)

        yield from self._mistakes.follow(self._resumes.follow(loader, at, start))

    def after_step(
        self, at: Progress, /, loss: SupportsFloat | None = None, **metrics: SupportsFloat | None
    ) -> Advice:
        """Logs the step, saves if a save is due, and runs the health guard.

        Call it after each optimizer step and `at.advance()`. With the option `rewind`, it may restore the
        tracked objects from an earlier checkpoint and change `at` in place.

        Args:
            at: The position after this step.
            loss: The step's loss, as a number or a tensor of one element. Spikes can be detected only if you
                pass it. A tensor on a GPU is read later, so that this call does not wait for the GPU.
            **metrics: Other numbers to log, and to store in this step's checkpoint if one is saved, such as
                `learning_rate` and `grad_norm`. Those that are None are left out.

        Returns:
            What the trainer should do next. If its `stop` is True, exit with `ckpt.EXIT_PREEMPTED`.

        Raises:
            Error: If a save has failed, with the code of its cause, such as `no_space`. The code is
                `invalid_state` if the run has checkpoints and you save without having resumed, or if it has
                diverged and no rewind can help.
        """
        advice, is_rewind_due = self._end_step(at, StepMetrics(loss, metrics))
        if is_rewind_due:
            self._resumes.rewind(at)
            advice.micro_batch_size = self.micro_batch_size
            self._mistakes.note_resume()
        else:
            self._mistakes.note_step(at, advice.saved)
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
        """With the option `overlap`, waits until the snapshot that `after_step()` began has been copied.

        Every optimizer's `step()` calls it automatically. Call it yourself before you change a parameter in
        any other way, and before you replay a step from a CUDA graph. Otherwise that save fails.
        """
        self._core.before_update()

    def start_epoch(self, at: Progress) -> None:
        """Makes the save for `every_epochs`, if one is due.

        Call it before an epoch's first batch, unless you use `batches()`, which does. The checkpoint then
        includes the effects of the last epoch's validation and scheduler step. Without this call, that save
        comes after the new epoch's first step.

        Args:
            at: The position at the start of the epoch.

        Raises:
            Error: If a save has failed, with the code of its cause.
        """
        self._at = at
        if not self._resumes.has_left_loop:
            self._mistakes.note_new_epoch()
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
        """Saves a checkpoint now, whatever the schedule says.

        It returns as soon as you may change the tracked objects again. Call `wait()` if the checkpoint must
        be durable. If gradients are being accumulated, a run can't resume exactly from this checkpoint, so
        another is saved after the next step.

        Args:
            at: The current position.
            major: If True, it is a major checkpoint, which is meant to stay.
            loss: The loss to store. The default is the one that `after_step()` was given for this step.
            **metrics: Other numbers to store with it.

        Raises:
            Error: If a save has failed, with the code of its cause. The code is `invalid_state` if the run
                has checkpoints and you have not resumed, or if `at.step` is below the latest checkpoint's
                step.
        """
        self._at = at
        if not self._resumes.has_left_loop:
            self._steps.save(at, bool(major), StepMetrics(loss, metrics)())

    def record(self, at: Progress, /, **metrics: SupportsFloat) -> None:
        """Attaches metrics, such as the results of a validation, to the checkpoint of this step.

        If the step has no checkpoint, or the weights have changed since it was saved, this saves one. Call it
        either on all ranks or on rank 0 alone.

        Args:
            at: The position whose step the metrics belong to.
            **metrics: The numbers by name, as in `val_loss=0.31`. The policy's `best_metric` can name one.

        Raises:
            Error: With the code `not_found` if `at` is an earlier step that has no checkpoint.
        """
        if not self._resumes.has_left_loop:
            self._steps.record(at, numbers_of(metrics))
            self._mistakes.note_record(at)

    def run_micro_batches(self, at: Progress, batch_size: int, run: Callable[[MicroBatch], Any]) -> Any:
        """Runs a step's forward and backward passes in slices that fit into memory.

        When memory runs out, it drops the gradients, restores the random generators and the modules' buffers,
        halves the micro-batch size and starts the batch again. Call it once per step, before the step changes
        anything that is tracked, and then step the optimizer.

        Args:
            at: The position before this step.
            batch_size: The number of samples in the whole batch, on this rank.
            run: A function that is called with each `MicroBatch`. It must compute the mean loss of the
                samples in `rows`, call `backward()` on that loss times `weight`, and return the mean loss.

        Returns:
            The whole batch's loss, which is the weighted sum of what `run` returned, without a gradient. It
            is None if `run` returns nothing.

        Raises:
            Error: With the code `out_of_memory` if even one sample does not fit; the previous step is saved
                first. With several ranks it is raised the first time that memory runs out, nothing is saved,
                and the next start uses half the size.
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
        """Finds the largest batch that fits into memory and trains at nearly the best speed.

        Call it after `track()`, on every rank. It doubles the size from `min_size` on, and then bisects.
        Afterwards it restores the tracked objects, and makes the result the micro-batch size. The result is
        stored with the run, so after a restart it is returned without a search. See docs/tuning.md.

        Args:
            step: A function that runs a whole training step on as many samples as its argument says.
            min_size: The smallest size to try.
            max_size: The largest size to try.
            steps: How many steps are timed at each size, after one step to warm up.
            headroom: How far a step's peak memory must stay under the health guard's `memory_threshold`, as a
                fraction of all the memory.
            max_slowdown: The search ends once samples per second fall this fraction below the best so far.
            timeout_seconds: How long a rank that ran out of memory waits for the others.
            again: If True, search even if a result is stored. Use it after a change of model or hardware.

        Returns:
            The number of samples per pass and rank. It is the same on all ranks.

        Raises:
            Error: With the code `out_of_memory` if `min_size` does not fit, or if one rank ran out of memory
                while the others were in a collective. In that second case, the next start stays under that
                size.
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
        """The number of samples per pass that `run_micro_batches()` now uses. 0 means the whole batch."""
        return self._core.micro_batch_size()

    def wait(self) -> None:
        """Waits until every save so far is durable.

        It does not wait for the mirror, unless the hosts of the job share no disk.

        Raises:
            Error: If a save has failed, with the code of its cause.
        """
        if self._core.is_open():
            self._core.wait()

    def close(self, at: Progress | None = None) -> None:
        """Saves the last step if it is unsaved, waits for all saves and for the mirror, and releases the run.

        Leaving the `with` block without an exception calls it, and calling it again does nothing. If a
        preemption signal came too late for `after_step()` to return `stop`, and your program has no handler
        for it, that signal now ends the process.

        Args:
            at: The position to save. The default is the `at` that you have been passing to the Manager, as it
                is now.

        Raises:
            Error: If a save has failed, with the code of its cause. The code is `invalid_state` if the run
                was rewound to an earlier epoch and the trainer has not gone on from there.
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
            logger.error("training has failed while a signal was pending", exc_info=error)
        is_wanted = isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)
        if is_wanted and self._core.is_open():
            self._core.note_requested_end()
        if (cause := out_of_memory_cause(error)) and self._core.is_open():
            self._core.note_out_of_memory(cause)
