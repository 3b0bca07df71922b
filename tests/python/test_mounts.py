"""A trainer and a pruner that see one run through real FUSE mounts, with caching on."""

import contextlib
import fcntl

import pytest
import torch
from mounts import bindfs, rclone, wait_until
from support import assert_same, ckpt_json, run_ckpt, steps_in

import ckpt

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def weights_at(step):
    return torch.randn(1000, generator=torch.Generator().manual_seed(step))


class Trainer(contextlib.AbstractContextManager):
    """Saves every step in the background, and every second one as a major. It leaves pruning to others."""

    def __init__(self, run):
        self.run = run
        self.weights = weights_at(0)
        self.manager = ckpt.Manager(run, every=1, major_every=2, health=False)
        self.manager.track(weights=self.weights)
        self.at = self.manager.resume()

    def __exit__(self, *error):
        return self.manager.__exit__(*error)

    def step(self):
        self.at.advance()
        self.weights.copy_(weights_at(self.at.step))
        self.manager.after_step(self.at)

    def train_to(self, step):
        while self.at.step < step:
            self.step()
        self.manager.wait()

    @contextlib.contextmanager
    def in_the_middle_of_a_save(self):
        """A commit waits for the store's lock, so holding that stops a save with its data written."""
        with (self.run / ".store.lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.step()
            folder = self.run / f"step-{self.at.step:08}"
            wait_until(lambda: any(folder.glob("*manifest.json*")), "the save is about to commit")
            yield
        self.manager.wait()


def prune(run):
    return run_ckpt("prune", run, "--keep-last", 1)


def assert_holds(run, steps):
    assert steps_in(run) == steps
    for step in steps:
        assert_same(ckpt.load(run, step)["weights"], weights_at(step))


def assert_resumes_at(run, step):
    with Trainer(run) as trainer:
        assert trainer.at.step == step
        assert_same(trainer.weights, weights_at(step))


def test_a_major_stays_though_the_pruners_mount_remembers_it_without_a_manifest(tmp_path, disk):
    with bindfs(disk, tmp_path / "cached", cache_seconds=600) as cached:
        with Trainer(disk / "run") as trainer:
            trainer.train_to(1)
            with trainer.in_the_middle_of_a_save():
                assert [it["status"] for it in ckpt_json("list", cached / "run", "--all")] == [
                    "ok",
                    "incomplete",
                ]
            trainer.train_to(3)
        assert not (cached / "run/step-00000002/manifest.json").exists()
        prune(cached / "run")
    assert_holds(disk / "run", [2, 3])
    assert_resumes_at(disk / "run", 3)


def test_a_save_in_progress_stays_though_the_trainers_lock_looks_free(tmp_path, disk):
    with (
        bindfs(disk, tmp_path / "first", cache_seconds=1) as first,
        bindfs(disk, tmp_path / "second", cache_seconds=1) as second,
        Trainer(first / "run") as trainer,
    ):
        trainer.train_to(3)
        with (second / "run/.writer.lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises if the mounts share their locks.
        with trainer.in_the_middle_of_a_save():
            prune(second / "run")
    assert_holds(disk / "run", [2, 3, 4])
    assert_resumes_at(disk / "run", 4)


def files_in(run):
    """Returns None if a file has gone while they were read."""
    with contextlib.suppress(FileNotFoundError):
        paths = [it for it in run.rglob("*") if it.is_file()]
        return {it.relative_to(run): it.read_bytes() for it in paths}


def test_a_run_is_trained_pruned_and_resumed_on_an_rclone_mount(tmp_path, disk):
    with rclone(disk, tmp_path / "first") as mount:
        with Trainer(mount / "run") as trainer:
            # The first save replaces state.json, and rclone can't serve a file that is read just then.
            trainer.train_to(1)
            for step in range(2, 6):
                trainer.step()
                prune(mount / "run")
                trainer.train_to(step)
        prune(mount / "run")
        assert_holds(mount / "run", [2, 4, 5])
        # Each read of a file puts off its upload, so the mount is read only once.
        written = files_in(mount / "run")
        wait_until(lambda: files_in(disk / "run") == written, "rclone has written all back")
    assert_holds(disk / "run", [2, 4, 5])
    with rclone(disk, tmp_path / "second") as mount:
        assert_resumes_at(mount / "run", 5)
