import ast

import pytest
import torch
from support import EXAMPLE, FIXED_TEXT, HERE, assert_same, ckpt_json, run_ckpt, torchrun

import ckpt

pytestmark = pytest.mark.torchrun


def run_job(folder, ranks, *scenarios, restarts=0):
    return torchrun(ranks, HERE / "jobs.py", folder, *scenarios, restarts=restarts)[1]


def notes(folder, name, rank=0):
    """Reads the values that a rank has written with note() in jobs.py."""
    return [ast.literal_eval(it) for it in (folder / f"{name}.{rank}").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_with_one_rank_killed_in_a_save_ddp_resumes_bit_for_bit(tmp_path, ranks):
    run_job(tmp_path, ranks, "killed_in_a_save", restarts=1)
    assert notes(tmp_path, "left") in ([[(3, "ok"), (6, "incomplete")]], [[(3, "ok")]])
    for rank in range(ranks):
        broken, unbroken = (notes(tmp_path, f"{it}.steps", rank) for it in ("broken", "unbroken"))
        assert broken[-12:] == unbroken[3:]
    run_ckpt("diff", tmp_path / "broken", tmp_path / "unbroken")
    own = ckpt.load(tmp_path / "broken", only="ranks")["ranks"].value[1]
    assert not own["model.1.running_mean"].equal(ckpt.load(tmp_path / "broken")["model"]["1.running_mean"])
    assert [it["status"] for it in ckpt_json("verify", tmp_path / "broken")] == ["ok"] * 5
    assert "differs" not in (tmp_path / "log.0").read_text()


def test_no_save_is_lost_to_a_rank_that_records_or_waits_ahead_of_the_others(tmp_path):
    run_job(
        tmp_path,
        2,
        "overlapped_with_calls_on_rank_0",
        "sharded_with_a_late_record",
        "overlapped_with_uneven_steps",
    )
    uneven = [it.step for it in ckpt.Store(tmp_path / "uneven").list()]
    assert {2, 8} <= set(uneven)
    for step in uneven:
        assert ckpt.load(tmp_path / "uneven", step)["model"]["1.weight"].unique().tolist() == [step]
    assert notes(tmp_path, "durable") == [2]
    for step in (1, 2, 3):
        assert_same(
            dict(ckpt.load(tmp_path / "overlap", step)["model"]),
            dict(torch.load(tmp_path / f"overlap.{step}.pt")),
        )
    saved = ckpt.load(tmp_path / "late", 1)["model"]
    assert all(saved[name].equal(it) for name, it in torch.load(tmp_path / "late.0.pt").items())
    for name in ("overlap", "late"):
        assert ckpt.Store(tmp_path / name).find(1).metrics == {"score": 0.5}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Starting torchrun takes seconds, so several tests share these jobs of 2 ranks, then 3, then 1."""
    folder = tmp_path_factory.mktemp("jobs")
    run_job(folder, 2, "resharded", "through_dcp")
    run_job(folder, 3, "resharded", "through_dcp", "sharded_and_stopped", "alarmed", "signalled")
    run_job(folder, 1, "resharded", "through_dcp")
    return folder


@pytest.mark.slow
def test_fsdp2_resumes_on_any_number_of_ranks_at_its_place_in_the_data(jobs):
    assert [it.world_size for it in ckpt.Store(jobs / "fsdp").list()] == [2, 3, 1]
    seen = [index for rank in range(3) for _, batch, _ in notes(jobs, "fsdp.steps", rank) for index in batch]
    assert len(set(seen)) == len(seen) == ckpt.Store(jobs / "fsdp").find("latest").samples == 36
    log = (jobs / "log.0").read_text()
    assert "rank 2 will have rank 0's buffers and other values, and no saved state for rng" in log
    assert "what ranks 1 to 2 alone had is dropped" in log
    run_ckpt("diff", jobs / "fsdp broken", jobs / "fsdp unbroken")


@pytest.mark.slow
def test_shards_are_saved_without_gathering_and_joined_by_export(jobs):
    folder = ckpt.Store(jobs / "fsdp").find(6).path
    assert [it.stat().st_size > 200 for it in folder.glob("*.data")] == [True] * 3
    run_ckpt("export", folder, "-o", jobs / "joined.pt")
    joined = torch.load(jobs / "joined.pt")
    assert joined["model"]["0.weight"].shape == (7, 4) and "ranks" not in joined
    assert_same(joined["model"], ckpt.load(folder)["model"])


@pytest.mark.slow
def test_dcp_gets_retention_and_checksums(jobs):
    assert [(it.step, it.world_size) for it in ckpt.Store(jobs / "dcp").list()] == [(5, 1), (6, 1)]
    saved, expected = ckpt.load(jobs / "dcp"), torch.load(jobs / "expected_dcp.pt")
    assert saved["extra"] == expected["extra"]
    assert_same(saved["model"], expected["model"])


@pytest.mark.slow
def test_an_alarm_or_a_signal_on_one_rank_makes_all_save_one_step(jobs):
    for name, first, reason in (("alarm", 1, "rank 1: "), ("signal", 5, "rank 2: stopped by signal 10")):
        saves = [notes(jobs, f"{name}.saves", rank)[0] for rank in range(3)]
        assert saves[0] == saves[1] == saves[2]
        assert saves[0] in [(it, name == "signal", 4 if name == "alarm" else 0) for it in (first, first + 1)]
        saved = ckpt.Store(jobs / name).find(saves[0][0])
        assert saved.kind == "emergency" and saved.reason.startswith(reason)
    assert ckpt.Store(jobs / "signal").find(2).metrics == {"score": 0.5}


@pytest.mark.slow
def test_tuning_meets_real_out_of_memory_errors(tmp_path):
    errors = run_job(tmp_path, 2, "tuned_with_one_small_rank", "tuned_with_communication_buffers", restarts=3)
    assert "out of memory at size 16 while other ranks were in a collective" in errors
    for rank in range(2):
        outside = notes(tmp_path, "outside", rank)
        assert outside == notes(tmp_path, "outside") and set(outside) in ({10}, {11})
        assert set(notes(tmp_path, "inside", rank)) == {8}
        assert notes(tmp_path, "together", rank) == notes(tmp_path, "together")
        assert 1 < notes(tmp_path, "together")[0] < notes(tmp_path, "alone", rank)[0]


@pytest.mark.slow
def test_the_example_goes_from_ddp_to_fsdp2(tmp_path):
    (tmp_path / "text").write_bytes((FIXED_TEXT / "text.txt").read_bytes()[: 64 * 25])
    command = (
        EXAMPLE,
        "--dir",
        tmp_path / "run",
        "--data",
        tmp_path / "text",
        "--batch-size",
        4,
        "--device",
        "cpu",
    )
    torchrun(2, *command, "--epochs", 1)
    assert torchrun(2, *command, "--epochs", 2, "--shard")[0].startswith("step 4 loss ")
    assert ckpt.Store(tmp_path / "run").find("latest").samples == 48


@pytest.mark.slow
@pytest.mark.frameworks
def test_lightning_resumes_bit_for_bit_under_ddp(tmp_path):
    run_job(tmp_path, 2, "with_lightning")
    assert ckpt.Store(tmp_path / "run").find("best").world_size == 2


@pytest.mark.slow
@pytest.mark.frameworks
def test_huggingface_resumes_bit_for_bit_under_ddp(tmp_path):
    run_job(tmp_path, 2, "with_huggingface")
    assert ckpt.Store(tmp_path / "run").find("latest").samples == 48  # Accelerate pads an epoch's last batch
