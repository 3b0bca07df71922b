"""Measures libckpt beside torch.save, safetensors, Distributed Checkpoint and ZipNN."""

import argparse
import gc
import os
import tempfile
import warnings
from pathlib import Path

import figures
import rounds
import torch
from mirror import measure_mirror
from savers import CORES, PEERS
from states import States
from training import measure_training

from ckpt import _core

EXTRAS = ("first", "overlap", "emergency", "memory", "codec", "growth", "training", "mirror")
USUAL_EXTRAS = EXTRAS[:5]

# Each of the other peers takes from ten seconds to minutes for one round of 50,000 tensors.
PEERS_FOR_SMALL = ("torch", "safetensors")


def parse_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("--dir", type=Path, default=".", help="on the disk to measure; needs five times the state's size")
    add("--device", default="cpu", help="where the state lives")
    add(
        "--instructions",
        choices=("portable", "avx2", "avx512"),
        default="avx512",
        help="use none beyond these",
    )
    add("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    add("--seconds", type=float, default=60, help="make fewer rounds of a state that would take longer")
    add("--states", nargs="*", choices=States.NAMES, default=States.USUAL_NAMES)
    add("--peers", nargs="*", choices=PEERS, help="by default, all that are quick enough for the state")
    add("--extras", nargs="*", choices=EXTRAS, default=USUAL_EXTRAS)
    add("--from-scratch", action="store_true", help="download no weights")
    add("--chart", type=Path, help="draw the first state's times into this picture")
    return parser.parse_args()


def measure_state(states: States, name: str, settings: argparse.Namespace, work: Path) -> rounds.Results:
    state = getattr(states, name)()
    peers = settings.peers
    if peers is None:
        peers = list(PEERS_FOR_SMALL if name == "small" else PEERS)
    gc.collect()
    gc.freeze()  # Collections between the rounds would otherwise take longer than the rounds.
    results = rounds.compare(state, peers, settings.rounds, settings.seconds, work)
    count = min(results.rounds, 3)
    if "first" in settings.extras:
        rounds.add_first_saves(state, count, work, results)
    if "overlap" in settings.extras:
        rounds.add_overlapped(state, results.rounds, work, results)
    if "emergency" in settings.extras:
        rounds.add_emergency(state, count, work, results)
    if "memory" in settings.extras:
        rounds.add_memory(state, work, results)
    if "codec" in settings.extras:
        rounds.add_codecs(state, "zipnn" in peers, settings.instructions, work, results)
    figures.print_seconds(name, results)
    if "training" in settings.extras and state.train_step:
        measure_training(state, min(settings.rounds, 3), work)
    gc.unfreeze()
    return results


def measure(settings: argparse.Namespace, work: Path) -> None:
    instructions = _core.limit_instructions(settings.instructions)
    if settings.instructions != "avx512":  # PyTorch reads this at its first operation.
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2" if instructions == "avx2" else "default"
    states = States(settings.device, pretrained=not settings.from_scratch)
    device = (
        torch.cuda.get_device_name(settings.device) if settings.device.startswith("cuda") else settings.device
    )
    print(f"{CORES} cores with {instructions}, PyTorch {torch.__version__}, {device}")
    results = {name: measure_state(states, name, settings, work) for name in settings.states}
    if results:
        figures.print_table(results)
    if settings.chart:
        figures.draw(results[settings.states[0]], settings.chart)
    if "growth" in settings.extras:
        for what, small, large in (
            ("bytes", (140, 1 << 18), (140, 10 << 18)),
            ("tensors", (5000,), (50_000,)),
        ):
            save, restore = rounds.growth(states.small(*small), states.small(*large), settings.rounds, work)
            print(f"ten times the {what}: {save:.1f}x the time to durable, {restore:.1f}x to restore")
    if "mirror" in settings.extras:
        measure_mirror(states.float32(), states.lora(), settings.rounds, work)


def main() -> None:
    settings = parse_settings()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="ckpt-bench-", dir=settings.dir) as work:
        measure(settings, Path(work))


if __name__ == "__main__":
    main()
