"""Keeps the trainer's count of batches right when a step and an epoch do not end together."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from .._types import Progress
from .cursor import Cursor, Place


class BatchCount:
    """Compares `at.batch_index` with the batches that the loader has given.

    When an epoch ends, some of its batches may not be counted yet: their gradients are still being
    accumulated, or they have only been prefetched. The step that counts them later must not move the place in
    the new epoch.
    """

    def __init__(self, warn: Callable[[str], None], lead: int = 0, last_lead: int | None = None) -> None:
        self._warn = warn
        self._cursor: Cursor | None = None
        self._step, self._index = 0, 0  # `at` as it was last seen
        self._uncounted = 0  # batches of earlier epochs that no step has counted yet
        self.last_lead = last_lead  # how many batches the loader was ahead of `at` at the last step
        self.lead = lead  # how many batches a prefetcher stays ahead, once two steps have shown it
        self.unstepped = 0  # the batches that the trainer has finished with since its last step
        self.reported: Progress | None = None  # the position of the checkpoint under way, if it is not `at`

    @property
    def has_untrained_batches(self) -> bool:
        """Whether a prefetcher still holds batches of an epoch that `at` has left."""
        return self.lead > 0 and self._uncounted > 0

    @property
    def has_stepped_on_all_batches(self) -> bool:
        """Whether an epoch's loop has ended, and its last batch has had its step."""
        return bool(self._cursor and self._cursor.end) and not self.unstepped and not self._uncounted

    def follow(self, cursor: Cursor, batches: Iterator[Any]) -> Iterator[Any]:
        at = cursor.at
        if self._cursor or at.batch_index == 0:  # Otherwise a resumed run goes on with its epoch.
            self.last_lead = None
        self._cursor, self._step, self._index = cursor, at.step, at.batch_index
        for batch in batches:
            step = at.step
            yield batch
            if at.step == step:
                self.unstepped += 1
            self.note(at)
        if not cursor.is_miscounted:
            self._uncounted += max(cursor.fetched - at.batch_index, 0)
        at.next_epoch()
        self._index = 0

    def note(self, at: Progress) -> None:
        """Takes note of a step, if there has been one, and corrects `at`."""
        cursor = self._cursor
        if cursor is None or at is not cursor.at or at.step == self._step:
            return
        is_running = cursor.end is None and cursor.epoch == at.epoch
        if self._uncounted:
            self._subtract_earlier_epochs(at, cursor.fetched if is_running else 0)
        if is_running:
            self._check_lead(cursor, cursor.fetched - at.batch_index)
        self._step, self._index, self.unstepped = at.step, at.batch_index, 0

    def note_dropped(self) -> None:
        """Records that `at` has been moved past a batch that the trainer did not get."""
        self._index += 1

    def _subtract_earlier_epochs(self, at: Progress, fetched: int) -> None:
        added = at.batch_index - self._index
        taken = max(min(self._uncounted, added, at.batch_index - fetched + self.lead), 0)
        if taken:
            at.batch_index -= taken
            at.epoch_samples -= at.epoch_samples * taken // added
        self._uncounted = self._uncounted - taken if self.lead and taken == added else 0

    # A prefetcher stays a fixed number of batches ahead, so only a change in the lead is wrong.
    def _check_lead(self, cursor: Cursor, lead: int) -> None:
        if self._uncounted:
            return
        if self.last_lead not in (None, lead):
            cursor.is_miscounted = True
            self._warn(
                "at.batch_index does not follow the loader, so a resume would start at the wrong batch; pass "
                "the number of batches that a step took to at.advance()"
            )
        if self.last_lead is not None:
            self.lead = 0 if cursor.is_miscounted else max(lead, 0)
        self.last_lead = lead

    def position_after_step(self, at: Progress) -> Progress:
        """Returns the position to save after a step, which is usually `at`.

        A step that comes after the loop over an epoch's batches, and trains the last of them, still belongs
        to that epoch. So a run that resumes from it does the epoch's closing work, such as a validation.
        """
        cursor = self._cursor
        end = cursor.end if cursor and at is cursor.at else None
        if not (cursor and end and end.batch_index and at.step > end.step):
            return at
        if (at.epoch, at.batch_index) != (end.epoch + 1, 0):
            return at
        return dataclasses.replace(
            at,
            epoch=end.epoch,
            batch_index=cursor.fetched - self._uncounted,
            epoch_samples=end.epoch_samples + at.samples - end.samples,
        )

    def place(self) -> Place | None:
        if self._cursor is None:
            return None
        at = self.reported or self._cursor.at
        return self._cursor.place(at.batch_index) if at.epoch == self._cursor.epoch else None
