"""What has to be known of a DataLoader's insides to start it in the middle of an epoch."""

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


def is_stock(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Accelerate's loaders only claim to be one."""
    return isinstance(loader, DataLoader) and "worker_init_fn" in vars(loader)


def is_indexed(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether its batches can be passed over without loading them."""
    return is_stock(loader) and not isinstance(loader.dataset, IterableDataset) and not has_state(loader)


def samplers_of(loader: object) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    return list({id(it): it for it in found if it is not None}.values())


def _attributes_of(owners: Iterable[Any]) -> list[tuple[str, Any]]:
    return [item for owner in owners for item in getattr(owner, "__dict__", {}).items()]


def generators_of(loader: object) -> list[Any]:
    found = [getattr(loader, "generator", None), *(it for _, it in _attributes_of(samplers_of(loader)))]
    own = (it for it in found if isinstance(it, rng.GENERATORS) and it is not torch.default_generator)
    return list({id(it): it for it in own}.values())


def counters_of(loader: object) -> list[tuple[str, int]]:
    """Of samplers that have no other way to know the epoch."""
    samplers = [it for it in samplers_of(loader) if not hasattr(it, "set_epoch")]
    return [(name, it) for name, it in _attributes_of(samplers) if type(it) is int]


def batch_size_of(loader: object) -> int:
    """0 unless the batches can be cut anew."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return batch_sampler.batch_size if type(batch_sampler) is BatchSampler and is_indexed(loader) else 0


def keeps_workers(loader: object) -> bool:
    return is_stock(loader) and loader.persistent_workers and not has_state(loader)


def has_live_workers(loader: object) -> bool:
    return keeps_workers(loader) and getattr(loader, "_iterator", None) is not None


@contextmanager
def replaced(loader: object, name: str, value: Any) -> Iterator[None]:
    """A DataLoader refuses assignment, and its iterator keeps what it found when it was made."""
    original = vars(loader)[name]
    vars(loader)[name] = value
    try:
        yield
    finally:
        vars(loader)[name] = original


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """iter(loader), with workers that outlive a signal to the whole job."""
    if not is_stock(loader) or not loader.num_workers:
        return iter(loader)
    with replaced(loader, "worker_init_fn", workers.guarded(loader.worker_init_fn)):
        return iter(loader)


def states_of(generators: Iterable[Any]) -> list[Any]:
    return [rng.accessors(it)[0]() for it in generators]


def set_states(generators: Iterable[Any], states: Iterable[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        rng.accessors(generator)[1](state)


def bring_workers_up(loader: Iterable[Any]) -> None:
    """Persistent workers draw their seed only when they start, which an unbroken run has behind it."""
    generators = generators_of(loader)
    states = states_of(generators)
    with rng.preserved():
        start(loader)
    set_states(generators, states)


class Remainder:
    """Stands in for a loader's sampler of batches, and leaves out what one epoch has had already."""

    def __init__(self, loader: DataLoader[Any], samples: int, batches: int) -> None:
        self.attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler: Any = getattr(loader, self.attribute)
        self._skip: tuple[int, int] | None = (samples, batches)
        self._rest: Iterator[Any] | None = None
        self.first: Any = None  # the indices of the epoch's first batch
        self.draws_as_it_goes = False
        self.is_held = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.is_held:
            return iter(())
        return iter(self._sampler) if self._skip is None else self._lazily()

    # A loader asks for an iterator more than once, and uses the last.
    def _lazily(self) -> Iterator[Any]:
        yield from self.skip()

    def skip(self) -> Iterator[Any]:
        if self._rest is None and self._skip is not None:
            (samples, batches), whole = self._skip, self._sampler
            if samples:
                whole = BatchSampler(islice(whole.sampler, samples, None), whole.batch_size, whole.drop_last)
            indices = iter(whole)
            head = list(islice(indices, 1))
            self.first = head[0] if head else None
            shuffled = rng.capture()
            self._rest = chain(head, indices)
            for _ in islice(self._rest, batches):
                pass
            self.draws_as_it_goes = rng.capture() != shuffled
            self._skip = None
        return self._rest or iter(())


def _is_same(first: Any, second: Any) -> bool:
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
    """Loads one batch several times. In a worker, since a dataset may open files that must not be forked."""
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
    except (TypeError, ValueError, AttributeError, RuntimeError):  # batches of a kind that we can't compare
        return False
