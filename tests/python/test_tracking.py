import copy
import gc
import random

import numpy as np
import pytest
import torch
from support import DEVICE, assert_same, resume_tracked, save_tracked, small_model, train_steps, warnings_in
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import ckpt

OPTIMIZERS = {
    **{
        name: {}
        for name in [
            "ASGD",
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adam",
            "AdamW",
            "Adamax",
            "NAdam",
            "RAdam",
            "Rprop",
        ]
    },
    "LBFGS": {"max_iter": 2},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "AdamW fused": {"fused": True, "amsgrad": True},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_bit_for_bit(tmp_path, name):
    kind = getattr(optim, name.split()[0])
    model = small_model()
    optimizer = kind(model.parameters(), lr=0.01, **OPTIMIZERS[name])
    train_steps(model, optimizer)
    save_tracked(tmp_path, model=model, optimizer=optimizer)
    train_steps(model, optimizer)

    other = small_model(seed=1)
    other_optimizer = kind(other.parameters(), lr=0.5)
    resume_tracked(tmp_path, model=other, optimizer=other_optimizer)
    train_steps(other, other_optimizer)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())


SCHEDULERS = {
    "multi-step": lambda it: lr_scheduler.MultiStepLR(it, [2, 5]),
    "lambda": lambda it: lr_scheduler.LambdaLR(it, lambda step: 0.9**step),
    "one-cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=20),
    "cyclic": lambda it: lr_scheduler.CyclicLR(it, 0.01, 0.1, step_size_up=2),
    "restarts": lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 2, 2),
    "plateau": lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=1),
    "swa": lambda it: swa_utils.SWALR(it, 0.05),
    "sequence": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, total_iters=4), lr_scheduler.CosineAnnealingLR(it, 9)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_goes_on_as_it_would_have(tmp_path, name):
    def make():
        optimizer = optim.SGD(small_model().parameters(), 0.1, momentum=0.9)
        return {"optimizer": optimizer, "scheduler": SCHEDULERS[name](optimizer)}

    def rates(optimizer, scheduler):
        for _ in range(3):
            optimizer.step()
            scheduler.step(*([1.0] if name == "plateau" else []))
            yield optimizer.param_groups[0]["lr"]

    first, second = make(), make()
    list(rates(**first))
    save_tracked(tmp_path, **first)
    resume_tracked(tmp_path, **second)
    assert list(rates(**second)) == list(rates(**first))


def test_a_scaler_and_an_average_are_restored(tmp_path):
    def make(seed):
        model = small_model(seed)
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        return {"model": model, "ema": average, "scaler": torch.amp.GradScaler(DEVICE, 2.0 ** (seed + 3))}

    first, second = make(0), make(1)
    first["ema"].update_parameters(first["model"])
    save_tracked(tmp_path, **first)
    resume_tracked(tmp_path, **second)
    for name in first:
        assert_same(second[name].state_dict(), first[name].state_dict())
    assert "module.0.weight" in ckpt.load(tmp_path)["ema"]


def test_moments_keep_their_dtype_and_their_parameters_layout(tmp_path):
    def make():
        layer = nn.Conv2d(2, 3, 2).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
        return layer.weight, optim.SGD([layer.weight], momentum=0.9)

    weight, optimizer = make()
    optimizer.state[weight] = {
        "momentum_buffer": torch.randn_like(weight, dtype=torch.float32),
        "mode": "fast",
    }
    save_tracked(tmp_path, optimizer=optimizer)
    other_weight, other = make()
    resume_tracked(tmp_path, optimizer=other)
    assert_same(other.state[other_weight], optimizer.state[weight])
    restored = other.state[other_weight]["momentum_buffer"]
    assert (restored.stride(), restored.device) == (weight.stride(), weight.device)


def test_parameters_match_by_name_when_their_order_changed(tmp_path):
    model, other = small_model(), small_model(seed=1)
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer)
    save_tracked(tmp_path, model=model, optimizer=optimizer)
    reordered = optim.AdamW(list(other.parameters())[::-1])
    resume_tracked(tmp_path, optimizer=reordered, model=other)
    for old, new in zip(model.parameters(), other.parameters(), strict=True):
        assert_same(reordered.state[new], optimizer.state[old])


