import os
import shutil
import signal

import pytest
import torch
import transformers
from support import assert_same, run_script, steps_in, warnings_in

import ckpt
import ckpt.huggingface

pytestmark = pytest.mark.frameworks


class Watcher(transformers.TrainerCallback):
    def __init__(self, at_step_begin):
        self.at_step_begin = at_step_begin
        self.steps = []

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if self.at_step_begin:
            self.at_step_begin(state.global_step)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def train(output, directory=None, saving=None, at_step_begin=None, collator=None, callbacks=(), **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (20, 8))]
    dataset = options.pop("dataset", list)(rows)
    kind, resume_from = options.pop("kind", transformers.Trainer), options.pop("resume_from", None)
    model = options.pop("model", lambda: transformers.GPT2LMHeadModel(config))()
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "warmup_steps": 2,
    }
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    watcher = Watcher(at_step_begin)
    trainer = kind(
        model,
        transformers.TrainingArguments(str(output), **(defaults | quiet | options)),
        collator,
        train_dataset=dataset,
        eval_dataset=rows[:8],
        callbacks=[watcher, *callbacks],
    )
    if directory:
        ckpt.huggingface.attach(trainer, directory, **(saving or {"every": 1}))
    trainer.train(resume_from and str(resume_from))
    trainer.steps_trained = watcher.steps
    return trainer


def outcome(trainer):
    states = (trainer.model, trainer.optimizer, trainer.lr_scheduler)
    return [it.state_dict() for it in states], trainer.state.global_step, trainer.state.best_metric


VARIANTS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"},
    "by steps": {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 3, "lr_scheduler_type": "cosine"},
    "stream": {"dataset": Stream, "max_steps": 12},
    "accumulating stream": {"dataset": Stream, "max_steps": 7, "gradient_accumulation_steps": 2},
    "by length": {"group_by_length": True}
    if transformers.__version__.startswith("4.")
    else {"train_sampling_strategy": "group_by_length"},
    "plateau": {
        "eval_strategy": "epoch",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "mode": "max"},
        "optim": "adamw_torch",
    },
}


@pytest.mark.parametrize(
    "variant", [pytest.param(it, marks=() if it == "plain" else pytest.mark.slow) for it in VARIANTS]
)
def test_resumed_at_any_step_it_matches_a_run_without_us(tmp_path, caplog, variant):
    options, run = VARIANTS[variant], tmp_path / "run"
    plain = train(tmp_path, **options)
    assert_same(outcome(train(tmp_path, run, **options)), outcome(plain))
    assert steps_in(run) == list(range(1, plain.state.global_step + 1))
    for step in reversed(steps_in(run)):
        ckpt.Store(run).rollback(step)
        resumed = train(tmp_path, run, {"every": 1000}, **options)
        assert resumed.steps_trained == [it for it in plain.steps_trained if it >= step]
        assert_same(outcome(resumed), outcome(plain), f"from step {step}")
    assert warnings_in(caplog) == []


def test_on_an_empty_disk_it_resumes_from_its_mirror(tmp_path, caplog):
    run, saving = tmp_path / "run", {"every": 7, "mirror": tmp_path / "mirror"}
    unbroken = train(tmp_path, run, saving)
    shutil.rmtree(run)
    ckpt.Store(tmp_path / "mirror").rollback(7)
    resumed = train(tmp_path, run, saving)
    assert resumed.steps_trained == unbroken.steps_trained[7:]
    assert_same(outcome(resumed), outcome(unbroken))
    assert warnings_in(caplog) == []


def test_killed_and_resumed_it_matches_an_unbroken_run(tmp_path):
    run_script(
        """
        import os, sys
        from test_huggingface import train
        train(*sys.argv[1:], at_step_begin=lambda step: step == 8 and os.kill(os.getpid(), 9))
        """,
        tmp_path,
        tmp_path / "run",
        expect=-signal.SIGKILL,
    )
    assert steps_in(tmp_path / "run")[-1] in (7, 8)
    assert_same(outcome(train(tmp_path, tmp_path / "run")), outcome(train(tmp_path)))


