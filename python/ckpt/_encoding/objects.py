"""Takes an object apart into data, and rebuilds it from its class and that data.

Unlike pickle, a rebuild calls no reducer, no __init__, and no __new__ that is written in Python. The only
method of the class that it calls is __setstate__. docs/format.md names the fields.
"""

import argparse
import array
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import io
import operator
import random
import sys
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from .forms import exactly, plain
from .scope import module_name_of, name_of
from .special import SPECIAL, special_for

_VALUES = (int, float, complex, str, bytes, tuple, frozenset)
_DICTS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, deque, set, bytearray)

# The __new__ of these built-in classes takes the arguments that their __reduce__ gives.
_MADE_FROM_ARGUMENTS = (
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, slice, array.array, types.SimpleNamespace, operator.itemgetter),
)

# A file may name these classes without their being allowed, because they hold nothing but data.
_STANDARD: dict[str, Any] = {
    name_of(it): it
    for it in (
        *(*_VALUES, *_DICTS, *_SEQUENCES, *_MADE_FROM_ARGUMENTS, *SPECIAL, bool, type(None)),
        *(fractions.Fraction, uuid.UUID, io.BytesIO, io.StringIO, random.Random, argparse.Namespace),
        *(np.ndarray, *np.sctypeDict.values()),
    )
}

# The objects of these modules stand for something in the running process. Their attributes must not be
# written into the live ones.
_PROCESS_MODULES = {
    *("asyncio", "concurrent", "logging", "multiprocessing", "queue"),
    *("socket", "subprocess", "tempfile", "threading"),
}

_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7  # the bits of type.__flags__


def standard_class(name: str) -> type | None:
    torch = sys.modules.get("torch")
    return torch.Generator if torch and name == name_of(torch.Generator) else _STANDARD.get(name)


def _builtin_base(kind: type) -> Any:
    """Returns the nearest base class that is not written in Python. It owns the object's memory."""
    while (
        kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES) == _HEAP_TYPE
        and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
        and kind.__base__
    ):
        kind = kind.__base__
    return kind


def belongs_to_process(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.BytesIO | io.StringIO)
    return (
        isinstance(value, types.ModuleType)
        or str(type(value).__module__).partition(".")[0] in _PROCESS_MODULES
    )


def is_plain_object(value: Any) -> bool:
    """Whether the state of this object is its __dict__."""
    kind: Any = type(value)
    return (
        kind.__dictoffset__ != 0
        and kind.__getstate__ is object.__getstate__
        and _builtin_base(kind) in (object, types.SimpleNamespace)
        and not (isinstance(value, enum.Enum) or belongs_to_process(value) or special_for(kind))
    )


def has_own_reducer(kind: type) -> bool:
    names = ("__reduce__", "__reduce_ex__")
    return any(isinstance(getattr(kind, name), types.FunctionType) for name in names)


def is_importable(thing: Any) -> bool:
    """Whether a function can be found by its name. A lambda or a closure can't."""
    try:
        module = sys.modules.get(module_name_of(thing) or "")
        names = [getattr(thing, it, None) or "" for it in ("__qualname__", "__name__")]
    except LookupError:  # A dict whose keys are also its attributes raises this for one that it lacks.
        return False
    for name in names:
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        if found is not None and getattr(found, "__func__", found) is thing:
            return True
    return False


def _flattened(state: Any) -> dict[Any, Any]:
    """Joins the two dicts that make up the state of an object with __slots__."""
    parts = state if type(state) is tuple and len(state) == 2 else (state,)
    return {name: it for part in parts if part is not None for name, it in dict.items(part)}


def attributes_of(value: Any) -> dict[Any, Any]:
    return _flattened(object.__getstate__(value))


def set_attributes(instance: Any, attributes: dict[Any, Any]) -> None:
    """Sets attributes without going through __setattr__ or a property, so that frozen classes work too."""
    for name, value in attributes.items():
        slot = getattr(type(instance), name, None) if isinstance(name, str) else None
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value


def _own_state(value: Any, base: type) -> dict[str, Any]:
    kind: Any = type(value)
    # __getstate__ may leave out what a reducer or __getnewargs__ supplies, and neither of those is used.
    takes_arguments = base is object and (
        hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")
    )
    if has_own_reducer(kind) or takes_arguments or base is np.ndarray or issubclass(base, BaseException):
        return {"attributes": attributes_of(value)}
    state = kind.__getstate__(value)
    if hasattr(kind, "__setstate__"):
        return {} if state is None else {"state": state}
    return {"attributes": _flattened(state)}


def _extension_fields(value: Any, base: type) -> dict[str, Any]:
    """Takes apart an object of a compiled class, which shows its data only through its reducer."""
    kind = type(value)
    make, arguments, *rest = value.__reduce_ex__(2)
    state = rest.pop(0) if rest else None
    if make is vars(copyreg)["__newobj__"]:
        arguments = arguments[1:]
    elif make is kind and hasattr(kind, "n_sequence_fields"):  # a named tuple, such as torch.max() returns
        return {"arguments": arguments}
    elif make is not kind or not (base in _MADE_FROM_ARGUMENTS or base is functools.partial or not arguments):
        raise TypeError("only a function can rebuild it")
    elif not arguments and not hasattr(kind, "__setstate__") and base not in _MADE_FROM_ARGUMENTS:
        raise TypeError("only its __init__ can rebuild it")
    if any(it is not None for it in rest):
        raise TypeError("only a function can fill it")
    fields = {"arguments": arguments} if arguments else {}
    if state is None:
        return fields
    return fields | ({"state": state} if hasattr(kind, "__setstate__") else {"attributes": _flattened(state)})


