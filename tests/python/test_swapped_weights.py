"""Loops that swap in other weights to score them: those may be the best, but are never trained on."""

import contextlib
import copy

import pytest
import torch
from loops import (
    Crash,
    assert_exact_after_crashes,
    check_scored_weights,
    network,
    seed_all,
    weights_of,
)
from support import ckpt_json, resume_tracked, run_ckpt, warnings_in

import ckpt


@pytest.mark.parametrize("record_first", [False, True])
def test_an_optimizer_that_trains_before_the_resume_still_does_after_it(tmp_path, caplog, record_first):
    schedulefree = pytest.importorskip("schedulefree")

    def run(directory, fuse, seed):
        seed_all(seed)
        model = network()
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.05)
        optimizer.train()

        def evaluate():
            if at.step % 2 == 0:
                optimizer.eval()
                manager.record(at, score=torch.rand(()))
                optimizer.train()

        with contextlib.suppress(Crash), ckpt.Manager(directory, every=3) as manager:
            manager.track(model=model, optimizer=optimizer)
            at = manager.resume()
            while at.step < 9:
                fuse()
                optimizer.zero_grad()
                model(torch.randn(4, 4)).square().mean().backward()
                optimizer.step()
                at.advance()
                for call in [lambda: manager.after_step(at), evaluate][:: -1 if record_first else 1]:
                    call()
        return weights_of(model)

    assert_exact_after_crashes(tmp_path, run, [3, 2, 2, 3])
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["schedule-free", "averaged", "accumulating"])
def test_best_holds_the_weights_that_were_scored(tmp_path, caplog, kind, overlap):
    pytest.importorskip("schedulefree")
    check_scored_weights(tmp_path, kind, overlap=overlap)
    assert warnings_in(caplog) == []


def test_swapped_weights_stay_the_best_and_are_never_trained_on(tmp_path, caplog):
    def run(last):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(model.weight)
        with contextlib.suppress(Crash), ckpt.Manager(tmp_path, every=2, keep_last=1, keep_best=1) as manager:
            manager.track(model=model)
            at = manager.resume()
            while at.step < last:
                model.weight.data += 1
                at.advance()
                manager.after_step(at)
                if at.step in (2, 5):
                    model.weight.data *= -1
                    manager.record(at, loss=at.step)
                    model.weight.data *= -1
            raise Crash
        return model.weight.item()

    assert [run(2), run(4), run(7)] == [2, 4, 7]
    assert ckpt.load(tmp_path, "best")["model"]["weight"].item() == -2
    assert [it["mid_step"] for it in ckpt_json("list", tmp_path) if it["step"] == 2][-1]
    assert warnings_in(caplog) == []


def test_a_step_number_means_the_trained_weights_and_a_close_on_swapped_ones_is_reported(tmp_path, caplog):
    model = torch.nn.Linear(1, 1)
    with ckpt.Manager(tmp_path, every=2) as manager:
        manager.track(model=model)
        for step in (2, 3):
            model.weight.data.fill_(step)
            manager.after_step(at := ckpt.Progress(step))
            model.weight.data *= -1
            manager.record(at, loss=1)
            manager.wait()
            if step == 2:
                assert [ckpt.load(tmp_path, *it)["model"]["weight"].item() for it in ([], [2])] == [2, 2]
                assert ckpt.Store(tmp_path).find("latest").id == "step-00000002"
    assert "ok, mid-step" in run_ckpt("list", tmp_path).stdout
    resume_tracked(tmp_path, model=model)
    assert ["swapped in" in it for it in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("work", ["swap back", "average", "attack"])
def test_work_between_epochs_that_leaves_the_weights_alone_is_no_half_step(tmp_path, work):
    model = network().eval()
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), torch.optim.swa_utils.AveragedModel(model)
    with ckpt.Manager(tmp_path) as manager:
        manager.track(average=average, model=model, optimizer=optimizer)
        at = manager.resume()
        for batch in manager.batches(torch.randn(3, 4, 4), at):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            at.advance()
            manager.after_step(at)
        if work == "swap back":
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        elif work == "average":
            average.update_parameters(model)
        else:
            model(batch).sum().backward()
        manager.record(at, score=1)
    assert {it["mid_step"] for it in ckpt_json("list", tmp_path)} == {False}


def test_record_saves_no_second_checkpoint_of_the_same_weights(tmp_path):
    model = network()
    with ckpt.Manager(tmp_path, every=1) as manager:
        manager.track(model=model)
        at = manager.resume()
        model(torch.randn(4, 4)).sum().backward()
        at.advance()
        manager.after_step(at)
        manager.record(at, score=model.eval()(torch.randn(4, 4)).sum())
        manager.record(at, other=1)
    assert [set(it.metrics) for it in ckpt.Store(tmp_path).list()] == [{"score", "other"}]
