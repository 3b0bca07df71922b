"""Real torchrun jobs of two hosts, which have a bucket in common and no directory."""

import os
import shutil
import subprocess
import sys

import pytest
from buckets import Link, free_port
from mounts import rclone
from support import HERE, run_ckpt

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.torchrun]


def run_on_two_hosts(disks, bucket, mirror, steps, ranks=(1, 1)):
    """Returns how many bytes each host has downloaded."""
    meeting = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    links, hosts = [Link(bucket.port) for _ in disks], []
    for number, disk in enumerate(disks):
        disk.mkdir(exist_ok=True)
        own = ("--node-rank", number, "--nproc-per-node", ranks[number])
        command = (sys.executable, "-m", "torch.distributed.run", *meeting, *own)
        command += (HERE / "separate_disks_job.py", disk, mirror, steps)
        variables = {
            "AWS_ENDPOINT_URL": links[number].url,
            "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
        }
        with (disk / "output").open("w") as output:
            hosts.append(subprocess.Popen([*map(str, command)], env=os.environ | variables, stderr=output))
    try:
        codes = [it.wait(timeout=600) for it in hosts]
    finally:
        for host, link in zip(hosts, links, strict=True):
            host.terminate()
            link.close()
    assert codes == [0, 0], [(it / "output").read_text() for it in disks]
    return [it.received for it in links]


def test_a_job_resumes_after_either_disk_is_wiped_and_on_more_ranks(tmp_path, bucket):
    disks, unbroken, broken = [tmp_path / "first", tmp_path / "second"], f"{bucket.url}/a", f"{bucket.url}/b"
    run_on_two_hosts([tmp_path / "one", tmp_path / "two"], bucket, unbroken, 6)
    run_on_two_hosts(disks, bucket, broken, 2)
    share = ckpt.Store(f"{broken}/fsdp").find("latest").bytes / 2
    for disk in disks:
        assert sum(it.stat().st_size for it in (disk / "fsdp").rglob("*.data")) < 1.05 * share
    store = ckpt.Store(disks[0] / "fsdp")
    assert (store.status().state, store.status().step, store.status().mirror_waiting) == ("finished", 2, 0)
    assert [it.info.step for it in store.follow()] == [2]
    run_ckpt("diff", store.fork("latest", tmp_path / "fork").path, f"{broken}/fsdp", "--rng")

    for wiped, steps in ((1, 4), (0, 6)):
        shutil.rmtree(disks[wiped])
        downloaded = run_on_two_hosts(disks, bucket, broken, steps)
        assert downloaded[wiped] < 1.2 * share and downloaded[1 - wiped] < 0.05 * share
    for name in ("ddp", "fsdp"):
        run_ckpt("diff", f"{broken}/{name}", f"{unbroken}/{name}", "--only", "model,optimizer")

    for disk in disks:
        shutil.rmtree(disk)
    downloaded = run_on_two_hosts(disks, bucket, broken, 7, ranks=(1, 2))
    assert downloaded[0] < 1.2 * 2 * share / 3
    for name in ("ddp", "fsdp"):
        latest = ckpt.Store(f"{broken}/{name}").verify("latest")[0]
        assert (latest.step, latest.world_size, latest.status) == (7, 3, "ok")
        assert (disks[1] / f"{name}.steps.2").read_text().startswith("(7, ")


def test_a_stale_view_of_one_directory_never_passes_for_a_separate_disk(tmp_path):
    """Each mount shows the other's new files only minutes later."""
    (tmp_path / "disk").mkdir()
    script = (
        "import os, sys, ckpt; directory = sys.argv[1 + int(os.environ['RANK'])]; "
        "ckpt.Manager(directory, mirror=sys.argv[3], rank_timeout_seconds=10).resume()"
    )
    with (
        rclone(tmp_path / "disk", tmp_path / "a") as first,
        rclone(tmp_path / "disk", tmp_path / "b") as second,
    ):
        launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
        job = (
            "--no-python",
            sys.executable,
            "-c",
            script,
            first / "run",
            second / "run",
            tmp_path / "mirror",
        )
        outcome = subprocess.run([*launcher, *job], capture_output=True, text=True, check=False)
    assert "is not the directory that rank 0 has opened" in outcome.stderr
    assert not (tmp_path / "mirror").exists()
