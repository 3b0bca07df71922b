import os
import runpy
import signal
import subprocess

import pytest
import torch
from support import (
    DEVICE,
    EXAMPLE,
    FIXED_TEXT,
    assert_same,
    resume_tracked,
    run_python,
    start_python,
    warnings_in,
)

import ckpt

BATCHES = 12  # in an epoch


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text"
    path.write_bytes((FIXED_TEXT / "text.txt").read_bytes()[: 64 * (4 * BATCHES + 1)])
    return path


def command(directory, text, *more):
    return [EXAMPLE, "--dir", directory, "--data", text, "--batch-size", 4, "--epochs", 3, *more]


def run_until(arguments, step, signal_number):
    """Signals the trainer and its workers, as a scheduler would."""
    process = start_python(*arguments, start_new_session=True)
    lines = []
    while not lines or not lines[-1].startswith(f"step {step} "):
        lines.append(process.stdout.readline())
        assert lines[-1], process.stderr.read()
    os.killpg(process.pid, signal_number)
    lines += process.stdout.readlines()
    return lines, process.wait(timeout=120)


@pytest.mark.slow
def test_killed_or_preempted_it_resumes_bit_for_bit(tmp_path, text):
    options = ("--precision", "float16", "--every", 3)
    unbroken = run_python(*command(tmp_path / "unbroken", text, *options))[0].splitlines(keepends=True)
    arguments = command(tmp_path / "broken", text, *options)
    killed, code = run_until(arguments, 8, signal.SIGKILL)
    assert code == -signal.SIGKILL
    assert ckpt.Store(tmp_path / "broken").find("latest").step >= 3
    preempted, code = run_until(arguments, 17, signal.SIGTERM)
    assert code == ckpt.EXIT_PREEMPTED
    rest, errors = run_python(*arguments)
    assert set(killed) | set(preempted) | set(rest.splitlines(keepends=True)) == set(unbroken)
    assert preempted + rest.splitlines(keepends=True) == unbroken[-len(preempted) - rest.count("\n") :]
    assert "ckpt:" not in errors
    assert_same(ckpt.load(tmp_path / "broken"), ckpt.load(tmp_path / "unbroken"))


@pytest.mark.slow
def test_stopped_on_an_epochs_last_batch_it_resumes_bit_for_bit(tmp_path, text):
    arguments = command(tmp_path, text, "--every", BATCHES)
    unbroken = run_python(*arguments)[0].splitlines()
    expected = ckpt.load(tmp_path)
    stopped = ckpt.Store(tmp_path).rollback(2 * BATCHES).latest
    assert (stopped.epoch, stopped.batch_index) == (1, BATCHES)
    assert run_python(*arguments)[0].splitlines() == unbroken[2 * BATCHES :]
    assert_same(ckpt.load(tmp_path), expected)


def train_in_cpp(directory, text, steps):
    arguments = ["--dir", directory, "--data", text, "--steps", str(steps), "--device", DEVICE]
    return subprocess.run(["ckpt-train-lm", *arguments], capture_output=True, text=True, check=True)


def assert_same_optimizer(python, cpp):
    assert python["state"].keys() == cpp["state"].keys() and cpp["state"]
    for number, moments in cpp["state"].items():
        assert_same(python["state"][number] | {"step": int(python["state"][number]["step"])}, moments)
    options = {name: it for name, it in cpp["param_groups"][0].items() if name != "param_names"}
    assert {name: python["param_groups"][0][name] for name in options} == options


def test_python_resumes_what_cpp_began(tmp_path, text, caplog):
    train_in_cpp(tmp_path, text, 55)
    saved = ckpt.load(tmp_path)
    model = runpy.run_path(EXAMPLE)["Transformer"]().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1, betas=(0.1, 0.2), weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
    assert resume_tracked(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler).step == 55
    assert_same(model.state_dict(), saved["model"])
    assert_same_optimizer(optimizer.state_dict(), saved["optimizer"])
    assert optimizer.param_groups[0]["lr"] == 3e-3 * 0.95
    assert ["skipped" in it for it in warnings_in(caplog)] == [True, True, False]
    assert "weight_decay is 0.01, not 0.5" in warnings_in(caplog)[2]
    output, _ = run_python(*command(tmp_path, text, "--epochs", ckpt.Store(tmp_path).find(55).epoch + 2))
    assert output.startswith("step 56 loss ") and float(output.split()[3]) < 4


def test_cpp_resumes_what_python_began(tmp_path, text):
    model = runpy.run_path(EXAMPLE)["Transformer"]().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, betas=(0.8, 0.9), eps=1e-7, amsgrad=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 50)
    with ckpt.Manager(tmp_path) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        at = manager.resume()
        for _ in range(3):
            model(torch.randint(256, (2, 65), device=DEVICE)).backward()
            optimizer.step()
            at.advance()
    saved_by_cpp = tmp_path / "copy"
    folders = {"RESAVE_FROM": str(tmp_path), "RESAVE_TO": str(saved_by_cpp)}
    subprocess.run(["ckpt-torch-tests", "[.resave]"], env=os.environ | folders, check=True)
    saved = ckpt.load(saved_by_cpp)
    assert_same(saved["model"], model.state_dict())
    assert_same_optimizer(optimizer.state_dict(), saved["optimizer"])
    trained = train_in_cpp(tmp_path, text, 5)
    assert [line.split()[1] for line in trained.stdout.splitlines()] == ["4", "5"]
    assert "Python scheduler" in trained.stderr
