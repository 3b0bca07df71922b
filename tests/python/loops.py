"""What the tests of whole training loops share. With ranks, torchrun runs this file."""

import contextlib
import logging
import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from support import end_process_group
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ckpt

DOCS = Path(__file__).parents[2] / "docs"


class Crash(Exception):
    pass


class Fuse:
    """Raises Crash at its `length`-th call, counted from 1."""

    def __init__(self, length=None):
        self.length, self.calls = length, 0

    def __call__(self):
        self.calls += 1
        if self.calls == self.length:
            raise Crash


def seed_all(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def weights_of(model):
    return {name.removeprefix("module."): it.tolist() for name, it in model.state_dict().items()}


def saved_weights(directory, ref):
    return {name: it.tolist() for name, it in ckpt.load(directory, ref, only="model")["model"].items()}


class Pairs(Dataset):
    def __init__(self, size=20, noise=0.0):
        self.rows, self.noise = torch.randn(size, 5, generator=torch.Generator().manual_seed(1)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] + self.noise * torch.randn(5) if self.noise else self.rows[index]
        return row[:4], row[4:]


class PairStream(IterableDataset):
    def __iter__(self):
        pairs = Pairs()
        return (pairs[index] for index in range(len(pairs)))


def blocks_by_heading(page):
    """Maps each "## " heading of a page of the manual to the code blocks under it."""
    _, *parts = re.split(r"^## (.*)\n", (DOCS / page).read_text(), flags=re.M)
    blocks = [re.findall(r"^```\w+\n(.*?)^```$", it, re.M | re.S) for it in parts[1::2]]
    return dict(zip(parts[::2], blocks, strict=True))


LOOPS, RECIPES = blocks_by_heading("loops.md"), blocks_by_heading("recipes.md")


def run_recipe(code, directory, options, names):
    """Runs a snippet with these variables, and returns them as it has left them.

    Its Manager gets `options` on top of its own, and `directory` unless that is None.
    """

    def manager(printed_directory, **given):
        return ckpt.Manager(directory or printed_directory, health=False, **given | options)

    names |= {"ckpt": SimpleNamespace(Manager=manager), "sys": sys, "torch": torch}
    with contextlib.suppress(Crash):
        exec(code, names)
    return names


def trainer_parts(fuse, seed, size=54):
    """Returns the variables that the manual's loops take for granted. An epoch has 14 batches by default."""
    seed_all(seed)
    model = network()

    def train_step(inputs, targets):
        fuse()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        names["optimizer"].step()  # A snippet may have made its own.
        names["optimizer"].zero_grad()
        return loss

    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "train_step": train_step}
    names |= {"loader": DataLoader(Pairs(size), 4, shuffle=True), "epochs": 5}
    return names


def assert_exact_after_crashes(folder, run, crashes):
    """`run(directory, fuse, seed)` trains and returns a result. Each crash is the length of the next fuse."""
    unbroken = run(folder / "unbroken", Fuse(), 0)
    for seed, length in enumerate(crashes):
        # Once there is a checkpoint, the seed must not matter.
        is_saved = (folder / "broken").exists() and ckpt.Store(folder / "broken").list()
        run(folder / "broken", fuse := Fuse(length), seed if is_saved else 0)
        assert fuse.calls == length, "the run had ended before this crash"
    assert run(folder / "broken", Fuse(), 99) == unbroken
    return unbroken


ACCELERATED = {
    "shuffled": ({}, lambda: DataLoader(Pairs(28), 2, shuffle=True)),
    "random transforms": ({}, lambda: DataLoader(Pairs(26, noise=0.1), 2, shuffle=True)),
    "workers": ({}, lambda: DataLoader(Pairs(28), 2, True, num_workers=1, persistent_workers=True)),
    "stream": ({}, lambda: DataLoader(PairStream(), 2)),
    "split stream": ({"dispatch_batches": False}, lambda: DataLoader(PairStream(), 2)),
    "stateful": ({"use_stateful_dataloader": True}, lambda: DataLoader(Pairs(28), 2, shuffle=True)),
}


