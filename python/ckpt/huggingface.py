"""libckpt for Hugging Face's Trainer: ckpt.huggingface.attach(trainer, "runs/x", every=100)."""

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
from ._framework import HeldState, HostedRun, scalars_of
from ._types import Error, PathLike, logger

__all__ = ["attach"]

Trainer = TypeVar("Trainer")


class _Training:
    """One call of Trainer.train. The Trainer resumes as it would from a folder of its own."""

    def __init__(self, trainer: Any, run: HostedRun) -> None:
        self._trainer = trainer
        self._run = run
        self._scheduler = HeldState(lambda: trainer.lr_scheduler.state_dict())
        self._held = HeldState(self._capture)
        self._is_epoch_over = False
        self._fetches = 0
        self._epoch_rng: dict[str, Any] | None = None  # a sampler may shuffle by it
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
        """Returns the folder to tell the Trainer to resume from."""
        trainer, run = self._trainer, self._run
        trainer.create_optimizer()
        run.manager.track(model=trainer.model, optimizer=trainer.optimizer, scheduler=self._scheduler)
        if trainer.accelerator.scaler is not None:
            run.manager.track(scaler=trainer.accelerator.scaler)
        run.manager.track(trainer=self._held)
        run.resume(trainer.model, resume_options, "trainer")
        run.wrap(trainer, "_init_training_state", self._find_place)
        run.wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        run.wrap(trainer, "training_step", self._train_batch)
        run.wrap(trainer, "_evaluate", self._evaluate)
        run.wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        run.wrap(trainer, "_maybe_log_save_evaluate", self._finish_step)
        return None if self._held.restored is None else self._prepare_resume(self._held.restored)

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
        # Accelerate moves and casts the optimizer's state, and a new scheduler sets the learning rates.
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
        run.wrap(trainer, "_load_rng_state", lambda *_: run.rewind_generators())
        run.wrap(trainer, "get_batch_samples", self._fetch)
        for name in ("_load_from_checkpoint", "_load_scaler", "_load_callback_state"):
            run.wrap(trainer, name, lambda *_: None)
        folder = run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-"))
        Path(folder, TRAINER_STATE_NAME).write_text(saved["state"], encoding="utf-8")
        return folder

    # The Trainer works its place out from the step, which is wrong for a stream or another batch size.
    def _find_place(self, find: Callable[..., tuple[int, int]], *args: Any, **kwargs: Any) -> tuple[int, int]:
        at, (epoch, batch_index) = self._run.at, find(*args, **kwargs)
        if "batch_size" not in (self._held.restored or {}):  # new, or from a folder of the Trainer's own
            at.step, at.epoch, at.batch_index = self._trainer.state.global_step, epoch, batch_index
        elif self._trainer.args.ignore_data_skip:
            at.batch_index = 0
        at.batch_index -= at.batch_index % self._trainer.args.gradient_accumulation_steps
        return at.epoch, at.batch_index

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        if self._held.restored is not None and self._fetches == 0:
            self._check_workers()
            if self._epoch_rng is not None:
                rng.restore(self._epoch_rng)
                return control
            self._run.rewind_generators()
        self._epoch_rng = rng.capture()
        return control

    def _check_workers(self) -> None:
        loader = self._trainer.callback_handler.train_dataloader
        loader, epochs = getattr(loader, "base_dataloader", loader), self._run.manager._epochs
        if getattr(loader, "persistent_workers", False):
            epochs.warn_inexact("persistent workers draw a seed when they start anew")
        elif loaders.is_indexed(loader) and loader.num_workers and self._run.at.batch_index > 0:
            indices = list(range(min(len(loader), self._trainer._train_batch_size)))
            if not loaders.loads_repeatably(loader, indices):
                epochs.warn_inexact("the dataset or the collator draws at random in the workers")

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        # It would train one step before it looked.
        if trainer.state.global_step >= trainer.state.max_steps or self._has_stopped_early:
            trainer.control.should_training_stop = True
            return [], None
        self._fetches += 1
        if self._fetches != 2:  # the first also starts the loader
            return fetch(*args, **kwargs)
        before = rng.capture()
        batches = fetch(*args, **kwargs)
        if self._run.at.batch_index > 0 and rng.capture() != before:
            self._run.manager._epochs.warn_inexact(
                "the dataset or the collator draws from a global generator"
            )
        return batches

    def _train_batch(
        self, train: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loss = train(model, inputs, *args, **kwargs)
        self._run.note_batch(inputs, loss)
        self._run.at.batch_index += 1
        return loss

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metrics = evaluate(*args, **kwargs)
        if self._trainer.state.global_step != self._run.at.step:  # not the one at the start
            self._run.metrics = scalars_of(metrics)
        return metrics

    def _end_epoch(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_epoch_over = True
        return end(*args, **kwargs)

    # Called after each step and again after each epoch. The last step waits for that second call, so that
    # its checkpoint follows the epoch's evaluation.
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
            self._run.manager.close(at)  # before load_best_model_at_end replaces the weights


def attach(
    trainer: Trainer, directory: PathLike, *, resume: Mapping[str, Any] | None = None, **options: Any
) -> Trainer:
    """Gives trainer.train() libckpt's saves, retention, health guard and resume.

    `options` are those of ckpt.Manager; with no trigger among them it saves after each epoch. `resume` holds
    the options of Manager.resume. After a signal, train() raises SystemExit(ckpt.EXIT_PREEMPTED).
    """
    host: Any = trainer
    if host.model_init is not None or host.is_deepspeed_enabled or host.is_fsdp_enabled:
        raise Error(
            "unsupported", "a Trainer with model_init, DeepSpeed or FSDP builds its model inside train()"
        )
    original = host.train

    @functools.wraps(original)
    def train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = HostedRun(directory, options)
        with run.cleanup:
            folder = _Training(host, run).start(resume or {})
            output = original(folder or resume_from_checkpoint, *args, **kwargs)
            run.manager.close(run.at)
            return output

    host.train = train
    return trainer
