"""What the comparisons share: their flags, their entrants, and their Markdown and JSON."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from mla_decode import flash_mla
from mla_decode.tools.workload import Case, Workload, progress

from .peers import Call, installed_peers, sparse_decode

Figures = dict[str, tuple[float, float | None]]  # each entrant's µs and error


def label(case: Case) -> str:
    length = case.kv_len if case.kv_len % 1024 else f"{case.kv_len // 1024}k"
    size = f"{case.batch}/{length}"
    if case.addressing == "topk":
        size = f"batch {case.batch}, top {case.topk}" + f" + {case.extra_topk}" * bool(
            case.extra_format
        )
    return f"{case.heads} x {case.q_len}, {size}"


def entrants(case: Case, left_out: Sequence[str]) -> dict[str, Callable[[Workload], Call]]:
    ours = {"mla_decode": lambda w: w.call(), "portable": lambda w: w.call(backend="portable")}
    if case.addressing == "topk":  # so that it too writes an LSE, in FlashMLA's layout
        ours["mla_decode"] = lambda w: sparse_decode(flash_mla, w)
    return {
        name: run for name, run in (ours | installed_peers(case)).items() if name not in left_out
    }


def mebibytes_beyond_results(call: Callable[[], Any]) -> float:
    """The most memory that a call takes beside the tensors that it returns."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return beyond / 2**20


def _print_suite(suite: str, rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))
    print(f"\n| {suite}, µs | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for row in rows:
        cells = [f"{row['microseconds'][n]:.1f}" if n in row["microseconds"] else "" for n in names]
        print(f"| {row['label']} | {' | '.join(cells)} |")
    times = [[row["microseconds"].get(name) for row in rows] for name in names]
    cells = [f"{statistics.geometric_mean(column):.1f}" if all(column) else "" for column in times]
    print(f"| Geomean | {' | '.join(cells)} |")
    errors = [torch.tensor([r["error"][n] for r in rows if n in r["error"]]) for n in names]
    cells = [f"{column.max():.1e}" if len(column) else "" for column in errors]
    print(f"| Worst error | {' | '.join(cells)} |", flush=True)


def run_comparison(
    description: str | None,
    suites: Mapping[str, Sequence[Case]],
    measure: Callable[[Case, Sequence[str]], Figures],
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--suite", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--without", nargs="+", default=[], metavar="ENTRANT")
    parser.add_argument("--json", type=Path, metavar="FILE", help="for `benchmarks.chart`")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    device = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    print(device)
    saved: dict[str, list[dict[str, Any]]] = {}
    for suite in options.suite:
        saved[suite] = []
        for case in suites[suite]:
            progress(f"{suite}: {label(case)}")
            figures = measure(case, options.without).items()
            times = {name: round(time, 2) for name, (time, _) in figures}
            errors = {
                name: float(f"{error:.2e}") for name, (_, error) in figures if error is not None
            }
            saved[suite].append({"label": label(case), "microseconds": times, "error": errors})
        _print_suite(suite, saved[suite])
        if options.json is not None:
            options.json.write_text(json.dumps({"device": device, "suites": saved}) + "\n")
