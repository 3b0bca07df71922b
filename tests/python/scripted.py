"""Runs the trainer of tests/healing/scripted_trainer.cpp, alone or under `ckpt run`."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from mounts import wait_until

ALERT = 'echo "$CKPT_EVENT|$CKPT_DETAIL" >>"$CKPT_DIR.alerts"'


def trainer(run, *flags):
    return ["ckpt-scripted-trainer", run, *flags]


def supervised(run, flags, command):
    return ["ckpt", "run", run, "--backoff", 0, "--on-event", ALERT, *flags, "--", *command]


def finish(command, expect=0):
    outcome = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, check=False)
    assert outcome.returncode == expect, outcome.stderr
    return outcome.stderr


@contextlib.contextmanager
def started(command):
    # A shell's background jobs ignore SIGINT, and so would the command.
    command = ["env", "--default-signal=INT", *map(str, command)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def lines_of(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def alerts_of(run):
    return [tuple(it.split("|", 1)) for it in lines_of(f"{run}.alerts")]


def starts_of(run):
    """Returns the step that each start resumed from."""
    return [int(it.split()[0]) for it in lines_of(f"{run}.starts")]


def wait_for_trainer(run):
    """Returns its process id."""
    wait_until(lambda: starts_of(run), "the trainer has resumed")
    return int(lines_of(f"{run}.starts")[-1].split()[1])


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def events_of(run, name):
    return [it for it in lines_of(run / "events.jsonl") if f'"event":"{name}"' in it]
