"""Takes a loader past a window of data that the run leaves out."""

import dataclasses

from .. import _core
from .._types import Progress

DataPlace = tuple[int, int, int]  # an epoch, a batch index, and the samples of that epoch


def place_of(at: Progress) -> DataPlace:
    return at.epoch, at.batch_index, at.epoch_samples


def move(at: Progress, place: DataPlace) -> None:
    at.epoch, at.batch_index, at.epoch_samples = place


class Skip:
    """A window that the core has passed, and the trainer's loader has not.

    The loader gets there by loading its batches and dropping them, which works for any loader. Meanwhile `at`
    stays with the loader, so that the trainer's loop still sees each epoch end.

    Invariant: the core is only told positions after the window, and a checkpoint that is saved meanwhile also
    has the loader's place. So a resumed run drops the same batches.
    """

    def __init__(self, at: Progress, end: DataPlace, lead: int) -> None:
        self._at = at
        self._end = end
        self._last_step = at.step + lead  # A prefetcher first hands out the batches that it holds.
        self._start: DataPlace | None = None

    def jump(self) -> None:
        """Moves `at` to the window's end at once, for a trainer that may have no loader."""
        self._start = place_of(self._at)
        move(self._at, self._end)

    def start_loader(self, at: Progress) -> None:
        """Undoes jump(), because the trainer has turned out to use a loader."""
        if self._start and place_of(at) == self._end and at.step <= self._last_step:
            move(at, self._start)
        self._at, self._start = at, None

    def is_pending(self, at: Progress) -> bool:
        return at.step <= self._last_step and (at.epoch, at.batch_index) < self._end[:2]

    def drop(self, at: Progress, batches: int = 1) -> None:
        _core.note_dropped_batch()
        at.batch_index += batches
        if not self.is_pending(at):
            at.epoch_samples = self._end[2]

    def position(self, at: Progress) -> Progress:
        """Returns the position that the core is to get for `at`."""
        if not self.is_pending(at):
            return at
        position = dataclasses.replace(at)
        move(position, self._end)
        return position

    def loader_place(self) -> DataPlace | None:
        """Returns where the loader stands, if that is not the window's end yet."""
        if self._start and self._at.step <= self._last_step:
            return self._start
        return place_of(self._at) if self.is_pending(self._at) else None
