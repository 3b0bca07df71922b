"""The adapters go on from checkpoints that `ckpt import` made of the frameworks' own."""

import pytest
import test_huggingface
import test_lightning
import torch
import transformers
from lightning.pytorch import callbacks
from support import assert_same, resume_tracked, run_ckpt, steps_in, warnings_in

import ckpt

pytestmark = pytest.mark.frameworks
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="Transformers 4 saves every model as it is"
)


class Counter(callbacks.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_start(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


# Lightning's counters are in another state in each of the hooks that it saves from.
@pytest.mark.parametrize(
    ("when", "stop", "step"),
    [
        pytest.param({}, {"max_epochs": 1}, 5, id="after an epoch"),
        pytest.param({"save_on_train_epoch_end": False}, {"max_epochs": 2}, 10, id="after a validation"),
        pytest.param({"every_n_train_steps": 7}, {"max_steps": 7}, 7, id="within an epoch"),
        pytest.param({"every_n_train_steps": 5}, {"max_steps": 5}, 5, id="at an epoch's last batch"),
    ],
)
def test_lightning_goes_on_from_an_imported_file(tmp_path, caplog, when, stop, step):
    run, own = tmp_path / "run", callbacks.ModelCheckpoint(tmp_path, save_last=True, **when)
    _, first = test_lightning.fit(None, callbacks=lambda: [own, Counter()], enable_checkpointing=True, **stop)
    run_ckpt("import", tmp_path / "last.ckpt", run)
    saved, counter, starts = torch.load(tmp_path / "last.ckpt", weights_only=False), Counter(), []

    class Start(callbacks.Callback):
        def on_train_start(self, trainer, module):
            assert_same(module.state_dict(), saved["state_dict"])
            assert_same(trainer.optimizers[0].state_dict()["state"], saved["optimizer_states"][0]["state"])
            assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == step
            starts.append(trainer.global_step)

    module, trainer = test_lightning.fit(run, callbacks=lambda: [counter, Start()])
    assert starts == [first.global_step] == [step]
    assert [it[:2] for it in module.seen] == [(it // 5, it) for it in range(step, 15)]
    assert counter.batches == trainer.fit_loop.epoch_loop._batches_that_stepped == 15
    assert steps_in(run) == list(range(step, 16))
    assert warnings_in(caplog) and all("bit for bit" in it for it in warnings_in(caplog))

    caplog.clear()
    ckpt.Store(run).rollback(step + 1)
    resumed = test_lightning.fit(run, callbacks=lambda: [Counter()])[0]
    assert resumed.seen == module.seen[1:] and warnings_in(caplog) == []


def test_lightning_goes_on_from_the_file_of_a_plain_loop(tmp_path):
    weights = {name: it + 1 for name, it in test_lightning.Regression().state_dict().items()}
    torch.save({"model": weights, "step": 10, "epoch": 2}, tmp_path / "plain.pt")
    run_ckpt("import", tmp_path / "plain.pt", tmp_path / "run")
    with pytest.raises(ckpt.Error, match="optimizer is not in the checkpoint") as refusal:
        test_lightning.fit(tmp_path / "run")
    assert "lightning is not" not in str(refusal.value)
    resume = {"allow_missing": ["optimizer", "scheduler", "scheduler_1", "scheduler_2"]}
    module, _ = test_lightning.fit(tmp_path / "run", saving={"resume": resume})
    assert [it[:2] for it in module.seen] == [(2, it) for it in range(10, 15)]
    assert module.net[1].num_batches_tracked == 6


def experts(**options):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_local_experts": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=32, **sizes, **heads, **options)
    )


def test_a_trainer_goes_on_exactly_from_its_imported_folder_of_experts(tmp_path):
    model = {"model": experts}  # It has no dropout, which matters since an import has no random state.
    unbroken = test_huggingface.train(tmp_path, save_strategy="steps", save_steps=7, max_steps=12, **model)
    run_ckpt("import", tmp_path / "checkpoint-7", tmp_path / "run")
    resumed = test_huggingface.train(tmp_path / "new", tmp_path / "run", max_steps=12, **model)
    assert resumed.steps_trained == list(range(7, 12))
    assert_same(test_huggingface.outcome(resumed), test_huggingface.outcome(unbroken))


def test_a_trainer_goes_on_from_a_folder_of_weights(tmp_path):
    test_huggingface.train(tmp_path, max_steps=1).model.save_pretrained(tmp_path / "model")
    run_ckpt("import", tmp_path / "model", tmp_path / "run", "--step", 12)
    with pytest.raises(ckpt.Error, match="optimizer is not in the checkpoint") as refusal:
        test_huggingface.train(tmp_path, tmp_path / "run")
    assert "trainer is not" not in str(refusal.value)
    saving = {"resume": {"allow_missing": ["optimizer", "scheduler"]}}
    assert test_huggingface.train(tmp_path, tmp_path / "run", saving).steps_trained == [12, 13, 14]


@needs_transformers_5
@pytest.mark.parametrize("tied", [False, True])
def test_experts_that_save_pretrained_has_split_are_joined(tmp_path, tied):
    saved = experts(tie_word_embeddings=tied).bfloat16()
    saved.save_pretrained(tmp_path / "model")
    run_ckpt("import", tmp_path / "model", tmp_path / "run", "--step", 3)
    assert not ckpt.load(tmp_path / "run")["model"].keys() <= saved.state_dict().keys()

    model = experts(tie_word_embeddings=tied).bfloat16()
    assert resume_tracked(tmp_path / "run", model=model).step == 3
    assert_same(model.state_dict(), saved.state_dict())

    model = experts(tie_word_embeddings=tied).bfloat16()
    resume_tracked(
        tmp_path / "new", {"init_from": tmp_path / "run", "skip": "model.model.layers.1"}, model=model
    )
    for index, layer in enumerate(model.model.layers):
        same = layer.mlp.experts.gate_up_proj.equal(saved.model.layers[index].mlp.experts.gate_up_proj)
        assert same == (index == 0)


@needs_transformers_5
@pytest.mark.parametrize("other", [lambda: experts(head_dim=6), lambda: experts().double()])
def test_experts_of_another_model_are_refused_before_anything_changes(tmp_path, other):
    experts().save_pretrained(tmp_path / "model")
    run_ckpt("import", tmp_path / "model", tmp_path / "run", "--step", 3)
    with pytest.raises(ckpt.Error, match="nothing was restored"):
        resume_tracked(tmp_path / "run", model=other())