def take_apart(value: Any) -> dict[str, Any]:
    """Returns the fields from which create() and fill() make an equal object. Raises if there are none."""
    kind = type(value)
    if special := special_for(kind):
        return {"state": special.get(value)}
    if isinstance(value, enum.Enum):
        is_plain = type(value.value) in (int, float, str, bool)
        return {"member": value.name} | ({"value": value.value} if is_plain else {})
    if kind is types.MethodType:
        return {"arguments": (value.__func__, value.__self__)}
    if belongs_to_process(value):
        raise TypeError("it belongs to the running process")
    base = _builtin_base(kind)
    fields: dict[str, Any] = {}
    if base in (int, float, complex, str, bytes):
        fields["arguments"] = base.__getnewargs__(value)
    elif base in (tuple, frozenset):
        fields["arguments"] = (tuple(base.__iter__(value)),)
    elif base in _DICTS:
        fields["entries"] = dict(base.items(value))
    elif base in _SEQUENCES:
        fields["items"] = list(base.__iter__(value))
    elif base is np.ndarray:
        fields["arguments"] = (np.ndarray.view(value, np.ndarray),)
    elif issubclass(base, BaseException):
        fields["arguments"] = value.args
    elif base is not object:
        return _extension_fields(value, base)
    if base in (defaultdict, deque):
        fields["option"] = value.default_factory if base is defaultdict else value.maxlen
    if base in _DICTS and kind.__dictoffset__ and vars(value) is value:
        return fields | {"is_own_dict": True}
    return fields | _own_state(value, base)


def fields_of_import(kind: type, pickled: dict[str, Any]) -> dict[str, Any] | None:
    """Converts the fields of an imported pickle's object. Returns None if only a call could rebuild it."""
    fields = {name: it for name, it in pickled.items() if name != "class"}
    base, arguments = _builtin_base(kind), fields.get("arguments", ())
    if issubclass(kind, enum.Enum):
        return {"value": arguments[0]} if isinstance(arguments, tuple) and len(arguments) == 1 else None
    if special_for(kind) or (has_own_reducer(kind) and kind is not random.Random):
        return None
    if base is tuple and hasattr(kind, "_fields"):
        return fields | {"arguments": (arguments,)}
    return fields if not arguments or base in _VALUES or base in _MADE_FROM_ARGUMENTS else None


def member_of(kind: type[enum.Enum], fields: dict[str, Any]) -> enum.Enum | None:
    if isinstance(name := fields.get("member"), str) and name in kind.__members__:
        return kind.__members__[name]
    if "value" not in fields:
        return None
    if issubclass(kind, enum.Flag) and type(fields["value"]) is int:  # A combination of flags is no member.
        return kind(fields["value"])
    return None if "member" in fields else next((it for it in kind if it.value == fields["value"]), None)


def create(kind: type, arguments: tuple[Any, ...]) -> Any:
    """Returns an instance of `kind` that holds only `arguments`, for fill() to complete."""
    base, arguments = _builtin_base(kind), exactly(arguments, tuple)
    if base is np.ndarray:
        return np.ndarray.view(arguments[0], kind)
    if issubclass(base, np.generic):  # NumPy looks for methods such as __array__ on its argument.
        plain(arguments)
    instance = base.__new__(kind, *arguments)
    if base is tuple and len(getattr(kind, "_fields", instance)) != len(instance):
        raise ValueError(f"it was saved with {len(instance)} fields")
    return instance


def fill(instance: Any, fields: dict[str, Any], stale: list[Any]) -> None:
    """Gives `instance` the saved data. `stale` names the attributes that a live instance held before."""
    kind = type(instance)
    base = _builtin_base(kind)
    if base is defaultdict:
        base.__init__(instance, fields.get("option"))
    elif base is deque:
        base.__init__(instance, (), fields.get("option"))
    if base in _DICTS:
        base.clear(instance)
        for key, value in dict.items(fields.get("entries", {})):
            base.__setitem__(instance, key, value)
    elif base in _SEQUENCES:
        base.clear(instance)
        (base.update if base is set else base.extend)(instance, fields.get("items", ()))
    if fields.get("is_own_dict"):
        object.__setattr__(instance, "__dict__", instance)
        return
    if "state" in fields and hasattr(kind, "__setstate__"):
        if issubclass(kind, random.Random | uuid.UUID) and isinstance(fields["state"], defaultdict):
            raise TypeError("its state is a defaultdict")
        instance.__setstate__(fields["state"])
        return
    attributes = _flattened(fields.get("attributes", fields.get("state")))
    if kind is OrderedDict and any(hasattr(kind, str(it)) for it in attributes):
        raise TypeError("it replaces a method")
    for name in set(stale).intersection(attributes_of(instance) if stale else ()).difference(attributes):
        object.__delattr__(instance, name)
    set_attributes(instance, attributes)


def is_mutable(kind: Any, fields: dict[str, Any]) -> bool:
    """Whether a live instance may take the saved data. A value that others may share is replaced instead."""
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    hashes_by_value = kind.__hash__ not in (None, object.__hash__)
    return not (is_frozen or hashes_by_value or "arguments" in fields)
