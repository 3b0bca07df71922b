"""The trainers that wrote runs/ with release 0.1.0: trainers.py NAME DIRECTORY.

Each trains up to a given step and returns its weights. They compute in float64, so that another CPU gives
nearly the same numbers. Never change them or write runs/ again: it stands for what users have on disk.
"""

import contextlib
import random
import sys
import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import ckpt

STORED_STEP = 5  # within the second epoch
ROWS = torch.arange(24, dtype=torch.float64).reshape(6, 4) / 24


def new_model():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Linear(3, 1)).double()


def loss_of(model, rows):
    """It depends on all three global generators."""
    return (model(rows) - random.random() - np.random.random()).square().mean()


def plain(directory, steps):
    model = new_model()
    model.register_buffer("frozen", torch.zeros(1 << 19))  # large enough to be shared between checkpoints
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    seen = {"steps": []}
    loader = DataLoader(ROWS, 2, shuffle=True)
    with ckpt.Manager(directory, every=1, keep_last=2, health=False) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler, seen=seen)
        at = manager.resume()
        while at.step < steps:
            for rows in manager.batches(loader, at):
                optimizer.zero_grad()
                loss_of(model, rows).backward()
                optimizer.step()
                scheduler.step()
                at.advance(len(rows))
                seen["steps"].append(at.step)
                manager.after_step(at)
                if at.step == steps:
                    break
    return model.state_dict() | {"seen": torch.tensor(seen["steps"])}


class Stop(Exception):
    """It ends a framework's training as a crash would, so that nothing marks the run as finished."""


def with_lightning(directory, steps):
    import lightning

    from ckpt.lightning import Checkpoints

    class Module(lightning.LightningModule):
        def training_step(self, rows):
            if self.global_step == steps:
                raise Stop
            return loss_of(self.model, rows)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module = Module()
    module.model = new_model()
    checkpoints = Checkpoints(directory, every=STORED_STEP, health=False)
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[checkpoints], max_epochs=9, logger=False, enable_progress_bar=False
    )
    with contextlib.suppress(Stop):
        trainer.fit(module, DataLoader(ROWS, 2, shuffle=True))
    return module.state_dict()


def with_huggingface(directory, steps):
    import transformers

    from ckpt.huggingface import attach

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            if self.state.global_step == steps:
                raise Stop
            return loss_of(model, inputs["input"])

    with tempfile.TemporaryDirectory() as output, contextlib.suppress(Stop):
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=2,
            num_train_epochs=9,
            learning_rate=0.1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(new_model(), arguments, train_dataset=[{"input": it} for it in ROWS])
        attach(trainer, directory, every=STORED_STEP, health=False)
        trainer.train()
    return trainer.model.state_dict()


def sharded(directory, steps):
    """Under torchrun, it saves ROWS in two shards: by a Manager, then by Distributed Checkpoint."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor

    from ckpt.dcp import StorageWriter

    dist.init_process_group("gloo")
    model = {"rows": distribute_tensor(ROWS, dist.init_device_mesh("cpu", (2,)), [Shard(0)])}
    with ckpt.Manager(directory, health=False) as manager:
        manager.track(model=model)
        manager.save(ckpt.Progress(steps, world_size=2, rank=dist.get_rank()))
    dcp.save({"model": model}, storage_writer=StorageWriter(directory, step=steps + 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], STORED_STEP)
