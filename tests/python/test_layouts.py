"""Lists, prunes and rolls back the folders of other tools."""

import json
import os
import shutil
import subprocess

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from layouts import (
    DEEPSPEED,
    STEPS,
    TOOLS,
    Tool,
    accelerate,
    composer,
    deepspeed,
    detectron2,
    diffusers,
    fairseq,
    link,
    megatron,
    megatron_bridge,
    mmengine,
    own_folders,
    put,
    put_dcp,
    sharded_composer,
    torchtitan,
)
from support import ckpt_json, run_ckpt, steps_in

import ckpt

every_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda it: it.save.__name__)


def contents_of(run):
    """Returns what the tool sees: each path, with the text of a pointer or the target of a link."""
    found = {}
    for path in run.rglob("*"):
        name = str(path.relative_to(run))
        if path.is_symlink():
            found[name] = path.readlink()
        elif name in ("checkpoint_last.pt", "latest_train_state.pt"):
            found[name] = repr(torch.load(path))
        elif not name.startswith((".ckpt", ".store", "ckpt.toml")):
            found[name] = (
                path.read_text().replace(str(run), "") if "last" in path.name or "latest" in path.name else ""
            )
    return found


@every_tool
def test_a_prune_leaves_what_the_tool_would_have_written_for_the_newest_two(tmp_path, tool):
    store = tool(tmp_path / "run")
    assert [(it.step, it.status) for it in store.list(all=True)] == [(it, "ok") for it in STEPS]
    assert {it.status for it in store.verify()} == {"ok"}
    foreseen, report = store.prune(keep_last=2, dry_run=True), store.prune(keep_last=2)
    assert (report.warnings, report.errors, report.freed_bytes) == ([], [], foreseen.freed_bytes)
    tool(tmp_path / "expected", STEPS[2:])
    assert contents_of(tmp_path / "run") == contents_of(tmp_path / "expected")


@every_tool
def test_a_rollback_leaves_what_the_tool_had_at_that_step_and_can_be_undone(tmp_path, tool):
    store, run = tool(tmp_path / "run"), tmp_path / "run"
    before = contents_of(run)
    assert [it.step for it in store.rollback(200, dry_run=True).abandoned] == [300, 400]
    assert contents_of(run) == before
    store.rollback(200)
    tool(tmp_path / "expected", STEPS[:2])
    assert contents_of(run) == contents_of(tmp_path / "expected")
    assert store.undo_rollback().latest.step == 400
    assert contents_of(run) == before


def newest_files(tool, run):
    """Saves all steps, and returns the files of tensors that only the last one has added."""
    tool(run, STEPS[:-1])
    before = set(run.rglob("*"))
    tool(run, STEPS[-1:])
    added = sorted(set(run.rglob("*")) - before)
    return [it for it in added if it.is_file() and it.suffix not in (".json", ".py") and it.name != "latest"]


