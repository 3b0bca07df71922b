"""Saves and resumes a run that Hugging Face's `Trainer` trains.

Import it with `import ckpt.huggingface`. It needs Transformers 4.57 or later. Examples and limits are in
docs/frameworks.md.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from . import _framework, _huggingface_train, _types, _versions

__all__ = ["attach"]

_Trainer = TypeVar("_Trainer")


def attach(
    trainer: _Trainer, directory: _types.PathLike, *, resume: Mapping[str, Any] | None = None, **options: Any
) -> _Trainer:
    """Adds libckpt's saves, retention, health guard and resume to `trainer.train()`.

    `train()` then resumes by itself. After a preemption signal, or when a rewind is due, it raises
    `SystemExit(ckpt.EXIT_PREEMPTED)`, and the next start goes on. Set `save_strategy="no"` unless you want
    the Trainer's own checkpoints too.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass. It is changed in place.
        directory: The run's directory. It is created if needed.
        resume: Arguments for `ckpt.Manager.resume()`, such as `{"keep_new_options": True}`.
        **options: Arguments for `ckpt.Manager`, such as `every=100` and `keep_last=3`. If none of them says
            when to save, it saves after each epoch.

    Returns:
        The same `trainer`.

    Raises:
        Error: With the code `unsupported` if the Trainer uses DeepSpeed, FSDP1 or `model_init`, or if
            Transformers is too old.
    """
    _versions.require_version("Transformers", sys.modules["transformers"].__version__)
    patched: Any = trainer
    if patched.model_init is not None or patched.is_deepspeed_enabled:
        raise _types.Error(
            "unsupported",
            "libckpt can't save a Trainer with model_init or DeepSpeed, which builds its model inside "
            "train(); pass a model to the Trainer, and shard it with FSDP2 if needed",
        )
    if patched.is_fsdp_enabled and getattr(patched.accelerator.state.fsdp_plugin, "fsdp_version", 1) != 2:
        raise _types.Error(
            "unsupported", "libckpt can't save a Trainer's FSDP1 model; set the FSDP version to 2"
        )
    original = patched.train

    @functools.wraps(original)
    def train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = _framework.FrameworkRun(directory, options)
        with run.cleanup:
            folder = _huggingface_train.TrainCall(patched, run, resume or {}).start(resume_from_checkpoint)
            output = original(folder, *args, **kwargs)
            run.close()
            return output

    patched.train = train
    return trainer
