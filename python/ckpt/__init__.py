"""Checkpoints for model training. A trainer uses Manager; Store inspects and manages a run's directory."""

import faulthandler as _faulthandler

from . import _core
from ._health import read_health
from ._manager import Manager
from ._one_call import load, save
from ._store import Checkpoint, Store
from ._types import (
    Advice,
    CheckpointInfo,
    Error,
    HealthReport,
    MicroBatch,
    Progress,
    PruneReport,
    RollbackReport,
    RunSummary,
    Tagged,
)

__version__: str = _core.VERSION

#: The exit code for a trainer that stops because of Advice.stop. In sysexits.h it means "try again later".
EXIT_PREEMPTED: int = _core.EXIT_PREEMPTED

# With --stall-timeout, `ckpt run` sends this signal to get the stack trace of a trainer that hangs.
if _core.stack_signal():
    _faulthandler.register(_core.stack_signal(), file=2, all_threads=True)

__all__ = [
    "EXIT_PREEMPTED",
    "Advice",
    "Checkpoint",
    "CheckpointInfo",
    "Error",
    "HealthReport",
    "Manager",
    "MicroBatch",
    "Progress",
    "PruneReport",
    "RollbackReport",
    "RunSummary",
    "Store",
    "Tagged",
    "load",
    "read_health",
    "save",
]
