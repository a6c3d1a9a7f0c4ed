"""`mla-decode tune`: time every candidate that passes the accuracy check, and keep the fastest."""

import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ..backends.aiter_backend import aiter_refusal
from ..backends.aiter_plan import default_splits
from ..config import LaunchConfig, default_workers, most_workers, offered_tilings
from ..dispatch import triton_refusal
from ..hardware import Hardware, default_device, hardware_of
from ..leaderboard import custom_kernel
from ..problem import Problem
from ..reference import relative_error
from ..table import Entry, TuningTable, table_entries
from .timing import microseconds
from .workload import Workload, default_shapes, error_limit, progress


def candidates(
    problem: Problem, hardware: Hardware, backend: str | None, allowed: Collection[str]
) -> Iterator[LaunchConfig | int]:
    shape, cores = problem.shape, hardware.cores
    if backend != "triton" and aiter_refusal(problem, hardware) is None:
        usual = default_splits(shape.batch, shape.kv_len, cores)
        most = -(-cores // shape.batch)  # more than this gives the same plan
        yield from sorted({usual} | {min(most, n) for n in (1, 2, 4, 8, 16, 24, 32, 64)})
    if backend == "aiter":
        return
    for tiling in offered_tilings(shape.kv_format, hardware.arch):
        enough_rows = tiling.rows < 2 * max(16, shape.heads * shape.q_len)
        if enough_rows and tiling.arithmetic in ("exact", *allowed):
            usual, most = default_workers(shape, tiling, cores), most_workers(shape, tiling, cores)
            counts = {usual // 4, usual // 2, usual, usual * 2, cores, 2 * cores, shape.batch}
            for workers in sorted({max(1, min(count, most)) for count in counts}):
                yield LaunchConfig(tiling, workers)


def _label(choice: LaunchConfig | int) -> str:
    if isinstance(choice, int):
        return f"aiter, {choice} splits"
    sizes = "{kernel} {arithmetic}, tile {tile}, {rows} rows, {warps} warps, {stages} stages"
    return f"{sizes.format_map(choice.tiling._asdict())}, {choice.workers} workers"


def _tune_shape(
    work: Workload, hardware: Hardware, backend: str | None, allowed: Collection[str]
) -> list[Entry]:
    """The best of each kernel, so that the table also serves calls that its winner cannot."""
    best: dict[str, Entry] = {}
    for choice in candidates(work.problem, hardware, backend, allowed):
        trial = TuningTable(hardware, [Entry(work.problem.shape, choice, 1.0)])
        call = functools.partial(custom_kernel, work.data, table=trial)
        error = relative_error(call(), work.expected)
        if not error <= error_limit(choice):
            progress(f"  {_label(choice)}: dropped, error {error:.1e}")
            continue
        time = round(microseconds(call, work.problem.q.device), 2)
        progress(f"  {_label(choice)}: {time:.1f} µs")
        kernel = "aiter" if isinstance(choice, int) else choice.tiling.kernel
        if kernel not in best or time < best[kernel].microseconds:
            best[kernel] = Entry(work.problem.shape, choice, time)
    return list(best.values())


def tune(
    shapes: list[tuple[int, int]] | None,
    kv_format: str,
    heads: int,
    q_len: int,
    backend: str | None,
    allowed: Collection[str],
    path: Path,
) -> int:
    device = default_device()
    hardware = hardware_of(device)
    if refusal := triton_refusal(device):
        raise ValueError(f"there is nothing to tune without the Triton backend: {refusal}")
    earlier = table_entries(TuningTable.load(path), hardware) if path.exists() else ()
    shapes = shapes or default_shapes(device)
    entries: list[Entry] = []
    for number, (batch, kv_len) in enumerate(shapes, 1):
        progress(f"[{number}/{len(shapes)}] batch {batch}, length {kv_len}")
        work = Workload(batch, kv_len, kv_format, heads, q_len)
        if backend == "aiter" and (refusal := aiter_refusal(work.problem, hardware)):
            raise ValueError(f"backend 'aiter' cannot run this shape: {refusal}")
        found = _tune_shape(work, hardware, backend, allowed)
        if not found:
            progress(f"No candidate passed the accuracy check, so {path} is not written.")
            return 1
        winner = min(found, key=lambda entry: entry.microseconds)
        print(f"{batch}x{kv_len}: {winner.microseconds:.1f} µs with {_label(winner.choice)}")
        entries += found

    tuned = {entry.shape for entry in entries}
    entries += [e for e in earlier if e.shape not in tuned or backend not in (None, e.backend)]
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(TuningTable(hardware, entries)._text, encoding="utf-8")
    draft.replace(path)  # in one step, so that an interruption leaves the earlier table whole
    print(f"Wrote {path} for {hardware.name}.")
    return 0
