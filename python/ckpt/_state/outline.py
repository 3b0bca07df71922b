"""Remembers which modules, parameters and buffers a module consists of, from one save to the next."""

from collections.abc import Callable
from itertools import chain
from typing import Any, Generic, TypeVar

from torch import nn

_Facts = TypeVar("_Facts")


class ModuleCache(Generic[_Facts]):
    """Caches what `derive` finds in a list of modules, until one of them gains, loses or replaces a member.

    PyTorch's walks take several times as long as this check, and training waits for them at each save.
    """

    def __init__(self, root: nn.Module, derive: Callable[[list[nn.Module]], _Facts]) -> None:
        self._root, self._derive = root, derive
        self._modules: list[nn.Module] = []
        self._outline: Any = None
        self._facts: _Facts

    def _take_outline(self) -> Any:
        tables = [
            it for module in self._modules for it in (module._modules, module._parameters, module._buffers)
        ]
        members = chain.from_iterable([it.values() for it in tables])
        return [*map(len, tables)], [*chain.from_iterable([it.keys() for it in tables])], [*map(id, members)]

    def get(self) -> _Facts:
        if self._outline != self._take_outline():
            self._outline, self._modules = None, list(self._root.modules())
            self._facts = self._derive(self._modules)
            self._outline = self._take_outline()
        return self._facts
