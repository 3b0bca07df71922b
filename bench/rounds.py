"""The measurements. Rounds are interleaved, so that a slow minute hits all savers alike."""

import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import RawFile, Series, bytes_under, extra_memory, fill_cache, quiesce, seconds_for, sync_all
from savers import PEERS, Libckpt, Saver, Zipnn
from states import State, bytes_in

import ckpt

FREE_STEP_SECONDS = 0.5

# Training goes on for this long, for each GB of the state, before a run's first save.
FIRST_SAVE_SECONDS = 1.0

# A peer that is this far behind another in every time is measured only once.
HOPELESS = 1.5


@dataclass
class Results:
    raw_bytes: int
    changing_bytes: int
    rounds: int = 0
    times: defaultdict[tuple[str, str], Series] = field(default_factory=lambda: defaultdict(Series))
    sizes: dict[str, int] = field(default_factory=dict)
    new_bytes: int = 0  # the bytes that libckpt's last checkpoint wrote rather than linked
    memory: dict[str, int] = field(default_factory=dict)


@contextmanager
def libckpt(state: State, folder: Path, **options: Any) -> Iterator[Libckpt]:
    saver = Libckpt(state, folder, **options)
    try:
        yield saver
    finally:
        saver.manager.close()
        shutil.rmtree(folder)


def _save_and_restore(saver: Saver, copies: list[torch.Tensor], results: Results) -> None:
    tensors = list(saver.state.tensors.values())
    saver.clear()
    quiesce()
    blocked = seconds_for(saver.start)
    results.times["durable", saver.name].append(blocked + seconds_for(saver.finish))
    results.times["blocked", saver.name].append(blocked)
    results.sizes.setdefault(saver.name, bytes_under(saver.newest()))  # Every saver has the first round.
    sync_all(saver.newest(), evict=True)
    for tensor in tensors:
        tensor.zero_()
    quiesce()
    results.times["cold", saver.name].append(seconds_for(saver.restore))
    if not all(it.equal(copy.to(it.device)) for copy, it in zip(copies, tensors, strict=True)):
        raise RuntimeError(f"{saver.name} did not restore the state")
    fill_cache(saver.newest())
    quiesce()
    results.times["warm", saver.name].append(seconds_for(saver.restore))


def _contenders(peers: list[Saver], results: Results) -> list[Saver]:
    def is_close(peer: Saver, what: str) -> bool:
        return min(results.times[what, peer.name]) < HOPELESS * min(
            min(results.times[what, it.name]) for it in peers
        )

    return [it for it in peers if any(is_close(it, what) for what in ("blocked", "durable", "cold", "warm"))]


def compare(state: State, peers: list[str], rounds: int, seconds: float, work: Path) -> Results:
    """Makes at least one round, and no more than fit into `seconds`."""
    started = time.monotonic()
    results = Results(bytes_in(state.tensors), state.changing_bytes)
    tensors = list(state.tensors.values())
    copies = [torch.empty_like(it, device="cpu", pin_memory=it.is_cuda) for it in tensors]

    def plain_copy() -> None:
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)

    raw = RawFile(work / "raw", tensors[0].cpu().flatten().view(torch.uint8).numpy().tobytes())
    others = [PEERS[name](state, work / name) for name in peers]
    with libckpt(state, work / "ours") as ours:
        plain_copy()
        for saver in (ours, *(it for it in others if it.keeps_memory)):
            saver.warm_up()
        last_round = 0.0
        while results.rounds < rounds and (
            not results.rounds or time.monotonic() + last_round < started + seconds
        ):
            round_started = time.monotonic()
            state.update()
            quiesce()
            results.times["blocked", "plain copy"].append(seconds_for(plain_copy))
            _save_and_restore(ours, copies, results)
            results.new_bytes = bytes_under(ours.newest(), only_new=True)
            for saver in others:
                _save_and_restore(saver, copies, results)
                saver.clear()
            results.times["durable", "raw write"].append(raw.write_seconds(results.new_bytes))
            if results.new_bytes < results.sizes[ours.name]:
                raw.write_seconds(results.sizes[ours.name])
            results.times["cold", "raw read"].append(raw.read_seconds())
            others = _contenders(others, results)
            results.rounds, last_round = results.rounds + 1, time.monotonic() - round_started
    shutil.rmtree(work / "raw")
    return results


