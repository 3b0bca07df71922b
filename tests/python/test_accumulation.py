"""Saves and resumes around a window of accumulated gradients."""

import contextlib
import itertools

import pytest
import torch
from loops import (
    Crash,
    Fuse,
    Pairs,
    assert_exact_after_crashes,
    network,
    seed_all,
    weights_of,
)
from support import ckpt_json, steps_in, warnings_in
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import ckpt


def accumulate(directory, fuse, seed, style="carried", between=None, epochs=4, **options):
    """Trains with windows of four batches, on epochs of five."""
    seed_all(seed)
    model, loader = network(), DataLoader(Pairs(10), 2, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step():
        optimizer.step()
        if style != "zeroed late":
            optimizer.zero_grad(set_to_none=style != "zeroed in place")
        at.advance(2 * pending, pending)
        manager.after_step(at)
        fuse()

    with contextlib.suppress(Crash), ckpt.Manager(directory, health=False, **options) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        at, pending = manager.resume(), 0
        while at.epoch < epochs:
            for inputs, targets in manager.batches(loader, at):
                fuse()
                if pending == 0 and style == "zeroed late":
                    optimizer.zero_grad()
                mse_loss(model(inputs), targets).backward()
                pending += 1
                if pending == 4:
                    step()
                    pending = 0
            if style == "flushed" and pending:
                step()
                pending = 0
            elif style == "dropped":
                optimizer.zero_grad()
                pending = 0
            scheduler.step()
            if between:
                between(manager, at)
    return weights_of(model), at


@pytest.mark.parametrize(
    ("style", "options", "saved"),
    [
        ("carried", {"every_epochs": 1}, [(2, 1, 3), (3, 2, 2), (4, 3, 1), (5, 4, 0)]),
        ("zeroed late", {"every_epochs": 2, "overlap": True}, [(3, 2, 2), (5, 4, 0)]),
        ("zeroed in place", {"every_epochs": 2}, [(3, 2, 2), (5, 4, 0)]),
        ("dropped", {"every_epochs": 2}, [(2, 2, 0), (4, 4, 0)]),
        ("flushed", {"every": 2}, [(2, 0, 5), (4, 1, 5), (6, 2, 5), (8, 3, 5), (8, 4, 0)]),
    ],
)
def test_a_save_waits_for_the_end_of_an_accumulation_window(tmp_path, caplog, style, options, saved):
    unbroken = accumulate(tmp_path / "unbroken", Fuse(), 0, style, **options)
    assert [(it.step, it.epoch, it.batch_index) for it in ckpt.Store(tmp_path / "unbroken").list()] == saved
    for crash in (7, 8, 13, 14, 16, 20):
        accumulate(tmp_path / str(crash), Fuse(crash), 0, style, **options)
        assert accumulate(tmp_path / str(crash), Fuse(), 0, style, **options) == unbroken
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "between", [lambda manager, at: manager.save(at), lambda manager, at: manager.record(at, score=at.epoch)]
)
def test_a_resume_passes_over_what_was_saved_within_a_window(tmp_path, caplog, between):
    def run(directory, fuse, seed):
        return accumulate(directory, fuse, seed, between=between, keep_last=1)

    assert_exact_after_crashes(tmp_path, run, [14, 9])
    assert ["passing over step-00000003" in it for it in warnings_in(caplog)] == [True]


def test_a_checkpoint_that_lacks_gradients_says_so_if_it_has_to_be_resumed(tmp_path, caplog):
    accumulate(tmp_path / "closed", Fuse(), 0, epochs=1)
    assert accumulate(tmp_path / "closed", Fuse(1), 0)[1].step == 1
    accumulate(tmp_path / "saved", Fuse(7), 0, between=lambda manager, at: manager.save(at))
    assert accumulate(tmp_path / "saved", Fuse(1), 0)[1].step == 1
    assert ["gradients" in it for it in warnings_in(caplog)] == [True, True]


def test_closing_within_a_window_resumes_from_the_saved_step(tmp_path, caplog):
    accumulate(tmp_path / "broken", Fuse(), 0, epochs=1, every=1)
    assert accumulate(tmp_path / "broken", Fuse(), 1) == accumulate(tmp_path / "unbroken", Fuse(), 0)
    assert warnings_in(caplog) == []


def test_after_step_within_a_window_is_reported_at_the_resume(tmp_path, caplog):
    for last in (2, 3, 4):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ckpt.Manager(tmp_path, every=1) as manager:
            manager.track(model=model, optimizer=optimizer)
            at = manager.resume()
            assert len(warnings_in(caplog)) == (at.step == 3)
            while at.step < last:
                model(torch.randn(4, 4)).square().mean().backward()
                at.advance()
                if at.step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                manager.after_step(at)
    assert "only after the optimizer's step" in warnings_in(caplog)[0]


def test_a_loop_without_batches_also_waits_for_the_window(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ckpt.Manager(tmp_path, every_epochs=1) as manager:
        manager.track(model=model, optimizer=optimizer)
        at, count = manager.resume(), itertools.count(1)
        for _ in range(2):
            manager.start_epoch(at)
            for _ in range(3):
                model(torch.randn(4, 4)).square().mean().backward()
                if next(count) % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    at.advance()
                    manager.after_step(at)
            at.next_epoch()
    assert steps_in(tmp_path) == [2, 3]


def test_a_major_within_a_window_is_followed_by_one_to_resume_from(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ckpt.Manager(tmp_path, every=1, keep_last=1) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.step < 5:
            optimizer.zero_grad()
            model(torch.randn(4, 4)).sum().backward()
            if at.step == 2:
                manager.save(at, major=True)
            optimizer.step()
            at.advance()
            manager.after_step(at)
    saved = [(it["step"], it["kind"], it["mid_step"]) for it in ckpt_json("list", tmp_path)]
    assert saved == [(2, "major", True), (3, "major", False), (5, "minor", False)]
