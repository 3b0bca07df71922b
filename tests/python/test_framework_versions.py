"""Lightning's two package names, and the refusal of frameworks that are too old."""

import importlib
import re
import sys

import pytest
import test_huggingface
import torch
from support import HERE, assert_same, run_script, small_model, steps_in
from torch.utils.data import DataLoader

import ckpt
from ckpt.lightning import Checkpoints

pytestmark = pytest.mark.frameworks
PACKAGES = ["lightning.pytorch", "pytorch_lightning"]


def fit(package, directory):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def training_step(self, rows):
            return self.net(rows).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    module, checkpoints = Module(), Checkpoints(directory, every=1)
    module.net = small_model()
    trainer = lightning.Trainer(
        callbacks=checkpoints, max_epochs=2, devices=1, logger=False, enable_progress_bar=False
    )
    assert trainer.checkpoint_callbacks == [checkpoints]
    trainer.fit(module, DataLoader(torch.randn(8, 4), 4, shuffle=True))
    return module.state_dict()


@pytest.mark.parametrize("packages", [PACKAGES, PACKAGES[::-1]])
def test_a_run_of_one_package_resumes_under_the_other(tmp_path, packages):
    unbroken = fit(packages[0], tmp_path)
    ckpt.Store(tmp_path).rollback(3)
    assert_same(fit(packages[1], tmp_path), unbroken)


@pytest.mark.slow
def test_the_order_of_imports_does_not_matter_nor_which_package_is_installed():
    run_script(
        """
        import importlib, os, sys, torch, torchmetrics

        def check(first, package, missing):
            sys.modules.update(dict.fromkeys(missing))
            for name in first:
                importlib.import_module(name)
            callback = importlib.import_module("ckpt.lightning").Checkpoints("unused")
            trainer = importlib.import_module(package).Trainer(callbacks=callback, accelerator="cpu")
            assert trainer.checkpoint_callbacks == [callback]

        for case in [
            ([], "pytorch_lightning", []),
            (["pytorch_lightning"], "lightning", []),
            ([], "pytorch_lightning", ["lightning"]),
            ([], "lightning", ["pytorch_lightning"]),
        ]:
            if os.fork() == 0:  # A child has PyTorch loaded already, and neither package.
                check(*case)
                os._exit(0)
            assert os.wait()[1] == 0, case
        """
    )


@pytest.mark.parametrize("package", PACKAGES)
def test_an_older_lightning_is_refused_before_the_first_step(tmp_path, monkeypatch, package):
    monkeypatch.setattr(importlib.import_module(package.partition(".")[0]), "__version__", "2.3.3")
    with pytest.raises(ckpt.Error, match=r"needs Lightning 2\.4 or later, and this is 2\.3\.3"):
        fit(package, tmp_path)
    assert steps_in(tmp_path) == []


def test_an_older_transformers_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.9.0.dev0")
    with pytest.raises(ckpt.Error, match=r"needs Transformers 4\.57 or later, and this is 4\.9\.0"):
        test_huggingface.train(tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_older_pytorch_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    with pytest.raises(ckpt.Error, match=r"needs PyTorch 2\.5 or later, and this is 2\.4\.1"):
        ckpt.Manager(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_manual_names_the_versions_that_are_tested():
    def pins(*files):
        text = "".join((HERE.parents[1] / it).read_text() for it in files)
        return dict(re.findall(r"(?m)^(?:  - )?(\w+)(?:==| )(\d+\.\d+)", text))

    oldest = pins("tests/oldest/environment.yml", "tests/oldest/requirements.txt")
    newest = pins("environment.yml", "tests/python/requirements.txt")
    manual = (HERE.parents[1] / "docs/frameworks.md").read_text().lower()
    for name in ("pytorch", "lightning", "transformers", "accelerate"):
        assert re.search(rf"(?m)^\| {name}\b.*\| {oldest[name]} \| {newest[name]} \|$", manual), name
