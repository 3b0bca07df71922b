"""Other tools' files, written by the tools themselves."""

import argparse
import io
import itertools
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import HERE, assert_same, ckpt_json, run_ckpt, small_model, warnings_in
from values import ARRAYS, MATRIX, PLAIN, TENSORS

import ckpt

SAMPLES = Path(os.environ.get("CKPT_SAMPLES", HERE.parents[2] / "shared" / "samples"))
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="set CKPT_SAMPLES to the public sample files")


@needs_samples
def test_gopickles_samples():
    paths = sorted(SAMPLES.glob("gopickle/*.pt"))
    assert len(paths) == 100
    for path in paths:
        dtype = getattr(torch, path.name.split("_")[1])
        values = {torch.uint8: [1, 10, 100, 255], torch.bool: [True, False, True, False]}.get(
            dtype, [1, -2, 3, -4]
        )
        expected = torch.tensor([1.2, -3.4, 5.6, -7.8] if dtype.is_floating_point else values, dtype=dtype)
        assert_same(ckpt.load(path), {"value": expected}, path.name)
        assert ckpt.Store(path).verify()[0].status == "ok"


@needs_samples
def test_candles_samples():
    expected = {"test": torch.arange(1, 9).view(2, 4)}
    assert_same(ckpt.load(SAMPLES / "candle/test.pt"), expected)
    assert_same(ckpt.load(SAMPLES / "candle/test_with_key.pt"), {"model_state_dict": expected})
    loaded = ckpt.load(SAMPLES / "candle/fortran_tensor_3d.pth")
    assert_same(loaded, {"tensor_fortran": torch.arange(1, 25).view(2, 3, 4)})


