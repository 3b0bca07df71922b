"""A training loop that meets a batch with a NaN. With ranks, torchrun runs this file."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from loops import Crash, Fuse, network, seed_all
from support import end_process_group
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckpt

BATCHES = 120  # in an epoch


class Numbered(Dataset):
    def __init__(self, size=2 * BATCHES, noise=0.0):
        self.rows, self.noise = torch.randn(size, 5, generator=torch.Generator().manual_seed(1)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index, self.rows[index] + (self.noise * torch.randn(5) if self.noise else 0)


def shuffled_by_epoch(**options):
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    rows = Numbered(2 * BATCHES * ranks)
    return DataLoader(rows, 2, sampler=DistributedSampler(rows, ranks, rank), **options)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(directory, make_loader, poison, fuse=None, seed=0, wrap=None, accumulation=1, epochs=3, **options):
    """Returns the weights, and the place and the rows of each trained batch. `poison` is such a place."""
    seed_all(0 if wrap else seed)
    model = wrap(network()) if wrap else network()
    seed_all(10 * seed + (dist.get_rank() if dist.is_initialized() else 0))
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader, seen, fuse = make_loader(), [], fuse or Fuse()
    options = {"every": 5, "health": False, "rewind": True} | options
    with contextlib.suppress(Crash), ckpt.Manager(directory, **options) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        manager.track_per_rank(seen=seen)
        if hasattr(loader, "state_dict"):
            manager.track(loader=loader)
        at, pending = manager.resume(), 0
        while at.epoch < epochs:
            for numbers, rows in manager.batches(loader() if callable(loader) else loader, at):
                place = (at.epoch, at.batch_index + pending)
                seen.append([*place, *numbers.tolist()])
                loss = mse_loss(model(rows[:, :4] * (torch.nan if place == poison else 1)), rows[:, 4:])
                loss.backward()
                if (pending := pending + 1) == accumulation:
                    optimizer.step()
                    optimizer.zero_grad()
                    at.advance(2 * pending, pending)
                    pending = 0
                    # It is 1 or NaN, since a loss that is high by chance would move the window.
                    manager.after_step(at, loss=1 + 0 * loss)
                    fuse()
            scheduler.step()
            manager.record(at, score=torch.rand(()))
    if dist.is_initialized():
        dist.barrier()
    return [whole(it).tolist() for it in model.state_dict().values()], seen


def left_out(seen, epochs=3):
    places = [divmod(it, BATCHES) for it in range(epochs * BATCHES)]
    return sorted(set(places) - {tuple(it[:2]) for it in seen})


def window_around(poison):
    middle = poison[0] * BATCHES + poison[1]
    return [divmod(it, BATCHES) for it in range(middle - 10, middle + 21)]


def check_resumes(folder, run, poison, accumulation=1):
    """`run(directory, fuse, seed)` must end the same after a crash near each part of the rewind."""
    unbroken = run(folder / "unbroken", counter := Fuse(), 0)
    assert counter.calls > len(unbroken[1]) // accumulation, "nothing was rewound"
    spike = (poison[0] * BATCHES + poison[1]) // accumulation
    for seed, length in enumerate([spike + 30, 18, 12, 6, 6, 7, 30, 9]):
        run(folder / "broken", Fuse(length), seed)
    assert run(folder / "broken", Fuse(), 99) == unbroken
    return unbroken


def run_on_ranks(folder):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    for name, wrap in (("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", fully_shard)):
        for poison in ((1, 30), (0, 105)):

            def run(directory, fuse, seed, wrap=wrap, poison=poison):
                own = poison if dist.get_rank() == 0 else None
                return train(directory, shuffled_by_epoch, own, fuse, seed, wrap, overlap=True, epochs=2)

            _weights, seen = check_resumes(folder / f"{name}-{poison[0]}", run, poison)
            assert left_out(seen, 2) == window_around(poison)
    end_process_group()


if __name__ == "__main__":
    run_on_ranks(Path(sys.argv[1]))
