"""Restores saved tensors into the memory of tensors that the trainer already has."""

from typing import Any

import torch

from .. import _core
from .._distributed import shards
from .._encoding import tensors
from .._encoding.decode import Decoder, Reader
from .._types import Tagged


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
        if tensors.is_viewable(live):
            check.tensor(key, saved, tensors.view_of(live))
            if isinstance(saved, _core.SavedTensor):
                self.claim(saved, live)
        elif live.is_meta:
            check.mismatch(key, "is on the meta device here; call to_empty() before resume()")
        elif not torch.nn.parameter.is_lazy(live) and describe_saved(saved) != tensors.describe(live):
            check.mismatch(
                key, f"is {describe_saved(saved)} in the checkpoint and {tensors.describe(live)} here"
            )


def describe_saved(saved: Any) -> str:
    if isinstance(saved, _core.SavedTensor):
        return f"{saved.dtype}{list(saved.shape)}"
    if isinstance(saved, Tagged) and saved.tag in tensors.COMPOSITE_TAGS and isinstance(saved.value, dict):
        return f"{saved.value.get('dtype')}{list(saved.value.get('shape', ()))} ({saved.tag})"
    return _core.describe(saved)


class InPlaceDecoder(Decoder):
    """Reads each saved tensor into the live one that it replaces if possible, or else into a new one."""

    def __init__(self, reader: Reader, reads: InPlaceReads) -> None:
        super().__init__(reader)
        self._reads = reads

    def tensor(self, saved: _core.SavedTensor, live: Any) -> Any:
        is_writable = (
            tensors.is_viewable(live)
            and tensors.same_shape_and_dtype(saved, live)
            and not tensors.is_expanded(live)
        )
        if not is_writable or not self._reads.claim(saved, live):
            return super().tensor(saved, live)
        self.reader.read_into(saved, tensors.view_of(live))
        return live
