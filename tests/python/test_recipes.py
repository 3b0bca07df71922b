"""Runs the code of docs/recipes.md as it is printed. Accelerate's and nanoGPT's are in test_loops.py."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from loops import (
    DOCS,
    RECIPES,
    Fuse,
    Pairs,
    assert_exact_after_crashes,
    run_recipe,
    saved_weights,
    seed_all,
    trainer_parts,
    weights_of,
)
from manual import BUCKET, commands_in, run_commands
from mounts import wait_until
from support import EXAMPLE, HERE, assert_same, run_ckpt, steps_in, warnings_in
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import ckpt

OLD_LOOP, LOOP, CONVERSIONS, LOADING_BY_HAND = RECIPES["Moving over from torch.save"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(code, directory=None, fuse=None, seed=0, options=None, **others):
    """Runs a loop on the usual small model, and returns its weights."""
    names = trainer_parts(fuse or Fuse(), seed)
    names |= others
    return weights_of(run_recipe(code, directory, options or {}, names)["model"])


def test_the_page_has_no_snippet_without_a_test():
    assert {heading: len(blocks) for heading, blocks in RECIPES.items()} == {
        "Moving over from torch.save": 4,
        "Gradient accumulation": 1,
        "Prefetching": 2,
        "Accelerate": 1,
        "LoRA": 2,
        "Spot machines": 2,
        "SLURM": 1,
        "Kubernetes": 1,
        "Forking with a new learning rate": 2,
        "Logging to another tracker": 1,
    }


def test_the_new_loop_trains_as_the_old_one_did_and_resumes_exactly(tmp_path, caplog):
    weights = assert_exact_after_crashes(tmp_path, lambda *start: train(LOOP, *start), [5, 25, 30])
    assert weights == train(OLD_LOOP, first_epoch=0)
    assert warnings_in(caplog) == []


def test_a_file_with_the_finished_epoch_is_loaded_by_hand(tmp_path, caplog):
    train(OLD_LOOP.replace("epoch + 1", "epoch"), first_epoch=0, epochs=2)
    lines = LOOP.splitlines(keepends=True)
    code = "".join([*lines[:3], textwrap.indent(LOADING_BY_HAND, "    "), *lines[3:]])
    assert_exact_after_crashes(tmp_path, lambda *start: train(code, *start), [3, 25])
    assert ckpt.Store(tmp_path / "broken").find("latest").step == 5 * 14
    assert warnings_in(caplog) == []


def test_the_old_loops_file_is_imported_and_trained_on(caplog):
    train(OLD_LOOP, first_epoch=0, epochs=2)
    run_commands(commands_in(CONVERSIONS))
    old, exported = torch.load("last.pt"), torch.load("exported.pt")
    assert_same(exported["model"], old["model"])
    assert_same(exported["optimizer"]["state"], old["optimizer"]["state"])

    # This is how the old program would have gone on, with nothing but its file.
    names = trainer_parts(Fuse(), 1)
    for part in ("model", "optimizer"):
        names[part].load_state_dict(old[part])
    names["first_epoch"] = old["epoch"]
    expected = weights_of(run_recipe(OLD_LOOP, None, {}, names)["model"])
    train(LOOP, fuse=Fuse(25), seed=1)
    assert ["no random state" in it for it in warnings_in(caplog)] == [True]
    caplog.clear()
    assert train(LOOP, seed=2) == expected
    assert steps_in("runs/gpt")[-1] == 5000 + 3 * 14
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("steps_at_epoch_end", [True, False])
def test_gradient_accumulation(tmp_path, caplog, steps_at_epoch_end):
    (code,) = RECIPES["Gradient accumulation"]
    if not steps_at_epoch_end:
        code = code.replace(" or at.batch_index + batches == len(loader)", "")

    def run(directory, fuse, seed):
        parts = {"loss_of": lambda *pair: fuse() or mse_loss(*pair), "accumulation_steps": 3, "epochs": 6}
        return train(code, directory, seed=seed, options={"every": 1}, **parts)

    assert_exact_after_crashes(tmp_path, run, [5, 10, 3, 4, 14, 20])
    assert steps_in(tmp_path / "broken")[-1] == (6 * 5 if steps_at_epoch_end else 6 * 14 // 3)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("noise", [0, 0.1])
def test_prefetching_is_exact_when_stopped_at_any_step(tmp_path, caplog, noise):
    code, _ = RECIPES["Prefetching"]

    def run(directory, fuse, seed):
        loader = DataLoader(Pairs(16, noise), 4, shuffle=True)
        return train(code, directory, fuse, seed, {"every": 1}, loader=loader, device="cpu", epochs=3)

    assert_exact_after_crashes(tmp_path, run, [2] * 11)
    assert steps_in(tmp_path / "broken")[-1] == 12
    assert warnings_in(caplog) == []


def base_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval()


def train_adapter(code, directory, fuse, seed):
    base = base_model()
    base.lm_head.register_forward_pre_hook(lambda *_: fuse())
    loader = DataLoader(torch.randint(32, (28, 6)), 2, shuffle=True)
    seed_all(seed)
    return run_recipe(code, directory, {}, {"base_model": base, "loader": loader, "epochs": 5})["model"]


@pytest.mark.frameworks
def test_lora_is_exact_writes_its_base_once_and_exports_the_adapter(tmp_path, caplog):
    from peft import PeftModel

    code, export = RECIPES["LoRA"]
    weights = assert_exact_after_crashes(
        tmp_path, lambda *start: weights_of(train_adapter(code, *start)), [25, 30]
    )
    first, *later = ckpt.Store(tmp_path / "unbroken").list()
    assert later and all(it.bytes - it.shared_bytes < first.bytes / 10 for it in later)

    Path("runs").mkdir()
    Path("broken").rename("runs/lora")
    run_commands(commands_in(export))
    assert weights_of(PeftModel.from_pretrained(base_model(), "adapter")) == weights
    assert warnings_in(caplog) == []


@pytest.mark.frameworks
def test_lora_is_exact_with_only_the_adapter_tracked(tmp_path, caplog):
    (adapter,) = re.findall(r"`(adapter=\{.*\})`", (DOCS / "recipes.md").read_text())
    code = RECIPES["LoRA"][0].replace("model=model", adapter)
    assert_exact_after_crashes(tmp_path, lambda *start: weights_of(train_adapter(code, *start)), [25, 30])
    assert ckpt.Store(tmp_path / "broken").find("latest").tensor_bytes < 100_000
    assert warnings_in(caplog) == []


# It prints how many steps it has trained, since its weights would be the same if it had started afresh.
# With SLOW set, it makes the file "training" at its third step, and then leaves a test time to stop it.
TRAINER = """
import atexit, os, pathlib, sys, time, torch, ckpt
from loops import Fuse, trainer_parts

