"""What the encoder and the decoder know about the trainer beyond the value that they were given."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np


def module_name_of(thing: Any) -> str | None:
    # NumPy's functions know their module only from version 2.2.
    return getattr(thing, "__module__", "numpy" if isinstance(thing, np.ufunc) else None)


def name_of(thing: Any) -> str:
    """Returns the stored name of a class or function. It is the one that PyTorch's allow list uses."""
    return f"{module_name_of(thing)}.{getattr(thing, '__qualname__', None) or thing.__name__}"


def _allowed(name: str) -> Any:
    """Looks `name` up among what the user has passed to add_safe_globals() or safe_globals()."""
    torch = sys.modules.get("torch")
    for entry in torch.serialization.get_safe_globals() if torch else ():
        if isinstance(entry, tuple):
            if entry[1] == name:
                return entry[0]
        elif hasattr(entry, "__name__") and name_of(entry) == name:
            return entry
    return None


@dataclass
class Scope:
    """The context of one capture, restore or load.

    A name from a file is only ever compared with the names of classes and functions that the program has.
    """

    # The tracked part that is being captured or restored, and all tracked objects by name.
    part: str = ""
    tracked: Mapping[str, Any] = field(default_factory=dict)

    # The classes and functions that the live state holds. Encoding adds to it. Each step of `survey()`
    # encodes one more part of the live state, so a class is searched for only when a checkpoint names it.
    held: dict[str, Any] = field(default_factory=dict)
    survey: Callable[[], Iterator[None]] = lambda: iter(())

    # A restore fails on an object that it can't rebuild. A load returns it as inert data.
    is_restore: bool = False

    # An object that occurs twice is stored once, with an id. `saved` is the tree that holds them all.
    saved: Any = None
    built: dict[str, Any] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def find(self, name: str) -> Any:
        """Returns the class or function of this name, if the live state holds it or it is allowed."""
        if name in self.held:
            return self.held[name]
        if (allowed := _allowed(name)) is not None:
            return allowed
        return next((self.held[name] for _ in self.survey() if name in self.held), None)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the scope of every encoder and decoder that an adapter creates within the block."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Scope | None] = ContextVar("scope", default=None)


def active_scope() -> Scope:
    return _active.get() or Scope()
