"""The results as a table of ratios, and as a chart."""

from collections.abc import Callable
from pathlib import Path

from rounds import Results
from savers import PEERS

PEER_NAMES = [it.name for it in PEERS.values()]
TITLES = {
    "blocked": "Training blocked",
    "durable": "Time to durable",
    "cold": "Restore, cold cache",
    "warm": "Restore, warm cache",
}


def _median(results: Results, what: str, who: str) -> float:
    return dict(results.times)[what, who].median


def _ratio(what: str, who: str, ours: str = "libckpt") -> Callable[[Results], str]:
    return lambda it: f"{_median(it, what, ours) / _median(it, what, who):.2f}x"


def _speedup(what: str) -> Callable[[Results], str]:
    def text(it: Results) -> str:
        seconds, who = min((_median(it, what, who), who) for who in PEER_NAMES if (what, who) in it.times)
        return f"{seconds / _median(it, what, 'libckpt'):.2f}x {who}"

    return text


def _rates(who: str) -> Callable[[Results], str]:
    return lambda it: ", ".join(
        f"{it.raw_bytes / 1e9 / _median(it, way, who):.1f}" for way in ("encode", "decode")
    )


def _disk_speeds(results: Results) -> str:
    written = results.new_bytes / _median(results, "durable", "raw write")
    return f"{written / 1e9:.1f}, {results.sizes['libckpt'] / _median(results, 'cold', 'raw read') / 1e9:.1f}"


ROWS: dict[str, Callable[[Results], str]] = {
    "GB of tensors": lambda it: f"{it.raw_bytes / 1e9:.2f}",
    "rounds": lambda it: str(it.rounds),
    "the disk's raw write and read, GB/s": _disk_speeds,
    "blocked / a plain copy": _ratio("blocked", "plain copy"),
    "blocked / `async_save`": _ratio("blocked", "DCP async_save"),
    "blocked, overlapped / a plain copy": _ratio("blocked", "plain copy", "libckpt, overlapped"),
    "blocked, first save / a later one": _ratio("blocked", "libckpt", "libckpt, first save"),
    "the same after a resume": _ratio("blocked", "libckpt", "libckpt, first after a resume"),
    "durable: faster than the fastest peer": _speedup("durable"),
    "durable / the raw write": _ratio("durable", "raw write"),
    "emergency save / a usual one": _ratio("durable", "libckpt", "libckpt, emergency"),
    "cold restore: faster than the fastest peer": _speedup("cold"),
    "warm restore / safetensors": _ratio("warm", "safetensors"),
    "size / raw": lambda it: f"{it.sizes['libckpt'] / it.raw_bytes:.3f}",
    "size / ZipNN": lambda it: f"{it.sizes['libckpt'] / it.sizes['ZipNN']:.3f}",
    "encode, decode on one thread, GB/s": _rates("libckpt"),
    "the same for ZipNN": _rates("ZipNN"),
    "bytes written / bytes changed": lambda it: f"{it.new_bytes / it.changing_bytes:.2f}",
    "MiB beyond staging; streaming; restoring": lambda it: "; ".join(
        str(it.memory[name] >> 20) for name in ("staged", "streamed", "restoring")
    ),
}


def print_seconds(name: str, results: Results) -> None:
    print(f"\n{name}: seconds, as median (least to most)")
    for (what, who), series in sorted(results.times.items(), key=lambda it: (it[0][0], it[1].median)):
        print(f"  {what:8} {who:20} {series}", flush=True)


def print_table(results: dict[str, Results]) -> None:
    def cell(figure: Callable[[Results], str], it: Results) -> str:
        try:
            return figure(it)
        except (KeyError, ValueError):  # that peer was left out
            return "-"

    print("\n| | " + " | ".join(results) + " |\n" + "|---" * (len(results) + 1) + "|")
    for title, figure in ROWS.items():
        print(f"| {title} | " + " | ".join(cell(figure, it) for it in results.values()) + " |")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4.6), layout="constrained")
    for axes, (what, title) in zip(figure.subplots(2, 2).flat, TITLES.items(), strict=True):
        rows = [(who, it) for (kind, who), it in results.times.items() if kind == what and "first" not in who]
        rows.sort(key=lambda row: -row[1].median)
        colours = [
            "#1668c1" if "libckpt" in who else "#888" if who in PEER_NAMES else "#ccc" for who, _ in rows
        ]
        medians = [it.median for _, it in rows]
        spreads = [[it.median - min(it) for _, it in rows], [max(it) - it.median for _, it in rows]]
        bars = axes.barh([who for who, _ in rows], medians, xerr=spreads, color=colours, ecolor="#333")
        axes.bar_label(bars, [f"{it:.3f}" for it in medians], padding=3, fontsize=9)
        axes.set_title(f"{title}, seconds", loc="left", fontsize=11)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
