import inspect
import os
import shutil
import signal

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from support import DEVICE, assert_same, run_script, small_model, steps_in, warnings_in
from torch.utils.data import DataLoader, TensorDataset

import ckpt
from ckpt.lightning import Checkpoints

pytestmark = pytest.mark.frameworks


class Regression(lightning.LightningModule):
    def __init__(self, at_batch_start=None):
        super().__init__()
        self.save_hyperparameters({"activation": torch.nn.ReLU})
        self.net = small_model()
        self.at_batch_start = at_batch_start
        self.seen, self.rows = [], []

    def training_step(self, batch, _index):
        if self.at_batch_start:
            self.at_batch_start(self.global_step)
        loss = self.net(batch[0]).square().mean()
        self.seen.append((self.current_epoch, self.global_step, loss.item()))
        self.rows += batch[0][:, 0].tolist()
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, _index):
        self.log("val_loss", (self.net(batch[0]) - 1).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.StepLR(optimizer, 3, 0.9), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.8)},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0), "monitor": "val_loss"},
        ]


def fit(directory, variant=None, at_batch_start=None, saving=None, **more):
    options = dict(VARIANTS.get(variant, {}), **more)
    module = Regression(at_batch_start)
    data = TensorDataset(torch.randn(20, 4))
    loader = options.pop("loader", DataLoader)(data, options.pop("batch_size", 4), shuffle=True)
    validation, ckpt_path = options.pop("validation", {}), options.pop("ckpt_path", None)
    extra = options.pop("callbacks", list)()
    if directory:
        extra.append(Checkpoints(directory, **(saving or {"every": 1})))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"max_epochs": 3, "enable_checkpointing": bool(directory)} | options
    trainer = lightning.Trainer(callbacks=extra, **{"accelerator": DEVICE, "devices": 1} | options)
    loading = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
    trainer.fit(module, loader, DataLoader(data, 10, **validation), ckpt_path=ckpt_path, **loading)
    return module, trainer


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


def stateful_callbacks():
    made = [callbacks.EarlyStopping("val_loss", patience=9)]
    if hasattr(callbacks, "WeightAveraging"):  # Lightning 2.4 lacks it.
        average = torch.optim.swa_utils.get_ema_avg_fn(0.5)
        made.append(callbacks.WeightAveraging(avg_fn=average, use_buffers=False))
    return made


VARIANTS = {
    "plain": {"enable_progress_bar": True},
    "accumulating": {"accumulate_grad_batches": 2, "precision": "bf16-mixed"},
    "validating often": {"val_check_interval": 2, "limit_train_batches": 4},
    "by steps": {"max_steps": 12, "max_epochs": -1},
    "reloading": {"reload_dataloaders_every_n_epochs": 1},
    "workers": {
        "loader": lambda *it, **options: DataLoader(*it, **options, num_workers=1, persistent_workers=True)
    },
    "validation workers": {
        "validation": {"num_workers": 1, "persistent_workers": True},
        "num_sanity_val_steps": 0,
    },
    "stateful loader": {"loader": stateful},
    "callbacks": {"callbacks": stateful_callbacks},
}


def outcome(module, trainer):
    states = [it.state_dict() for it in trainer.callbacks if not isinstance(it, Checkpoints)]
    return module.state_dict(), trainer.optimizers[0].state_dict(), trainer.global_step, states


@pytest.mark.parametrize("variant", VARIANTS)
def test_resumed_at_any_step_it_matches_a_run_without_us(tmp_path, caplog, variant):
    plain, plain_trainer = fit(None, variant)
    assert fit(tmp_path, variant)[0].seen == plain.seen
    assert steps_in(tmp_path) == list(range(1, plain_trainer.global_step + 1))
    for step in reversed(steps_in(tmp_path)[:-1]):
        ckpt.Store(tmp_path).rollback(step)
        module, trainer = fit(tmp_path, variant, saving={"every": 1000})
        assert module.seen == [it for it in plain.seen if it[1] >= step], step
        assert_same(outcome(module, trainer), outcome(plain, plain_trainer))
    assert warnings_in(caplog) == []


def test_on_an_empty_disk_it_resumes_from_its_mirror(tmp_path, caplog):
    run, saving = tmp_path / "run", {"every": 7, "mirror": tmp_path / "mirror"}
    unbroken = fit(run, saving=saving)
    shutil.rmtree(run)
    ckpt.Store(tmp_path / "mirror").rollback(7)
    resumed = fit(run, saving=saving)
    assert resumed[0].seen == unbroken[0].seen[7:]
    assert_same(outcome(*resumed), outcome(*unbroken))
    assert warnings_in(caplog) == []


