"""Starts a DataLoader in the middle of an epoch. It relies on private parts of DataLoader."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeGuard
from weakref import WeakMethod

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, Subset

from . import rng, workers


def is_prepared(loader: object) -> bool:
    """Whether this is one of Accelerate's wrappers. They start lazily, and load one batch ahead."""
    return type(loader).__module__.startswith("accelerate.") and hasattr(loader, "base_dataloader")


def base_of(loader: Any) -> Any:
    """Returns the DataLoader inside Accelerate's wrapper. Any other loader is returned as it is."""
    return loader.base_dataloader if is_prepared(loader) else loader


def has_state(loader: object) -> bool:
    # Accelerate's wrappers have both methods even if they can't work.
    return hasattr(base_of(loader), "state_dict") and hasattr(base_of(loader), "load_state_dict")


def is_torch_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether this is a real DataLoader. Accelerate's loaders pass isinstance() but lack its attributes."""
    return isinstance(loader, DataLoader) and "worker_init_fn" in vars(loader)


def is_map_style(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether this is a stateless DataLoader over a map-style dataset.

    The batches of such a loader can be skipped by their indices, without loading them.
    """
    return has_indices(loader) and not has_state(loader)


def has_indices(loader: object) -> TypeGuard[DataLoader[Any]]:
    return is_torch_loader(loader) and not isinstance(loader.dataset, IterableDataset)


def can_skip_indices(loader: object) -> bool:
    """Like is_map_style(), and also true for Accelerate's wrapper if each rank loads its own batches."""
    if is_prepared(loader):
        return type(loader).__name__ == "DataLoaderShard" and has_indices(base_of(loader))
    return is_map_style(loader)


def set_epoch(loader: object, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None), loader)
    for it in {id(it): it for it in found}.values():
        if it is not None and hasattr(it, "set_epoch"):
            it.set_epoch(epoch)


def samplers_of(loader: object) -> list[Any]:
    """Returns the loader's samplers and those that they wrap. Checkpoints rely on the order."""
    found = [loader]
    for owner in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(owner, name, None)
            if inner is not None and all(inner is not it for it in found) and len(found) < 16:
                found.append(inner)
    return found[1:]


def _attributes_of(owners: Iterable[Any]) -> list[tuple[str, Any]]:
    return [item for owner in owners for item in getattr(owner, "__dict__", {}).items()]


def _datasets_of(loader: object) -> list[Any]:
    """Returns the loader's dataset, and those that a Subset or a ConcatDataset in it wraps."""
    found = [loader.dataset] if hasattr(loader, "dataset") else []
    for outer in found:
        if isinstance(outer, Subset):
            found.append(outer.dataset)
        elif isinstance(outer, ConcatDataset):
            found += outer.datasets
    return found


def generators_of(loader: object) -> list[Any]:
    """Returns the generators of the loader, its samplers and its datasets, without PyTorch's global one."""
    owners = samplers_of(loader) + _datasets_of(loader)
    found = [getattr(loader, "generator", None), *(it for _, it in _attributes_of(owners))]
    own = (it for it in found if isinstance(it, rng.GENERATORS) and it is not torch.default_generator)
    return list({id(it): it for it in own}.values())


def counters_of(loader: object) -> list[tuple[str, int]]:
    """Returns the integer attributes of the samplers that have neither set_epoch() nor a state.

    If one of them changes between epochs, the sampler is counting epochs by itself.
    """
    samplers = [it for it in samplers_of(loader) if not hasattr(it, "set_epoch") and not has_state(it)]
    return [(name, it) for name, it in _attributes_of(samplers) if type(it) is int]


def stream_counters_of(loader: object) -> dict[str, int]:
    """Like counters_of(), for the loader's stream. It may count samples, so only a rise by 1 is an epoch."""
    stream = getattr(loader, "dataset", None)
    if not isinstance(stream, IterableDataset) or hasattr(stream, "set_epoch") or has_state(stream):
        return {}
    return {name: it for name, it in _attributes_of([stream]) if type(it) is int}


