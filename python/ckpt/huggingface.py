"""The adapter for Hugging Face's Trainer: ckpt.huggingface.attach(trainer, "runs/x", every=100)."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from ._data import loaders, rng
from ._framework import DeferredState, FrameworkRun, scalars_of
from ._types import Error, PathLike, logger

__all__ = ["attach"]

Trainer = TypeVar("Trainer")


class _TrainCall:
    """The patches and state for one call of Trainer.train().

    To resume, the Trainer gets a temporary folder that holds only its state file, and resumes as usual.
    The methods that would load the rest from that folder are patched to use what libckpt restored.
    """

    def __init__(self, trainer: Any, run: FrameworkRun) -> None:
        self._trainer = trainer
        self._run = run
        self._scheduler = DeferredState(lambda: trainer.lr_scheduler.state_dict())
        self._loop_state = DeferredState(self._capture)
        self._is_epoch_over = False
        self._fetches = 0
        # The global generators at the start of this epoch. A sampler may have shuffled with them.
        self._epoch_rng: dict[str, Any] | None = None
        self._has_stopped_early = False

    def _stateful_callbacks(self) -> list[Any]:
        return [it for it in self._trainer.callback_handler.callbacks if isinstance(it, ExportableState)]

    def _capture(self) -> dict[str, Any]:
        self._trainer.store_flos()
        return {
            "epoch_rng": self._epoch_rng,
            "batch_size": self._trainer._train_batch_size,
            "state": json.dumps(dataclasses.asdict(self._trainer.state)),
            "callbacks": json.dumps([(type(it).__name__, it.state()) for it in self._stateful_callbacks()]),
        }

    def start(self, resume_options: Mapping[str, Any]) -> str | None:
        """Resumes the run and patches the Trainer. Returns the folder that it should resume from, if any."""
        trainer, run = self._trainer, self._run
        trainer.create_optimizer()
        run.manager.track(model=trainer.model, optimizer=trainer.optimizer, scheduler=self._scheduler)
        if trainer.accelerator.scaler is not None:
            run.manager.track(scaler=trainer.accelerator.scaler)
        run.manager.track(trainer=self._loop_state)
        run.resume(trainer.model, resume_options, "trainer")
        run.wrap(trainer, "_init_training_state", self._find_position)
        run.wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        run.wrap(trainer, "training_step", self._train_batch)
        run.wrap(trainer, "_evaluate", self._evaluate)
        run.wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        run.wrap(trainer, "_maybe_log_save_evaluate", self._finish_step)
        return None if self._loop_state.restored is None else self._prepare_resume(self._loop_state.restored)

    def _prepare_resume(self, saved: dict[str, Any]) -> str:
        trainer, run = self._trainer, self._run
        states = json.loads(saved.get("callbacks", "[]"))
        for callback in self._stateful_callbacks():
            if found := next((it for it in states if it[0] == type(callback).__name__), None):
                states.remove(found)
                vars(callback).update(found[1].get("attributes", {}))
            patience = getattr(callback, "early_stopping_patience", None)
            if patience is not None and callback.early_stopping_patience_counter >= max(patience, 1):
                self._has_stopped_early = True
                logger.warning("this run has stopped early; to train on, roll it back")
        self._epoch_rng = saved.get("epoch_rng") if run.at.batch_index > 0 else None
        if saved.get("batch_size", trainer._train_batch_size) != trainer._train_batch_size:
            run.at.batch_index = run.at.batch_index * saved["batch_size"] // trainer._train_batch_size
            logger.warning(
                "the batch size was %d and is now %d: the place in the data is kept, but the Trainer "
                "counts its last step and its schedule as if it had always been so; set max_steps",
                *(saved["batch_size"], trainer._train_batch_size),
            )
        # During set-up, Accelerate moves and casts the optimizer's state, and the new scheduler overwrites
        # the learning rates. So the restored values are kept here and put back afterwards.
        optimizer = trainer.optimizer
        groups = [dict(group) for group in optimizer.param_groups]
        state = {parameter: dict(it) for parameter, it in optimizer.state.items()}

        def load_optimizer_and_scheduler(*_: Any) -> None:
            if self._scheduler.restored is not None:
                trainer.lr_scheduler.load_state_dict(self._scheduler.restored)
                for group, options in zip(optimizer.param_groups, groups, strict=True):
                    group.update(options)
            optimizer.state.update(state)

        run.wrap(trainer, "_load_optimizer_and_scheduler", load_optimizer_and_scheduler)
        run.wrap(trainer, "_load_rng_state", lambda *_: run.restore_resumed_rng())
        run.wrap(trainer, "get_batch_samples", self._fetch)
        for name in ("_load_from_checkpoint", "_load_scaler", "_load_callback_state"):
            run.wrap(trainer, name, lambda *_: None)
        folder = run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-"))
        Path(folder, TRAINER_STATE_NAME).write_text(saved["state"], encoding="utf-8")
        return folder

    # The Trainer derives its epoch and batch from the step count. That is wrong for a stream, and after a
    # change of batch size, so the saved position is used where there is one.
    def _find_position(
        self, find: Callable[..., tuple[int, int]], *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        at, (epoch, batch_index) = self._run.at, find(*args, **kwargs)
        if "batch_size" not in (self._loop_state.restored or {}):
            # The run is new, or it continues from a checkpoint that the Trainer wrote itself.
            at.step, at.epoch, at.batch_index = self._trainer.state.global_step, epoch, batch_index
        elif self._trainer.args.ignore_data_skip:
            at.batch_index = 0
        at.batch_index -= at.batch_index % self._trainer.args.gradient_accumulation_steps
        return at.epoch, at.batch_index

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        if self._loop_state.restored is not None and self._fetches == 0:
            self._check_workers()
            if self._epoch_rng is not None:
                rng.restore(self._epoch_rng)
                return control
            self._run.restore_resumed_rng()
        self._epoch_rng = rng.capture()
        return control

    def _check_workers(self) -> None:
        """Warns if the loader's workers keep the resumed run from being exact."""
        loader = self._trainer.callback_handler.train_dataloader
        loader, data_order = getattr(loader, "base_dataloader", loader), self._run.manager._data_order
        if getattr(loader, "persistent_workers", False):
            data_order.warn_inexact("persistent workers draw a seed when they start anew")
        elif loaders.is_map_style(loader) and loader.num_workers and self._run.at.batch_index > 0:
            indices = list(range(min(len(loader), self._trainer._train_batch_size)))
            if not loaders.loads_repeatably(loader, indices):
                data_order.warn_inexact("the dataset or the collator draws at random in the workers")

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        # The Trainer would train one more step before it noticed that the resumed run is already over.
        if trainer.state.global_step >= trainer.state.max_steps or self._has_stopped_early:
            trainer.control.should_training_stop = True
            return [], None
        self._fetches += 1
        # Only the second fetch is checked for random draws. The first also starts the loader, which draws.
        if self._fetches != 2:
            return fetch(*args, **kwargs)
        before = rng.capture()
        batches = fetch(*args, **kwargs)
        if self._run.at.batch_index > 0 and rng.capture() != before:
            self._run.manager._data_order.warn_inexact(
                "the dataset or the collator draws from a global generator"
            )
        return batches

    def _train_batch(
        self, train: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loss = train(model, inputs, *args, **kwargs)
        self._run.record_batch(inputs, loss)
        self._run.at.batch_index += 1
        return loss

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metrics = evaluate(*args, **kwargs)
        # An evaluation before the first step belongs to no new checkpoint, so its metrics are ignored.
        if self._trainer.state.global_step != self._run.at.step:
            self._run.metrics = scalars_of(metrics)
        return metrics

    def _end_epoch(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_epoch_over = True
        return end(*args, **kwargs)

    # The Trainer calls this after each step, and again after each epoch. An epoch's last step is reported
    # only in that second call, so that its checkpoint is saved after the epoch's evaluation.
    def _finish_step(self, finish: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        finish(*args, **kwargs)
        state, control, at = self._trainer.state, self._trainer.control, self._run.at
        is_epoch_over, self._is_epoch_over = self._is_epoch_over, False
        is_whole_epoch = float(state.epoch or 0).is_integer()
        if not is_epoch_over and (
            is_whole_epoch or control.should_epoch_stop or control.should_training_stop
        ):
            return
        if is_epoch_over and at.batch_index > 0 and (is_whole_epoch or not control.should_training_stop):
            at.next_epoch()
        self._run.finish_step(state.global_step)
        if is_epoch_over and control.should_training_stop:
            # Save now, before load_best_model_at_end replaces the weights.
            self._run.close()


def attach(
    trainer: Trainer, directory: PathLike, *, resume: Mapping[str, Any] | None = None, **options: Any
) -> Trainer:
    """Adds libckpt's saves, retention, health guard and resume to trainer.train(). Returns `trainer`.

    `options` are those of ckpt.Manager. If none of them says when to save, it saves after each epoch.
    `resume` holds the options of Manager.resume. After a preemption signal, train() raises
    SystemExit(ckpt.EXIT_PREEMPTED).
    """
    patched: Any = trainer
    if patched.model_init is not None or patched.is_deepspeed_enabled or patched.is_fsdp_enabled:
        raise Error(
            "unsupported", "a Trainer with model_init, DeepSpeed or FSDP builds its model inside train()"
        )
    original = patched.train

    @functools.wraps(original)
    def train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = FrameworkRun(directory, options)
        with run.cleanup:
            folder = _TrainCall(patched, run).start(resume or {})
            output = original(folder or resume_from_checkpoint, *args, **kwargs)
            run.close()
            return output

    patched.train = train
    return trainer
