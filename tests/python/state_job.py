"""What the ranks of test_state_of_libraries.py run: state_job.py FOLDER"""

import logging.handlers
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchao.optim
from galore_torch.galore_projector import GaLoreProjector
from support import assert_same, end_process_group
from test_module_loading import Growing
from test_state_of_libraries import galore, wide_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import ckpt


def replicated(seed, make_optimizer):
    model = wide_model(seed)
    return DistributedDataParallel(model), make_optimizer(model)


def sharded(seed, kind):
    model = wide_model(seed)
    model[2].register_load_state_dict_pre_hook(lambda *_: None)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    return model, kind(model.parameters(), 0.01)


SETUPS = {
    "8bit": lambda seed: replicated(seed, lambda it: torchao.optim.AdamW8bit(it.parameters(), 0.01)),
    "galore": lambda seed: replicated(seed, lambda it: galore(it)["optimizer"]),
    "sharded": lambda seed: sharded(seed, torchao.optim.AdamW8bit),
    "sharded-4bit": lambda seed: sharded(seed, torchao.optim.AdamW4bit),
}


def train(folder, setup, seed, restarts_at=None):
    model, optimizer = setup(seed)
    generator = np.random.default_rng([seed, dist.get_rank()])
    own = {"generator": generator, "order": generator.permutation(20_000).tolist()}
    seen = Growing()
    with ckpt.Manager(folder, every=1, overlap=True) as manager:
        manager.track(model=model, optimizer=optimizer, own=own, seen=seen)
        at = manager.resume()
        while at.step < 5:
            model.zero_grad()
            rows = torch.from_numpy(generator.normal(size=(8, 64))).float()
            model(rows).square().mean().backward()
            optimizer.step()
            seen.seen = torch.cat(
                [rows[0, : dist.get_rank() + 1], *([] if seen.seen is None else [seen.seen])]
            )
            at.advance(8)
            manager.after_step(at)
            if at.step == restarts_at:  # This resumes into an optimizer that has state already.
                manager.wait()
                at, restarts_at = manager.resume(), None
    weights = [it.to_local() if isinstance(it, DTensor) else it for it in model.parameters()]
    return [weights, own["order"], seen.seen]


if __name__ == "__main__":
    torch.compile = lambda function, **_: function
    torch.serialization.add_safe_globals([GaLoreProjector])
    logging.getLogger("ckpt").addHandler(log := logging.handlers.BufferingHandler(1000))
    dist.init_process_group("gloo")
    for name, setup in SETUPS.items():
        folder = Path(sys.argv[1], name)
        whole = train(folder, setup, seed=0)
        if dist.get_rank() == 0:
            ckpt.Store(folder).rollback(2)
        dist.barrier()
        assert_same(train(folder, setup, seed=1, restarts_at=3), whole, name)
    assert [it.getMessage() for it in log.buffer if it.levelname == "WARNING"] == []
    end_process_group()
