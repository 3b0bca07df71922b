"""docs/python-api.md is made from the docstrings, and those cover every public name and setting."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckpt

ROOT = Path(__file__).parents[2]
PAGE = "docs/python-api.md"
COMMAND = "./dev exec python tools/python_api.py"


def run_tool(*arguments):
    command = [sys.executable, ROOT / "tools/python_api.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


@pytest.fixture
def edited(tmp_path):
    """Returns a function that copies the package and the page, and makes one edit in the copy."""

    def copy_with(file, old, new):
        shutil.copytree(ROOT / "python/ckpt", tmp_path / "python/ckpt")
        (tmp_path / "docs").mkdir()
        shutil.copy(ROOT / PAGE, tmp_path / PAGE)
        source = tmp_path / "python/ckpt" / file
        text, count = re.subn(old, new, source.read_text(), count=1)
        assert count == 1
        source.write_text(text)
        return tmp_path

    return copy_with


def test_the_page_matches_the_docstrings():
    outcome = run_tool("--check")
    assert outcome.returncode == 0, outcome.stderr


def test_a_stale_page_fails_until_the_command_has_run(edited):
    root = edited("_health.py", r'(def read_health.*\n    """)', r"\1Changed. ")
    outcome = run_tool("--check", "--root", root)
    assert outcome.returncode == 1 and COMMAND in outcome.stderr
    assert run_tool("--root", root).returncode == 0
    assert "Changed. " in (root / PAGE).read_text()
    assert run_tool("--check", "--root", root).returncode == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        (
            "_store.py",
            "    def pin",
            "    def new(self): ...\n    def pin",
            "ckpt.Store.new has no docstring",
        ),
        ("_manager.py", "    every: int", "    new: int, every: int", "ckpt.Manager lacks `new` under Args"),
        ("_store.py", "self, all: bool = False", "self", "ckpt.Store.list has an unknown `all` under Args"),
        ("_types.py", "    pid: int", "    pid: int; new: int", "GpuProcess lacks `new` under Attributes"),
        ("_manager.py", r"def wait\(self\) -> None", "def wait(self) -> int", "wait lacks Returns"),
        ("huggingface.py", r'\["attach"\]', '["attach", "new"]\nnew = 1', "huggingface.new has no docstring"),
    ],
)
def test_a_gap_in_the_docstrings_fails(edited, file, old, new, complaint):
    outcome = run_tool("--check", "--root", edited(file, old, new))
    assert outcome.returncode == 1
    assert complaint in outcome.stderr and COMMAND in outcome.stderr


def test_the_page_shows_no_private_name_and_no_hook():
    page = (ROOT / PAGE).read_text()
    assert re.findall(r"\b_[A-Za-z]\w*|Unpack|on_fit_start|prepare_local_plan", page) == []


def documented_settings(argument):
    """Returns the settings that the page lists under an argument of Manager, each with its default or ''."""
    page = (ROOT / PAGE).read_text()
    items = re.search(rf"(?m)^- \*\*`{re.escape(argument)}`.*\n((?:  - .*\n)+)", page)[1]
    return dict(re.findall(r"(?m)^  - `(\w+)`(?: \((.*?)\))?:", items))


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("health", lambda run: ckpt.Manager(run, health={"unknown": 1})),
        ("**retention", lambda run: ckpt.Store(run).prune(unknown=1)),
    ],
)
def test_the_settings_are_those_that_the_core_takes(tmp_path, argument, call):
    with pytest.raises(ckpt.Error) as refusal:
        call(tmp_path)
    taken = re.search(r"(\w+, ){5,}\w+", str(refusal.value))[0].split(", ")
    assert sorted(documented_settings(argument)) == sorted(taken)


def test_the_manager_takes_every_retention_setting_of_the_page():
    assert documented_settings("**retention").keys() == ckpt._arguments.Retention.__annotations__.keys()


def test_the_health_defaults_are_those_of_the_core():
    header = (ROOT / "libckpt/include/ckpt/health.hpp").read_text()
    fields = re.search(r"(?s)struct HealthOptions \{(.*?)\n\};", header)[1]
    defaults = {
        name: it.title() if it.isalpha() else f"{float(it):g}"
        for name, it in re.findall(r"(?m)^  \S+ (\w+) = (\S+);", fields)
    }
    defaults["signals"] = re.search(r"signals\{(.*)\};", fields)[1].replace(", ", " and ")
    assert documented_settings("health") == defaults
