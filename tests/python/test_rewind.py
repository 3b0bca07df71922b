import math
import random

import pytest
import torch
from rewinding import BATCHES, Numbered, check_resumes, left_out, shuffled_by_epoch, train, window_around
from support import HERE, run_python, warnings_in
from torch.utils.data import DataLoader, IterableDataset

import ckpt


class Stream(IterableDataset):
    def __iter__(self):
        rows = Numbered()
        return (rows[index] for index in range(len(rows)))


def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(Numbered(), 2, True)


LOADERS = {
    "shuffled": lambda: DataLoader(Numbered(), 2, shuffle=True),
    "random transforms": lambda: DataLoader(Numbered(noise=0.1), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": stateful,
    "iterator": lambda: lambda: iter(list(DataLoader(Numbered(), 2, generator=torch.Generator()))),
    "workers": lambda: DataLoader(Numbered(), 2, True, num_workers=1, persistent_workers=True),
}
# The divergence is seen 50 steps after its poison.
PLACES = {"in one epoch": (1, 30), "seen in the next epoch": (0, 90), "over two epochs": (0, 115)}


def other_warnings(caplog):
    usual = ("goes back to", "not finite", "its next start rewinds")
    return [it for it in warnings_in(caplog) if not any(words in it for words in usual)]


@pytest.mark.parametrize("poison", PLACES.values(), ids=PLACES)
def test_only_the_windows_batches_are_left_out(tmp_path, poison, caplog):
    clean = train(tmp_path / "clean", shuffled_by_epoch, None, every=1000)[1]
    weights, seen = train(tmp_path / "run", shuffled_by_epoch, poison, keep_last=4)
    assert seen == [it for it in clean if tuple(it[:2]) not in window_around(poison)]
    assert "nan" not in str(weights)
    assert ckpt.Store(tmp_path / "run").find("latest").step == 3 * BATCHES - 31
    assert ckpt.load(tmp_path / "run")["scheduler"]["last_epoch"] == 3
    assert other_warnings(caplog) == []


@pytest.mark.slow
@pytest.mark.parametrize("poison", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("loader", LOADERS)
def test_a_crash_near_a_rewind_changes_no_bit(tmp_path, loader, poison, caplog):
    def run(directory, fuse, seed):
        return train(directory, LOADERS[loader], poison, fuse, seed, epochs=2, overlap=loader == "shuffled")

    assert left_out(check_resumes(tmp_path, run, poison)[1], 2) == window_around(poison)
    assert other_warnings(caplog) == []


@pytest.mark.parametrize("poison", [(0, 115), (1, 10)])
def test_each_checkpoint_around_a_window_resumes_exactly(tmp_path, poison):
    unbroken = train(tmp_path, LOADERS["shuffled"], poison, every=1, every_epochs=1, epochs=2)
    start = poison[0] * BATCHES + poison[1] - 10
    near = [it for it in ckpt.Store(tmp_path).list() if abs(it.step - start) <= 1 and it.epoch >= poison[0]]
    assert len(near) > 1
    for info in reversed(near):
        ckpt.Store(tmp_path).rollback(info.id)
        assert train(tmp_path, LOADERS["shuffled"], poison, seed=5, every=1000, epochs=2) == unbroken


def test_a_window_is_counted_in_steps_when_gradients_are_accumulated(tmp_path):
    seen = train(tmp_path, shuffled_by_epoch, (1, 1), accumulation=2)[1]
    assert left_out(seen) == [divmod(it, BATCHES) for it in range(BATCHES - 20, BATCHES + 42)]


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()])
def test_a_loop_that_draws_its_batches_gets_other_ones(tmp_path, draw):
    def run(rewind, poison=None, folder="run"):
        random.seed(0)
        torch.manual_seed(0)
        drawn = []
        with ckpt.Manager(tmp_path / folder, every=10, rewind=rewind, health=False) as manager:
            manager.track(drawn=drawn)
            at = manager.resume()
            while at.step < 200:
                drawn.append(draw())
                at.advance()
                manager.after_step(at, loss=math.nan if poison in drawn else 1.0)
        return drawn

    clean = run(False, folder="clean")
    healed = run(True, clean[104])
    assert healed[:94] == clean[:94] and not set(healed[94:]) & set(clean)
    ckpt.Store(tmp_path / "run").rollback(90)
    assert run(False) == healed


def test_a_loop_that_counts_epochs_itself_is_told_if_it_ends_too_soon(tmp_path):
    state = {"is_broken": False}
    with (
        pytest.raises(ckpt.Error, match=r"while at\.epoch"),
        ckpt.Manager(tmp_path, every=10, rewind=True) as manager,
    ):
        manager.track(state=state)
        at = manager.resume()
        for _epoch in range(2):
            for batch in manager.batches(range(100), at):
                state["is_broken"] |= batch == 90
                at.advance()
                manager.after_step(at, loss=math.nan if state["is_broken"] else 1.0)
    assert ckpt.Store(tmp_path).find("latest").step == 80


def test_a_step_that_ignores_the_rewound_position_raises(tmp_path):
    with (
        pytest.raises(ckpt.Error, match="has been rewound"),
        ckpt.Manager(tmp_path, every=10, rewind=True) as manager,
    ):
        manager.resume()
        for step in range(1, 300):
            manager.after_step(ckpt.Progress(step), loss=math.nan if step > 100 else 1.0)


@pytest.mark.slow
@pytest.mark.torchrun
def test_ddp_and_fsdp2_rewind_on_all_ranks(tmp_path):
    launch = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    run_python(*launch, HERE / "rewinding.py", tmp_path)
