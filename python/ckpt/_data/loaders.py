"""Starts a DataLoader in the middle of an epoch. It relies on private parts of DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from . import rng, workers


def has_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_torch_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether this is a real DataLoader. Accelerate's loaders pass isinstance() but lack its attributes."""
    return isinstance(loader, DataLoader) and "worker_init_fn" in vars(loader)


def is_map_style(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether this is a stateless DataLoader over a map-style dataset.

    The batches of such a loader can be skipped by their indices, without loading them.
    """
    return (
        is_torch_loader(loader) and not isinstance(loader.dataset, IterableDataset) and not has_state(loader)
    )


def samplers_of(loader: object) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    return list({id(it): it for it in found if it is not None}.values())


def _attributes_of(owners: Iterable[Any]) -> list[tuple[str, Any]]:
    return [item for owner in owners for item in getattr(owner, "__dict__", {}).items()]


def generators_of(loader: object) -> list[Any]:
    """Returns the generators that belong to the loader and its samplers, without PyTorch's global one."""
    found = [getattr(loader, "generator", None), *(it for _, it in _attributes_of(samplers_of(loader)))]
    own = (it for it in found if isinstance(it, rng.GENERATORS) and it is not torch.default_generator)
    return list({id(it): it for it in own}.values())


def counters_of(loader: object) -> list[tuple[str, int]]:
    """Returns the integer attributes of the samplers that lack set_epoch().

    If one of them changes between epochs, the sampler is counting epochs by itself.
    """
    samplers = [it for it in samplers_of(loader) if not hasattr(it, "set_epoch")]
    return [(name, it) for name, it in _attributes_of(samplers) if type(it) is int]


def batch_size_of(loader: object) -> int:
    """Returns the batch size, or 0 if the samples can't be regrouped into batches of another size."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return batch_sampler.batch_size if type(batch_sampler) is BatchSampler and is_map_style(loader) else 0


def has_persistent_workers(loader: object) -> bool:
    return is_torch_loader(loader) and loader.persistent_workers and not has_state(loader)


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
        start(loader)
    set_states(generators, states)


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
        self.draws_while_iterating = (
            False  # whether the sampler drew from a global generator after that batch
        )
        self.is_paused = False  # While this is True the sampler yields nothing, so that workers start idle.

    def __len__(self) -> int:
        return len(self._sampler)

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
            if samples:
                sampler = BatchSampler(
                    islice(sampler.sampler, samples, None), sampler.batch_size, sampler.drop_last
                )
            indices = iter(sampler)
            head = list(islice(indices, 1))
            self.first = head[0] if head else None
            rng_after_shuffle = rng.capture()
            self._remaining = chain(head, indices)
            for _ in islice(self._remaining, batches):
                pass
            self.draws_while_iterating = rng.capture() != rng_after_shuffle
            self._skip = None
        return self._remaining or iter(())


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
