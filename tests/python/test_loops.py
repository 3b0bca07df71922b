"""Whole training loops are stopped and resumed. Those of docs/loops.md run as they are printed.

So do the loops of docs/recipes.md for Accelerate and nanoGPT.
"""

import contextlib

import pytest
import torch
from loops import (
    ACCELERATED,
    LOOPS,
    RECIPES,
    Crash,
    Fuse,
    Pairs,
    assert_exact_after_crashes,
    check_accelerate,
    network,
    run_recipe,
    saved_weights,
    seed_all,
    trainer_parts,
    weights_of,
)
from support import HERE, ckpt_json, run_python, steps_in, warnings_in
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset

import ckpt


def test_the_page_has_no_snippet_without_a_test():
    counts = {heading: len(blocks) for heading, blocks in LOOPS.items() if blocks}
    assert counts == {"The place in the data": 1, "Evaluating other weights": 2}


class LoggedStream(IterableDataset):
    """Keeps its place, and adds a byte to a file for each sample that a worker reads."""

    def __init__(self, log):
        self.pairs, self.index, self.log = Pairs(200), 0, log

    def __iter__(self):
        while self.index < len(self.pairs):
            self.index += 1
            with self.log.open("a") as file:
                file.write(".")
            yield self.pairs[self.index - 1]
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


def test_the_stateful_loader_recipe_is_exact_and_reads_nothing_again(tmp_path, caplog):
    pytest.importorskip("torchdata")
    (code,) = LOOPS["The place in the data"]

    def run(directory, fuse, seed):
        parts = trainer_parts(fuse, seed) | {"stream": LoggedStream(tmp_path / f"{seed}.log"), "epochs": 2}
        return weights_of(run_recipe(code, directory, {}, parts)["model"])

    assert_exact_after_crashes(tmp_path, run, [25, 65])
    assert (tmp_path / "99.log").stat().st_size == 4 * 20  # The last start had steps 81 to 100 left.
    assert warnings_in(caplog) == []


def test_the_moving_average_recipe_keeps_the_scored_weights_and_is_exact(tmp_path, caplog):
    code, _ = LOOPS["Evaluating other weights"]
    scored = {}

    def run(directory, fuse, seed):
        parts = trainer_parts(fuse, seed)
        average = torch.optim.swa_utils.AveragedModel(parts["model"])

        def validate():
            fuse()
            score = torch.rand(1).item()
            scored[score] = weights_of(average.module)
            return score

        parts |= {"average": average, "validate": validate}
        return weights_of(run_recipe(code, directory, {}, parts)["model"]), weights_of(average)

    assert_exact_after_crashes(tmp_path, run, [25, 9, 12, 30])
    assert saved_weights(tmp_path / "broken", "best") == scored[min(scored)]
    assert [it for it in warnings_in(caplog) if "passing over step-00000056" not in it] == []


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
    _, code = RECIPES["Prefetching"]

    def run(directory, fuse=None, seed=0):
        names = run_recipe(code, directory, options, nano_gpt_parts(fuse or Fuse(), seed))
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
    _, code = LOOPS["Evaluating other weights"]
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
        names |= {"loader": DataLoader(Pairs(12), 4, shuffle=True), "epochs": 4}
        run_recipe(code, directory, {"every": 1, "overlap": True}, names)
        return weights_of(model)

    assert_exact_after_crashes(tmp_path, run, [4, 2, 2, 3, 2])
    assert saved_weights(tmp_path / "broken", "best") == scored[min(scored)]
    assert warnings_in(caplog) == []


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
