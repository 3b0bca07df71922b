"""Finds the manual's snippets, and runs those that are shell commands."""

import os
import re
import subprocess

import pytest
from support import HERE

ROOT = HERE.parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# A test can't run these: they need root, or take from minutes to an hour. Each is checked in another way.
APT_GET = re.compile(r"apt-get install (.*)")
DEV_TASK = re.compile(r"\./dev (?!exec )(\w+)(.*)")

BUILDS = re.compile(r"^(pip install|cmake) ", re.M)
FRAMEWORKS = re.compile("lightning|huggingface")
BUCKET = "s3://lab/"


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
