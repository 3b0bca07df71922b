"""ckpt.save and ckpt.load, which need no Manager."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, Unpack

from . import _core
from ._arguments import Retention, check_option_names, counts_of, mirror_settings, setting_texts
from ._encoding.config import encode_config
from ._encoding.encode import encode, has_state_dict
from ._encoding.scope import Scope
from ._store import Ref, Store
from ._training.metrics import StepMetrics
from ._types import CheckpointInfo, Counts, Error, PathLike, Progress


def save_request(
    at: Progress,
    loss: SupportsFloat | None,
    metrics: Mapping[str, SupportsFloat] | None,
    major: bool,
    config: Any,
    retention: Retention,
    mirror: Mapping[str, Any],
) -> tuple[Counts, bool, tuple[float | None, dict[str, float]], dict[str, Any]]:
    """Converts the options of ckpt.save and ckpt.dcp.StorageWriter to the extension's arguments."""
    return (
        counts_of(at),
        bool(major),
        StepMetrics(loss, dict(metrics or {}))(),
        {"retention": setting_texts(retention), "config": encode_config(config), **mirror},
    )


def _model_files_of(state: Mapping[str, Any]) -> dict[str, Any]:
    if not sys.modules.get("torch"):
        return {}
    from ._state.model_files import MODEL_FILES, ModelFiles

    files = ModelFiles(keeps_wrappers=True)
    for name, thing in state.items():
        files.add(name, thing)
    return {MODEL_FILES: files.capture()} if files.models else {}


def save(
    directory: PathLike,
    state: Mapping[str, Any],
    *,
    step: int,
    epoch: int = 0,
    batch_index: int = 0,
    loss: SupportsFloat | None = None,
    metrics: Mapping[str, SupportsFloat] | None = None,
    major: bool = False,
    config: Any = None,
    mirror: PathLike | None = None,
    mirror_timeout_seconds: float | None = None,
    **retention: Unpack[Retention],
) -> CheckpointInfo:
    """Adds a checkpoint to a run without a Manager, and prunes the run by its policy.

    The checkpoint is durable when this returns. Unlike a Manager, it saves neither the global random
    generators nor the place in the data, and with several ranks it saves only what the calling process gives
    it.

    Args:
        directory: The run's directory. It is created if needed.
        state: The parts by name, such as `{"model": model, "optimizer": optimizer}`. A part that has
            `state_dict()` and `load_state_dict()` is saved as its `state_dict()`.
        step: The number of finished optimizer steps.
        epoch: The epoch to go on with, counted from 0.
        batch_index: The batch of that epoch to go on with, counted from 0.
        loss: The loss to store.
        metrics: Other numbers to store, by name.
        major: If True, it is a major checkpoint, which is meant to stay.
        config: Your run's settings, to store in the checkpoint. It must hold no tensors.
        mirror: A directory or a URL such as `"s3://lab/gpt"` to copy the checkpoint to. The call waits for
            that. If the copy fails, it only warns, and the next call catches up.
        mirror_timeout_seconds: How long to wait for the mirror. The default is 600.
        **retention: Retention settings to write to the run's policy, such as `keep_last=3`. `Manager` lists
            them. Those that you don't name stay as they are.

    Returns:
        The new checkpoint's description.

    Raises:
        Error: With the code `busy` if a trainer has the run open, `invalid_state` if `step` is below the
            latest checkpoint's step, and `no_space` or `io` if the files can't be written.
    """
    check_option_names(save, retention)
    if not isinstance(state, Mapping) or not all(type(name) is str for name in state):
        raise Error(
            "invalid_argument",
            'the state must be a dict with string keys, such as {"model": model.state_dict()}',
        )
    parts = {name: it.state_dict() if has_state_dict(it) else it for name, it in state.items()}
    at, mirroring = Progress(step, epoch, batch_index), mirror_settings(mirror, mirror_timeout_seconds)
    tree = {name: encode(it, name, scope=Scope()) for name, it in parts.items()}
    return _core.save_once(
        os.fsencode(directory),
        tree | _model_files_of(state),
        *save_request(at, loss, metrics, major, config, retention, mirroring),
    )


def load(
    directory: PathLike, ref: Ref = "latest", *, only: str | Iterable[str] | None = None
) -> dict[str, Any]:
    """Reads one checkpoint's state onto the CPU. It is short for `Store.open()` and `Checkpoint.load()`.

    Args:
        directory: A run's directory, or anything else that `Store` opens, such as a mirror's URL, one
            checkpoint's folder, or another tool's file.
        ref: `"latest"`, `"best"`, a step or an id.
        only: The parts to read, such as `"model"`. Each may also be a dotted path such as `"model.head"`, or
            a pattern such as `"*.lora_*"`. Nothing else is read or downloaded. The default is all parts,
            without those that libckpt adds, such as the random state.

    Returns:
        The parts by name. A model or an optimizer is its `state_dict()`.

    Raises:
        Error: With the code `not_found` if there is no such run, checkpoint or part, and `damaged` if the
            checkpoint is damaged. Unlike `Manager.resume()`, it does not fall back to an earlier one.
    """
    with Store(directory).open(ref) as checkpoint:
        return checkpoint.load(only)
