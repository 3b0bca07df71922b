"""Keeps loaders' workers alive through a signal to the whole job, so that the trainer gets to save."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Protocol

from torch.utils.data._utils import signal_handling

from .. import _core


class Watcher(Protocol):
    @property
    def _watched_signals(self) -> list[int]: ...


watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _signals() -> list[int]:
    return sorted({number for watcher in watchers for number in watcher._watched_signals})


def _start_worker(trainer: int, signals: list[int], then: Callable[[int], None] | None, worker: int) -> None:
    _core.leave_signals_to(trainer, signals)
    if then is not None:
        then(worker)


def guarded(init: Callable[[int], None] | None) -> Callable[[int], None]:
    """A worker_init_fn, for workers that are not forked."""
    return functools.partial(_start_worker, os.getpid(), _signals(), init)


class _ForkGuard:
    """For forked workers of any loader, also one that we never see. It changes nothing in the trainer."""

    def __init__(self) -> None:
        self._guard: Callable[[int], None] | None = None
        os.register_at_fork(before=self._prepare, after_in_child=self._install)

    def _prepare(self) -> None:
        self._guard = guarded(None) if _signals() else None

    def _install(self) -> None:
        if (guard := self._guard) is None:
            return
        set_handlers = vars(signal_handling)["_set_worker_signal_handlers"]

        def set_handlers_and_ours() -> None:
            set_handlers()
            guard(0)

        vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers_and_ours


_ForkGuard()
