"""Brings a loader to a place within an epoch, from the states of its parts or by repeating the epoch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from .._types import logger
from . import loaders, plain, rng
from .cursor import Place
from .holders import Holders

Warn = Callable[[str], None]
_END = object()


class EpochStart(TypedDict):
    """What is needed to repeat an epoch's order. Checkpoints store these keys, so they must not change."""

    epoch: int
    rng: dict[str, Any]  # the states of the global generators
    generators: list[Any]  # the states of the loader's own generators
    workers_were_up: bool  # If persistent workers were already running, iter(loader) drew no seed for them.
    # The batch size and the world size may change at a resume. These values have applied since batch
    # `from_batch`, which starts at this rank's sample `from_sample`.
    batch_size: int
    world_size: int
    from_batch: int
    from_sample: int
    holders: str | None  # the states of the loader's parts, from Holders.capture(). Release 0.1.0 has none.
    samples: int | None  # the length of the dataset, if it has one. Release 0.1.0 has none.


@contextmanager
def _skipping(loader: Any, sampler: loaders.SkippingSampler, workers_were_up: bool) -> Iterator[None]:
    """An iterator that is started in this block skips batches in the sampler, so they are never loaded."""
    base = loaders.base_of(loader)
    base._iterator = None  # A persistent iterator would keep using the old sampler.
    with loaders.replaced(base, sampler.attribute, sampler):
        if workers_were_up and loaders.has_persistent_workers(loader):
            sampler.is_paused = True
            loaders.start_persistent_workers(loader)
            sampler.is_paused = False
        yield


def restart_workers(loader: Any, warn: Warn) -> None:
    """Starts persistent workers for an epoch in which those of an uninterrupted run would be up already."""
    if not loaders.can_skip_indices(loader):
        warn("the stream's persistent workers were restarted and have lost their state")
        loaders.start_persistent_workers(loader)
        return
    base = loaders.base_of(loader)
    sampler = loaders.SkippingSampler(base, 0, 0)
    # The workers keep this sampler, which gives its first batch once the epoch has started.
    with _skipping(loader, sampler, workers_were_up=True):
        sampler.on_first = lambda indices: _check_workers(base, indices, warn)


def _check_workers(loader: Any, indices: Any, warn: Warn) -> None:
    if not getattr(loader, "in_order", True):
        warn("the loader has in_order=False")
    elif indices is not None and not loaders.loads_repeatably(loader, indices):
        warn("the loader's workers apply random transforms that are not seeded per sample")


