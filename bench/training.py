"""How much slower real training runs if it saves as often as it can."""

import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from measure import Series, quiesce, seconds_for
from states import State

import ckpt

RUN_SECONDS = 15

# With nearly no limit on the overhead, a save begins as soon as the one before it has been written.
MODES: dict[str, dict[str, Any]] = {
    "no saves": {},
    "default": {"max_overhead": 0.99},
    "overlapped": {"max_overhead": 0.99, "overlap": True},
}


def _run(state: State, folder: Path, options: dict[str, Any]) -> tuple[float, int]:
    """Returns the seconds per step and the number of saves, after a first save that is not timed."""
    steps = saves = 0
    with ckpt.Manager(folder, keep_last=1, **options) as manager:
        manager.track(**state.parts)
        at = manager.resume()

        def step() -> bool:
            assert state.train_step
            state.train_step()
            at.advance()
            return manager.after_step(at).saved

        def train() -> None:
            nonlocal steps, saves
            end = time.monotonic() + RUN_SECONDS
            while time.monotonic() < end:
                steps, saves = steps + 1, saves + step()

        step()
        step()
        manager.wait()
        quiesce()
        seconds = seconds_for(train)
    shutil.rmtree(folder)
    return seconds / steps, saves


def measure_training(state: State, rounds: int, work: Path) -> None:
    seconds: defaultdict[str, Series] = defaultdict(Series)
    saves: defaultdict[str, int] = defaultdict(int)
    for _ in range(rounds):
        for name, options in MODES.items():
            per_step, count = _run(state, work / "training", options)
            seconds[name].append(per_step)
            saves[name] += count
    for name, series in seconds.items():
        slowdown = series.median / seconds["no saves"].median - 1
        print(
            f"  training, {name}: {series} s a step, {slowdown:+.1%}, "
            f"{saves[name] / rounds:.1f} saves in {RUN_SECONDS} s",
            flush=True,
        )
