"""Classes of many kinds, for the tests of objects in a state."""

import dataclasses
import enum
import threading
import typing
from collections import OrderedDict, deque, namedtuple

import torch

T = typing.TypeVar("T")


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __eq__(self, other):
        return type(other) is type(self) and vars(other) == vars(self)

    def method(self):
        return self.x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int


@dataclasses.dataclass
class Box(typing.Generic[T]):
    x: T


class Slotted(Plain):
    __slots__ = ("__hidden", "unset")

    def __init__(self, x):
        self.__hidden = self.x = x

    def __eq__(self, other):
        return super().__eq__(other) and other.__hidden == self.__hidden and not hasattr(other, "unset")


class Guarded(Plain):
    """Its __getstate__ leaves out a lock, and its __setstate__ reads a tensor."""

    def __getstate__(self):
        return torch.tensor(self.x)

    def __setstate__(self, state):
        self.x, self.lock = state.item(), threading.Lock()

    def __eq__(self, other):
        return other.x == self.x and hasattr(other, "lock")


class Settings(dict):
    __getattr__ = dict.__getitem__


class Recent(deque):
    pass


class Ordered(OrderedDict):
    pass


class Name(str):
    pass


class Colour(enum.Enum):
    RED = (1, 0)
    BLUE = (0, 1)


Level = enum.IntEnum("Level", "LOW HIGH")
Mode = enum.Flag("Mode", "READ WRITE")
Point = namedtuple("Point", "x y")


def guarded(x):
    return Guarded(x=x, lock=threading.Lock())
