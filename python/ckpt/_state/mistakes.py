"""Warns of mistakes that are easy to make when porting a loop, and that would spoil a resume in silence."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar

from torch.optim.lr_scheduler import LRScheduler

from .._types import Progress, logger

Batch = TypeVar("Batch")

# A loop may call after_step() for each batch whose gradients it accumulates. Looking at the weights tells
# that from a missing at.advance(), but waits for the GPU, so it is done only after this many calls.
_CALLS_BEFORE_LOOKING = 20

_STATE_DICT_KEYS = {"optimizer": {"state", "param_groups"}, "scheduler": {"last_epoch", "_last_lr"}}


class LoopMistakes:
    """Watches the order of one Manager's calls. Rank 0 warns of each mistake once."""

    def __init__(self, have_weights_changed: Callable[[], bool], is_rank_zero: bool) -> None:
        self._have_weights_changed = have_weights_changed
        self._is_rank_zero = is_rank_zero
        self._warned: set[str] = set()
        self._schedulers: list[LRScheduler] = []
        self._step: int | None = None  # the step of the last after_step()
        self._calls = 0  # how many after_step() calls in a row had that step
        self._is_saved = False  # whether one of them saved it
        # The schedulers' counts when these two calls returned, until they have been checked.
        self._after_step: list[int] | None = None
        self._after_record: list[int] | None = None

    def _warn(self, message: str) -> None:
        if self._is_rank_zero and message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

    def _counts(self) -> list[int]:
        return [getattr(it, "last_epoch", 0) for it in self._schedulers]

    def watch(self, name: str, thing: Any) -> None:
        if isinstance(thing, LRScheduler):
            # A ChainedScheduler has no count of its own.
            self._schedulers += [thing, *getattr(thing, "_schedulers", ())]
        for kind, keys in _STATE_DICT_KEYS.items():
            if isinstance(thing, dict) and keys <= thing.keys():
                self._warn(
                    f"'{name}' looks like the result of state_dict(), which is a copy that training does not "
                    f"update; track the {kind} itself"
                )

    def note_resume(self) -> None:
        self._step = self._after_step = self._after_record = None

    def note_step(self, at: Progress, is_saved: bool) -> None:
        if at.step != self._step:
            self._step, self._calls, self._is_saved = at.step, 0, False
        self._calls += 1
        self._is_saved |= is_saved
        self._after_step, self._after_record = self._counts(), None
        if self._calls == _CALLS_BEFORE_LOOKING and self._have_weights_changed():
            self._warn(
                "the weights are changing, but at.step is not, so scheduled saves never come; call "
                "at.advance() after each optimizer step"
            )

    def note_record(self, at: Progress) -> None:
        # If after_step() has saved this step, record() only attaches metrics, and a resume repeats it.
        if at.step == self._step and not self._is_saved and self._after_record is None:
            self._after_record = self._counts()

    def note_new_epoch(self) -> None:
        if self._after_record not in (None, self._counts()):
            self._warn(
                "a scheduler was stepped after record(), so a resume from the checkpoint that record() saves "
                "would miss that step; call scheduler.step() before record()"
            )
        self._after_step = self._after_record = None

    def follow(self, batches: Generator[Batch, None, None]) -> Iterator[Batch]:
        """Yields the batches. When the loop asks for the next one, it has finished with the one before."""
        self._after_step = None
        with closing(batches):
            for batch in batches:
                yield batch
                if self._after_step not in (None, self._counts()):
                    self._warn(
                        "a scheduler was stepped after after_step(), so a resume would miss that step; call "
                        "scheduler.step() before after_step()"
                    )
                self._after_step = None
