"""Restores the layout of DDP's gradient buckets after a resume.

DDP rebuilds its buckets after a process's first backward pass, in the order in which the gradients arrived.
With three or more ranks, the layout decides the order in which the ranks' numbers are added, and so the last
bit of the sum. A resume is therefore exact only if DDP rebuilds its buckets before the first real step.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def _can_replay(ddp: Any) -> bool:
    """Whether this DDP module needs a replay, and is configured so that a dummy backward pass is safe.

    For example, a communication hook may have state, which the dummy pass would change.
    """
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
    """Records the order in which one DDP module's gradients arrive in the first backward pass."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._parameters = [it for it in ddp.module.parameters() if it.requires_grad]
        self._hooks = {
            index: it.register_post_accumulate_grad_hook(partial(self._record, index))
            for index, it in enumerate(self._parameters)
        }
        self.indices: list[int] = []

    def _record(self, index: int, _parameter: torch.Tensor) -> None:
        self.indices.append(index)
        self._hooks.pop(index).remove()

    def replay(self, indices: list[int]) -> None:
        """Runs a dummy backward pass in which the gradients arrive in the order `indices`.

        It all-reduces zeros once, and DDP's reducer treats that as its first backward pass.
        """
        if self.indices or sorted(indices) != sorted(self._hooks) or not _can_replay(self._ddp):
            return
        reducer = self._ddp.reducer

        def mark_gradients_ready(_gradient: torch.Tensor) -> None:
            for index in indices:
                self._record(index, self._parameters[index])
                reducer._autograd_hook(index)

        with torch.enable_grad():
            reducer.prepare_for_forward()
            reducer.prepare_for_backward([])
            leaf = torch.zeros((), device=self._parameters[0].device, requires_grad=True)
            leaf.register_hook(mark_gradients_ready)
            leaf.backward()
        for parameter in self._parameters:
            parameter.grad = None


class GradientBuckets:
    """Saves and replays the gradient order of every DDP module among the tracked objects."""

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
        """Replays the orders in `saved`. All ranks must call it, after they have agreed on a checkpoint."""
        for order, indices in zip(self._orders, self.saved, strict=False):
            order.replay(indices)
        self.saved = []
