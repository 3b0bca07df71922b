import argparse
import copy
import os
import pty
import random
import signal
import subprocess
import tarfile
import zipfile
from datetime import UTC, datetime

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    assert_same,
    ckpt_json,
    peak_mib_of,
    resume_tracked,
    run_ckpt,
    save_tracked,
    small_model,
    train_steps,
    warnings_in,
)
from values import MATRIX, PLAIN, TENSORS

import ckpt


def trained(seed=0):
    model = small_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), np.float64(0.01 + seed).item())
    train_steps(model, optimizer)
    return model, optimizer


def assert_resumes(directory, model, optimizer):
    other, other_optimizer = trained(seed=1)
    at = resume_tracked(directory, model=other, optimizer=other_optimizer)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    return at


@pytest.mark.parametrize(
    ("model_key", "optimizer_key", "step_key"),
    [
        ("model", "optimizer", "step"),
        ("model_state_dict", "optimizer_state_dict", "global_step"),
        ("state_dict", "optimizer_states", "step"),
    ],
)
def test_a_trainer_resumes_from_the_usual_dictionaries(tmp_path, caplog, model_key, optimizer_key, step_key):
    model, optimizer = trained()
    saved = optimizer.state_dict()
    state = {model_key: model.state_dict(), optimizer_key: [saved] if optimizer_key.endswith("s") else saved}
    state |= {step_key: 70, "epoch": 2, "batch_index": np.int64(5), "loss": torch.tensor(0.25)}
    torch.save(state | {"timestamp": "2026-01-02 04:04:05+01:00"}, tmp_path / "old.pt")
    info = ckpt_json("import", tmp_path / "old.pt", tmp_path / "run")
    assert (info["loss"], info["timestamp"]) == (0.25, "2026-01-02T03:04:05.000000Z")
    assert assert_resumes(tmp_path / "run", model, optimizer) == ckpt.Progress(70, 2, 5)
    first, second = warnings_in(caplog)
    assert "no random state" in first and "lr is 0.01, not 1.01" in second


def test_the_step_comes_from_the_name_or_is_asked_for(tmp_path):
    model, optimizer = trained()
    torch.save(optimizer.state_dict(), tmp_path / "adam.pt")
    for name in ("resnet50.pt", "net_step_000300.pt"):
        torch.save(model, tmp_path / name)
    assert "--step" in run_ckpt("import", tmp_path / "resnet50.pt", tmp_path / "run", expect=2).stderr
    assert not (tmp_path / "run").exists()
    with_optimizer = ("--with", f"optimizer={tmp_path / 'adam.pt'}")
    run_ckpt("import", tmp_path / "resnet50.pt", tmp_path / "run", "--step", 9, "--major", *with_optimizer)
    assert assert_resumes(tmp_path / "run", model, optimizer).step == 9
    run_ckpt("import", tmp_path / "net_step_000300.pt", tmp_path / "run")
    assert [(it.step, it.kind) for it in ckpt.Store(tmp_path / "run").list()] == [
        (9, "major"),
        (300, "minor"),
    ]
    assert (
        "roll back"
        in run_ckpt("import", tmp_path / "resnet50.pt", tmp_path / "run", "--step", 9, expect=1).stderr
    )


def test_a_step_that_was_given_replaces_the_files_own_and_settings_are_no_optimizer(tmp_path):
    model, optimizer = trained()
    state = {
        "model": model.state_dict(),
        "optimizer": {"name": "adam"},
        "optimizer_state_dict": optimizer.state_dict(),
    }
    torch.save(state | {"global_step": 50}, tmp_path / "a.pt")
    run_ckpt("import", tmp_path / "a.pt", tmp_path / "run", "--step", 9000)
    run_ckpt("export", tmp_path / "run", "-o", tmp_path / "b.pt")
    run_ckpt("import", tmp_path / "b.pt", tmp_path / "again")
    assert assert_resumes(tmp_path / "again", model, optimizer).step == 9000


