"""Restores the tracked state at a resume or a rewind, and takes the trainer's loop to the restored place."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from . import _core
from ._data import loaders, rng
from ._data.epochs import DataOrder
from ._data.skips import move, place_of
from ._state.options import DeclaredOptions
from ._state.steps import Steps
from ._training.runtime import Runtime
from ._types import Counts, Error, Progress


class Resumes:
    """Calls the core's resume and rewind, and does the work that Python has to do before and after.

    A rewind within the epoch goes on in the trainer's loop over its batches. For an earlier epoch that loop
    has to end, since the trainer may make a loader for each epoch. The trainer then does its closing work for
    an epoch that has not ended, such as a scheduler's step, so the state is restored again after that.
    """

    def __init__(
        self, core: _core.Manager, runtime: Runtime, options: DeclaredOptions, steps: Steps, data: DataOrder
    ) -> None:
        self._core = core
        self._runtime = runtime
        self._options = options
        self._steps = steps
        self._data = data
        self._keeps_new_options = False
        self._rewinds = 0
        self._rewound_step = 0
        self._is_in_loop = False
        self.has_left_loop = False  # True from a rewind that ends that loop until the next restore.

    def resume(self, restore: Callable[[], Counts], keep_new_options: bool) -> Progress:
        self._keeps_new_options = keep_new_options
        return self._restore(restore, Progress())

    def _restore(self, restore: Callable[[], Counts], at: Progress) -> Progress:
        self._options.before_resume(self._keeps_new_options)
        self._steps.before_resume()
        self._runtime.is_resuming = True
        try:
            restored = Progress(*restore())
        finally:
            self._runtime.is_resuming = False
        self.has_left_loop = False
        for field in dataclasses.fields(restored):
            setattr(at, field.name, getattr(restored, field.name))
        self._runtime.buckets.replay()
        self._options.after_resume(self._keeps_new_options, at.rank)
        skipped_from = self._core.skipped_from()
        move(at, self._data.resumed_behind or place_of(Progress(*skipped_from) if skipped_from else at))
        self._data.begin_skip(at, place_of(restored))
        self._steps.after_resume(at)
        return at

    def rewind(self, at: Progress) -> None:
        """Takes the run back to before its divergence, and changes `at` in place."""
        self._core.order_rewind()
        if self._data.count.lead and at.rank == 0:
            self._data.warn_once(
                "a prefetcher holds batches from before the rewind and will train them, so a run that "
                "resumes from here will not repeat this one bit for bit"
            )
        self._restore(lambda: self._core.rewind(False), at)
        self._rewinds += 1
        self._rewound_step = at.step
        self.has_left_loop = self._data.has_loader and not self._is_in_loop

    def follow(
        self, loader: Iterable[Any], at: Progress, start: Callable[[], Iterator[Any]]
    ) -> Generator[Any, None, None]:
        """Yields the batches of `start()`, and calls that again after a rewind within the epoch."""
        if self.has_left_loop:
            self._restore(lambda: self._core.rewind(True), at)
        while True:
            rewinds, epoch = self._rewinds, at.epoch
            for batch in start():
                self._is_in_loop = True
                try:
                    yield batch
                finally:
                    self._is_in_loop = False
                if self._rewinds != rewinds:
                    break
            else:
                return
            loaders.stop_persistent_workers(loader)
            if at.epoch != epoch or isinstance(loader, Iterator):
                self.has_left_loop = at.step == self._rewound_step
                return
            # A resumed run would not have done the rest of that step's work, such as a validation.
            if at.step == self._rewound_step and self._data.resumed_rng:
                rng.restore(self._data.resumed_rng)

    def check_may_close(self) -> None:
        if self.has_left_loop:
            raise Error(
                "invalid_state",
                f"the run has been rewound to step {self._rewound_step}, and the trainer has ended instead "
                "of going on from there; loop with `while at.epoch < epochs`, or start the trainer again",
            )
