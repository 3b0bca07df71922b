"""A real torchrun job on two hosts, which have a network and one directory in common and nothing else."""

import ast
import sys

import pytest
from hosts import ADDRESSES, two_hosts
from mounts import wait_until
from support import HERE, run_ckpt

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.torchrun]

# The trainer's own policy deletes nothing, so whatever goes is this pruner's doing.
PRUNE = ("ckpt", "prune", "--quiet", "--keep-last", 1)


def start_job(hosts, shared, start):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1)
    meeting = ("--master-addr", ADDRESSES["first"], "--master-port", 29500)
    job = (HERE / "two_hosts_job.py", shared, start)
    return [host.start(*torchrun, *meeting, "--node-rank", rank, *job) for rank, host in enumerate(hosts)]


def start_pruner(host, run):
    return host.start("sh", "-c", 'while "$@"; do sleep 0.05; done', "sh", *PRUNE, run)


def whole_steps(run):
    return [it.step for it in ckpt.Store(run).list() if it.status == "ok"]


def test_a_job_on_two_hosts_is_killed_and_resumes_bit_for_bit_beside_a_pruner(tmp_path):
    disk, shared = tmp_path / "disk", tmp_path / "shared"
    with two_hosts(tmp_path) as hosts:

        def output():
            return "\n".join(it.log.read_text() for it in hosts)

        def wait_while_running(processes, condition, what):
            wait_until(lambda: condition() or any(it.poll() is not None for it in processes), what)
            assert all(it.poll() is None for it in processes), output()

        def wait_until_only(steps):
            wait_while_running(
                [pruner], lambda: set(whole_steps(disk / "broken")) <= set(steps), "it is pruned"
            )
            assert whole_steps(disk / "broken") == steps

        job = start_job(hosts, shared, "first")
        wait_while_running(job, (disk / "broken/step-00000001/manifest.json").exists, "the run has begun")
        pruner = start_pruner(hosts[1], shared / "broken")
        wait_while_running([*job, pruner], (disk / "stalled.1").exists, "step 8 is being saved")
        wait_until_only([4, 7])
        assert (disk / "broken/step-00000008/rank-00001.data").exists()
        for host in hosts:
            host.kill()

        pruner = start_pruner(hosts[1], shared / "broken")
        assert [it.wait(timeout=600) for it in start_job(hosts, shared, "again")] == [0, 0], output()
        wait_until_only([4, 8, 12, 15])

    assert [(it.step, it.status) for it in ckpt.Store(disk / "broken").verify() if it.live] == [
        (step, "ok") for step in (4, 8, 12, 15)
    ]
    run_ckpt("diff", disk / "broken", disk / "unbroken")
    for rank, name in enumerate(ADDRESSES):
        assert (disk / f"host.{rank}").read_text().split() == [name, name]
        broken, unbroken = (
            [ast.literal_eval(line) for line in (disk / f"{it}.steps.{rank}").read_text().splitlines()]
            for it in ("broken", "unbroken")
        )
        # Step 8 was trained before the kill and again after it, so the job did not start over.
        assert broken[-8:] == unbroken[7:] and [it[0] for it in broken].count(7) == 1