def import_beside_a_whole_checkpoint(tmp_path, change):
    """Returns the steps that a run with keep_last=1 has after the import, and the import's warnings."""
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    with ckpt.Manager(tmp_path / "run", keep_last=1) as manager:
        manager.track(model=model, optimizer=optimizer, scheduler=scheduler)
        manager.save(ckpt.Progress(1))
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    torch.save(state | change(state), tmp_path / "new.pt")
    warnings = run_ckpt("import", tmp_path / "new.pt", tmp_path / "run", "--step", 2).stderr
    return [it.step for it in ckpt.Store(tmp_path / "run").list()], warnings


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("optimizer", lambda _: None),
        ("optimizer", lambda _: {}),
        ("optimizer", lambda it: it | {"state": {}}),
        ("scheduler", lambda _: None),
        ("model", lambda it: dict(list(it.items())[1:])),
        ("model", lambda it: {name: value.half() for name, value in it.items()}),
        ("model", lambda it: {f"student.{name}": value for name, value in it.items()}),
    ],
)
def test_a_stripped_import_pins_the_whole_checkpoint(tmp_path, part, change):
    steps, warnings = import_beside_a_whole_checkpoint(tmp_path, lambda it: {part: change(it[part])})
    assert steps == [1, 2]
    assert f"is now pinned, because the import lacks its {part}" in warnings


@pytest.mark.parametrize("prefix", ["", "_orig_mod.module."])
def test_a_whole_import_pins_nothing(tmp_path, prefix):
    def renamed(state):
        return {"model": {prefix + name: value for name, value in state["model"].items()}}

    assert import_beside_a_whole_checkpoint(tmp_path, renamed) == ([2], "")


def test_an_export_is_ready_for_load_state_dict_and_comes_back_the_same(tmp_path):
    model, optimizer = trained()
    with ckpt.Manager(tmp_path / "run", config={"lr": 0.01}) as manager:
        manager.track(model=model, optimizer=optimizer, stats={"best": (1, 2.5)})
        manager.save(ckpt.Progress(7, 1, 2, 70, 20), loss=0.5, val=3)
    run_ckpt("export", tmp_path / "run", "-o", path := tmp_path / "new folder" / "x.pt")
    assert zipfile.ZipFile(path).testzip() is None
    loaded = torch.load(path, weights_only=True, mmap=True)
    original = ckpt.Store(tmp_path / "run").find(7)
    assert [loaded[it] for it in ("epoch", "batch_index", "step", "loss")] == [1, 2, 7, 0.5]
    assert datetime.fromisoformat(loaded["timestamp"]).astimezone(UTC) == original.timestamp
    other, other_optimizer = trained(seed=1)
    other.load_state_dict(loaded["model"])
    other_optimizer.load_state_dict(loaded["optimizer"])
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    run_ckpt("import", path, tmp_path / "again")
    for place in (path, tmp_path / "again"):
        assert "are the same" in run_ckpt("diff", tmp_path / "run", place).stdout
    with ckpt.Store(tmp_path / "again").open() as again:
        assert (again.config, again.info.metrics, again.info.timestamp) == (
            {"lr": 0.01},
            {"val": 3},
            original.timestamp,
        )
    assert assert_resumes(tmp_path / "again", model, optimizer) == ckpt.Progress(7, 1, 2, 70, 20)


def test_import_then_export_keeps_every_value(tmp_path):
    def loads_safely(value):
        torch.save(value, tmp_path / "probe")
        try:
            return torch.load(tmp_path / "probe", weights_only=True), True
        except Exception:
            return None, False

    values = [it for it in PLAIN + TENSORS if loads_safely(it)[1]]
    assert len(values) > 40
    state = {"values": values, "model": {"a": MATRIX, "b": MATRIX}, "epoch": 1.5, "loss": torch.tensor([0.5])}
    state |= {"timestamp": "last Tuesday", "global_step": 3, 7: "a number for a key"}
    others = {
        "args": argparse.Namespace(lr=1),
        "array": np.arange(3.0),
        "scalar": np.float32(0.5),
        "frozen": {frozenset([1])},
    }
    torch.save(state | others, tmp_path / "a.pt")
    run_ckpt("import", tmp_path / "a.pt", tmp_path / "run")
    assert (
        "numpy.ndarray, numpy.scalar" in run_ckpt("export", tmp_path / "run", "-o", tmp_path / "b.pt").stderr
    )
    loaded = torch.load(tmp_path / "b.pt", weights_only=True)
    assert_same({key: loaded[key] for key in state}, state)
    assert loaded["model"]["a"].data_ptr() == loaded["model"]["b"].data_ptr()
    assert_same([loaded["array"], loaded["scalar"]], [torch.arange(3.0, dtype=torch.float64), 0.5])
    assert loaded["args"]["value"]["state"] == {"lr": 1}
    run_ckpt("diff", tmp_path / "a.pt", tmp_path / "b.pt")


FLOATS = {"bf16": torch.bfloat16, "FP16": torch.float16, "float32": torch.float32, "f64": torch.float64}


