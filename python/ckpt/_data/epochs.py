"""Starts each epoch so that a resume can repeat it, and decides how a resumed run gets back to its place."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from .._types import Progress, logger
from . import loaders, rng
from .counting import BatchCount
from .cursor import Cursor, Place
from .holders import Holders
from .replay import EpochStart, Replay, restart_workers
from .skips import DataPlace, Skip, place_of


def _warn_once(given: set[str], message: str) -> None:
    if message not in given:
        given.add(message)
        logger.warning("%s", message)


class DataOrder:
    """Remembers how the current epoch started, so that a resumed run gets the same batches."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._start: EpochStart | None = None
        self._generators: list[Any] = []
        # The samplers and their integer attributes, as they were when the last epoch started.
        self._counters: tuple[list[Any], list[tuple[str, int]]] = ([], [])
        self._stream_counters: dict[str, int] = {}
        # The digest of the states that are not tracked, as the last epoch left them.
        self._untracked: str | None = None
        # The restored states of the loader's generators. They wait here until the trainer passes the loader.
        self._resumed_states: list[Any] | None = None
        self._resumed_place: Place | None = None
        self.resumed_rng: dict[str, Any] | None = None  # The restored global generators wait too.
        # A restored state that had run out may give an empty epoch first, as that of many samplers does.
        self._may_be_exhausted = False
        self._was_restored = False
        # A bound method would put the loader into a reference cycle, and then its workers take seconds to
        # shut down.
        self.warn_once = partial(_warn_once, set())
        self.count = BatchCount(self.warn_once)
        # What the Manager says about the checkpoint that it is saving, and said about the restored one.
        self.notes: dict[str, Any] = {}
        self.resumed_notes: dict[str, Any] = {}
        self.skip: Skip | None = None
        self.resumed_behind: DataPlace | None = None  # the loader's place, if that was saved within a skip
        self.has_loader = False

    def capture(self) -> dict[str, Any]:
        states = loaders.states_of(self._generators) if self._resumed_states is None else self._resumed_states
        place = self.count.place()
        if self._resumed_place:  # A part that was restored may not report its place until it has been used.
            place = self._resumed_place | {"is_held": False}
        more = {
            "place": place,
            "lead": self.count.lead,
            "last_lead": self.count.last_lead,
            "untracked": self._untracked,
            "notes": self.notes,
            "behind": list((self.skip and self.skip.loader_place()) or ()),
        }
        return {"start": self._start, "generators": states} | {key: it for key, it in more.items() if it}

    def restore(self, saved: dict[str, Any]) -> None:
        self._start, self._resumed_states = saved["start"], saved["generators"]
        self._resumed_place, self._untracked = saved.get("place"), saved.get("untracked")
        self.count = BatchCount(self.warn_once, saved.get("lead", 0), saved.get("last_lead"))
        self.resumed_notes = saved.get("notes", {})
        self.resumed_behind = tuple(saved.get("behind", ())) or None
        self.has_loader |= self._start is not None
        self._was_restored = self._may_be_exhausted = True

    def begin_skip(self, at: Progress, end: DataPlace) -> None:
        """Starts to leave out batches up to `end`, the position that the core has already moved to."""
        self.skip = Skip(at, end, self.count.lead) if place_of(at)[:2] < end[:2] else None
        if self.skip and not self.has_loader:
            self.skip.jump()

    def position(self, at: Progress) -> Progress:
        return self.skip.position(at) if self.skip else at

    def note_loader(self, at: Progress) -> None:
        self.has_loader = True
        if self.skip:
            self.skip.start_loader(at)
        self.count.note(at)

    def _leave_out(self, cursor: Cursor, batches: Iterator[Any], prefetched: int) -> Iterator[Any]:
        """Drops the batches of a window. Those before `prefetched` were handed out before it was reached."""
        for batch in batches:
            if self.skip and self.skip.is_pending(cursor.at) and cursor.fetched > prefetched:
                self.skip.drop(cursor.at)
                self.count.note_dropped()
            else:
                yield batch

    def warn_inexact(self, cause: str) -> None:
        self.warn_once(f"{cause}, so the resumed run will not repeat an unbroken one bit for bit")

    def follow(self, loader: Iterable[Any], at: Progress, is_tracked: Callable[[Any], bool]) -> Iterator[Any]:
        """Yields the rest of this epoch while it keeps `at` and the loader in step, then ends the epoch."""
        holders = Holders(loader, is_tracked)
        may_be_exhausted = self._may_be_exhausted and bool(holders) and at.batch_index == 0
        self._may_be_exhausted = False
        # The seed that an already started loader has drawn is one that the saved run had drawn before.
        resumed_rng, self.resumed_rng = self.resumed_rng, None
        had_fetched = at.batch_index or (self._resumed_place and self._resumed_place["fetched"])
        if resumed_rng and holders.is_started and (had_fetched or self.resumed_notes.get("in_batches")):
            rng.restore(resumed_rng)
        batches, place = self._open(loader, at, holders, is_tracked(getattr(loader, "dataset", self)))
        cursor = Cursor(loader, at, holders, place)
        start_again = (lambda: self._start_again(loader)) if may_be_exhausted else None
        batches = self._leave_out(
            cursor, cursor.follow(batches, start_again), place["fetched"] if place else 0
        )
        yield from self.count.follow(cursor, batches)
        self._untracked = holders.digest(only_untracked=True)

    def remaining_batches(self, loader: Iterable[Any], at: Progress) -> Iterator[Any]:
        """Returns the batches of this epoch from position `at` on, for a framework that counts them itself.

        The generators end up in the same state as in an uninterrupted run.
        """
        return self._open(loader, at, Holders(loader, lambda _part: False))[0]

    def _open(
        self, loader: Iterable[Any], at: Progress, holders: Holders, is_dataset_tracked: bool = False
    ) -> tuple[Iterator[Any], Place | None]:
        """Returns the rest of the epoch, and the restored place if it still applies."""
        loaders.set_epoch(loader, at.epoch)
        is_resumed = self._resumed_states is not None
        self._generators = loaders.generators_of(loader)
        loaders.set_states(self._generators, self._resumed_states or ())
        place, self._resumed_place, self._resumed_states = self._resumed_place, None, None
        self._check_counters(loader)
        start = self._start if self._start and self._start["epoch"] == at.epoch else None
        if at.batch_index == 0 and not (start and (start["from_sample"] or (place and place["fetched"]))):
            return self._begin(loader, at, holders, is_resumed), None

        if start is None:
            if not isinstance(loader, Sequence) and not holders.are_tracked:
                self.warn_inexact("the checkpoint does not hold the order of this epoch's data")
            self._start, place = self._start_of(loader, at, None), None
        has_same_ranks = not start or start.get("world_size", 1) == self._world_size
        if self._adapt_to_new_sizes(loader, at) and place:
            place = place | {"fetched": at.batch_index, "draws": {}, "has_ended": False}
            place["is_held"] &= has_same_ranks
        assert self._start is not None
        replay = Replay(loader, self._generators, self._start, place, holders, self.warn_inexact)
        before, now = start.get("samples") if start else None, loaders.samples_in(loader)
        if is_resumed and before is not None and now is not None and now != before:
            # A tracked dataset with indices restores its place by leaving out what has been trained.
            is_held = is_dataset_tracked and now < before
            if not is_held or not isinstance(getattr(loader, "sampler", None), SequentialSampler):
                self.warn_inexact(
                    f"the dataset had {before} samples when this epoch began, and now has {now}"
                )
            if is_held:
                return replay.continue_in_place(), place
        if not (replay.is_restored_by_holders(at.batch_index, is_resumed) if start else holders.are_tracked):
            return replay.skip_to(at.batch_index), place
        self._may_be_exhausted = bool(place and place["is_spent"])
        return iter(()) if self._may_be_exhausted else replay.continue_in_place(), place

    def _begin(
        self, loader: Iterable[Any], at: Progress, holders: Holders, is_resumed: bool
    ) -> Iterator[Any]:
        """Starts an epoch from its first batch."""
        if loaders.is_prepared(loader) and loaders.has_state(loader):
            # Accelerate has started this loader to get its state, at a time that a resume can't repeat.
            loaders.base_of(loader).load_state_dict({})
        if self._was_restored:
            holders.forget_stream_places()
        if is_resumed and self._untracked not in (None, holders.digest(only_untracked=True)):
            self.warn_inexact("the loader's sampler or stream has a state_dict() but is not tracked")
        had_workers = self._start is not None and (
            self._start["workers_were_up"] or self._start["epoch"] == 0
        )
        self._start = self._start_of(loader, at, holders.capture())
        if is_resumed and had_workers and at.epoch > 0 and loaders.has_persistent_workers(loader):
            self._start["workers_were_up"] = True
            restart_workers(loader, self.warn_inexact)
        return loaders.start(loader)

    def _start_again(self, loader: Iterable[Any]) -> Iterator[Any]:
        assert self._start is not None
        rng.restore(self._start["rng"])
        loaders.set_states(self._generators, self._start["generators"])
        return loaders.start(loader)

    def _check_counters(self, loader: Iterable[Any]) -> None:
        """Warns if a sampler counts epochs by itself, because that count is not saved."""
        before, self._counters = self._counters, (loaders.samplers_of(loader), loaders.counters_of(loader))
        is_same_sampler = all(map(operator.is_, before[0], self._counters[0]))
        if before[0] and is_same_sampler and before[1] != self._counters[1]:
            self.warn_once(
                "the sampler keeps a count of its own, which is not saved, so a resumed run would get "
                "another order; give it set_epoch()"
            )
        earlier, self._stream_counters = self._stream_counters, loaders.stream_counters_of(loader)
        if any(earlier.get(name) == it - 1 for name, it in self._stream_counters.items()):
            self.warn_once(
                "the stream counts epochs by itself, and that count is not saved, so a resumed run would get "
                "another order; give it set_epoch() and call that, or give it state_dict() and track it"
            )

    def count_from(self, epoch: int, batch_index: int) -> None:
        """Records that the first batch of this epoch's data has the number `batch_index`.

        A framework needs this when it has restarted the epoch's data but not its count of batches.
        """
        if self._start is not None:
            self._start = self._start | {"epoch": epoch, "from_batch": batch_index}

    def adjusted_batch_index(self, loader: Any, at: Progress) -> int:
        """Returns `at.batch_index`, adjusted if the batch size or the world size has changed.

        A framework may end an epoch when its count reaches len(loader). With the adjusted index, that happens
        when the data runs out.
        """
        if not self._adapt_to_new_sizes(loader, at) or self._start is None:
            return at.batch_index
        batches = loader.batch_sampler
        left = BatchSampler(
            range(len(batches.sampler) - self._start["from_sample"]), batches.batch_size, batches.drop_last
        )
        self.count_from(at.epoch, len(batches) - len(left))
        return len(batches) - len(left)

    def _adapt_to_new_sizes(self, loader: Iterable[Any], at: Progress) -> bool:
        """Recomputes the position if the batch size or the world size changed. Returns whether one did."""
        start, batch_size = self._start, loaders.batch_size_of(loader)
        if not start or not batch_size or not start["batch_size"]:
            return False
        ranks = start.get("world_size", 1)
        if (start["batch_size"], ranks) == (batch_size, self._world_size):
            return False
        sample = start["from_sample"] + (at.batch_index - start["from_batch"]) * start["batch_size"]
        self._start = start | {
            "batch_size": batch_size,
            "world_size": self._world_size,
            "from_batch": at.batch_index,
            # A DistributedSampler assigns the samples of one global order to the ranks in turn.
            "from_sample": sample * ranks // self._world_size,
        }
        return True

    def _start_of(self, loader: Iterable[Any], at: Progress, holders: str | None) -> EpochStart:
        return EpochStart(
            epoch=at.epoch,
            rng=rng.capture(),
            generators=loaders.states_of(self._generators),
            workers_were_up=loaders.has_live_workers(loader),
            batch_size=loaders.batch_size_of(loader),
            world_size=self._world_size,
            from_batch=0,
            from_sample=0,
            holders=holders,
            samples=loaders.samples_in(loader),
        )
