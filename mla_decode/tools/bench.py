"""`mla-decode bench`: check each shape, then time it beside a pure read of its bytes."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from ..core.device import describe_device
from ..runtime.dispatch import choose
from ..runtime.table_file import TuningTable
from ..runtime.tuning import tuned_configs
from .timing import microseconds, read_microseconds
from .workload import SCORE_KINDS, Case, Workload, progress, within_limits


def untimed_errors(
    case: Case, device: torch.device, backend: str | None, table: TuningTable | None
) -> dict[str, float]:
    """Of the scores that are not flat. Call it first, so that no two workloads exist at once."""
    return {
        scores: Workload(case, device, scores).error(backend=backend, table=table)
        for scores in SCORE_KINDS
        if scores != "flat"
    }


def measure_attention(
    work: Workload, other_errors: dict[str, float], backend: str | None, table: TuningTable | None
) -> dict[str, Any]:
    """`work` has flat scores."""
    case, device = work.case, work.device
    errors = {"flat": work.error(backend=backend, table=table)} | other_errors
    problem, size = work.problem(backend), work.bytes_read()
    kernel, config = choose(problem, table)
    tuned = table is not None and config in tuned_configs(table, problem)
    if table is not None and not tuned:
        progress("  The table has no entry for this call, so it takes the default settings.")
    time = microseconds(work.call(backend=backend, table=table), device)
    return {
        "batch": case.batch,
        "kv_len": case.kv_len,
        "backend": backend or kernel.backends[0],
        "kernel": kernel.name,
        "tuned": tuned,
        "microseconds": time,
        "gb_per_s": size / time / 1e3,
        "times_read": time / read_microseconds(size, device),
        "error": errors["flat"],
        "errors": errors,
        "exact": kernel.is_exact(config),
        "correct": within_limits(errors, kernel.is_exact(config)),
    }


def _print_table(rows: list[dict[str, Any]], geomean: dict[str, float], on_gpu: bool) -> None:
    heading = f"{'µs':>10} {'GB/s':>8} {'x read':>7}" if on_gpu else f"{'ms':>10}"

    def figures(row: dict[str, Any]) -> str:
        if on_gpu:
            return "{microseconds:10.1f} {gb_per_s:8.1f} {times_read:7.2f}".format_map(row)
        return f"{row['microseconds'] / 1e3:10.1f}"

    print(f"{'batch':>7} {'length':>8} {'kernel':>12} {heading}   error: flat   peaked     sink")
    for row in rows:
        errors = " ".join(f"{row['errors'][scores]:8.1e}" for scores in SCORE_KINDS)
        verdict = "  WRONG" if not row["correct"] else "" if row["exact"] else "  inexact"
        print(
            "{batch:7} {kv_len:8} {kernel:>12}".format_map(row),
            figures(row),
            " " * 4,
            errors + verdict,
        )
    print(f"{'geomean':<29}", figures(geomean))
    if not on_gpu:
        print(f"The {rows[0]['backend']} backend ran on a CPU. These times say nothing of a GPU's.")


def _is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's allocator has a class for it. Loading a kernel can run out too."""
    words = str(error).lower().replace("_", " ")
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in words


def measure_shapes(
    cases: list[Case], device: torch.device, measure: Callable[[Case], dict[str, Any]]
) -> dict[str, Any]:
    """The results, as `--json` saves them. A shape that runs out of memory is left out."""
    rows, skipped = [], []
    for number, case in enumerate(cases, 1):
        progress(f"[{number}/{len(cases)}] batch {case.batch}, length {case.kv_len}")
        try:
            rows.append(measure(case))
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            progress(f"  {error}")
            skipped.append({"batch": case.batch, "kv_len": case.kv_len})
    if not rows:
        raise torch.OutOfMemoryError("every shape ran out of memory")
    geomean = {
        key: statistics.geometric_mean(row[key] for row in rows)
        for key in ("microseconds", "gb_per_s", "times_read")
    }
    settings = {key: value for key, value in cases[0]._asdict().items() if key not in rows[0]}
    figures = {"shapes": rows, "geomean": geomean, "out_of_memory": skipped}
    return {"device": describe_device(device).name, **settings, **figures}


def print_heading(results: dict[str, Any], more: str = "") -> None:
    call = "{kv_format}, {addressing}, {heads} heads, query length {q_len}".format_map(results)
    print(f"{results['device']}, torch {torch.__version__}: {call}{more}")


def bench(
    cases: list[Case], device: torch.device, backend: str | None, table: TuningTable | None
) -> dict[str, Any]:
    """Prints the results, and returns them."""

    def measure(case: Case) -> dict[str, Any]:
        errors = untimed_errors(case, device, backend, table)
        return measure_attention(Workload(case, device), errors, backend, table)

    results = measure_shapes(cases, device, measure)
    print_heading(results)
    _print_table(results["shapes"], results["geomean"], device.type == "cuda")
    return results
