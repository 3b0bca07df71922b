import random

import numpy as np
import pytest
import torch
from support import start_python, warnings_in
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

import ckpt

SIZE = 14


class Numbers(Dataset):
    def __init__(self, noise=None):
        self.noise = noise
        self.loaded = []

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + (self.noise() if self.noise else 0)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class Shuffler:
    def __init__(self):
        self.random = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.random.permutation(SIZE).tolist())


class Counting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))


class Drawing:
    def __iter__(self):
        return (random.randrange(SIZE) for _ in range(SIZE))


def stateful(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Numbers(), 4, shuffle=True, **options)


def train(directory, make_loader, stop_after=None, seed=0):
    """What each step saw of the data and of the global generators."""
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    loader, seen = make_loader(), []
    with ckpt.Manager(directory) as manager:
        if hasattr(loader, "state_dict"):
            manager.track(loader=loader)
        at = manager.resume()
        while at.epoch < 3 and stop_after != f"epoch {at.epoch - 1}":
            for batch in manager.batches(loader, at):
                seen.append(
                    (torch.as_tensor(batch).tolist(), torch.rand(1).item(), random.random(), np.random.rand())
                )
                at.advance()
                manager.after_step(at)
                if at.step == stop_after:
                    return seen
    return seen


LOADERS = {
    "shuffled": lambda: DataLoader(Numbers(), 4, shuffle=True),
    "random transforms": lambda: DataLoader(Numbers(random.random), 4, shuffle=True),
    "workers": lambda: DataLoader(Numbers(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Numbers(), 4, shuffle=True, num_workers=2, persistent_workers=True),
    "generator": lambda: DataLoader(Numbers(), 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "generator, persistent": lambda: DataLoader(
        Numbers(), 4, True, generator=torch.Generator().manual_seed(5), num_workers=1, persistent_workers=True
    ),
    "weighted": lambda: DataLoader(
        Numbers(), 3, sampler=WeightedRandomSampler([1] * SIZE, 14), drop_last=True
    ),
    "distributed": lambda: DataLoader(Numbers(), 2, sampler=DistributedSampler(Numbers(), 2, 0)),
    "unbatched": lambda: DataLoader(Numbers(), None, sampler=WeightedRandomSampler([1] * SIZE, 4)),
    "own generator": lambda: DataLoader(Numbers(), 4, sampler=Shuffler()),
    "list": lambda: [[1], [2], [3], [4]],
    "stateful": stateful,
    "stateful workers": lambda: stateful(num_workers=2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_no_batch_is_repeated_or_skipped(tmp_path, caplog, name):
    unbroken = train(tmp_path / "unbroken", LOADERS[name])
    assert len(unbroken) == 12
    pieces = []
    for seed, stop_after in enumerate([1, 2, 4, "epoch 0", 5, 7, "epoch 1", 12, None]):
        pieces += train(tmp_path / "broken", LOADERS[name], stop_after, seed)
    assert pieces == unbroken
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", ["shuffled", "persistent", "generator"])
def test_an_unbroken_run_is_the_same_as_without_us(tmp_path, name):
    torch.manual_seed(0)
    loader = LOADERS[name]()
    plain = [(batch.tolist(), torch.rand(1).item()) for _ in range(3) for batch in loader]
    assert [it[:2] for it in train(tmp_path, LOADERS[name])] == plain


def test_what_is_passed_over_is_not_loaded(tmp_path):
    train(tmp_path, LOADERS["shuffled"], stop_after=2)
    numbers = Numbers()
    seen = train(tmp_path, lambda: DataLoader(numbers, 4, shuffle=True), stop_after=3)
    assert numbers.loaded == seen[0][0]


def test_the_place_holds_when_the_batch_size_changes(tmp_path):
    order = [it for batch, *_ in train(tmp_path / "unbroken", LOADERS["shuffled"], 4) for it in batch]
    pieces = []
    for batch_size, stop_after in [(4, 1), (3, 2), (3, 3), (1, 4), (2, "epoch 0")]:
        seen = train(
            tmp_path / "broken", lambda size=batch_size: DataLoader(Numbers(), size, True), stop_after
        )
        pieces += [it for batch, *_ in seen for it in batch]
    assert pieces == order


def test_unseeded_transforms_in_workers_are_reported_once(tmp_path, caplog):
    def make_loader():
        return DataLoader(Numbers(np.random.rand), 4, shuffle=True, num_workers=2)

    seen = train(tmp_path, make_loader, stop_after=2) + train(tmp_path, make_loader)
    assert sorted(int(it) for batch, *_ in seen[:4] for it in batch) == list(range(SIZE))
    assert ["not seeded per sample" in it for it in warnings_in(caplog)] == [True]


def test_a_stream_with_no_state_is_read_again(tmp_path, caplog):
    def make_loader():
        return DataLoader(Stream(), 4)

    seen = train(tmp_path / "broken", make_loader, stop_after=2) + train(
        tmp_path / "broken", make_loader, seed=1
    )
    assert seen == train(tmp_path / "unbroken", make_loader)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(("sampler", "advice"), [(Counting, "set_epoch"), (Drawing, "as it goes")])
def test_a_sampler_that_cannot_be_replayed_is_reported(tmp_path, caplog, sampler, advice):
    for stop_after in (2, None):
        train(tmp_path, lambda: DataLoader(Numbers(), 4, sampler=sampler()), stop_after)
    assert [advice in it for it in warnings_in(caplog)] == [True]


def test_workers_of_any_loader_outlive_a_signal_to_the_whole_job(tmp_path):
    script = """if True:
        import subprocess, sys, torch, ckpt
        with ckpt.Manager(sys.argv[1]) as manager:
            at = manager.resume()
            validation = iter(torch.utils.data.DataLoader(range(50), num_workers=1))
            next(validation)
            subprocess.run("trap '' TERM; kill -TERM 0", shell=True)
            assert len(list(validation)) == 49
            at.advance()
            sys.exit(ckpt.EXIT_PREEMPTED if manager.after_step(at).stop else 0)
    """
    process = start_python("-c", script, tmp_path, start_new_session=True)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == ckpt.EXIT_PREEMPTED, errors


def test_a_step_that_miscounts_its_batches_is_reported(tmp_path, caplog):
    with ckpt.Manager(tmp_path) as manager:
        at = manager.resume()
        for index in manager.batches(range(8), at):
            if index % 2:
                at.advance()
    assert ["at.advance()" in it for it in warnings_in(caplog)] == [True]


def test_an_epochs_save_follows_what_ends_the_epoch(tmp_path):
    stats = {"validated": 0}
    with ckpt.Manager(tmp_path, every_epochs=1) as manager:
        manager.track(stats=stats)
        at = manager.resume()
        while at.epoch < 2:
            for _ in manager.batches(range(3), at):
                at.advance()
                manager.after_step(at)
            stats["validated"] += 1
    assert [(it.step, it.epoch, it.batch_index) for it in ckpt.Store(tmp_path).list()] == [
        (3, 1, 0),
        (6, 2, 0),
    ]
    assert [ckpt.load(tmp_path, step)["stats"]["validated"] for step in (3, 6)] == [1, 2]