class Replay:
    """One resume within an epoch. It leaves all generators as it found them."""

    def __init__(
        self,
        loader: Iterable[Any],
        generators: list[Any],
        start: EpochStart,
        place: Place | None,
        holders: Holders,
        warn: Warn,
    ) -> None:
        self._loader = loader
        self._generators = generators
        self._start = start
        self._place = place
        self._holders = holders
        self._states = start.get("holders")
        self._warn = warn
        self._has_found_data = False

    def is_restored_by_holders(self, batch_index: int, is_resumed: bool) -> bool:
        """Whether the loader's tracked parts are at the place already, so that nothing may be skipped."""
        holders, place = self._holders, self._place
        if not holders.are_tracked:
            return False
        is_in_step = holders.follow_the_batches(self._start["epoch"])
        if not is_resumed:  # The trainer has left its loop over the batches, and enters it again.
            return not holders.can_rewind(self._states)
        if place is None:  # Release 0.1.0 noted no place.
            if holders.need_observing and loaders.can_skip_indices(self._loader):
                self._warn(
                    "the checkpoint does not say whether the sampler's state includes its place in the epoch"
                )
                return False
            return is_in_step or not holders.can_rewind(None)
        if holders.can_rewind(self._states) or place["moves"] is False:
            # Indices are cheap to replay, and that also leaves a sampler that has run out as it was.
            return place["is_held"] and not (place["is_spent"] and loaders.can_skip_indices(self._loader))
        if place["fetched"] > batch_index or not is_in_step:
            self._warn("the loader had read ahead when its state was saved, and those samples are left out")
        return True

    @contextmanager
    def _at_the_start(self) -> Iterator[None]:
        now = loaders.states_of(self._generators)
        with rng.preserved():
            rng.restore(self._start["rng"])
            loaders.set_states(self._generators, self._start["generators"])
            yield
        loaders.set_states(self._generators, now)

    def continue_in_place(self) -> Iterator[Any]:
        """Starts a loader that knows its place. Starting it draws a seed, as it did at the epoch's start."""
        with self._at_the_start():
            return loaders.start(self._loader)

    def skip_to(self, batch_index: int) -> Iterator[Any]:
        """Repeats the start of the epoch, and returns the batches from `batch_index` on."""
        holders = self._holders
        restored = holders.capture()
        skip = self._skip_indices if loaders.can_skip_indices(self._loader) else self._skip_batches
        with self._at_the_start():
            holders.rewind(self._states)
            batches = skip(batch_index)
        if holders and not self._has_found_data:  # The state from the end of the epoch before had run out.
            with self._at_the_start():
                batches = skip(batch_index)
        # A state that holds no place is the trainer's to change, so the restored one is right.
        is_still = holders.are_tracked and self._place and self._place["moves"] is False
        if is_still and restored not in (self._states, holders.capture()):
            holders.load(restored)
        return batches

    def _fetch(self, batches: Iterator[Any], first: int, batch_index: int, least: int = 0) -> Iterator[Any]:
        """Drops the batches from `first` up to `batch_index`, and loads those that had been fetched ahead."""
        place, ahead = self._place, []
        draws, digests = (place["draws"], place["digests"]) if place else ({}, {})
        is_same = True
        for index in range(first, max(place["fetched"] if place else 0, batch_index + least)):
            if index in draws:
                rng.restore(draws[index])
                loaders.set_states(self._generators, draws[index].get("own", ()))
            if (batch := next(batches, _END)) is _END:
                is_same &= not self._has_found_data or not digests
                break
            self._has_found_data = True
            is_same &= digests.get(index) is None or digests[index] == plain.digest(batch)
            if index >= batch_index:
                ahead.append(batch)
        if place and place["has_ended"]:
            ahead += batches
        if not is_same and not self._shares_a_generator():
            self._warn("the loader gives other batches than it gave before the checkpoint")
        return loaders.Resumed(ahead, batches) if ahead else batches

    def _shares_a_generator(self) -> bool:
        place = self._place
        is_stream = not loaders.has_indices(loaders.base_of(self._loader))
        return bool(place and is_stream and set(place["loader_draws"]) & set(place["trainer_draws"]))

    def _skip_batches(self, batch_index: int) -> Iterator[Any]:
        """Skips batches by loading and dropping them."""
        loader, first = self._loader, self._start["from_batch"]
        if self._shares_a_generator() and batch_index > 1:
            self._warn("the stream draws from a global generator that the training also uses")
        elif not isinstance(loader, Sequence) and not loaders.has_indices(loaders.base_of(loader)):
            if self._place and self._place["digests"].get(0):
                logger.info(
                    "reading %d batches of this epoch again, to get back to where the checkpoint was saved",
                    batch_index - first,
                )
            else:
                self._warn(
                    "this loader has no tracked state and is read again from the start of the epoch, with no "
                    "way to check that it gives the same batches"
                )
        if self._start["workers_were_up"] and loaders.has_persistent_workers(loader):
            loaders.start_persistent_workers(loader)
        return self._fetch(loaders.start(loader), first, batch_index)

    def _skip_indices(self, batch_index: int) -> Iterator[Any]:
        loader, start = self._loader, self._start
        base, is_prepared = loaders.base_of(loader), loaders.is_prepared(loader)
        done = batch_index - start["from_batch"]
        # Accelerate loads a batch while it gives out the one before. Giving out the last two again therefore
        # loads the next one with the generators that it had. It also lets Accelerate see the epoch's end.
        again = min(done, 2) if is_prepared else 0
        sampler = loaders.SkippingSampler(base, start["from_sample"], done - again)
        with _skipping(loader, sampler, start["workers_were_up"]):
            batches = loaders.start(loader)
            if not is_prepared and (done or start["from_sample"]):
                sampler.skip()
            batches = self._fetch(batches, batch_index - again, batch_index, int(is_prepared and not again))
        self._has_found_data = sampler.first is not None
        if sampler.draws_while_iterating:
            self._warn("the sampler draws from a global generator as it goes")
        elif base.num_workers:
            _check_workers(base, sampler.first, self._warn)
        return batches
