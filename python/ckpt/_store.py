"""ckpt.Store, which inspects and manages a run without training it."""

import builtins
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, SupportsFloat, Unpack

from . import _core
from ._arguments import Retention, names_of, numbers_of, setting_texts
from ._checkpoint import Checkpoint
from ._types import CheckpointInfo, PathLike, PruneReport, RollbackReport, RunSummary

Ref = int | str


class Store:
    """Inspects and manages a run without training it. To train the run, use `Manager`.

    Any number of processes may use a run's Store, also while its trainer is running. It needs no PyTorch
    until you load a tensor.

    Several methods take a `ref`, which names a checkpoint. It is `"latest"`, `"best"`, a step such as `100`,
    or an id such as `"step-00000100"`. If there is no such checkpoint, they raise an `Error` with the code
    `not_found`.

    Args:
        path: The run's directory, or its mirror's URL. It may also be one checkpoint's folder or file, which
            `"latest"` then means, or a file or folder that another tool wrote; see docs/other-tools.md.
        pattern: The names of another tool's files, such as `"ckpt_{step}.pth"`. You need it only if they are
            not recognized.

    Attributes:
        directory: The run's directory.

    Raises:
        Error: With the code `not_found` if `path` does not exist, or holds only unrelated files.
    """

    def __init__(self, path: PathLike, *, pattern: str = "") -> None:
        self._core = _core.Store(os.fsencode(path), pattern)
        self.directory: Path = self._core.directory()

    def list(self, all: bool = False) -> builtins.list[CheckpointInfo]:
        """Lists the checkpoints on the live line, which is the run's current history. It reads no tensors.

        Args:
            all: If True, list every checkpoint folder, including abandoned and incomplete ones.

        Returns:
            The checkpoints, oldest first.
        """
        return self._core.list(bool(all))

    def find(self, ref: Ref) -> CheckpointInfo:
        """Looks up one checkpoint, without reading its tensors.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.

        Returns:
            Its description.
        """
        return self._core.find(str(ref))

    def open(self, ref: Ref = "latest") -> Checkpoint:
        """Opens a checkpoint for reading, which keeps it from being pruned.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.

        Returns:
            The open checkpoint. Use it in a `with` block.

        Raises:
            Error: With the code `damaged` if it is found to be damaged, and `invalid_state` if it is
                incomplete.
        """
        return Checkpoint(self._core.open(str(ref)))

    @staticmethod
    def find_runs(root: PathLike) -> builtins.list[Path]:
        """Finds all runs at or below a folder, as `ckpt status` does. This is a static method.

        It follows no symbolic link, and warns of each folder that it can't read.

        Args:
            root: The folder to search.

        Returns:
            The runs' directories, sorted.

        Raises:
            Error: With the code `not_found` if `root` is not a directory.
        """
        return _core.find_runs(os.fsencode(root))

    def status(self, *, stall_timeout_seconds: float | None = None) -> RunSummary:
        """Reports how the run is doing, as `ckpt status` does. It writes nothing.

        Args:
            stall_timeout_seconds: A trainer counts as stalled once it has made no progress for this long. The
                default is 30 minutes.

        Returns:
            The run's state, step, size and problems.
        """
        return self._core.summary(None if stall_timeout_seconds is None else math.ceil(stall_timeout_seconds))

    def follow(self, *, after: int | None = None, wait_seconds: float = 0) -> Iterator[Checkpoint]:
        """Iterates over the run's checkpoints as they are saved, for example to evaluate each one.

        The iteration ends when the trainer has finished, stopped or crashed. A warning names any checkpoint
        that was pruned before its turn. After a rollback, a step may come twice.

        Args:
            after: Begin with the first checkpoint after this step. By default it begins with the latest.
            wait_seconds: How long to wait for a new trainer after one has stopped or crashed. Under
                `ckpt run`, it waits for the restart in any case.

        Yields:
            Each checkpoint, oldest first. It stays open until you ask for the next one.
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
        """Starts a new run from one of this run's checkpoints, and leaves this run as it is.

        A trainer on the new run resumes just as it would here. The checkpoint is verified first, and the two
        runs share its files through hard links where they can. The new run gets this one's policy, but not
        its mirror, pins or event log.

        Args:
            ref: The checkpoint to start from, as `"latest"`, `"best"`, a step or an id.
            directory: The new run's directory. It must have no checkpoints.

        Returns:
            The new run's copy of the checkpoint.

        Raises:
            Error: With the code `invalid_state` if `directory` is a run already, and `damaged` if the
                checkpoint is damaged.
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
        """Writes a checkpoint in a format that other tools read.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.
            path: Where to write. A name that ends in `.safetensors` gives such a file, and one that ends in
                `.pt`, `.pth`, `.bin` or `.ckpt` gives a file for `torch.load()`. Any other name gives a
                folder with one model, for `from_pretrained()`.
            only: The parts to export, such as `"model"`. Each may also be a dotted path such as
                `"model.head"`, or a pattern such as `"*.lora_*"`. By default a file gets all parts, and a
                folder gets the model.
            dtype: The type to cast floating-point tensors to, such as `torch.bfloat16` or `"bf16"`. By
                default they keep theirs.
            force: If True, replace a file or a model that is already at `path`.
            max_shard_bytes: The size at which a folder's weights are split into several files, in bytes or as
                text such as `"2GB"`. The default is 5 GB.

        Returns:
            The number of bytes that were written.

        Raises:
            Error: With the code `invalid_state` if there is something to replace and `force` is False,
                `not_found` if a name in `only` matches nothing, and `unsupported` if the format can't hold a
                tensor.
        """
        if isinstance(max_shard_bytes, str):
            max_shard_bytes = _core.parse_size(max_shard_bytes)
        target, name = os.fsencode(path), None if dtype is None else str(dtype)
        return self._core.export(str(ref), target, names_of(only), name, bool(force), max_shard_bytes)

    def verify(self, ref: Ref | None = None) -> builtins.list[CheckpointInfo]:
        """Reads every byte of the checkpoints and compares the checksums.

        Damage raises no error. It shows in the result, and is recorded in the run, so that a prune never
        relies on a damaged checkpoint.

        Args:
            ref: The checkpoint to verify, as `"latest"`, `"best"`, a step or an id. The default is all.

        Returns:
            The checkpoints, with the outcome in `status` and `problem`. If `ref` is damaged, it is followed
            by the checkpoints that share a bad file with it.
        """
        return self._core.verify(None if ref is None else str(ref))

    def prune(self, *, dry_run: bool = False, **overrides: Unpack[Retention]) -> PruneReport:
        """Deletes the checkpoints that the run's policy does not keep.

        Args:
            dry_run: If True, only report what would be deleted.
            **overrides: Retention settings for this call only, such as `keep_last=2`. `Manager` lists them.

        Returns:
            The decision for each checkpoint. What could not be read or deleted is in its `errors`.

        Raises:
            Error: With the code `invalid_argument` for an unknown setting or a bad value.
        """
        return self._core.prune(setting_texts(overrides), bool(dry_run))

    def rollback(self, ref: Ref, *, dry_run: bool = False) -> RollbackReport:
        """Makes the run resume from an earlier checkpoint, after verifying it.

        The later checkpoints are abandoned. They stay on disk for the policy's `keep_abandoned_for`, by
        default a week, or less if `max_bytes` needs the room. While they are there, `undo_rollback()` brings
        them back.

        Args:
            ref: The checkpoint to go back to, as `"latest"`, `"best"`, a step or an id.
            dry_run: If True, only report what would change.

        Returns:
            The new latest checkpoint, and those that were abandoned.

        Raises:
            Error: With the code `busy` if a trainer has the run open, and `damaged` if the checkpoint is
                damaged.
        """
        return self._core.rollback(str(ref), bool(dry_run))

    def rollback_before_spike(self, *, dry_run: bool = False) -> RollbackReport:
        """Rolls the run back to the last good checkpoint before its newest loss spike.

        Args:
            dry_run: If True, only report what would change.

        Returns:
            The new latest checkpoint, why it was chosen, and those that were abandoned.

        Raises:
            Error: With the code `not_found` if no spike is on record or no good checkpoint comes before it,
                and `busy` if a trainer has the run open.
        """
        return self._core.rollback_before_spike(bool(dry_run))

    def undo_rollback(self, *, dry_run: bool = False) -> RollbackReport:
        """Takes back the last rollback or rewind, so that the checkpoints that it abandoned are live again.

        Args:
            dry_run: If True, only report what would change.

        Returns:
            The new latest checkpoint, those that are live again, and any that were saved since the rollback
            and are now abandoned.

        Raises:
            Error: With the code `invalid_state` if there is no rollback to undo, `not_found` if the abandoned
                checkpoints have been deleted, and `busy` if a trainer has the run open.
        """
        return self._core.undo_rollback(bool(dry_run))

    def policy(self) -> dict[str, int | str]:
        """Reads the run's policy from its `ckpt.toml`.

        Returns:
            The retention settings that are set, by name. A count is an int, and any other value is text, such
            as `"1h"` or `"1 GiB"`.

        Raises:
            Error: With the code `invalid_argument` if the file has an unknown setting or a bad value.
        """
        return self._core.policy()

    def set_policy(self, **changes: Unpack[Retention]) -> dict[str, int | str]:
        """Changes the policy in the run's `ckpt.toml`. A running trainer takes it up at its next save.

        Args:
            **changes: The retention settings to change, such as `keep_last=5`. `Manager` lists them. A value
                of None removes that setting.

        Returns:
            The whole new policy, as `policy()` returns it.

        Raises:
            Error: With the code `invalid_argument` for an unknown setting or a bad value.
        """
        unset = [name for name, value in changes.items() if value is None]
        return self._core.set_policy(setting_texts(changes), unset)

    def pin(self, ref: Ref) -> CheckpointInfo:
        """Pins a checkpoint, so that it is never pruned.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.

        Returns:
            The checkpoint's new description.

        Raises:
            Error: With the code `invalid_state` if the checkpoint is incomplete, or was copied in.
        """
        return self._core.pin(str(ref))

    def unpin(self, ref: Ref) -> CheckpointInfo:
        """Removes a checkpoint's pin, so that the policy applies to it again.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.

        Returns:
            The checkpoint's new description.
        """
        return self._core.unpin(str(ref))

    def record(self, ref: Ref, /, **metrics: SupportsFloat) -> CheckpointInfo:
        """Attaches metrics to a checkpoint that is already saved, such as the results of a later evaluation.

        Args:
            ref: `"latest"`, `"best"`, a step or an id.
            **metrics: The numbers by name, as in `val_loss=0.31`. The policy's `best_metric` can name one.

        Returns:
            The checkpoint's new description.

        Raises:
            Error: With the code `invalid_argument` if a value is not one number, and `invalid_state` if the
                checkpoint is incomplete.
        """
        return self._core.record(str(ref), numbers_of(metrics))
