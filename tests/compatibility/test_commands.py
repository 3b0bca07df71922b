"""A script that was written against the ckpt command of release 0.1.0 still works."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from support import ckpt_json, first_line_of

import ckpt

RELEASED = tomllib.loads(Path(__file__).with_name("commands.toml").read_text())
TYPES = {
    "array": [list],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "object": [dict],
    "string": [str],
}
GPU = {
    "name": "Stand-in",
    "uuid": "GPU-aaaaaaaa-1111-2222-3333-444444444444",
    "memory": [1 << 30, 16 << 30],
    "load": 20,
    "temperature": 50,
    "slowed": False,
    "ecc": 0,
    "processes": [[100, 1 << 29]],
}


def assert_shape(value, shape, path="the output"):
    """The value may have more fields than the shape."""
    if isinstance(shape, dict):
        for name, inner in shape.items():
            assert name in value, f"{path} has no {name}"
            assert_shape(value[name], inner, f"{path}.{name}")
    elif isinstance(shape, list):
        assert isinstance(value, list) and value, f"{path} is {value!r}, not a list with items"
        for item in value:
            assert_shape(item, shape[0], f"{path}[]")
    elif shape in RELEASED["shapes"]:
        assert_shape(value, RELEASED["shapes"][shape], path)
    elif value is not None or not shape.endswith("?"):
        assert type(value) in TYPES[shape.removesuffix("?")], f"{path} is {value!r}, not of type {shape}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Holds `run`, which finished after a loss spike, a `damaged` run, and `other` with a tool's files."""
    folder = tmp_path_factory.mktemp("original")
    model = {"weights": torch.zeros(2)}
    with ckpt.Manager(
        folder / "run", every=10, keep_last=20, readings_every=1, config={"width": 2}
    ) as manager:
        manager.track(model=model)
        at = manager.resume()
        while at.step < 100:
            at.advance(4)
            model["weights"] += 1
            manager.after_step(at, loss=1 if at.step < 75 else 100, learning_rate=0.1)
    data = ckpt.save(folder / "damaged", {"model": model}, step=1).path / "rank-00000.data"
    data.write_bytes(bytes(data.stat().st_size))
    (folder / "other").mkdir()
    for step in (1, 2):
        torch.save(model, folder / f"other/at_{step}.pt")
    (folder / "gpus.json").write_text(json.dumps([GPU]))
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """Adds `busy`, which a trainer has open, and one GPU, which the tests' stand-in for NVML reports."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stand_in = Path(shutil.which("ckpt")).parents[1] / "tests/nvml"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPUS", str(tmp_path / "gpus.json"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ckpt.save("busy", {"count": 1}, step=1)
    with ckpt.Manager("busy", health=False):
        yield tmp_path


@pytest.mark.parametrize("call", RELEASED["calls"], ids=lambda it: it["line"][:70])
def test_a_call_exits_and_prints_as_it_did(folder, call):
    if call.get("endless"):
        output = first_line_of(call["line"])
        assert output
    else:
        outcome = subprocess.run(call["line"], shell=True, capture_output=True, text=True, check=False)
        assert outcome.returncode == call.get("exit", 0), outcome.stderr
        output = outcome.stdout
    if "prints" in call:
        assert_shape(json.loads(output), call["prints"])


@pytest.mark.parametrize("name", RELEASED["events"])
def test_an_event_has_the_fields_that_it_had(original, name):
    events = [it for it in ckpt_json("log", original / "run", "--steps") if it["event"] == name]
    assert events
    assert_shape(events[-1], RELEASED["events"][name])
