"""Measures a mirror in a MinIO on this machine, beside no mirror and a plain `rclone copy`."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from measure import Series, bytes_under, quiesce, seconds_for
from states import State

import ckpt

KEY = "dummy-key"
CHECKPOINTS_TO_LIST = 1000


def rclone(*arguments: object, check: bool = True) -> bool:
    """Runs rclone with its own defaults."""
    settings = {"PROVIDER": "Minio", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": KEY}
    settings["ENDPOINT"] = os.environ["AWS_ENDPOINT_URL"]
    environment = {f"RCLONE_S3_{name}": it for name, it in settings.items()} | {"PATH": os.environ["PATH"]}
    command = ["rclone", "--config", "", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, check=check).returncode == 0


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[None]:
    """Serves the bucket "lab" from `folder`, and points this process's AWS variables at it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for name in [it for it in os.environ if it.startswith(("AWS_", "RCLONE_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY, AWS_ENDPOINT_URL=f"http://{address}")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=KEY)
    os.environ.update(MINIO_UPDATE="off", MINIO_BROWSER="off", MINIO_CALLHOME_ENABLE="off")
    command = ["minio", "server", "--quiet", "--address", address, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not rclone("mkdir", ":s3:lab", check=False):
                time.sleep(0.2)
            yield
        finally:
            server.kill()
    shutil.rmtree(folder)


def wait_for_arrival(run: Path) -> None:
    store = ckpt.Store(run)
    while not store.find("latest").mirrored:
        time.sleep(0.02)


def started(state: State, run: Path, mirror: str | None) -> tuple[ckpt.Manager, ckpt.Progress]:
    manager = ckpt.Manager(run, mirror=mirror, keep_last=1, major_every=1000, health=False)
    manager.track(**state.parts)
    return manager, manager.resume()


def blocked_seconds(state: State, manager: ckpt.Manager, at: ckpt.Progress) -> float:
    state.update()
    at.advance()
    time.sleep(0.1)  # lets PyTorch's threads stop spinning
    seconds = seconds_for(lambda: manager.save(at))
    manager.wait()
    return seconds


def time_saves(state: State, rounds: int, work: Path, times: dict[str, Series]) -> None:
    plain, plain_at = started(state, work / "plain", None)
    mirrored, at = started(state, work / "mirrored", "s3://lab/run")
    with plain, mirrored:
        for _ in range(rounds + 1):
            quiesce()
            times["blocked, no mirror"].append(blocked_seconds(state, plain, plain_at))
            folder = ckpt.Store(work / "plain").find("latest").path
            times["rclone copy up"].append(seconds_for(lambda: rclone("copy", folder, ":s3:lab/copy")))  # noqa: B023
            rclone("purge", ":s3:lab/copy")
            quiesce()
            times["blocked"].append(blocked_seconds(state, mirrored, at))
            times["upload"].append(seconds_for(lambda: wait_for_arrival(work / "mirrored")))
            blocked_seconds(state, mirrored, at)
            time.sleep(times["upload"][-1] / 4)
            times["blocked during an upload"].append(blocked_seconds(state, mirrored, at))
            wait_for_arrival(work / "mirrored")
            time.sleep(2)  # lets the mirror be pruned
    for name in ("plain", "mirrored"):
        shutil.rmtree(work / name)


def time_restores(state: State, rounds: int, work: Path, bandwidth: str) -> tuple[Series, Series]:
    """Returns the times of a start on an empty disk, and those of a plain download."""
    source, run = f":s3:lab/run/{ckpt.Store('s3://lab/run').find('latest').id}", work / "new"
    restores, downloads, managers = Series(), Series(), []
    os.environ["RCLONE_BWLIMIT"] = bandwidth
    for _ in range(rounds + 1):
        quiesce()
        downloads.append(seconds_for(lambda: rclone("copy", "--bwlimit", bandwidth, source, run)))
        shutil.rmtree(run)
        quiesce()
        restores.append(seconds_for(lambda: managers.append(started(state, run, "s3://lab/run")[0])))
        managers.pop().close()
        shutil.rmtree(run)
    del os.environ["RCLONE_BWLIMIT"]
    return restores, downloads


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


def bytes_sent_for_frozen(state: State, work: Path) -> float:
    """Returns what three minor checkpoints and a major send, against the size of one."""
    before = loopback_bytes()
    manager, at = started(state, work / "lora", "s3://lab/lora")
    with manager:
        for is_major in (False, False, True, False):
            state.update()
            at.advance()
            manager.save(at, major=is_major)
            manager.wait()
            wait_for_arrival(work / "lora")
    return (loopback_bytes() - before) / bytes_under(ckpt.Store(work / "lora").find("latest").path)


def list_many(work: Path) -> tuple[int, float]:
    """Returns how often `ckpt list` calls rclone for many checkpoints, and how long it takes."""
    with ckpt.Manager(work / "many") as manager:
        manager.track(counts=[0])
        for step in range(1, CHECKPOINTS_TO_LIST + 1):
            manager.save(ckpt.Progress(step))
    rclone("copy", "--transfers", 16, work / "many", ":s3:lab/many")
    (work / "rclone").write_text(f'#!/bin/sh\necho >>"$0.calls"\nexec "{shutil.which("rclone")}" "$@"\n')
    (work / "rclone").chmod(0o755)
    environment = os.environ | {"PATH": f"{work.resolve()}{os.pathsep}{os.environ['PATH']}"}
    command = ["ckpt", "list", "s3://lab/many"]
    seconds = seconds_for(lambda: subprocess.run(command, env=environment, capture_output=True, check=True))
    return len((work / "rclone.calls").read_text()), seconds


def measure_mirror(whole: State, frozen: State, rounds: int, work: Path) -> None:
    times: dict[str, Series] = defaultdict(Series)
    with minio(work / "minio"):
        time_saves(whole, rounds, work, times)
        times["restore"], times["rclone copy down"] = time_restores(whole, rounds, work, "off")
        times["restore at 2 Gbit/s"], times["rclone copy at 2 Gbit/s"] = time_restores(
            whole, rounds, work, "238M"
        )
        for series in times.values():
            del series[0]  # The first round warms up.
        for name, reference in (
            ("blocked", "blocked, no mirror"),
            ("blocked during an upload", "blocked, no mirror"),
            ("upload", "rclone copy up"),
            ("restore", "rclone copy down"),
            ("restore at 2 Gbit/s", "rclone copy at 2 Gbit/s"),
        ):
            ratio = times[name].median / times[reference].median
            print(f"mirror, {name}: {times[name]} s, {ratio:.2f}x {reference}, {times[reference]} s")
        print(f"mirror, four saves with a frozen base send {bytes_sent_for_frozen(frozen, work):.2f}x one")
        calls, seconds = list_many(work)
        print(f"mirror, listing {CHECKPOINTS_TO_LIST} checkpoints: {calls} calls of rclone, {seconds:.1f} s")
