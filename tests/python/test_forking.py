"""`ckpt fork` and Store.fork()."""

import json
import os
import shutil

import pytest
import torch
from scripted import finish, started, starts_of, trainer, wait_for_trainer
from support import assert_same, ckpt_json, run_ckpt, small_model, steps_in, torchrun, warnings_in
from torch.utils.data import DataLoader

import ckpt

ROWS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


def train(directory, steps, **options):
    model = small_model().cpu()
    optimizer = torch.optim.AdamW(model.parameters())
    with ckpt.Manager(directory, every=3, **options) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while True:
            for batch in manager.batches(DataLoader(ROWS, 8, shuffle=True), at):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                at.advance(len(batch))
                manager.after_step(at, loss=loss)
                if at.step == steps:
                    return model.state_dict()


def inodes_in(folder):
    return {it.stat().st_ino for it in folder.glob("rank-*")}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_fork_goes_on_bit_for_bit_and_outlives_its_source(tmp_path, caplog, overlap):
    source, fork = tmp_path / "source", tmp_path / "deep/fork"
    expected = train(source, 14, overlap=overlap, keep_last=4)
    added = ckpt_json("fork", source, 6, fork)
    assert (added["step"], added["epoch"], added["batch_index"]) == (6, 1, 1)
    assert added["reason"] == f"forked from {source}/step-00000006"
    assert inodes_in(fork / added["id"]) == inodes_in(source / added["id"])
    assert ckpt_json("status", fork)[0]["state"] == "stopped"
    shutil.rmtree(source)
    assert_same(train(fork, 14, overlap=overlap, keep_last=4), expected)
    assert warnings_in(caplog) == [] and steps_in(fork) == [6, 9, 12, 14]
    assert f"from {source}/step-00000006" in run_ckpt("log", fork).stdout


def test_it_leaves_a_running_source_alone_and_takes_its_policy_but_not_its_mirror(tmp_path):
    source = tmp_path / "source"
    with started(trainer(source, "--keep-last", 1, "--mirror", tmp_path / "mirror")) as process:
        wait_for_trainer(source)
        run_ckpt("save", source)
        forks = [ckpt.Store(source).fork("latest", tmp_path / f"fork{it}") for it in range(5)]
        assert process.poll() is None
    for info in forks:
        store = ckpt.Store(info.path.parent)
        assert (store.policy(), store.status().mirror, store.verify()[0].status) == (
            {"keep_last": 1},
            None,
            "ok",
        )
    stores = [json.loads((it / "state.json").read_text())["store"] for it in (source, tmp_path / "fork0")]
    assert stores[0] != stores[1]


def test_it_takes_an_abandoned_branch_and_the_data_that_a_rewind_leaves_out(tmp_path):
    source = tmp_path / "source"
    finish(trainer(source, "--steps", 60, "--bad-from-batch", 35))
    run_ckpt("rollback", source, "--before-spike", "--skip-data")
    run_ckpt("fork", source, tmp_path / "healed")
    finish(trainer(tmp_path / "healed", "--steps", 60, "--bad-from-batch", 35))
    assert starts_of(tmp_path / "healed") == steps_in(source)[-1:]
    assert ckpt.Store(tmp_path / "healed").find("latest").loss == 1
    assert "accept_unhealthy" in run_ckpt("fork", source, "step-00000060", tmp_path / "bad").stderr


def test_it_copies_where_it_can_t_link(tmp_path):
    for step in (1, 2):
        ckpt.save(
            tmp_path / "run",
            {"w": torch.full((9,), step)},
            step=step,
            mirror=tmp_path / "mirror",
            keep_local=1,
        )
    for number, source in enumerate(["run", "mirror"]):
        run_ckpt("fork", tmp_path / source, 1, tmp_path / str(number))
        assert ckpt.load(tmp_path / str(number))["w"].eq(1).all()
        assert {it.stat().st_nlink for it in (tmp_path / str(number)).glob("*/rank-*")} == {1}


@pytest.mark.slow
@pytest.mark.buckets
def test_from_a_bucket(tmp_path, bucket):
    url, weights = f"s3://{bucket.name}/run", torch.randn(3_000_000)
    ckpt.save(tmp_path / "run", {"w": weights}, step=1, mirror=url)
    run_ckpt("fork", url, tmp_path / "fork")
    assert ckpt.load(tmp_path / "fork")["w"].equal(weights)
    assert [(it["path"], it["step"]) for it in ckpt_json("status", url)] == [(url, 1)]


def test_another_tool_s_checkpoint_is_imported(tmp_path):
    torch.save({"model": small_model().state_dict()}, tmp_path / "step5.pt")
    assert ckpt.Store(tmp_path).fork(5, tmp_path / "fork").step == 5


def test_refusals_change_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        ckpt.save(name, {"w": torch.ones(99)}, step=1)
    torch.save({"w": torch.ones(1)}, "step5.pt")
    before = {it: it.stat().st_mtime_ns for it in tmp_path.rglob("*")}
    for arguments, message, code in [
        (["b"], "is a run already", 1),
        (["a"], "is the run itself", 1),
        (["a/ckpt.toml"], "is a file", 2),
        (["."], "another tool's checkpoints", 1),
        (["b/step-00000001/x"], "outside of it", 2),
        (["best"], "write ./best", 2),
        (["Latest"], "write ./Latest", 2),
        (["step-00000001"], "write ./step-00000001", 2),
        ([7, "c"], "no checkpoint at step 7", 1),
    ]:
        assert message in run_ckpt("fork", "a", *arguments, expect=code).stderr
    assert {it: it.stat().st_mtime_ns for it in tmp_path.rglob("*")} == before

    with next(tmp_path.glob("a/*/*.data")).open("r+b") as data:
        data.seek(-1, os.SEEK_END)
        data.write(b"?")
    assert "checksum" in run_ckpt("fork", "a", "c", expect=3).stderr
    assert not (tmp_path / "c").exists()


JOB = """
import ckpt, sys, torch
with ckpt.Manager(sys.argv[1], every=2) as manager:
    own = torch.zeros(3)
    manager.track_per_rank(own=own)
    at = manager.resume()
    torch.manual_seed(at.rank) if at.step == 0 else None
    while at.step < 6:
        own += torch.rand(3)
        at.advance(1)
        manager.after_step(at)
"""


@pytest.mark.slow
@pytest.mark.torchrun
def test_each_rank_gets_its_own_state_back(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    torchrun(2, tmp_path / "job.py", tmp_path / "source")
    run_ckpt("fork", tmp_path / "source", 2, tmp_path / "fork")
    assert "bit for bit" not in torchrun(2, tmp_path / "job.py", tmp_path / "fork")[1]
    assert steps_in(tmp_path / "fork") == [2, 4, 6]
    run_ckpt("diff", tmp_path / "source", tmp_path / "fork", "--only", "own,ranks", "--rng")
