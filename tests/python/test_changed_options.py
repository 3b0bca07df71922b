"""A resume says when saved options replace other ones from the code, and can keep the new ones."""

import pytest
import torch
from support import warnings_in
from torch.optim import lr_scheduler

import ckpt

SCHEDULES = {
    "none": lambda optimizer, length: None,
    "step": lambda optimizer, length: lr_scheduler.StepLR(optimizer, length // 10, 0.5),
    "milestones": lambda optimizer, length: lr_scheduler.MultiStepLR(optimizer, [length // 10, 7]),
    "cosine": lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length, 0.001),
    "warm-up": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], length
    ),
    "sequence": lambda optimizer, length: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, length)], [2]
    ),
    "chain": lambda optimizer, length: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, length // 10)]
    ),
}


def build(schedule, lr=0.01, length=20, **options):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))], lr, **options)
    scheduler = schedule(optimizer, length)
    return {"optimizer": optimizer} | ({"scheduler": scheduler} if scheduler else {})


def train(directory, parts, last, between=None, **resume):
    """Returns the options of the first group after each step."""
    optimizer, seen = parts["optimizer"], []
    with ckpt.Manager(directory, health=False) as manager:
        manager.track(**parts)
        at = manager.resume(**resume)
        while at.step < last:
            optimizer.param_groups[0]["params"][0].grad = torch.ones(2)
            optimizer.step()
            if between:
                between(at.step)
            elif "scheduler" in parts:
                parts["scheduler"].step()
            at.advance()
            manager.after_step(at)
            seen.append({key: optimizer.param_groups[0][key] for key in ("lr", "betas", "weight_decay")})
    return seen


@pytest.mark.parametrize("name", SCHEDULES)
def test_changed_options_are_reported_or_kept(tmp_path, caplog, name):
    def old():
        return build(SCHEDULES[name])

    def new():
        return build(SCHEDULES[name], lr=0.04, length=30, weight_decay=0.5)

    as_before, as_new = train(tmp_path / "old", old(), 9), train(tmp_path / "new", new(), 9)
    run = tmp_path / "run"
    assert train(run, old(), 2) + train(run, old(), 3, keep_new_options=True) == as_before[:3]
    assert warnings_in(caplog) == []

    assert train(run, new(), 4) + train(run, new(), 5) == as_before[3:5]
    first, second = warnings_in(caplog)
    assert first == second
    assert "optimizer.param_groups.0.weight_decay is 0.01, not 0.5" in first and "keep_new_options" in first
    assert name == "one cycle" or "optimizer.param_groups.0.lr is 0.01, not 0.04" in first
    caplog.clear()

    kept = train(run, new(), 7, keep_new_options=True) + train(run, new(), 8, keep_new_options=True)
    assert kept + train(run, new(), 9) == as_new[5:]
    assert warnings_in(caplog) == []

    ckpt.Store(run).rollback(5)
    assert train(run, new(), 6) == as_before[5:6]
    assert warnings_in(caplog) == [first]


def test_a_changed_scheduler_is_reported(tmp_path, caplog):
    train(tmp_path, build(SCHEDULES["cosine"]), 2)
    train(tmp_path, build(SCHEDULES["cosine"], length=30), 3)
    assert [": scheduler.T_max is 20, not 30." in it for it in warnings_in(caplog)] == [True]


def test_a_rate_that_the_loop_sets_is_no_change(tmp_path, caplog):
    for last in (2, 4):
        parts = build(SCHEDULES["none"])
        train(
            tmp_path,
            parts,
            last,
            lambda step, it=parts["optimizer"]: it.param_groups[0].update(lr=1 / (step + 2)),
        )
    assert warnings_in(caplog) == []


def test_a_new_rate_keeps_the_decay_of_a_plateau(tmp_path):
    def run(last, lr, factor):
        parts = build(lambda it, _: lr_scheduler.ReduceLROnPlateau(it, factor=factor, patience=0), lr)
        seen = train(tmp_path, parts, last, lambda _: parts["scheduler"].step(1), keep_new_options=True)
        return [it["lr"] for it in seen]

    assert run(3, 1.0, 0.5) + run(5, 8.0, 0.25) == [1, 0.5, 0.25, 0.5, 0.125]


def test_a_schedule_that_ends_before_this_step_is_reported(tmp_path, caplog):
    train(tmp_path, build(SCHEDULES["one cycle"]), 12)
    train(tmp_path, build(SCHEDULES["one cycle"], length=10), 12, keep_new_options=True)
    assert ["can't be run up to this step" in it for it in warnings_in(caplog)] == [True]


def test_what_is_skipped_replaces_nothing(tmp_path, caplog):
    train(tmp_path, build(SCHEDULES["none"]), 1)
    train(tmp_path, build(SCHEDULES["none"], lr=0.5), 2, skip="optimizer")
    assert train(tmp_path, build(SCHEDULES["none"], lr=0.5), 3)[0]["lr"] == 0.5
    assert ["in `skip`" in it for it in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("name", ["none", "step", "one cycle"])
def test_a_checkpoint_without_starting_options_is_compared_as_saved(tmp_path, caplog, name):
    parts = build(SCHEDULES[name])
    train(tmp_path / "source", parts, 5)
    ckpt.save(tmp_path / "run", {key: it.state_dict() for key, it in parts.items()}, step=5)
    for lr in (0.01, 0.02):
        train(tmp_path / "run", build(SCHEDULES[name], lr), 5, skip="rng")
        assert ["0.lr is" in it for it in warnings_in(caplog)] == [True] * (lr != 0.01)
