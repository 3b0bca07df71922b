"""The states of real libraries resume exactly."""

import pytest
import torch
from omegaconf import ListConfig, OmegaConf
from support import HERE, assert_same, resume_tracked, run_ckpt, run_python, save_tracked, warnings_in
from torch import nn
from torch.serialization import safe_globals

import ckpt


def wide_model(seed):
    """torchao quantizes only the state of tensors with at least 4,096 elements."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))


def train(folder, make, last, seed):
    model = wide_model(seed)
    parts = make(model)
    with ckpt.Manager(folder, every=1, overlap=True) as manager:
        manager.track(model=model, **parts)
        at = manager.resume()
        while at.step < last:
            model.zero_grad()
            model(torch.randn(8, 64)).square().mean().backward()
            for part in parts.values():
                part.step()
            at.advance(8)
            manager.after_step(at)
    return model.state_dict()


def assert_resumes_exactly(folder, make, caplog, warnings=0):
    whole = train(folder, make, 6, seed=0)
    unbroken = ckpt.Store(folder).find(6).path
    ckpt.Store(folder).rollback(2)
    assert_same(train(folder, make, 6, seed=1), whole)
    run_ckpt("diff", unbroken, ckpt.Store(folder).find("latest").path)
    assert len(warnings_in(caplog)) == warnings


@pytest.fixture
def uncompiled(monkeypatch):
    """torchao compiles its step, which would take most of a minute."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers(tmp_path, caplog, uncompiled, name):
    import torchao.optim

    kind = getattr(torchao.optim, name)
    assert_resumes_exactly(tmp_path, lambda it: {"optimizer": kind(it.parameters(), 0.01)}, caplog)
    assert "OptimState" in type(ckpt.load(tmp_path)["optimizer"]["state"][0]["exp_avg"]).__name__


@pytest.mark.frameworks
def test_torchaos_quantized_weights(tmp_path, caplog):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, other, rows = wide_model(0), wide_model(1), torch.randn(3, 64)
    for it in (model, other):
        quantize_(it, Int8WeightOnlyConfig())
    save_tracked(tmp_path, model=model)
    resume_tracked(tmp_path, model=other)
    assert_same(other(rows), model(rows))
    assert warnings_in(caplog) == []


def galore(model, projection="std"):
    from galore_torch import GaLoreAdamW

    options = {"rank": 4, "update_proj_gap": 4, "scale": 0.25, "proj_type": projection}
    groups = [
        {"params": [it.weight for it in model[::2]], **options},
        {"params": [it.bias for it in model[::2]]},
    ]
    return {"optimizer": GaLoreAdamW(groups, 0.01, no_deprecation_warning=True)}


@pytest.mark.frameworks
@pytest.mark.parametrize("projection", ["std", "full"])
def test_galore(tmp_path, caplog, projection):
    from galore_torch.galore_projector import GaLoreProjector

    with safe_globals([GaLoreProjector]):
        assert_resumes_exactly(tmp_path, lambda it: galore(it, projection), caplog)
    with pytest.raises(
        ckpt.Error, match=r"optimizer\.state\.0\.projector is a galore_torch\..*GaLoreProjector"
    ):
        train(tmp_path, galore, 6, seed=0)


class Steps(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, config):
        self.milestones, self.config = config.milestones, config
        super().__init__(optimizer)

    def get_lr(self):
        return [self.config.rate * 0.5 ** sum(it <= self.last_epoch for it in self.milestones)]


def test_omegaconf_in_a_scheduler(tmp_path, caplog):
    schedulers = []

    def make(model):
        config = OmegaConf.create({"rate": 0.1, "last": 5, "milestones": [1, 3 + len(schedulers), "${last}"]})
        OmegaConf.set_struct(config, True)
        optimizer = torch.optim.SGD(model.parameters(), config.rate)
        schedulers.append(Steps(optimizer, config))
        return {"optimizer": optimizer, "scheduler": schedulers[-1]}

    assert_resumes_exactly(tmp_path, make, caplog, warnings=1)
    assert "milestones is [1, 3, 5], not [1, 4, 5]" in warnings_in(caplog)[0]
    assert type(schedulers[1].milestones) is ListConfig and schedulers[1].milestones == [1, 3, 5]
    assert OmegaConf.is_struct(schedulers[1].config)


def test_a_text_in_a_saved_omegaconf_is_never_resolved_again(tmp_path):
    texts = [r"\${oc.env:HOME}", r"a\\\${b}", "c\\"]
    saved, live = OmegaConf.create({"texts": texts, "rate": 1}), OmegaConf.create({"rate": 2})
    OmegaConf.set_readonly(live, True)
    save_tracked(tmp_path, stats={"config": saved})
    resume_tracked(tmp_path, stats={"config": live})
    assert (live.rate, list(live.texts)) == (1, ["${oc.env:HOME}", r"a\${b}", "c\\"])


@pytest.mark.slow
@pytest.mark.torchrun
@pytest.mark.frameworks
def test_on_two_ranks(tmp_path):
    job = ("--standalone", "--nproc-per-node", 2, HERE / "state_job.py", tmp_path)
    run_python("-m", "torch.distributed.run", *job)
    import torchao.optim

    model = wide_model(0)
    with pytest.raises(ckpt.Error, match="a tensor subclass in shards, which resumes only on 2 ranks"):
        resume_tracked(
            tmp_path / "sharded", model=model, optimizer=torchao.optim.AdamW8bit(model.parameters())
        )


def test_a_config_keeps_its_interpolations_when_one_value_differs(tmp_path, monkeypatch):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    written = {"a": {"twin": "${lr}", "rank": "${oc.env:OWN_RANK}"}, "lr": 1, "set": "${lr}"}
    saved, live = omegaconf.create(written | {"lr": 2, "set": 7}), omegaconf.create(written)
    for rank, (action, config) in enumerate([(save_tracked, saved), (resume_tracked, live)]):
        monkeypatch.setenv("OWN_RANK", str(rank))
        action(tmp_path, state={"config": config})
    assert omegaconf.to_container(live) == written | {"lr": 2, "set": 7}
