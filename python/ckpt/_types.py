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
    """The exception that libckpt raises. Its text says what happened, and its `code` gives the kind.

    Args:
        code: The value for the attribute `code`.
        message: The text that `str()` returns.

    Attributes:
        code: One of these:
            - `invalid_argument`: An option or a value can't be used.
            - `invalid_state`: The call came at the wrong time, such as a save before `resume()`.
            - `not_found`: There is no such run, checkpoint or part.
            - `io`: A file or the mirror could not be read or written.
            - `no_space`: The disk is full, or a quota is used up.
            - `damaged`: A checksum is wrong, or a file is short or missing.
            - `unsupported`: libckpt can't work with this format, file system or version of a library.
            - `mismatch`: The checkpoint does not fit the tracked objects.
            - `busy`: Another process is writing to the run.
            - `out_of_memory`: A step does not fit into memory.
            - `rank_lost`: Another rank has gone, or did not answer in time.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code: str = code

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True)
class Tagged:
    """A stored value that was not rebuilt as a Python object.

    A load returns one in place of an object whose class you have not allowed with
    `torch.serialization.add_safe_globals()`, and of a value that has no Python type. A value that
    could not be stored has the tag `"ckpt.missing"`, and the reason as its `value`.

    Attributes:
        tag: The kind of the value, such as `"python.object"`. The tags are listed in docs/format.md.
        value: Its data. For an object, that is a dict with the name of its class and its contents.
    """

    tag: str
    value: Any


@dataclass(slots=True)
class Progress:
    """The position of a run, which the manual calls `at`. `Manager.resume()` returns it.

    It is a dataclass, and `Progress()` is the start of a run with one rank.

    Attributes:
        step: The number of finished optimizer steps.
        epoch: The epoch of the next batch, counted from 0.
        batch_index: The next batch's number within its epoch, counted from 0.
        samples: The number of samples that all ranks have trained on since the run began.
        epoch_samples: The number of samples that all ranks have trained on since this epoch began.
        world_size: The number of ranks in this job.
        rank: This process's rank, counted from 0.
    """

    step: int = 0
    epoch: int = 0
    batch_index: int = 0
    samples: int = 0
    epoch_samples: int = 0
    world_size: int = 1
    rank: int = 0

    def advance(self, samples: int = 0, batches: int = 1) -> None:
        """Counts one optimizer step. Call it after the step, and before `Manager.after_step()`.

        Args:
            samples: The number of samples that this rank trained on in the step. It is multiplied by
                `world_size` and added to both counts of samples.
            batches: The number of batches that the step took from the loader. With gradient accumulation,
                that is more than one.
        """
        self.step += 1
        self.batch_index += batches
        self.samples += samples * self.world_size
        self.epoch_samples += samples * self.world_size

    def next_epoch(self) -> None:
        """Moves to the first batch of the next epoch. `Manager.batches()` calls it for you."""
        self.epoch += 1
        self.batch_index = 0
        self.epoch_samples = 0


@dataclass(slots=True)
class Advice:
    """What `Manager.after_step()` tells the trainer.

    Attributes:
        stop: True if the trainer should now exit with `ckpt.EXIT_PREEMPTED`. A preemption signal or
            `ckpt save --stop` has asked for that, and this step's checkpoint is durable.
        saved: True if a snapshot of this step was taken. It may not be durable yet.
        micro_batch_size: The number of samples per pass for the next step. 0 means the whole batch.
            `Manager.run_micro_batches()` follows it by itself.
    """

    stop: bool
    saved: bool
    micro_batch_size: int


@dataclass(frozen=True, slots=True)
class MicroBatch:
    """The slice of a batch that `Manager.run_micro_batches()` asks the trainer to run.

    Attributes:
        begin: The index of its first sample within the batch.
        size: The number of its samples.
        weight: Its fraction of the batch. Multiply a mean loss by this before the backward pass.
    """

    begin: int
    size: int
    weight: float

    @property
    def rows(self) -> slice:
        """The slice that selects its samples, as in `batch[part.rows]`."""
        return slice(self.begin, self.begin + self.size)


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """The description of one checkpoint, as `Store.list()` and `Store.find()` return it.

    The fields from `epoch` to `suspect` are None or empty if they are unknown, as for an incomplete
    checkpoint or one of another tool.

    Attributes:
        id: The name of its folder, such as `"step-00000100"`.
        path: The path of that folder, or of another tool's file.
        step: The number of optimizer steps that were finished when it was saved.
        status: `"ok"` if it is whole. `"damaged"` means a wrong checksum, or a short or missing file.
            `"incomplete"` means that it is being written, or that its writer died. `"unreadable"` means an
            I/O error, a missing permission or a newer format, so it may well be intact.
        problem: What is wrong with it, or None if the status is `"ok"`.
        parent: The id of the checkpoint that the run had continued from, or None for the first.
        bytes: Its size on disk.
        shared_bytes: The part of `bytes` that it shares, through hard links, with checkpoints earlier in the
            list. Only `Store.list()` sets this.
        tensor_bytes: The size of its tensors before compression.
        live: True if it is on the live line, which is the run's current history.
        pinned: True if it is pinned, and so is never pruned.
        copied_in: True if its folder was copied here from elsewhere. You can then load it by its id, but it
            is never `"latest"` and never pruned.
        format: `"libckpt"`, or the name of another tool's format.
        series: For another tool's file, the pattern of its name, such as `"epoch{epoch}.pt"`. Each series is
            pruned and rolled back separately.
        epoch: The epoch of the next batch, counted from 0.
        batch_index: The next batch's number within its epoch, counted from 0.
        samples: The number of samples that all ranks had trained on.
        world_size: The number of ranks that saved it.
        loss: The loss that it was saved with.
        metrics: The metrics that it was saved with, and those that were recorded later, by name.
        timestamp: When it was saved, in UTC.
        kind: `"minor"` for a routine checkpoint, `"major"` for one that is meant to stay, and `"emergency"`
            for one that was taken because the run was in danger.
        reason: Why it was saved, such as `"every 100 steps"`.
        finite: True if its tensors have no NaN and its loss is finite.
        suspect: Why its values may be wrong, such as a GPU memory error. It is None if they are trusted.
        mirrored: True if the run's mirror held it when this directory last heard from there.
    """

    id: str
    path: Path
    step: int
    status: Literal["ok", "damaged", "incomplete", "unreadable"]
    problem: str | None
    parent: str | None
    bytes: int
    shared_bytes: int
    tensor_bytes: int
    live: bool
    pinned: bool
    copied_in: bool
    format: str
    series: str | None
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
    mirrored: bool = False


@dataclass(frozen=True)
class PruneDecision:
    """What a prune decided for one checkpoint.

    Attributes:
        checkpoint: The checkpoint.
        keep: True if it stays.
        reason: Why it stays or goes, in words.
    """

    checkpoint: CheckpointInfo
    keep: bool
    reason: str


@dataclass(frozen=True)
class PruneReport:
    """The result of `Store.prune()`.

    Attributes:
        decisions: One decision for each checkpoint, oldest first.
        freed_bytes: The disk space that was freed, or in a dry run would be. A shared file counts only when
            its last hard link goes.
        warnings: What you should know of, such as a `max_bytes` that can't be met.
        errors: What could not be read or deleted.
    """

    decisions: list[PruneDecision]
    freed_bytes: int
    warnings: list[str]
    errors: list[str]


@dataclass(frozen=True)
class RollbackReport:
    """The result of `Store.rollback()`, `Store.rollback_before_spike()` and `Store.undo_rollback()`.

    Attributes:
        latest: The checkpoint that is now the latest.
        abandoned: The checkpoints that were taken off the live line.
        revived: The checkpoints that were put back on the live line.
        reason: Why `rollback_before_spike()` chose this checkpoint. It is None for the other two.
    """

    latest: CheckpointInfo
    abandoned: list[CheckpointInfo]
    revived: list[CheckpointInfo]
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """How a run is doing. This is the result of `Store.status()`, and one row of `ckpt status`.

    Attributes:
        path: The run's directory.
        state: One of these; see docs/status.md.
            - `running`: A trainer has the run open, and is making progress.
            - `stalled`: The trainer has made no progress for the stall timeout, or its process is frozen.
            - `finished`: The trainer closed its Manager.
            - `stopped`: The trainer was asked to stop, as by a preemption signal or Ctrl-C.
            - `crashed`: The trainer was killed, or ended with an exception.
            - `diverged`: The loss has stayed up since a spike, or the newest checkpoint is not finite. This
              takes precedence over the other states.
        detail: Why it is in that state, or None if there is no more to say.
        step: The last step of a running trainer, or else that of the newest checkpoint. It is None if there
            is neither.
        loss: The loss of that step, if it is known.
        last_checkpoint: When the newest checkpoint was saved, in UTC.
        bytes: The size of all its checkpoints on disk.
        prunable_bytes: The disk space that a prune would free.
        mirror: The address of its mirror. This and the next two fields are None if it has none.
        mirror_waiting: The number of checkpoints that have yet to arrive in the mirror.
        mirror_lag_seconds: The age of the oldest of them.
        problems: What is wrong, such as a damaged checkpoint, a bad `ckpt.toml`, or a mirror that is further
            behind than the stall timeout.
        needs_attention: True if it has a problem, or has stalled, crashed or diverged. A file named
            `acknowledged` in its directory makes this False until the next start.
    """

    path: Path
    state: Literal["running", "stalled", "finished", "stopped", "crashed", "diverged"]
    detail: str | None
    step: int | None
    loss: float | None
    last_checkpoint: datetime | None
    bytes: int
    prunable_bytes: int
    mirror: str | None
    mirror_waiting: int | None
    mirror_lag_seconds: int | None
    problems: list[str]
    needs_attention: bool


@dataclass(frozen=True)
class GpuProcess:
    """A process that uses a GPU.

    Attributes:
        pid: Its process id.
        memory_used: The bytes of the GPU's memory that it holds, or None if that is unknown.
    """

    pid: int
    memory_used: int | None


@dataclass(frozen=True)
class GpuReading:
    """The state of one GPU. Sizes are in bytes, and None means unknown.

    Attributes:
        index: Its number in `nvidia-smi`.
        name: The name of its model.
        uuid: Its UUID.
        memory_total: The size of its memory.
        memory_used: The memory that all processes hold, including their allocators' caches.
        load: How busy it is, from 0 to 1.
        temperature: Its temperature in Celsius.
        thermal_slowdown: True if it is running slower because it is too hot.
        ecc_errors: The number of uncorrected memory errors since the driver was loaded.
        processes: The processes that use it.
    """

    index: int
    name: str | None
    uuid: str | None
    memory_total: int | None
    memory_used: int | None
    load: float | None
    temperature: float | None
    thermal_slowdown: bool | None
    ecc_errors: int | None
    processes: list[GpuProcess] | None


@dataclass(frozen=True)
class HostReading:
    """The state of the host's memory and disk. Sizes are in bytes, and None means unknown.

    Attributes:
        memory_total: The size of the host's memory.
        memory_used: The memory in use, without the page cache that can be reclaimed.
        memory_available: The memory that programs can still take.
        cgroup_limit: The memory limit of the cgroup with the least room left, among this process's cgroup and
            its ancestors. It is None if none of them has a limit.
        cgroup_used: The memory that this cgroup uses, without the page cache that can be reclaimed.
        disk_free: The free space on the disk that holds the directory given to `read_health()`.
    """

    memory_total: int | None
    memory_used: int | None
    memory_available: int | None
    cgroup_limit: int | None
    cgroup_used: int | None
    disk_free: int | None


@dataclass(frozen=True)
class HealthReport:
    """The result of `read_health()`. Sizes are in bytes, and None means unknown.

    Attributes:
        gpus: The GPUs that `CUDA_VISIBLE_DEVICES` selects, in its order.
        no_gpu_reason: Why `gpus` is empty, such as a missing driver. Otherwise it is an empty string.
        host: The host's memory and disk.
        gpu_memory_total: The memory of all those GPUs together.
        gpu_memory_used: How much of it is in use.
        gpu_mean_load: Their mean load, from 0 to 1.
    """

    gpus: list[GpuReading]
    no_gpu_reason: str
    host: HostReading
    gpu_memory_total: int | None
    gpu_memory_used: int | None
    gpu_mean_load: float | None
    _summary: str = field(repr=False)

    def summary(self) -> str:
        """Formats the readings for a training log.

        Returns:
            One line of text.
        """
        return self._summary
