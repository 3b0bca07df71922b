"""Saves and resumes one call of Lightning's Trainer.fit(), by patching its loops."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ._data import loaders, rng
from ._distributed import shards
from ._framework import DeferredState, FrameworkRun, scalars_of, warn_of_early_stop, wrapped
from ._lightning_import import state_of_import
from ._types import Progress

# The keys of Lightning's checkpoint that are not saved. Optimizers and schedulers are tracked separately, and
# hyperparameters come from the user's code.
_EXCLUDED_KEYS = frozenset(
    ["optimizer_states", "lr_schedulers"]
    + [
        f"{it}{name}"
        for it in ("", "datamodule_")
        for name in ("hyper_parameters", "hparams_type", "hparams_name")
    ]
)


class _ResumableLoader:
    """A proxy for the trainer's loader. It forwards everything but iter(), which calls `start` instead."""

    def __init__(self, loader: Iterable[Any], start: Callable[[Iterable[Any]], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _start=start)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._start(self._loader)
        return batches

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


def _is_same_memory(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        not isinstance(it, torch.Tensor)
        or it.layout != torch.strided
        or shards.local_part(it).data_ptr() == shards.local_part(second[name]).data_ptr()
        for name, it in first.items()
    )


def is_model_parallel(strategy: Any) -> bool:
    return any(it.__name__ == "ModelParallelStrategy" for it in type(strategy).__mro__)


def _local_optimizer_state(_gather: Any, optimizer: Any) -> Any:
    # A ZeroRedundancyOptimizer has no state_dict() until its state has been gathered.
    return {} if hasattr(optimizer, "consolidate_state_dict") else optimizer.state_dict()


class FitCall:
    """The patches and state for one call of Trainer.fit().

    Lightning's own restart logic repeats or skips work, depending on the hook in which it saved. So this
    class saves only between two batches or two epochs, and resumes from there with that logic switched off.
    """

    def __init__(self, trainer: Any, run: FrameworkRun) -> None:
        self.run = run
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._loop_state = DeferredState(self._capture)
        self._is_catching_up = False  # True from the resume until the loop reaches the saved position.
        self._is_closed = False
        self._known_metrics: dict[str, float] = {}
        # The loaders' states without the batch that Lightning has fetched ahead, and with it.
        self._trained_place: list[Any] = []
        self._fetched_place: list[Any] = []
        self._mesh = trainer.strategy.device_mesh if is_model_parallel(trainer.strategy) else None

    def start(self, resume_options: Mapping[str, Any]) -> None:
        trainer, run = self._trainer, self.run
        if self._mesh is not None:
            # The ranks of a tensor-parallel group all train on the same batch.
            run.replicas = run.manager._data_order._world_size = self._mesh["data_parallel"].size()
        run.track(model=trainer.lightning_module)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for name, things in (("optimizer", trainer.optimizers), ("scheduler", schedulers)):
            run.track(**{f"{name}_{index}" if index else name: it for index, it in enumerate(things)})
        run.track(lightning=self._loop_state)
        run.resume(trainer.lightning_module, resume_options, "lightning")
        if run.imported is not None:
            self._loop_state.restored = state_of_import(trainer, run.imported, run.at)
        if self._loop_state.restored is not None:
            self._restore(self._loop_state.restored)
            self._adapt_to_ranks(self._loop_state.restored)
        if run.manager._core.signals:
            run.wrap(trainer._signal_connector, "register_signal_handlers", lambda _register: None)
        run.wrap(self._fit_loop, "_load_combined_loader_states", self._wrap_loader)
        run.wrap(self._fit_loop, "on_advance_start", self._start_epoch)
        run.wrap(self._epoch_loop, "on_run_start", self._start_batches)
        run.wrap(self._epoch_loop, "advance", self._train_batch)
        run.wrap(self._epoch_loop, "on_advance_end", self._finish_batch)
        run.wrap(self._fit_loop, "on_advance_end", self._finish_epoch)
        run.wrap(self._fit_loop, "on_run_end", self._finish_training)

    def _capture(self) -> dict[str, Any]:
        strategy, weights = self._trainer.strategy, self._trainer.lightning_module.state_dict()
        # A sharding strategy would copy the weights and the optimizer's state to the host, or gather them.
        with (
            wrapped(strategy, "lightning_module_state_dict", lambda _gather: copy.copy(weights)),
            wrapped(strategy, "optimizer_state", _local_optimizer_state),
        ):
            checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        state = {key: it for key, it in checkpoint.items() if key not in _EXCLUDED_KEYS}
        # The model is tracked separately. Its weights are kept here only if a callback has substituted
        # others, as weight averaging does.
        if _is_same_memory(state.get("state_dict", {}), weights):
            state.pop("state_dict", None)
        if self._trained_place and self._has_fetched_ahead():
            state["loops"]["fit_loop"]["state_dict"]["combined_loader"] = self._trained_place
        # Metrics are stored as floats, because a NaN in a tensor would mark the checkpoint as not finite.
        state["callback_metrics"] = scalars_of(self._trainer.callback_metrics)
        state["loader_made_in_epoch"] = self._fit_loop._last_train_dl_reload_epoch
        state["ranks"] = self._ranks()
        state["frozen"] = [not it.requires_grad for it in self._trainer.lightning_module.parameters()]
        state["validation_workers_were_up"] = [
            loaders.has_live_workers(it) for it in self._validation_loaders()
        ]
        return state

    def _has_fetched_ahead(self) -> bool:
        """Lightning stays a batch ahead of a loader without a length. Its own resume drops that batch."""
        return bool(getattr(self._fit_loop._data_fetcher, "batches", None))

    def _note_place(self) -> None:
        states = self._fit_loop._combined_loader._state_dicts() if self._has_fetched_ahead() else []
        self._trained_place, self._fetched_place = self._fetched_place, copy.deepcopy(states)

    def _ranks(self) -> list[int]:
        """Returns the number of data-parallel and of tensor-parallel ranks."""
        return [self._trainer.world_size, 1] if self._mesh is None else list(self._mesh.shape)

    def _adapt_to_ranks(self, state: dict[str, Any]) -> None:
        before, now = state.get("ranks", self._ranks()), self._ranks()
        if before == now:
            return
        if self._mesh is not None and now[1] > 1:
            # Ranks that hold one layer between them must draw the same dropout masks and transforms.
            self.run.share_resumed_rng(self._mesh["tensor_parallel"].get_group())
        if before[0] != now[0] and self._fit_loop._combined_loader_states_to_load and self.run.at.batch_index:
            self.run.manager._data_order.warn_once(
                f"the loader saved its place for {before[0]} data-parallel ranks and there are now {now[0]}, "
                "so this epoch may repeat or leave out samples"
            )
        elif before[0] * before[1] == now[0] * now[1]:  # Otherwise resume() has warned already.
            self.run.manager._data_order.warn_inexact(
                f"the data-parallel size was {before[0]} and is now {now[0]}"
            )

    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._epoch_loop.val_loop._combined_loader, "flattened", ()))

    def _restore(self, state: dict[str, Any]) -> None:
        module, connector = self._trainer.lightning_module, self._trainer._checkpoint_connector
        connector._loaded_checkpoint = {"state_dict": module.state_dict()} | state
        connector.restore_datamodule()
        module.on_load_checkpoint(connector._loaded_checkpoint)
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        # This also discards any checkpoint from ckpt_path, because the run has trained past it.
        connector._loaded_checkpoint = {}
        if self._trainer.strategy.restore_checkpoint_after_setup:  # Such a strategy has yet to load it.
            self.run.wrap(connector, "resume_start", lambda *_, **__: None)
        self._load_counters()
        self._is_catching_up = True
        # A fine-tuning callback unfreezes layers only once, and may have done so before this checkpoint.
        if any(hasattr(it, "finetune_function") for it in self._trainer.callbacks):
            for parameter, is_frozen in zip(module.parameters(), state["frozen"], strict=False):
                parameter.requires_grad_(not is_frozen)
        if any(
            it.stopped_epoch or it.wait_count >= max(it.patience, 1)
            for it in self._trainer.early_stopping_callbacks
        ):
            self._trainer.should_stop = True
            warn_of_early_stop()

    def _load_counters(self) -> None:
        self._fit_loop.load_state_dict(self._loop_state.restored["loops"]["fit_loop"])
        self._fit_loop.restarting = False
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop._restarting = False  # With max_steps, the property above ignores what it is given.
            if hasattr(loop, "on_iteration_done"):  # Lightning 2.5 added more flags, which this clears.
                loop.on_iteration_done()

    def _wrap_loader(self, load_states: Callable[[], None]) -> None:
        load_states()
        combined = self._fit_loop._combined_loader
        if len(combined.flattened) == 1 and not loaders.has_state(combined.flattened[0]):
            combined._flattened = [_ResumableLoader(combined.flattened[0], self._iterate)]

    def _iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        if self._is_catching_up:
            return iter(())  # Lightning's set-up must not start the loader before the state is restored.
        at = Progress(epoch=self._trainer.current_epoch, batch_index=self.run.at.batch_index)
        return self.run.manager._data_order.remaining_batches(loader, at)

    def _catch_up(self) -> None:
        """Restores the state that Lightning's set-up would have overwritten if it were restored earlier."""
        state = self._loop_state.restored
        self._is_catching_up = False
        self._fit_loop._last_train_dl_reload_epoch = state["loader_made_in_epoch"]
        self._fit_loop._combined_loader._load_state_dicts(self._fit_loop._combined_loader_states_to_load)
        self._fit_loop._combined_loader_states_to_load = []
        device = self._trainer.lightning_module.device
        metrics = {name: torch.tensor(it, device=device) for name, it in state["callback_metrics"].items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)
        self._known_metrics = scalars_of(metrics)
        for loader, were_up in zip(
            self._validation_loaders(), state["validation_workers_were_up"], strict=False
        ):
            if were_up and loaders.has_persistent_workers(loader) and not loaders.has_live_workers(loader):
                loaders.start_persistent_workers(loader)
        self.run.restore_resumed_rng()

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._is_catching_up and self.run.at.batch_index == 0:
            self._catch_up()
            # A stateful loader was saved at the end of an epoch. One iter() uses up that state, so that the
            # next one starts a new epoch.
            with rng.preserved():
                for loader in filter(loaders.has_state, self._fit_loop._combined_loader.flattened):
                    iter(loader)
        start()

    def _start_batches(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_catching_up:
            start(fetcher)
            self._note_place()
            if self._loop_state.restored is None and self.run.at.step == self.run.at.epoch == 0:
                # The run is new, but Lightning may have resumed from a ckpt_path, so take its position.
                done = self._epoch_loop.batch_progress.current.completed
                at = self.run.at
                at.step, at.epoch, at.batch_index = (
                    self._trainer.global_step,
                    self._trainer.current_epoch,
                    done,
                )
                self.run.manager._data_order.count_from(self._trainer.current_epoch, done)
            return
        self._load_counters()  # Starting the epoch has changed the counters, so load them again.
        self._catch_up()
        train_loaders = self._fit_loop._combined_loader.flattened
        if not all(isinstance(it, _ResumableLoader) or loaders.has_state(it) for it in train_loaders):
            self.run.manager._data_order.warn_inexact(
                "combined loaders that have no state_dict() start this epoch's data again"
            )
        if len(train_loaders) == 1 and isinstance(train_loaders[0], _ResumableLoader):
            done = self.run.at.batch_index = self.run.manager._data_order.adjusted_batch_index(
                train_loaders[0]._loader, self.run.at
            )
            counts = self._epoch_loop.batch_progress.current
            counts.ready = counts.started = counts.processed = counts.completed = done
        iter(fetcher)
        if not isinstance(train_loaders[0], _ResumableLoader):
            self.run.restore_resumed_rng()
        # This flag makes Lightning keep the iterator that was created above.
        self._epoch_loop._restarting = True
        start(fetcher)
        self._epoch_loop._restarting = False
        self._note_place()

    def _train_batch(self, train: Callable[[Any], None], fetcher: Any) -> None:
        """Drops the batches that the run leaves out, and trains on the next one."""
        loop, counts = self._epoch_loop, self._epoch_loop.batch_progress
        while self.run.is_in_window():
            fetched = next(fetcher)
            if isinstance(fetched, Iterator):  # This step function takes the iterator in place of a batch.
                next(fetched)
            counts.is_last_batch = fetcher.done
            for name in ("ready", "started", "processed", "completed"):
                getattr(counts, f"increment_{name}")()
            self.run.drop_batches(1)
            self._note_place()
            if loop._num_ready_batches_reached():
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
                return
        train(fetcher)

    def _finish_batch(self, finish: Callable[[Any], None], fetcher: Any) -> None:
        finish(fetcher)
        self._note_place()
        at = self.run.at
        at.epoch, at.batch_index = (
            self._trainer.current_epoch,
            self._epoch_loop.batch_progress.current.completed,
        )
        if self._trainer.global_step != at.step and not self._epoch_loop._num_ready_batches_reached():
            self.run.finish_step(self._trainer.global_step)

    def _finish_epoch(self, finish: Callable[[], None]) -> None:
        if not self._epoch_loop._num_ready_batches_reached() and self._epoch_loop.done:
            # The epoch was cut short, as by max_steps. Save now, before Lightning counts it as complete.
            self.close()
        finish()
        if not self._is_closed:
            self.run.at.next_epoch()
            self.run.at.epoch = self._trainer.current_epoch
            self.collect_metrics(is_validation=False)
            self.run.finish_step(self._trainer.global_step)

    # Save before the hooks that end a fit, because they may move the model or swap in averaged weights.
    def _finish_training(self, finish: Callable[[], None]) -> None:
        self.close()
        finish()

    def collect_metrics(self, is_validation: bool) -> None:
        """Collects metrics for the next checkpoint: all after a validation, otherwise only changed ones.

        Lightning keeps reporting the scores of an earlier validation, which do not describe these weights.
        """
        known, self._known_metrics = self._known_metrics, scalars_of(self._trainer.callback_metrics)
        self.run.metrics |= {
            name: it for name, it in self._known_metrics.items() if is_validation or known.get(name) != it
        }

    def close(self) -> None:
        self._is_closed = True
        self.run.close()
