"""`mla-decode bench`: check each shape, then time it beside a pure read of its bytes."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

import torch

from ..dispatch import choose_launch
from ..hardware import default_device, hardware_of
from ..leaderboard import custom_kernel
from ..reference import relative_error
from ..table import TuningTable
from .timing import BYTES_PER_TOKEN, microseconds, read_microseconds
from .workload import Workload, default_shapes, error_limit, progress


def _measure(
    work: Workload, kv_format: str, backend: str | None, table: TuningTable | None
) -> dict[str, Any]:
    shape, device = work.problem.shape, work.problem.q.device
    call = functools.partial(custom_kernel, work.data, backend=backend, table=table)
    error = relative_error(call(), work.expected)
    chosen = choose_launch(work.problem, backend, table)
    size = shape.batch * shape.kv_len * BYTES_PER_TOKEN[kv_format]
    time = microseconds(call, device)
    return {
        "batch": shape.batch,
        "kv_len": shape.kv_len,
        "backend": chosen.backend,
        "microseconds": time,
        "gb_per_s": size / time / 1e3,
        "times_read": time / read_microseconds(size, device),
        "error": error,
        "correct": error <= error_limit(chosen.choice),
    }


def bench(
    shapes: list[tuple[int, int]] | None,
    kv_format: str,
    heads: int,
    q_len: int,
    backend: str | None,
    table: TuningTable | None,
    json_path: Path | None,
) -> int:
    device = default_device()
    shapes = shapes or default_shapes(device)
    rows = []
    for number, (batch, kv_len) in enumerate(shapes, 1):
        progress(f"[{number}/{len(shapes)}] batch {batch}, length {kv_len}")
        rows.append(
            _measure(Workload(batch, kv_len, kv_format, heads, q_len), kv_format, backend, table)
        )
    geomean = {
        key: statistics.geometric_mean(row[key] for row in rows)
        for key in ("microseconds", "gb_per_s", "times_read")
    }

    name = hardware_of(device).name
    print(f"{name}, torch {torch.__version__}: {kv_format}, {heads} heads, query length {q_len}")
    print(
        f"{'batch':>7} {'length':>8} {'backend':>13} {'µs':>10} {'GB/s':>8} {'x read':>7}    error"
    )
    figures = "{microseconds:10.1f} {gb_per_s:8.1f} {times_read:7.2f}"
    for row in rows:
        line = "{batch:7} {kv_len:8} {backend:>13} " + figures + " {error:8.1e}"
        print(line.format_map(row) + ("" if row["correct"] else "  WRONG"))
    print(f"{'geomean':<31}" + figures.format_map(geomean))
    if json_path is not None:
        settings = {"device": name, "kv_format": kv_format, "heads": heads, "q_len": q_len}
        json_path.write_text(json.dumps({**settings, "shapes": rows, "geomean": geomean}, indent=1))
    return 0 if all(row["correct"] for row in rows) else 1
