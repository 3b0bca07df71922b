"""Gives DDP, after a resume, the gradient buckets that it had before.

DDP lays its buckets out anew after a process's first backward pass, in the order in which the gradients came.
The layout decides the order in which three or more ranks' numbers are added, and so the last bit of the sum.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def _can_replay(ddp: Any) -> bool:
    """A communication hook may have state, which a made-up pass would change."""
    special = (
        "find_unused_parameters",
        "static_graph",
        "parameters_to_ignore",
        "_comm_hooks",
        "_use_python_reducer",
    )
    return (
        dist.get_world_size(ddp.process_group) > 2
        and hasattr(getattr(ddp, "reducer", None), "_autograd_hook")
        and not any(getattr(ddp, name, None) for name in special)
    )


class _GradientOrder:
    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._parameters = [it for it in ddp.module.parameters() if it.requires_grad]
        self._hooks = {
            index: it.register_post_accumulate_grad_hook(partial(self._note, index))
            for index, it in enumerate(self._parameters)
        }
        self.indices: list[int] = []

    def _note(self, index: int, _parameter: torch.Tensor) -> None:
        self.indices.append(index)
        self._hooks.pop(index).remove()

    def replay(self, indices: list[int]) -> None:
        """One all-reduce of zeros, which the reducer takes for its first backward pass."""
        if self.indices or sorted(indices) != sorted(self._hooks) or not _can_replay(self._ddp):
            return
        reducer = self._ddp.reducer

        def announce(_gradient: torch.Tensor) -> None:
            for index in indices:
                self._note(index, self._parameters[index])
                reducer._autograd_hook(index)

        with torch.enable_grad():
            reducer.prepare_for_forward()
            reducer.prepare_for_backward([])
            leaf = torch.zeros((), device=self._parameters[0].device, requires_grad=True)
            leaf.register_hook(announce)
            leaf.backward()
        for parameter in self._parameters:
            parameter.grad = None


class Buckets:
    def __init__(self) -> None:
        self._orders: list[_GradientOrder] = []
        self.saved: list[list[int]] = []

    def watch(self, thing: object) -> None:
        for part in thing.modules() if isinstance(thing, torch.nn.Module) else ():
            if isinstance(part, DistributedDataParallel) and _can_replay(part):
                self._orders.append(_GradientOrder(part))

    def capture(self) -> list[list[int]]:
        return [list(it.indices) for it in self._orders]

    def replay(self) -> None:
        """On all ranks, once they have agreed on a checkpoint."""
        for order, indices in zip(self._orders, self.saved, strict=False):
            order.replay(indices)
        self.saved = []
