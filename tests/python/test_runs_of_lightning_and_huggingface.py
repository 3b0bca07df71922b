"""Folders that the real frameworks wrote, managed in place."""

import os
import shutil
import time

import accelerate
import pytest
import test_huggingface
import test_lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from support import assert_same, ckpt_json, resume_tracked, run_ckpt

import ckpt

pytestmark = pytest.mark.frameworks


def names_in(folder):
    return sorted(it.name for it in folder.iterdir() if not it.name.startswith("."))


def fit_with_files(folder, save_last, **options):
    files = ModelCheckpoint(
        folder,
        "{epoch}-{step}-{val_loss:.4f}",
        save_top_k=-1,
        save_last=save_last,
        enable_version_counter=False,
    )
    return test_lightning.fit(None, callbacks=lambda: [files], enable_checkpointing=True, **options)


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_lightning_folder_is_rolled_back_for_its_own_resume(tmp_path, save_last):
    fit_with_files(tmp_path, save_last)
    before = {it: (tmp_path / it).read_bytes() for it in names_in(tmp_path)}
    listed = ckpt_json("list", tmp_path)
    assert [(it["step"], list(it["metrics"])) for it in listed] == [
        (step, ["val_loss"]) for step in (5, 10, 15)
    ]
    assert [it["step"] for it in ckpt_json("rollback", tmp_path, 5)["abandoned"]] == [10, 15]
    assert fit_with_files(tmp_path, save_last, ckpt_path="last", max_epochs=2)[0].seen[0][:2] == (1, 5)
    undone = ckpt_json("rollback", tmp_path, "--undo")
    assert (undone["latest"]["step"], [it["step"] for it in undone["abandoned"]]) == (15, [10])
    assert {it: (tmp_path / it).read_bytes() for it in names_in(tmp_path)} == before


def test_a_lightning_folder_keeps_last_and_link_targets_and_imports(tmp_path):
    folder = tmp_path / "checkpoints"
    module, trainer = fit_with_files(folder, True, max_epochs=4)
    first, _, _, newest, last = names_in(folder)
    (folder / "best.ckpt").symlink_to(first)
    run_ckpt("prune", folder, "--keep-last", 1)
    assert names_in(folder) == ["best.ckpt", first, newest, last]

    run_ckpt("import", folder / last, tmp_path / "run")
    other = test_lightning.Regression()
    [optimizer], _ = other.configure_optimizers()
    assert resume_tracked(tmp_path / "run", model=other, optimizer=optimizer) == ckpt.Progress(20, 4, 0)
    assert_same(other.state_dict(), module.state_dict())
    assert_same(optimizer.state_dict()["state"], trainer.optimizers[0].state_dict()["state"])


def test_the_best_that_lightning_names_is_kept(tmp_path):
    files = ModelCheckpoint(tmp_path, monitor="val_loss", save_top_k=3)
    test_lightning.fit(None, callbacks=lambda: [files], enable_checkpointing=True)
    scores = {it["path"]: it["metrics"]["val_loss"] for it in ckpt_json("list", tmp_path)}
    assert scores == {path: it.item() for path, it in files.best_k_models.items()}
    run_ckpt("prune", tmp_path, "--keep-last", 1)
    assert {it["path"] for it in ckpt_json("list", tmp_path)} == {files.best_model_path, max(scores)}


def test_the_best_by_each_of_lightnings_callbacks_is_kept(tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path, f"{mode}-{{epoch}}", "val_loss", mode=mode, save_top_k=-1)
        for mode in ("min", "max")
    ]
    test_lightning.fit(None, callbacks=lambda: list(callbacks), enable_checkpointing=True)
    run_ckpt("prune", tmp_path, "--keep-last", 1)
    kept = {it["path"] for it in ckpt_json("list", tmp_path)}
    assert kept >= {it.best_model_path for it in callbacks} | {max(it.best_k_models) for it in callbacks}
    assert len(kept) < 6


def test_a_second_shorter_lightning_run_keeps_its_newest(tmp_path):
    def fit(every, epochs):
        files = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=every)
        test_lightning.fit(None, callbacks=lambda: [files], enable_checkpointing=True, max_epochs=epochs)

    fit(every=5, epochs=3)
    for step in (5, 10, 15):
        os.utime(tmp_path / f"step={step}.ckpt", (time.time() - 7 * 86400 + step,) * 2)
    fit(every=2, epochs=1)
    assert "later run" in run_ckpt("prune", tmp_path, "--keep-last", 1).stderr
    assert names_in(tmp_path) == ["step=15.ckpt", "step=4.ckpt"]


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_the_parts_of_one_accelerate_checkpoint_stay(tmp_path, safe_serialization):
    accelerator = accelerate.Accelerator()
    for _ in range(4):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.save_state(tmp_path, safe_serialization=safe_serialization)
    before = names_in(tmp_path)
    assert "optimizer_3.bin" in [it["id"] for it in ckpt_json("list", tmp_path)]
    assert "may count parts" in run_ckpt("prune", tmp_path, "--keep-last", 1).stderr
    assert names_in(tmp_path) == before
    accelerator.load_state(tmp_path)