def test_a_group_that_the_run_added_is_added_again(tmp_path):
    model, other = small_model(), small_model(seed=1)
    optimizer, other_optimizer = optim.AdamW(model[3].parameters()), optim.AdamW(other[3].parameters())
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    train_steps(model, optimizer)
    save_tracked(tmp_path, model=model, optimizer=optimizer)
    resume_tracked(tmp_path, model=other, optimizer=other_optimizer)
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    assert other_optimizer.param_groups[1]["params"][0] is other[0].weight


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
    gc.collect()  # or a later test's forked worker would, and crash on the group's threads


class WithChildNamedModule(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.module = small_model(seed)

    def forward(self, x):
        return self.module(x)


def compile_inside(model):
    model.module[0] = torch.compile(model.module[0], backend="eager")
    model.module = torch.compile(model.module, backend="eager")
    return model


WRAPPERS = {
    "plain": lambda it: it,
    "ddp": nn.parallel.DistributedDataParallel,
    "compiled": lambda it: torch.compile(it, backend="eager"),
    "compiled inside": compile_inside,
    "all": lambda it: torch.compile(nn.parallel.DistributedDataParallel(compile_inside(it)), backend="eager"),
}


@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_plain_ddp_and_compiled_models_interchange(tmp_path, process_group, saved_as):
    model = WithChildNamedModule(0)
    names = list(model.state_dict())
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer)
    save_tracked(tmp_path, model=WRAPPERS[saved_as](model), optimizer=optimizer)
    assert list(ckpt.load(tmp_path)["model"]) == names
    assert names[0] == "module.0.weight"
    for wrap in WRAPPERS.values():
        other = wrap(WithChildNamedModule(1))
        takes_names = torch.__version__ >= "2.6"
        other_optimizer = optim.AdamW(other.named_parameters() if takes_names else other.parameters())
        resume_tracked(tmp_path, model=other, optimizer=other_optimizer)
        assert_same(list(other.state_dict().values()), list(model.state_dict().values()))
        assert_same(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_state_dict_saved_with_wrappers_names_resumes(tmp_path, process_group, caplog):
    model, other = WithChildNamedModule(0), WithChildNamedModule(1)
    ckpt.save(tmp_path, {"model": WRAPPERS["all"](model).state_dict()}, step=5)
    assert resume_tracked(tmp_path, model=other).step == 5
    assert_same(list(other.state_dict().values()), list(model.state_dict().values()))
    assert any("_orig_mod" in it for it in warnings_in(caplog))


def test_every_mismatch_is_listed_and_nothing_changes(tmp_path):
    model = small_model()
    optimizer = optim.AdamW(model.parameters())
    train_steps(model, optimizer)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    save_tracked(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler, stats={"a": 1})
    other = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(8).double(), nn.Linear(8, 1))
    before, stats = copy.deepcopy(other.state_dict()), [1]
    sgd = optim.SGD(other.parameters())
    with pytest.raises(ckpt.Error) as error:
        resume_tracked(
            tmp_path,
            model=other,
            optimizer=sgd,
            scheduler=lr_scheduler.CosineAnnealingLR(sgd, 3),
            stats=stats,
        )
    assert error.value.code == "mismatch"
    for line in (
        "model.0.weight is float32[8, 4] in the checkpoint and float32[9, 4] here",
        "model.1.bias is float32[8] in the checkpoint and float64[8] here",
        "model.2.weight is not in the checkpoint",
        "model.3.weight is only in the checkpoint",
        "another kind of optimizer",
        "another kind of scheduler",
        "a list here",
    ):
        assert line in str(error.value)
    assert_same(other.state_dict(), before)
    assert stats == [1]


