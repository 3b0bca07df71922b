"""Every sample comes once, wherever in the loader the state lives."""

import contextlib
import itertools
import json
import os
import random
from collections import deque

import numpy as np
import pytest
import torch
from loops import Crash, seed_all
from support import assert_same, warnings_in
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

import ckpt
from ckpt._data import plain

SIZE = 14


class Ring:
    """Shuffles by an epoch that it counts itself, and goes back to its start when it runs out."""

    def __init__(self, size=SIZE):
        self.size, self.epoch, self.place, self.given = size, 0, 0, 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(self.size), self.size)
        while self.place < self.size:
            self.place += 1
            self.given += 1
            yield order[self.place - 1]
        self.epoch, self.place = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": torch.tensor(self.epoch), "place": self.place}

    def load_state_dict(self, state):
        self.epoch, self.place = int(state["epoch"]), state["place"]


class RingStream(Ring, IterableDataset):
    pass


class RingOfBatches(Ring):
    def __iter__(self):
        return ([it, it] for it in super().__iter__())


class Epochs:
    """Its state holds no place."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class EpochsStream(Epochs, IterableDataset):
    pass


class GlobalShuffle(Ring):
    def __iter__(self):
        for index in torch.randperm(SIZE).tolist()[self.place :]:
            self.place += 1
            yield index
        self.place = 0


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


class Repeating(Wrapper):
    """Like a stream that packs tokens, it holds samples that its source has passed."""

    def __iter__(self):
        return (it for item in self.inner for it in (item, item + 100, item + 200))


class OwnNoise:
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + self.noise.random()


class Noisy:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index + torch.rand(1).item()


def torchdata():
    return pytest.importorskip("torchdata.stateful_dataloader")


def resumable_sampler():
    torchdata()
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(range(SIZE), 1, 0)


def prefetched(batches, depth):
    queue = deque(itertools.islice(batches, depth))
    while queue:
        queue.extend(itertools.islice(batches, 1))
        yield queue.popleft()


def train(directory, make, stop=None, seed=0, depth=0, sets_epoch=False, epochs=3, wrap=lambda it: it):
    """Returns what each step saw. `make()` gives the part to track, and the loader.

    `stop` is a kind and a step. The run crashes after that step, or closes at the next batch or epoch.
    """
    seed_all(seed)
    (holder, loader), seen = make(), []
    with contextlib.suppress(Crash), ckpt.Manager(directory, every=1, keep_last=1, health=False) as manager:
        manager.track(seen=seen, **{} if holder is None else {"data": holder})
        at = manager.resume()
        while at.epoch < epochs:
            if sets_epoch:
                loader.dataset.set_epoch(at.epoch)
            batches = manager.batches(wrap(loader), at)
            for batch in prefetched(batches, depth) if depth else batches:
                if stop == ("batch", at.step):
                    manager.save(at)
                    return seen
                batch = batch["n"] if isinstance(batch, dict) else batch
                seen.append((torch.as_tensor(batch).tolist(), torch.rand(1).item()))
                at.advance()
                manager.after_step(at)
                if stop == ("step", at.step):
                    raise Crash
            if stop == ("epoch", at.step):
                break
    return seen


STOPS = [
    ("step", 1),
    ("step", 2),
    ("batch", 3),
    ("step", 4),
    ("batch", 4),
    ("step", 6),
    ("epoch", 8),
    ("step", 9),
]


def assert_exact(folder, make, stops=STOPS, **options):
    unbroken = train(folder / "unbroken", make, **options)
    for seed, stop in enumerate(stops):
        seen = train(folder / "broken", make, stop, seed, **options)
        assert seen == unbroken[: stop[1]], stop
    assert train(folder / "broken", make, None, 99, **options) == unbroken
    return [batch for batch, _ in unbroken]


def by_sampler(sampler, **options):
    return sampler, DataLoader(range(16), 4, sampler=sampler, **options)


def by_stream(stream, **options):
    return stream, DataLoader(stream, 4, **options)


def itself(loader):
    return loader, loader


LOADERS = {
    "stream": lambda: by_stream(RingStream(16)),
    "stream with a short batch": lambda: by_stream(RingStream()),
    "stream that drops a batch": lambda: by_stream(RingStream(18), drop_last=True),
    "stream in a worker": lambda: by_stream(RingStream(), num_workers=1),
    "stream with no place": lambda: by_stream(EpochsStream()),
    "wrapped stream": lambda: (it := RingStream(), DataLoader(Wrapper(it), 4)),
    "stream in a wrapper with a buffer": lambda: (it := RingStream(5), DataLoader(Repeating(it), 4)),
    "dataset with a generator": lambda: (None, DataLoader(Subset(OwnNoise(), range(SIZE)), 4, shuffle=True)),
    "no DataLoader": lambda: itself(RingOfBatches(4)),
    "sampler": lambda: by_sampler(Ring(16)),
    "sampler with a short batch": lambda: by_sampler(Ring()),
    "sampler ahead of a worker": lambda: by_sampler(Ring(), num_workers=1, prefetch_factor=1),
    "sampler with no place": lambda: by_sampler(Epochs()),
    "sampler that shuffles globally": lambda: by_sampler(GlobalShuffle()),
    "sampler in a batch sampler": lambda: (
        it := Ring(),
        DataLoader(range(SIZE), batch_sampler=BatchSampler(it, 4, False)),
    ),
    "batch sampler": lambda: (it := RingOfBatches(4), DataLoader(range(SIZE), batch_sampler=it)),
    "torchdata's sampler": lambda: by_sampler(resumable_sampler()),
    "torchdata's sampler, not tracked": lambda: (None, by_sampler(resumable_sampler())[1]),
    "torchdata's loader": lambda: itself(torchdata().StatefulDataLoader(range(SIZE), 4, shuffle=True)),
    "torchdata's loader of a stream": lambda: itself(torchdata().StatefulDataLoader(RingStream(), 4)),
    "no state, random transforms": lambda: (None, DataLoader(Noisy(), 4, shuffle=True)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_place_is_restored_once(tmp_path, caplog, name):
    assert len(assert_exact(tmp_path, LOADERS[name])) == 12
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", ["stream", "sampler with a short batch", "no state, random transforms"])
def test_batches_that_were_fetched_ahead_are_trained_once(tmp_path, caplog, name, depth):
    stops = [("step", it) for it in range(1, 9)]
    assert len(assert_exact(tmp_path, LOADERS[name], stops, depth=depth)) == 12
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "wrap", [iter, lambda it: itertools.islice(it, 4), lambda it: (x for (x,) in zip(it))]
)
def test_a_loader_that_is_passed_already_started_draws_its_seed_once(tmp_path, caplog, wrap):
    assert_exact(tmp_path, lambda: (None, DataLoader(range(SIZE), 4, shuffle=True)), wrap=wrap)
    assert warnings_in(caplog) == []


class Rest:
    """It has indices, and restores its place by leaving out what it has given."""

    first = given = 0

    def __len__(self):
        return SIZE - self.first

    def __getitem__(self, index):
        self.given = self.first + index + 1
        return self.first + index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.first = self.given = state["given"]


def test_a_dataset_with_indices_may_restore_its_place_by_getting_shorter(tmp_path, caplog):
    assert_exact(tmp_path, lambda: by_stream(Rest()), [("step", 1), ("step", 3)], epochs=1)
    assert warnings_in(caplog) == []


def test_a_dataset_of_another_length_and_a_stream_that_counts_epochs_are_reported(tmp_path, caplog):
    class Counting(IterableDataset):
        __iter__, epoch = Epochs.__iter__, 0

    train(tmp_path / "a", lambda: (None, DataLoader(range(14), 4)), ("step", 1))
    train(tmp_path / "a", lambda: (None, DataLoader(range(13), 4)))
    train(tmp_path / "b", lambda: (None, DataLoader(Counting(), 4)))
    length, count = warnings_in(caplog)
    assert "had 14 samples" in length and "counts epochs by itself" in count


def test_a_stream_that_holds_its_place_is_not_read_again(tmp_path):
    train(tmp_path, LOADERS["stream"], ("step", 2))
    stream = RingStream(16)
    train(tmp_path, lambda: by_stream(stream), ("step", 3))
    assert stream.given == 4


def test_a_rollback_within_one_process_takes_the_stream_back(tmp_path):
    stream, loader = LOADERS["stream"]()
    with ckpt.Manager(tmp_path, every=2) as manager:
        manager.track(data=stream)
        passes = []
        for _ in range(2):
            at = manager.resume()
            for batch in itertools.islice(manager.batches(loader, at), 3):
                passes.append(batch.tolist())
                at.advance()
                if len(passes) < 3:
                    manager.after_step(at)
    assert passes[2] == passes[3] != passes[4]


def numbers(shards):
    for shard in shards:
        yield from ({"n": it} for it in range(7 * shard, 7 * shard + 7))


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    folder = tmp_path_factory.mktemp("streams")
    files = [folder / f"{shard}.jsonl" for shard in range(2)]
    for shard, path in enumerate(files):
        path.write_text("".join(json.dumps(it) + "\n" for it in numbers([shard])))

    def generated():
        return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": [0, 1]})

    def from_files():
        # Unlike load_dataset(), this reader never asks a server.
        from datasets.io.json import JsonDatasetReader

        return JsonDatasetReader(
            list(map(str, files)), streaming=True, cache_dir=str(folder / "cache")
        ).read()

    return {
        "generated": generated,
        "files": from_files,
        "mapped": lambda: from_files().map(lambda rows: rows, batched=True, batch_size=3),
        "shuffled": lambda: generated().shuffle(seed=1, buffer_size=6),
    }


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "way", "sets_epoch"),
    [
        ("generated", "tracked", False),
        ("generated", "in a worker", True),
        ("generated", "torchdata", False),
        ("generated", "torchdata's worker", True),
        ("files", "tracked", True),
        ("mapped", "tracked", False),
        ("shuffled", "tracked", True),
        ("shuffled", "untracked", True),
        ("shuffled", "torchdata", True),
    ],
)
def test_a_datasets_stream_resumes_exactly(tmp_path, caplog, streams, name, way, sets_epoch):
    def make():
        stream, workers = streams[name](), int("worker" in way)
        if "torchdata" in way:
            return itself(torchdata().StatefulDataLoader(stream, 4, num_workers=workers))
        return None if way == "untracked" else stream, DataLoader(stream, 4, num_workers=workers)

    batches = assert_exact(tmp_path, make, sets_epoch=sets_epoch)
    assert sorted(itertools.chain(*batches)) == sorted(3 * list(range(SIZE)))
    assert warnings_in(caplog) == []


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(os.urandom(SIZE))


class Drawing(IterableDataset):
    def __iter__(self):
        return (torch.rand(1).item() for _ in range(SIZE))


@pytest.mark.parametrize(
    ("stream", "stop", "words"),
    [
        (Unseeded, ("step", 2), "other batches"),
        (Drawing, ("step", 3), "also uses"),
        (RingStream, ("epoch", 4), "not tracked"),
    ],
)
def test_a_stream_that_cannot_be_repeated_is_reported_once(tmp_path, caplog, stream, stop, words):
    for it in (stop, None):
        train(tmp_path, lambda: (None, DataLoader(stream(), 4)), it)
    assert [words in it for it in warnings_in(caplog)] == [True]


def test_a_state_comes_back_from_its_text():
    state = {
        1: [None, True, 2**70, float("inf"), "a", b"\0", (1, [2])],
        (2, 3): [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.zeros(0, 2)],
        "numpy": [np.arange(6).reshape(2, 3).T, np.float32(1), np.random.RandomState(0).get_state()],
        "others": [{1, 2}, deque([1], 3)],
    }
    assert_same(plain.from_text(plain.to_text(state)), state)
    assert plain.to_text({"other": Ring()}) is None
    assert plain.digest(Ring(1)) == plain.digest(Ring(1)) != plain.digest(Ring(2))
