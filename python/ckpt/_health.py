import os

from . import _core
from ._types import HealthReport, PathLike


def read_health(directory: PathLike = ".") -> HealthReport:
    """GPUs, RAM and the disk that holds `directory`, now. Takes milliseconds."""
    return _core.read_health(os.fsencode(directory))
