"""Whole training loops are stopped and resumed. Those of docs/loops.md run as they are printed."""

import contextlib
import copy
import itertools

import pytest
import torch
from loops import (
    ACCELERATED,
    Crash,
    Fuse,
    Pairs,
    assert_exact_after_crashes,
    check_accelerate,
    check_scored_weights,
    network,
    run_recipe,
    saved_weights,
    seed_all,
    weights_of,
)
from support import HERE, ckpt_json, resume_tracked, run_ckpt, run_python, steps_in, warnings_in
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import ckpt


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ACCELERATED)
def test_accelerate_resumes_exactly(tmp_path, caplog, name):
    check_accelerate(tmp_path, name)
    assert warnings_in(caplog) == []


@pytest.mark.frameworks
def test_under_accelerate_a_save_waits_for_the_optimizer_even_if_every_batch_is_reported(tmp_path, caplog):
    import accelerate

    def run(directory, fuse, seed):
        seed_all(seed)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        model = network()
        prepared = (model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(Pairs(), 2, shuffle=True))
        model, optimizer, loader = accelerator.prepare(*prepared)
        with contextlib.suppress(Crash), ckpt.Manager(directory, every=3) as manager:
            manager.track(model=model, optimizer=optimizer, loader=loader)
            at = manager.resume()
            for inputs, targets in manager.batches(loader, at):
                fuse()
                with accelerator.accumulate(model):
                    accelerator.backward(mse_loss(model(inputs), targets))
                    optimizer.step()
                    optimizer.zero_grad()
                at.advance(2)
                manager.after_step(at)
        accelerate.state.GradientState._reset_state()
        return weights_of(model)

    assert_exact_after_crashes(tmp_path, run, [7])
    assert steps_in(tmp_path / "broken") == [4, 8, 10, 10]
    assert warnings_in(caplog) == []


@pytest.mark.slow
@pytest.mark.torchrun
def test_loops_on_two_ranks(tmp_path):
    run_python(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, HERE / "loops.py", tmp_path
    )
    assert ckpt.Store(tmp_path / "shuffled" / "broken").find("latest").world_size == 2


def nano_gpt_parts(fuse, seed):
    seed_all(seed)
    model, rows = network(), Pairs().rows

    def get_batch(_split):
        batch = rows[torch.randint(len(rows), (4,))]
        return batch[:, :4], batch[:, 4:]

    @torch.no_grad()
    def estimate_loss():
        inputs, targets = get_batch("val")
        loss = mse_loss(model.eval()(inputs), targets)
        model.train()
        return loss

    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "get_batch": get_batch}
    names |= {"estimate_loss": estimate_loss, "get_lr": lambda step: fuse() or 0.1 / (1 + step)}
    return names | {"loss_of": mse_loss, "max_iters": 10, "eval_interval": 3, "accumulation_steps": 2}


@pytest.mark.parametrize("options", [{"every": 2}, {"every": 1, "overlap": True}])
def test_the_nano_gpt_recipe_is_exact_when_stopped_at_any_step(tmp_path, caplog, options):
    def run(directory, fuse=None, seed=0):
        names = run_recipe("estimate_loss", directory, options, **nano_gpt_parts(fuse or Fuse(), seed))
        return weights_of(names["model"])

    def best_of(directory):
        return ckpt.Store(directory).find("best").metrics, saved_weights(directory, "best")

    unbroken = run(tmp_path / "unbroken")
    for step in range(2, 10):
        run(tmp_path / str(step), Fuse(step + 1))
        assert run(tmp_path / str(step), seed=step) == unbroken
        assert best_of(tmp_path / str(step)) == best_of(tmp_path / "unbroken")
    ckpt.Store(tmp_path / "9").rollback("best")
    assert run(tmp_path / "9", seed=1) == unbroken
    assert warnings_in(caplog) == []


def test_evaluating_a_step_again_after_a_resume_is_reported(tmp_path, caplog):
    for last in (4, 6):
        with contextlib.suppress(Crash), ckpt.Manager(tmp_path) as manager:
            at = manager.resume()
            while at.step < last:
                if at.step % 3 == 0:
                    manager.record(at, score=torch.rand(()))
                at.advance()
                manager.after_step(at)
            raise Crash
    assert ["evaluated that step again" in it for it in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"])
def test_the_schedule_free_recipe_keeps_the_scored_weights_and_is_exact(tmp_path, caplog, kind):
    schedulefree = pytest.importorskip("schedulefree")
    scored = {}

    def run(directory, fuse, seed):
        seed_all(seed)
        model = network()
        optimizer = getattr(schedulefree, kind)(model.parameters(), 0.05)

        def train_step(batch):
            fuse()
            optimizer.zero_grad()
            (loss := mse_loss(model(batch[0]), batch[1])).backward()
            optimizer.step()
            return loss

        def validate():
            fuse()
            score = torch.rand(1).item()
            scored[score] = weights_of(model)
            return score

        names = {"model": model, "optimizer": optimizer, "train_step": train_step, "validate": validate}
        loader = DataLoader(Pairs(12), 4, shuffle=True)
        run_recipe(
            "optimizer.eval()", directory, {"every": 1, "overlap": True}, loader=loader, epochs=4, **names
        )
        return weights_of(model)

    assert_exact_after_crashes(tmp_path, run, [4, 2, 2, 3, 2])
    assert saved_weights(tmp_path / "broken", "best") == scored[min(scored)]
    assert warnings_in(caplog) == []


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


def test_a_loop_that_counts_only_epochs_is_saved_at_each(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ckpt.Manager(tmp_path, every_epochs=1) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.epoch < 3:
            for batch in manager.batches(torch.randn(3, 4, 4), at):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    assert [(it["epoch"], it["mid_step"]) for it in ckpt_json("list", tmp_path)] == [
        (it, False) for it in (1, 2, 3)
    ]


def test_the_last_step_takes_one_slot_of_keep_last(tmp_path):
    with ckpt.Manager(tmp_path, every=4, keep_last=2) as manager:
        at = manager.resume()
        for _ in manager.batches(range(12), at):
            at.advance()
            manager.after_step(at)
    assert set(steps_in(tmp_path)) == {8, 12}
