"""Gives the rest of an epoch, by replaying its start and passing over what was trained."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypedDict

from torch.utils.data import BatchSampler, DataLoader

from .._types import Progress, logger
from . import loaders, rng


class EpochStart(TypedDict):
    epoch: int
    rng: dict[str, Any]
    generators: list[Any]  # the loader's own
    workers_were_up: bool  # then iter(loader) draws no seed for them
    batch_size: int
    world_size: int
    # Those sizes hold from this place on.
    from_batch: int
    from_sample: int


class Epochs:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._start: EpochStart | None = None
        self._generators: list[Any] = []
        self._counters: tuple[list[Any], list[tuple[str, int]]] = ([], [])  # the samplers, and theirs
        self._resumed_states: list[Any] | None = None  # of those generators, until we meet the loader
        self._warnings: set[str] = set()

    def capture(self) -> dict[str, Any]:
        states = loaders.states_of(self._generators) if self._resumed_states is None else self._resumed_states
        return {"start": self._start, "generators": states}

    def restore(self, saved: dict[str, Any]) -> None:
        self._start, self._resumed_states = saved["start"], saved["generators"]

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def warn_inexact(self, cause: str) -> None:
        self.warn_once(f"{cause}, so the resumed run will not repeat an unbroken one bit for bit")

    def rest(self, loader: Iterable[Any], at: Progress, is_tracked: bool = False) -> Iterator[Any]:
        """What iter(loader) has left after `at`. The generators end up as in an unbroken run."""
        for sampler in (*loaders.samplers_of(loader), loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(at.epoch)
        is_resumed = self._resumed_states is not None
        self._generators = loaders.generators_of(loader)
        loaders.set_states(self._generators, self._resumed_states or ())
        self._resumed_states = None
        if is_tracked:
            return loaders.start(loader)
        self._check_counters(loader)
        if at.batch_index > 0 or (
            self._start and self._start["epoch"] == at.epoch and self._start["from_sample"]
        ):
            return self._replay(loader, at)
        had_workers = self._start is not None and (
            self._start["workers_were_up"] or self._start["epoch"] == 0
        )
        if is_resumed and had_workers and at.epoch > 0 and loaders.keeps_workers(loader):
            self._start = self._start_of(loader, at) | {"workers_were_up": True}
            return self._start_workers_first(loader)
        self._start = self._start_of(loader, at)
        return loaders.start(loader)

    def _check_counters(self, loader: Iterable[Any]) -> None:
        before, self._counters = self._counters, (loaders.samplers_of(loader), loaders.counters_of(loader))
        is_same_sampler = all(map(operator.is_, before[0], self._counters[0]))
        if before[0] and is_same_sampler and before[1] != self._counters[1]:
            self.warn_once(
                "the sampler keeps a count of its own, which is not saved, so a resumed run would get "
                "another order; give it set_epoch()"
            )

    def count_from(self, epoch: int, batch_index: int) -> None:
        """For a framework that has begun this epoch's data anew, and goes on counting from there."""
        if self._start is not None:
            self._start = self._start | {"epoch": epoch, "from_batch": batch_index}

    def recount(self, loader: Any, at: Progress) -> int:
        """For a framework that ends an epoch by count: the index that fits a changed batch size."""
        if not self._rebase(loader, at) or self._start is None:
            return at.batch_index
        batches = loader.batch_sampler
        left = BatchSampler(
            range(len(batches.sampler) - self._start["from_sample"]), batches.batch_size, batches.drop_last
        )
        self.count_from(at.epoch, len(batches) - len(left))
        return len(batches) - len(left)

    def _rebase(self, loader: Iterable[Any], at: Progress) -> bool:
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
            # A DistributedSampler deals one order out to the ranks in turn.
            "from_sample": sample * ranks // self._world_size,
        }
        return True

    def _start_of(self, loader: Iterable[Any], at: Progress) -> EpochStart:
        return EpochStart(
            epoch=at.epoch,
            rng=rng.capture(),
            generators=loaders.states_of(self._generators),
            workers_were_up=loaders.has_live_workers(loader),
            batch_size=loaders.batch_size_of(loader),
            world_size=self._world_size,
            from_batch=0,
            from_sample=0,
        )

    def _start_workers_first(self, loader: Any) -> Iterator[Any]:
        if not loaders.is_indexed(loader):
            self.warn_inexact("the stream's persistent workers start anew")
            loaders.bring_workers_up(loader)
            return loaders.start(loader)
        return self._skip_indices(loader, loaders.Remainder(loader, 0, 0), workers_were_up=True)

    def _replay(self, loader: Iterable[Any], at: Progress) -> Iterator[Any]:
        if self._start is None or self._start["epoch"] != at.epoch:
            if not isinstance(loader, Sequence):
                self.warn_inexact("the checkpoint does not hold the order of this epoch's data")
            self._start = self._start_of(loader, at)
        self._rebase(loader, at)
        start = self._start
        now = loaders.states_of(self._generators)
        with rng.preserved():
            rng.restore(start["rng"])
            loaders.set_states(self._generators, start["generators"])
            if loaders.is_indexed(loader):
                remainder = loaders.Remainder(
                    loader, start["from_sample"], at.batch_index - start["from_batch"]
                )
                batches = self._skip_indices(loader, remainder, start["workers_were_up"])
            else:
                batches = self._skip_batches(
                    loader, at.batch_index - start["from_batch"], start["workers_were_up"]
                )
        loaders.set_states(self._generators, now)
        return batches

    def _skip_batches(self, loader: Iterable[Any], count: int, workers_were_up: bool) -> Iterator[Any]:
        if not isinstance(loader, Sequence):
            self.warn_once(
                "this loader has no tracked state and no indices, so the batches that this epoch has had "
                "are read again and dropped; that is exact only if it gives the same ones each time"
            )
        if workers_were_up and loaders.keeps_workers(loader):
            loaders.bring_workers_up(loader)
        batches = loaders.start(loader)
        for _ in islice(batches, count):
            pass
        return batches

    def _skip_indices(
        self, loader: Any, remainder: loaders.Remainder, workers_were_up: bool
    ) -> Iterator[Any]:
        loader._iterator = None  # it would keep the sampler that it has
        with loaders.replaced(loader, remainder.attribute, remainder):
            if workers_were_up and loaders.keeps_workers(loader):
                remainder.is_held = True
                loaders.bring_workers_up(loader)
                remainder.is_held = False
            batches = loaders.start(loader)
        remainder.skip()
        if remainder.draws_as_it_goes:
            self.warn_inexact("the sampler draws from a global generator as it goes")
        elif loader.num_workers:
            self._check_workers(loader, remainder)
        return batches

    def _check_workers(self, loader: DataLoader[Any], remainder: loaders.Remainder) -> None:
        if not getattr(loader, "in_order", True):
            self.warn_inexact("the loader has in_order=False")
        elif remainder.first is not None and not loaders.loads_repeatably(loader, remainder.first):
            self.warn_inexact("the loader's workers apply random transforms that are not seeded per sample")
