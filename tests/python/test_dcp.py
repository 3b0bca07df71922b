import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, save_tracked, small_model, steps_in
from torch.distributed.checkpoint.api import CheckpointException

import ckpt
from ckpt.dcp import StorageReader, StorageWriter


def state(number):
    tied = torch.full((3, 2), float(number))
    return {
        "model": {"a": tied, "b": tied, "empty": torch.ones(0, 3), "scalar": torch.tensor(number)},
        "groups": [{"lr": 0.1 * number, "betas": (0.9, number)}],
        "moments": {0: tied.t(), 1: None},
        "name": str(number),
    }


def test_one_process_saves_and_loads_by_step(tmp_path):
    for number in (1, 2, 3):
        dcp.save(
            state(number), storage_writer=StorageWriter(tmp_path, step=10 * number, loss=0.5, keep_last=2)
        )
    assert steps_in(tmp_path) == [20, 30]
    loaded = state(0)
    dcp.load(loaded, storage_reader=StorageReader(tmp_path, 20))
    assert_same(loaded["model"], state(2)["model"])
    assert loaded["groups"] == state(2)["groups"] and loaded["name"] == "2"
    halves = {"model": {"a": torch.zeros(3, 2, dtype=torch.float16)}}
    dcp.load(halves, storage_reader=StorageReader(tmp_path))
    assert halves["model"]["a"].eq(3).all()


def test_it_reads_what_a_manager_has_saved(tmp_path):
    save_tracked(tmp_path, model=small_model(1))
    loaded = {"model": small_model(2).state_dict()}
    dcp.load(loaded, storage_reader=StorageReader(tmp_path))
    assert_same(loaded["model"], small_model(1).state_dict())


def test_a_failed_save_does_not_block_the_next(tmp_path):
    with pytest.raises(CheckpointException, match="not a dense tensor"):
        dcp.save({"graph": torch.eye(2).to_sparse()}, storage_writer=StorageWriter(tmp_path))
    dcp.save(state(1), storage_writer=StorageWriter(tmp_path))
    assert [(it.step, it.status) for it in ckpt.Store(tmp_path).list(all=True)] == [(1, "ok")]


def test_a_flipped_byte_fails_the_load_and_names_the_tensor(tmp_path):
    dcp.save({"weights": torch.randn(100)}, storage_writer=StorageWriter(tmp_path))
    data = next(tmp_path.glob("*/*.data"))
    content = bytearray(data.read_bytes())
    content[-1] ^= 1
    data.write_bytes(content)
    with pytest.raises(CheckpointException, match="the tensor weights does not match its checksum"):
        dcp.load({"weights": torch.zeros(100)}, storage_reader=StorageReader(tmp_path))
