import json
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckpt

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "train_lm.py"
FIXED_TEXT = HERE.parent / "support" / "fixed_text"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def assert_same(first, second, path=""):
    """Asserts that two trees are equal in their types and in every bit."""
    if isinstance(first, torch.Tensor):
        assert (first.dtype, first.shape, first.layout) == (second.dtype, second.shape, second.layout), path
        assert bits_of(first) == bits_of(second), path
    elif isinstance(first, Mapping):
        assert list(first) == list(second), path
        for key in first:
            assert_same(first[key], second[key], f"{path}.{key}")
    elif isinstance(first, list | tuple):
        assert type(first) is type(second) and len(first) == len(second), path
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    elif isinstance(first, np.ndarray | np.generic):
        assert (type(first), first.dtype, first.shape) == (type(second), second.dtype, second.shape), path
        assert first.tobytes() == second.tobytes(), path
    else:
        assert type(first) is type(second), path
        assert repr(first) == repr(second) if isinstance(first, float) else first == second, path


def bits_of(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    return packed.view(torch.uint8).numpy().tobytes()


def small_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)).to(DEVICE)


def train_steps(model, optimizer, steps=2):
    def loss_of_batch():
        optimizer.zero_grad()
        loss = model(torch.randn(6, 4).to(next(model.parameters()))).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(loss_of_batch)


def save_tracked(directory, step=1, **things):
    with ckpt.Manager(directory) as manager:
        manager.track(**things)
        manager.save(ckpt.Progress(step))


def resume_tracked(directory, options=None, **things):
    with ckpt.Manager(directory) as manager:
        manager.track(**things)
        return manager.resume(**(options or {}))


def steps_in(directory):
    return [it.step for it in ckpt.Store(directory).list()]


def start_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **options)


def run_python(*arguments, expect=0):
    process = start_python(*arguments)
    output, errors = process.communicate(timeout=600)
    assert process.returncode == expect, errors
    return output, errors


def torchrun(ranks, *command, restarts=0):
    options = ("--standalone", "--nproc-per-node", ranks, "--max-restarts", restarts)
    return run_python("-m", "torch.distributed.run", *options, *command)


def run_script(script, *arguments, expect=0):
    return run_python("-c", textwrap.dedent(script), *arguments, expect=expect)


def end_process_group():
    # Gloo's threads free the last collective's tensors, and abort the process if Python is exiting by then.
    time.sleep(0.2)
    torch.distributed.destroy_process_group()


def warnings_in(caplog):
    return [it.getMessage() for it in caplog.records if it.name == "ckpt" and it.levelname == "WARNING"]


def run_ckpt(*arguments, expect=0):
    outcome = subprocess.run(["ckpt", *map(str, arguments)], capture_output=True, text=True, check=False)
    assert outcome.returncode == expect, outcome.stderr
    return outcome


def first_line_of(command):
    """Starts a shell command that never ends, and kills it once it has printed a line."""
    with subprocess.Popen(f"exec {command}", shell=True, stdout=subprocess.PIPE, text=True) as process:
        try:
            return process.stdout.readline()
        finally:
            process.kill()


def ckpt_json(*arguments, expect=0):
    return json.loads(run_ckpt(*arguments, "--json", expect=expect).stdout)


def peak_mib_of(*arguments):
    """By way of a small process, since a child's peak starts at its parent's size."""
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    return (
        int(subprocess.check_output(["python3", "-c", script, "ckpt", *map(str, arguments)]).split()[-1])
        / 1024
    )
