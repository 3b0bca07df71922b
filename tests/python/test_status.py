"""`ckpt status` on real trainers, and the commands that look at many runs."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mounts import wait_until
from prometheus_client.parser import text_string_to_metric_families
from scripted import finish, started, trainer, wait_for_trainer
from support import HERE, ckpt_json, run_ckpt, run_script, steps_in

import ckpt


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def row_of(run, *flags):
    (row,) = ckpt_json("status", run, *flags)
    return row


def test_each_way_to_end(tmp_path):
    finish(trainer(tmp_path / "a/finished", "--steps", 30))
    finish(trainer(tmp_path / "a/b/crashed", "--crash-at", 25), expect=9)
    finish(trainer(tmp_path / "diverged", "--steps", 60, "--bad-from-batch", 35))
    for name, number in [("killed", signal.SIGKILL), ("stopped", signal.SIGTERM)]:
        with started(trainer(tmp_path / name, "--overlap")) as process:
            wait_for_trainer(tmp_path / name)
            wait_until(lambda name=name: steps_in(tmp_path / name), "it has saved")
            assert row_of(tmp_path / name)["state"] == "running"
            process.send_signal(number)
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # It is not reaped yet.
            assert row_of(tmp_path / name)["state"] == name.replace("killed", "crashed")
    rows = {
        Path(it["path"]).name: it for it in ckpt_json("status", tmp_path, tmp_path / "a", "--check", expect=5)
    }
    assert {name: it["state"] for name, it in rows.items()} == {
        it: it.replace("killed", "crashed") for it in rows
    }
    assert {name for name, it in rows.items() if it["needs_attention"]} == {"crashed", "killed", "diverged"}
    assert (rows["finished"]["step"], rows["finished"]["loss"], rows["crashed"]["step"]) == (30, 1, 20)
    assert "5 runs: 1 finished, 1 stopped, 2 crashed, 1 diverged" in run_ckpt("status", tmp_path).stdout
    assert run_ckpt("status", tmp_path / "a/finished", tmp_path / "stopped", "--check").stderr == ""
    summaries = [ckpt.Store(it).status() for it in ckpt.Store.find_runs(tmp_path)]
    assert [(str(it.path), it.state, it.bytes) for it in summaries] == [
        (it["path"], it["state"], it["bytes"]) for it in rows.values()
    ]


def test_an_acknowledged_crash_needs_no_attention_until_the_next(run):
    for _ in range(2):
        finish(trainer(run, "--crash-at", 25), expect=9)
        run_ckpt("status", run, "--check", expect=5)
        (run / "acknowledged").touch()
        assert row_of(run, "--check")["state"] == "crashed"


def test_a_divergence_ends_with_the_rollback_or_the_rewind(run, tmp_path):
    finish(trainer(run, "--steps", 60, "--bad-from-batch", 35))
    run_ckpt("rollback", run, "--before-spike")
    assert row_of(run)["state"] == "finished"
    run_ckpt("rollback", run, "--undo")
    assert row_of(run)["state"] == "diverged"
    finish(trainer(tmp_path / "healed", "--steps", 90, "--bad-from-batch", 35, "--rewind"))
    assert row_of(tmp_path / "healed")["state"] == "finished"


@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("1 / 0", 1, "crashed"),
        ("sys.exit(3)", 3, "crashed"),
        ("sys.exit()", 0, "stopped"),
        ("raise KeyboardInterrupt", -2, "stopped"),
    ],
)
@pytest.mark.slow
def test_an_exception_is_a_crash_unless_the_user_wants_the_end(run, ending, code, state):
    run_script(
        f"import ckpt, sys\nwith ckpt.Manager(sys.argv[1]) as it:\n  it.resume()\n  {ending}",
        run,
        expect=code,
    )
    assert row_of(run)["state"] == state


def test_a_stall_is_judged_by_steps_and_not_by_saves(tmp_path):
    with (
        started(trainer(tmp_path / "hangs", "--hang-at", 25)),
        started(trainer(tmp_path / "slow", "--every", 10**6)) as slow,
    ):
        wait_for_trainer(tmp_path / "hangs")
        wait_for_trainer(tmp_path / "slow")
        wait_until(
            lambda: row_of(tmp_path / "hangs", "--stall-timeout", "3s")["state"] == "stalled", "it stalls"
        )
        hangs, saves_never = ckpt_json("status", tmp_path, "--stall-timeout", "3s", "--check", expect=5)
        assert (hangs["step"], hangs["loss"]) == (25, 1)
        assert (saves_never["state"], saves_never["last_checkpoint"]) == ("running", None)
        assert row_of(tmp_path / "hangs")["state"] == "running"
        slow.send_signal(signal.SIGSTOP)
        wait_until(
            lambda: ckpt.Store(tmp_path / "slow").status(stall_timeout_seconds=1).state == "stalled",
            "it is frozen",
        )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(
    "elsewhere", [["--uts", "sh", "-c", 'hostname far; exec "$@"', "-"], ["--pid", "--fork", "--mount-proc"]]
)
def test_a_trainer_on_another_host_or_in_a_container_is_known_by_its_heartbeat(run, elsewhere):
    if subprocess.run(["unshare", *elsewhere, "true"], check=False).returncode != 0:
        pytest.skip("needs namespaces")
    with started(["unshare", *elsewhere, *trainer(run)]):
        wait_for_trainer(run)
        assert row_of(run)["state"] == "running"
    wait_until(
        lambda: subprocess.run(["flock", "-n", run / ".writer.lock", "true"], check=False).returncode == 0,
        "it is gone",
    )
    os.utime(run / ".trainer/heartbeat.json", (1, 1))
    assert row_of(run)["state"] == "crashed"


def test_what_a_prune_would_free_is_what_it_frees(tmp_path):
    for name in ("a", "b"):
        finish(trainer(tmp_path / name, "--steps", 50, "--step-ms", 0))
    run_ckpt("fork", tmp_path / "a", 10, tmp_path / "c")
    what_if = run_ckpt("prune", tmp_path, "--recursive", "--dry-run", "--keep-last", 1).stdout
    assert re.search(r"in all, 3 runs: would delete 8 checkpoints, freeing .*; 3 kept\n$", what_if)
    assert (
        "without --dry-run" in run_ckpt("prune", tmp_path, "--recursive", "--keep-last", 1, expect=2).stderr
    )
    for name in ("a", "b"):
        run_ckpt("policy", tmp_path / name, "--keep-last", 2)
    rows = ckpt_json("status", tmp_path)
    assert rows[0]["prunable_bytes"] < rows[1]["prunable_bytes"]
    assert [it["freed_bytes"] for it in ckpt_json("prune", tmp_path, "--recursive")] == [
        it["prunable_bytes"] for it in rows
    ]
    assert not any(it["prunable_bytes"] for it in ckpt_json("status", tmp_path))


def test_the_mirror_s_backlog(run, tmp_path):
    finish(trainer(run, "--steps", 20, "--mirror", tmp_path / "mirror"))
    assert [(it["state"], it["mirror_waiting"]) for it in ckpt_json("status", tmp_path)] == [("finished", 0)]
    assert row_of(tmp_path / "mirror")["state"] == "finished"
    ckpt.save(run, {"w": torch.ones(1)}, step=21)
    assert row_of(run)["mirror_waiting"] == 1
    wait_until(lambda: row_of(run, "--stall-timeout", 1)["needs_attention"], "it lags")
    assert "1 behind" in run_ckpt("status", run).stdout


def test_one_bad_run_does_not_hide_the_others(tmp_path):
    for name in ("good", "policy", "short", "state", "version"):
        ckpt.save(tmp_path / name, {"w": torch.ones(9)}, step=1)
    (tmp_path / "policy/ckpt.toml").write_text("keep_lats = 1")
    os.truncate(next((tmp_path / "short").glob("*/*.data")), 3)
    (tmp_path / "state/state.json").unlink()
    (tmp_path / "version/writer.json").unlink()
    (tmp_path / "version/writer.json").mkdir()
    outcome = run_ckpt("status", tmp_path, tmp_path / "absent", expect=1)
    assert "absent is not a directory" in outcome.stderr and "version" in outcome.stderr
    rows = ckpt_json("status", tmp_path, "--check", expect=5)
    assert [bool(it["problems"]) for it in rows] == [False, True, True, True]


def test_it_writes_nothing(run):
    finish(trainer(run, "--steps", 30))
    for name in (".store.lock", ".writer.lock"):
        (run / name).unlink()
    before = {it: it.stat().st_mtime_ns for it in [run, *run.rglob("*")]}
    run_ckpt("status", run)
    assert {it: it.stat().st_mtime_ns for it in [run, *run.rglob("*")]} == before


def test_the_manual_s_cron_line_writes_what_prometheus_parses(tmp_path):
    names = ['say "x"', "a\\b\nc", os.fsdecode(b"\xff"), "\\xff", "größe"]
    for name in names:
        ckpt.save(tmp_path / "runs" / name, {"w": torch.ones(1)}, step=7, loss=float("inf"))
    (line,) = [
        it for it in (HERE.parents[1] / "examples/crontab").read_text().splitlines() if "--prometheus" in it
    ]
    command = line.split(maxsplit=5)[5].replace("/usr/local/bin/ckpt", shutil.which("ckpt"))
    command = (
        command.replace("/data/runs", "runs")
        .replace("/var/lib/node_exporter", str(tmp_path))
        .replace(" runs", f" {tmp_path}/runs")
    )
    assert (
        subprocess.run(
            ["sh", "-c", command], env={"PATH": "/usr/bin:/bin"}, capture_output=True, check=True
        ).stderr
        == b""
    )
    families = {
        it.name: it.samples for it in text_string_to_metric_families((tmp_path / "ckpt.prom").read_text())
    }
    steps = {Path(it.labels["path"]).name: it.value for it in families["ckpt_run_step"]}
    assert len(steps) == len(names) and steps['say "x"'] == steps["größe"] == 7
    assert {it.labels["state"] for it in families["ckpt_run_state"] if it.value} == {"diverged"}
    assert {it.value for it in families["ckpt_run_loss"]} == {float("inf")}
    assert (
        set(re.findall(r"ckpt_\w+", (HERE.parents[1] / "examples/alerts.yml").read_text())) <= families.keys()
    )


def test_list_shows_the_ranking_metric_and_marks_the_best(run):
    for step, score in enumerate([0.5, 0.9, 0.7]):
        ckpt.save(run, {"w": torch.ones(1)}, step=step, loss=step, metrics={"top1": score})
    assert [it["best"] for it in ckpt_json("list", run)] == [True, False, False]
    run_ckpt("policy", run, "--best-metric", "top1", "--best-mode", "max")
    heading, _, best, *_ = run_ckpt("list", run).stdout.splitlines()
    assert "top1" in heading and "0.90000" in best and best.endswith("ok, best")
    assert [it["best"] for it in ckpt_json("list", run)] == [False, True, False]


@pytest.mark.parametrize(
    ("word", "meant"),
    [("lsit", "list"), ("stat", "status"), ("ls", "list"), ("Prune", "prune"), ("xyzzy", "--help")],
)
def test_an_unknown_command_gets_a_suggestion(word, meant):
    errors = run_ckpt(word, "runs", expect=2).stderr
    assert errors.startswith(f"ckpt: '{word}' is not a command") and f"`ckpt {meant}`" in errors
    assert "ckpt: ckpt:" not in run_ckpt("--" + word, expect=2).stderr


@pytest.mark.slow
@pytest.mark.torchrun
def test_a_job_of_two_ranks_is_running_and_then_stopped(run, tmp_path):
    (tmp_path / "train.py").write_text(
        "import ckpt, sys, time\n"
        "with ckpt.Manager(sys.argv[1], every=10) as manager:\n"
        "    manager.track(state={'count': 1})\n"
        "    at = manager.resume()\n"
        "    while at.advance() or not manager.after_step(at, loss=1).stop: time.sleep(0.02)\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    with started([*launcher, "--nproc-per-node", 2, tmp_path / "train.py", run]) as job:
        wait_until(lambda: list(run.glob("*/manifest.json")), "it has saved")
        assert row_of(run)["state"] == "running"
        run_ckpt("save", run, "--stop")
        job.wait()
    assert row_of(run)["state"] == "stopped"
