"""Draws the docs' chart from what `benchmarks.cold` and `benchmarks.graph` saved."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS = "mla_decode", "mla_decode, paged", "portable", "Read"


def _draw(axes: Any, title: str, rows: list[dict[str, Any]]) -> None:
    """A bar for each case that has a peer. Everyone reads the same pages where they can."""
    ratios = {}
    for row in rows:
        times = row["microseconds"]
        if peers := [time for name, time in times.items() if name not in _OURS]:
            ratios[row["label"]] = min(peers) / times.get("mla_decode, paged", times["mla_decode"])
    colours = ["#1f6feb" if ratio >= 1 else "#d1492e" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    ends = [end for ratio in ratios.values() for end in (ratio - 0.2, ratio + 0.3)]  # with labels
    axes.set(title=title, xlim=(min([0.4, *ends]), max([2.3, *ends])))
    axes.tick_params(labelsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "cold", "graph", "image":
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    cold, graph = (json.loads(path.read_bytes()) for path in (options.cold, options.graph))
    sparse = [
        {**row, "label": f"{name}, {row['label']}"}
        for name in ("v3.2", "v4")
        for row in graph["suites"][name]
    ]

    figure = Figure(figsize=(13, 6), layout="constrained")
    figure.suptitle(f"Speed over the fastest peer's. {graph['device']}")
    panels = figure.subplot_mosaic("abe;cde")
    for key, name in zip("ab", ("bf16", "fp8"), strict=True):
        _draw(panels[key], f"Cold cache, {name}", cold["suites"][name])
    for key, name in zip("cd", ("bf16", "fp8"), strict=True):
        _draw(panels[key], f"In a graph, {name}", graph["suites"][name])
    _draw(panels["e"], "In a graph, sparse", sparse)
    figure.supxlabel("Cases are heads x query tokens, then batch / length", fontsize=9)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
