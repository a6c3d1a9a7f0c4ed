"""Draws the README's chart from what `benchmarks.compare --json` saved."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from mla_decode.leaderboard import TASK_FORMATS
from mla_decode.tools.timing import BYTES_PER_TOKEN

_COLOURS = {
    "mla_decode": "#1f6feb",
    "FlashMLA": "#e08a1e",
    "FlashInfer": "#8c8c8c",
    "aiter": "#c33",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    saved = json.loads(options.results.read_bytes())
    shapes, times = saved["leaderboard"]["shapes"], saved["leaderboard"]["microseconds"]

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(f"Speed as a share of a pure read's. {saved['device']}")
    legend = {}
    for axes, kv_format in zip(figure.subplots(1, 3, sharey=True), TASK_FORMATS, strict=True):
        names = [name for name in _COLOURS if f"{name}, {kv_format}" in times]
        for at, name in enumerate(names):
            pairs = zip(times[f"Read, {kv_format}"], times[f"{name}, {kv_format}"], strict=True)
            shares = [100 * floor / time for floor, time in pairs]
            places = [x + (at - (len(names) - 1) / 2) * 0.28 for x in range(len(shapes))]
            legend[name] = axes.bar(places, shares, 0.28, color=_COLOURS[name])
        axes.set_xticks(range(len(shapes)), shapes, rotation=45)
        title = f"{kv_format}, {BYTES_PER_TOKEN[kv_format]} bytes a token"
        axes.set(title=title, xlabel="batch / length", ylim=(0, 100))
        axes.yaxis.set_major_formatter("{x:.0f}%")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
