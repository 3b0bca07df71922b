"""Runs the manual's snippets. Those in C++ are in tests/adapter/docs_test.cpp."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import EXAMPLE, FIXED_TEXT, HERE, first_line_of, run_ckpt, steps_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckpt

ROOT = HERE.parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A test can't run these: they need root, or take from minutes to an hour. Each is checked in another way.
APT_GET = re.compile(r"apt-get install (.*)")
DEV_TASK = re.compile(r"\./dev (?!exec )(\w+)(.*)")

BUILDS = re.compile(r"^(pip install|cmake) ", re.M)
FRAMEWORKS = re.compile("lightning|huggingface")
BUCKET = "s3://lab/"
# test_loops.py runs these, and stops and resumes them.
RECIPES = re.findall(r"^```python\n(.*?)^```$", (ROOT / "docs/loops.md").read_text(), re.M | re.S)

# This stands in for ./dev exec, which would build first.
DEV = """#!/bin/sh
[ "$1" = exec ] && shift && exec "$@"
"""

TRAINER = """
import torch, ckpt
with ckpt.Manager("runs/gpt") as manager:
    manager.resume()
"""


# Debian's package for each library that cmake/dependencies.cmake looks for.
DEBIAN_PACKAGES = {
    "Boost": "libboost-filesystem-dev",
    "CLI11": "libcli11-dev",
    "Threads": "g++",
    "TOMLPP_INCLUDE_DIR": "libtomlplusplus-dev",
    "XXHASH_INCLUDE_DIR": "libxxhash-dev",
    "ZLIB": "zlib1g-dev",
    "ZSTD_INCLUDE_DIR": "libzstd-dev",
    "ZSTD_LIBRARY": "libzstd-dev",
    "fmt": "libfmt-dev",
    "nlohmann_json": "nlohmann-json3-dev",
}


def marks_for(code):
    if FRAMEWORKS.search(code):
        return [pytest.mark.frameworks]
    if "torchrun " in code:
        return [pytest.mark.slow, pytest.mark.torchrun]
    return [pytest.mark.slow] if BUILDS.search(code) or BUCKET in code else []


def snippets(*languages, where=lambda code: True):
    found = [
        pytest.param(code, id=f"{page.stem}-{number}", marks=marks_for(code))
        for page in PAGES
        for number, (language, code) in enumerate(
            re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)
        )
        if language in languages and where(code)
    ]
    assert found, f"the manual has no such snippet in {languages}"
    return found


def commands_in(code):
    """Gives a shell snippet's commands, one for each line and without comments."""
    lines = re.findall(r"^\$ (.*)", code, re.M) or code.replace("\\\n", "").splitlines()
    return [re.sub(r" +# .*", "", it) for it in lines]


def runnable_in(code):
    return [it for it in commands_in(code) if not APT_GET.match(it) and not DEV_TASK.match(it)]


def commands_like(pattern):
    """Gives the manual's commands that match, each as the groups of the pattern."""
    commands = [it for snippet in snippets("sh", "console") for it in commands_in(*snippet.values)]
    found = [match.groups() for match in map(pattern.match, commands) if match]
    assert found, f"the manual has no command like {pattern.pattern}"
    return found


def run_commands(commands, **environment):
    """Returns all that they print. Every command must succeed, also in a pipe, before && or in $(...)."""
    assert commands
    lines = [part for it in commands for part in it.split(" && ")]
    script = "\n".join(["set -Eeo pipefail", "trap 'kill $$' ERR", *lines])
    outcome = subprocess.run(
        ["bash", "-c", script],
        env=os.environ | {name: str(it) for name, it in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert outcome.returncode == 0, outcome.stdout
    return outcome.stdout


def words_in(text):
    """Leaves out numbers and units, which depend on the machine and on the text that was trained on."""
    return re.findall(r"\b(?![KMG]iB)[A-Za-z]+\b", text)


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


@pytest.mark.parametrize("code", snippets("sh", where=lambda it: runnable_in(it) and not BUILDS.search(it)))
def test_commands(folder, code, request):
    commands = runnable_in(with_own_bucket(code, request))
    endless = [it for it in commands if "--follow" in it]
    run_commands([it for it in commands if it not in endless])
    for command in endless:
        assert first_line_of(command)


@pytest.mark.parametrize("code", snippets("console"))
def test_a_terminal_session_prints_the_words_that_it_shows(folder, code):
    shown = re.sub(r"(?m)^\$ .*", "", code)
    assert words_in(run_commands(commands_in(code))) == words_in(shown)


@pytest.mark.parametrize("code", snippets("sh", where=BUILDS.search))
def test_installing_gives_a_command_that_works(tmp_path, monkeypatch, code):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "runs"))
    monkeypatch.chdir(source)
    # The build takes less than half as long without optimisation.
    (tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    run_commands(
        runnable_in(code),
        HOME=home,
        CMAKE_GENERATOR="Ninja",
        CMAKE_TOOLCHAIN_FILE=tmp_path / "quick.cmake",
        # pip downloads nothing, and builds with the installed tools. It reads the last setting inverted.
        PIP_TARGET=home / ".local",
        PIP_NO_INDEX=1,
        PIP_NO_DEPS=1,
        PIP_NO_BUILD_ISOLATION=0,
    )
    ckpt.save("run", {"count": 1}, step=1)
    assert "1 checkpoint whole" in run_commands(["~/.local/bin/ckpt verify run"], HOME=home)
    if "pip " in code:
        script = "import ckpt; print(ckpt.__file__, ckpt.load('run'))"
        printed = run_commands([f'{sys.executable} -c "{script}"'], PYTHONPATH=home / ".local")
        assert printed == f"{home}/.local/ckpt/__init__.py {{'count': 1}}\n"
    else:
        assert list(source.glob("dist/libckpt-*.tar.gz"))


def test_apt_get_installs_every_library_that_the_build_needs():
    needed = re.findall(r"find_\w+\((\w+) .*REQUIRED", (ROOT / "cmake/dependencies.cmake").read_text())
    assert set(needed) == DEBIAN_PACKAGES.keys()
    for (packages,) in commands_like(APT_GET):
        assert set(packages.split()) >= set(DEBIAN_PACKAGES.values())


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


@pytest.mark.parametrize("code", snippets("cmake"))
def test_cmake_lines_are_those_that_the_install_test_builds(code):
    project = (ROOT / "tests/install/project/CMakeLists.txt").read_text()
    lines = code.replace(" URL", " ${CKPT_URL}").replace("(trainer ", "(with_torch ").splitlines()
    assert lines and set(lines) <= {it.strip() for it in project.splitlines()}


@pytest.mark.parametrize("code", snippets("python", where=lambda it: it not in RECIPES))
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
