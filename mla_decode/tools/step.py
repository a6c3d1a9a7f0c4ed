"""`mla-decode bench --step`: check a sparse model's step, and show how its time divides."""

import argparse
import functools
from typing import Any

import torch

from ..reference import relative_error
from ..runtime.table_file import TuningTable
from . import values
from .bench import measure_attention, measure_shapes, print_heading, untimed_errors
from .models import INDEXERS, Indexer
from .step_workload import INDEX_FORMATS, SCORE_LIMIT, StepWorkload
from .timing import microseconds, read_microseconds
from .workload import Case, within_limits

STEP_SHAPES = [(batch, 1024 * k) for batch in (1, 16, 64) for k in (8, 32, 128)]
_PARTS = "scores", "selection", "attention"


def add_step_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--step", action="store_true",
        help="time a sparse --model's whole step: its indexer's scores, torch.topk and attention. "
        "The default shapes are then batches of 1, 16 and 64 by 8k, 32k and 128k",
    )  # fmt: skip
    command.add_argument(
        "--index-heads", type=values.count,
        help="for --step; default: the model's, which --tp does not divide",
    )  # fmt: skip
    command.add_argument(
        "--index-format", type=values.word, choices=INDEX_FORMATS, help="for --step; default: fp8"
    )


def indexer_of(options: argparse.Namespace) -> Indexer | None:
    """None without --step. Raises if the flags describe no step."""
    model = options.model
    if not options.step:
        if options.index_heads or options.index_format:
            flag = "--index-heads" if options.index_heads else "--index-format"
            raise ValueError(f"{flag} is for --step; without it only attention is timed")
        return None
    if model not in INDEXERS:
        cause = f"{model} has none" if model else "none was given"
        raise ValueError(f"--step needs a --model with an indexer ({', '.join(INDEXERS)}); {cause}")
    spec = INDEXERS[model]
    if options.addressing not in (None, "topk"):
        raise ValueError(f"--step attends to a selection, not --addressing {options.addressing}")
    if options.extra_format and spec.compression == 1:
        raise ValueError(f"--extra-format adds a second cache, and the step of {model} has none")
    if options.topk and options.topk % spec.pool:
        raise ValueError(f"--topk must be a multiple of {spec.pool}, as {model} selects such pools")
    return spec._replace(
        heads=options.index_heads or spec.heads, key_format=options.index_format or spec.key_format
    )


def _measure(
    case: Case, device: torch.device, spec: Indexer, backend: str | None, table: TuningTable | None
) -> dict[str, Any]:
    """A row as `bench` saves it, whose time and bytes are those of the whole step."""
    other_errors = untimed_errors(case, device, backend, table)
    work = StepWorkload(case, device, spec, backend)
    row, errors = measure_attention(work, other_errors, backend, table), work.index_errors()
    step = functools.partial(work.step, backend=backend, table=table)
    row["errors"]["step"] = relative_error(step(), work.expected)
    attention_error = float(torch.tensor([*row["errors"].values()]).max())  # which keeps a NaN
    is_correct = within_limits(row["errors"], row["exact"])
    parts = {
        "scores": (microseconds(work.score, device), errors["scores"]),
        "selection": (
            microseconds(functools.partial(work.select, work.score()), device),
            errors["selection"],
        ),
        "attention": (row["microseconds"], attention_error),
    }
    time = microseconds(step, device)
    size = work.index_bytes_read() + work.bytes_read()
    total = sum(part_time for part_time, _ in parts.values())
    return row | {
        "microseconds": time,
        "gb_per_s": size / time / 1e3,
        "times_read": time / read_microseconds(size, device),
        "correct": is_correct and all(error <= SCORE_LIMIT for error in errors.values()),
        "parts": {
            name: {"microseconds": part_time, "share": part_time / total, "error": error}
            for name, (part_time, error) in parts.items()
        },
    }


def _print_table(rows: list[dict[str, Any]], on_gpu: bool) -> None:
    unit, size = ("µs", 1) if on_gpu else ("ms", 1e3)
    times = "".join(f"{name:>15}" for name in _PARTS)
    print(
        f"{'batch':>7} {'length':>8} {'kernel':>12} {f'step {unit}':>10}{times}",
        "  error: scores selection attention",
    )
    for row in rows:
        parts = [row["parts"][name] for name in _PARTS]
        times = "".join(f"{p['microseconds'] / size:10.1f}{p['share']:5.0%}" for p in parts)
        errors = "".join(f"{part['error']:10.1e}" for part in parts)
        verdict = "  WRONG" if not row["correct"] else "" if row["exact"] else "  inexact"
        print(
            "{batch:7} {kv_len:8} {kernel:>12}".format_map(row),
            f"{row['microseconds'] / size:10.1f}{times}      {errors}{verdict}",
        )
    print("Each part is timed alone, and its share is of their sum. The kernel is attention's.")
    print("Selection is torch.topk and a look-up of slots, not an engine's own faster kernel.")
    if not on_gpu:
        print("This ran on a CPU. Its times and shares say nothing of a GPU's.")


def bench_step(
    cases: list[Case],
    device: torch.device,
    spec: Indexer,
    backend: str | None,
    table: TuningTable | None,
) -> dict[str, Any]:
    """Prints the results, and returns them as `--json` saves them."""
    results = measure_shapes(
        cases, device, lambda case: _measure(case, device, spec, backend, table)
    )
    print_heading(results, f"; {spec.heads} index heads on {spec.key_format} keys")
    _print_table(results["shapes"], device.type == "cuda")
    return results | {"indexer": spec._asdict()}
