"""Saves and resumes a run that Lightning trains.

Import it with `import ckpt.lightning`. It needs Lightning 2.4 or later, as `lightning` or as
`pytorch_lightning`. Examples and limits are in docs/frameworks.md.
"""

import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _framework, _lightning_fit, _types, _versions

__all__ = ["Checkpoints"]


def _base_classes() -> tuple[type, ...]:
    """Returns the Checkpoint class under each of Lightning's package names that is installed.

    A Trainer recognizes only its own package's classes, and the program may not have imported that yet.
    """
    classes, errors = [], []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            classes.append(importlib.import_module(f"{package}.callbacks").Checkpoint)
        except Exception as error:  # A broken package must not stop a program that uses the other one.
            errors.append(error)
    if not classes:
        raise ImportError("ckpt.lightning needs lightning or pytorch_lightning, 2.4 or later") from errors[0]
    return tuple(dict.fromkeys(classes))


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Checkpoint as _Checkpoint
else:
    _Checkpoint = type("Checkpoint", _base_classes(), {})


class Checkpoints(_Checkpoint):
    """A callback that adds libckpt's saves, retention, health guard and resume to `Trainer.fit()`.

    Pass it in the Trainer's `callbacks`, where it replaces `ModelCheckpoint`. `fit()` then resumes by itself.
    After a preemption signal, or when a rewind is due, `fit()` raises `SystemExit(ckpt.EXIT_PREEMPTED)`, and
    the next start goes on.

    With several ranks it needs DDP or `ModelParallelStrategy`. Under any other strategy, `fit()` raises a
    `ckpt.Error` with the code `unsupported`.

    Args:
        directory: The run's directory. It is created if needed.
        resume: Arguments for `ckpt.Manager.resume()`, such as `{"keep_new_options": True}`.
        **options: Arguments for `ckpt.Manager`, such as `every=100` and `keep_last=3`. If none of them says
            when to save, it saves after each epoch.
    """

    def __init__(
        self, directory: _types.PathLike, *, resume: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self._directory = directory
        self._options = options
        self._resume_options = resume or {}
        self._fit: _lightning_fit.FitCall | None = None
        # Trainer.test() reads this attribute. When it is empty, Lightning tells the user to pass a model.
        self.best_model_path = ""

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        package = type(trainer.fit_loop).__module__.partition(".")[0]
        _versions.require_version("Lightning", sys.modules[package].__version__)
        name = type(trainer.strategy).__name__
        if (
            trainer.world_size > 1
            and not name.startswith("DDP")
            and not _lightning_fit.is_model_parallel(trainer.strategy)
        ):
            raise _types.Error(
                "unsupported",
                f"libckpt can't save under {name}; use DDP, or ModelParallelStrategy to shard the model",
            )
        if not trainer.fast_dev_run:
            self._fit = _lightning_fit.FitCall(
                trainer, _framework.FrameworkRun(self._directory, self._options)
            )
            self._fit.start(self._resume_options)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.run.record_batch(
                batch, outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            )

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.collect_metrics(is_validation=True)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.close()
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.run.manager._record_failure(exception)
        self._release()

    def _release(self) -> None:
        if self._fit:
            self._fit.run.cleanup.close()
        self._fit = None
