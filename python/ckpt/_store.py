"""ckpt.Store and ckpt.Checkpoint, which inspect and manage a run without training it."""

import builtins
import math
import os
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, SupportsFloat, Unpack

from . import _core
from ._arguments import Retention, names_of, numbers_of, setting_texts
from ._encoding.decode import Decoder, decode_without_tensors, entries_of
from ._encoding.scope import Scope
from ._types import CheckpointInfo, Error, PathLike, PruneReport, RollbackReport, RunSummary, Tagged

Ref = int | str


class ReadQueue:
    """Collects tensor reads, so that the core can run them in parallel in wait()."""

    def __init__(self, checkpoint: _core.Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._queue: list[tuple[_core.SavedTensor, _core.TensorView]] = []

    def read_into(self, saved: _core.SavedTensor, target: _core.TensorView, /) -> None:
        self._queue.append((saved, target))

    def wait(self) -> None:
        queue, self._queue = self._queue, []
        self.checkpoint.read_into(queue)


def _select(entries: dict[Any, Any], prefix: str, only: list[str], used: set[str]) -> dict[Any, Any]:
    """Returns the entries under the dotted paths in `only`, and adds the paths that matched to `used`."""
    selected = {}
    for key, value in entries.items():
        path = f"{prefix}{key}"
        covering = [
            it for it in only if f"{path}.".startswith(f"{it}.") or fnmatchcase(f"{path}.", f"{it}.*")
        ]
        used.update(covering)
        deeper = [it for it in only if it.startswith(f"{path}.") or any(sign in it for sign in "*?[")]
        inner = _select(entries_of(value) or {}, f"{path}.", deeper, used) if deeper else {}
        if covering or inner:
            selected[key] = value if covering else inner
    return selected


def is_bookkeeping(value: Any) -> bool:
    """Whether this top-level entry was added by libckpt, such as the random state, and not by the user."""
    return isinstance(value, Tagged) and value.tag in (
        "python.rng",
        "libtorch.rng",
        "ckpt.imported",
        "ckpt.ranks",
        "ckpt.pretrained",
    )


class Checkpoint:
    """An open checkpoint, from Store.open. No process deletes it until it is closed."""

    def __init__(self, core: _core.Checkpoint) -> None:
        self._core: _core.Checkpoint | None = core
        self.info: CheckpointInfo = core.info()
        self.config: Any = decode_without_tensors(core.config())

    def load(self, only: str | Iterable[str] | None = None) -> dict[str, Any]:
        """Loads the state onto the CPU.

        `only` names the parts to load, such as "model", "model.head" or "*.lora_*". The other parts are not
        read. An object is returned as a Tagged value unless its class was passed to add_safe_globals().
        """
        if self._core is None:
            raise Error("invalid_state", f"{self.info.id} is closed")
        state = self._core.state()
        if only is None:
            chosen = {key: value for key, value in state.items() if not is_bookkeeping(value)}
        else:
            names, used = names_of(only), set[str]()
            chosen = _select(state, "", names, used)
            if missing := [name for name in names if name not in used]:
                parts = ", ".join(repr(key) for key in list(state)[:20])
                raise Error("not_found", f"{self.info.id} has no {missing[0]!r}; it has {parts}")
        reads = ReadQueue(self._core)
        loaded: dict[str, Any] = Decoder(reads, Scope(saved=state)).decode(chosen)
        reads.wait()
        return loaded

    def close(self) -> None:
        self._core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Store:
    """Inspects and manages a run's directory. To train the run, use Manager.

    A `ref` names a checkpoint: it is a step, an id, "latest" or "best".
    """

    def __init__(self, path: PathLike, *, pattern: str = "") -> None:
        """Opens the run at `path`.

        `path` may also be one checkpoint's folder or file, and "latest" then means that checkpoint. It may
        be the URL of a mirror, or have been written by another tool. `pattern`, such as "ckpt_{step}.pth",
        names that tool's files.
        """
        self._core = _core.Store(os.fsencode(path), pattern)
        self.directory: Path = self._core.directory()

    def list(self, all: bool = False) -> builtins.list[CheckpointInfo]:
        """Lists the checkpoints on the live line, oldest first, without reading tensor data.

        The live line is the history that a resume follows. With `all`, every checkpoint folder is listed.
        """
        return self._core.list(bool(all))

    def find(self, ref: Ref) -> CheckpointInfo:
        return self._core.find(str(ref))

    def open(self, ref: Ref = "latest") -> Checkpoint:
        return Checkpoint(self._core.open(str(ref)))

    @staticmethod
    def find_runs(root: PathLike) -> builtins.list[Path]:
        """Returns the directories of all runs at or below `root`, as `ckpt status` finds them."""
        return _core.find_runs(os.fsencode(root))

    def status(self, *, stall_timeout_seconds: float | None = None) -> RunSummary:
        """Says how the run is doing.

        A trainer has stalled if its heartbeat has shown no progress for `stall_timeout_seconds`, by default
        30 minutes.
        """
        return self._core.summary(None if stall_timeout_seconds is None else math.ceil(stall_timeout_seconds))

    def follow(self, *, after: int | None = None, wait_seconds: float = 0) -> Iterator[Checkpoint]:
        """Yields each new checkpoint, oldest first, and ends when the run does.

        A checkpoint is open, and so safe from pruning, until the next one is asked for. A warning names those
        that were pruned before their turn.

        after: begin with the first checkpoint after this step. By default, it begins with the latest.
        wait_seconds: how long to wait for a new trainer after one has stopped or crashed. Under `ckpt run`, a
            restart is waited for in any case.
        """
        return self._follow(self._core.follow(after, wait_seconds))

    def _follow(self, follower: _core.Follower) -> Iterator[Checkpoint]:
        while not follower.has_ended():
            if opened := self._core.poll(follower):
                checkpoint = Checkpoint(opened)
                del opened  # Otherwise this reference would keep the checkpoint open.
                yield checkpoint
                checkpoint.close()
            elif not follower.has_ended():
                time.sleep(follower.pause_seconds())

    def fork(self, ref: Ref, directory: PathLike) -> CheckpointInfo:
        """Starts a new run in `directory`, which resumes from `ref` just as this one would.

        The two runs share that checkpoint's files through hard links where they can.
        """
        return self._core.fork(str(ref), os.fsencode(directory))

    def export(
        self,
        ref: Ref,
        path: PathLike,
        *,
        only: str | Iterable[str] | None = None,
        dtype: Any = None,
        force: bool = False,
        max_shard_bytes: int | str | None = None,
    ) -> int:
        """Writes a checkpoint for other tools, and returns the number of bytes.

        `path` is a .pt or .safetensors file. Any other path is a folder, and gets what from_pretrained()
        opens. `dtype`, such as torch.bfloat16, casts the floats. `force` replaces what is there.
        """
        target = os.fsencode(path)
        if Path(path).suffix.lower() not in (".pt", ".pth", ".bin", ".ckpt", ".safetensors"):
            target += b"/"  # A pathlib.Path drops the slash that marks a folder.
        if isinstance(max_shard_bytes, str):
            max_shard_bytes = _core.parse_size(max_shard_bytes)
        name = None if dtype is None else str(dtype).removeprefix("torch.")
        return self._core.export(str(ref), target, names_of(only), name, bool(force), max_shard_bytes)

    def verify(self, ref: Ref | None = None) -> builtins.list[CheckpointInfo]:
        """Checks every byte of one checkpoint, or of all if `ref` is None, and records the results."""
        return self._core.verify(None if ref is None else str(ref))

    def prune(self, *, dry_run: bool = False, **overrides: Unpack[Retention]) -> PruneReport:
        """Deletes what the stored retention policy does not keep. `overrides` apply to this call only."""
        return self._core.prune(setting_texts(overrides), bool(dry_run))

    def rollback(self, ref: Ref, *, dry_run: bool = False) -> RollbackReport:
        """Verifies `ref`, and takes the checkpoints after it off the live line. It deletes nothing."""
        return self._core.rollback(str(ref), bool(dry_run))

    def rollback_before_spike(self, *, dry_run: bool = False) -> RollbackReport:
        """Rolls back to the last good checkpoint before the newest loss spike."""
        return self._core.rollback_before_spike(bool(dry_run))

    def undo_rollback(self, *, dry_run: bool = False) -> RollbackReport:
        return self._core.undo_rollback(bool(dry_run))

    def policy(self) -> dict[str, int | str]:
        return self._core.policy()

    def set_policy(self, **changes: Unpack[Retention]) -> dict[str, int | str]:
        """Changes the stored retention policy and returns it. A value of None removes that setting."""
        unset = [name for name, value in changes.items() if value is None]
        return self._core.set_policy(setting_texts(changes), unset)

    def pin(self, ref: Ref) -> CheckpointInfo:
        return self._core.pin(str(ref))

    def unpin(self, ref: Ref) -> CheckpointInfo:
        return self._core.unpin(str(ref))

    def record(self, ref: Ref, /, **metrics: SupportsFloat) -> CheckpointInfo:
        return self._core.record(str(ref), numbers_of(metrics))
