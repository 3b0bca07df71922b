"""Writes the folders of other tools, named and filled as their sources do it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ckpt

STEPS = (100, 200, 300, 400)


def put(folder, *names, **entries):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            safetensors.torch.save_file({"w": torch.full((64,), 1.5)}, folder / name, entries)
        elif name.endswith((".json", ".py")):
            (folder / name).write_text("{}")
        else:
            torch.save({"model": {"w": torch.full((64,), 1.5)}, **entries}, folder / name)


def put_dcp(folder):
    dcp.save({"model": {"w": torch.full((64,), 1.5)}}, checkpoint_id=folder)


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


ACCELERATE = ["optimizer.bin", "scheduler.bin", "random_states_0.pkl", "random_states_1.pkl"]
DEEPSPEED = [
    "mp_rank_00_model_states.pt",
    *(f"bf16_zero_pp_rank_{it}_mp_rank_00_optim_states.pt" for it in (0, 1)),
]


def torchtitan(run, step):
    put_dcp(run / f"step-{step}")


def megatron(run, step):
    put(
        run / f"iter_{step:07}",
        *(f"mp_rank_0{rank}_000/{it}.pt" for rank in (0, 1) for it in ("model_optim_rng", "distrib_optim")),
    )
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))


def megatron_bridge(run, step):
    put_dcp(folder := run / f"iter_{step:07}")
    put(folder, "metadata.json", "tokenizer/vocab.json")
    torch.save({"step": torch.tensor(step)}, folder / "train_state.pt")
    shutil.copy(folder / "train_state.pt", run / "latest_train_state.pt")
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))


def deepspeed(run, step):
    put(run / f"global_step{step}", *DEEPSPEED)
    put(run, "zero_to_fp32.py")
    (run / "latest").write_text(f"global_step{step}")


def trainer_with_deepspeed(run, step):
    deepspeed(folder := run / f"checkpoint-{step}", step)
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


def trainer_with_fsdp(run, step):
    put_dcp((folder := run / f"checkpoint-{step}") / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"state": {"w": {"m": torch.ones(2)}}}}, checkpoint_id=folder / "optimizer_0")
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


def accelerate(run, step):
    put(
        run / f"checkpoint_{step}",
        "model.safetensors",
        "model_1.safetensors",
        "custom_checkpoint_0.pkl",
        *ACCELERATE,
    )


def diffusers(run, step):
    parts = [
        f"{it}/{name}"
        for it in ("unet", "unet_ema")
        for name in ("config.json", "diffusion_pytorch_model.safetensors")
    ]
    put(run / f"checkpoint-{step}", *parts, *ACCELERATE)


def composer(run, step):
    for rank in (0, 1):
        put(run, name := f"ep{step // 250}-ba{step}-rank{rank}.pt")
        link(run / f"latest-rank{rank}.pt", name)


def sharded_composer(run, step):
    put_dcp(run / (name := f"ep{step // 250}-ba{step}"))
    link(run / "latest-rank0.pt", name)


def fairseq(run, step):
    put(run, name := f"checkpoint_{1 + step // 250}_{step}.pt", optimizer_history=[{"num_updates": step}])
    shutil.copy(run / name, run / "checkpoint_last.pt")


def detectron2(run, step):
    put(run, name := f"model_{step:07}.pth")
    (run / "last_checkpoint").write_text(name)


def mmengine(run, step):
    put(run, name := f"iter_{step}.pth")
    (run / "last_checkpoint").write_text(str(run / name))


def kohya(run, step):
    put(run, f"style-v1.0-step{step:08}.safetensors")
    put(run / f"style-v1.0-step{step:08}-state", "model.safetensors", "train_state.json", *ACCELERATE)


def kohya_by_epoch(run, step):
    put(run, f"style-{step:06}.safetensors", ss_epoch=str(step))


def own_folders(run, step):
    put(run / f"snap{step}", f"net_{step}.pt", "logs/notes.json")
    link(run / "latest", f"snap{step}")


def own_ranks(run, step):
    put(run, *(f"s{step}.r{rank}" for rank in range(11)))


@dataclass
class Tool:
    save: Callable
    pattern: str = ""

    def __call__(self, run, steps=STEPS):
        run.mkdir(parents=True, exist_ok=True)
        for step in steps:
            self.save(run, step)
        return ckpt.Store(run, pattern=self.pattern)


KNOWN = [
    torchtitan,
    megatron,
    megatron_bridge,
    deepspeed,
    trainer_with_deepspeed,
    trainer_with_fsdp,
    accelerate,
    diffusers,
    composer,
    sharded_composer,
    fairseq,
    detectron2,
    mmengine,
    kohya,
    kohya_by_epoch,
]
TOOLS = [*map(Tool, KNOWN), Tool(own_folders, "snap{step}"), Tool(own_ranks, "s{step}.r{rank}")]
