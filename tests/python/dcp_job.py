"""Trains under FSDP2, and saves with PyTorch's own Distributed Checkpoint: dcp_job.py FOLDER save|resume"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import end_process_group
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import ckpt

CUBE = torch.arange(5 * 7 * 4, dtype=torch.int32).view(5, 7, 4)


def trainer_parts(shard=lambda module: module):
    """The last layer has one row, so that some ranks hold nothing of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 1))
    shard(model[2])
    shard(model)
    groups = [{"params": [it for it in model.parameters() if it.dim() == rank]} for rank in (2, 1)]
    groups[1]["weight_decay"] = 0
    optimizer = torch.optim.AdamW(groups, 0.01)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])


def train(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(6, 4, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        scheduler.step()


def save_whole(model, path):
    whole = {name: it.full_tensor() for name, it in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(whole, path)


def save(folder, model, optimizer, scheduler):
    train(model, optimizer, scheduler, range(3))
    weights, moments = get_state_dict(model, optimizer)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cubes = {f"by_{it}": distribute_tensor(CUBE, mesh, [Shard(it)]) for it in range(3)}
    other = {"cubes": cubes, "list": [torch.ones(2), {"a": None}], "empty": torch.ones(0, 3), "name": "x"}
    plain = {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}
    dcp.save(plain | {"other": other}, checkpoint_id=folder / "plain/step-3")
    dcp.save(
        {"app": {"model": weights, "optim": moments}, "scheduler": plain["scheduler"]},
        checkpoint_id=folder / "tutorial/step-3",
    )
    flat = get_optimizer_state_dict(
        model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    titan = {"optimizer": flat, "lr_scheduler": plain["scheduler"], "train_state": {"step": torch.tensor(3)}}
    dcp.save(weights | titan, checkpoint_id=folder / "torchtitan/newest")
    save_whole(model, folder / "at_3.pt")
    train(model, optimizer, scheduler, range(3, 6))
    save_whole(model, folder / "at_6.pt")


def resume(folder, model, optimizer, scheduler):
    with ckpt.Manager(folder / "imported") as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        train(model, optimizer, scheduler, range(manager.resume().step, 6))
    save_whole(model, folder / "resumed.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"save": save, "resume": resume}[sys.argv[2]](Path(sys.argv[1]), *trainer_parts(fully_shard))
    end_process_group()
