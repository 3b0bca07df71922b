"""Wraps each of the core's calls that may save, and first tells the core whether a step is half done."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .. import _core
from .._arguments import counts_of
from .._data import rng
from .._data.epochs import DataOrder
from .._data.skips import place_of
from .._types import Advice, Counts, Progress, logger
from .boundary import Boundary

LossAndMetrics = tuple[float | None, dict[str, float]]

_PENDING = "the checkpoint was saved while gradients were being accumulated, and lacks them"
_PENDING_IN_AFTER_STEP = f"{_PENDING} (call after_step only after the optimizer's step)"
_UNTRAINED = "the checkpoint was saved while the last batches of an epoch were prefetched and not trained"
_SWAPPED = "the checkpoint was saved by close() while other weights were swapped in for an evaluation"
_RECORDED_AGAIN = (
    "record() has saved the checkpoint of step {} after its evaluation, and the resumed run has evaluated "
    "that step again (evaluate at the end of a step, not at its start)"
)


def _false_on_error(look: Callable[[], bool | None]) -> bool:
    """Runs a check of the weights. An error in it counts as False, because it must not prevent a save."""
    try:
        return bool(look())
    except Exception as error:
        logger.debug("the weights and gradients can't be watched: %s", error)
        return False


def _modes_of(optimizer: torch.optim.Optimizer) -> set[bool]:
    """A schedule-free optimizer notes in its groups whether the model has the weights to train on."""
    return {it["train_mode"] for it in optimizer.param_groups if "train_mode" in it}


class Steps:
    """Watches the step boundaries of one Manager."""

    def __init__(self, core: _core.Manager, data_order: DataOrder) -> None:
        self._core = core
        self._data = data_order
        self._boundary = Boundary()
        self._optimizers: list[Any] = []
        self._step: int | None = None  # the step of the last mark
        self._has_changed_in_step = False
        self._is_swapped = False  # The last record() of this step found other weights than the trained ones.
        self._steps_move_versions: bool | None = None
        self._has_recorded_early = False  # record() has come before this step's after_step()
        self._were_training: list[Any] = []
        self._resumed_rng: rng.HostStates | None = None  # set after a resume from a checkpoint of record()
        self._warning = ""

    def watch(self, thing: Any) -> None:
        self._boundary.watch(thing)
        self._step = None
        if isinstance(thing, torch.optim.Optimizer):
            self._optimizers.append(thing)

    def before_resume(self) -> None:
        self._data.resumed_notes, self._data.resumed_behind = {}, None
        self._were_training = [it for it in self._optimizers if _modes_of(it) == {True}]

    def after_resume(self, at: Progress) -> None:
        for optimizer in self._were_training:
            if False in _modes_of(optimizer):
                optimizer.train()
        notes = self._data.resumed_notes
        if notes.get("inexact") and at.rank == 0:
            self._data.warn_inexact(notes["inexact"])
        self._resumed_rng = rng.HostStates() if notes.get("recorded") else None
        self._step, self._has_recorded_early = None, False
        self._mark(at, is_saved=True)

    def _mark(self, at: Progress, is_saved: bool) -> None:
        _false_on_error(lambda: self._boundary.mark_weights(is_saved))
        if at.step != self._step:
            self._step, self._has_changed_in_step, self._is_swapped = at.step, False, False
            _false_on_error(self._boundary.mark_gradients)

    def _has_other_weights(self, at: Progress) -> bool:
        has_changed = at.step == self._step and _false_on_error(self._boundary.have_weights_changed)
        self._has_changed_in_step |= has_changed
        return has_changed

    def have_weights_changed(self) -> bool:
        """Whether they have changed since the last save, or the first call at the present step."""
        return _false_on_error(self._boundary.have_weights_changed)

    def _is_accelerate_accumulating(self) -> bool:
        states = (getattr(it, "gradient_state", None) for it in self._optimizers)
        return any(it is not None and not it.sync_gradients for it in states)

    def _is_accumulating(self, at: Progress) -> bool:
        """Whether there are gradients that no optimizer step has used yet."""
        boundary, count = self._boundary, self._data.count
        if at.step != self._step:
            return self._is_accelerate_accumulating()
        if count.has_stepped_on_all_batches:  # Any gradients then come from an evaluation.
            return False
        has_gradients = _false_on_error(boundary.has_new_gradients) or bool(
            count.unstepped and boundary.may_hide_gradients()
        )
        if not has_gradients or (count.unstepped and at.step > 0):
            return has_gradients
        # If the weights have changed, this may be a loop that steps its optimizer and does not count steps.
        return not (self._has_other_weights(at) or self._has_changed_in_step)

    def _is_mid_step(self, at: Progress) -> bool:
        return self._data.count.has_untrained_batches or self._is_accumulating(at)

    def _has_skipped_the_optimizer(self) -> bool:
        """Whether after_step() is being called for a batch whose gradients are only accumulated."""
        boundary = self._boundary
        if self._step is None or not self._optimizers or self._steps_move_versions is False:
            return False
        if boundary.have_versions_moved():
            self._steps_move_versions = True
            return False
        # Comparing values waits for a GPU, so it is done only until it is known whether this optimizer's
        # steps move the version counters.
        if not self._steps_move_versions and boundary.have_weights_changed():
            self._steps_move_versions = False
            return False
        return boundary.has_new_gradients()

    @contextmanager
    def _saving(self, is_mid_step: bool, has_other_weights: bool = False, **notes: Any) -> Iterator[None]:
        if is_mid_step or has_other_weights:
            self._core.note_changes(is_mid_step, has_other_weights)
        self._data.notes = {name: it for name, it in notes.items() if it}
        try:
            yield
        finally:
            self._data.notes, self._data.count.reported = {}, None

    def _note(self, at: Progress) -> None:
        counts_of(at)  # This raises if `at` is not a valid Progress.
        self._data.count.note(at)

    def _counts(self, at: Progress) -> Counts:
        return counts_of(self._data.position(at))

    def after_step(self, at: Progress, measure: Callable[[], LossAndMetrics]) -> tuple[Advice, bool]:
        """Returns the advice, and whether a rewind is due."""
        self._note(at)
        if self._is_accelerate_accumulating() and not _false_on_error(self._boundary.have_weights_changed):
            return Advice(False, False, self._core.micro_batch_size()), False
        if self._warning and at.rank == 0:
            self._data.warn_inexact(self._warning)
        self._warning, self._resumed_rng = "", None
        count = self._data.count
        position = count.reported = count.position_after_step(at)
        inexact = _UNTRAINED if count.has_untrained_batches and position is at else ""
        if at.step != self._step and _false_on_error(self._has_skipped_the_optimizer):
            inexact = _PENDING_IN_AFTER_STEP
        was_swapped = self._has_recorded_early and self._has_other_weights(at)
        self._has_recorded_early = False
        with self._saving(False, was_swapped, inexact=inexact):
            stop, saved, size, skip_to, is_rewind_due = self._core.end_step(self._counts(position), measure)
        if skip_to:
            self._data.begin_skip(at, place_of(Progress(*skip_to)))
        # If a save of this step has come first, later changes count from that one.
        if saved or at.step != self._step:
            self._mark(at, saved)
        return Advice(stop, saved, size), is_rewind_due

    def start_epoch(self, at: Progress, in_batches: bool = False) -> None:
        self._note(at)
        with self._saving(self._is_mid_step(at), in_batches=in_batches):
            self._core.start_epoch(self._counts(at))

    def save(self, at: Progress, major: bool, measures: LossAndMetrics) -> None:
        self._note(at)
        with self._saving(self._is_mid_step(at)):
            self._core.save(self._counts(at), major, measures)
        self._mark(at, is_saved=True)

    def record(self, at: Progress, metrics: Mapping[str, float]) -> None:
        self._note(at)
        if self._step is not None and at.step < self._step:
            self._core.record(counts_of(at), metrics)
            return
        has_other_weights = self._has_other_weights(at) or (
            at.step == self._step and _false_on_error(self._boundary.have_buffers_changed)
        )
        if self._resumed_rng and at.step == self._step:
            has_drawn = rng.HostStates().drawn_since(self._resumed_rng)
            self._warning = _RECORDED_AGAIN.format(at.step) if has_drawn or has_other_weights else ""
        # In evaluation mode, a schedule-free optimizer's state tells how to get the training weights back.
        is_undone_by_train = any(False in _modes_of(it) for it in self._optimizers)
        # Before the first step, a change of the weights is their initialization.
        is_swapped = has_other_weights and not is_undone_by_train and at.step > 0
        is_swapped = is_swapped and _false_on_error(self._boundary.has_trained_model_changed)
        if has_other_weights:
            self._is_swapped = is_swapped
        is_mid_step = is_swapped or self._is_mid_step(at)
        self._has_recorded_early |= at.step != self._step and not is_undone_by_train
        with self._saving(is_mid_step, has_other_weights, recorded=True):
            self._core.record(self._counts(at), metrics)
        self._mark(at, is_saved=True)

    def close(self, at: Progress | None) -> None:
        if at is None:
            self._core.close(None)
            return
        self._note(at)
        inexact = _PENDING if self._is_accumulating(at) else ""
        inexact = inexact or (_UNTRAINED if self._data.count.has_untrained_batches else "")
        if self._is_swapped and at.step == self._step and not self._has_other_weights(at):
            inexact = inexact or _SWAPPED
        with self._saving(bool(inexact), inexact=inexact):
            self._core.close(self._counts(at))
