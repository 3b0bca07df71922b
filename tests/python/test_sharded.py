"""ZeroRedundancyOptimizer and FullyShardedDataParallel (FSDP1)."""

import math
import random

import pytest
import torch
from support import HERE, run_ckpt, torchrun
from test_torchrun import notes

import ckpt
from ckpt._distributed.flat_shards import boxes_of_range


def test_the_boxes_of_a_range_hold_exactly_its_elements_in_order():
    choose = random.Random(0)
    for _ in range(300):
        shape = tuple(choose.randint(1, 4) for _ in range(choose.randint(0, 4)))
        start, stop = sorted(choose.randint(0, math.prod(shape)) for _ in range(2))
        numbers = torch.arange(math.prod(shape)).view(shape)
        boxes = list(boxes_of_range(shape, start, stop))
        parts = [numbers[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in boxes]
        assert [it for part in parts for it in part.flatten().tolist()] == list(range(start, stop))
        assert len(boxes) <= max(2 * len(shape) - 1, 1)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    job = (HERE / "sharded_job.py", folder)
    torchrun(2, *job, "stopped_and_rolled_back")
    (folder / "log.0").rename(folder / "exact.log")
    torchrun(3, *job, "resharded", "tuned_recorded_and_resumed_again", "refused")
    torchrun(2, *job, "resharded")
    torchrun(1, *job, "resharded")
    return folder


@pytest.mark.slow
@pytest.mark.torchrun
@pytest.mark.parametrize("name", ["zero", "flat", "original", "unsharded", "mixed"])
def test_a_resume_after_a_rollback_is_exact(jobs, name):
    for rank in range(2):
        assert (
            notes(jobs, f"{name} broken.steps", rank)[-3:] == notes(jobs, f"{name} unbroken.steps", rank)[2:]
        )
    run_ckpt("diff", jobs / f"{name} broken", jobs / f"{name} unbroken")
    assert (jobs / "exact.log").read_text() == ""


@pytest.mark.slow
@pytest.mark.torchrun
@pytest.mark.parametrize("name", ["zero", "flat", "original"])
def test_checkpoints_are_whole_on_any_number_of_ranks(jobs, name):
    """The job compares each of them with what PyTorch gathers, after the save and after the resume."""
    assert [it.world_size for it in ckpt.Store(jobs / name).list()] == [3, 2, 1]
    run_ckpt("verify", jobs / name)
    run_ckpt("export", jobs / name, 1, "-o", jobs / f"{name}.pt")
    exported = torch.load(jobs / f"{name}.pt")
    assert exported["model"]["2.weight"].shape == (7, 2, 3, 3)
    assert len(exported["optimizer"]["state"]) == 11
    assert notes(jobs, "refused") == [True]
