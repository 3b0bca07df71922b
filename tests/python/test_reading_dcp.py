"""Reads the folders that PyTorch's own Distributed Checkpoint writes."""

import pickle
import random
import shutil
import subprocess

import dcp_job
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, ckpt_json, peak_mib_of, resume_tracked, run_ckpt, torchrun
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import ckpt


@pytest.fixture(scope="module", params=[1, 3])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"ranks-{request.param}")
    torchrun(request.param, dcp_job.__file__, folder, "save")
    return folder, request.param


def sorted_by_key(tree):
    if isinstance(tree, dict):
        return {key: sorted_by_key(tree[key]) for key in sorted(tree)}
    return [sorted_by_key(it) for it in tree] if isinstance(tree, list) else tree


@pytest.mark.torchrun
def test_it_loads_what_pytorch_s_own_converter_gives(job, tmp_path):
    folder = job[0] / "plain/step-3"
    dcp_to_torch_save(folder, tmp_path / "theirs.pt")
    loaded = ckpt.load(folder)
    assert_same(sorted_by_key(loaded), sorted_by_key(torch.load(tmp_path / "theirs.pt", weights_only=False)))
    assert all(it.equal(dcp_job.CUBE) for it in loaded["other"]["cubes"].values())
    assert list(loaded["model"]) == list(dcp_job.trainer_parts()[0].state_dict())
    info = ckpt_json("inspect", folder / ".metadata")
    assert (info["format"], info["step"]) == ("Distributed Checkpoint", 3)
    run_ckpt("verify", folder)


@pytest.mark.torchrun
@pytest.mark.parametrize("name", ["plain/step-3", "tutorial/step-3", "torchtitan/newest"])
def test_export_and_import(job, tmp_path, name):
    folder, expected = job[0] / name, torch.load(job[0] / "at_3.pt")
    run_ckpt("export", folder, "-o", tmp_path / "model.safetensors", "--only", "model")
    assert_same(
        sorted_by_key(safetensors.torch.load_file(tmp_path / "model.safetensors")), sorted_by_key(expected)
    )
    run_ckpt("diff", folder, job[0] / "at_3.pt", "--only", "model")
    run_ckpt("diff", folder, job[0] / "at_6.pt", "--only", "model", expect=5)

    run_ckpt("import", folder, tmp_path / "run")
    run_ckpt("diff", folder, tmp_path / "run")
    model, optimizer, scheduler = dcp_job.trainer_parts()
    at = resume_tracked(tmp_path / "run", model=model, optimizer=optimizer, scheduler=scheduler)
    assert at.step == 3
    dcp_job.train(model, optimizer, scheduler, range(3, 6))
    torch.testing.assert_close(model.state_dict(), torch.load(job[0] / "at_6.pt"))


@pytest.mark.slow
@pytest.mark.torchrun
def test_a_sharded_job_goes_on_from_the_import_bit_for_bit(job):
    folder, ranks = job
    run_ckpt("import", folder / "torchtitan/newest", folder / "imported")
    torchrun(ranks, dcp_job.__file__, folder, "resume")
    assert_same(torch.load(folder / "resumed.pt"), torch.load(folder / "at_6.pt"))


def save_in_boxes(folder, whole, cuts):
    """Saves one tensor in a grid of shards with a file each, as the ranks of a mesh would."""
    dcp.save({"w": whole}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (place,) = metadata.storage_data.values()
    boxes = [([], whole)]
    for dimension, ends in enumerate(cuts):
        spans = list(zip([0, *ends], [*ends, whole.shape[dimension]], strict=True))
        boxes = [([*at, a], it.narrow(dimension, a, b - a)) for at, it in boxes for a, b in spans]
    metadata.storage_data, metadata.state_dict_metadata["w"].chunks = {}, []
    for rank, (offset, box) in enumerate(boxes):
        path = folder / f"__{rank}_0.distcp"
        torch.save(box.mT.clone(memory_format=torch.contiguous_format).mT if rank % 2 else box.clone(), path)
        metadata.state_dict_metadata["w"].chunks.append(ChunkStorageMetadata(torch.Size(offset), box.shape))
        metadata.storage_data[MetadataIndex("w", offset)] = type(place)(path.name, 0, path.stat().st_size)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return metadata


@pytest.mark.parametrize("seed", range(8))
def test_any_grid_of_shards_is_joined(tmp_path, seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 9) for _ in range(draw.randint(2, 4))] if seed else [3, 1500, 1100]
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    save_in_boxes(tmp_path, whole, [sorted(draw.sample(range(1, it), min(it - 1, 2))) for it in shape])
    assert_same(ckpt.load(tmp_path)["w"], whole)