SAVING = {
    "save_strategy": "steps",
    "save_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "logging_steps": 3,
}
SAVING |= {"metric_for_best_model": "loss", "greater_is_better": True}


def test_a_trainers_folder_is_listed_pruned_and_rolled_back(tmp_path):
    trainer = test_huggingface.train(tmp_path, **SAVING)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-3")
    shutil.copytree(
        tmp_path / "checkpoint-15", tmp_path / "checkpoint-100", ignore=shutil.ignore_patterns("trainer_*")
    )
    (tmp_path / "checkpoint-6" / "model-merged.safetensors").write_text("mine")
    listed = ckpt_json("list", tmp_path)
    assert [it["step"] for it in listed] == [3, 6, 9, 12, 15]
    assert listed[0]["metrics"]["eval_loss"] == trainer.state.best_metric and listed[0]["loss"] > 0
    assert ckpt_json("inspect", tmp_path, "best")["step"] == 3

    run_ckpt("prune", tmp_path)
    assert len(ckpt_json("list", tmp_path, "--all")) == 6
    assert "checkpoint-6 also holds" in run_ckpt("prune", tmp_path, "--keep-last", 2).stderr
    assert names_in(tmp_path) == [f"checkpoint-{it}" for it in (100, 12, 15, 3, 6)]
    assert names_in(tmp_path / "checkpoint-6") == ["model-merged.safetensors"]

    assert "being written" in run_ckpt("rollback", tmp_path, 12, expect=4).stderr
    shutil.rmtree(tmp_path / "checkpoint-100")
    run_ckpt("rollback", tmp_path / "checkpoint-12")
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path).endswith("checkpoint-12")
    run_ckpt("rollback", tmp_path, "--undo")
    assert transformers.trainer_utils.get_last_checkpoint(tmp_path).endswith("checkpoint-15")
    (tmp_path / "checkpoint-15" / "optimizer.pt").unlink()
    run_ckpt("prune", tmp_path, "--keep-last", 1)
    assert [it["step"] for it in ckpt_json("verify", tmp_path) if it["status"] == "ok"] == [3, 12, 15]


def test_a_second_shorter_trainer_run_keeps_its_newest_and_its_best(tmp_path):
    test_huggingface.train(tmp_path, save_strategy="steps", save_steps=5)
    trainer = test_huggingface.train(tmp_path, **SAVING | {"max_steps": 9})
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-3")
    assert "later run" in run_ckpt("prune", tmp_path, "--keep-last", 1).stderr
    assert [it["step"] for it in ckpt_json("list", tmp_path)] == [3, 9, 15]


def test_a_trainer_goes_on_from_its_imported_folder(tmp_path):
    test_huggingface.train(tmp_path / "own", **SAVING)
    run_ckpt("import", tmp_path / "own" / "checkpoint-6", tmp_path / "run")
    resumed = test_huggingface.train(tmp_path / "new", tmp_path / "run")
    assert resumed.steps_trained == list(range(6, 15))
    assert {it["step"].item() for it in resumed.optimizer.state_dict()["state"].values()} == {15}


def test_shards_are_read_and_from_pretrained_opens_an_export(tmp_path):
    model = test_huggingface.train(tmp_path / "output", max_steps=1).model.cpu()
    model.save_pretrained(tmp_path / "model", max_shard_size="5KB")
    shards = sorted((tmp_path / "model").glob("*.safetensors"))
    assert len(shards) > 2
    run_ckpt("diff", tmp_path / "model", tmp_path / "model" / "model.safetensors.index.json")
    run_ckpt("import", tmp_path / "model", tmp_path / "run", "--step", 0)
    other = transformers.GPT2LMHeadModel(model.config)
    with ckpt.Manager(tmp_path / "run") as manager:
        manager.track(model=other, optimizer=torch.optim.AdamW(other.parameters()))
        manager.resume(skip="optimizer")
        manager.save(ckpt.Progress(1))
    assert_same(other.state_dict(), model.state_dict())

    model.config.save_pretrained(tmp_path / "export")
    run_ckpt(
        "export",
        tmp_path / "run",
        "-o",
        tmp_path / "export/model.safetensors",
        "--only",
        "model",
        "--dtype",
        "bf16",
    )
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(
        tmp_path / "export", dtype=torch.bfloat16, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())
    shards[1].unlink()
    assert f"{shards[1].name} is missing" in run_ckpt("inspect", tmp_path / "model", expect=3).stderr
