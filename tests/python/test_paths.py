"""At every entry, a URL is never a folder and ~ is home. A run saved into such a folder is still found."""

import os
import pwd
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from buckets import put_rclone_first
from support import ckpt_json, resume_tracked, run_ckpt, save_tracked, small_model, steps_in, warnings_in
from torch.distributed.checkpoint.api import CheckpointException

import ckpt
from ckpt._framework import FrameworkRun
from ckpt.dcp import StorageReader, StorageWriter

WEIGHTS = {"w": torch.ones(2)}


def train(directory):
    with ckpt.Manager(directory) as manager:
        manager.track(model=small_model())
        manager.resume()
        manager.save(ckpt.Progress(7))


WRITERS = {
    "Manager": train,
    "save": lambda path: ckpt.save(path, WEIGHTS, step=7),
    "StorageWriter": lambda path: dcp.save(WEIGHTS, storage_writer=StorageWriter(path, step=7)),
}
READERS = {
    "Store": lambda path: ckpt.Store(path).list(),
    "load": ckpt.load,
    "init_from": lambda path: resume_tracked("../tuned", {"init_from": path}, model=small_model()),
    "StorageReader": lambda path: dcp.load(
        {"model": small_model().state_dict()}, storage_reader=StorageReader(path)
    ),
}
OTHERS = {
    "checkpoint_id": lambda path: StorageWriter("../other").reset(path),
    "frameworks": lambda path: FrameworkRun(path, {}).cleanup.close(),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def no_rclone(tmp_path, monkeypatch):
    """Puts a program in rclone's place that reaches nothing, and fails with the path that it was given."""
    script = 'for it; do case $it in :*) echo "Failed to list: rclone got $it" >&2 ;; esac; done; exit 1'
    put_rclone_first(tmp_path / "bin", monkeypatch, script)


def names_in(directory="."):
    return sorted(it.name for it in Path(directory).iterdir())


def make_run(directory):
    save_tracked(Path(directory).absolute(), model=small_model())


def make_stray_run(given):
    Path(given).mkdir(parents=True)
    make_run(given)


@pytest.mark.parametrize("entry", WRITERS | READERS | OTHERS)
@pytest.mark.parametrize(
    ("url", "when_read"),
    [
        ("s3://bucket/run", "rclone got :s3:bucket/run"),
        (Path("s3://bucket/run"), "rclone got :s3:bucket/run"),
        ("{cwd}/s3:/bucket/run", "URL"),
        ("my+fs://bucket/run", "fs:// is not known"),
        ("cache::S3://BUCKET/RUN", "cache:// is not known"),
    ],
)
def test_a_url_is_read_as_a_mirror_or_refused(entry, url, when_read):
    with pytest.raises((ckpt.Error, CheckpointException), match=when_read if entry in READERS else "URL"):
        (WRITERS | READERS | OTHERS)[entry](type(url)(str(url).format(cwd=Path.cwd())))
    assert not names_in()


@pytest.mark.parametrize("command", ["list {}", "diff ../run {}", "import {} new"])
def test_the_command_reads_a_url_as_a_mirror(command):
    make_run("../run")
    outcome = run_ckpt(*command.format("gs://bucket/run").split(), expect=1)
    assert "rclone got :gcs:bucket/run" in outcome.stderr
    assert not names_in()


@pytest.mark.parametrize(
    "command",
    [
        "prune --recursive gs://bucket",
        "import ../run gs://bucket/run",
        "export ../run -o gs://bucket/a.pt",
        "report ../run -o gs://bucket/a.html",
        "health gs://bucket",
        "run gs://bucket/run -- true",
    ],
)
def test_the_command_refuses_a_url(command):
    make_run("../run")
    assert "is a URL" in run_ckpt(*command.split(), expect=2).stderr
    assert not names_in()


@pytest.mark.parametrize("entry", WRITERS)
def test_a_tilde_is_home_for_writing(entry, home, caplog):
    WRITERS[entry]("~/runs/x")
    assert steps_in(home / "runs/x") == [7]
    assert not names_in() and not warnings_in(caplog)


@pytest.mark.parametrize("entry", READERS | OTHERS)
def test_a_tilde_is_home_for_reading(entry, home, caplog):
    make_run(home / "x")
    (READERS | OTHERS)[entry](Path("~/x"))
    assert not names_in() and not warnings_in(caplog)


def test_health_reads_the_same_paths():
    assert ckpt.read_health("~").host.disk_free > 0
    with pytest.raises(ckpt.Error, match="URL"):
        ckpt.read_health("s3://bucket")


def test_a_tilde_is_home_for_the_command(home):
    make_run(home / "x")
    assert ckpt_json("export", "~/x", "-o", "~/a.pt")["path"] == str(home / "a.pt")
    for command in (
        "import ~/a.pt ~/x --step 2",
        "diff ~/a.pt ~/a.pt",
        "rollback ~/x 1",
        "report ~/x -o ~/a.html",
        "health ~",
        "run ~/y -- true",
    ):
        assert "exists and is used" not in run_ckpt(*command.split()).stderr
    assert [it["path"] for it in ckpt_json("prune", "--recursive", "~")] == [str(home / "x")]
    assert names_in(home) == ["a.html", "a.pt", "x", "y"] and not names_in()


def test_a_tilde_and_a_name_is_that_users_home(home):
    user = pwd.getpwuid(os.getuid())
    make_run(home / "x")
    assert steps_in(f"~{user.pw_name}/{os.path.relpath(home / 'x', os.path.realpath(user.pw_dir))}") == [1]


@pytest.mark.parametrize("name", ["~no such user/x", "a/~/x", "lr:3/x", "12:30:/x", "runs/lr:/x", "exp:"])
def test_other_odd_names_are_ordinary(name, caplog):
    ckpt.save(name, WEIGHTS, step=1)
    assert Path(name, "state.json").exists() and not warnings_in(caplog)


@pytest.mark.parametrize("given", ["~/x", "s3://bucket/run"])
@pytest.mark.parametrize("entry", WRITERS | READERS | OTHERS)
def test_a_run_in_such_a_folder_is_found_with_one_warning(entry, given, home, caplog):
    make_stray_run(given)
    (WRITERS | READERS | OTHERS)[entry](given)
    (warning,) = warnings_in(caplog)
    assert str(Path(given).absolute()) in warning and not names_in(home)
    assert steps_in(Path(given).absolute()) == ([1, 7] if entry in WRITERS else [1])


@pytest.mark.parametrize("given", ["~/x", "s3://bucket/run"])
def test_the_command_finds_a_run_in_such_a_folder(given):
    make_stray_run(given)
    for command in (f"import {given}/step-00000001 ../new", f"rollback {given} 1", f"run {given} -- true"):
        assert run_ckpt(*command.split()).stderr.count("exists and is used") == 1


def test_a_folder_of_logs_is_not_taken_for_a_run(home, caplog):
    for given in ("~/x", "s3://bucket/run"):
        Path(given).mkdir(parents=True)
        Path(given, "train.log").touch()
    with pytest.raises(ckpt.Error, match="URL"):
        ckpt.save("s3://bucket/run", WEIGHTS, step=1)
    ckpt.save("~/x", WEIGHTS, step=1)
    assert steps_in("~/x") == steps_in(home / "x") == [1] and not warnings_in(caplog)