@every_tool
def test_the_checkpoint_before_stays_whichever_file_of_the_newest_is_missing_or_short(tmp_path, tool):
    for number in range(len(newest_files(tool, tmp_path / "count"))):
        for spoil in (os.remove, lambda path: os.truncate(path, path.stat().st_size // 2)):
            run = tmp_path / f"{number}-{spoil.__name__}"
            spoil(newest_files(tool, run)[number])
            store = ckpt.Store(run, pattern=tool.pattern)
            store.prune(keep_last=1)
            assert store.verify(300)[0].status == "ok"


@pytest.mark.parametrize("save", [torchtitan, megatron, deepspeed, composer])
def test_the_checkpoint_before_stays_if_the_newest_fails_its_checksum(tmp_path, save):
    path = newest_files(Tool(save), tmp_path)[-1]
    path.write_bytes(path.read_bytes().replace(b"\0\0\xc0\x3f", b"\1\0\xc0\x3f", 1))
    assert "so an older checkpoint stays" in ckpt.Store(tmp_path).prune(keep_last=1).warnings[0]
    assert steps_in(tmp_path) == [300, 400]


def test_a_save_that_lacks_a_rank_is_no_target_until_a_second_one_shows_that_the_job_has_shrunk(tmp_path):
    store = Tool(deepspeed)(tmp_path)
    (tmp_path / "global_step400" / DEEPSPEED[2]).unlink()
    assert "which global_step300 has" in run_ckpt("rollback", tmp_path / "global_step400", expect=3).stderr
    shutil.copytree(tmp_path / "global_step400", tmp_path / "global_step500")
    assert [it.step for it in store.list()] == [*STEPS, 500]


def test_files_of_the_user_and_what_links_lead_to_stay(tmp_path):
    store = Tool(megatron)(run := tmp_path / "run")
    put(run / "iter_0000100", "merged.pt", "mp_rank_00_000/notes.json")
    link(run / "keep-this", "iter_0000200")
    assert "also holds files" in store.prune(keep_last=1).warnings[0]
    assert sorted(it.name for it in (run / "iter_0000100").rglob("*.*")) == ["merged.pt", "notes.json"]
    assert steps_in(run) == [200, 400]

    store = Tool(own_folders, "snap{step}/")(run := tmp_path / "own")
    put(tmp_path / "data", "shard.pt")
    for step in STEPS:
        link(run / f"snap{step}/data", tmp_path / "data")
    store.prune(keep_last=1)
    assert not (run / "snap100").exists() and (tmp_path / "data/shard.pt").exists()


def test_names_that_only_look_like_a_tool_s_are_left_alone(tmp_path):
    put(tmp_path / "ranks", "checkpoint_100_0.pt", "checkpoint_100_1.pt", "checkpoint_last.pt")
    put(tmp_path / "folds", *(f"checkpoint_{fold}_100.pt" for fold in (1, 2, 3)))
    put(tmp_path / "data", *(f"part-{it:06}.safetensors" for it in (1, 2, 3)))
    put(tmp_path / "samples", *(f"step-{it}/images.pt" for it in (1, 2, 3)))
    for run in tmp_path.iterdir():
        before = contents_of(run)
        run_ckpt("prune", run, "--keep-last", 1)
        assert contents_of(run) == before


def test_fairseq_s_two_series_are_rolled_back_together(tmp_path):
    store = Tool(fairseq)(tmp_path)
    put(tmp_path, "checkpoint1.pt", "checkpoint2.pt")
    assert len(store.rollback("checkpoint1.pt").abandoned) == 3
    assert [it.id for it in store.list()] == ["checkpoint_1_100.pt", "checkpoint_1_200.pt", "checkpoint1.pt"]
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == (tmp_path / "checkpoint1.pt").read_bytes()


def test_detectron2_s_pointer_leaves_the_final_model(tmp_path):
    store = Tool(detectron2)(tmp_path)
    put(tmp_path, "model_final.pth")
    (pointer := tmp_path / "last_checkpoint").write_text("model_final.pth")
    store.rollback(200)
    assert pointer.read_text() == "model_0000200.pth"
    store.undo_rollback()
    assert pointer.read_text() == "model_final.pth"


def test_a_pattern_spares_a_folder_with_a_run_in_it_and_the_last_with_any_file(tmp_path):
    for number in range(1, 6):
        put(
            tmp_path / f"round{number}",
            "model.pt",
            f"events.{1700000000 + number}",
            *["opt.npz"][: number < 5],
        )
    ckpt.save(tmp_path / "round1/logs/run", {"w": torch.ones(1)}, step=1)
    store = ckpt.Store(tmp_path, pattern="round{step}")
    store.prune(keep_last=1)
    assert [it.step for it in store.list()] == [1, 4, 5]


def test_one_rank_s_folder_does_not_stand_in_for_another_s(tmp_path):
    put(
        tmp_path,
        *(
            f"s{step}_r{rank}/{it}.pt"
            for step in (1, 2, 3)
            for rank in (0, 1)
            for it in ("model", "optimizer")
        ),
    )
    (tmp_path / "s3_r1/optimizer.pt").unlink()
    ckpt.Store(tmp_path, pattern="s{step}_r{rank}").prune(keep_last=1)
    assert sorted(it.name for it in tmp_path.glob("s*")) == ["s2_r0", "s2_r1", "s3_r0", "s3_r1"]


@pytest.mark.parametrize("save", [megatron, deepspeed, composer, sharded_composer, mmengine])
def test_a_pointer_whose_checkpoint_was_deleted_by_hand_follows_a_rollback(tmp_path, save):
    store = Tool(save)(tmp_path / "run")
    subprocess.run("rm -r *400*", shell=True, cwd=tmp_path / "run", check=True)
    store.rollback(200)
    Tool(save)(tmp_path / "expected", STEPS[:2])
    assert contents_of(tmp_path / "run") == contents_of(tmp_path / "expected")


@pytest.mark.parametrize(
    ("save", "first"),
    [(megatron, "*100/*00_000/model*"), (accelerate, "*100/random*_0.pkl"), (composer, "*100-rank0*")],
)
def test_what_a_prune_that_was_cut_short_has_left_is_incomplete(tmp_path, save, first):
    Tool(save)(tmp_path)
    next(tmp_path.glob(first)).unlink()
    assert steps_in(tmp_path) == list(STEPS[1:])


def test_status_what_if_and_follow_see_another_tool_s_run(tmp_path):
    checkpoints = ckpt.Store(tmp_path).follow()
    Tool(mmengine)(tmp_path)
    assert next(checkpoints).info.step == 100
    assert ckpt_json("prune", tmp_path, "-r", "-n", "--keep-last", 1)[0]["freed_bytes"] > 0
    os.truncate(tmp_path / "iter_400.pth", 99)
    for step in STEPS:
        os.utime(tmp_path / f"iter_{step}.pth", (step, step))
    (row,) = ckpt_json("status", tmp_path, "--check", expect=5)
    assert (row["state"], row["step"]) == ("stopped", 300) and "iter_400.pth" in row["problems"][0]


def test_fairseq_s_files_without_their_last_one_get_a_hint(tmp_path):
    put(tmp_path, *(f"checkpoint_{it}_{it}00.pt" for it in (1, 2, 3)))
    (warning,) = ckpt.Store(tmp_path).prune(keep_last=1).warnings
    assert warning.endswith("--pattern 'checkpoint_{epoch}_{step}.pt'")


def test_a_pattern_for_files_leaves_folders_alone(tmp_path):
    put(tmp_path, "ckpt_100.pt", "ckpt_200.pt", "ckpt_150_eval/scores.pt", "ckpt_400_eval/scores.pt")
    ckpt.Store(tmp_path, pattern="ckpt_{step}*").prune(keep_last=1)
    assert sorted(it.name for it in tmp_path.glob("ckpt*")) == [
        "ckpt_150_eval",
        "ckpt_200.pt",
        "ckpt_400_eval",
    ]


@pytest.mark.parametrize("final_state", ["trainer_state.json", "random_states_0.pkl"])
def test_numbered_runs_are_no_checkpoints(tmp_path, final_state):
    for number in (1, 2, 3):
        Tool(diffusers)(run := tmp_path / f"dpo_iter{number}")
        put(run, "model.safetensors", final_state)
    assert "not a run's directory" in run_ckpt("prune", tmp_path, "--keep-last", 1, expect=1).stderr
    assert len(ckpt_json("status", tmp_path)) == 3


@pytest.mark.parametrize("name", ["opt", "optimizers"])
def test_the_newest_with_an_optimizer_stays_whatever_that_is_called(tmp_path, name):
    for step in STEPS:
        optimizer = {name: {"SGD": {"state": {"w": torch.ones(2)}}}} if step < 400 else {}
        dcp.save(
            {"state": {"model": {"w": torch.ones(2)}, **optimizer}}, checkpoint_id=tmp_path / f"step-{step}"
        )
    ckpt.Store(tmp_path).prune(keep_last=1)
    assert steps_in(tmp_path) == [300, 400]


@pytest.mark.parametrize("pattern", ["", "iter_{step}/"])
def test_a_converted_copy_does_not_keep_the_pointers_from_moving(tmp_path, pattern):
    Tool(megatron_bridge)(tmp_path)
    put_dcp(tmp_path / "iter_0000400_converted")
    ckpt.Store(tmp_path, pattern=pattern).rollback("iter_0000200")
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "200"
    assert torch.load(tmp_path / "latest_train_state.pt")["step"] == 200


def test_a_model_folder_is_read_beside_or_among_checkpoints(tmp_path):
    Tool(torchtitan)(tmp_path)
    for folder in (tmp_path, tmp_path / "step-500"):
        folder.mkdir(exist_ok=True)
        shards = {f"w{it}": f"model-0000{it}-of-000002.safetensors" for it in (1, 2)}
        for name, shard in shards.items():
            safetensors.torch.save_file({name: torch.ones(1)}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        assert list(ckpt.load(folder)["model"]) == ["w1", "w2"]
    assert steps_in(tmp_path) == list(STEPS)


def test_lightning_s_sharded_folders_keep_their_best_and_their_last(tmp_path):
    for step in STEPS:
        dcp.save(
            {"state_dict": {"w": torch.ones(2)}},
            checkpoint_id=(folder := tmp_path / f"epoch=0-step={step}.ckpt"),
        )
        callback = {"monitor": "val_loss", "best_model_path": "/old/epoch=0-step=100.ckpt"}
        torch.save({"global_step": step, "callbacks": {"ModelCheckpoint": callback}}, folder / "meta.pt")
    shutil.copytree(folder, tmp_path / "last.ckpt")
    ckpt.Store(tmp_path).prune(keep_last=2)
    assert steps_in(tmp_path) == [100, 300, 400]
    run_ckpt("rollback", tmp_path, 300)
    assert ckpt.Store(tmp_path / "last.ckpt").find("latest").step == 300


@pytest.mark.parametrize("command", ["list", "prune"])
def test_a_folder_with_nothing_recognised_says_so(tmp_path, command):
    put(tmp_path / "own", "step-100/net.pt")
    put(tmp_path / "begun", "checkpoint-100/model.safetensors")
    for name, message in [("own", "--pattern, such as 'step-{step}'"), ("begun", "no trainer_state.json")]:
        outcome = run_ckpt(command, tmp_path / name)
        assert message in outcome.stderr and "0 checkpoints" not in outcome.stdout


@pytest.mark.frameworks
def test_accelerate_still_resumes_by_itself_after_cron_and_a_rollback(tmp_path):
    """It takes every entry of its folder for a checkpoint, and fails on one without a number."""
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    accelerator = Accelerator(
        cpu=True, project_config=ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    )
    model = torch.nn.Linear(1, 1, bias=False)
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for number in range(4):
        torch.nn.init.constant_(model.weight, number)
        accelerator.save_state()
    run = tmp_path / "scratch"
    (tmp_path / "checkpoints").rename(run)
    link(tmp_path / "checkpoints", "scratch")
    run_ckpt("policy", run, "--keep-last", 3)
    assert [it["prunable_bytes"] > 0 for it in ckpt_json("status", tmp_path)] == [True]
    subprocess.run(
        f"ckpt prune --recursive --quiet {tmp_path}", shell=True, check=True, env={"PATH": os.environ["PATH"]}
    )
    run_ckpt("rollback", tmp_path / "checkpoints", 2)
    assert sorted(it.name for it in run.iterdir()) == ["checkpoint_1", "checkpoint_2"]
    accelerator.load_state()
    assert model.weight.item() == 2
    run_ckpt("rollback", run, "--undo")
    assert ckpt.load(run)["model"]["weight"].item() == 3
