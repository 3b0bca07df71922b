"""Store.follow() beside a trainer in another process."""

import re
import shutil
import signal

import pytest
import torch
from mounts import wait_until
from scripted import events_of, finish, started, starts_of, supervised, trainer
from support import run_ckpt, steps_in, warnings_in

import ckpt


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def steps_of(checkpoints):
    return [it.info.step for it in checkpoints]


def missed_steps(caplog):
    return [int(step) for it in warnings_in(caplog) for step in re.findall(r"step-(\d+)", it)]


@pytest.mark.parametrize("flags", [[], ["--overlap"]])
def test_it_waits_for_the_trainer_yields_every_checkpoint_and_ends_with_it(run, caplog, flags):
    store = ckpt.Store(run)
    checkpoints = store.follow()
    with started(trainer(run, "--steps", 55, *flags)):
        for checkpoint in checkpoints:
            store.record(checkpoint.info.id, score=checkpoint.load()["model"]["weights"].mean())
    assert [it.step for it in store.list() if "score" in it.metrics] == [10, 20, 30, 40, 50, 55]
    assert warnings_in(caplog) == []
    assert steps_of(store.follow()) == [55]
    assert steps_of(store.follow(after=30)) == [40, 50, 55]


def test_a_slow_reader_keeps_its_checkpoint_from_cron_and_hears_of_each_one_that_it_missed(run, caplog):
    checkpoints = ckpt.Store(run).follow()
    with started(trainer(run, "--keep-last", 2)) as process:
        first = next(checkpoints)
        wait_until(lambda: steps_in(run)[-1] > first.info.step + 50, "the trainer is far ahead")
        run_ckpt("prune", "--recursive", "--quiet", run)
        assert first.load()["model"]["weights"].shape == (256,)
        run_ckpt("save", run, "--stop")
        process.wait()
    seen = [first.info.step, *steps_of(checkpoints)]
    assert missed_steps(caplog) and seen[-1] == steps_in(run)[-1]
    assert sorted(seen + missed_steps(caplog)) == sorted({*range(10, seen[-1], 10), seen[-1]})
    run_ckpt("prune", run)
    assert first.info.step not in steps_in(run)


def test_it_ends_when_the_trainer_is_killed(run):
    with started(trainer(run)) as process:
        steps = []
        for checkpoint in ckpt.Store(run).follow(after=0):
            steps.append(checkpoint.info.step)
            process.send_signal(signal.SIGKILL)
    assert steps == steps_in(run)


@pytest.mark.slow
def test_it_outlasts_a_restart_by_ckpt_run_and_ends_when_that_gives_up(run):
    with started(supervised(run, ["--backoff", 1], trainer(run, "--crash-at", 25))):
        assert steps_of(ckpt.Store(run).follow(after=0)) == [10, 20]
        assert len(starts_of(run)) == 4


def test_it_goes_on_when_ckpt_run_rewinds_a_run_that_has_ended_diverged(run):
    checkpoints = ckpt.Store(run).follow()
    with started(
        supervised(run, ["--backoff", 1], trainer(run, "--rewind", "--bad-from-batch", 57, "--steps", 60))
    ):
        *_, last = checkpoints
    assert (last.info.step, last.info.loss, len(starts_of(run))) == (60, 1, 2)


def test_it_ends_when_ckpt_run_is_stopped_between_two_starts(run):
    with started(supervised(run, ["--backoff", 100], trainer(run, "--crash-at", 25))) as supervisor:
        wait_until(lambda: events_of(run, "run: restart"), "it pauses")
        supervisor.terminate()
        assert steps_of(ckpt.Store(run).follow()) == [20]


def test_after_a_rollback_it_yields_the_new_branch(run):
    finish(trainer(run, "--crash-at", 35), expect=9)
    checkpoints = ckpt.Store(run).follow(wait_seconds=60)
    assert next(checkpoints).info.id == "step-00000030"
    run_ckpt("rollback", run, 10)
    with started(trainer(run, "--steps", 30)):
        assert [it.info.id for it in checkpoints] == ["step-00000020-2", "step-00000030-2"]


def test_it_reads_a_mirror_and_what_has_been_evicted_to_it(run, tmp_path, caplog):
    options = {"mirror": tmp_path / "mirror", "keep_local": 1}
    ckpt.save(run, {"w": torch.zeros(1)}, step=0, **options)
    checkpoints = ckpt.Store(run).follow()
    for step in (1, 2, 3):
        ckpt.save(run, {"w": torch.full((1,), step)}, step=step, **options)
    assert steps_in(run) == [3]
    assert [it.load()["w"].item() for it in checkpoints] == [0, 1, 2, 3]
    assert steps_of(ckpt.Store(run).follow(after=0)) == [1, 2, 3]
    shutil.rmtree(run)
    assert steps_of(ckpt.Store(tmp_path / "mirror").follow(after=1)) == [2, 3]
    assert warnings_in(caplog) == []