@pytest.mark.parametrize("name", FLOATS)
def test_casts_round_as_pytorch_does(tmp_path, name):
    torch.manual_seed(0)
    every_16_bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    random_bits = torch.randint(-(2**31), 2**31, (3_000_000,)).to(torch.int32)
    halfway = torch.cat([random_bits[:9999] & ~0xFFF, random_bits[:9999] & ~0x7FFF])
    model = {
        "f32": torch.cat([random_bits, halfway]).view(torch.float32),
        "f64": torch.randn(999, dtype=torch.float64),
    }
    model |= {"f16": every_16_bits.view(torch.float16), "bf16": every_16_bits.view(torch.bfloat16)}
    model = {key: it[~it.isnan()] for key, it in model.items()}
    kept = {"count": torch.tensor(70_001), "step": torch.tensor(70_001.0)}
    ckpt.save(tmp_path / "run", {"model": model | kept}, step=1)
    errors = run_ckpt("export", tmp_path / "run", "-o", tmp_path / "x.safetensors", "--dtype", name).stderr
    loaded = safetensors.torch.load_file(tmp_path / "x.safetensors")
    expected = {key: it.to(FLOATS[name]) for key, it in model.items()} | kept
    assert_same({key: loaded[key] for key in expected}, expected)
    assert ("became infinite" in errors) == (FLOATS[name].itemsize == 2)


def test_safetensors_names_carry_their_part_unless_there_is_one(tmp_path):
    model, optimizer = trained()
    save_tracked(tmp_path / "run", model=model, optimizer=optimizer)
    path = tmp_path / "x.safetensors"
    assert "--only model" in run_ckpt("export", tmp_path / "run", "-o", path).stderr
    assert {"model.0.weight", "optimizer.state.0.exp_avg"} < set(safetensors.torch.load_file(path))
    before = path.read_bytes()
    for flags, cause, code in [
        ([], "--force", 1),
        (["-f", "--only", "modle"], "it has model, optimizer", 1),
        (["-f", "--dtype", "int8"], "not to int8", 2),
    ]:
        assert cause in run_ckpt("export", tmp_path / "run", "-o", path, *flags, expect=code).stderr
    assert ".safetensors" in run_ckpt("export", tmp_path / "run", "-o", tmp_path / "x.h5", expect=2).stderr
    assert path.read_bytes() == before
    assert run_ckpt("export", tmp_path / "run", 1, "-o", path, "--force", "--only", "model").stderr == ""
    assert set(safetensors.torch.load_file(path)) == set(model.state_dict())
    assert ckpt_json("import", path, tmp_path / "again")["step"] == 1
    assert {it.name for it in tmp_path.iterdir()} == {"run", "again", "x.safetensors"}


def test_diff_gives_keys_shapes_and_the_largest_change(tmp_path):
    first = {
        "same": MATRIX,
        "moved": MATRIX,
        "grown": torch.ones(2),
        "gone": MATRIX,
        "cast": MATRIX,
        "nan": MATRIX,
    }
    second = {"same": MATRIX.T.contiguous().T, "moved": MATRIX + torch.eye(4) * 0.25, "grown": torch.ones(3)}
    second |= {"cast": MATRIX.half(), "nan": MATRIX / MATRIX, "new": torch.ones(1)}
    ckpt.save(tmp_path / "run", {"model": first, "lr": 0.1}, step=1)
    ckpt.save(tmp_path / "run", {"model": second, "lr": 0.2}, step=2)
    torch.save(second, tmp_path / "second.pt")
    square = "float32[4, 4]"
    expected = [
        ["model.moved", square, square, 0.25],
        ["model.grown", "float32[2]", "float32[3]", None],
        ["model.gone", square, None, None],
        ["model.cast", square, "float16[4, 4]", 0],
        ["model.nan", square, square, "NaN"],
        ["model.new", None, "float32[1]", None],
    ]
    for other in ([2], [], [tmp_path / "second.pt"], [tmp_path / "run", "latest"]):
        found = ckpt_json("diff", tmp_path / "run", 1, *other, "--only", "model", expect=5)["differences"]
        assert [list(it.values()) for it in found] == expected
    assert ["lr", "0.1", "0.2"] in [
        it.split() for it in run_ckpt("diff", tmp_path / "run", 1, 2, expect=5).stdout.splitlines()
    ]
    run_ckpt("diff", tmp_path / "run", expect=2)


