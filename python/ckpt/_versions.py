"""The oldest versions of other libraries that the package works with."""

import re

from ._types import Error

_OLDEST = {"PyTorch": (2, 5), "Lightning": (2, 4), "Transformers": (4, 57)}


def require_version(name: str, version: str) -> None:
    major, minor = _OLDEST[name]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (major, minor):
        raise Error("unsupported", f"libckpt needs {name} {major}.{minor} or later, and this is {version}")