def check_accelerate(folder, name, **options):
    import accelerate

    settings, make_loader = ACCELERATED[name]
    (code,) = RECIPES["Accelerate"]

    def run(directory, fuse, seed):
        accelerate.state.GradientState._reset_state()
        accelerator = accelerate.Accelerator(
            cpu=True,
            gradient_accumulation_steps=2,
            dataloader_config=accelerate.DataLoaderConfiguration(**settings),
        )
        seed_all(100 * seed + accelerator.process_index)
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        names = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9), "loader": make_loader()}
        names |= {"accelerator": accelerator, "model": model, "optimizer": optimizer, "epochs": 3}
        names["loss_of"] = lambda *pair: fuse() or mse_loss(*pair)
        names = run_recipe(code, directory, {"every": 1} | options, names)
        accelerator.wait_for_everyone()
        return weights_of(model), names["at"]

    crashes = [3, 4, 2, 3, 3, 4] if options.get("every", 1) else [16]
    assert_exact_after_crashes(folder, run, crashes)


def check_scored_weights(
    folder, kind, *, records=True, wrap=lambda model: model, crashes=(5, 2, 1, 3, 2, 4), **options
):
    """Evaluates other weights after each epoch, in which an accumulation window may still be open."""
    import schedulefree

    def run(directory, fuse, seed):
        seed_all(100 * seed + (dist.get_rank() if dist.is_initialized() else 0))
        model = wrap(network())
        free = kind == "schedule-free"
        optimizer = (schedulefree.AdamWScheduleFree if free else torch.optim.AdamW)(model.parameters(), 0.05)
        loader = DataLoader(Pairs(10), 2, shuffle=True)
        settings = {"every": 1, "keep_last": 1, "keep_best": 1, "best_metric": "score"} | options
        with contextlib.suppress(Crash), ckpt.Manager(directory, health=False, **settings) as manager:
            manager.track(model=model, optimizer=optimizer)
            at, pending = manager.resume(), 0
            while at.epoch < 4:
                if free:
                    optimizer.train()
                for inputs, targets in manager.batches(loader, at):
                    fuse()
                    mse_loss(model(inputs), targets).backward()
                    pending += 1
                    if pending == (2 if kind == "accumulating" else 1):
                        optimizer.step()
                        optimizer.zero_grad()
                        at.advance(2 * pending, pending)
                        pending = 0
                        manager.after_step(at)
                backup = [it.detach().clone() for it in model.parameters()]
                if free:
                    optimizer.eval()
                elif kind == "averaged":
                    manager.before_update()
                    for parameter in model.parameters():
                        parameter.data.mul_(0.5)
                if at.epoch == 1:
                    scored[directory] = {name: whole(it).tolist() for name, it in model.state_dict().items()}
                if records:
                    manager.record(at, score=at.epoch)
                for parameter, values in zip(model.parameters(), backup, strict=True):
                    if kind == "averaged":
                        parameter.data.copy_(values)
                if dist.is_initialized():
                    dist.barrier()
        if dist.is_initialized():
            dist.barrier()
        return [whole(it).tolist() for it in model.state_dict().values()]

    def whole(tensor):
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    scored = {}
    assert_exact_after_crashes(folder, run, crashes)
    for directory, weights in scored.items() if not dist.is_initialized() or dist.get_rank() == 0 else ():
        assert saved_weights(directory, "best") == {
            name.removeprefix("module."): it for name, it in weights.items()
        }


def run_on_ranks(folder):
    from torch.distributed.fsdp import fully_shard

    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("ckpt").addHandler(handler)
    dist.init_process_group("gloo")
    for name in ACCELERATED:
        check_accelerate(folder / name, name)
        assert warnings == [], name
    check_accelerate(folder / "epochs", "shuffled", every=0, every_epochs=1, overlap=True)

    def shard(model):
        torch.manual_seed(0)
        model = fully_shard(network())
        seed_all(dist.get_rank())
        return model

    ddp = nn.parallel.DistributedDataParallel
    for kind in ("schedule-free", "averaged", "accumulating"):
        check_scored_weights(folder / kind, kind, wrap=ddp, overlap=True)
        check_scored_weights(
            folder / f"{kind} alone", kind, wrap=ddp, records=dist.get_rank() == 0, crashes=(7, 4)
        )
    check_scored_weights(folder / "sharded", "accumulating", wrap=shard)
    assert [it for it in warnings if "rank 0 saved alone" not in it] == []
    end_process_group()


if __name__ == "__main__":
    run_on_ranks(Path(sys.argv[1]))
