"""Handles modules that are wrapped in DDP or FSDP. It relies on private parts of both."""

import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._types import Error


def refuse_unsupported(module: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(it, fsdp.FullyShardedDataParallel) for it in module.modules()):
        raise Error(
            "unsupported",
            "FullyShardedDataParallel can't be tracked; use fully_shard, or torch.distributed.checkpoint "
            "with ckpt.dcp",
        )


def reset_after_failed_pass(module: nn.Module) -> None:
    """Resets DDP and FSDP2 after a pass that raised. They would otherwise refuse or miscompute the next."""
    part: Any
    for part in module.modules():
        if isinstance(part, DistributedDataParallel):
            reducer: Any = part.reducer
            reducer._reset_state()
        elif hasattr(part, "reset_iter_state") and part._get_fsdp_state()._is_root:
            part.reset_iter_state()
