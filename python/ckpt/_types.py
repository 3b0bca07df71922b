"""The package's data classes and its exception.

The extension imports this module by name, and relies on the names of the classes and the order of their
fields. Users' pickles also refer to it by name, so it must not move.
"""

import logging
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

logger = logging.getLogger("ckpt")

PathLike = str | os.PathLike[str]
# The fields of a Progress in order, which is how the extension takes and returns it.
Counts = tuple[int, int, int, int, int, int, int]


def utc_time(microseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)


class Error(Exception):
    """The exception that the library raises.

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
    """A stored value of a type that this package does not know: the type's name, and its data."""

    tag: str
    value: Any


@dataclass(slots=True)
class Progress:
    """The position of a run. `epoch` and `batch_index` name the next batch to train."""

    step: int = 0  # finished optimizer steps
    epoch: int = 0
    batch_index: int = 0
    samples: int = 0  # samples trained by all ranks since the run began
    epoch_samples: int = 0  # samples trained by all ranks since this epoch began
    world_size: int = 1  # resume() sets world_size and rank.
    rank: int = 0

    def advance(self, samples: int = 0, batches: int = 1) -> None:
        """Call it once after each optimizer step, with the samples and batches that this rank used in it."""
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
    """The result of Manager.after_step."""

    stop: bool  # A signal or `ckpt save --stop` came and this step is on disk, so the trainer should exit.
    saved: bool  # A snapshot of this step was taken.
    micro_batch_size: int  # 0 means the whole batch.


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The slice of a batch that Manager.run_micro_batches asks the trainer to run."""

    begin: int
    size: int
    weight: float  # The slice's fraction of the batch. Multiply a mean loss by it before the backward pass.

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
    bytes: int  # its size on disk
    shared_bytes: int  # the bytes that it shares with earlier rows of Store.list(), which alone sets this
    tensor_bytes: int  # the size of its tensors before compression
    live: bool  # whether it is on the live line, the history that a resume follows
    pinned: bool
    copied_in: bool  # whether it was copied here from elsewhere; if so, it is never "latest" or pruned
    format: str  # "libckpt", or the name of another tool's format
    series: str | None  # the name pattern of another tool's files, such as "epoch{epoch}.pt"
    # The fields below keep their defaults if the manifest can't be read.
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
    mirrored: bool = False  # whether the run's mirror held it when this directory last heard from there
    best: bool = False  # whether "best" names it; only Store.list() sets this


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
    reason: str | None  # why this target was chosen, if libckpt chose it


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """How a run is doing. This is the result of Store.status, and one row of `ckpt status`."""

    path: Path
    state: Literal["running", "stalled", "finished", "stopped", "crashed", "diverged"]
    detail: str | None  # why it is in that state
    step: int | None  # the last step of a running trainer, or else that of the newest checkpoint
    loss: float | None
    last_checkpoint: datetime | None
    bytes: int  # the size of all its checkpoints on disk
    prunable_bytes: int  # what a prune would free
    mirror: str | None
    mirror_waiting: int | None  # the checkpoints that have yet to arrive in the mirror
    mirror_lag_seconds: int | None  # the age of the oldest of them
    problems: list[str]  # such as a damaged checkpoint or a bad ckpt.toml
    needs_attention: bool  # It has a problem, or has stalled, crashed or diverged.


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    memory_used: int | None


@dataclass(frozen=True)
class GpuReading:
    index: int  # the GPU's number in nvidia-smi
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
    """The result of read_health. Sizes are in bytes, and None means unknown."""

    gpus: list[GpuReading]
    no_gpu_reason: str
    host: HostReading
    gpu_memory_total: int | None
    gpu_memory_used: int | None
    gpu_mean_load: float | None
    _summary: str = field(repr=False)

    def summary(self) -> str:
        """Returns the readings as one line for a training log."""
        return self._summary
