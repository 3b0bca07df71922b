"""Clocks, the page cache, memory, and the limits that the disk sets."""

import ctypes
import gc
import mmap
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

BLOCK = 16 << 20


class Series(list[float]):
    @property
    def median(self) -> float:
        return statistics.median(self)

    def __str__(self) -> str:
        return f"{self.median:.3f} ({min(self):.3f} to {max(self):.3f})"


def seconds_for(action: Callable[[], object], settle: bool = True) -> float:
    """Times `action`. With `settle`, the time includes the GPU work that it has queued."""
    started = time.perf_counter()
    action()
    if settle and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def quiesce() -> None:
    gc.collect()
    os.sync()
    time.sleep(0.1)  # lets PyTorch's threads stop spinning


def sync_all(folder: Path, evict: bool = False) -> None:
    for path in (*folder.iterdir(), folder):
        file = os.open(path, os.O_RDONLY)
        os.fsync(file)
        if evict:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(file)


def fill_cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def bytes_under(folder: Path, only_new: bool = False) -> int:
    statuses = [it.stat() for it in folder.iterdir()]
    return sum(it.st_size for it in statuses if it.st_nlink == 1 or not only_new)


def extra_memory(action: Callable[[], object]) -> int:
    """Returns how far `action` raises this process's resident memory, at the peak."""

    def reading(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = reading("VmRSS")
    action()
    return reading("VmHWM") - before


class RawFile:
    """Measures the disk's own speed: the faster of buffered and direct I/O on one plain file."""

    def __init__(self, folder: Path, sample: bytes) -> None:
        folder.mkdir()
        self._path = folder / "raw"
        self._block = mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE)
        self._block.madvise(mmap.MADV_HUGEPAGE)
        self._block[:] = (sample * (BLOCK // len(sample) + 1))[:BLOCK]

    def _fastest(self, prepare: Callable[[], object], flags: int, run: Callable[[int], None]) -> float:
        times = []
        for direct in (0, os.O_DIRECT):
            prepare()
            quiesce()
            try:
                file = os.open(self._path, flags | direct)
            except OSError:  # this file system has no direct I/O
                continue
            times.append(seconds_for(lambda file=file: run(file)))  # type: ignore[misc]
            os.close(file)
        return min(times)

    def write_seconds(self, size: int) -> float:
        def write(file: int) -> None:
            for left in range(size + -size % mmap.PAGESIZE, 0, -BLOCK):
                os.write(file, memoryview(self._block)[:left])
            os.fsync(file)

        return self._fastest(lambda: self._path.unlink(missing_ok=True), os.O_WRONLY | os.O_CREAT, write)

    def read_seconds(self) -> float:
        def read(file: int) -> None:
            while os.readv(file, [self._block]):
                pass

        return self._fastest(lambda: sync_all(self._path.parent, evict=True), os.O_RDONLY, read)
