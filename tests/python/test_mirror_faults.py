"""What can go wrong between a trainer and a real MinIO."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from buckets import put_rclone_first
from mirrored_trainer import holds, train, train_in_child
from mounts import wait_until
from support import run_ckpt, steps_in, warnings_in

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.buckets]

COUNT = 500_000  # A checkpoint has 6 MB, which is enough for an upload in several parts.

children = multiprocessing.get_context("forkserver")
children.set_forkserver_preload(["mirrored_trainer"])


@pytest.fixture(autouse=True)
def small_parts(bucket, monkeypatch):
    monkeypatch.setenv("RCLONE_S3_UPLOAD_CUTOFF", "5M")
    monkeypatch.setenv("RCLONE_S3_CHUNK_SIZE", "5M")


def start_trainer(*arguments, **options):
    child = children.Process(target=train_in_child, args=(dict(os.environ), *arguments), kwargs=options)
    child.start()
    return child


def rclones_of(bucket):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes()
            if b"rclone\0" in words and bucket.name.encode() in words:
                found.append(int(process.name))
    return found


def check_listed_are_whole(bucket, known):
    """Adds the ids that it has checked to `known`."""
    store = ckpt.Store(bucket.url)
    for it in store.list():
        assert it.status == "ok"
        if it.id not in known:
            with store.open(it.id) as checkpoint:
                assert holds(checkpoint.load(), it.step, COUNT)
            known.add(it.id)


def check_settled(bucket, steps):
    assert [(it.step, it.status) for it in ckpt.Store(bucket.url).verify()] == [(it, "ok") for it in steps]
    assert not [it for it in bucket.names() if it.endswith(".tmp")]
    assert not bucket.unfinished_uploads()
    assert not rclones_of(bucket)


def test_a_hundred_kills_of_the_trainer_or_rclone_lose_no_major(tmp_path, bucket):
    dice, known = random.Random(0), set()
    arguments, policy = (tmp_path / "run", bucket.url), {"keep_last": 1, "major_every": 20}
    train(*arguments, 1, COUNT, **policy)
    bucket.link.bytes_per_second = 30e6
    kills = 0
    while kills < 100:
        trainer = start_trainer(*arguments, 10**6, COUNT, 0.4, **policy)
        for _ in range(dice.randint(1, 5)):
            time.sleep(dice.uniform(0.1, 1.2))
            wait_until(lambda: rclones_of(bucket) or not trainer.is_alive(), "rclone runs")  # noqa: B023
            for process_id in rclones_of(bucket):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process_id, dice.choice([signal.SIGKILL, signal.SIGTERM]))
            kills += 1
        time.sleep(dice.uniform(0, 0.5))
        assert trainer.is_alive()
        trainer.kill()
        trainer.join()
        kills += 1
        wait_until(lambda: not rclones_of(bucket), "rclone has died with its trainer")
        check_listed_are_whole(bucket, known)
    last = steps_in(tmp_path / "run")[-1] + 1
    train(*arguments, last, COUNT, **policy)
    check_settled(bucket, sorted({*range(20, last, 20), last}))


@pytest.mark.parametrize("outage", ["refused", "stopped"])
def test_training_goes_on_while_the_server_is_away(tmp_path, bucket, caplog, monkeypatch, outage):
    monkeypatch.setenv("RCLONE_TIMEOUT", "1s")

    def set_down(is_down):
        if outage == "refused":
            bucket.link.is_down = is_down
        else:
            bucket.server.send_signal(signal.SIGSTOP if is_down else signal.SIGCONT)

    arguments, policy = (tmp_path / "run", bucket.url), {"keep_last": 1, "major_every": 2}
    train(*arguments, 1, COUNT, **policy)
    try:
        set_down(True)
        with pytest.raises(ckpt.Error, match="does not start from zero"):
            train(tmp_path / "new", bucket.url, 1, COUNT)
        assert train(*arguments, 7, COUNT, at_step=lambda step: set_down(step < 7), **policy) == 1
    finally:
        set_down(False)
    assert len(warnings_in(caplog)) == 1
    check_settled(bucket, [2, 4, 6, 7])


def test_a_link_with_a_tenth_of_the_need_gets_every_major(tmp_path, bucket):
    steps, pause, seen = 45, 0.1, set()
    bucket.link.bytes_per_second = 12 * COUNT / pause / 10

    def at_step(step):
        # The local disk holds only the majors, the newest, and the one that is on its way.
        assert len(list((tmp_path / "run").glob("step-*"))) <= step // 15 + 4

    train(tmp_path / "run", bucket.url, steps, COUNT, pause, at_step, keep_last=1, major_every=15)
    assert bucket.link.sent < 12 * COUNT * steps / 4
    check_listed_are_whole(bucket, seen)
    check_settled(bucket, [15, 30, 45])


def test_each_rclone_call_of_a_sync_fails_in_turn(tmp_path, bucket, monkeypatch):
    """Odd calls fail before they do anything, and even ones after they have done all."""
    calls = tmp_path / "calls"
    script = f"""echo >>"{calls}"; number=$(wc -l <"{calls}")
        [ "$number" = "$FAILING_CALL" ] || exec "$real" "$@"
        [ $((number % 2)) = 1 ] || "$real" "$@"
        echo injected >&2; exit 1"""
    put_rclone_first(tmp_path / "failing", monkeypatch, script)
    train(tmp_path / "run", bucket.url, 1, COUNT, keep_last=1)
    for number in range(1, 100):
        train(tmp_path / "run", None, number + 1, COUNT, keep_last=1)
        calls.write_text("")
        with monkeypatch.context() as failing:
            failing.setenv("FAILING_CALL", str(number))
            with contextlib.suppress(AssertionError):
                run_ckpt("sync", tmp_path / "run", bucket.url)
        if len(calls.read_text()) < number:
            break
        assert steps_in(bucket.url)[-1] in (number, number + 1)
        run_ckpt("sync", tmp_path / "run", bucket.url)
        assert [(it.step, it.status) for it in ckpt.Store(bucket.url).list(all=True)] == [(number + 1, "ok")]
    assert number > 10
    check_settled(bucket, [number + 1])


@pytest.mark.parametrize("head_start", [0, 1.5])
def test_of_two_trainers_that_race_one_keeps_the_mirror(tmp_path, bucket, head_start):
    train(tmp_path / "first", bucket.url, 1, COUNT)
    trainers = []
    for name in ("first", "second"):
        trainers.append(start_trainer(tmp_path / name, bucket.url, 8, COUNT, 0.4, keep_last=2))
        time.sleep(head_start)
    for it in trainers:
        it.join()
    assert [it.exitcode for it in trainers].count(0) >= 1
    line = [it.id for it in ckpt.Store(bucket.url).list()]
    lines = [[it.id for it in ckpt.Store(tmp_path / name).list()] for name in ("first", "second")]
    assert lines.count(line) == 1
    check_listed_are_whole(bucket, set())
    shutil.rmtree(tmp_path / "first")
    assert train(tmp_path / "first", bucket.url, 8, COUNT) == 8


@pytest.mark.parametrize("command", ["copy", "cat"])
def test_a_reader_gets_past_a_file_that_is_deleted_as_its_download_begins(
    tmp_path, bucket, monkeypatch, command
):
    for step in (1, 2):
        ckpt.save(tmp_path / "run", {"step": step}, step=step, mirror=bucket.url)
    failure = "Failed to copy: failed to open source object: S3: GetObject, StatusCode: 404, NoSuchKey"
    script = f"""case " $* " in
        *" {command} "*) mkdir "{tmp_path}/failed" && echo "{failure}" >&2 && exit 1 ;; esac
        exec "$real" "$@"
    """
    put_rclone_first(tmp_path / "racing", monkeypatch, script)
    assert ckpt.load(bucket.url) == {"step": 2}
    assert (tmp_path / "failed").exists()
