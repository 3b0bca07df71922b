"""Turns what `ckpt import` kept of a Lightning file into the state that the Lightning adapter saves."""

from typing import Any

from ._types import Progress


def _set_counts(counts: dict[str, int], value: int) -> None:
    counts.update(dict.fromkeys(counts, value))


def _move_counters(loop: dict[str, Any], at: Progress, is_automatic: bool) -> None:
    """Moves the counters of a fit loop's state to `at`.

    Lightning saves from within a hook, where a batch or an epoch is partly counted. The adapter resumes only
    between two batches or two epochs.
    """
    for counts in (loop["epoch_progress"]["total"], loop["epoch_progress"]["current"]):
        _set_counts(counts, at.epoch)
        counts["ready"] = counts["started"] = at.epoch + (at.batch_index > 0)
    batches = loop["epoch_loop.batch_progress"]
    _set_counts(batches["total"], batches["total"]["processed"] or at.step)
    _set_counts(batches["current"], at.batch_index)
    batches["is_last_batch"] = False
    if is_automatic:
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    else:
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
    _set_counts(steps["total"], at.step)
    # Loggers number their steps by this counter. With several optimizers, it runs behind the global step.
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = min(at.step, batches["total"]["completed"])


def state_of_import(trainer: Any, entries: dict[str, Any], at: Progress) -> dict[str, Any]:
    """Returns the state that the adapter would have saved at `at`, from an imported file's `entries`.

    `entries` is empty if the file was not Lightning's. The counters then come from `at` alone.
    """
    loop = trainer.fit_loop.state_dict() | entries.get("loops", {}).get("fit_loop", {})
    _move_counters(loop, at, trainer.lightning_module.automatic_optimization)
    return entries | {
        "epoch": at.epoch,
        "global_step": at.step,
        "loops": {"fit_loop": loop},
        "callback_metrics": {},
        "loader_made_in_epoch": at.epoch,
        "frozen": [],
        "validation_workers_were_up": [],
    }
