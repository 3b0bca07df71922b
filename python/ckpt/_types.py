"""The package's plain values. The extension builds them by these names and in this order of fields."""

import logging
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

logger = logging.getLogger("ckpt")

PathLike = str | os.PathLike[str]
Counts = tuple[int, int, int, int, int, int, int]


def utc_time(microseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)


class Error(Exception):
    """What the library raises.

    `code` is one of invalid_argument, invalid_state, not_found, io, no_space, damaged, unsupported,
    mismatch, busy, out_of_memory and rank_lost.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True)
class Tagged:
    """A stored type that this package does not know, as its name and plain data."""

    tag: str
    value: Any


@dataclass(slots=True)
class Progress:
    """Where a run stands. `epoch` and `batch_index` name the next batch to train."""

    step: int = 0  # finished optimizer steps
    epoch: int = 0
    batch_index: int = 0
    samples: int = 0  # of all ranks, since the run began
    epoch_samples: int = 0  # of all ranks, since this epoch began
    world_size: int = 1  # these two are set by resume()
    rank: int = 0

    def advance(self, samples: int = 0, batches: int = 1) -> None:
        """Call once after each optimizer step, with what that step took from this rank's loader."""
        self.step += 1
        self.batch_index += batches
        self.samples += samples * self.world_size
        self.epoch_samples += samples * self.world_size

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch_index = 0
        self.epoch_samples = 0


@dataclass(slots=True)
class Advice:
    stop: bool  # a signal came, and this step is on disk
    saved: bool  # a snapshot of this step was taken
    micro_batch_size: int  # 0 is the whole batch


@dataclass(frozen=True, slots=True)
class MicroBatch:
    begin: int
    size: int
    weight: float  # its share of the batch; scale a mean loss by it before the backward pass

    @property
    def rows(self) -> slice:
        return slice(self.begin, self.begin + self.size)


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    id: str  # the name of its folder
    path: Path
    step: int
    status: Literal["ok", "damaged", "incomplete", "unreadable"]
    problem: str | None
    parent: str | None
    bytes: int  # on disk
    shared_bytes: int  # from list(): those that it has in common with earlier rows
    tensor_bytes: int  # before compression
    live: bool  # on the line that resume follows
    pinned: bool
    copied_in: bool
    format: str  # "libckpt", or another tool's
    series: str | None  # of another tool's files
    # Without a readable manifest, the rest is unknown.
    epoch: int | None = None
    batch_index: int | None = None
    samples: int | None = None
    world_size: int | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    timestamp: datetime | None = None
    kind: Literal["minor", "major", "emergency"] | None = None
    reason: str | None = None
    finite: bool | None = None
    suspect: str | None = None


@dataclass(frozen=True)
class PruneDecision:
    checkpoint: CheckpointInfo
    keep: bool
    reason: str


@dataclass(frozen=True)
class PruneReport:
    decisions: list[PruneDecision]  # oldest first
    freed_bytes: int
    warnings: list[str]
    errors: list[str]  # what could not be read or deleted


@dataclass(frozen=True)
class RollbackReport:
    latest: CheckpointInfo
    abandoned: list[CheckpointInfo]
    revived: list[CheckpointInfo]
    reason: str | None  # why it went there, if it chose


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    memory_used: int | None


@dataclass(frozen=True)
class GpuReading:
    index: int  # as nvidia-smi counts
    name: str | None
    uuid: str | None
    memory_total: int | None
    memory_used: int | None
    load: float | None  # 0 to 1
    temperature: float | None  # Celsius
    thermal_slowdown: bool | None
    ecc_errors: int | None
    processes: list[GpuProcess] | None


@dataclass(frozen=True)
class HostReading:
    memory_total: int | None
    memory_used: int | None
    memory_available: int | None
    cgroup_limit: int | None
    cgroup_used: int | None
    disk_free: int | None


@dataclass(frozen=True)
class HealthReport:
    """Sizes are in bytes, and None is "unknown"."""

    gpus: list[GpuReading]
    no_gpu_reason: str
    host: HostReading
    gpu_memory_total: int | None
    gpu_memory_used: int | None
    gpu_mean_load: float | None
    _summary: str = field(repr=False)

    def summary(self) -> str:
        """One line, for a training log."""
        return self._summary