def test_more_files_than_a_process_may_have_open(tmp_path):
    whole = torch.randn(20, 30)
    save_in_boxes(tmp_path / "step-1", whole, [list(range(1, 20)), list(range(1, 30))])
    subprocess.run("ulimit -n 256; ckpt export step-1 -o w.safetensors", shell=True, cwd=tmp_path, check=True)
    assert_same(safetensors.torch.load_file(tmp_path / "w.safetensors")["w"], whole)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "step-1", save_in_boxes(tmp_path / "step-1", torch.full((8, 8), 1.5), [[4], []])


def test_a_flipped_bit_fails_every_reader_and_names_the_file(saved, tmp_path):
    shard = saved[0] / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes().replace(b"\0\0\xc0\x3f", b"\1\0\xc0\x3f", 1))
    assert "w in __1_0.distcp" in run_ckpt("verify", saved[0], expect=3).stdout
    for command in (["export", saved[0], "-o", tmp_path / "a.pt"], ["import", saved[0], tmp_path / "run"]):
        assert "CRC" in run_ckpt(*command, expect=3).stderr
    assert not (tmp_path / "a.pt").exists()
    with pytest.raises(ckpt.Error, match="CRC"):
        ckpt.load(saved[0])


def drop_a_shard(metadata):
    metadata.state_dict_metadata["w"].chunks.pop()


def point_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../secret"


def compress(metadata):
    next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.zstd/1"]


def claim_a_long_list(metadata):
    metadata.planner_data = {"w": ("list", 10**15)}


@pytest.mark.parametrize(
    ("change", "message", "code"),
    [
        (drop_a_shard, "leave a gap", 3),
        (point_outside, "is not in the checkpoint's folder", 3),
        (compress, "stream.zstd", 1),
        (claim_a_long_list, "a list has the position", 3),
    ],
)
def test_bad_metadata_is_refused_with_its_cause(saved, change, message, code):
    folder, metadata = saved
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert message in run_ckpt("inspect", folder, expect=code).stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        ("rm .metadata", "it has no .metadata"),
        ("rm __1_0.distcp", "__1_0.distcp is missing"),
        ("truncate -s -1 __0_0.distcp", "__0_0.distcp: it is truncated"),
        ("truncate -s -9 .metadata", ".metadata: the pickle, at byte"),
    ],
)
def test_an_unfinished_folder_says_what_it_lacks(saved, spoil, message):
    subprocess.run(spoil.split(), cwd=saved[0], check=True)
    assert message in run_ckpt("inspect", saved[0], expect=3).stderr


def test_a_plain_optimizer_keeps_its_numbers_and_the_folder_may_have_any_name(tmp_path):
    model, optimizer, scheduler = dcp_job.trainer_parts()
    dcp_job.train(model, optimizer, scheduler, range(2))
    dcp.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2},
        checkpoint_id=tmp_path / "a",
    )
    shutil.move(tmp_path / "a", tmp_path / "any name")
    run_ckpt("export", tmp_path / "any name", "-o", tmp_path / "a.pt")
    exported = torch.load(tmp_path / "a.pt")
    assert exported["step"] == 2
    assert_same(exported["optimizer"], optimizer.state_dict())


def test_weights_beside_other_parts_are_told_from_them(tmp_path):
    weights = {"logit_scale": torch.tensor(2.0), "visual.w": torch.ones(2)}
    dcp.save(
        weights | {"step": torch.tensor(7), "chained_0.optimizer.m": torch.ones(2)},
        checkpoint_id=tmp_path / "a",
    )
    run_ckpt("export", tmp_path / "a", "-o", tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt")["model"], weights)


@pytest.mark.slow
def test_a_large_folder_streams(tmp_path):
    whole = torch.empty(10_000, 10_000).normal_()
    save_in_boxes(tmp_path / "step-1", whole, [[5000], [3000, 6000]])
    peak = peak_mib_of("export", tmp_path / "step-1", "-o", tmp_path / "w.safetensors")
    print("peak MiB:", peak)
    assert peak < 128
    assert safetensors.torch.load_file(tmp_path / "w.safetensors")["w"].equal(whole)