@pytest.mark.parametrize(("protocol", "is_zip"), itertools.product(range(1, 6), [True, False]))
def test_torch_save_in_every_form(tmp_path, caplog, protocol, is_zip):
    unusual = ("Tagged", "datetime64", "str_")
    values = [it for it in PLAIN + TENSORS if type(it).__name__ not in unusual]
    values += [it for it in ARRAYS if not it.dtype.names]
    shared = torch.arange(100.0)
    values += [shared[10:40].view(5, 6), shared[3::7], torch.nn.Parameter(shared)]
    path = tmp_path / "no extension"
    torch.save({"values": values}, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    for loaded, value in zip(ckpt.load(path)["values"], values, strict=True):
        assert_same(loaded, value, repr(value))
    assert warnings_in(caplog) == []


def every_dtype():
    for dtype in sorted({it for it in vars(torch).values() if isinstance(it, torch.dtype)}, key=str):
        if not str(dtype).startswith("torch.q"):
            high = 2 if dtype == torch.bool else 100
            yield str(dtype), torch.randint(high, (3, 16), dtype=torch.uint8).view(dtype)


def raw(tensors):
    return {name: (it.dtype, it.shape, it.view(torch.uint8)) for name, it in sorted(tensors.items())}


def takes(save, tensor):
    try:
        save({"it": tensor})
    except (KeyError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError):
        return False
    return True


def test_every_dtype_of_torch_save_and_back(tmp_path):
    tensors = {name: it for name, it in every_dtype() if takes(lambda it: torch.save(it, io.BytesIO()), it)}
    assert len(tensors) >= 25
    torch.save(tensors, tmp_path / "a.pt")
    assert_same(raw(ckpt.load(tmp_path / "a.pt")), raw(tensors))
    run_ckpt("export", tmp_path / "a.pt", "-o", tmp_path / "b.pt")
    assert_same(raw(torch.load(tmp_path / "b.pt")["model"]), raw(tensors))


def test_every_dtype_of_safetensors_and_back(tmp_path):
    tensors = {name: it for name, it in every_dtype() if takes(safetensors.torch.save, it)}
    assert len(tensors) >= 18
    safetensors.torch.save_file(tensors, tmp_path / "a.bin", {"author": "é"})
    assert_same(raw(ckpt.load(tmp_path / "a.bin")), raw(tensors))
    run_ckpt("export", tmp_path / "a.bin", "-o", tmp_path / "b.safetensors")
    assert_same(raw(safetensors.torch.load_file(tmp_path / "b.safetensors")), raw(tensors))
    assert safetensors.safe_open(tmp_path / "b.safetensors", "pt").metadata() == {
        "author": "é",
        "format": "pt",
    }


def test_large_strided_tensors_and_a_recompressed_archive(tmp_path):
    state = {
        "wide": torch.randn(2100, 2300).T,
        "thin": torch.randn(3000, 3000)[:, 7],
        "tied": MATRIX,
        "too": MATRIX,
    }
    torch.save(state, tmp_path / "a.pt")
    assert_same(loaded := ckpt.load(tmp_path / "a.pt"), state)
    assert loaded["tied"] is loaded["too"]
    small = {"a": torch.arange(100_000).view(100, -1).T, "b": MATRIX}
    torch.save(small, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as plain,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_same(ckpt.load(tmp_path / "b.pt"), small)
    run_ckpt("verify", tmp_path / "b.pt")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_unknown_class_is_a_placeholder_and_nothing_runs(tmp_path, caplog):
    loop = []
    loop.append(loop)
    state = {"args": argparse.Namespace(lr=0.1, mean=MATRIX), "trap": Trap(tmp_path / "ran"), "loop": loop}
    torch.save(state | {"weights": MATRIX}, tmp_path / "a.pt")
    loaded = ckpt.load(tmp_path / "a.pt")
    assert_same(loaded["weights"], MATRIX)
    assert_same(loaded["args"].value, {"class": "argparse.Namespace", "state": {"lr": 0.1, "mean": MATRIX}})
    assert loaded["loop"] == [ckpt.Tagged("pickle.cycle", None)]
    assert ["argparse.Namespace, posix.mkdir" in it for it in warnings_in(caplog)] == [True]
    assert not (tmp_path / "ran").exists()


def test_inspect_shows_a_files_tensors_and_what_it_knows(tmp_path):
    torch.save({"epoch": 3, "loss": torch.tensor(0.5), "model": {"w": MATRIX}}, tmp_path / "best.pt")
    found = ckpt_json("inspect", tmp_path / "best.pt", "--stats")
    assert [found[it] for it in ("format", "step", "epoch", "loss")] == ["torch.save", None, 3, 0.5]
    assert [(it["name"], it["min"], it["max"]) for it in found["tensors"]] == [
        ("loss", 0.5, 0.5),
        ("model.w", -3, 5),
    ]
    assert "step -, epoch 3" in run_ckpt("inspect", tmp_path / "best.pt").stdout


def test_verify_and_import_check_the_crcs(tmp_path):
    torch.save({"weights": torch.randn(10_000)}, path := tmp_path / "a.pt")
    run_ckpt("verify", path)
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(b"damage")
    assert "data/0 does not match its CRC" in run_ckpt("verify", path, expect=3).stdout
    assert "CRC" in run_ckpt("import", path, tmp_path / "run", "--step", 1, expect=3).stderr
    assert "CRC" in run_ckpt("export", path, "-o", tmp_path / "b.safetensors", expect=3).stderr
    assert list(tmp_path.iterdir()) == [path]


SAVERS = {
    "zip": torch.save,
    "older": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("form", SAVERS)
def test_a_file_cut_anywhere_is_called_truncated(tmp_path, form):
    SAVERS[form](small_model().cpu().state_dict(), path := tmp_path / "a.pt")
    for size in range(path.stat().st_size - 1, 0, -7):
        os.truncate(path, size)
        with pytest.raises(ckpt.Error, match="truncated") as error:
            ckpt.load(path)
        assert error.value.code == "damaged"


@pytest.mark.parametrize(
    ("content", "cause", "code"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull", 1),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><title>404</title></html>", "an HTML page", 1),
        (b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>", "an XML page", 1),
        (b'{"error":"Invalid username or password."}', "JSON text", 1),
        (b"Entry not found", 'text, which begins "Entry not found"', 1),
        (pickle.dumps({"a": list(range(99))}), "a plain pickle", 1),
        (bytes(4096), "zeros", 1),
        (b"", "empty", 3),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_something_else_saved_as_pt_is_named(tmp_path, content, cause, code):
    (path := tmp_path / "model.pt").write_bytes(content)
    for command in (["inspect", path], ["import", path, tmp_path / "run"], ["diff", path, path]):
        [line] = run_ckpt(*command, expect=code).stderr.splitlines()
        assert cause in line and "model.pt" in line
    assert cause in run_ckpt("verify", path, expect=code).stdout
    assert list(tmp_path.iterdir()) == [path]
