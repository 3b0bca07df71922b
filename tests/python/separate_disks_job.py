"""What the ranks of test_separate_disks.py run: separate_disks_job.py DISK MIRROR STEPS"""

import sys

import torch
import torch.distributed as dist
from jobs import RANK, RANKS, replicated, train
from support import end_process_group
from torch import nn
from torch.distributed.fsdp import fully_shard


def large_and_sharded():
    """Each rank's part of a tensor has several chunks, which are the smallest unit that can be downloaded."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1536), nn.Linear(1536, 3072), nn.Linear(3072, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    torch.manual_seed(RANK)
    return model, torch.optim.AdamW(model.parameters(), 0.001)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mirror, steps = sys.argv[2], int(sys.argv[3])
    for name, parts in (("ddp", replicated), ("fsdp", large_and_sharded)):
        train(name, parts(), steps, every=2, keep_last=1, overlap=True, mirror=f"{mirror}/{name}")
    end_process_group()