def samples_in(loader: object) -> int | None:
    """Returns the length of the loader's dataset, if that is one with indices."""
    dataset = loader.dataset if has_indices(loader) else None
    return len(dataset) if isinstance(dataset, Sized) else None


def batch_size_of(loader: object) -> int:
    """Returns the batch size, or 0 if the samples can't be regrouped into batches of another size."""
    outer: Any = getattr(loader, "batch_sampler", None)
    inner = outer.batch_sampler if _is_shard(outer) else outer
    if type(inner) is not BatchSampler or not can_skip_indices(loader):
        return 0
    size: int = inner.batch_size // (outer.num_processes if _is_shard(outer) and outer.split_batches else 1)
    return size


def _is_shard(batch_sampler: object) -> bool:
    """Whether this is Accelerate's batch sampler, which deals out another one's batches to the ranks."""
    return type(batch_sampler).__name__ == "BatchSamplerShard"


def _without_samples(batch_sampler: Any, count: int) -> Any:
    """Returns a batch sampler that leaves out the first `count` samples of this rank."""
    if _is_shard(batch_sampler):
        shard = copy.copy(batch_sampler)
        shard.batch_sampler = _without_samples(shard.batch_sampler, count * shard.num_processes)
        return shard
    rest = islice(batch_sampler.sampler, count, None)
    return BatchSampler(rest, batch_sampler.batch_size, batch_sampler.drop_last)


def has_persistent_workers(loader: object) -> bool:
    base = base_of(loader)
    return is_torch_loader(base) and base.persistent_workers and not has_state(base)


def has_live_workers(loader: object) -> bool:
    return has_persistent_workers(loader) and getattr(loader, "_iterator", None) is not None


@contextmanager
def replaced(loader: object, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of the loader until the block ends.

    It writes to __dict__ because a DataLoader refuses some assignments. An iterator that is created in the
    block keeps the replacement afterwards.
    """
    original = vars(loader)[name]
    vars(loader)[name] = value
    try:
        yield
    finally:
        vars(loader)[name] = original


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Returns iter(loader), with workers that survive a signal to the whole job."""
    if not is_torch_loader(loader) or not loader.num_workers:
        return iter(loader)
    with replaced(loader, "worker_init_fn", workers.with_signal_guard(loader.worker_init_fn)):
        return iter(loader)


def length_of(loader: Any) -> int | None:
    """Returns the number of batches in an epoch. A stream's length may be an estimate, and is not trusted."""
    base = base_of(loader)
    if is_torch_loader(base) and not is_map_style(base):
        return None
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def has_run_dry(batches: object) -> bool:
    """Whether a DataLoader has reached the end of its stream, which it does early for a short last batch."""
    return bool(getattr(getattr(batches, "_dataset_fetcher", None), "ended", False))


def on_short_batch(loader: Any, batches: Any, notify: WeakMethod[Callable[[], None]]) -> None:
    """Calls `notify` when the iterator `batches` takes a short batch, for which its sampler has run out.

    The reference is weak, because an iterator in a cycle takes seconds to shut its workers down.
    """
    size: Any = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)

    def check(indices: Any) -> Any:
        if len(indices) < size and (method := notify()):
            method()
        return indices

    if isinstance(size, int) and hasattr(batches, "_sampler_iter"):
        batches._sampler_iter = map(check, batches._sampler_iter)


def states_of(generators: Iterable[Any]) -> list[Any]:
    return [rng.accessors(it)[0]() for it in generators]


