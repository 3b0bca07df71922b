"""A Python program that was written against release 0.1.0 still works."""

import inspect
import re
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
from list_python_api import list_module

import ckpt

RELEASED = Path(__file__).with_name("python_api.txt").read_text().splitlines()[1:]
SUBMODULES = ("ckpt.dcp", "ckpt.huggingface", "ckpt.lightning")

# No signature shows these two sets of names.
RETENTION = {
    "keep_last": 1,
    "major_every": 2,
    "keep_major": 3,
    "keep_emergency": 4,
    "keep_best": 5,
    "best_metric": "score",
    "best_mode": "max",
    "keep_within": timedelta(hours=6),
    "keep_abandoned_for": "7d",
    "max_bytes": "8G",
    "keep_spikes": 9,
}
HEALTH = {
    "enabled": True,
    "memory_threshold": 0.99,
    "memory_hysteresis": 0.1,
    "cooldown_seconds": 1,
    "cooldown_steps": 1,
    "trend_steps": 0,
    "retry_steps": 0,
    "shrink_micro_batch": False,
    "memory_interval_seconds": 1,
    "probe_interval_seconds": 1,
    "max_temperature": 99,
    "pause_increment_seconds": 1,
    "max_pause_seconds": 1,
    "signals": [],
}


def module_of(line):
    return next((it for it in SUBMODULES if line.startswith(f"{it}.")), "ckpt")


def parse(line):
    """Gives the name, and the parameters if the line has any."""
    name, parameters = re.fullmatch(r"([^(]*)(?:\((.*)\))?", line).groups()
    if parameters is None:
        return name, None
    return name, list(inspect.signature(eval(f"lambda {parameters}: None")).parameters.values())


def changes_between(released, current):
    """Yields each change in the parameters that could break a call."""
    by_name = {it.name: it for it in current}
    for position, old in enumerate(released):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            if not any(it.kind == old.kind for it in current):
                yield f"{old} is gone"
        elif (new := by_name.pop(old.name, None)) is None:
            yield f"{old} is gone"
        elif (new.kind, repr(new.default)) != (old.kind, repr(old.default)):
            yield f"{old} ({old.kind.description}) has become {new} ({new.kind.description})"
        elif old.kind != old.KEYWORD_ONLY and current.index(new) != position:
            yield f"{old} has moved"
    for new in by_name.values():
        if new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD):
            yield f"{new} is new and has no default"


def changes_in(released_lines, current_lines):
    current = dict(map(parse, current_lines))
    for name, parameters in map(parse, released_lines):
        if name not in current:
            yield f"{name}: it no longer holds"
        elif parameters is not None and current[name] is None:
            yield f"{name}: it can no longer be called"
        elif parameters is not None:
            yield from (f"{name}: {it}" for it in changes_between(parameters, current[name]))


@pytest.mark.parametrize(
    "module",
    [
        "ckpt",
        "ckpt.dcp",
        pytest.param("ckpt.huggingface", marks=pytest.mark.frameworks),
        pytest.param("ckpt.lightning", marks=pytest.mark.frameworks),
    ],
)
def test_every_name_and_parameter_is_still_there(module):
    released = [it for it in RELEASED if module_of(it) == module]
    assert released
    assert list(changes_in(released, list_module(module))) == []


@pytest.mark.parametrize(
    ("current", "breaks"),
    [
        ("f(a, b=1, *, c=2, **more)", False),
        ("f(a, b=1, new=0, *, newer=0, c=2, **renamed)", False),
        ("g(a, b=1, *, c=2, **more)", True),
        ("f", True),
        ("f(a, b=1, **more)", True),
        ("f(a, b=1, *, c=2)", True),
        ("f(a, b=True, *, c=2, **more)", True),
        ("f(a, *, b=1, c=2, **more)", True),
        ("f(a, new=0, b=1, *, c=2, **more)", True),
        ("f(a, b=1, *, c=2, new, **more)", True),
    ],
)
def test_only_additions_pass_the_comparison(current, breaks):
    assert any(changes_in(["f(a, b=1, *, c=2, **more)"], [current])) == breaks


def test_every_retention_and_health_setting_is_still_taken(tmp_path):
    ckpt.Manager(tmp_path / "managed", health=HEALTH, **RETENTION).close()
    ckpt.save(tmp_path / "saved", {"count": 1}, step=1, **RETENTION)
    store = ckpt.Store(tmp_path / "saved")
    assert store.policy() == ckpt.Store(tmp_path / "managed").policy() == store.set_policy(**RETENTION)
    assert store.policy().keys() == RETENTION.keys()
    assert [it.keep for it in store.prune(**RETENTION).decisions] == [True]


def test_what_only_an_instance_shows_is_still_there(tmp_path):
    with ckpt.Manager(tmp_path, config={"width": 2}) as manager:
        manager.track(weights=torch.ones(2))
        at = manager.resume()
        at.step = 3
        manager.save(at)
    store = ckpt.Store(tmp_path)
    assert store.directory == tmp_path
    with store.open() as checkpoint:
        assert checkpoint.config == {"width": 2}
        assert (checkpoint.info.step, checkpoint.info.kind, checkpoint.info.status) == (3, "minor", "ok")
        assert checkpoint.info.path == tmp_path / "step-00000003"
        assert isinstance(checkpoint.info.timestamp, datetime)
    with pytest.raises(ckpt.Error) as raised:
        store.find(4)
    assert raised.value.code == "not_found"
    assert re.match(r"\d+\.\d+\.\d+", ckpt.__version__)
