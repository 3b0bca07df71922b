"""Runs the manual's snippets. Those in C++ are in tests/adapter/docs_test.cpp."""

import os
import re
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from manual import (
    BUCKET,
    BUILDS,
    DEV_TASK,
    FRAMEWORKS,
    PAGES,
    ROOT,
    commands_in,
    commands_like,
    run_commands,
    runnable_in,
    snippets,
)
from support import EXAMPLE, FIXED_TEXT, first_line_of, run_ckpt, steps_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckpt

# test_recipes.py and test_loops.py run the first two pages' snippets. The third shows only signatures.
ELSEWHERE = "".join(it.read_text() for it in PAGES if it.stem in ("recipes", "loops", "python-api"))

# This stands in for ./dev exec, which would build first.
DEV = """#!/bin/sh
[ "$1" = exec ] && shift && exec "$@"
"""

TRAINER = """
import torch, ckpt
with ckpt.Manager("runs/gpt") as manager:
    manager.resume()
"""


def words_in(text):
    """Leaves out numbers and units, which depend on the machine and on the text that was trained on."""
    return re.findall(r"\b(?![KMG]iB)[A-Za-z]+\b", text)


def test_every_snippet_is_of_a_kind_that_is_checked():
    languages = {it for page in PAGES for it in re.findall(r"^```(\w+)$", page.read_text(), re.M)}
    assert languages <= {"cmake", "console", "cpp", "crontab", "python", "sh", "text", "toml", "yaml"}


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


def with_own_bucket(code, request):
    """Points a snippet at a bucket of the tests' own server."""
    return code.replace(BUCKET, f"s3://{request.getfixturevalue('bucket').name}/") if BUCKET in code else code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes the current folder one with the files and runs that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(FIXED_TEXT), prepend=os.pathsep)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    for run in ("runs/gpt", "runs/x"):
        ckpt.save(run, {"model": model.state_dict()}, step=1, loss=1)
    torch.save({"model": model.state_dict()}, "checkpoint_step5000.pt")
    torch.save(model.state_dict(), "model.pt")
    torch.save(optimizer.state_dict(), "optimizer.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id="step-1000")
    (tmp_path / "output").mkdir()
    torch.save(model.state_dict(), "output/epoch1.pt")
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "dev").write_text(DEV)
    (tmp_path / "dev").chmod(0o755)
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    return tmp_path


def is_plain(code):
    return runnable_in(code) and not BUILDS.search(code) and code not in ELSEWHERE


@pytest.mark.parametrize("code", snippets("sh", where=is_plain))
def test_commands(folder, code, request):
    commands = runnable_in(with_own_bucket(code, request))
    endless = [it for it in commands if "--follow" in it]
    run_commands([it for it in commands if it not in endless])
    for command in endless:
        assert first_line_of(command)


@pytest.mark.parametrize("code", snippets("console"))
def test_a_terminal_session_prints_the_words_that_it_shows(folder, code):
    if "runs/first" in code:
        exec(next(it.values[0] for it in snippets("python") if '"runs/first"' in it.values[0]), {})
    shown = re.sub(r"(?m)^\$ .*", "", code)
    assert words_in(run_commands(commands_in(code))) == words_in(shown)


@pytest.mark.parametrize(("task", "arguments"), commands_like(DEV_TASK))
def test_dev_has_the_task_and_its_flags(task, arguments):
    usage = re.search(rf"^  {task} .*", run_commands([f"'{ROOT}/dev' --help"]), re.M)
    assert usage
    # ./dev bench hands its arguments on to this script, which needs packages that the tests do not install.
    known = (ROOT / "bench/compare.py").read_text() if task == "bench" else usage[0]
    flag = re.compile(r"--[\w-]+")
    assert set(flag.findall(arguments)) <= set(flag.findall(known))


@pytest.mark.parametrize("code", snippets("crontab"))
def test_the_crontab_line_prunes_in_silence(folder, code):
    program, *arguments, _ = code.split()[5:]
    assert program.endswith("/ckpt")
    ckpt.save("runs/gpt", {"count": 1}, step=2)
    ckpt.Store("runs/gpt").set_policy(keep_last=1)
    assert run_ckpt(*arguments, "runs").stdout == ""
    assert steps_in("runs/gpt") == [2]


@pytest.mark.parametrize("code", snippets("toml"))
def test_policies(folder, code):
    (folder / "runs/gpt/ckpt.toml").write_text(code)
    assert len(ckpt.Store("runs/gpt").policy()) == code.count(" = ")


@pytest.mark.parametrize("code", snippets("python", where=lambda it: it not in ELSEWHERE))
def test_python(tmp_path, monkeypatch, code, request):
    code = with_own_bucket(code, request)
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(4, 1))
    model.forward = lambda rows: model[0](rows).square().mean()
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt.save("runs/x", {"model": model.state_dict()}, step=1, loss=1)
    ckpt.save("runs/given", {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, step=1)

    def train_step(batch):
        (loss := model(batch[0] if isinstance(batch, list) else batch)).backward()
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
    pairs = TensorDataset(torch.ones(8, 4), torch.ones(8))
    names |= {"loader": DataLoader(pairs, 4), "batch": torch.ones(4, 4), "validate": lambda: 1.0}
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
    for run in {"runs/given", *re.findall(r'"(runs/\w+)"', code)}:
        assert {it.status for it in ckpt.Store(run).verify()} == {"ok"}, run
    if "manager.batches(" in code and '"runs/gpt"' in code:
        assert ckpt.Store("runs/gpt").find("latest").samples == names["epochs"] * len(pairs)


def test_troubleshooting_quotes_messages_that_the_source_has():
    folders = ["formats", "libckpt", "ckpt_cli", "python", "cmake"]
    files = [it for name in folders for it in (ROOT / name).rglob("*.*") if it.suffix != ".pyc"]
    # A long message is written as several adjacent string literals.
    source = re.sub(r'"\s+f?"', "", "".join(it.read_text() for it in files))
    quotes = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quotes) == len(set(quotes)) > 100
    patterns = {it: ".{1,80}".join(map(re.escape, it.strip("… ").split("…"))) for it in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source)] == []
