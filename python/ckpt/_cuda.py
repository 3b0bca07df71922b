"""Implements the core's Device interface (ckpt/device.hpp) with PyTorch's CUDA functions."""

import contextlib
import functools
import os
import time
from collections.abc import Callable

import torch
from torch.utils.dlpack import from_dlpack

from . import _core

_DLPACK_CPU = 1
_DLPACK_GPU = 10 if torch.version.hip else 2

# How long a reading of free memory is reused. Asking the driver costs more than everything else that libckpt
# does in a step without a save. While this process reserves the same amount of memory, only other processes
# can change the answer.
_FREE_MEMORY_SECONDS = 0.25


@functools.cache
def _has_expandable_segments() -> bool:
    settings = (os.environ.get(f"PYTORCH_{it}ALLOC_CONF", "") for it in ("CUDA_", "HIP_", ""))
    return "expandable_segments:True" in "".join(settings).replace(" ", "")


class _PinnedBuffer:
    """Page-locked host memory. The extension reads `address`, and keeps this object while it uses it."""

    def __init__(self, size: int) -> None:
        self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address = self._tensor.data_ptr()
        self._empty_cache = getattr(torch._C, "_host_emptyCache", None)

    # The core frees staging memory when the host runs short, so it must not stay in PyTorch's cache.
    def __del__(self) -> None:
        self.__dict__.pop("_tensor", None)
        if empty_cache := self.__dict__.get("_empty_cache"):
            empty_cache()


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._index = index
        self._stream: torch.cuda.Stream | None = None
        self._last_reading = (-1, 0.0, 0)  # reserved bytes, time of the reading, free bytes
        self._limits: tuple[int | None, bool] = (None, False)

    def name(self) -> str:
        return str(self.device)

    def cuda_index(self) -> int:
        return self._index

    def _on_device(self, address: int, size: int) -> torch.Tensor:
        return from_dlpack(_core.dlpack_bytes(address, size, _DLPACK_GPU, self._index))

    @staticmethod
    def _on_host(address: int, size: int) -> torch.Tensor:
        return from_dlpack(_core.dlpack_bytes(address, size, _DLPACK_CPU, 0))

    # Both sides are viewed as flat bytes, so that PyTorch needs no temporary tensor on the device.
    def copy_to_host(self, host: int, device: int, size: int) -> None:
        self._on_host(host, size).copy_(self._on_device(device, size), non_blocking=True)

    def copy_to_host_aside(self, host: int, device: int, size: int) -> None:
        """Copies on a separate stream, so that the copy overlaps the trainer's kernels."""
        self._stream = self._stream or torch.cuda.Stream(self._index)
        with torch.cuda.stream(self._stream):
            self.copy_to_host(host, device, size)

    def copy_to_device(self, device: int, host: int, size: int) -> None:
        self._on_device(device, size).copy_(self._on_host(host, size), non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def mark_copies(self) -> Callable[[], None]:
        try:
            event: torch.cuda.Event = torch.cuda.current_stream(self._index).record_event()
        except RuntimeError:  # A card that is full may have no room even for an event.
            return self.synchronize
        return event.synchronize

    def allocate_pinned(self, size: int) -> _PinnedBuffer | None:
        try:
            # Without selecting the device, CUDA would create a context on device 0.
            with torch.cuda.device(self._index):
                return _PinnedBuffer(size)
        except RuntimeError:
            return None

    def memory(self) -> tuple[int, int, int, int, int, int] | None:
        """Returns the first fields of ckpt::DeviceMemory in order, or None if they are unknown."""
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(self._index)
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
            now = time.monotonic()
            if reserved != self._last_reading[0] or now - self._last_reading[1] > _FREE_MEMORY_SECONDS:
                free, total = torch.cuda.mem_get_info(self._index)
                self._last_reading, self._limits = (reserved, now, free), self._read_limits(total)
            retries, fragments = stats["num_alloc_retries"], stats["inactive_split_bytes"]["all"]["current"]
        except (RuntimeError, KeyError):  # A pluggable allocator keeps no statistics.
            return None
        # With expandable segments, the few fixed blocks that may be left are not those that a step reuses.
        fragments = 0 if _has_expandable_segments() else fragments
        return allocated["current"], reserved, allocated["peak"], self._last_reading[2], retries, fragments

    def _read_limits(self, total: int) -> tuple[int | None, bool]:
        # Before version 2.6, PyTorch can't be asked for the fraction. Not every allocator has one.
        fraction, is_integrated = 1.0, False
        with contextlib.suppress(Exception):
            fraction = torch.cuda.get_per_process_memory_fraction(self._index)
        with contextlib.suppress(Exception):
            is_integrated = bool(torch.cuda.get_device_properties(self._index).is_integrated)
        return int(fraction * total) if 0 < fraction < 1 else None, is_integrated

    def memory_limits(self) -> tuple[int | None, bool]:
        """Returns the last two fields of ckpt::DeviceMemory, as of the last call of memory()."""
        return self._limits

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


@functools.cache
def handle_of(index: int) -> _core.Device:
    """Returns the core's handle for a CUDA device. All tensors on that device use the same handle."""
    return _core.Device(CudaDevice(index))
