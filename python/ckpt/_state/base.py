"""The base class of the state adapters, and the adapter for any object with state_dict()."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from .. import _core
from .._distributed import shards
from .._encoding import tensors
from .._encoding.decode import Decoder
from .._encoding.encode import encode
from .._encoding.nodes import entries_of
from .._types import Tagged
from .overlap import FindChanged

Undo = Callable[[], None]


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque) and depth < 8:
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) is torch.Tensor:  # Recursing for each of thousands of tensors would be slow.
                yield item
            else:
                yield from tensors_in(item, depth + 1)


class State:
    """The Python side of the core's Stateful interface. ckpt/stateful.hpp says what each method must do."""

    is_per_rank = False

    # Whether the live tensors are shards, although they are no DTensors.
    holds_local_shards = False

    # Whether `only` and `skip` may choose among the entries of the saved dict.
    has_selectable_entries = False

    def capture(self) -> Any:
        raise NotImplementedError

    def check(self, saved: Any, check: _core.Check) -> None:
        raise NotImplementedError

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        raise NotImplementedError

    def survey(self) -> None:
        """Encodes the live state, which tells the active scope the classes that it holds."""
        self.capture()

    def live_tensors(self) -> Iterable[torch.Tensor]:
        """Returns the tensors that a save would copy, as far as they can be found without side effects."""
        return ()

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(self.live_tensors())

    def tensor_bytes(self) -> tuple[int, int]:
        """Returns about how many bytes every rank holds alike, and how many are this rank's own."""
        replicated = own = 0
        for tensor in {id(it): it for it in self.live_tensors()}.values():
            if shards.is_sharded(tensor) or self.holds_local_shards:
                own += tensors.dense_bytes(shards.local_part(tensor))
            else:
                replicated += tensors.dense_bytes(tensor)
        return replicated, own

    def holds_weights(self) -> bool:
        return False

    def mark(self) -> Undo | None:
        """Returns a function that undoes a failed forward and backward pass, or None if none is needed."""
        return None

    def watch(self) -> FindChanged | None:
        """With `overlap`, returns a function that finds a tensor that has changed since capture()."""
        return None


def _is_libtorch_state(saved: Any) -> bool:
    return isinstance(saved, Tagged) and saved.tag.startswith("libtorch.")


class StateDictState(State):
    """Adapts any object with state_dict() and load_state_dict()."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        # Calling state_dict() on a StatefulDataLoader starts its workers and draws from the global generator,
        # so _live() does not call it.
        self._is_loader = isinstance(owner, DataLoader)
        self.is_per_rank = isinstance(owner, DataLoader | Sampler | Dataset)

    def _live(self) -> Any:
        return None if self._is_loader else self.owner.state_dict()

    def capture(self) -> Any:
        return encode(self.owner.state_dict())

    def survey(self) -> None:
        owners = (self.owner.dataset, self.owner.sampler) if self._is_loader else (self.owner,)
        encode([it.state_dict() for it in owners if hasattr(it, "state_dict")])

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return tensors_in(self._live())

    def check(self, saved: Any, check: _core.Check) -> None:
        live, entries = self._live(), entries_of(saved)
        if _is_libtorch_state(saved) or not isinstance(live, Mapping) or not live:
            return
        if entries == {}:
            check.mismatch(
                "", "is empty in the checkpoint, but not here; to start it afresh, put it in `skip`"
            )
        elif isinstance(self.owner, torch.optim.lr_scheduler.LRScheduler):
            # A scheduler's load_state_dict() accepts any dict, so the keys have to be checked here.
            missing = [key for key in live if key not in (entries or {}) and not key.startswith("_")]
            if missing:
                check.mismatch("", f"is from another kind of scheduler: it lacks {', '.join(missing)}")

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        if _is_libtorch_state(saved):
            loader.warn(
                "this is a LibTorch scheduler's state, which counts steps differently; it was skipped"
            )
            return
        state = Decoder(loader).decode(saved, self._live())
        loader.wait()
        self.owner.load_state_dict(state)
        if self._is_loader:
            # This makes the loader draw from the global generator now, before that generator is restored.
            self.owner.state_dict()