steps = Fuse()
atexit.register(lambda: print("trained", steps.calls))

def pace():
    steps()
    if "SLOW" in os.environ and steps.calls >= 3:
        pathlib.Path("training").touch()
        time.sleep(0.5)

globals().update(trainer_parts(pace, 0))
"""


@pytest.fixture
def write_trainer(monkeypatch):
    """Gives a function that makes a program of a loop, as train.py."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), *sys.path]))
    return lambda loop: Path("train.py").write_text(TRAINER + loop)


@contextlib.contextmanager
def training(command):
    """Starts the command, and yields its process once it trains. The block must make it end."""
    with subprocess.Popen(command, env=os.environ | {"SLOW": "1"}, start_new_session=True) as process:
        try:
            wait_until(lambda: Path("training").exists() or process.poll() is not None, "it trains")
            yield process
            process.wait(60)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def assert_resumes_exactly(command, capfd):
    """Runs the command again, and checks that no step was lost or repeated."""
    subprocess.run(command, check=True, timeout=120)
    output, errors = capfd.readouterr()
    before, after = map(int, re.findall(r"trained (\d+)", output))
    assert after > 0 and before + after == 5 * 14
    assert "warning" not in errors
    assert saved_weights("runs/gpt", "latest") == train(OLD_LOOP, first_epoch=0)


@pytest.mark.slow
@pytest.mark.buckets
def test_a_spot_machine_is_stopped_and_another_goes_on(bucket, write_trainer, capfd):
    loop, stop = RECIPES["Spot machines"]
    write_trainer(loop.replace(BUCKET, f"s3://{bucket.name}/"))
    command = [sys.executable, "train.py"]
    with training(command) as trainer:
        run_commands(commands_in(stop))
    assert trainer.returncode == 75
    shutil.rmtree("runs")
    assert_resumes_exactly(command, capfd)


