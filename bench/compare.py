"""Measures libckpt beside torch.save, safetensors, Distributed Checkpoint and ZipNN."""

import argparse
import tempfile
import warnings
from pathlib import Path

import figures
import rounds
import torch
from mirror import measure_mirror
from savers import CORES, PEERS
from states import States

EXTRAS = ("memory", "codec", "growth", "busy", "mirror")
BUSY_STEPS = 5


def parse_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--dir", type=Path, default=".", help="on the disk to measure; needs 8 GB")
    parser.add_argument("--device", default="cpu", help="where the state lives")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5)
    parser.add_argument("--states", nargs="*", choices=States.NAMES, default=States.NAMES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--extras", nargs="*", choices=EXTRAS, default=EXTRAS)
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    parser.add_argument("--chart", type=Path, help="draw the first state's times into this picture")
    return parser.parse_args()


def measure(settings: argparse.Namespace, work: Path) -> None:
    states = States(settings.device, pretrained=not settings.from_scratch)
    print(f"{CORES} cores, PyTorch {torch.__version__}, {settings.device}, {settings.rounds} rounds")
    results = {}
    for name in settings.states:
        state = getattr(states, name)()
        results[name] = result = rounds.compare(state, settings.peers, settings.rounds, work)
        rounds.add_overlapped(state, settings.rounds, work, result)
        if "memory" in settings.extras:
            rounds.add_memory(state, work, result)
        if "codec" in settings.extras:
            rounds.add_codecs(state, "zipnn" in settings.peers, settings.rounds, work, result)
        figures.print_seconds(name, result)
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
    if "busy" in settings.extras:
        times = rounds.busy_run(states.float32(), BUSY_STEPS, settings.rounds, work)
        for name, series in times.items():
            print(
                f"{BUSY_STEPS} real steps, {name}: {series} s, {series.median / times['no save'].median:.2f}x"
            )
    if "mirror" in settings.extras:
        measure_mirror(states.float32(), states.lora(), settings.rounds, work)


def main() -> None:
    settings = parse_settings()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="ckpt-bench-", dir=settings.dir) as work:
        measure(settings, Path(work))


if __name__ == "__main__":
    main()
