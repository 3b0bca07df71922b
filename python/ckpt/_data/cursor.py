"""Follows one epoch while it is trained, and notes what a resume has to know about the loader."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

from .._types import Progress
from . import loaders, plain, rng
from .holders import Holders

# A trainer that has fetched more batches than this beyond `at` is miscounting, not prefetching.
_LONGEST_LEAD = 64


class Place(TypedDict):
    """Where the loader stands. Checkpoints store these keys, so they must not change."""

    fetched: int  # the number of the next batch that the loader gives. A prefetcher takes it beyond `at`.
    has_ended: bool  # The loader has run out.
    is_spent: bool  # Its sampler or stream has run out, and may have gone back to its start already.
    is_held: bool  # The states of the loader's parts are exactly those at `at`.
    moves: bool | None  # Whether those states change with each batch. None until two batches have shown it.
    shuffles_globally: bool  # Starting the epoch drew from a global generator.
    # The generators before the last few batches, by the batch's number, if loading it drew from them.
    draws: dict[int, dict[str, Any]]
    loader_draws: list[str]  # the global generators that the loader has drawn from after its first batch
    trainer_draws: list[str]  # the global generators that the trainer has drawn from between batches
    digests: dict[int, str | None]  # the digests of a stream's batches 0, 1, 3, 7 and so on


class Cursor:
    """Counts the batches of one epoch, and compares that count with the trainer's `at`."""

    def __init__(self, loader: Iterable[Any], at: Progress, holders: Holders, resumed: Place | None) -> None:
        self.at = at
        self.epoch = at.epoch
        self.holders = holders
        self.fetched = at.batch_index
        self.end: Progress | None = None  # `at` as it was when the loader ran out
        self.is_miscounted = False
        self.is_spent = bool(resumed and resumed["is_spent"])
        self._loader = loader
        self._generators = loaders.generators_of(loader)
        self._first = at.batch_index
        self._resumed = resumed
        # Only batches that a resume would load again are compared. With indices, the first shows the order.
        self._digests_below: float = 1 if loaders.has_indices(loaders.base_of(loader)) else math.inf
        if loaders.can_skip_indices(loader):
            self._digests_below = 0
        self._moves = resumed["moves"] if resumed else None if holders.need_observing else True
        self._shuffles_globally = bool(resumed and resumed["shuffles_globally"])
        self._draws: dict[int, rng.HostStates] = {}
        self._last: rng.HostStates | None = None
        self._loader_draws = set(resumed["loader_draws"] if resumed else ())
        self._trainer_draws = set(resumed["trainer_draws"] if resumed else ())
        self._digests = dict(resumed["digests"] if resumed else {})

    def follow(
        self, batches: Iterator[Any], start_again: Callable[[], Iterator[Any]] | None = None
    ) -> Iterator[Any]:
        """Yields `batches`. If there are none, it yields those of `start_again()`."""
        source = batches.batches if isinstance(batches, loaders.Resumed) else batches
        if self.holders and loaders.is_map_style(self._loader):
            loaders.on_short_batch(self._loader, source, weakref.WeakMethod(self._note_spent))
        while True:
            before = rng.HostStates(self._generators)
            is_observed = self._moves is None and self.fetched > self._first
            digest = self.holders.digest() if is_observed else None
            try:
                batch = next(batches)
            except StopIteration:
                break
            drawn = self._note_draws(before)
            if is_observed:
                # A part that shuffles with a global generator can't repeat that from its own state.
                has_changed = digest is None or digest != self.holders.digest()
                self._moves = has_changed and (bool(drawn) or not self._shuffles_globally)
            elif self.fetched == 0:
                self._shuffles_globally |= bool(drawn)
            if self.fetched < self._digests_below and self.fetched & (self.fetched + 1) == 0:
                self._digests.setdefault(self.fetched, plain.digest(batch))
            self.is_spent |= loaders.has_run_dry(source)
            self.fetched += 1
            yield batch
        if start_again and self.fetched == 0:
            yield from self.follow(start_again())
            return
        self._note_draws(before)
        self.end, self.is_spent = dataclasses.replace(self.at), True

    def _note_spent(self) -> None:
        self.is_spent = True

    def _note_draws(self, before: rng.HostStates) -> set[str]:
        if self._last:
            self._trainer_draws |= before.drawn_since(self._last)
        self._last = rng.HostStates(self._generators)
        if (drawn := self._last.drawn_since(before)) or self._last.own != before.own:
            self._draws[self.fetched] = before
            self._loader_draws |= drawn if self.fetched > 0 else set()
        self._draws.pop(self.fetched - _LONGEST_LEAD, None)
        return drawn

    def place(self, batch_index: int) -> Place:
        """Describes the loader for a checkpoint that goes on with the batch `batch_index`."""
        fetched = self.fetched
        if self.is_miscounted or not 0 <= fetched - batch_index < _LONGEST_LEAD:
            fetched = batch_index
        is_held = (
            fetched == batch_index
            and self.fetched > self._first  # Until then, a restored part may not report its place.
            and bool(self._moves)
            and self.holders.follow_the_batches(self.epoch)
        )
        first = batch_index - loaders.is_prepared(self._loader)
        draws = {index: it.capture() for index, it in self._draws.items() if first <= index < fetched}
        if self._resumed:  # What was fetched ahead before the resume has been handed out with no draw.
            draws |= {index: it for index, it in self._resumed["draws"].items() if index >= first}
            fetched = max(fetched, self._resumed["fetched"])
        return Place(
            fetched=fetched,
            has_ended=self.end is not None,
            is_spent=self.is_spent or self.fetched == loaders.length_of(self._loader),
            is_held=is_held and fetched == batch_index,
            moves=self._moves,
            shuffles_globally=self._shuffles_globally,
            draws=draws,
            loader_draws=sorted(self._loader_draws),
            trainer_draws=sorted(self._trainer_draws),
            digests=dict(self._digests),
        )
