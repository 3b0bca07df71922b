"""The jobs of test_framework_ranks.py: framework_jobs.py FOLDER DEVICE RANKS:SCENARIO,SCENARIO...

Each argument after DEVICE is one job. On CPUs its ranks are forked, so the frameworks are imported only once.
"""

import logging
import os
import shutil
import socket
import sys
from pathlib import Path

import lightning
import test_huggingface
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from support import assert_same, end_process_group, run_ckpt
from test_framework_imports import experts
from torch import nn
from torch.distributed.tensor import DTensor, parallel
from torch.utils.data import DataLoader, IterableDataset

import ckpt
from ckpt.lightning import Checkpoints

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
WARNINGS = []


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(it) for key, it in tree.items()}
    if isinstance(tree, torch.Tensor):
        return (tree.full_tensor() if isinstance(tree, DTensor) else tree).detach().cpu().clone()
    return tree


def state_of(model, optimizer):
    return whole({"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()["state"]})


def assert_is_saved(state, run, step):
    saved = ckpt.load(run, step)
    assert_same(state, {"model": saved["model"], "optimizer": saved["optimizer"]["state"]})


def on_rank_0(action, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def roll_back(run, step):
    on_rank_0(lambda: ckpt.Store(run).rollback(step))


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Layers(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 5), nn.Dropout(0.2))
        self.seen, self.draws = [], []

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.net, mesh["tensor_parallel"], plan)
        if mesh is not None and (mesh["data_parallel"].size() > 1 or mesh.size() == 1):
            for part in (self.net[0], self.net):
                dist.fsdp.fully_shard(part, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]

    def on_train_start(self):
        self.at_start = state_of(self, self.trainer.optimizers[0])

    def training_step(self, rows):
        self.seen.append(rows.tolist())
        self.draws.append(torch.rand(()).item())
        return self.net(torch.sin(rows[:, None] * torch.arange(1, 5, device=self.device))).square().mean()

    def validation_step(self, rows):
        self.log("val_loss", self.net(torch.ones(1, 4, device=self.device)).mean(), batch_size=1)

    def on_train_end(self):
        self.at_end = state_of(self, self.trainer.optimizers[0])


def fit(run, tensor_ranks=1, saving=None, loader=None, ckpt_path=None, callbacks=(), **options):
    ranks = dist.get_world_size()
    options = {
        "strategy": ModelParallelStrategy(ranks // tensor_ranks, tensor_ranks),
        "max_epochs": 2,
    } | options
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, Checkpoints(run, **{"every": 1} | (saving or {}))] if run else list(callbacks)
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=ranks,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        **quiet | options,
    )
    module = Layers()
    loader = DataLoader(range(24), 2, shuffle=True) if loader is None else loader
    trainer.fit(module, loader, DataLoader(range(4), 2), ckpt_path=ckpt_path)
    return module


def lightning_resumes_exactly(name, tensor_ranks=1, **options):
    run, plain = FOLDER / name, fit(None, tensor_ranks, **options)
    unbroken = fit(run, tensor_ranks, {"overlap": True}, **options)
    assert_same(unbroken.at_end, plain.at_end)
    epoch = len(unbroken.seen) // 2
    for step in (epoch + 1, epoch, 2):
        roll_back(run, step)
        resumed = fit(run, tensor_ranks, {"every": 99}, **options)
        assert resumed.seen == unbroken.seen[step:]
        assert_same(resumed.at_end, unbroken.at_end)
    assert ckpt.Store(run).find("latest").samples == 48
    assert WARNINGS == []
    roll_back(run, 2)
    on_rank_0(torch.save, gathered(unbroken.seen[:2]), FOLDER / f"{name}.seen")


def lightning_ddp():
    lightning_resumes_exactly("lightning_ddp", strategy="ddp")


def lightning_fsdp():
    lightning_resumes_exactly("lightning")


def lightning_tensor_parallel():
    lightning_resumes_exactly("lightning_tensor", dist.get_world_size())


def lightning_on_other_ranks(name="lightning", tensor_ranks=1):
    run = FOLDER / name
    module = fit(run, tensor_ranks, max_epochs=1)
    assert_is_saved(module.at_start, run, 2)
    assert len(WARNINGS) == 1 or (dist.get_rank() > 0 and not WARNINGS), WARNINGS
    before = {row for rank in torch.load(FOLDER / f"{name}.seen") for batch in rank for row in batch}
    after = [row for rank in gathered(module.seen)[::tensor_ranks] for batch in rank for row in batch]
    assert before | set(after) == set(range(24))
    assert len(before) + len(after) - 24 < 2 * dist.get_world_size() // tensor_ranks
    draws = gathered(module.draws)
    assert draws[:tensor_ranks] == draws[:1] * tensor_ranks
    roll_back(run, 2)


def lightning_in_two_dimensions():
    lightning_resumes_exactly("lightning_2d", 2)
    lightning_on_other_ranks("lightning_2d", 4)
    WARNINGS.clear()
    lightning_on_other_ranks("lightning_tensor", 4)


def lightning_moves_over_from_its_own_shards():
    own = ModelCheckpoint(FOLDER / "own", "own")
    fit(None, callbacks=[own], max_epochs=1)
    moved = fit(FOLDER / "moved", ckpt_path=FOLDER / "own/own.ckpt")
    steps = [it.step for it in ckpt.Store(FOLDER / "moved").list()]
    assert steps[0] == len(moved.seen) + 1
    roll_back(FOLDER / "moved", steps[0])
    resumed = fit(FOLDER / "moved", ckpt_path=FOLDER / "own/own.ckpt")
    assert resumed.seen == moved.seen[1:]
    assert_same(resumed.at_end, moved.at_end)


