"""Keeps DataLoader workers alive when a scheduler signals every process of the job.

A worker that died of the signal would end the trainer before it could save.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Protocol

from torch.utils.data._utils import signal_handling

from .. import _core


class SignalWatcher(Protocol):
    """The part of Manager that this module needs."""

    @property
    def _watched_signals(self) -> list[int]: ...


signal_watchers: weakref.WeakSet[SignalWatcher] = weakref.WeakSet()


def _signals() -> list[int]:
    return sorted({number for watcher in signal_watchers for number in watcher._watched_signals})


def _start_worker(
    trainer_pid: int, signals: list[int], user_init: Callable[[int], None] | None, worker: int
) -> None:
    _core.leave_signals_to(trainer_pid, signals)
    if user_init is not None:
        user_init(worker)


def with_signal_guard(init: Callable[[int], None] | None) -> Callable[[int], None]:
    """Returns a worker_init_fn that makes the worker leave the watched signals to the trainer.

    It then calls `init`. This covers workers that are not forked, which _ForkGuard can't reach.
    """
    return functools.partial(_start_worker, os.getpid(), _signals(), init)


class _ForkGuard:
    """Guards the forked workers of every loader, even a loader that is never passed to libckpt.

    A worker installs PyTorch's signal handlers when it starts. So after a fork, the child patches that
    function to install ours afterwards. Nothing changes in the trainer's own process.
    """

    def __init__(self) -> None:
        self._guard: Callable[[int], None] | None = None
        os.register_at_fork(before=self._prepare, after_in_child=self._install)

    def _prepare(self) -> None:
        self._guard = with_signal_guard(None) if _signals() else None

    def _install(self) -> None:
        if (guard := self._guard) is None:
            return
        set_handlers = vars(signal_handling)["_set_worker_signal_handlers"]

        def set_handlers_and_ours() -> None:
            set_handlers()
            guard(0)

        vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers_and_ours


_ForkGuard()
