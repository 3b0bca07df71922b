"""Checks the form of decoded data before it is taken apart.

A file could put an object where a dict or a number belongs. Indexing a defaultdict, or looking for a method
on a Namespace, would then call a function that the file names.
"""

import sys
from typing import Any, TypeVar

import numpy as np

Kind = TypeVar("Kind")

_LEAVES = (type(None), bool, int, float, complex, str, bytes, range, np.ndarray)


def exactly(value: Any, kind: type[Kind]) -> Kind:
    """Returns `value` if it has this very type."""
    if type(value) is not kind:
        raise TypeError(f"it has a {type(value).__name__} where a {kind.__name__} belongs")
    return value


def plain(value: Any) -> Any:
    """Returns `value` if it holds only numbers, text, arrays and tensors, in built-in containers."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (list, tuple, dict):
        for it in value.items() if kind is dict else value:
            plain(it)
    elif not (kind in _LEAVES or isinstance(value, np.generic) or (torch and kind is torch.Tensor)):
        raise TypeError(f"it has a {kind.__name__} where plain data belongs")
    return value