def add_first_saves(state: State, rounds: int, work: Path, results: Results) -> None:
    for _ in range(rounds):
        for name in ("libckpt, first save", "libckpt, first after a resume"):
            ours = Libckpt(state, work / "ours")
            state.update()
            time.sleep(FIRST_SAVE_SECONDS * results.raw_bytes / 1e9)
            quiesce()
            results.times["blocked", name].append(seconds_for(ours.start))
            ours.manager.close()
        shutil.rmtree(work / "ours")


def add_emergency(state: State, rounds: int, work: Path, results: Results) -> None:
    """Times the path of an emergency save, which streams the live tensors to the disk and links no file."""
    with libckpt(state, work / "ours", async_=False, share_unchanged=False) as ours:
        for _ in range(rounds):
            ours.clear()
            quiesce()
            results.times["durable", "libckpt, emergency"].append(seconds_for(ours.start))


def add_overlapped(state: State, rounds: int, work: Path, results: Results) -> None:
    with libckpt(state, work / "ours", overlap=True) as ours:
        for number in range(rounds + 1):
            state.update()
            ours.clear()
            quiesce()
            blocked = ours.blocked_around(FREE_STEP_SECONDS)
            if number:
                results.times["blocked", "libckpt, overlapped"].append(blocked)


def add_memory(state: State, work: Path, results: Results) -> None:
    # The Manager is made within the measurement, because it prepares the staging memory at once.
    def save(**options: Any) -> None:
        with libckpt(state, work / "ours", **options) as ours:
            ours.warm_up()

    results.memory["staged"] = extra_memory(save) - results.raw_bytes
    results.memory["streamed"] = extra_memory(partial(save, async_=False))
    with libckpt(state, work / "ours", async_=False) as ours:
        ours.warm_up()
        results.memory["restoring"] = extra_memory(ours.restore)


def add_codecs(state: State, with_zipnn: bool, instructions: str, work: Path, results: Results) -> None:
    """Times the codecs from memory to memory, on one thread. The copy of ZipNN's input is not timed."""
    saved = ckpt.save(work / "codec", {"tensors": state.tensors}, step=1)
    for _ in range(3):
        encode, decode = map(
            float, subprocess.check_output(["ckpt-bench-codec", saved.path, instructions]).split()
        )
        results.times["encode", "libckpt"].append(encode)
        results.times["decode", "libckpt"].append(decode)
    shutil.rmtree(work / "codec")
    if not with_zipnn:
        return
    zipnn = Zipnn(state, work, threads=1).codec
    encode = decode = 0
    packed: list[bytes] = []
    for tensor in state.tensors.values():
        numbers = tensor.to("cpu", copy=True).flatten()
        encode += seconds_for(partial(lambda it, into: into.append(zipnn.compress(it)), numbers, packed))
        decode += seconds_for(partial(zipnn.decompress, packed.pop()))
    results.times["encode", "ZipNN"].append(encode)
    results.times["decode", "ZipNN"].append(decode)


def growth(small: State, large: State, rounds: int, work: Path) -> tuple[float, float]:
    """Returns how many times as long the large state takes to save durably, and to restore."""
    times: defaultdict[tuple[str, int], Series] = defaultdict(Series)
    with libckpt(small, work / "small") as first, libckpt(large, work / "large") as second:
        for number in range(rounds + 1):
            for index, ours in enumerate((first, second)):
                ours.state.update()
                ours.clear()
                quiesce()
                durable = seconds_for(ours.start) + seconds_for(ours.finish)
                fill_cache(ours.newest())
                if number:
                    times["save", index].append(durable)
                    times["restore", index].append(seconds_for(ours.restore))
    return (
        times["save", 1].median / times["save", 0].median,
        times["restore", 1].median / times["restore", 0].median,
    )