def test_killed_and_resumed_it_matches_an_unbroken_run(tmp_path):
    run_script(
        """
        import os, sys, test_lightning
        test_lightning.fit(sys.argv[1], at_batch_start=lambda step: step == 8 and os.kill(os.getpid(), 9))
        """,
        tmp_path,
        expect=-signal.SIGKILL,
    )
    assert steps_in(tmp_path)[-1] in (7, 8)
    assert_same(outcome(*fit(tmp_path)), outcome(*fit(None)))


def test_a_signal_saves_and_exits_75(tmp_path):
    with pytest.raises(SystemExit) as stop:
        fit(
            tmp_path,
            at_batch_start=lambda step: step == 6 and os.kill(os.getpid(), signal.SIGTERM),
            saving={"every": 99},
        )
    assert stop.value.code == ckpt.EXIT_PREEMPTED
    assert [
        (it.step, it.kind, it.epoch, it.batch_index, it.samples) for it in ckpt.Store(tmp_path).list()
    ] == [(7, "emergency", 1, 2, 28)]
    assert_same(outcome(*fit(tmp_path)), outcome(*fit(None)))


def test_a_run_cut_short_by_max_steps_can_be_extended_and_a_finished_one_stays(tmp_path):
    fit(tmp_path, max_steps=7, saving={"every": 99})
    assert_same(outcome(*fit(tmp_path, saving={"every": 99})), outcome(*fit(None)))
    assert fit(tmp_path)[0].seen == []
    assert steps_in(tmp_path) == [7, 15]


def test_a_schedule_of_none_as_from_argparse_still_saves_each_epoch(tmp_path):
    fit(tmp_path, saving={"every": None, "every_seconds": None})
    assert steps_in(tmp_path) == [5, 10, 15]


def test_retention_ranks_by_a_logged_metric_and_replaces_lightnings_own(tmp_path):
    saving = {"keep_last": 1, "keep_best": 1, "best_metric": "val_loss", "best_mode": "max"}
    module, trainer = fit(tmp_path / "all", saving={"every_epochs": 1}, default_root_dir=tmp_path)
    every_epoch = ckpt.Store(tmp_path / "all").list()
    assert [(it.step, it.loss) for it in every_epoch] == [
        (step, module.seen[step - 1][2]) for step in (5, 10, 15)
    ]
    assert every_epoch[-1].metrics == {name: it.item() for name, it in trainer.callback_metrics.items()}
    fit(tmp_path / "best", saving=saving)
    assert steps_in(tmp_path / "best") == sorted(
        {15, max(every_epoch, key=lambda it: it.metrics["val_loss"]).step}
    )
    assert not list(tmp_path.rglob("*.ckpt"))


def test_the_health_guard_takes_a_snapshot(tmp_path):
    fit(tmp_path, saving={"health": {"memory_threshold": 1e-9}}, max_epochs=1)
    first = ckpt.Store(tmp_path).list()[0]
    assert (first.step, first.kind) == (1, "emergency")


def test_a_checkpoint_holds_no_score_of_an_earlier_validation(tmp_path):
    fit(tmp_path, saving={"every_epochs": 1}, check_val_every_n_epoch=1, limit_val_batches=1, max_epochs=1)
    assert set(ckpt.Store(tmp_path).find(5).metrics) == {"train_loss", "val_loss"}
    fit(tmp_path, saving={"every_epochs": 1}, check_val_every_n_epoch=3)
    assert [set(it.metrics) for it in ckpt.Store(tmp_path).list()[1:]] == [
        {"train_loss"},
        {"train_loss", "val_loss"},
    ]


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    options = {"callbacks": lambda: [callbacks.EarlyStopping("val_loss", 99, patience=1)], "max_epochs": 9}
    assert fit(tmp_path, **options)[1].global_step == 10
    assert fit(tmp_path, **options)[0].seen == []


@pytest.mark.parametrize("batch_size", [3, 7, 19])
def test_another_batch_size_repeats_and_skips_no_sample(tmp_path, batch_size):
    rows = fit(tmp_path, max_epochs=1)[0].rows
    ckpt.Store(tmp_path).rollback(2)
    assert fit(tmp_path, max_epochs=1, batch_size=batch_size)[0].rows == rows[8:]
    assert "val_loss" in ckpt.Store(tmp_path).find("latest").metrics


def test_a_run_moves_over_from_a_file_of_lightnings_own(tmp_path):
    own = callbacks.ModelCheckpoint(tmp_path, "own", every_n_train_steps=7)
    fit(None, callbacks=lambda: [own], enable_checkpointing=True, max_steps=7)
    moved, _ = fit(tmp_path / "run", ckpt_path=tmp_path / "own.ckpt")
    ckpt.Store(tmp_path / "run").rollback(8)
    assert fit(tmp_path / "run", ckpt_path=tmp_path / "own.ckpt")[0].rows == moved.rows[4:]


def test_with_only_the_model_it_still_knows_its_step(tmp_path):
    fit(tmp_path, max_steps=7)
    assert fit(tmp_path, saving={"every": 1, "resume": {"only": "model"}})[0].seen[0][1] == 7