def test_the_slurm_script_is_that_of_the_examples():
    def lines_of(script):
        lines = [re.sub(r"(^| )# .*", "", it) for it in script.splitlines()]
        return [it for it in lines if it and not it.endswith(" &")]

    assert lines_of(*RECIPES["SLURM"]) == lines_of((EXAMPLE.parent / "train.sbatch").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "sent"),
    [
        ("python", signal.SIGUSR1),
        ("python", signal.SIGTERM),
        pytest.param(
            "ckpt run runs/gpt -- torchrun --standalone", signal.SIGUSR1, marks=pytest.mark.torchrun
        ),
    ],
)
def test_the_slurm_script_saves_and_requeues_at_the_time_limit(
    tmp_path, monkeypatch, write_trainer, capfd, launcher, sent
):
    write_trainer(LOOP)
    (script,) = RECIPES["SLURM"]
    Path("job.sh").write_text(script.replace("python train.py", f"{launcher} train.py"))
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >>scontrol.log\n')
    Path("scontrol").chmod(0o755)
    Path("scontrol.log").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    with training(["bash", "job.sh"]) as shell:
        shell.send_signal(sent)
    assert shell.returncode == 75
    assert_resumes_exactly(["bash", "job.sh"], capfd)
    assert Path("scontrol.log").read_text() == ("requeue 42\n" if sent == signal.SIGUSR1 else "")


def test_the_kubernetes_job_saves_on_sigterm_and_is_not_counted_as_failed(write_trainer, capfd):
    yaml = pytest.importorskip("yaml")
    job = yaml.safe_load(*RECIPES["Kubernetes"])["spec"]
    pod = job["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": container["workingDir"]}]
    assert pod["restartPolicy"] == "Never"  # Kubernetes refuses a podFailurePolicy with any other.

    write_trainer(LOOP)
    command = [it.removeprefix("/app/") for it in container["command"]]
    with training(command) as process:
        process.terminate()
    rule = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [process.returncode]}}
    assert rule in job["podFailurePolicy"]["rules"]
    assert_resumes_exactly(command, capfd)


def test_a_fork_differs_only_in_its_learning_rate(caplog):
    fork, loop = RECIPES["Forking with a new learning rate"]
    with pytest.raises(ckpt.Error):
        train(loop, "runs/mistyped")
    train(LOOP, fuse=Fuse(25))
    run_commands(commands_in(fork))
    train(loop, fuse=Fuse(25), seed=1)
    forked = train(loop, seed=2)

    steps = Fuse()

    def lower_the_rate_after_step_20():
        steps()
        names["optimizer"].param_groups[0]["lr"] = 1e-4 if steps.calls > 20 else 1e-3

    names = trainer_parts(lower_the_rate_after_step_20, 0)
    assert forked == weights_of(run_recipe(OLD_LOOP, None, {}, names | {"first_epoch": 0})["model"])
    assert steps_in("runs/gpt") == [20]
    assert warnings_in(caplog) == []


@pytest.fixture
def tracker(monkeypatch):
    """Stands in for wandb. Gives the rows that each of its runs has logged, by the run's id."""
    runs = {}

    def init(*, project, id, resume):
        assert project and resume == "allow"
        run = SimpleNamespace(id=id or uuid.uuid4().hex, finish=lambda: None)
        rows, axes = runs.setdefault(run.id, []), {}
        run.define_metric = lambda name, step_metric: axes.update({name: step_metric})
        run.log = lambda row: rows.append((row[axes["*"]], row["loss"]))
        return run

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    return runs


def test_the_tracker_has_one_run_across_restarts_and_another_for_a_fork(tmp_path, tracker, caplog):
    (code,) = RECIPES["Logging to another tracker"]
    assert_exact_after_crashes(tmp_path, lambda *start: train(code, *start), [25, 30])
    unbroken, broken = tracker.values()
    assert [step for step, _ in unbroken] == list(range(1, 71))
    assert broken == unbroken[:24] + unbroken[20:49] + unbroken[40:]

    run_ckpt("fork", "broken", 40, "runs/fork")
    train(code.replace("runs/gpt", "runs/fork"))
    assert list(tracker.values())[2:] == [unbroken[40:]]
    assert warnings_in(caplog) == []


def test_the_tracker_is_added_to_an_older_run_and_keeps_its_id_through_a_rewind(tracker):
    (code,) = RECIPES["Logging to another tracker"]
    train(LOOP, fuse=Fuse(25))

    def start(fuse, bad_calls):
        names = trainer_parts(fuse, 0)
        train_step = names["train_step"]
        names["train_step"] = lambda *pair: train_step(*pair) * (torch.nan if fuse.calls in bad_calls else 1)
        run_recipe(code, None, {"rewind": True, "keep_last": 20}, names | {"epochs": 20})

    start(Fuse(150), range(15, 66))
    start(Fuse(), ())
    (rows,) = tracker.values()
    assert [step for step, _ in rows].count(21) == 2
    assert rows[-1][0] == steps_in("runs/gpt")[-1]


def test_tensorboard_needs_only_its_option():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for fuse in (Fuse(25), Fuse()):
        train(LOOP, fuse=fuse, options={"tensorboard": "runs/board"})
    losses = events.EventAccumulator("runs/board").Reload().Scalars("loss")
    assert {it.step for it in losses} == set(range(1, 71))
