"""What the ranks of test_torchrun.py's jobs run: jobs.py FOLDER SCENARIO..."""

import logging
import os
import re
import resource
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same, end_process_group, small_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ckpt
import ckpt.dcp
from ckpt._distributed.ranks import StoreRanks

FOLDER = Path(sys.argv[1])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
ROWS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))


def note(name, value):
    with (FOLDER / f"{name}.{RANK}").open("a") as file:
        print(value, file=file)


def replicated():
    model = DistributedDataParallel(small_model().cpu(), broadcast_buffers=False)
    torch.manual_seed(RANK)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def sharded(seed=0):
    """The last layer has one row, so that some ranks hold nothing of it."""
    from torch.distributed.fsdp import fully_shard  # PyTorch 2.5 lacks it, and runs other jobs of this file.

    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
    )
    model[3].weight = model[2].weight
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def step(model, optimizer, rows):
    optimizer.zero_grad()
    loss = model(rows).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def train(name, parts, steps, at_step=None, after_resume=None, **options):
    model, optimizer = parts
    loader = DataLoader(range(len(ROWS)), 2, sampler=DistributedSampler(ROWS))
    with ckpt.Manager(FOLDER / name, **options) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        if after_resume:
            after_resume(manager)
        while at.step < steps:
            for indices in manager.batches(loader, at):
                loss = step(model, optimizer, ROWS[indices])
                at.advance(len(indices))
                note(f"{name}.steps", (at.step, indices.tolist(), loss.item()))
                if at_step:
                    at_step(manager, at)
                advice = manager.after_step(at, loss=loss)
                if advice.saved:
                    note(f"{name}.saves", (at.step, advice.stop, advice.micro_batch_size))
                if advice.stop or at.step == steps:
                    return


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(it) for key, it in tree.items()}
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def killed_in_a_save():
    if ATTEMPT == 0:
        train("unbroken", replicated(), 15, every=3)
        send = StoreRanks.set

        def die_before_the_report(self, key, value):
            if RANK == 1 and "/save/6/" in key:
                os.kill(os.getpid(), signal.SIGKILL)
            send(self, key, value)

        StoreRanks.set = die_before_the_report
    elif RANK == 0:
        note("left", [(it.step, it.status) for it in ckpt.Store(FOLDER / "broken").list(all=True)])
    train("broken", replicated(), 15, every=3)


def alarmed():
    threshold = 0.0001 if RANK == 1 else 1
    train("alarm", replicated(), 3, health={"memory_threshold": threshold}, micro_batch_size=8)


def signalled():
    def at_step(manager, at):
        if RANK == 0 and at.step == 2:
            manager.record(at, score=0.5)
        if RANK == RANKS - 1 and at.step == 5:
            signal.raise_signal(signal.SIGUSR1)

    train("signal", replicated(), 100, at_step)


def overlapped_with_uneven_steps():
    """Rank 0 skips an update and waits for that save. Later, replays change what only one rank writes."""
    model = nn.Sequential(nn.Linear(50, 50, bias=False), nn.Linear(50, 50, bias=False))
    optimizer = torch.optim.SGD(model.parameters())
    with ckpt.Manager(FOLDER / "uneven", every=2, overlap=True, rank_timeout_seconds=20) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.step < 8:
            dist.barrier()
            if at.step < 4 and (at.step, RANK) != (1, 0):
                optimizer.step()
            at.advance()
            model[1].weight.data.fill_(at.step)
            manager.after_step(at)
            if (at.step, RANK) == (2, 0):
                manager.wait()


def overlapped_with_calls_on_rank_0():
    model, optimizer = replicated()
    with ckpt.Manager(FOLDER / "overlap", every=1, overlap=True, rank_timeout_seconds=60) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.step < 3:
            step(model, optimizer, ROWS[:4])
            at.advance(4)
            manager.after_step(at)
            if RANK == 0:
                torch.save(model.module.state_dict(), FOLDER / f"overlap.{at.step}.pt")
                if at.step == 1:
                    manager.record(at, score=0.5)
                if at.step == 2:
                    manager.wait()
                    note("durable", ckpt.Store(FOLDER / "overlap").find("latest").step)


def sharded_with_a_late_record():
    model, optimizer = sharded()
    with ckpt.Manager(FOLDER / "late", rank_timeout_seconds=60) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.step < 2:
            step(model, optimizer, ROWS[:4])
            at.advance(4)
            manager.after_step(at)
            if at.step == 1:
                torch.save(whole(dict(model.named_parameters())), FOLDER / f"late.{RANK}.pt")
                for rank in range(RANKS):  # Each rank records only after the one before it has returned.
                    if rank == RANK:
                        manager.record(at, score=0.5)
                    dist.barrier()


