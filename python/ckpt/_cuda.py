"""A CUDA device, as the core's Device wants it."""

import functools
import time

import torch
from torch.utils.dlpack import from_dlpack

from . import _core

_DLPACK_CPU = 1
_DLPACK_GPU = 10 if torch.version.hip else 2

# Asking the driver costs more than all the rest of an idle step. Only other processes can change its
# answer while our own reservation stands still.
_FREE_MEMORY_SECONDS = 0.25


class _Pinned:
    def __init__(self, size: int) -> None:
        self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address = self._tensor.data_ptr()
        self._empty_cache = getattr(torch._C, "_host_emptyCache", None)

    # Staging is let go when the host is short of memory, so it must not stay in PyTorch's cache.
    def __del__(self) -> None:
        self.__dict__.pop("_tensor", None)
        if empty_cache := self.__dict__.get("_empty_cache"):
            empty_cache()


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._index = index
        self._stream: torch.cuda.Stream | None = None
        self._free = (-1, 0.0, 0)  # what was reserved, when, and what was free

    def name(self) -> str:
        return str(self.device)

    def cuda_index(self) -> int:
        return self._index

    def _on_device(self, address: int, size: int) -> torch.Tensor:
        return from_dlpack(_core.dlpack_bytes(address, size, _DLPACK_GPU, self._index))

    @staticmethod
    def _on_host(address: int, size: int) -> torch.Tensor:
        return from_dlpack(_core.dlpack_bytes(address, size, _DLPACK_CPU, 0))

    # Byte for byte, so PyTorch needs no temporary on the device.
    def copy_to_host(self, host: int, device: int, size: int) -> None:
        self._on_host(host, size).copy_(self._on_device(device, size), non_blocking=True)

    def copy_to_host_aside(self, host: int, device: int, size: int) -> None:
        self._stream = self._stream or torch.cuda.Stream(self._index)
        with torch.cuda.stream(self._stream):
            self.copy_to_host(host, device, size)

    def copy_to_device(self, device: int, host: int, size: int) -> None:
        self._on_device(device, size).copy_(self._on_host(host, size), non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def allocate_pinned(self, size: int) -> _Pinned | None:
        try:
            with torch.cuda.device(self._index):  # or CUDA would make a context on device 0
                return _Pinned(size)
        except RuntimeError:
            return None

    def memory(self) -> tuple[int, int, int, int, int, int] | None:
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(self._index)
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
            now = time.monotonic()
            if reserved != self._free[0] or now - self._free[1] > _FREE_MEMORY_SECONDS:
                self._free = (reserved, now, torch.cuda.mem_get_info(self._index)[0])
            retries, fragments = stats["num_alloc_retries"], stats["inactive_split_bytes"]["all"]["current"]
        except (RuntimeError, KeyError):  # a plugged-in allocator keeps no statistics
            return None
        return allocated["current"], reserved, allocated["peak"], self._free[2], retries, fragments

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


@functools.cache
def handle_of(index: int) -> _core.Device:
    return _core.Device(CudaDevice(index))
