"""The model of ckpt-train-lm in Python, with mixed precision, a scheduler and a loader with workers.

Stop it at any time and run the same command again: it goes on as if it had never stopped. Under
torchrun or srun it trains with DDP, or with FSDP2 if given --shard.
"""

import argparse
import logging
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ckpt

CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 64, 64, 4, 2, 0.1


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp_in = nn.Linear(WIDTH, 4 * WIDTH)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.attention_in(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.drop(self.attention_out(attended.transpose(1, 2).flatten(2)))
        x = x + self.drop(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x)))))
        return x


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Parameter(0.02 * torch.randn(256, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the mean loss of predicting each byte of each row from the bytes before it."""
        hidden = self.blocks(functional.embedding(rows[:, :-1], self.bytes) + self.positions)
        logits = functional.linear(self.norm(hidden), self.bytes)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class Rows(Dataset[torch.Tensor]):
    """Windows of a text, each shifted at random and with a few bytes blanked."""

    def __init__(self, text: bytes) -> None:
        self.text = np.frombuffer(text, np.uint8)
        self.epoch = 0

    def __len__(self) -> int:
        return max(len(self.text) // CONTEXT - 1, 0)

    def __getitem__(self, index: int) -> torch.Tensor:
        # The seed depends only on the epoch and the sample, so the result is the same whichever worker loads
        # it.
        random = np.random.default_rng((self.epoch, index))
        start = index * CONTEXT + random.integers(CONTEXT)
        row = self.text[start : start + CONTEXT + 1].astype(np.int64)
        row[random.random(len(row)) < 0.02] = ord(" ")
        return torch.from_numpy(row)


def parse_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", required=True, help="where the checkpoints go")
    parser.add_argument("--mirror", help="a directory or a URL, such as s3://lab/gpt, that gets a copy")
    parser.add_argument("--data", type=Path, default=argparse.__file__, help="a text file")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rewind", action="store_true", help="after a divergence, go back and skip data")
    parser.add_argument("--in-order", action="store_true", help="read the text with no shuffle")
    parser.add_argument("--shard", action="store_true", help="under torchrun: FSDP2 instead of DDP")
    return parser.parse_args()


def distribute(model: Transformer, device: torch.device, shard: bool) -> nn.Module:
    """Distributes the model over the job's ranks, and gives each rank its own random seed."""
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    if not shard:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def main() -> None:
    settings = parse_settings()
    logging.basicConfig(format="%(name)s: %(message)s")
    # A GPU gives bit-identical results only with these two settings.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)

    # Under srun, the Manager sets the variables that torchrun would, so it comes before the process group.
    manager = ckpt.Manager(
        settings.dir,
        every=settings.every,
        keep_last=3,
        major_every=100,
        mirror=settings.mirror,
        rewind=settings.rewind,
    )
    device, dtype = torch.device(settings.device), getattr(torch, settings.precision)
    if device == torch.device("cuda"):
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    plain = Transformer().to(device)
    model = distribute(plain, device, settings.shard) if "RANK" in os.environ else plain
    rows = Rows(settings.data.read_bytes())
    shuffle = not settings.in_order
    sampler: DistributedSampler[int] | None = (
        DistributedSampler(rows, shuffle=shuffle) if dist.is_initialized() else None
    )
    loader = DataLoader(rows, settings.batch_size, shuffle and sampler is None, sampler, num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.95)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    with manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        if scaler.is_enabled():
            manager.track(scaler=scaler)
        at = manager.resume()
        while at.epoch < settings.epochs:
            rows.epoch = at.epoch
            for batch in manager.batches(loader, at):
                optimizer.zero_grad()
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = model(batch.to(device))
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()

                at.advance(len(batch))
                if at.rank == 0:
                    print(f"step {at.step} loss {loss.item()!r}", flush=True)
                rate = scheduler.get_last_lr()[0]
                if manager.after_step(at, loss=loss, learning_rate=rate, grad_norm=norm).stop:
                    sys.exit(ckpt.EXIT_PREEMPTED)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
