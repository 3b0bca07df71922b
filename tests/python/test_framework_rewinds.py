"""Under Lightning and Hugging Face, the next start makes the rewind."""

import contextlib
import sys

import lightning
import pytest
import torch
import transformers
from loops import network
from rewinding import Numbered
from scripted import alerts_of, finish, supervised
from support import HERE, assert_same, warnings_in
from torch.utils.data import DataLoader, IterableDataset

import ckpt
import ckpt.huggingface
from ckpt.lightning import Checkpoints

pytestmark = pytest.mark.frameworks


class Rows(Numbered):
    def __getitem__(self, index):
        return dict(zip(("numbers", "rows"), super().__getitem__(index), strict=True))


class RowStream(IterableDataset):
    def __init__(self, size):
        self.rows = Rows(size)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Poisoned(torch.nn.Module):
    """Its loss is NaN at the batch `poison` of the first epoch. Its buffers note the batches it trains on."""

    def __init__(self, poison):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.poison = network(), poison
        self.register_buffer("seen", torch.full((1000,), -1))

    def batches(self):
        return self.seen[self.seen >= 0].tolist()

    def forward(self, numbers, rows):
        count, batch = len(self.batches()), int(numbers[0]) // 2
        self.seen[count] = batch
        inputs = rows[:, :4] * (torch.nan if batch == count == self.poison else 1)
        return {"loss": torch.nn.functional.mse_loss(self.net(inputs), rows[:, 4:])}


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.001)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def with_lightning(run, model, data, accumulation, epochs=None, steps=-1):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[Checkpoints(run, every=5, rewind=True)],
        max_epochs=epochs,
        max_steps=steps,
        accumulate_grad_batches=accumulation,
        **quiet,
    )
    trainer.fit(Module(model), DataLoader(data, 2))
    assert steps > 0 or trainer.lr_scheduler_configs[0].scheduler.last_epoch == epochs


def with_trainer(run, model, data, accumulation, epochs=1, steps=-1):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

    arguments = transformers.TrainingArguments(
        f"{run}.output",
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=epochs,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = InOrder(model, arguments, train_dataset=data)
    ckpt.huggingface.attach(trainer, run, every=5, rewind=True).train()
    assert trainer.state.global_step == steps or trainer.state.epoch == epochs


# Each has the data, the batches in an epoch, the poisoned batch, the accumulation, and the run's length.
CASES = {
    "in one epoch": (Rows, 120, 40, 1, {"epochs": 2}),
    "over two epochs": (Rows, 120, 115, 1, {"steps": 230}),
    "accumulating": (Rows, 130, 70, 2, {"epochs": 2}),
    "stream": (RowStream, 400, 40, 1, {"steps": 150}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fit", [with_lightning, with_trainer])
def test_the_next_start_rewinds_and_later_resumes_are_exact(tmp_path, fit, case, caplog):
    kind, length, poison, accumulation, end = CASES[case]

    def start():
        model = Poisoned(poison)
        fit(tmp_path / "run", model, kind(2 * length), accumulation, **end)
        return model

    with pytest.raises(SystemExit) as stopped:
        start()
    assert stopped.value.code == ckpt.EXIT_PREEMPTED
    healed = start()
    first = poison - 10 * accumulation
    kept = [
        it % length for it in range(end.get("epochs", 9) * length) if not 0 <= it - first < 31 * accumulation
    ]
    assert healed.batches() == kept[: end.get("steps")]
    for step in (first // accumulation + 5, first // accumulation, first // accumulation - 5):
        store = ckpt.Store(tmp_path / "run")
        store.rollback(next(it.id for it in store.list() if it.step == step))
        assert_same(start().state_dict(), healed.state_dict())
    # Lightning warns at any resume of a stream without a state.
    assert [it for it in warnings_in(caplog) if "bit for bit" in it and "no tracked state" not in it] == []


@pytest.mark.parametrize("fit", [with_lightning, with_trainer])
def test_a_window_may_take_whole_epochs(tmp_path, fit):
    for _ in range(2):
        model = Poisoned(None)
        model.net.register_forward_hook(lambda *call, model=model: call[2] * poison_at_step_60(model))
        with contextlib.suppress(SystemExit):
            fit(tmp_path / "run", model, Rows(16), 1, epochs=20)
    assert model.batches() == [it % 8 for it in range(160) if not 49 <= it < 80]


def poison_at_step_60(model):
    return torch.nan if model.batches()[59:] == [3] else 1


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["with_lightning", "with_trainer"])
def test_ckpt_run_starts_the_trainer_again(tmp_path, fit):
    run = tmp_path / "run"
    finish(supervised(run, [], [sys.executable, HERE / "test_framework_rewinds.py", fit, run]))
    assert [name for name, _ in alerts_of(run)] == ["spike", "diverged", "rewound"]
    assert ckpt.Store(run).find("latest").step == 240 - 31


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], Poisoned(40), Rows(240), 1, epochs=2)
