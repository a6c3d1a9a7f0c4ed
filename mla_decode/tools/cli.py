"""Check and time MLA decode, tune it for this GPU, or bundle it for the leaderboard."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .. import __version__
from ..core.device import default_device
from ..leaderboard.bundle import bundle
from ..leaderboard.bundle.contents import kernels_of_backend
from ..leaderboard.bundle.rows import tuned_rows
from ..leaderboard.inputs import BENCHMARK_SHAPES
from ..leaderboard.task import TASK_FORMATS
from ..runtime.registry import BACKENDS
from ..runtime.table_file import TuningTable
from .bench import bench
from .case_flags import add_case_flags, add_shape_flag, cases_of
from .info import info
from .models import INDEXERS
from .step import STEP_SHAPES, add_step_flags, bench_step, indexer_of
from .tune import tune
from .validate import suites, validate
from .values import STDOUT, count, output_path, word, write_output
from .workload import default_shapes, progress

_Command = Callable[[argparse.Namespace], int]
_SMALL_SHAPE = 4, 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mla-decode", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, run: _Command, description: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(run=run)
        return command

    informing = add_command("info", _info, "show the versions, the device and a call's kernel")
    benching = add_command("bench", _bench, "check, then time, each shape")
    validating = add_command("validate", _validate, "check and race all kernels, for a report")
    tuning = add_command("tune", _tune, "find each shape's fastest settings on this GPU")
    bundling = add_command("bundle", _bundle, "write the single file for the leaderboard")

    for command in (informing, benching, tuning):
        add_shape_flag(command, "4x1k" if command is informing else "the leaderboard's eight")
        add_case_flags(command)
    add_step_flags(benching)
    bundling.add_argument("--format", type=word, choices=TASK_FORMATS, help="default: fp8")
    for command in (informing, benching, bundling):
        command.add_argument("--backend", type=word, choices=BACKENDS, help="default: the best")
        command.add_argument("--table", metavar="FILE", help="a table that `tune` wrote")
    benching.add_argument(
        "--json", type=output_path, metavar="FILE", help="save the results; - prints them"
    )

    add_shape_flag(validating, "the leaderboard's eight. The first also resizes all other calls")
    validating.add_argument("--backend", type=word, choices=BACKENDS, help="default: each in turn")
    validating.add_argument(
        "--timeout", type=count, default=900, metavar="SECONDS",
        help="for one kernel on one call, with compiling; default: 900",
    )  # fmt: skip
    validating.add_argument(
        "-o", "--output", type=output_path, default="mla-decode-report.md", metavar="FILE",
        help="default: mla-decode-report.md; - prints it",
    )  # fmt: skip

    tunable = [backend for backend in BACKENDS if backend not in ("torch", "aiter-dynamic")]
    tuning.add_argument("--backend", type=word, choices=tunable, help="default: all")
    tuning.add_argument(
        "--allow", type=word, nargs="+", action="extend", default=[],
        choices=["native-fp8", "hardware-mxfp4"],
        help="gfx950 only: also try the portable kernel with Q and the weights in fp8, which is "
        "not exact, or with the MXFP4 conversion instruction",
    )  # fmt: skip
    tuning.add_argument(
        "-o", "--output", type=output_path, default="tuning.json", metavar="FILE",
        help="the table to write or add to; default: tuning.json",
    )  # fmt: skip
    bundling.add_argument(
        "-o", "--output", type=output_path, required=True, metavar="FILE", help="- prints it"
    )
    return parser


def _load_table(name: str | None, output: Path | None = None) -> TuningTable | None:
    if name is None:
        return None
    path = Path("/dev/stdin" if name == "-" else name).expanduser()
    table = TuningTable.load(path)
    if output is not None and output.is_file() and output.samefile(path):
        raise ValueError(f"{output} is the table, and would be overwritten")
    return table


def _info(options: argparse.Namespace) -> int:
    device = default_device()
    cases = cases_of(options, options.shape or [_SMALL_SHAPE], device)
    return info(cases, device, options.backend, _load_table(options.table))


def _bench(options: argparse.Namespace) -> int:
    device, indexer = default_device(), indexer_of(options)
    shapes = options.shape or default_shapes(device, STEP_SHAPES if indexer else BENCHMARK_SHAPES)
    cases = cases_of(options, shapes, device)
    table = _load_table(options.table, options.json)
    with contextlib.redirect_stdout(sys.stderr if options.json == STDOUT else sys.stdout):
        if indexer is None:
            results = bench(cases, device, options.backend, table)
            if options.model in INDEXERS:
                progress("That is attention alone. --step adds the indexer's scores and top-k.")
        else:
            results = bench_step(cases, device, indexer, options.backend, table)
    if options.json is not None:
        write_output(options.json, json.dumps(results, indent=1) + "\n")
    if skipped := results["out_of_memory"]:
        names = ", ".join("{batch}x{kv_len}".format_map(shape) for shape in skipped)
        progress(f"mla-decode bench: out of memory at {names}. The results cover the other shapes.")
    if not all(row["correct"] for row in results["shapes"]):
        return 1
    return 2 if skipped else 0


def _validate(options: argparse.Namespace) -> int:
    device = default_device()
    cases = suites(options.shape or ([] if device.type == "cuda" else [_SMALL_SHAPE]))
    return validate(cases, device, options.backend, options.timeout, options.output)


def _tune(options: argparse.Namespace) -> int:
    if options.output == STDOUT:
        raise ValueError("--output must be a file, as the table is saved again after each shape")
    device = default_device()
    cases = cases_of(options, options.shape or default_shapes(device), device)
    return tune(cases, device, options.backend, options.allow, options.output)


def _bundle(options: argparse.Namespace) -> int:
    table = _load_table(options.table, options.output)
    text = bundle(options.format, options.backend, table)
    write_output(options.output, text)
    if table and not tuned_rows(table, options.format, kernels_of_backend(options.backend)):
        progress("Ignoring the entries of --table: none is for this task, format and backend.")
    with contextlib.redirect_stdout(sys.stderr if options.output == STDOUT else sys.stdout):
        print(f"Wrote {options.output}, {len(text.encode())} bytes.")
        if table is not None:
            print(f"Because of its table, it runs only on: {table._device.name}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        print(f"mla-decode {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"mla-decode {options.command}: interrupted", file=sys.stderr)
        return 130
