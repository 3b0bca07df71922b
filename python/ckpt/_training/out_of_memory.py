"""Recognizes out-of-memory errors, also when another error wraps them."""

import sys
from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _core
from .._types import Error

Result = TypeVar("Result")


def _own_cause(error: BaseException) -> str | None:
    # Our own error has been dealt with, whatever it quotes.
    line = None if isinstance(error, Error) else _core.out_of_memory_line(str(error))
    if not line and isinstance(error, torch.OutOfMemoryError | MemoryError):
        return str(error).partition("\n")[0] or type(error).__name__
    return line


def _wrapped_by(error: BaseException) -> list[object]:
    """torch.compile keeps the error in `inner_exception`, and an exception group in `exceptions`."""
    context = None if error.__suppress_context__ else error.__context__
    members = getattr(error, "exceptions", ())
    members = members if isinstance(members, tuple) else ()
    return [error.__cause__, getattr(error, "inner_exception", None), context, *members]


def out_of_memory_cause(error: BaseException | None, earlier: BaseException | None = None) -> str | None:
    """Returns one line of the out-of-memory error behind `error`, or None if there is none.

    `earlier` is an error that was being handled before the action began, and so is no cause of `error`.
    """
    waiting: list[object] = [error]
    seen = {id(earlier)}
    while waiting:
        it = waiting.pop()
        if not isinstance(it, Exception) or id(it) in seen:
            continue
        seen.add(id(it))
        if cause := _own_cause(it):
            return cause
        waiting += [] if isinstance(it, Error) else _wrapped_by(it)
    return None


def translate_out_of_memory(action: Callable[[], Result]) -> Result:
    """Calls `action`. If it runs out of memory, raises an Error with the code "out_of_memory" instead."""
    earlier = sys.exc_info()[1]
    try:
        return action()
    except Exception as error:
        if not (cause := out_of_memory_cause(error, earlier)):
            raise
    # Raising outside the `except` block drops the old traceback, which holds the failed pass's activations.
    raise Error("out_of_memory", cause)