class Unusual(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.lazy = nn.LazyLinear(2)
        self.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        self.extra = {"seen": torch.arange(seed + 2), "name": f"n{seed}"}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_lazy_parameters_sparse_buffers_and_extra_state(tmp_path):
    model, other = Unusual(0), Unusual(1)
    model.lazy(torch.ones(1, 5))
    save_tracked(tmp_path, model=model)
    resume_tracked(tmp_path, model=other)
    assert_same(other.state_dict(), model.state_dict())


def test_init_from_takes_weights_and_can_skip_a_head(tmp_path):
    model, other = small_model(), small_model(seed=1)
    save_tracked(tmp_path / "base", model=model)
    other[3] = nn.Linear(8, 5)
    options = {"init_from": tmp_path / "base", "skip": "model.3"}
    assert resume_tracked(tmp_path / "tuned", options, model=other, stats={}) == ckpt.Progress()
    assert_same(other[0].state_dict(), model[0].state_dict())


def test_a_dict_is_restored_in_place_at_every_depth(tmp_path):
    scale = nn.Parameter(torch.tensor([2.0]))
    save_tracked(tmp_path, stats={"best": 0.5, "history": [1, 2], "scale": scale, "seen": {3}})
    history, other_scale = [], nn.Parameter(torch.zeros(1))
    stats = {"history": history, "scale": other_scale, "gone": 1}
    resume_tracked(tmp_path, stats=stats)
    assert stats == {"best": 0.5, "history": [1, 2], "scale": scale, "seen": {3}}
    assert stats["history"] is history and stats["scale"] is other_scale


def test_a_dict_that_shares_the_models_memory_does_not_overwrite_it(tmp_path):
    model, best = small_model(0), small_model(1).state_dict()
    save_tracked(tmp_path, model=model, best=best)
    other = small_model(2)
    other_best = other.state_dict()
    resume_tracked(tmp_path, model=other, best=other_best)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_best, best)


def test_generators_tensors_and_arrays_are_restored(tmp_path):
    def make(seed):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        return {
            "own": random.Random(seed),
            "legacy": np.random.RandomState(seed),
            "modern": np.random.default_rng(seed),
            "generator": torch.Generator().manual_seed(seed),
            "tensor": torch.randn(2),
            "array": np.random.rand(2),
        }

    def draw(own, legacy, modern, generator, tensor, array):
        numbers = [it.gauss(0, 1) for it in (random, own)] + [
            it.normal() for it in (np.random, legacy, modern)
        ]
        return [
            numbers,
            torch.rand(1),
            torch.rand(1, device=DEVICE),
            torch.rand(1, generator=generator),
            tensor,
            array,
        ]

    first = make(0)
    draw(**first)
    save_tracked(tmp_path, on_device=torch.ones(1, device=DEVICE), **first)
    expected, second = draw(**first), make(1)
    resume_tracked(tmp_path, on_device=torch.ones(1, device=DEVICE), **second)
    assert_same(draw(**second), expected)


def test_a_fallback_replaces_what_the_damaged_checkpoint_had_filled(tmp_path, caplog):
    model, stats = small_model(), {}
    optimizer = optim.AdamW(model.parameters())
    big = torch.randn(500_000)
    with ckpt.Manager(tmp_path) as manager:
        manager.track(model=model, optimizer=optimizer, stats=stats, big=big)
        manager.save(ckpt.Progress(1))
        expected = copy.deepcopy(model.state_dict())
        train_steps(model, optimizer)
        stats["late"] = 1
        big += 1  # or both would share one file
        manager.save(ckpt.Progress(2))
    data = max(ckpt.Store(tmp_path).find(2).path.iterdir(), key=lambda it: it.stat().st_size)
    with data.open("r+b") as file:
        file.seek(500_000)
        file.write(b"damage")
    assert resume_tracked(tmp_path, model=model, optimizer=optimizer, stats=stats, big=big).step == 1
    assert_same(model.state_dict(), expected)
    assert (stats, dict(optimizer.state)) == ({}, {})
    assert "passing over step-00000002" in warnings_in(caplog)[0]
