"""Saves and resumes one call of train() of Hugging Face's Trainer, by patching its methods."""

import dataclasses
import json
import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import trainer_callback

from ._data import loaders, rng
from ._framework import DeferredState, FrameworkRun, scalars_of, warn_of_early_stop
from ._types import Error, logger

# The Trainer's methods that read a checkpoint's folder.
_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_callback_state",
    "_load_rng_state",
)


def _reshard(model: Any) -> None:
    """Puts FSDP2's shards back in place of the whole parameters that an evaluation has left behind."""
    for module in model.modules():
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()


def _callback_states(saved: Mapping[str, Any]) -> list[Any]:
    """Returns pairs of a callback's class name and its state."""
    if "callbacks" in saved:
        return list(json.loads(saved["callbacks"]))
    own = json.loads(saved["state"]).get("stateful_callbacks") or {}  # The checkpoint was imported.
    return [(name, it) for name, all_ in own.items() for it in (all_ if isinstance(all_, list) else [all_])]


class TrainCall:
    """The patches and state for one call of Trainer.train().

    To resume, the Trainer gets a temporary folder that holds only its state file, and resumes as usual. Its
    methods that would load the rest from that folder are switched off, since libckpt has restored it.
    """

    def __init__(self, trainer: Any, run: FrameworkRun, resume_options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._run = run
        self._resume_options = resume_options
        self._scheduler = DeferredState(lambda: trainer.lr_scheduler.state_dict())
        self._loop_state = DeferredState(self._capture)
        self._state_file: Path | None = None
        self._resumed_at = dataclasses.replace(run.at)
        self._optimizer: Any = None  # It is set when the run has resumed.
        self._optimizer_groups: list[dict[str, Any]] = []
        self._optimizer_state: dict[Any, Any] = {}
        self._steps_per_epoch = 1
        # How far the step count is ahead of what the place in the data implies, after a change of batch size.
        self._extra_steps = 0
        self._is_epoch_over = False
        self._fetches = 0
        # The global generators at the start of this epoch. A sampler may have shuffled with them.
        self._epoch_rng: dict[str, Any] | None = None
        self._has_stopped_early = False
        self._epochs = -1  # It is set when the run has resumed.
        self._first_batch = 0
        # The number of this epoch's batches that have been left out. The Trainer has not counted them.
        self._dropped = 0

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [it for it in callbacks if isinstance(it, trainer_callback.ExportableState)]

    def _replicas(self) -> int:
        """Returns how many batches the ranks train on at once."""
        trainer, args = self._trainer, self._trainer.args
        if args.accelerator_config.split_batches:
            return 1
        per_rank = trainer._train_batch_size * args.gradient_accumulation_steps
        return int(trainer.get_total_train_batch_size(args) // per_rank)

    def _capture(self) -> dict[str, Any]:
        self._trainer.store_flos()
        return {
            "epoch_rng": self._epoch_rng,
            "batch_size": self._trainer._train_batch_size,
            "replicas": self._replicas(),
            "accumulation": self._trainer.args.gradient_accumulation_steps,
            "extra_steps": self._extra_steps,
            "state": json.dumps(dataclasses.asdict(self._trainer.state)),
            "callbacks": json.dumps([(type(it).__name__, it.state()) for it in self._stateful_callbacks()]),
        }

    def start(self, own_checkpoint: Any) -> Any:
        """Patches the Trainer, and returns what it should resume from: our folder, or `own_checkpoint`."""
        trainer, run = self._trainer, self._run
        run.wrap(trainer, "set_initial_training_values", self._plan)
        run.wrap(trainer.callback_handler, "on_train_begin", self._begin_training)
        run.wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        run.wrap(trainer, "get_batch_samples", self._fetch_past_window)
        run.wrap(trainer.callback_handler, "on_step_end", self._end_step)
        run.wrap(trainer, "training_step", self._train_batch)
        run.wrap(trainer, "evaluate", self._evaluate)
        run.wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        run.wrap(trainer, "_maybe_log_save_evaluate", self._finish_step)
        if trainer.is_fsdp_enabled:
            # The shards to restore don't exist until train() has begun, so _plan() resumes.
            if run.latest() is None:
                return own_checkpoint
        else:
            self._resume()
            if self._loop_state.restored is None:
                return own_checkpoint
        for name in _LOADERS:
            if hasattr(trainer, name):
                run.wrap(trainer, name, lambda *_, **__: None)
        folder = run.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-"))
        self._state_file = Path(folder, transformers.trainer.TRAINER_STATE_NAME)
        # From this first version, train() reads only the batch size that auto_find_batch_size had found.
        saved = self._loop_state.restored if trainer.args.auto_find_batch_size else None
        self._state_file.write_text(saved["state"] if saved else "{}", encoding="utf-8")
        return folder

    def _shard(self) -> None:
        """Shards the model and its optimizer now, with the call that the Trainer is about to make."""
        trainer = self._trainer
        prepared = trainer.accelerator.prepare(trainer.model, trainer.optimizer)
        trainer.optimizer = prepared[1]

        def prepare_once(prepare: Callable[..., Any], *things: Any, **kwargs: Any) -> Any:
            return prepared if len(things) == 2 and things[1] is prepared[1] else prepare(*things, **kwargs)

        self._run.wrap(trainer.accelerator, "prepare", prepare_once)

    def _resume(self) -> None:
        trainer, run = self._trainer, self._run
        _reshard(trainer.model)
        trainer.create_optimizer()
        # A subclass's method might make another optimizer when the Trainer calls it again.
        run.wrap(trainer, "create_optimizer", lambda *_, **__: trainer.optimizer)
        optimizer = self._optimizer = trainer.optimizer
        if trainer.is_fsdp_enabled:
            self._shard()
        run.track(model=trainer.model, optimizer=optimizer, scheduler=self._scheduler)
        if trainer.accelerator.scaler is not None:
            run.track(scaler=trainer.accelerator.scaler)
        run.track(trainer=self._loop_state)
        run.resume(trainer.model, self._resume_options, "trainer")
        if run.imported is not None:  # The import had no trainer_state.json, so only the step is known.
            self._loop_state.restored = {"state": json.dumps({"global_step": run.at.step})}
        if (saved := self._loop_state.restored) is None:
            return
        self._resumed_at = dataclasses.replace(run.at)
        self._restore_callbacks(_callback_states(saved))
        self._epoch_rng = saved.get("epoch_rng") if run.at.batch_index > 0 else None
        # During set-up, Accelerate moves and casts the optimizer's state, and the new scheduler overwrites
        # the learning rates. So the restored values are kept here and put back afterwards.
        self._optimizer_groups = [dict(group) for group in optimizer.param_groups]
        self._optimizer_state = {parameter: dict(it) for parameter, it in optimizer.state.items()}
        run.wrap(transformers.trainer, "skip_first_batches", self._skip_batches)

    def _restore_callbacks(self, states: list[Any]) -> None:
        for callback in self._stateful_callbacks():
            if found := next((it for it in states if it[0] == type(callback).__name__), None):
                states.remove(found)
                vars(callback).update(found[1].get("attributes", {}))
            patience = getattr(callback, "early_stopping_patience", None)
            if patience is not None and callback.early_stopping_patience_counter >= max(patience, 1):
                self._has_stopped_early = True
                warn_of_early_stop()

    def _plan(self, plan: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Writes the state file, once the Trainer has counted the steps of an epoch and of the whole run."""
        epochs, self._steps_per_epoch, *others, max_steps = plan(*args, **kwargs)
        if self._optimizer is None:
            self._resume()
        skipped_steps = self._run.manager._core.skipped_steps()
        if epochs == sys.maxsize:  # That value stands for a stream of unknown length.
            self._steps_per_epoch += skipped_steps
        saved = self._loop_state.restored
        if saved is None:
            if self._state_file:
                self._state_file.unlink(missing_ok=True)
            return epochs, self._steps_per_epoch, *others, max_steps
        if self._state_file is None:
            raise Error("invalid_state", "the run's directory changed while the job started; start it again")
        state = json.loads(saved["state"])
        has_changed = self._find_position(saved, state["global_step"])
        if self._trainer.args.max_steps <= 0:
            max_steps += self._extra_steps
        elif epochs != sys.maxsize:
            epochs = math.ceil((max_steps - self._extra_steps + skipped_steps) / self._steps_per_epoch)
        self._epochs = epochs
        if has_changed:
            logger.warning(
                "the number of samples per step differs from the saved run's. The place in the data is kept, "
                "and the run and its learning rate schedule now end at step %d",
                max_steps,
            )
        # The Trainer derives its epoch and batch from the step count. That is wrong for a stream, and after a
        # change of batch size. So it reads the count that leads to our position, until training begins.
        state |= {"global_step": self._implied_step(), "train_batch_size": self._trainer._train_batch_size}
        self._state_file.write_text(json.dumps(state), encoding="utf-8")
        return epochs, self._steps_per_epoch, *others, max_steps

    def _implied_step(self) -> int:
        at, accumulation = self._run.at, int(self._trainer.args.gradient_accumulation_steps)
        return at.epoch * self._steps_per_epoch + at.batch_index // accumulation

    def _take_position_from(self, step: int) -> None:
        at = self._run.at
        at.step, at.epoch = step, step // self._steps_per_epoch
        at.batch_index = step % self._steps_per_epoch * self._trainer.args.gradient_accumulation_steps

    def _find_position(self, saved: Mapping[str, Any], step: int) -> bool:
        """Sets the position for the present batch size and ranks. Returns whether a step's size changed."""
        trainer, at, has_changed = self._trainer, self._run.at, False
        if "batch_size" in saved:
            accumulation = trainer.args.gradient_accumulation_steps
            before = saved["batch_size"] * saved.get("replicas", self._replicas())
            now = trainer._train_batch_size * self._replicas()
            has_changed = before * saved.get("accumulation", accumulation) != now * accumulation
            steps, rest = divmod(self._resumed_at.batch_index * before, now * accumulation)
            if rest and not has_changed:  # A stream ran out within the last step.
                steps += 1
            at.epoch = self._resumed_at.epoch
            at.batch_index = min(steps, self._steps_per_epoch - 1) * accumulation
            self._extra_steps = step - self._implied_step() if has_changed else saved.get("extra_steps", 0)
        else:  # The checkpoint was imported.
            self._take_position_from(step)
        if trainer.args.ignore_data_skip:
            at.batch_index = 0
        return has_changed

    def _begin_training(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, at = self._trainer, self._run.at
        if trainer.optimizer.param_groups is not self._optimizer.param_groups:
            raise Error(
                "unsupported",
                "train() has replaced the optimizer that libckpt saves; make yours in create_optimizer(), "
                "or pass it to the Trainer as `optimizers`",
            )
        if not trainer.args.accelerator_config.split_batches:
            self._run.replicas = self._replicas()
        if self._loop_state.restored is None:
            # The run is new, or it continues from a checkpoint that the Trainer has loaded itself.
            self._take_position_from(trainer.state.global_step)
            at.batch_index = 0 if trainer.args.ignore_data_skip else at.batch_index
            return begin(*args, **kwargs)
        trainer.state.global_step = at.step
        # The Trainer has copied the count from the state file, to take the mean of the loss since then.
        trainer._globalstep_last_logged = trainer._initial_global_step = at.step
        if self._scheduler.restored is not None:
            trainer.lr_scheduler.load_state_dict(self._scheduler.restored)
            for group, options in zip(trainer.optimizer.param_groups, self._optimizer_groups, strict=True):
                group.update(options)
        trainer.optimizer.state.update(self._optimizer_state)
        return begin(*args, **kwargs)

    # Older versions of Accelerate return a loader that has forgotten its epoch, and shuffles as in the first.
    def _skip_batches(self, skip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = skip(*args, **kwargs)
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(self._run.at.epoch)
        return loader

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = begin(*args, **kwargs)
        self._first_batch, self._dropped = self._run.at.batch_index, 0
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
            data_order.warn_inexact("the loader's persistent workers get new seeds when they are restarted")
        elif loaders.is_map_style(loader) and loader.num_workers and self._run.at.batch_index > 0:
            indices = list(range(min(len(loader), self._trainer._train_batch_size)))
            if not loaders.loads_repeatably(loader, indices):
                data_order.warn_inexact("the dataset or the collator draws at random in the workers")

    def _fetch_past_window(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        while (batches := self._fetch(fetch, *args, **kwargs))[0] and self._run.is_in_window():
            self._run.drop_batches(len(batches[0]))
            self._dropped += len(batches[0])
        return batches

    def _end_step(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, at = self._trainer, self._run.at
        if self._dropped and self._epochs != sys.maxsize:
            trainer.state.epoch = at.epoch + at.batch_index / len(trainer.callback_handler.train_dataloader)
        return end(*args, **kwargs)

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if self._loop_state.restored is None:
            return fetch(*args, **kwargs)
        # The Trainer would train one more step before it noticed that the resumed run is already over.
        if trainer.state.global_step >= trainer.state.max_steps or self._has_stopped_early:
            trainer.control.should_training_stop = True
            return [], None
        self._fetches += 1
        # Only the second fetch is checked for random draws. The first also starts the loader, which draws.
        before = rng.capture() if self._fetches == 2 else None
        batches = fetch(*args, **kwargs)
        if self._run.at.batch_index == 0:
            return batches
        if self._fetches == 1:
            self._run.restore_resumed_rng()  # The loader has replayed the start of its epoch.
        elif before is not None and rng.capture() != before:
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
        if self._dropped and self._dropped == self._run.at.batch_index - self._first_batch:
            # The Trainer takes an epoch in which it has trained on nothing for the end of the data.
            self._trainer.control.should_training_stop = False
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
        # Transformers 4 carries the gradients of a stream's last batches over into the next epoch.
        if self._trainer.accelerator.sync_gradients:
            self._run.finish_step(state.global_step)
        # A run that has left out data ends with its last epoch, before it has taken the planned steps.
        if is_epoch_over and (control.should_training_stop or at.epoch == self._epochs):
            # Save now, before load_best_model_at_end replaces the weights.
            self._run.close()
