"""Copies the metrics and health readings from a run's event log to TensorBoard."""

import json
import os
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from .. import _core
from .._types import Error, PathLike, logger

_INTERVAL_SECONDS = 1.0


def _scalars_in(event: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if event["event"] == "step":
        yield from event.get("metrics", {}).items()
        yield from ((name, event[name]) for name in ("loss", "step_seconds") if name in event)
    elif event["event"] == "readings":
        if "memory_used" in event:
            yield "host/memory_used", event["memory_used"]
        for gpu in event.get("gpus", ()):
            yield from ((f"gpu{gpu['index']}/{name}", it) for name, it in gpu.items() if name != "index")


class TensorBoardLogger:
    def __init__(self, directory: PathLike, target: Any) -> None:
        """`target` is a folder, or a writer. A writer belongs to the caller, so close() only flushes it."""
        self._events = _core.EventReader(os.fsencode(directory))
        self._next_poll = 0.0
        self._writer = target
        self._owns_writer = isinstance(target, str | os.PathLike)
        if self._owns_writer:
            try:
                from torch.utils.tensorboard.writer import SummaryWriter
            except ImportError:
                raise Error("unsupported", "the option tensorboard needs `pip install tensorboard`") from None
            # TensorBoard takes URLs, which pathlib would spoil.
            self._writer = SummaryWriter(os.path.expanduser(target))  # noqa: PTH111
        elif not hasattr(target, "add_scalar"):
            raise Error("invalid_argument", f"tensorboard is {target!r}; give a folder or a SummaryWriter")

    def poll(self) -> None:
        """Writes the events that were logged since the last poll, at most once per interval."""
        if self._writer is None or time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + _INTERVAL_SECONDS
        try:
            for event in json.loads(self._events.next()):
                for name, value in _scalars_in(event):
                    when = datetime.fromisoformat(event["time"]).timestamp()
                    self._writer.add_scalar(name, float(value), event["step"], when)
        except Exception as error:  # A TensorBoard failure must not end the training run.
            logger.warning(
                "writing to TensorBoard failed, so it gets no more metrics from this start: %s", error
            )
            self._writer = None

    def close(self) -> None:
        self._next_poll = 0
        self.poll()
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close() if self._owns_writer else writer.flush()
