"""Reading into tensors that the trainer already has."""

from typing import Any

import torch

from .. import _core
from .._distributed import shards
from .._encoding import tensors
from .._encoding.decode import Decoder, Reader
from .._types import Tagged


class InPlaceReads:
    """Which saved tensor each piece of live memory gets, in one restore.

    `best = model.state_dict()` shares the model's memory until it is first replaced. Reading the saved
    `best` into it would overwrite the model.
    """

    def __init__(self) -> None:
        self._claims: dict[tuple[torch.device, int], int] = {}
        self._has_begun = False

    def begin(self) -> None:
        self._has_begun = True

    def prepare(self) -> None:
        if self._has_begun:  # this is the next attempt
            self._claims, self._has_begun = {}, False

    def claim(self, saved: _core.SavedTensor, live: torch.Tensor) -> bool:
        local = shards.local_part(live)
        return (
            not local.numel()
            or self._claims.setdefault((local.device, local.data_ptr()), saved.id) == saved.id
        )

    def check(self, key: str, saved: Any, live: torch.Tensor, check: _core.Check) -> None:
        """For a tensor that others refer to, so that it can't be replaced."""
        self.prepare()
        if tensors.is_plain(live):
            check.tensor(key, saved, tensors.view_of(live))
            if isinstance(saved, _core.SavedTensor):
                self.claim(saved, live)
        elif live.is_meta:
            check.mismatch(key, "is on the meta device here; call to_empty() before resume()")
        elif not torch.nn.parameter.is_lazy(live) and saved_form(saved) != tensors.form_of(live):
            check.mismatch(key, f"is {saved_form(saved)} in the checkpoint and {tensors.form_of(live)} here")


def saved_form(saved: Any) -> str:
    if isinstance(saved, _core.SavedTensor):
        return f"{saved.dtype}{list(saved.shape)}"
    if isinstance(saved, Tagged) and saved.tag in tensors.TAGS and isinstance(saved.value, dict):
        return f"{saved.value.get('dtype')}{list(saved.value.get('shape', ()))} ({saved.tag})"
    return _core.describe(saved)


class InPlaceDecoder(Decoder):
    def __init__(self, reader: Reader, reads: InPlaceReads) -> None:
        super().__init__(reader)
        self._reads = reads

    def tensor(self, saved: _core.SavedTensor, live: Any) -> Any:
        is_writable = tensors.is_plain(live) and tensors.fits(saved, live) and not tensors.is_expanded(live)
        if not is_writable or not self._reads.claim(saved, live):
            return super().tensor(saved, live)
        self.reader.read_into(saved, tensors.view_of(live))
        return live
