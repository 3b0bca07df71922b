"""The runs that release 0.1.0 stored from Python still open and resume."""

import shutil
from pathlib import Path

import pytest
import torch
import trainers
from support import assert_same, resume_tracked, warnings_in

import ckpt


def copy_of(name, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "runs" / name, tmp_path / name)
    assert {it.status for it in ckpt.Store(run).verify()} == {"ok"}
    return run


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        pytest.param("with_lightning", marks=pytest.mark.frameworks),
        pytest.param("with_huggingface", marks=pytest.mark.frameworks),
    ],
)
def test_a_stored_run_goes_on_as_an_unbroken_one(tmp_path, caplog, name):
    train = getattr(trainers, name)
    run = copy_of(name, tmp_path)
    stored = ckpt.Store(run).pin(trainers.STORED_STEP)
    resumed = train(run, 11)
    assert warnings_in(caplog) == []
    assert ckpt.Store(run).find(stored.step) == stored  # a start from zero would have saved this step again
    torch.testing.assert_close(resumed, train(tmp_path / "unbroken", 11), rtol=1e-5, atol=1e-5)


def test_the_shards_of_two_ranks_are_joined(tmp_path):
    run = copy_of("sharded", tmp_path)
    assert [(it.step, it.world_size) for it in ckpt.Store(run).list()] == [(5, 2), (6, 2)]
    assert_same(ckpt.load(run, 6)["model"]["rows"], trainers.ROWS)
    ckpt.Store(run).rollback(5)
    model = {"rows": torch.zeros_like(trainers.ROWS)}
    assert resume_tracked(run, model=model).step == 5
    assert_same(model["rows"], trainers.ROWS)
