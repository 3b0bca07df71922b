"""ckpt.read_health."""

import os

from . import _core
from ._types import HealthReport, PathLike


def read_health(directory: PathLike = ".") -> HealthReport:
    """Reads the state of the GPUs, the host's memory and the disk, as `ckpt health` does.

    It takes milliseconds, and needs neither a Manager nor PyTorch.

    Args:
        directory: A folder on the disk whose free space you want to know.

    Returns:
        The readings. One that can't be taken is None, and raises no error.
    """
    return _core.read_health(os.fsencode(directory))
