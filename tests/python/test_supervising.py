"""What `ckpt run` does about a trainer that hangs, keeps crashing, diverges or ignores a signal."""

import signal
import sys
import time

import pytest
from mounts import bindfs, wait_until
from scripted import (
    alerts_of,
    events_of,
    finish,
    is_running,
    lines_of,
    started,
    starts_of,
    supervised,
    trainer,
    wait_for_trainer,
)
from support import run_ckpt, steps_in

import ckpt


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def slow_disk(tmp_path):
    """A mount that moves 8 MiB a second."""
    (tmp_path / "disk").mkdir()
    with bindfs(tmp_path / "disk", tmp_path / "slow", "--read-rate=8M", "--write-rate=8M") as mount:
        yield mount


def names_of(alerts):
    return [name for name, _detail in alerts]


@pytest.mark.slow
def test_a_hang_is_restarted_and_is_no_preemption(run):
    command = trainer(run, "--steps", 60, "--hang-at", 25)
    finish(supervised(run, ["--stall-timeout", 1], command))
    assert alerts_of(run) == [("stalled", "no step has finished for 1 s: rank 0 stopped after step 25")]
    assert starts_of(run) == [0, 20]
    assert steps_in(run)[-1] == 60


def test_a_start_that_hangs_shows_its_python_stack_and_is_given_up(run):
    script = "import ckpt, time\ndef wait_for_a_lost_rank(): time.sleep(600)\nwait_for_a_lost_rank()"
    flags = ["--stall-timeout", "1s", "--max-restarts", 0]
    errors = finish(supervised(run, flags, [sys.executable, "-c", script]), expect=1)
    assert "in wait_for_a_lost_rank" in errors
    assert names_of(alerts_of(run)) == ["stalled", "gave-up"]


RANKS = """
import os, sys, time, torch, ckpt
def read_a_lost_file(): time.sleep(600)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
with ckpt.Manager(sys.argv[1], every=10, keep_last=2) as manager:
    manager.track(model=model)
    at = manager.resume()
    while True:
        if (at.step, at.rank, os.environ["CKPT_ATTEMPT"]) == (25, 1, "1"):
            read_a_lost_file()
        model(torch.ones(2)).sum().backward()
        time.sleep(0.01)
        at.advance()
        if manager.after_step(at).stop:
            sys.exit(ckpt.EXIT_PREEMPTED)
"""


@pytest.mark.slow
@pytest.mark.torchrun
def test_a_torchrun_job_shows_where_each_rank_hangs_and_is_later_stopped_by_ckpt_save(tmp_path, run, capfd):
    (tmp_path / "train.py").write_text(RANKS)
    command = ["torchrun", "--standalone", "--nproc-per-node", 2, tmp_path / "train.py", run]
    with started(supervised(run, ["--stall-timeout", 5], command)) as process:
        wait_until(lambda: events_of(run, "resumed"), "the job has been started again")
        saved = run_ckpt("save", run, "--major", "--stop").stdout.strip()
        assert process.wait(timeout=60) == ckpt.EXIT_PREEMPTED
    info = ckpt.Store(run).find("latest")
    assert (info.id, info.kind) == (saved, "major")
    assert names_of(alerts_of(run)) == ["stalled", "preempted"]
    assert alerts_of(run)[0][1].endswith("ranks 0 and 1 stopped after step 25")
    first, second = capfd.readouterr().err.split("the Python stack of rank")[1:]
    assert "in backward" in first + second and "in read_a_lost_file" in first + second


@pytest.mark.slow
def test_a_save_and_a_resume_that_outlast_the_timeout_are_no_hang(slow_disk):
    run = slow_disk / "run"
    for steps in (1, 2):
        command = trainer(run, "--steps", steps, "--kib", 80_000)
        finish(supervised(run, ["--stall-timeout", 3, "--max-restarts", 0], command))
    assert alerts_of(run) == []


SLOW_LOADER = """
import math, sys, time, ckpt
with ckpt.Manager(sys.argv[1], every=10, rewind=True) as manager:
    at = manager.resume()
    class Loader:
        def __iter__(self):
            return (time.sleep(0.2 * (40 < it < 70 and is_rewound)) for it in range(120))
    is_rewound = False
    while at.epoch < 1:
        for _ in manager.batches(Loader(), at):
            at.advance()
            last = at.step
            manager.after_step(at, loss=math.nan if at.step > 50 and not is_rewound else 1)
            is_rewound |= at.step < last
"""


@pytest.mark.slow
def test_a_loader_that_passes_a_window_has_not_hung(run):
    finish(
        supervised(run, ["--stall-timeout", 3, "--max-restarts", 0], [sys.executable, "-c", SLOW_LOADER, run])
    )
    assert names_of(alerts_of(run)) == ["spike", "diverged", "rewound"]


def test_alerts_of_a_divergence_name_a_checkpoint_from_before_it(run):
    hook = 'echo $CKPT_EVENT $CKPT_CHECKPOINT >>"$CKPT_DIR.ids"'
    command = trainer(run, "--steps", 140, "--step-ms", 0, "--bad-from-batch", 65, "--bad-loss", 50)
    finish(["ckpt", "run", run, "--on-event", hook, "--", *command])
    assert lines_of(f"{run}.ids") == ["spike step-00000060", "diverged step-00000060"]


