"""ckpt.save and ckpt.load, which need no Manager."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, Unpack

from . import _core
from ._arguments import Retention, counts_of, mirror_settings, setting_texts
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
    """Adds a checkpoint to the run in `directory`, and prunes by the run's policy.

    A part with state_dict() is saved as what that returns. The checkpoint is durable when this returns.
    With `mirror`, it also waits for the upload. If that fails it only warns, and the next call catches up.
    """
    if not isinstance(state, Mapping) or not all(type(name) is str for name in state):
        raise Error(
            "invalid_argument", 'the state must be a dict by names, such as {"model": model.state_dict()}'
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
    """Loads one checkpoint's state onto the CPU.

    `only` names the parts to load, such as "model". The other parts are not read, and if `directory` is a
    mirror's URL, not downloaded.
    """
    with Store(directory).open(ref) as checkpoint:
        return checkpoint.load(only)
