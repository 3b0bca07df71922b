"""What the ranks of test_sharded.py's jobs run: sharded_job.py FOLDER SCENARIO..."""

import logging
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from jobs import FOLDER, RANK, RANKS, ROWS, note, step, train
from support import assert_same, end_process_group
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ckpt


def plain_model(seed=0):
    """It has tied weights, buffers, and a weight of four dimensions that is not in row-major order."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Sequential(nn.Linear(4, 18), nn.BatchNorm1d(18), nn.Dropout(0.2)),
        nn.Unflatten(1, (2, 3, 3)),
        nn.Conv2d(2, 7, 3).to(memory_format=torch.channels_last),
        nn.Flatten(),
        nn.Linear(7, 7),
        nn.Linear(7, 7),
        nn.Linear(7, 1),
    )
    model[5].weight = model[4].weight
    return model


def zero(seed=0):
    model = DistributedDataParallel(plain_model(seed), broadcast_buffers=False)
    groups = [{"params": [it for it in model.parameters() if (it.ndim > 1) == big]} for big in (True, False)]
    return model, ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)


def fsdp(seed=0, **options):
    policy = ModuleWrapPolicy([nn.Sequential])
    model = Fsdp(plain_model(seed), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


BUILDERS = {
    "zero": zero,
    "flat": fsdp,
    "original": lambda seed=0: fsdp(seed, use_orig_params=True),
    "unsharded": lambda seed=0: fsdp(seed, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD),
    "mixed": lambda seed=0: fsdp(seed, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)),
}


def gathered(model, optimizer):
    """Returns the weights and each parameter's state by name, as PyTorch itself joins them on rank 0."""
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        optimizer.consolidate_state_dict()
        names = {id(it): name for name, it in model.module.named_parameters()}
        order = [names[id(it)] for group in optimizer.param_groups for it in group["params"]]
        state = optimizer.state_dict()["state"] if RANK == 0 else {}
        return model.module.state_dict(), {order[number]: it for number, it in state.items()}
    with Fsdp.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        weights = model.state_dict()
        if not model._use_orig_params:
            return weights, Fsdp.optim_state_dict(model, optimizer).get("state")
    # With the original parameters on CPUs, PyTorch's own gather returns one moment in the place of the other.
    pieces = [None] * RANKS
    own = {
        name.replace("_fsdp_wrapped_module.", ""): optimizer.state.get(it)
        for name, it in model.named_parameters()
    }
    dist.all_gather_object(pieces, own)
    moments = {}
    for name, like in plain_model().named_parameters():
        states = [it[name] for it in pieces if it[name]]
        moments[name] = {"step": states[0]["step"]}
        for key in ("exp_avg", "exp_avg_sq"):
            if RANKS == 1:  # Nothing is sharded, so the state has the parameter's shape.
                moments[name][key] = states[0][key]
            else:
                # PyTorch 2.5 flattens in row-major order, and later versions in the order of memory.
                strides = like.stride() if torch.__version__ >= "2.6" else like.contiguous().stride()
                moments[name][key] = torch.cat([it[key] for it in states]).as_strided(like.shape, strides)
    return weights, moments


def by_name(tree):
    return {key: by_name(tree[key]) for key in sorted(tree)} if isinstance(tree, dict) else tree


def assert_holds(folder, parts, step):
    weights, moments = gathered(*parts)
    if RANK == 0:
        saved = ckpt.load(folder, step)
        names = [name for group in saved["optimizer"]["param_groups"] for name in group["param_names"]]
        assert_same(by_name(saved["model"]), by_name(weights))
        assert_same(
            by_name({names[key]: it for key, it in saved["optimizer"]["state"].items()}), by_name(moments)
        )


def stopped_and_rolled_back():
    for name, build in BUILDERS.items():
        train(f"{name} unbroken", build(), 5, every=2)
        train(f"{name} broken", build(), 3, every=2, overlap=True)
        if RANK == 0:
            ckpt.Store(FOLDER / f"{name} broken").rollback(2)
        dist.barrier()
        train(f"{name} broken", build(seed=1), 5, every=2, overlap=True)


def resharded():
    """Each job goes on from what a job of another size has saved."""
    for name in ("zero", "flat", "original"):
        parts = BUILDERS[name](seed=RANKS)
        with ckpt.Manager(FOLDER / name) as manager:
            manager.track(optimizer=parts[1], model=parts[0])
            at = manager.resume()
            if at.step:
                assert_holds(FOLDER / name, parts, at.step)
            step(*parts, ROWS[RANK * 4 : RANK * 4 + 4])
            at.advance(4)
            manager.after_step(at)
        assert_holds(FOLDER / name, parts, at.step)


def tuned_recorded_and_resumed_again():
    for name in ("zero", "flat", "original"):
        model, optimizer = parts = BUILDERS[name]()
        with ckpt.Manager(FOLDER / f"{name} mixed use") as manager:
            manager.track(model=model, optimizer=optimizer)
            at = manager.resume()
            step(*parts, ROWS[:4])
            at.advance(4)
            manager.save(at)
            manager.tune_batch_size(
                lambda size, it=parts: step(*it, ROWS[:size]), min_size=2, max_size=4, steps=1
            )
            first = step(*parts, ROWS[4:8])
            at.advance(4)
            manager.after_step(at)
            if RANK == 0:
                manager.record(at, score=1.0)  # A capture that needed a collective would hang here.
            with torch.no_grad():
                model(ROWS[:4])  # FSDP leaves its outermost parameters gathered after this.
            assert manager.resume().step == 1
            assert step(*parts, ROWS[4:8]).equal(first)


def refused():
    with ckpt.Manager(FOLDER / "refused") as manager:
        manager.track(optimizer=fsdp()[1])
        with pytest.raises(ckpt.Error, match="track the wrapped model too"):
            manager.save(manager.resume())
    note("refused", True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # FSDP1 is deprecated.
    logging.getLogger("ckpt").addHandler(logging.FileHandler(FOLDER / f"log.{RANK}"))
    dist.init_process_group("gloo")
    for scenario in sys.argv[2:]:
        globals()[scenario]()
    end_process_group()
