from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .._cuda import CudaDevice
from .._data import rng
from .._data.epochs import Epochs
from .._distributed.buckets import Buckets
from .._types import Error, Tagged

Result = TypeVar("Result")

_TAG = "python.rng"

# The CPU allocator and NVIDIA's libraries have no exception type of their own for it.
_OUT_OF_MEMORY_SIGNS = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)
    )


def out_of_memory_as_ours(action: Callable[[], Result]) -> Result:
    try:
        return action()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error) or type(error).__name__
    # Out here, the traceback no longer holds the failed pass's activations.
    raise Error("out_of_memory", cause)


class Runtime:
    """The core's Runtime. The order of this epoch's data, and of gradients, goes with the random state."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self.buckets = Buckets()
        self.is_resuming = False  # else a restore only undoes a failed pass, and the loader is running

    def capture_rng(self, devices: Sequence[CudaDevice]) -> Tagged:
        orders = {"data": self._epochs.capture(), "buckets": self.buckets.capture()}
        return Tagged(_TAG, rng.capture([it.device for it in devices]) | orders)

    def adopt_data_order(self, saved: Any) -> None:
        if isinstance(saved, Tagged) and saved.tag == _TAG and self.is_resuming:
            self.buckets.saved = saved.value.get("buckets", [])
            self._epochs.restore(saved.value["data"])

    def restore_rng(self, saved: Any, devices: Sequence[CudaDevice]) -> str:
        if not isinstance(saved, Tagged) or saved.tag != _TAG:
            return "the random state is another framework's and was skipped"
        try:
            self.adopt_data_order(saved)
            rng.restore(saved.value, [it.device for it in devices])
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            return f"the random state does not fit these versions of NumPy and PyTorch ({error})"
        return (
            "" if len(saved.value["cuda"]) == len(devices) else "the random state was saved for other devices"
        )