def test_a_copied_in_checkpoint_joins_the_line_by_import(tmp_path):
    ckpt.save(tmp_path / "a", {"weights": MATRIX}, step=1)
    ckpt.save(tmp_path / "b", {"weights": MATRIX + 1}, step=5, loss=2).path.rename(
        copy := tmp_path / "a" / "from b"
    )
    assert ckpt.Store(tmp_path / "a").find("latest").step == 1
    assert ckpt_json("import", copy, tmp_path / "a")["loss"] == 2
    assert_same(ckpt.load(tmp_path / "a"), {"weights": MATRIX + 1})


def test_on_a_terminal_there_is_a_bar_and_ctrl_c_leaves_nothing(tmp_path):
    torch.save({"weights": torch.zeros(1).expand(1_000_000_000)}, tmp_path / "a.pt")
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["ckpt", "export", tmp_path / "a.pt", "-o", tmp_path / "b.safetensors"], stderr=theirs
    )
    os.close(theirs)
    shown = b""
    while not shown or not list(tmp_path.glob("*.tmp")):
        shown += os.read(ours, 1000)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1
    assert b"exporting [" in shown
    assert [it.name for it in tmp_path.iterdir()] == ["a.pt"]


@pytest.mark.parametrize("only", ["*.running_*", "model.?.running_[mv]*", "model.1.running_mean,model.*_var"])
def test_only_takes_wildcards(tmp_path, only):
    save_tracked(tmp_path / "run", model=small_model())
    run_ckpt("export", tmp_path / "run", "-o", tmp_path / "a.safetensors", "--only", only)
    expected = {"1.running_mean", "1.running_var"}
    assert safetensors.torch.load_file(tmp_path / "a.safetensors").keys() == expected
    assert ckpt.load(tmp_path / "run", only=only.split(","))["model"].keys() == expected
    assert "has no '*lora*'" in run_ckpt("diff", tmp_path / "run", 1, "--only", "*lora*", expect=1).stderr


def test_diff_leaves_out_random_generators_unless_asked(tmp_path):
    for seed in (1, 2):
        own = {
            "a": torch.Generator().manual_seed(seed),
            "b": random.Random(seed),
            "c": np.random.default_rng(seed),
        }
        weights = {"generator": torch.full((2,), seed), "action_rng": torch.full((2,), seed / 2)}
        torch.manual_seed(seed)
        save_tracked(
            tmp_path / str(seed), **own, held=copy.deepcopy(own), d=np.random.RandomState(seed), gan=weights
        )

    def differing(*flags):
        found = ckpt_json("diff", tmp_path / "1", tmp_path / "2", *flags, expect=5)["differences"]
        return {it["name"].split(".")[0] for it in found}

    assert differing() == {"gan"} == differing("--only", "gan.action*")
    assert differing("--rng") == {"a", "b", "c", "d", "held", "gan", "rng"}
    assert differing("--only", "rng,b") == {"rng", "b"}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_pytorch_s_oldest_format_is_told_from_other_tar_archives(tmp_path, form):
    for first, message in [("sys_info", "PyTorch's oldest format"), ("weights.pt", "unpack it first")]:
        (tmp_path / first).write_text("data")
        with tarfile.open(tmp_path / "old.pth", "w", format=form) as archive:
            archive.add(tmp_path / first, first)
        assert message in run_ckpt("inspect", tmp_path / "old.pth", expect=1).stderr


@pytest.mark.slow
def test_a_large_file_streams_both_ways(tmp_path):
    """CKPT_LARGE_GB=5 takes it past the 4 GiB of plain zip."""
    count = int(float(os.environ.get("CKPT_LARGE_GB", 0.4)) * 1e9) // 4
    state = {"large": torch.empty(count).normal_(), "transposed": torch.randn(3000, 3000).T, "behind": MATRIX}
    torch.save(state, tmp_path / "a.pt")
    peaks = [peak_mib_of("import", tmp_path / "a.pt", tmp_path / "run", "--step", 1)]
    for name, load in [
        ("b.pt", lambda it: torch.load(it, mmap=True)["model"]),
        ("b.safetensors", safetensors.torch.load_file),
    ]:
        peaks.append(peak_mib_of("export", tmp_path / "run", "-o", tmp_path / name))
        peaks.append(peak_mib_of("diff", tmp_path / "a.pt", tmp_path / name))
        assert all(torch.equal(it, state[key]) for key, it in load(tmp_path / name).items())
        run_ckpt("verify", tmp_path / name)
        (tmp_path / name).unlink()
    print("peak MiB:", peaks)
    assert max(peaks) < 256