def test_a_step_back_that_is_refused_leaves_no_pin(run):
    with started(trainer(run, "--hang-at", 40)):
        wait_until(lambda: (run / "step-00000040/manifest.json").exists(), "the trainer has saved")
        errors = finish(supervised(run, ["--step-back"], ["false"]), expect=1)
    assert "can't step back" in errors and "did no better" not in errors
    assert not any(it.pinned for it in ckpt.Store(run).list(all=True))


def test_step_back_gets_past_a_checkpoint_that_crashes_its_starts(run):
    finish(trainer(run, "--steps", 40, "--keep-last", 3))
    finish(
        supervised(run, ["--step-back"], trainer(run, "--steps", 80, "--keep-last", 3, "--crash-from", 30))
    )
    assert starts_of(run) == [0, 40, 40, 40, 30, 20]
    assert steps_in(run) == [60, 70, 80]
    assert not any(it.pinned for it in ckpt.Store(run).list(all=True))


@pytest.mark.parametrize("fault", [("--crash-from", 1), ("--crash-at", 45)])
def test_step_back_is_undone_if_it_does_not_help(run, fault):
    finish(trainer(run, "--steps", 40, "--keep-last", 3))
    finish(supervised(run, ["--step-back"], trainer(run, *fault)), expect=1)
    assert min(starts_of(run)[1:]) == 20
    assert ckpt.Store(run).find("latest").id == "step-00000040"
    assert not any(it.pinned for it in ckpt.Store(run).list(all=True))
    assert "earlier checkpoints did no better" in alerts_of(run)[-1][1]


def test_alerts_come_while_the_trainer_runs(tmp_path, run):
    (tmp_path / "mount").mkdir()
    command = trainer(run, "--rewind", "--bad-from-batch", 100, "--mirror", tmp_path / "mount/mirror")
    with started(supervised(run, [], command)) as process:
        wait_until(lambda: "rewound" in names_of(alerts_of(run)), "the run is rewound")
        (tmp_path / "mount").rename(tmp_path / "absent")
        wait_until(lambda: "mirror-behind" in names_of(alerts_of(run)), "the outage is told")
        assert process.poll() is None
    assert names_of(alerts_of(run)) == ["spike", "diverged", "rewound", "mirror-behind"]


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_run_that_ends_in_nan_has_diverged(run, rewinds):
    command = trainer(run, "--steps", 60, "--bad-from-batch", 57, *["--rewind"] * rewinds)
    finish(supervised(run, [], command))
    assert names_of(alerts_of(run)) == ["spike", "diverged", *["rewound"] * rewinds]
    assert (ckpt.Store(run).find("latest").loss == 1) == rewinds


def test_run_gives_up_at_once_when_no_rewind_can_help(run):
    finish(supervised(run, [], trainer(run, "--rewind", "--bad-from-batch", 3)), expect=1)
    assert starts_of(run) == [0]
    assert alerts_of(run)[-1][0] == "gave-up" and "no good checkpoint from before" in alerts_of(run)[-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [["--hang-at", 5], ["--ignores-stop"]])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_a_trainer_that_ignores_the_first(run, fault, number):
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *trainer(run, "--keep-last", 2, *fault)]
    with started(supervised(run, [], command)) as process:
        process_id = wait_for_trainer(run)
        time.sleep(0.5)
        process.send_signal(number)
        time.sleep(0.5)
        assert is_running(process_id)
        process.send_signal(number)
        assert process.wait(timeout=60) != 0
    assert not is_running(process_id)
    assert len(starts_of(run)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("what", ["save", "upload"])
def test_duplicate_signals_do_not_end_a_slow_save_or_upload(tmp_path, slow_disk, what):
    run, mirror = (
        (slow_disk / "run", []) if what == "save" else (tmp_path / "run", ["--mirror", slow_disk / "run"])
    )
    with started(supervised(run, [], trainer(run, "--every", 0, "--kib", 150_000, *mirror))) as process:
        wait_for_trainer(run)
        for _ in range(3):
            time.sleep(0.3)
            process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=200) == ckpt.EXIT_PREEMPTED
    assert events_of(run, "run: killed") == []
    assert [it.status for it in ckpt.Store(tmp_path / "disk/run").verify()] == ["ok"]


@pytest.mark.parametrize("fault", [[], pytest.param(["--hang-at", 5], marks=pytest.mark.slow)])
def test_the_trainer_does_not_outlive_a_killed_supervisor(run, fault):
    command = ["sh", "-c", 'setsid "$@"; true', "sh", *trainer(run, "--every", 0, *fault)]
    with started(supervised(run, [], command)) as process:
        process_id = wait_for_trainer(run)
        time.sleep(0.2)
        process.kill()
        wait_until(lambda: not is_running(process_id), "the trainer has ended")
    assert len(steps_in(run)) == (0 if fault else 1)
