"""Finds the parts of a loader that have state_dict(), and so may hold the place in the data themselves."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import loaders, plain

_MOST_PARTS = 64


def _is_huggingface(part: object) -> bool:
    module = sys.modules.get("datasets")
    return isinstance(part, getattr(module, "IterableDataset", ()))


def _is_torchdata(part: object) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return not loaders.is_prepared(part) and isinstance(part, getattr(module, "StatefulDataLoader", ()))


def _has_shuffle_buffer(stage: Any) -> bool:
    """Whether a `datasets` stream shuffles through a buffer. Its state leaves out what the buffer holds."""
    inner = [getattr(stage, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(stage, "ex_iterables", ())
    return "BufferShuffled" in type(stage).__name__ or any(
        _has_shuffle_buffer(it) for it in inner if it is not None
    )


def _inner_parts(part: Any) -> list[Any]:
    """Returns the iterables that `part` draws from. A map-style dataset holds no place, and is left out."""
    if loaders.is_prepared(part):
        return [part.base_dataloader]
    if loaders.is_torch_loader(part):
        if isinstance(part.dataset, IterableDataset):
            return [part.dataset]
        return [part.sampler if part.batch_sampler is None else part.batch_sampler]
    if _is_huggingface(part) or isinstance(part, list | tuple | dict):
        return []
    found = list(getattr(part, "__dict__", {}).values())
    if isinstance(part, Iterator):  # This looks into generators, and into zip() and the like.
        found += gc.get_referents(part)
    for it in found[:]:
        if isinstance(it, list | tuple | dict) and len(it) <= _MOST_PARTS:
            found += it.values() if isinstance(it, dict) else it
    plain_data = (str, bytes, list, tuple, dict, set, range, torch.Tensor, torch.nn.Module)
    return [it for it in found if isinstance(it, Iterable) and not isinstance(it, plain_data)]


def _walk(loader: object, stops_at: Callable[[Any], bool]) -> list[Any]:
    parts = [loader]
    for part in parts:
        for inner in () if stops_at(part) else _inner_parts(part):
            if all(inner is not it for it in parts) and len(parts) < _MOST_PARTS:
                parts.append(inner)
    return parts


def _passes_items_on(part: object) -> bool:
    """Whether this wrapper is known to keep nothing back between two batches."""
    is_progress_bar = type(part).__module__.startswith("tqdm")
    return isinstance(part, DataLoader) or type(part) is BatchSampler or is_progress_bar


def _state_of(holder: Any) -> Any:
    try:
        return holder.state_dict()
    except Exception:  # Some take arguments, or have no state before their first batch.
        return NotImplemented


class Holders:
    """The outermost parts of one loader that have a state. That state covers the parts inside them."""

    def __init__(self, loader: object, is_tracked: Callable[[Any], bool]) -> None:
        self._parts = _walk(loader, lambda _part: False)
        self._streams = [it for it in self._parts if _is_huggingface(it)]
        self._is_prepared = any(map(loaders.is_prepared, self._parts))

        # Asking a DataLoader for its state starts it, so only a tracked one counts.
        def is_holder(part: Any) -> bool:
            if isinstance(part, DataLoader):
                return is_tracked(part) and not loaders.is_prepared(part)
            return loaders.has_state(part)

        outer = _walk(loader, is_holder)
        self._all = [it for it in outer if is_holder(it)]
        self._tracked = [it for it in self._all if is_tracked(it)]
        # These are known to hold their place. What any other state means has to be observed.
        self._unknown = [it for it in self._all if not isinstance(it, DataLoader) and not _is_huggingface(it)]
        # A StatefulDataLoader can be taken back to its start, but it does not take its stream along.
        streams = [
            it.dataset for it in self._all if _is_torchdata(it) and isinstance(it.dataset, IterableDataset)
        ]
        self._rewound = self._unknown + [
            it for it in streams if loaders.has_state(it) and not _is_huggingface(it)
        ]
        self._has_workers = any(
            loaders.is_torch_loader(it) and it.num_workers and not is_holder(it) for it in outer
        )
        # Something like enumerate(loader) has started the loader before we could, and drawn its seed.
        self.is_started = any(isinstance(it, _BaseDataLoaderIter) for it in self._parts)
        # A wrapper without a state, such as one that packs tokens, may hold samples from its source.
        self._has_wrapper = not self.is_started and any(
            not is_holder(it) and not _passes_items_on(it) and any(map(is_holder, _walk(it, is_holder)))
            for it in outer
        )
        self.are_tracked = bool(self._all) and len(self._tracked) == len(self._all)
        self.need_observing = bool(self._unknown)

    def __bool__(self) -> bool:
        return bool(self._all)

    def follow_the_batches(self, epoch: int) -> bool:
        """Whether the states are those after the last batch that the loader gave, and are all it needs."""
        is_read_ahead = self._has_workers or self._is_prepared or self._has_wrapper
        if is_read_ahead or any(map(_has_shuffle_buffer, self._streams)):
            return False
        # A restored StatefulDataLoader starts its workers before the trainer sets the stream's epoch.
        has_workers = any(_is_torchdata(it) and it.num_workers for it in self._all)
        return not (has_workers and epoch > 0 and any(it.epoch for it in self._streams))

    def digest(self, only_untracked: bool = False) -> str | None:
        """Returns a digest of the states. `only_untracked` omits the tracked and those with set_epoch()."""
        chosen = self._unknown
        if only_untracked:
            chosen = [it for it in chosen if not hasattr(it, "set_epoch")]
            chosen = [it for it in chosen if all(it is not other for other in self._tracked)]
        return plain.digest([_state_of(it) for it in chosen]) if chosen else None

    def capture(self) -> str | None:
        """Returns what rewind() needs to come back here, or None if the states can't be kept."""
        return plain.to_text([_state_of(it) for it in self._rewound]) if self._rewound else None

    def can_rewind(self, states: str | None) -> bool:
        is_known = all(_is_torchdata(it) for it in self._all if isinstance(it, DataLoader))
        return is_known and (states is not None or not self._rewound)

    def load(self, states: str | None) -> None:
        for holder, state in zip(self._rewound, plain.from_text(states or '["list",[]]'), strict=False):
            holder.load_state_dict(state)

    def rewind(self, states: str | None) -> None:
        """Takes back the place that resume() has restored, and goes to the start of the epoch."""
        self.forget_stream_places()
        for part in filter(_is_torchdata, self._parts):
            part.load_state_dict({})
        self.load(states)

    def forget_stream_places(self) -> None:
        """A `datasets` stream keeps a loaded place, and would start every later epoch from there too."""
        for stream in self._streams:
            stream.load_state_dict(None)
