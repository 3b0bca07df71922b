"""What the core needs from PyTorch besides tensors: the random state."""

from collections.abc import Sequence
from typing import Any, Protocol

from .._cuda import CudaDevice
from .._data import rng
from .._data.epochs import DataOrder
from .._distributed.buckets import GradientBuckets
from .._types import Tagged

_TAG = "python.rng"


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

    def reseed(self, salt: int, devices: Sequence[CudaDevice]) -> None:
        rng.reseed(salt, [it.device for it in devices])
        if self._data_order.resumed_rng:
            self._data_order.resumed_rng = rng.capture()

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