def resharded():
    """Goes on from what another number of ranks has left."""
    parts = model, optimizer = sharded(seed=RANKS)
    expected = FOLDER / "expected.pt"

    def state():
        return whole({"weights": dict(model.named_parameters()), "moments": optimizer.state_dict()["state"]})

    def compare(_manager):
        if expected.exists():
            assert_same(state(), torch.load(expected))

    before = ckpt.Store(FOLDER / "fsdp").find("latest").step if expected.exists() else 0
    train("fsdp", parts, before + 3, after_resume=compare)
    now = state()
    if RANK == 0:
        torch.save(now, expected)
    dist.barrier()


def sharded_and_stopped():
    train("fsdp unbroken", sharded(), 6)
    for steps in (3, 6):
        train("fsdp broken", sharded(), steps)


def through_dcp():
    model, optimizer = sharded(seed=RANKS)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "extra": {"ranks": RANKS, "seen": {1, 2}}}

    expected = FOLDER / "expected_dcp.pt"
    if expected.exists():
        loaded = state()
        dcp.load(loaded, storage_reader=ckpt.dcp.StorageReader(FOLDER / "dcp"))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        assert_same(whole(state()) | {"extra": loaded["extra"]}, torch.load(expected))
    step(model, optimizer, ROWS[:4])
    dcp.save(state(), storage_writer=ckpt.dcp.StorageWriter(FOLDER / "dcp", keep_last=2))
    dcp.async_save(state(), storage_writer=ckpt.dcp.StorageWriter(FOLDER / "dcp")).result()
    now = whole(state())
    if RANK == 0:
        torch.save(now, expected)
    dist.barrier()


def limit_memory(mebibytes):
    """From here on, the allocator really fails after this much more."""
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    limit = used + (mebibytes << 20) if mebibytes else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def tune(name, model, optimizer, try_size, **options):
    with ckpt.Manager(FOLDER / name, health={"memory_threshold": 1}, **options) as manager:
        manager.track(model=model, optimizer=optimizer)
        manager.resume()
        size = manager.tune_batch_size(try_size, max_size=64, steps=1, max_slowdown=1, timeout_seconds=3)
    note(name.split(".")[0], size)


def activations(size):
    return torch.empty(size * 36 << 20, dtype=torch.uint8)


def tuned_with_one_small_rank():
    model, optimizer = replicated()
    step(model, optimizer, ROWS[:4])
    before = torch.get_rng_state(), [it.clone() for it in model.state_dict().values()]
    moments = [it["exp_avg"].clone() for it in optimizer.state.values()]

    def after_the_collective(size):
        step(model, optimizer, ROWS[:4])
        activations(size)

    def before_the_collective(size):
        activations(size)
        step(model, optimizer, ROWS[:4])

    limit_memory(36 * 11 + 30 if RANK == 1 else 0)
    tune("outside", model, optimizer, after_the_collective)
    assert_same((torch.get_rng_state(), list(model.state_dict().values())), before)
    assert_same([it["exp_avg"] for it in optimizer.state.values()], moments)
    tune("inside", model, optimizer, before_the_collective)
    limit_memory(0)


def tuned_with_communication_buffers():
    model = nn.Linear(4096, 8192)  # 128 MiB, and as much again for DDP's buckets
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def try_size(size):
        held = activations(size)
        step(model, optimizer, torch.ones(1, 4096))
        del held

    limit_memory(600)
    tune(f"alone.run{RANK}", model, optimizer, try_size, distributed=False)
    model = DistributedDataParallel(model)
    tune("together", model, optimizer, try_size)
    limit_memory(0)


def with_lightning():
    from test_lightning import fit

    options = {"devices": RANKS, "strategy": "ddp", "accelerator": "cpu", "max_epochs": 2}
    saving = {"every": 2, "keep_best": 1, "best_metric": "val_loss"}
    unbroken, _ = fit(FOLDER / "run", saving=saving, **options)
    if RANK == 0:
        ckpt.Store(FOLDER / "run").rollback(2)
    dist.barrier()
    resumed, _ = fit(FOLDER / "run", saving=saving, **options)
    assert resumed.seen == unbroken.seen[2:] != []
    assert_same(resumed.state_dict(), unbroken.state_dict())


def with_huggingface():
    from test_huggingface import outcome, train

    options = {"use_cpu": True, "ddp_backend": "gloo", "num_train_epochs": 2, "eval_strategy": "epoch"}
    unbroken = train(FOLDER / "output", FOLDER / "run", **options)
    if RANK == 0:
        ckpt.Store(FOLDER / "run").rollback(2)
    dist.barrier()
    resumed = train(FOLDER / "output", FOLDER / "run", **options)
    assert resumed.steps_trained == unbroken.steps_trained[2:] != []
    assert_same(outcome(resumed), outcome(unbroken))


if __name__ == "__main__":
    logging.getLogger("ckpt").addHandler(logging.FileHandler(FOLDER / f"log.{RANK}"))
    # Gloo's own keys outlive a restart, too.
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(f"gloo{ATTEMPT}", dist.TCPStore(*address))
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS)
    for scenario in sys.argv[2:]:
        globals()[scenario]()
    end_process_group()
