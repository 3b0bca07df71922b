"""Mistakes in porting a loop are named, and the right loop gets no warning."""

import pytest
import torch
from loops import Pairs, network
from support import warnings_in
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import ckpt


def train(directory, in_step, after_epoch="", every=7, fused=False, chained=False):
    """Trains 3 epochs of 10 batches. The two texts name the calls to make, in their order."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    if chained:
        scheduler = torch.optim.lr_scheduler.ChainedScheduler([scheduler])
    with ckpt.Manager(directory, every=every, health=False) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        at = manager.resume()
        calls = {
            "schedule": scheduler.step,
            "advance": lambda: at.advance(2),
            "after_step": lambda: manager.after_step(at),
            "record": lambda: manager.record(at, score=1),
        }
        while at.epoch < 3:
            for inputs, targets in manager.batches(DataLoader(Pairs(), 2), at):
                mse_loss(model(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                for name in in_step.split():
                    calls[name]()
            for name in after_epoch.split():
                calls[name]()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["after_step"], "call at.advance()"),
        (["after_step", "", 7, True], "call at.advance()"),
        (["advance after_step schedule"], "before after_step()"),
        (["advance after_step schedule", "", 7, False, True], "before after_step()"),
        (["advance after_step", "record schedule"], "before record()"),
    ],
)
def test_a_mistake_gets_one_warning(tmp_path, caplog, arguments, advice):
    train(tmp_path, *arguments)
    assert [advice in it for it in warnings_in(caplog)] == [True]


@pytest.mark.parametrize(
    "arguments",
    [
        ["schedule advance after_step", "record"],
        ["advance after_step", "schedule record"],
        ["advance after_step", "schedule"],
        ["advance after_step", "record schedule", 5],  # after_step has saved, so a resume repeats the record.
        ["advance" + " after_step" * 30],  # As if it were called for each batch of a long accumulation.
    ],
)
def test_a_loop_that_resumes_exactly_gets_none(tmp_path, caplog, arguments):
    train(tmp_path, *arguments)
    assert warnings_in(caplog) == []


def test_tracking_a_copy_of_the_state_is_warned_of(tmp_path, caplog):
    optimizer = torch.optim.AdamW(network().parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    with ckpt.Manager(tmp_path) as manager:
        manager.track(first=optimizer.state_dict(), second=scheduler.state_dict(), own={"state": 1})
    assert [it.split("; ")[1] for it in warnings_in(caplog)] == [
        "track the optimizer itself",
        "track the scheduler itself",
    ]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("evry", "mean 'every'"),
        ("mirror_url", "mean 'mirror'"),
        ("keep_lats", "mean 'keep_last'"),
        ("x", "rewind"),
    ],
)
def test_a_mistyped_option_gets_a_suggestion(tmp_path, typed, hint):
    with pytest.raises(ckpt.Error, match=f"no option '{typed}'.*{hint}"):
        ckpt.Manager(tmp_path / "run", **{typed: 1})
    assert not (tmp_path / "run").exists()
