"""The measurements. Rounds are interleaved, so that a slow minute hits all savers alike."""

import shutil
import subprocess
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


@dataclass
class Results:
    raw_bytes: int
    changing_bytes: int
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
    results.sizes[saver.name] = bytes_under(saver.newest())
    sync_all(saver.newest(), evict=True)
    for tensor in tensors:
        tensor.zero_()
    quiesce()
    results.times["cold", saver.name].append(seconds_for(saver.restore))
    if not all(copy.equal(it.cpu()) for copy, it in zip(copies, tensors, strict=True)):
        raise RuntimeError(f"{saver.name} did not restore the state")
    fill_cache(saver.newest())
    quiesce()
    results.times["warm", saver.name].append(seconds_for(saver.restore))


def compare(state: State, peers: list[str], rounds: int, work: Path) -> Results:
    results = Results(bytes_in(state.tensors), state.changing_bytes)
    tensors = list(state.tensors.values())
    copies = [torch.empty_like(it, device="cpu", pin_memory=it.is_cuda) for it in tensors]

    def plain_copy() -> None:
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)

    raw = RawFile(work / "raw", tensors[0].cpu().flatten().view(torch.uint8).numpy().tobytes())
    others = [PEERS[name](state, work / name) for name in peers]
    with libckpt(state, work / "ours") as ours:
        for number in range(rounds + 1):
            if number == 1:  # round 0 only warms the buffers, so its times are dropped
                first = results.times["blocked", ours.name]
                results.times.clear()
                results.times["blocked", "libckpt, first save"] = first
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
    shutil.rmtree(work / "raw")
    return results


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
    for name, options in (("staged", {}), ("streamed", {"async_": False})):
        with libckpt(state, work / "ours", **options) as ours:
            results.memory[name] = extra_memory(lambda ours=ours: (ours.start(), ours.finish()))  # type: ignore[misc]
            results.memory["restoring"] = extra_memory(ours.restore)
    results.memory["staged"] -= results.raw_bytes


def add_codecs(state: State, with_zipnn: bool, rounds: int, work: Path, results: Results) -> None:
    """Times the codecs from memory to memory, on one thread. The copy of ZipNN's input is not timed."""
    saved = ckpt.save(work / "codec", {"tensors": state.tensors}, step=1)
    zipnn = Zipnn(state, work, threads=1).codec if with_zipnn else None
    for _ in range(rounds):
        encode, decode = map(float, subprocess.check_output(["ckpt-bench-codec", saved.path]).split())
        results.times["encode", "libckpt"].append(encode)
        results.times["decode", "libckpt"].append(decode)
        if not zipnn:
            continue
        encode = decode = 0
        packed: list[bytes] = []
        for tensor in state.tensors.values():
            numbers = tensor.to("cpu", copy=True).flatten()
            encode += seconds_for(partial(lambda it, into: into.append(zipnn.compress(it)), numbers, packed))
            decode += seconds_for(partial(zipnn.decompress, packed.pop()))
        results.times["encode", "ZipNN"].append(encode)
        results.times["decode", "ZipNN"].append(decode)
    shutil.rmtree(work / "codec")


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


def busy_run(state: State, steps: int, rounds: int, work: Path) -> dict[str, Series]:
    """Times real training steps, with and without a save after the first."""

    def train(ours: Libckpt | None) -> None:
        for step in range(steps):
            assert state.train_step
            state.train_step()
            if ours and step == 0:
                ours.start()
        if ours:
            ours.finish()

    times: dict[str, Series] = defaultdict(Series)
    with libckpt(state, work / "a") as default, libckpt(state, work / "b", overlap=True) as overlapped:
        for number in range(rounds + 1):
            for name, ours in (("no save", None), ("default", default), ("overlapped", overlapped)):
                if ours:
                    ours.clear()
                quiesce()
                seconds = seconds_for(partial(train, ours))
                if number:
                    times[name].append(seconds)
    return times
