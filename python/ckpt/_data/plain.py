"""Turns a sampler's state into text and back, and takes fingerprints of states and batches.

The text is stored beside the random state, where tensors can't be. It names no class or function.
"""

import base64
import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "set": set}
_LONGEST_TEXT = 32 << 20


def _text_of(data: Any) -> str:
    return base64.b64encode(data).decode()


def _hash_of(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _tree_of(value: Any, for_digest: bool) -> Any:
    """Returns a scalar, or a list that starts with the kind of the value."""
    write = _hash_of if for_digest else _text_of
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is bytes:
        return ["bytes", write(value)]
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), write(data)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        name = "array" if isinstance(value, np.ndarray) else "number"
        return [name, value.dtype.str, list(value.shape), write(value.tobytes())]
    if kind is dict or (for_digest and isinstance(value, Mapping)):
        return ["dict", [[_tree_of(it, for_digest) for it in item] for item in value.items()]]
    if for_digest and isinstance(value, set | frozenset):
        return ["set", sorted(json.dumps(_tree_of(it, for_digest)) for it in value)]
    if kind is deque:
        return ["deque", [_tree_of(it, for_digest) for it in value], value.maxlen]
    if kind in _COLLECTIONS.values() or (for_digest and isinstance(value, Sequence | np.ndarray)):
        return [kind.__name__, [it if type(it) in _SCALARS else _tree_of(it, for_digest) for it in value]]
    if for_digest and getattr(value, "__dict__", None):
        return [kind.__name__, _tree_of(vars(value), for_digest)]
    raise TypeError(f"a {kind.__name__} is not plain data")


def _value_of(tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content, *rest = tree
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "tensor":
        data = torch.from_numpy(np.frombuffer(base64.b64decode(rest[1]), np.uint8).copy())
        dtypes = {str(it): it for it in vars(torch).values() if isinstance(it, torch.dtype)}
        dtype = dtypes[f"torch.{content}"]
        return (data.view(dtype) if len(data) else data.to(dtype)).reshape(rest[0])
    if kind in ("array", "number"):
        array = np.frombuffer(base64.b64decode(rest[1]), content).reshape(rest[0]).copy()
        return array if kind == "array" else array[()]
    if kind == "dict":
        return {_value_of(key): _value_of(it) for key, it in content}
    items = map(_value_of, content)
    return deque(items, rest[0]) if kind == "deque" else _COLLECTIONS[kind](items)


def _json_of(value: Any, for_digest: bool) -> str | None:
    try:
        return json.dumps(_tree_of(value, for_digest), separators=(",", ":"))
    except (TypeError, ValueError, RuntimeError):
        return None


def to_text(value: Any) -> str | None:
    """Returns None if the value is very large, or holds more than plain data, tensors and arrays."""
    text = _json_of(value, for_digest=False)
    return text if text is not None and len(text) <= _LONGEST_TEXT else None


def from_text(text: str) -> Any:
    return _value_of(json.loads(text))


def digest(value: Any) -> str | None:
    """Returns a short text that is the same for equal values, or None if the value can't be looked into."""
    text = _json_of(value, for_digest=True)
    return None if text is None else _hash_of(text.encode())[:16]
