"""Converts a run's config to plain values, so that any program can read it and two can be compared."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import inspect
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np

from .._types import Tagged
from . import objects
from .encode import FACTORIES, encode_unpacked
from .scope import name_of
from .special import is_omegaconf, plain_omegaconf

_MAX_DEPTH = 40
_SCALARS: tuple[Any, ...] = (int, float, complex, str, bytes)
_KEPT = (type(None), bool, *_SCALARS, bytearray, range, Tagged)
_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, uuid.UUID)


def encode_config(config: Any) -> Any:
    return encode_unpacked(_plain(config, (), False))


def _settings_of(value: Any) -> Any:
    """Returns the settings of a config object as a container, or None if it shows none."""
    kind = type(value)
    if is_omegaconf(kind):
        return plain_omegaconf(value)
    # A class's own method comes first, because it may leave out secrets, as TrainingArguments does.
    for method in ("to_dict", "model_dump", "_asdict", "as_dict"):
        if callable(getattr(kind, method, None)):
            with contextlib.suppress(TypeError):  # It needs arguments, so it is not the method that is meant.
                return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set):
        return tuple(value) if isinstance(value, tuple) else list(value)
    if dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name, None) for it in dataclasses.fields(value)}
    # Settings may be written as attributes of the class, and those of the instance override them.
    defaults = {
        name: it
        for base in reversed(kind.__mro__)
        for name, it in vars(base).items()
        if type(it) in (*_KEPT, list, tuple, dict)
    }
    attributes = defaults | objects.attributes_of(value)
    return {name: it for name, it in attributes.items() if not name.startswith("_")} or None


def _plain(value: Any, parents: tuple[int, ...], in_object: bool) -> Any:
    kind: Any = type(value)
    torch = sys.modules.get("torch")
    if isinstance(value, enum.Enum):
        return value.value if type(value.value) in (bool, *_SCALARS) else value.name
    if isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor)):
        # A tensor that the caller has put into the config directly is refused by the core.
        is_small = np.prod(value.shape) <= 1024 and not getattr(value, "is_meta", False)
        return value if not in_object else value.tolist() if is_small else name_of(kind)
    if kind in _KEPT or isinstance(value, np.generic | np.dtype):
        return value
    if isinstance(value, PurePath):
        return value if kind.__module__.startswith("pathlib") else str(value)
    if torch and isinstance(value, torch.Size | torch.dtype | torch.device):
        return value
    for scalar in _SCALARS:
        if isinstance(value, scalar):
            return scalar.__getnewargs__(value)[0]
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return name_of(value)
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return name_of(kind)
    parents = (*parents, id(value))
    if kind in (dict, OrderedDict, Counter, defaultdict):
        entries = {_key(key, parents): _plain(it, parents, in_object) for key, it in value.items()}
        if kind is defaultdict:
            return (
                defaultdict(value.default_factory, entries)
                if value.default_factory in FACTORIES.values()
                else entries
            )
        return kind(entries)
    if kind in (set, frozenset):
        return kind(_key(it, parents) for it in value)
    if kind in (list, tuple, deque):
        items = [_plain(it, parents, in_object) for it in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    # An object that belongs to the process, such as a logger or a file, is known by its class alone. Its text
    # might hold an address, which would differ at every start.
    settings = None if objects.belongs_to_process(value) else _settings_of(value)
    return name_of(kind) if settings is None else _plain(settings, parents, True)


def _key(key: Any, parents: tuple[int, ...]) -> Any:
    plain = _plain(key, parents, True)
    try:
        hash(plain)
    except TypeError:
        return str(plain)
    return plain