def test_a_signal_saves_and_exits_75(tmp_path):
    run = tmp_path / "run"
    with pytest.raises(SystemExit) as stop:
        train(tmp_path, run, {"every": 99}, lambda step: step == 6 and os.kill(os.getpid(), signal.SIGTERM))
    assert stop.value.code == ckpt.EXIT_PREEMPTED
    [saved] = ckpt.Store(run).list()
    assert (saved.step, saved.kind, saved.epoch, saved.batch_index, saved.samples) == (
        7,
        "emergency",
        1,
        2,
        28,
    )
    assert 0 < saved.loss < 5
    assert_same(outcome(train(tmp_path, run)), outcome(train(tmp_path)))


def test_retention_early_stopping_and_the_best_model_work_together(tmp_path):
    run = tmp_path / "run"
    saving = {"every": 99, "keep_last": 2, "keep_best": 1, "best_metric": "eval_loss", "best_mode": "max"}
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}

    def train_until_it_stops():
        return train(tmp_path, run, saving, callbacks=[transformers.EarlyStoppingCallback(3)], **options)

    trainer = train_until_it_stops()
    assert steps_in(run) == [5, 15, 20]
    assert_same(ckpt.load(run, "best")["model"], trainer.model.state_dict())
    assert not torch.equal(ckpt.load(run)["model"]["lm_head.weight"], trainer.model.lm_head.weight.cpu())
    ckpt.Store(run).rollback(15)
    assert train_until_it_stops().steps_trained == [15, 16, 17, 18, 19]
    assert train_until_it_stops().steps_trained == []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_draws_at_random_is_reported(tmp_path, caplog, workers):
    def collate(rows):
        return transformers.default_data_collator(rows) | {"labels": torch.randint(32, (len(rows), 8))}

    train(tmp_path, tmp_path / "run", collator=collate, dataloader_num_workers=workers)
    ckpt.Store(tmp_path / "run").rollback(6)
    train(tmp_path, tmp_path / "run", collator=collate, dataloader_num_workers=workers)
    assert ["collator" in it for it in warnings_in(caplog)] == [True]


@pytest.mark.parametrize(("batch_size", "end"), [(2, {}), (6, {}), (2, {"max_steps": 15})])
def test_another_batch_size_keeps_the_place_in_the_data(tmp_path, caplog, batch_size, end):
    def rows_trained(**options):
        seen = []

        def collate(rows):
            seen.extend(it["input_ids"].tolist() for it in rows)
            return transformers.default_data_collator(rows)

        trainer = train(tmp_path, tmp_path / "run", collator=collate, **end, **options)
        return seen, trainer

    rows, _ = rows_trained()
    ckpt.Store(tmp_path / "run").rollback(13)
    rest, trainer = rows_trained(per_device_train_batch_size=batch_size)
    # The loader reads one batch ahead of the last one that is trained.
    assert rest == (rows[52:58] if end else rows[52:])
    assert trainer.state.global_step == trainer.state.max_steps
    assert [it.endswith(f"end at step {trainer.state.max_steps}") for it in warnings_in(caplog)] == [True]
    ckpt.Store(tmp_path / "run").rollback(14)
    assert_same(outcome(rows_trained(per_device_train_batch_size=batch_size)[1]), outcome(trainer))
    assert len(warnings_in(caplog)) == 1


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the Trainer refuses to load its own folder there")
def test_a_run_moves_over_from_a_folder_of_the_trainers_own(tmp_path):
    own = train(tmp_path, save_strategy="steps", save_steps=7)
    moved = train(tmp_path, tmp_path / "run", resume_from=tmp_path / "checkpoint-7")
    assert_same(outcome(moved), outcome(own))
    ckpt.Store(tmp_path / "run").rollback(9)
    resumed = train(tmp_path, tmp_path / "run", resume_from=tmp_path / "checkpoint-7")
    assert resumed.steps_trained[0] == 9
    assert_same(outcome(resumed), outcome(own))


def test_a_subclass_may_make_its_own_optimizer(tmp_path):
    class Own(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = torch.optim.RMSprop(self.model.parameters(), 0.01)
            return self.optimizer

    unbroken = train(tmp_path, tmp_path / "run", kind=Own, max_steps=4)
    ckpt.Store(tmp_path / "run").rollback(2)
    assert_same(outcome(train(tmp_path, tmp_path / "run", kind=Own, max_steps=4)), outcome(unbroken))


def test_the_health_guard_takes_a_snapshot(tmp_path):
    train(tmp_path, tmp_path / "run", {"health": {"memory_threshold": 1e-9}}, max_steps=3)
    first = ckpt.Store(tmp_path / "run").list()[0]
    assert (first.step, first.kind) == (1, "emergency")
