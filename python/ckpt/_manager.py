import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar, Unpack

from . import _core
from ._arguments import Retention, counts_of, names_of, numbers_of, setting_texts, whole
from ._encoding.decode import decode_without_tensors
from ._encoding.encode import encode
from ._training.metrics import Measures
from ._training.tensorboard import TensorBoardFeed
from ._types import Advice, MicroBatch, PathLike, Progress

Batch = TypeVar("Batch")


def _release(core: _core.Manager) -> None:
    """The collector may run on one of the core's own threads, which can't wait for itself."""
    if any(
        it.ident == threading.get_ident() and type(it).__name__ != "_DummyThread"
        for it in threading.enumerate()
    ):
        core.release()
    else:
        threading.Thread(target=core.release).start()


class Manager:
    """A trainer's hold on its run: the one writer of a store. For one thread at a time.

    A save that failed in the background is raised, once, by the next call that saves or waits. With
    several ranks, each has a Manager and makes the same calls.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        every: int | None = None,
        every_epochs: int | None = None,
        every_seconds: float | None = None,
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
        **retention: Unpack[Retention],
    ) -> None:
        """Creates the directory if needed. Raises an Error with the code "busy" if another trainer has it.

        every, every_epochs, every_seconds: when to save, in any mix.
        config: stored in every checkpoint; no tensors.
        health: the guard's settings by name, or False to switch off all but signals.
        micro_batch_size: what run_micro_batches starts with; by default the whole batch.
        async_: if False, every save is durable on return and needs no staging memory.
        overlap: copy parameters and optimizer state during the next step; see before_update().
        share_unchanged: minor checkpoints share the files of tensors that have not changed.
        max_staging_bytes: a larger state is streamed while training waits; by default, what is free.
        log_every, readings_every: steps between lines in events.jsonl; by default 1 and 100, and 0 is never.
            With log_every=0, loss spikes are not looked for either.
        tensorboard: a folder or a SummaryWriter that gets the same.
        distributed: if False, this process has the run to itself, also under torchrun.
        rank_timeout_seconds: how long one rank waits for another; by default 600.
        retention: seeds ckpt.toml; for each setting the last change wins, here or there.
        """
        # These import PyTorch, which a program that only manages runs need not have.
        from ._data.epochs import Epochs
        from ._data.workers import watchers
        from ._distributed.ranks import ranks_of_job
        from ._state.overlap import hook_optimizers
        from ._state.tracking import Tracking
        from ._training.runtime import Runtime

        ranks = ranks_of_job() if distributed else None
        self._epochs = Epochs(ranks.world_size() if ranks else 1)
        self._runtime = Runtime(self._epochs)
        self._tracking = Tracking(bool(overlap))
        if isinstance(max_staging_bytes, str):
            max_staging_bytes = _core.parse_size(max_staging_bytes)
        settings = {
            "every": whole(every),
            "every_epochs": whole(every_epochs),
            "every_seconds": every_seconds,
            "health": dict(health) if isinstance(health, Mapping) else {"enabled": health},
            "micro_batch_size": micro_batch_size,
            "async_": async_,
            "overlap": overlap,
            "share_unchanged": share_unchanged,
            "max_staging_bytes": whole(max_staging_bytes),
            "threads": threads,
            "log_every": whole(log_every),
            "readings_every": whole(readings_every),
            "retention": setting_texts(retention),
            "ranks": ranks,
            "rank_timeout_seconds": rank_timeout_seconds,
            "runtime": self._runtime,
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        leads = not ranks or ranks.rank() == 0
        self._feed = TensorBoardFeed(directory, tensorboard) if tensorboard is not None and leads else None
        self._core = _core.Manager(os.fsencode(directory), settings | {"config": encode(config, "config")})
        watchers.add(self)
        self._at: Progress | None = None
        self._has_stepped = False
        weakref.finalize(self, _release, self._core)  # also at exit, while the interpreter is still whole
        self._overlap = overlap
        if overlap:
            weakref.finalize(self, hook_optimizers(self._core).remove)

    @property
    def _watched_signals(self) -> list[int]:
        return self._core.signals if self._core.is_open() else []

    def track(self, /, **things: Any) -> None:
        """Before resume(). Takes anything with state_dict(), and dicts, lists, tensors and generators."""
        self._track(things, per_rank=False)

    def track_per_rank(self, /, **things: Any) -> None:
        """The same for things whose tensors differ from rank to rank. Generators and loaders always do."""
        self._track(things, per_rank=True)

    def _track(self, things: Mapping[str, Any], per_rank: bool) -> None:
        for name, thing in things.items():
            state = self._tracking.state_of(name, thing)
            self._core.track(name, state, per_rank or state.is_per_rank)
            self._tracking.add(name, state)
            self._runtime.buckets.watch(thing)

    def stored_config(self) -> Any:
        """The config of the checkpoint that resume() would take; None in a new directory."""
        return decode_without_tensors(self._core.stored_config())

    def resume(
        self,
        *,
        required: bool = False,
        init_from: PathLike | None = None,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] | None = None,
        accept_unhealthy: bool = False,
    ) -> Progress:
        """Restores the newest good checkpoint and the global generators. All zero in a new directory."""
        options = (bool(required), os.fsencode(init_from or ""), names_of(only), names_of(skip))
        self._runtime.is_resuming = True
        try:
            self._at = Progress(*self._core.resume(*options, bool(accept_unhealthy)))
        finally:
            self._runtime.is_resuming = False
        self._runtime.buckets.replay()
        return self._at

    def batches(self, loader: Iterable[Batch], at: Progress) -> Iterator[Batch]:
        """The rest of this epoch. Calls start_epoch(at) first, and at.next_epoch() after the last batch."""
        if at.batch_index == 0:
            self.start_epoch(at)
        handed_out, step, lead = at.batch_index, at.step, None
        for batch in self._epochs.rest(loader, at, self._tracking.has(loader)):
            yield batch
            handed_out += 1
            if at.step != step:
                # A prefetcher may keep a steady lead.
                if lead is not None and handed_out - at.batch_index != lead:
                    self._epochs.warn_once(
                        "at.batch_index does not follow the loader, so a resume would start at the wrong "
                        "batch; pass the number of batches that a step took to at.advance()"
                    )
                step, lead = at.step, handed_out - at.batch_index
        at.next_epoch()

    def after_step(
        self, at: Progress, /, loss: SupportsFloat | None = None, **metrics: SupportsFloat | None
    ) -> Advice:
        """After each optimizer step and at.advance(): logs, saves if it is due, and runs the health guard.

        The usual metrics are learning_rate and grad_norm. Tensors on a GPU are read later, once a second.
        """
        if not self._has_stepped and self._core.is_open():
            self._has_stepped = True
            _core.reclaim_signals(self._core.signals)  # from a signal.signal() since, which is still called
            self._tracking.warn_of_what_cannot_be_saved()
        if self._overlap and self._tracking.has_optimizer:
            self._core.before_update()  # a GradScaler may have skipped the optimizer's step, and so the hook
        if self._feed:
            self._feed.poll()
        self._at = at
        return Advice(*self._core.after_step(counts_of(at), Measures(loss, metrics)))

    def before_update(self) -> None:
        """With `overlap`: waits until after_step's snapshot has been copied. Every optimizer's step calls it.

        Call it yourself before you change a parameter in any other way, or that save fails.
        """
        self._core.before_update()

    def start_epoch(self, at: Progress) -> None:
        """Before an epoch's first batch, if you don't use batches(): takes the `every_epochs` save."""
        self._at = at
        self._core.start_epoch(counts_of(at))

    def save(
        self,
        at: Progress,
        /,
        *,
        major: bool = False,
        loss: SupportsFloat | None = None,
        **metrics: SupportsFloat,
    ) -> None:
        """Returns once the state may be changed again."""
        self._at = at
        self._core.save(counts_of(at), bool(major), Measures(loss, metrics)())

    def record(self, at: Progress, /, **metrics: SupportsFloat) -> None:
        """Attaches metrics to that step's checkpoint, saving one if need be. Rank 0 may call it alone."""
        self._core.record(counts_of(at), numbers_of(metrics))

    def run_micro_batches(self, at: Progress, batch_size: int, run: Callable[[MicroBatch], Any]) -> Any:
        """Runs a step's forward and backward passes in slices, and returns the weighted sum of the losses.

        When memory runs out it drops the gradients, puts back generators and buffers, halves the slice and
        starts the batch again. At size 1 it saves the step before this one and raises "out_of_memory"; so
        call it before the step changes anything that is tracked. With several ranks it raises at once, and
        the next start takes a smaller slice.
        """
        from ._training.runtime import out_of_memory_as_ours

        total: Any = None

        def run_slice(begin: int, size: int, weight: float) -> None:
            nonlocal total
            loss = out_of_memory_as_ours(lambda: run(MicroBatch(begin, size, weight)))
            if loss is not None:
                loss = weight * (loss.detach() if hasattr(loss, "detach") else loss)
                total = loss if begin == 0 or total is None else total + loss

        self._core.run_micro_batches(counts_of(at), batch_size, run_slice)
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

        `step` is a whole training step on that many samples. All that is tracked is put back afterwards. The
        result is stored, so a restart returns it without calling `step`, unless `again` is set.

        steps: timed at each size, after one to warm up.
        headroom: how far a step's peak must stay under the health guard's memory threshold.
        max_slowdown: the search ends once samples per second are this far under the best.
        timeout_seconds: how long a rank that ran out of memory waits for the others.
        """
        from ._training.runtime import out_of_memory_as_ours

        def try_size(size: int) -> None:
            out_of_memory_as_ours(lambda: step(size))

        counts = (whole(min_size), whole(max_size), whole(steps))
        return self._core.tune_batch_size(
            try_size, counts, (headroom, max_slowdown, timeout_seconds), bool(again)
        )

    @property
    def micro_batch_size(self) -> int:
        """0 is the whole batch."""
        return self._core.micro_batch_size()

    def wait(self) -> None:
        """Returns once every save so far is durable."""
        if self._core.is_open():
            self._core.wait()

    def close(self, at: Progress | None = None) -> None:
        """Saves the last step if it is unsaved, waits, and lets go of the store. Can be called again."""
        if self._core.is_open():
            at = at or self._at
            self._core.close(None if at is None else counts_of(at))
            self._let_go()

    def _let_go(self) -> None:
        self._core.release()
        if self._feed:
            self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """After an exception it only waits for the save under way: half a step is never saved."""
        try:
            if error is None:
                self.close()
            elif isinstance(error, SystemExit):
                self.wait()  # an exit code must not hide a failed save
            else:
                self._note_failure(error)
        finally:
            self._let_go()

    def _note_failure(self, error: BaseException | None) -> None:
        from ._training.runtime import is_out_of_memory

        if is_out_of_memory(error) and self._core.is_open():
            self._core.note_out_of_memory(str(error).partition("\n")[0])
