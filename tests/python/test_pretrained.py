"""These download two models from the Hugging Face hub, 450 MB in all."""

import pytest
import torch
import transformers
from support import DEVICE, assert_same, resume_tracked, save_tracked

import ckpt

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name).to(DEVICE).train()
    except OSError as error:
        pytest.skip(f"{name} can't be had: {error}")


def test_distilgpt2_with_tied_weights_and_moments(tmp_path):
    model = pretrained(transformers.GPT2LMHeadModel, "distilbert/distilgpt2")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for tokens in torch.randint(50_000, (3, 1, 16), device=DEVICE):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_tracked(tmp_path, 3, model=model, optimizer=optimizer)
    counters = len(optimizer.state)
    assert ckpt.Store(tmp_path).find(3).tensor_bytes == 4 * (3 * model.num_parameters() + counters)

    other = transformers.GPT2LMHeadModel(model.config).to(DEVICE)
    other_optimizer = torch.optim.AdamW(other.parameters())
    resume_tracked(tmp_path, model=other, optimizer=other_optimizer)
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())
    assert other.lm_head.weight is other.transformer.wte.weight
    loaded = ckpt.load(tmp_path, only="model")["model"]
    assert loaded["lm_head.weight"] is loaded["transformer.wte.weight"]


def test_resnet_with_integer_buffers(tmp_path):
    model = pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50")
    model(torch.randn(2, 3, 64, 64, device=DEVICE))
    assert any(it.dtype == torch.int64 and it > 0 for it in model.buffers())
    save_tracked(tmp_path, model=model)
    other = transformers.ResNetForImageClassification(model.config).to(
        DEVICE, memory_format=torch.channels_last
    )
    resume_tracked(tmp_path, model=other)
    assert_same(other.state_dict(), model.state_dict())
