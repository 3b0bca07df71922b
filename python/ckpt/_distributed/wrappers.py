"""Handles modules that are wrapped in DDP or FSDP. It relies on private parts of both."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def reset_after_failed_pass(module: nn.Module) -> None:
    """Resets DDP and FSDP2 after a pass that raised. They would otherwise refuse or miscompute the next."""
    part: Any
    for part in module.modules():
        if isinstance(part, DistributedDataParallel):
            reducer: Any = part.reducer
            reducer._reset_state()
        elif hasattr(part, "reset_iter_state") and part._get_fsdp_state()._is_root:
            part.reset_iter_state()
