"""Checkpoints for model training. See Manager for a trainer, Store for a run's directory."""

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
    Tagged,
)

__version__: str = _core.VERSION

#: What a trainer exits with after Advice.stop: "try again later", as in sysexits.h.
EXIT_PREEMPTED: int = _core.EXIT_PREEMPTED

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
    "Store",
    "Tagged",
    "load",
    "read_health",
    "save",
]
