"""Resumes within an epoch: replays the start of the epoch, and skips the batches that were trained."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypedDict

from torch.utils.data import BatchSampler, DataLoader

from .._types import Progress, logger
from . import loaders, rng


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


class DataOrder:
    """Remembers how the current epoch started, so that a resumed run gets the same batches."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._start: EpochStart | None = None
        self._generators: list[Any] = []
        # The samplers and their integer attributes, as they were when the last epoch started.
        self._counters: tuple[list[Any], list[tuple[str, int]]] = ([], [])
        # The restored states of the loader's generators. They wait here until the trainer passes the loader.
        self._resumed_states: list[Any] | None = None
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

    def remaining_batches(
        self, loader: Iterable[Any], at: Progress, is_tracked: bool = False
    ) -> Iterator[Any]:
        """Returns the batches of this epoch from position `at` on.

        The generators end up in the same state as in an uninterrupted run. A loader that `is_tracked`
        restores its own position, so nothing is skipped for it.
        """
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
        if is_resumed and had_workers and at.epoch > 0 and loaders.has_persistent_workers(loader):
            self._start = self._start_of(loader, at) | {"workers_were_up": True}
            return self._start_workers_first(loader)
        self._start = self._start_of(loader, at)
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
        """Starts an epoch after a resume, where an uninterrupted run's workers would be running already."""
        if not loaders.is_map_style(loader):
            self.warn_inexact("the stream's persistent workers start anew")
            loaders.start_persistent_workers(loader)
            return loaders.start(loader)
        return self._skip_indices(loader, loaders.SkippingSampler(loader, 0, 0), workers_were_up=True)

    def _replay(self, loader: Iterable[Any], at: Progress) -> Iterator[Any]:
        """Starts the loader with the generators as they were at the epoch's start, and skips to `at`."""
        if self._start is None or self._start["epoch"] != at.epoch:
            if not isinstance(loader, Sequence):
                self.warn_inexact("the checkpoint does not hold the order of this epoch's data")
            self._start = self._start_of(loader, at)
        self._adapt_to_new_sizes(loader, at)
        start = self._start
        now = loaders.states_of(self._generators)
        with rng.preserved():
            rng.restore(start["rng"])
            loaders.set_states(self._generators, start["generators"])
            if loaders.is_map_style(loader):
                sampler = loaders.SkippingSampler(
                    loader, start["from_sample"], at.batch_index - start["from_batch"]
                )
                batches = self._skip_indices(loader, sampler, start["workers_were_up"])
            else:
                batches = self._skip_batches(
                    loader, at.batch_index - start["from_batch"], start["workers_were_up"]
                )
        loaders.set_states(self._generators, now)
        return batches

    def _skip_batches(self, loader: Iterable[Any], count: int, workers_were_up: bool) -> Iterator[Any]:
        """Skips `count` batches by loading and dropping them."""
        if not isinstance(loader, Sequence):
            self.warn_once(
                "this loader has no tracked state and no indices, so the batches that this epoch has had "
                "are read again and dropped; that is exact only if it gives the same ones each time"
            )
        if workers_were_up and loaders.has_persistent_workers(loader):
            loaders.start_persistent_workers(loader)
        batches = loaders.start(loader)
        for _ in islice(batches, count):
            pass
        return batches

    def _skip_indices(
        self, loader: Any, sampler: loaders.SkippingSampler, workers_were_up: bool
    ) -> Iterator[Any]:
        """Skips batches in the sampler, so that they are never loaded."""
        loader._iterator = None  # A persistent iterator would keep using the old sampler.
        with loaders.replaced(loader, sampler.attribute, sampler):
            if workers_were_up and loaders.has_persistent_workers(loader):
                sampler.is_paused = True
                loaders.start_persistent_workers(loader)
                sampler.is_paused = False
            batches = loaders.start(loader)
        sampler.skip()
        if sampler.draws_while_iterating:
            self.warn_inexact("the sampler draws from a global generator as it goes")
        elif loader.num_workers:
            self._check_workers(loader, sampler)
        return batches

    def _check_workers(self, loader: DataLoader[Any], sampler: loaders.SkippingSampler) -> None:
        if not getattr(loader, "in_order", True):
            self.warn_inexact("the loader has in_order=False")
        elif sampler.first is not None and not loaders.loads_repeatably(loader, sampler.first):
            self.warn_inexact("the loader's workers apply random transforms that are not seeded per sample")
