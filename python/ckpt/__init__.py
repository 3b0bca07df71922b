"""Checkpoints for model training.

A trainer saves and resumes through a `Manager`. A `Store` inspects and manages a run from any program, and
`save()` and `load()` write and read one checkpoint in one call. Warnings go to the logger named `ckpt`, and
`ckpt.__version__` is the package's version.
"""

import faulthandler as _faulthandler

from . import _core
from ._checkpoint import Checkpoint
from ._health import read_health
from ._manager import Manager
from ._one_call import load, save
from ._store import Store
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

EXIT_PREEMPTED: int = _core.EXIT_PREEMPTED
"""The exit code for a trainer that stops because of `Advice.stop`. It is 75, which means: try again later."""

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
