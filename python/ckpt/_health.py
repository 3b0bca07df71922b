"""ckpt.read_health."""

import os

from . import _core
from ._types import HealthReport, PathLike


def read_health(directory: PathLike = ".") -> HealthReport:
    """Reads the current state of the GPUs, RAM and the disk that holds `directory`. It takes milliseconds."""
    return _core.read_health(os.fsencode(directory))
