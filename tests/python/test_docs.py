"""Runs the manual's snippets. Those in C++ are in tests/adapter/docs_test.cpp."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import EXAMPLE, HERE, run_ckpt
from torch import nn
from torch.utils.data import DataLoader

import ckpt

ROOT = HERE.parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These set up or rebuild the machine, or never end.
NOT_RUN = re.compile(r"(apt-get|pip install|cmake|cpack|\./dev (demo|test|bench))\b|.* --follow")

FRAMEWORKS = re.compile("lightning|huggingface")

DEV = """#!/bin/sh
[ "$1" = exec ] && shift && exec "$@"
"""

TRAINER = """
import torch, ckpt
with ckpt.Manager("runs/gpt") as manager:
    manager.resume()
"""


def snippets(*languages):
    return [
        pytest.param(
            code,
            id=f"{page.stem}-{number}"
            + ("-torchrun" if "torchrun " in code else "")
            + ("-lightning" if FRAMEWORKS.search(code) else ""),
        )
        for page in PAGES
        for number, (language, code) in enumerate(
            re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)
        )
        if language in languages
    ]


def test_every_snippet_is_of_a_kind_that_is_checked():
    languages = {it for page in PAGES for it in re.findall(r"^```(\w+)$", page.read_text(), re.M)}
    assert languages == {"cmake", "console", "cpp", "crontab", "python", "sh", "text", "toml"}


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ], (page.name, anchor)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files and runs that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for run in ("runs/gpt", "runs/x"):
        ckpt.save(run, {"model": model.state_dict()}, step=1, loss=1)
    torch.save({"model": model.state_dict()}, "checkpoint_step5000.pt")
    torch.save(model.state_dict(), "model.pt")
    torch.save(optimizer.state_dict(), "optimizer.pt")
    (tmp_path / "output").mkdir()
    torch.save(model.state_dict(), "output/epoch1.pt")
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "dev").write_text(DEV)
    (tmp_path / "dev").chmod(0o755)
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    return tmp_path


@pytest.mark.parametrize("code", snippets("sh", "console"))
def test_commands(folder, code):
    if code.startswith("$ "):
        code = "".join(re.findall(r"^\$ (.*\n)", code, re.M))
    commands = [it for it in code.replace("\\\n", "").splitlines() if not NOT_RUN.match(it)]
    outcome = subprocess.run(
        ["bash", "-ec", "\n".join(commands)], capture_output=True, text=True, timeout=600, check=False
    )
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.parametrize("code", snippets("crontab"))
def test_the_crontab_line(folder, code):
    arguments = code.split()[6:-1]
    assert run_ckpt(*arguments, "runs").stdout == ""


@pytest.mark.parametrize("code", snippets("toml"))
def test_policies(folder, code):
    (folder / "runs/gpt/ckpt.toml").write_text(code)
    assert len(ckpt.Store("runs/gpt").policy()) == code.count(" = ")


@pytest.mark.parametrize("code", snippets("cmake"))
def test_cmake_lines_are_those_that_the_install_test_builds(code):
    project = (ROOT / "tests/install/project/CMakeLists.txt").read_text()
    for line in filter(
        None, code.replace(" URL", " ${CKPT_URL}").replace("(trainer ", "(with_torch ").splitlines()
    ):
        assert line in project


@pytest.mark.parametrize("code", snippets("python"))
def test_python(tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(4, 1))
    model.forward = lambda rows: model[0](rows).square().mean()
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt.save("runs/x", {"model": model.state_dict()}, step=1, loss=1)

    def train_step(batch):
        (loss := model(batch)).backward()
        optimizer.step()
        return loss

    names = {
        "ckpt": ckpt,
        "dcp": dcp,
        "sys": sys,
        "model": model,
        "optimizer": optimizer,
        "train_step": train_step,
    }
    names |= {
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9),
        "state": {"model": model.state_dict()},
    }
    names |= {"loader": DataLoader(torch.ones(8, 4), 4), "batch": torch.ones(4, 4), "validate": lambda: 1.0}
    names |= {
        "largest_batch": lambda size: torch.ones(size, 4),
        "epochs": 2,
        "step": 2,
        "loss": 1.0,
        "rate": 0.1,
        "norm": 1.0,
    }
    if FRAMEWORKS.search(code):
        import lightning
        import transformers

        arguments = transformers.TrainingArguments("output", report_to=[])
        names |= {"lightning": lightning, "trainer": transformers.Trainer(model, arguments)}
    with ckpt.Manager("runs/given") as manager:
        manager.track(model=model, optimizer=optimizer)
        exec(code, names | {"manager": manager, "at": manager.resume()})
    assert all(it.status == "ok" for run in tmp_path.glob("runs/*") for it in ckpt.Store(run).verify())
