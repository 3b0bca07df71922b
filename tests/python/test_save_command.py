"""`ckpt save`, which asks a running trainer for a checkpoint."""

import subprocess

import pytest
from hosts import two_hosts
from mounts import wait_until
from scripted import alerts_of, finish, started, starts_of, supervised, trainer, wait_for_trainer
from support import ckpt_json, run_ckpt, steps_in

import ckpt


@pytest.mark.parametrize("flags", [[], ["--overlap"]])
def test_it_prints_the_id_of_a_durable_checkpoint(tmp_path, flags):
    run = tmp_path / "run"
    with started(trainer(run, "--every", 0, "--keep-last", 1, *flags)) as process:
        wait_for_trainer(run)
        major = run_ckpt("save", run, "--major").stdout.strip()
        assert ckpt.Store(run).verify(major)[0].kind == "major"
        answer = ckpt_json("save", run)
        info = ckpt.Store(run).find("latest")
        assert answer == {"id": info.id, "step": info.step, "path": str(info.path)}
        assert info.kind == "minor" and process.poll() is None


def test_several_orders_at_once_are_all_answered(tmp_path):
    run = tmp_path / "run"
    with started(trainer(run, "--every", 0)):
        wait_for_trainer(run)
        commands = [["ckpt", "save", run, *["--major"] * (it % 2)] for it in range(4)]
        orders = [subprocess.Popen(it, stdout=subprocess.PIPE, text=True) for it in commands]
        kinds = [ckpt.Store(run).find(it.communicate(timeout=60)[0].strip()).kind for it in orders]
    assert kinds[1] == kinds[3] == "major"


def test_stop_ends_the_trainer_and_its_supervisor_after_the_mirror_has_it(tmp_path):
    run = tmp_path / "run"
    with started(supervised(run, [], trainer(run, "--every", 0, "--mirror", tmp_path / "mirror"))) as process:
        wait_for_trainer(run)
        saved = run_ckpt("save", run, "--stop").stdout.strip()
        assert process.wait(timeout=60) == ckpt.EXIT_PREEMPTED
    assert ckpt.Store(tmp_path / "mirror").find("latest").id == saved
    assert starts_of(run) == [0] and [name for name, _ in alerts_of(run)] == ["preempted"]
    assert not (run / ".trainer").exists()
    assert "is a mirror" in run_ckpt("save", tmp_path / "mirror", expect=2).stderr


def test_it_says_that_no_trainer_is_running(tmp_path):
    run = tmp_path / "run"
    finish(trainer(run, "--steps", 10))
    assert "no trainer is running" in run_ckpt("save", run, expect=1).stderr
    with started(trainer(run, "--hang-at", 10)):
        wait_until(lambda: len(starts_of(run)) == 2, "the trainer has resumed")
        order = subprocess.Popen(["ckpt", "save", run, "--stop"], stderr=subprocess.PIPE, text=True)
        wait_until(lambda: list((run / ".trainer").glob("order-*.json")), "the order is there")
    assert "ended before its next step" in order.communicate(timeout=60)[1]
    assert "the last good checkpoint is step-00000010" in run_ckpt("save", run, expect=1).stderr
    finish(trainer(run, "--steps", 300))  # The order does not stop a later trainer.
    assert steps_in(run)[-1] == 300


@pytest.mark.slow
def test_it_works_from_another_host(tmp_path):
    run = tmp_path / "shared/run"
    with two_hosts(tmp_path) as (first, second):
        first.start(*trainer(run, "--every", 0))
        wait_for_trainer(tmp_path / "disk/run")
        assert second.start("ckpt", "save", run).wait(timeout=60) == 0, second.log.read_text()
        assert second.log.read_text().strip() == ckpt.Store(tmp_path / "disk/run").find("latest").id
        first.kill()
        assert second.start("ckpt", "save", run).wait(timeout=60) == 1
        assert "no trainer is running" in second.log.read_text()
