"""What the core needs from PyTorch besides tensors: the random state, and out-of-memory errors."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from .._cuda import CudaDevice
from .._data import rng
from .._data.epochs import DataOrder
from .._distributed.buckets import GradientBuckets
from .._types import Error, Tagged

Result = TypeVar("Result")

_TAG = "python.rng"

# The CPU allocator and NVIDIA's libraries report a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)
    )


def translate_out_of_memory(action: Callable[[], Result]) -> Result:
    """Calls `action`. If it runs out of memory, raises an Error with the code "out_of_memory" instead."""
    try:
        return action()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error) or type(error).__name__
    # Raising outside the `except` block drops the old traceback, which holds the failed pass's activations.
    raise Error("out_of_memory", cause)


class Notes(Protocol):
    """Something small that is saved with the random state."""

    resumed: str | None

    def capture(self) -> str | None: ...


class Runtime:
    """Implements the core's Runtime interface (ckpt/device.hpp).

    The order of this epoch's data, the order of DDP's gradients and the options that the code gave the
    optimizers are saved with the random state.
    """

    def __init__(self, data_order: DataOrder, options: Notes) -> None:
        self._data_order = data_order
        self._options = options
        self.buckets = GradientBuckets()
        # The core also restores the random state to undo a failed pass. The loader is still running then, so
        # the data order is restored only while this is True.
        self.is_resuming = False

    def capture_rng(self, devices: Sequence[CudaDevice]) -> Tagged:
        orders: dict[str, Any] = {"data": self._data_order.capture(), "buckets": self.buckets.capture()}
        if options := self._options.capture():
            orders["options"] = options
        return Tagged(_TAG, rng.capture([it.device for it in devices]) | orders)

    def adopt_data_order(self, saved: Any) -> None:
        if isinstance(saved, Tagged) and saved.tag == _TAG and self.is_resuming:
            self.buckets.saved = saved.value.get("buckets", [])
            self._options.resumed = saved.value.get("options")
            self._data_order.restore(saved.value["data"])

    def restore_rng(self, saved: Any, devices: Sequence[CudaDevice]) -> str:
        """Returns a warning about what could not be restored, or "" if everything was."""
        if not isinstance(saved, Tagged) or saved.tag != _TAG:
            return "the random state is another framework's and was skipped"
        try:
            self.adopt_data_order(saved)
            rng.restore(saved.value, [it.device for it in devices])
            if self.is_resuming:
                self._data_order.resumed_rng = saved.value
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            return f"the random state does not fit these versions of NumPy and PyTorch ({error})"
        return (
            "" if len(saved.value["cuda"]) == len(devices) else "the random state was saved for other devices"
        )
