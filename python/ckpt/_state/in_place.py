"""Restores saved tensors and objects into those that the trainer already has."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch

from .. import _core
from .._distributed import shards
from .._encoding import subclasses, tensors
from .._encoding.decode import Decoder, Reader
from .._encoding.nodes import MISSING, child_of, fields_of, has_tag
from .._encoding.scope import name_of

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
CONTAINERS = (dict, list, set, deque)
_BUILTIN_CONTAINERS = (*CONTAINERS, OrderedDict, Counter, defaultdict)


IS_ON_META = "is on the meta device here; call to_empty() before resume()"


def refill(container: Container, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


class InPlaceReads:
    """Records which saved tensor is read into each piece of live memory during one restore.

    Two tracked objects may point to the same memory and yet have different saved values. For example, after
    `best = model.state_dict()`, `best` aliases the model's weights until the trainer first replaces it.
    Reading the saved `best` in place would overwrite the model, so only the first claim gets the memory.
    """

    def __init__(self) -> None:
        self._claims: dict[tuple[torch.device, int], int] = {}
        self._has_begun = False

    def begin(self) -> None:
        """Records that the checks are over. Adapters call it from restore()."""
        self._has_begun = True

    def prepare(self) -> None:
        """Drops the claims of an earlier restore, such as one from a checkpoint that proved damaged.

        Adapters call it from check(). A check that follows begin() belongs to a new attempt.
        """
        if self._has_begun:
            self._claims, self._has_begun = {}, False

    def claim(self, saved: _core.SavedTensor, live: torch.Tensor) -> bool:
        """Reserves the memory of `live` for `saved`. Returns False if another saved tensor has it."""
        local = shards.local_part(live)
        return (
            not local.numel()
            or self._claims.setdefault((local.device, local.data_ptr()), saved.id) == saved.id
        )

    def check(self, key: str, saved: Any, live: torch.Tensor, check: _core.Check) -> None:
        """Checks that `saved` can be restored into `live`, and claims its memory.

        Use it for a tensor that can't be replaced, because other objects refer to it.
        """
        self.prepare()
        if has_tag(saved, MISSING):
            return
        saved = fields_of(saved, "torch.Tensor").get("data", saved)
        if has_tag(saved, "torch.sharded"):
            if reason := subclasses.why_shards_differ(saved.value, live):
                check.mismatch(key, reason)
        elif tensors.is_viewable(live):
            check.tensor(key, saved, tensors.view_of(live))
            if isinstance(saved, _core.SavedTensor):
                self.claim(saved, live)
        elif live.is_meta:
            check.mismatch(key, IS_ON_META)
        elif not torch.nn.parameter.is_lazy(live) and not _can_copy(saved, live):
            here = tensors.describe(live) + (
                f" ({name_of(type(live))})" if subclasses.is_wrapper(live) else ""
            )
            check.mismatch(key, f"is {describe_saved(saved)} in the checkpoint and {here} here")


def _can_copy(saved: Any, live: torch.Tensor) -> bool:
    """Whether `saved` has the form of `live`. A tensor subclass may take a plain tensor, and quantize it."""
    form = describe_saved(saved)
    return form in (tensors.describe(live), f"{tensors.describe(live)} ({name_of(type(live))})")


def describe_saved(saved: Any) -> str:
    if isinstance(saved, _core.SavedTensor):
        return f"{saved.dtype}{list(saved.shape)}"
    if fields := fields_of(saved, "torch.subclass", *tensors.COMPOSITE_TAGS):
        return f"{fields.get('dtype')}{list(fields.get('shape', ()))} ({fields.get('class', saved.tag)})"
    if fields := fields_of(saved, "python.object"):
        return f"a {fields.get('class')}"
    return "not initialized" if has_tag(saved, "torch.lazy") else _core.describe(saved)


class InPlaceDecoder(Decoder):
    """Reads each saved tensor into the live one that it replaces if possible, or else into a new one.

    Containers and objects are refilled too, because the trainer may hold references to them.
    """

    def __init__(self, reader: Reader, reads: InPlaceReads) -> None:
        super().__init__(reader)
        self._reads = reads
        self._taken: dict[int, Any] = {}  # Each is kept alive, so that its id() is not used again.

    def takes(self, live: Any) -> bool:
        is_free = id(live) not in self._taken
        self._taken[id(live)] = live
        return is_free

    def merged(self, live: Any, new: Any) -> Any:
        """Returns the value `new`, moved into the live containers wherever the types match."""
        if type(live) not in _BUILTIN_CONTAINERS or type(live) is not type(new) or live is new:
            return new
        if not self.takes(live):  # It is in two places, and stays shared if both have the same contents.
            return live if subclasses.is_unchanged(new, live) else new
        if isinstance(new, dict):
            new = {key: self.merged(child_of(live, key), value) for key, value in new.items()}
        elif isinstance(new, list):
            new[: len(live)] = [self.merged(*it) for it in zip(live, new, strict=False)]
        refill(live, new)
        return live

    def tensor(self, saved: _core.SavedTensor, live: Any, stride: Any = None) -> Any:
        is_writable = (
            tensors.is_viewable(live)
            and tensors.same_shape_and_dtype(saved, live)
            and not tensors.is_expanded(live)
            and (stride is None or stride == live.stride())
        )
        if not is_writable or not self._reads.claim(saved, live):
            return super().tensor(saved, live, stride)
        self.reader.read_into(saved, tensors.view_of(live))
        return live
