"""The states that are saved. All come from real training steps of GPT-2, and change between saves."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]

STEPS = 20
BATCH, CONTEXT = 2, 64
LARGE_BATCH, LARGE_CONTEXT = 8, 1024  # A step of this size keeps a GPU busy.
LORA_RANK = 8


@dataclass
class State:
    parts: dict[str, Any]  # what libckpt tracks
    tensors: Tensors  # the same state for the other savers, with tied tensors listed once
    update: Callable[[], object]
    changing_bytes: int
    train_step: Callable[[], object] | None = None


def bytes_in(tensors: Tensors) -> int:
    return sum(it.nbytes for it in tensors.values())


class LowRank(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.weight.shape[0], LORA_RANK, bias=False, device=base.weight.device)
        self.up = nn.Linear(LORA_RANK, base.weight.shape[1], bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


class States:
    """Builds each state on demand. `pretrained` is False on a machine that can't download."""

    USUAL_NAMES = ("float32", "bfloat16", "lora", "small")
    NAMES = (*USUAL_NAMES, "large")

    def __init__(self, device: str, pretrained: bool) -> None:
        from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        text = Path(argparse.__file__).read_text()
        if pretrained:
            self._base = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
            tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")(text, verbose=False).input_ids
        else:
            self._base, tokens = GPT2LMHeadModel(GPT2Config()), list(text.encode())
        self._tokens = torch.tensor(tokens, device=device)
        self._device = device
        self._trained: State | None = None

    def _train(
        self, model: Any, steps: int, moments: dict[str, Any] | None = None, is_large: bool = False
    ) -> State:
        size, context = (LARGE_BATCH, LARGE_CONTEXT) if is_large else (BATCH, CONTEXT)
        rows = self._tokens.unfold(0, context, context)
        trained = [it for it in model.train().parameters() if it.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        if moments:
            optimizer.load_state_dict(copy.deepcopy(moments))

        def train_step() -> None:
            batch = rows[torch.randint(len(rows), (size,), device=rows.device)]
            optimizer.zero_grad()
            with torch.autocast(rows.device.type, torch.bfloat16, enabled=is_large):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()

        for _ in range(steps):
            train_step()
        tensors = {name: it.detach() for name, it in model.named_parameters()}
        moments = {
            f"{number}.{name}": it
            for number, fields in enumerate(optimizer.state.values())
            for name, it in fields.items()
            if it.ndim  # the step counts are left out, because a restore replaces those tensors
        }
        changing = bytes_in(moments) + sum(it.nbytes for it in trained)
        parts = {"model": model, "optimizer": optimizer}
        return State(parts, tensors | moments, optimizer.step, changing, train_step)

    def float32(self) -> State:
        self._trained = self._trained or self._train(copy.deepcopy(self._base).to(self._device), STEPS)
        return self._trained

    def bfloat16(self) -> State:
        model, optimizer = self.float32().parts.values()
        return self._train(copy.deepcopy(model).bfloat16(), 1, optimizer.state_dict())

    def lora(self) -> State:
        model = copy.deepcopy(self._base).to(self._device).requires_grad_(False)
        for block in model.transformer.h:
            block.attn.c_attn = LowRank(block.attn.c_attn)
        return self._train(model, STEPS)

    def large(self) -> State:
        """Returns 10.2 GB: a GPT-2 of 853 million parameters, trained from scratch. It is meant for a GPU."""
        from transformers import GPT2Config, GPT2LMHeadModel

        with torch.device(self._device):
            model = GPT2LMHeadModel(GPT2Config(n_embd=1280, n_layer=40, n_head=20))
        return self._train(model, STEPS, is_large=True)

    def small(self, count: int = 50_000, size: int = 512) -> State:
        """Returns many small tensors, cut from evenly spaced places in the float32 state."""
        numbers = torch.cat([it.flatten() for it in self.float32().tensors.values()])
        starts = range(0, len(numbers) - size, (len(numbers) - size) // count)[:count]
        tensors = {f"t{start}": numbers[start : start + size].clone() for start in starts}

        def update() -> None:
            for it in tensors.values():
                it.mul_(1.001)

        return State({"tensors": tensors}, tensors, update, bytes_in(tensors))
