"""ckpt.Store and ckpt.Checkpoint, which inspect and manage a run without training it."""

import builtins
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, SupportsFloat, Unpack

from . import _core
from ._arguments import Retention, names_of, numbers_of, setting_texts
from ._encoding.decode import Decoder, decode_without_tensors, entries_of
from ._encoding.scope import Scope
from ._types import CheckpointInfo, Error, PathLike, PruneReport, RollbackReport, Tagged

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
        if covering := [name for name in only if f"{path}.".startswith(f"{name}.")]:
            used.update(covering)
            selected[key] = value
        elif any(name.startswith(f"{path}.") for name in only):
            if inner := _select(entries_of(value) or {}, f"{path}.", only, used):
                selected[key] = inner
    return selected


def is_bookkeeping(value: Any) -> bool:
    """Whether this top-level entry was added by libckpt, such as the random state, and not by the user."""
    return isinstance(value, Tagged) and value.tag in (
        "python.rng",
        "libtorch.rng",
        "ckpt.imported",
        "ckpt.ranks",
    )


class Checkpoint:
    """An open checkpoint, from Store.open. No process deletes it until it is closed."""

    def __init__(self, core: _core.Checkpoint) -> None:
        self._core: _core.Checkpoint | None = core
        self.info: CheckpointInfo = core.info()
        self.config: Any = decode_without_tensors(core.config())

    def load(self, only: str | Iterable[str] | None = None) -> dict[str, Any]:
        """Loads the state onto the CPU.

        `only` names the parts to load, such as "model" or "model.head". The other parts are not read.
        An object is returned as a Tagged value unless its class was passed to add_safe_globals().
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
