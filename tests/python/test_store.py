import json
import pickle
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import torch
from support import HERE, assert_same, run_script, small_model, steps_in

import ckpt


def fill(directory, steps, **options):
    for step in steps:
        ckpt.save(directory, {"weights": torch.full((3,), float(step))}, step=step, loss=1 / step, **options)


def test_save_and_load_are_one_call_each(tmp_path):
    directory = tmp_path / "my rün"
    state = {"model": small_model().state_dict(), "note": "hi"}
    info = ckpt.save(
        directory, state, step=7, epoch=1, batch_index=2, loss=torch.tensor(0.5), metrics={"val": 2}
    )
    assert_same(ckpt.load(str(directory)), state)
    assert_same(ckpt.load(info.path), state)
    assert info == ckpt.Store(directory).find("latest")
    assert (info.step, info.epoch, info.batch_index, info.loss, info.metrics) == (7, 1, 2, 0.5, {"val": 2})
    assert abs(info.timestamp - datetime.now(UTC)) < timedelta(minutes=5)
    listed = json.loads(subprocess.check_output(["ckpt", "list", directory, "--json"]))
    assert [it["id"] for it in listed] == [info.id]


def test_a_part_loads_without_reading_the_rest(tmp_path):
    model = small_model().state_dict()
    info = ckpt.save(tmp_path, {"model": model, "optimizer": torch.randn(2_000_000)}, step=1)
    data = max(info.path.iterdir(), key=lambda it: it.stat().st_size)
    with data.open("r+b") as file:
        file.seek(info.bytes // 2)
        file.write(b"damage")
    assert_same(ckpt.load(tmp_path, only=["model"]), {"model": model})
    assert list(ckpt.load(tmp_path, only="model.3")["model"]) == ["3.weight", "3.bias"]
    with pytest.raises(ckpt.Error, match="optimizer") as damage:
        ckpt.load(tmp_path)
    assert damage.value.code == "damaged"
    assert [it.status for it in ckpt.Store(tmp_path).verify()] == ["damaged"]


@pytest.mark.parametrize(("steps", "stored"), [([1, 2, 3], None), ([1, 2, 3], 100), ([1], 100)])
def test_a_trainer_warns_if_its_policy_replaces_one_or_may_delete(tmp_path, caplog, steps, stored):
    fill(tmp_path, steps)
    ckpt.Store(tmp_path).set_policy(keep_last=stored)
    with ckpt.Manager(tmp_path, keep_last=2) as manager:
        manager.resume()
    assert "is now 2, to match the trainer's options" in caplog.text


def test_one_call_saves_follow_the_policy(tmp_path):
    fill(tmp_path, range(20, 140, 20), keep_last=2, major_every=60)
    assert steps_in(tmp_path) == [60, 100, 120]
    fill(tmp_path, [180], keep_last=1)
    fill(tmp_path, [190])
    assert steps_in(tmp_path) == [60, 120, 180, 190]
    assert ckpt.Store(tmp_path).policy() == {"keep_last": 1, "major_every": 60}
    with pytest.raises(ckpt.Error, match="roll back"):
        fill(tmp_path, [110])


def test_a_store_lists_prunes_and_rolls_back(tmp_path):
    fill(tmp_path, range(1, 7))
    store = ckpt.Store(tmp_path)
    store.pin(1)
    plan = store.prune(keep_last=3, dry_run=True)
    assert [it.checkpoint.step for it in plan.decisions if not it.keep] == [2, 3]
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert store.prune(keep_last=3).freed_bytes == plan.freed_bytes > 0
    assert [it.step for it in store.rollback(4).abandoned] == [5, 6]
    assert ckpt.load(tmp_path)["weights"][0] == 4
    assert [it.live for it in store.list(all=True)] == [True, True, False, False]
    assert store.undo_rollback().latest.step == 6
    assert not store.unpin(1).pinned
    store.record(5, accuracy=0.9)
    store.set_policy(best_metric="accuracy", best_mode="max", keep_within=timedelta(hours=2), max_bytes=1e9)
    assert ckpt.load(tmp_path, "best")["weights"][0] == 5
    assert store.set_policy(**store.policy() | {"max_bytes": None}) == store.policy()
    assert store.policy() == {"best_metric": "accuracy", "best_mode": "max", "keep_within": "2h"}


def test_an_open_checkpoint_is_not_pruned(tmp_path):
    fill(tmp_path, [1, 2])
    store = ckpt.Store(tmp_path)
    with store.open(1) as checkpoint:
        store.prune(keep_last=1)
        assert checkpoint.load()["weights"][0] == 1
    store.prune(keep_last=1)
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        (lambda run: ckpt.load(run / "nowhere"), "not_found", "nowhere"),
        (lambda run: ckpt.load(run, 99), "not_found", "99"),
        (lambda run: ckpt.load(run, only="weihgts"), "not_found", "no 'weihgts'; it has 'weights'"),
        (lambda run: ckpt.load("a\0b"), "invalid_argument", "null byte"),
        (lambda run: ckpt.Store(run).prune(keep_lsat=1), "invalid_argument", "keep_lsat"),
        (lambda run: ckpt.Store(run).prune(keep_last=-1), "invalid_argument", "keep_last"),
        (lambda run: ckpt.save(run, small_model(), step=3), "invalid_argument", "state_dict"),
        (lambda run: ckpt.save(run, {}, step=2.5), "invalid_argument", "whole"),
        (lambda run: ckpt.save(run, {}, step=-1), "invalid_argument", "negative"),
        (lambda run: ckpt.save(run, {}, step=3, loss=torch.ones(2)), "invalid_argument", "loss"),
        (lambda run: ckpt.save(run, {}, step=3, config=[torch.ones(2)]), "invalid_argument", "config.0"),
        (lambda run: ckpt.Manager(run, every="often"), "invalid_argument", "every"),
        (lambda run: ckpt.Manager(run, evry=3), "invalid_argument", "evry"),
        (lambda run: ckpt.Manager(run, health={"treshold": 1}), "invalid_argument", "memory_threshold"),
        (lambda run: ckpt.Manager(run).track(step=3), "invalid_argument", "dict"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, call, code, cause):
    fill(tmp_path, [1, 2])
    with pytest.raises(ckpt.Error, match=cause) as error:
        call(tmp_path)
    assert pickle.loads(pickle.dumps(error.value)).code == code
    assert steps_in(tmp_path) == [1, 2]


def test_runs_can_be_managed_without_pytorch(tmp_path):
    output, _ = run_script(
        """
        import sys
        sys.modules["torch"] = None
        import ckpt
        ckpt.save(sys.argv[1], {"seen": {1, 2}}, step=3)
        print(ckpt.load(sys.argv[1]), len(ckpt.Store(sys.argv[1]).list()), end=" ")
        print(ckpt.read_health().host.memory_total > 0)
        """,
        tmp_path,
    )
    assert output == "{'seen': {1, 2}} 1 True\n"


def test_the_extension_links_no_libtorch():
    libraries = subprocess.check_output(["ldd", ckpt._core.__file__], text=True)
    assert "libc.so" in libraries
    assert not any(name in libraries for name in ("libtorch", "libc10", "libcuda"))


@pytest.mark.skipif(not hasattr(torch, "bcomplex32"), reason="the fixture has every dtype of PyTorch 2.14")
def test_the_first_format_version_opens(tmp_path):
    store = ckpt.Store(shutil.copytree(HERE.parent / "fixtures" / "store_v1", tmp_path / "run"))
    assert all(ckpt.load(it.path) for it in store.list())