class OwnRows(IterableDataset):
    """Each rank is at another place in its stream."""

    def __init__(self):
        self.next = 100 * dist.get_rank()

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def lightning_with_a_stream_on_each_rank():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def rows_seen():
        loader = StatefulDataLoader(OwnRows(), 2)
        stopping = EarlyStopping("val_loss", strict=False)  # Its state holds a tensor.
        return fit(FOLDER / "stream", loader=loader, callbacks=[stopping], max_steps=4, strategy="ddp").seen

    unbroken = rows_seen()
    roll_back(FOLDER / "stream", 2)
    assert rows_seen() == unbroken[2:]
    assert WARNINGS == []


class Trainer(transformers.Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seen = []

    def training_step(self, model, inputs, *more):
        if not self.seen:
            self.at_start = state_of(self.model, self.optimizer)
        self.seen.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *more)


class ShardedOnCpus(Trainer):
    """Accelerate ignores the FSDP settings on CPUs. This sets what it would set on GPUs."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True


def train(run, saving=None, sharded=True, **options):
    options = {"kind": Trainer, "per_device_train_batch_size": 2, "num_train_epochs": 2} | options
    if DEVICE == "cpu":
        options |= {"use_cpu": True, "ddp_backend": "gloo"}
    if sharded:
        options |= {"fsdp": True, "fsdp_config": {"version": 2}}
        options |= {"kind": ShardedOnCpus} if DEVICE == "cpu" else {}
    trainer = test_huggingface.train(FOLDER / "output", run, saving, **options)
    trainer.at_end = state_of(trainer.model, trainer.optimizer)
    assert any(isinstance(it, DTensor) for it in trainer.model.state_dict().values()) == sharded
    return trainer


def trainer_resumes_exactly(name, **options):
    run, options = FOLDER / name, {"eval_strategy": "epoch"} | options
    plain, unbroken = train(None, **options), train(run, {"every": 1, "overlap": True}, **options)
    assert_same(unbroken.at_end, plain.at_end)
    epoch = unbroken.state.global_step // 2
    for step in (epoch + 1, epoch, 2):
        roll_back(run, step)
        resumed = train(run, {"every": 99}, **options)
        assert resumed.steps_trained == unbroken.steps_trained[step:]
        assert_same(resumed.at_end, unbroken.at_end)
    assert WARNINGS == []
    roll_back(run, 2)
    on_rank_0(torch.save, gathered(unbroken.seen), FOLDER / f"{name}.seen")


def trainer_ddp():
    trainer_resumes_exactly("trainer_ddp", sharded=False)


def trainer_fsdp():
    trainer_resumes_exactly("trainer")


def resumes_from_a_mirror_with_separate_disks(name, job):
    mirror, disk = FOLDER / f"{name}-mirror", FOLDER / f"{name}-disk-{dist.get_rank()}"
    saving = {"every": 4, "mirror": mirror}
    unbroken = job(disk, saving=saving)
    roll_back(mirror, 4)
    shutil.rmtree(disk)
    dist.barrier()
    resumed = job(disk, saving=saving)
    assert resumed.seen == unbroken.seen[4:]
    assert_same(resumed.at_end, unbroken.at_end)
    assert WARNINGS == []


def lightning_with_separate_disks():
    resumes_from_a_mirror_with_separate_disks("lightning", fit)


def trainer_with_separate_disks():
    resumes_from_a_mirror_with_separate_disks("trainer", train)


def in_order(batches_by_rank):
    return [row for batches in zip(*batches_by_rank, strict=True) for batch in batches for row in batch]


def trainer_on_other_ranks():
    run, before = FOLDER / "trainer", torch.load(FOLDER / "trainer.seen")
    trainer = train(run)
    assert_is_saved(trainer.at_start, run, 2)
    size = 2 * dist.get_world_size()
    start = 4 * len(before) // size * size  # The place is rounded down to a whole step.
    assert in_order(gathered(trainer.seen))[: 20 - start] == in_order(before)[start:20]
    assert (trainer.state.epoch, trainer.state.global_step) == (2, trainer.state.max_steps)
    assert len(WARNINGS) == 1 + (dist.get_rank() == 0), WARNINGS
    roll_back(run, 2)


def trainer_shards_imported_experts():
    model = experts()
    on_rank_0(model.save_pretrained, FOLDER / "experts")
    on_rank_0(run_ckpt, "import", FOLDER / "experts", FOLDER / "imported", "--step", 0)
    saving = {"resume": {"allow_missing": ["optimizer", "scheduler"]}}
    trainer = train(FOLDER / "imported", saving, model=experts, max_steps=1)
    expected = transformers.MixtralForCausalLM.from_pretrained(FOLDER / "experts")
    assert_same(trainer.at_start["model"], dict(expected.state_dict()))


class Collector(logging.Handler):
    def emit(self, record):
        WARNINGS.append(record.getMessage())


def run_rank(rank, ranks, port, scenarios):
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GROUP_RANK": 0,
    }
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(it) for name, it in (place | launcher).items()})
    logging.getLogger("ckpt").addHandler(Collector(logging.WARNING))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    for scenario in scenarios:
        WARNINGS.clear()
        globals()[scenario]()
    end_process_group()


if __name__ == "__main__":
    for job in sys.argv[3:]:
        ranks, scenarios = job.split(":")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        arguments = (int(ranks), port, scenarios.split(","))
        method = "spawn" if torch.cuda.is_available() else "fork"
        torch.multiprocessing.start_processes(run_rank, arguments, int(ranks), start_method=method)