def set_states(generators: Iterable[Any], states: Iterable[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        rng.accessors(generator)[1](state)


def start_persistent_workers(loader: Iterable[Any]) -> None:
    """Starts the loader's persistent workers without advancing any generator.

    Persistent workers draw a seed only when they start. An uninterrupted run did that in an earlier epoch, so
    a resumed run must undo the draw.
    """
    generators = generators_of(loader)
    states = states_of(generators)
    with rng.preserved():
        start(base_of(loader))
    set_states(generators, states)


def stop_persistent_workers(loader: object) -> None:
    """Leaves the loader as a new process would have it. The workers end with their iterator."""
    if has_persistent_workers(loader):
        base_of(loader)._iterator = None


class SkippingSampler:
    """Replaces a loader's sampler, and skips the part of one epoch that was already trained.

    It skips `samples` samples and then `batches` batches. Later epochs get the original sampler's output.
    """

    def __init__(self, loader: DataLoader[Any], samples: int, batches: int) -> None:
        self.attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler: Any = getattr(loader, self.attribute)
        self._skip: tuple[int, int] | None = (samples, batches)
        self._remaining: Iterator[Any] | None = None
        self.first: Any = None  # the indices of the first batch after the skipped samples
        # Whether the sampler drew from a global generator after that batch.
        self.draws_while_iterating = False
        self.on_first: Callable[[Any], None] | None = None  # It is called once, with `first`.
        self.is_paused = False  # While this is True the sampler yields nothing, so that workers start idle.

    def __len__(self) -> int:
        return len(self._sampler)

    # Accelerate reads the batch size from the sampler when it starts an epoch.
    def __getattr__(self, name: str) -> Any:
        if name not in ("batch_size", "num_processes", "split_batches"):
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __iter__(self) -> Iterator[Any]:
        if self.is_paused:
            return iter(())
        return iter(self._sampler) if self._skip is None else self._iterate_lazily()

    # A loader calls iter() on its sampler more than once, and uses only the last iterator. As a generator,
    # this skips nothing until it is used.
    def _iterate_lazily(self) -> Iterator[Any]:
        yield from self.skip()

    def skip(self) -> Iterator[Any]:
        """Does the skipping on the first call. Every call returns the same iterator over what remains."""
        if self._remaining is None and self._skip is not None:
            (samples, batches), sampler = self._skip, self._sampler
            indices = iter(_without_samples(sampler, samples) if samples else sampler)
            head = list(islice(indices, 1))
            self.first = head[0] if head else None
            rng_after_shuffle = rng.capture()
            self._remaining = chain(head, indices)
            for _ in islice(self._remaining, batches):
                pass
            self.draws_while_iterating = rng.capture() != rng_after_shuffle
            self._skip = None
            if on_first := self.on_first:
                self.on_first = None  # It may refer to the loader, which refers to this sampler.
                on_first(self.first)
        return self._remaining or iter(())


class Resumed:
    """Gives the batches that were loaded ahead, and then the rest of the loader's."""

    def __init__(self, ahead: list[Any], batches: Iterator[Any]) -> None:
        self._ahead, self.batches = deque(ahead), batches

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._ahead.popleft() if self._ahead else next(self.batches)


def _is_same(first: Any, second: Any) -> bool:
    """Compares two batches by value. NaN counts as equal to NaN."""
    if isinstance(first, torch.Tensor):
        return first.shape == second.shape and bool(
            (first.eq(second) | (first.isnan() & second.isnan())).all()
        )
    if isinstance(first, np.ndarray) and not first.dtype.hasobject:
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, Mapping):
        return _is_same(list(first.items()), list(second.items()))
    if isinstance(first, Sequence | np.ndarray) and not isinstance(first, str | bytes):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not any("__eq__" in vars(kind) for kind in type(first).__mro__[:-1]):
        return _is_same(getattr(first, "__dict__", None), getattr(second, "__dict__", None))
    return bool(first == second) or (first != first and second != second)


def loads_repeatably(loader: DataLoader[Any], indices: Any) -> bool:
    """Whether loading the batch `indices` several times gives the same data each time.

    The loading runs in a worker, because a dataset may open files that later workers must not inherit.
    """
    order: dict[str, Any] = {"batch_sampler": [indices] * 4}
    if loader.batch_sampler is None:
        order = {"sampler": [indices] * 4, "batch_size": None}
    probe = DataLoader(
        loader.dataset,
        num_workers=1,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator().manual_seed(0),
        **order,
    )
    first, *others = probe
    try:
        return all(_is_same(first, other) for other in others)
    except (TypeError, ValueError, AttributeError, RuntimeError):  # These batches can't be compared.
        return False
