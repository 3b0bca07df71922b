"""Exports folders that the real libraries' from_pretrained() opens."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch
from support import (
    assert_same,
    resume_tracked,
    run_ckpt,
    save_tracked,
    small_model,
    torchrun,
    warnings_in,
)
from torch import nn

import ckpt

pytestmark = pytest.mark.frameworks

TOKENS = torch.arange(12).view(2, 6)
SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def language_model(kind="llama", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings)).eval()


def opened(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def scrambled(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.1)
    return model.eval()


@pytest.mark.parametrize(("kind", "settings"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {})])
def test_the_best_checkpoint_opens_in_shards(tmp_path, caplog, kind, settings):
    model = language_model(kind, **settings)
    model.generation_config.max_new_tokens = 7
    with ckpt.Manager(tmp_path / "run", every=1, overlap=True) as manager:
        manager.track(model=model, optimizer=torch.optim.AdamW(model.parameters()))
        at, outputs = manager.resume(), []
        for loss in (2, 1, 3):
            manager.before_update()
            outputs.append(scrambled(model)(TOKENS).logits)
            at.advance()
            manager.after_step(at, loss=loss)
    assert (
        run_ckpt(
            "export", tmp_path / "run", "best", "-o", f"{tmp_path}/ready/", "--max-shard-size", "8KB"
        ).stderr
        == ""
    )
    assert opened(tmp_path / "ready")(TOKENS).logits.equal(outputs[1])
    assert opened(tmp_path / "ready").generation_config.max_new_tokens == 7
    places = json.loads((tmp_path / "ready/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 1 and ("lm_head.weight" in places) == (kind == "mixtral")

    assert list(ckpt.load(tmp_path / "run")) == ["model", "optimizer"]
    resume_tracked(tmp_path / "run", model=model, optimizer=torch.optim.AdamW(model.parameters()))
    assert warnings_in(caplog) == []

    assert "--force" in run_ckpt("export", tmp_path / "run", "-o", tmp_path / "ready", expect=1).stderr
    (tmp_path / "ready/tokenizer.json").write_text("{}")
    ckpt.Store(tmp_path / "run").export("latest", tmp_path / "ready", dtype=torch.bfloat16, force=True)
    ckpt.Store(tmp_path / "run").export("latest", tmp_path / "short", dtype="bf16")
    assert run_ckpt("diff", tmp_path / "ready", tmp_path / "short").returncode == 0
    assert opened(tmp_path / "ready").dtype == torch.bfloat16
    assert sorted(it.name for it in (tmp_path / "ready").iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
    ]


def test_a_model_inside_wrappers_and_beside_another(tmp_path):
    student, teacher = scrambled(language_model()), language_model()
    task = nn.ModuleDict({"backbone": torch.compile(student), "head": nn.Linear(2, 2)})
    save_tracked(tmp_path / "run", task=task, teacher=teacher)
    assert (
        "choose task or teacher with --only"
        in run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/", expect=2).stderr
    )
    assert (
        "task.head.weight are left out"
        in run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/", "--only", "task").stderr
    )
    assert opened(tmp_path / "a")(TOKENS).logits.equal(student(TOKENS).logits)


def test_the_configuration_survives_ckpt_save_a_fork_and_an_import(tmp_path):
    model = scrambled(language_model())
    model.resize_token_embeddings(40)
    layer, model.model.layers[0] = model.model.layers[0], torch.compile(model.model.layers[0])
    ckpt.save(tmp_path / "saved", {"model": torch.compile(model)}, step=1)
    model.model.layers[0] = layer
    run_ckpt("fork", tmp_path / "saved", tmp_path / "fork")
    model.save_pretrained(tmp_path / "theirs")
    run_ckpt("import", tmp_path / "theirs", tmp_path / "imported", "--step", 1)
    assert (
        "a folder of its own"
        in run_ckpt("export", tmp_path / "theirs", "-o", tmp_path / "theirs", "-f", expect=2).stderr
    )
    for name in ("fork", "theirs", "imported"):
        ckpt.Store(tmp_path / name).export("latest", tmp_path / f"{name}-1.5b")
        assert opened(tmp_path / f"{name}-1.5b")(TOKENS).logits.equal(model(TOKENS).logits)


def test_without_a_configuration_it_says_what_is_missing(tmp_path):
    save_tracked(tmp_path / "run", net=small_model())
    assert "needs a config.json" in run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/").stderr
    assert (
        safetensors.torch.load_file(tmp_path / "a/model.safetensors").keys()
        == small_model().state_dict().keys()
    )
    assert (
        "a folder of its own" in run_ckpt("export", tmp_path / "run", "-o", tmp_path / "run", expect=2).stderr
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("LoraConfig", {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}),
        ("LoraConfig", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("LoraConfig", {"target_modules": ["embed_tokens"]}),
        ("IA3Config", {}),
        ("PromptTuningConfig", {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}),
    ],
)
def test_of_a_peft_model_it_writes_the_adapter_as_peft_does(tmp_path, method, settings):
    import peft

    language_model().save_pretrained(tmp_path / "base")
    model = scrambled(peft.get_peft_model(opened(tmp_path / "base"), getattr(peft, method)(**settings)))
    save_tracked(tmp_path / "run", model=model)
    run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/ours/")
    assert sorted(it.name for it in (tmp_path / "ours").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        dict(sorted(safetensors.torch.load_file(tmp_path / it / "adapter_model.safetensors").items()))
        for it in ("ours", "theirs")
    )
    assert_same(ours, theirs)
    loaded = peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "ours")
    assert loaded(TOKENS).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize("way", ["add_adapter", "inject"])
def test_an_adapter_without_a_peft_model(tmp_path, way):
    import peft

    language_model().save_pretrained(tmp_path / "base")
    model = opened(tmp_path / "base")
    add = model.add_adapter if way == "add_adapter" else partial(peft.inject_adapter_in_model, model=model)
    add(peft.LoraConfig(target_modules=["q_proj"]), adapter_name="mine")
    save_tracked(tmp_path / "run", model=scrambled(model))
    run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/ours/")
    assert peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "ours")(TOKENS).logits.equal(
        model(TOKENS).logits
    )


def test_an_adapter_that_has_to_be_computed_is_saved_and_its_export_refused(tmp_path):
    import peft

    config = peft.PromptEncoderConfig(num_virtual_tokens=3, task_type="CAUSAL_LM", encoder_hidden_size=4)
    save_tracked(tmp_path / "run", model=peft.get_peft_model(language_model(), config))
    assert (
        "call save_pretrained()"
        in run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/", expect=1).stderr
    )


def test_an_adapter_on_a_part_of_a_model_and_several_at_once(tmp_path):
    import peft

    model, config = language_model(), peft.LoraConfig(target_modules=["q_proj"])
    model.model = scrambled(peft.get_peft_model(model.model, config))
    save_tracked(tmp_path / "run", model=model)
    assert (
        "lm_head.weight are left out" in run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/").stderr
    )
    loaded = peft.PeftModel.from_pretrained(language_model().model, tmp_path / "a")
    assert loaded(TOKENS)[0].equal(model.model(TOKENS)[0])

    save_tracked(tmp_path / "whole", model=language_model())
    assert (
        "holds an adapter"
        in run_ckpt("export", tmp_path / "whole", "-o", tmp_path / "a", "-f", expect=1).stderr
    )
    model.model.add_adapter("second", config)
    model.model.base_model.set_adapter(["default", "second"])
    save_tracked(tmp_path / "two", model=model)
    assert (
        "2 active adapters" in run_ckpt("export", tmp_path / "two", "-o", f"{tmp_path}/b/", expect=1).stderr
    )


def test_lightning_s_averaged_weights_are_the_model(tmp_path):
    import lightning

    import ckpt.lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = language_model()

        def training_step(self, batch, _index):
            return self.backbone(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    callbacks = [lightning.pytorch.callbacks.WeightAveraging(), ckpt.lightning.Checkpoints(tmp_path / "run")]
    trainer = lightning.Trainer(max_epochs=3, callbacks=callbacks, logger=False, accelerator="cpu")
    trainer.fit(task := Task(), torch.utils.data.DataLoader(TOKENS))
    run_ckpt("export", tmp_path / "run", "-o", f"{tmp_path}/a/")
    assert_same(opened(tmp_path / "a").state_dict(), task.backbone.state_dict())


def test_a_model_of_diffusers(tmp_path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    save_tracked(tmp_path / "run", vae=model)
    ckpt.Store(tmp_path / "run").export("latest", tmp_path / "ready", max_shard_bytes="4KB")
    assert_same(AutoencoderKL.from_pretrained(tmp_path / "ready").state_dict(), model.state_dict())


JOB = """
import ckpt, logging, peft, sys, torch
from support import end_process_group
from test_ready_models import language_model, scrambled
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
whole = language_model(tie_word_embeddings=True)
adapted = scrambled(peft.get_peft_model(language_model(), peft.LoraConfig(target_modules="all-linear")))
for name, model in [("whole", whole), ("adapted", adapted)]:
    if torch.distributed.get_rank() == 0:
        model.save_pretrained(f"{sys.argv[1]}/{name}-theirs")
    fully_shard(model)
    with ckpt.Manager(f"{sys.argv[1]}/{name}") as manager:
        manager.track(model=model)
        manager.save(ckpt.Progress(1))
end_process_group()
"""


@pytest.mark.slow
@pytest.mark.torchrun
def test_from_the_shards_of_fsdp2(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert "differ" not in torchrun(2, tmp_path / "job.py", tmp_path)[1]
    for name in ("whole", "adapted"):
        run_ckpt("export", tmp_path / name, "-o", f"{tmp_path}/{name}-ours/")
        run_ckpt("diff", tmp_path / f"{name}-ours", tmp_path / f"{name}-theirs")
    assert opened(tmp_path / "whole-ours").config.architectures == ["LlamaForCausalLM"]
