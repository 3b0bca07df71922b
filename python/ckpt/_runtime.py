from collections.abc import Sequence
from typing import Any

import torch

from . import _random
from ._cuda import CudaDevice
from ._epochs import Epochs
from ._types import Tagged

_TAG = "python.rng"

# The CPU allocator and NVIDIA's libraries have no exception type of their own for it.
_OUT_OF_MEMORY_SIGNS = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    )


class Runtime:
    """The core's Runtime. The order of this epoch's data is a part of the random state."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self.is_resuming = False  # else a restore only undoes a failed pass, and the loader is running

    def capture_rng(self, devices: Sequence[CudaDevice]) -> Tagged:
        return Tagged(
            _TAG, {**_random.capture([it.device for it in devices]), "data": self._epochs.capture()}
        )

    def restore_rng(self, saved: Any, devices: Sequence[CudaDevice]) -> str:
        if not isinstance(saved, Tagged) or saved.tag != _TAG:
            return "the random state is another framework's and was skipped"
        try:
            if self.is_resuming:
                self._epochs.restore(saved.value["data"])
            _random.restore(saved.value, [it.device for it in devices])
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            return f"the random state does not fit these versions of NumPy and PyTorch ({error})"
        return (
            "" if len(saved.value["cuda"]) == len(devices) else "the random state was saved for other devices"
        )
