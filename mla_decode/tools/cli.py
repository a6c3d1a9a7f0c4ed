"""Check and time MLA decode, tune it for this GPU, or bundle it for the leaderboard."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..config import ERROR_LIMITS
from ..dispatch import BACKENDS
from ..leaderboard import TASK_FORMATS
from ..table import TuningTable
from .bench import bench
from .bundle import bundle
from .tune import tune


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*[x,]\s*(\d+)(k?)\s*", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not BATCHxLENGTH, such as 4x1024 or 32x8k")
    return _positive(match[1]), _positive(match[2]) * (1024 if match[3] else 1)


def _output_path(text: str) -> Path:
    """Checked first, so that no long run ends unable to save."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder, not a file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{path.parent} is not a folder that can be written to")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mla-decode", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    benching = commands.add_parser("bench", help="check, then time, each shape")
    tuning = commands.add_parser("tune", help="find each shape's fastest settings on this GPU")
    bundling = commands.add_parser("bundle", help="write the single file for the leaderboard")
    for command in (benching, tuning):
        command.add_argument(
            "--shape", type=_shape, nargs="+", action="extend", metavar="BATCHxLENGTH",
            help="default: the leaderboard's eight",
        )  # fmt: skip
        command.add_argument("--heads", type=_positive, default=16, help="default: 16")
        command.add_argument("--q-len", type=_positive, default=1, help="query tokens; default: 1")
    for command in (benching, tuning, bundling):
        command.add_argument(
            "--format", type=str.lower, choices=TASK_FORMATS,
            default=None if command is bundling else "fp8", help="of the cache; default: fp8",
        )  # fmt: skip
    for command in (benching, bundling):
        command.add_argument(
            "--backend", type=str.lower, choices=BACKENDS, help="default: the best"
        )
        command.add_argument("--table", metavar="FILE", help="a table that `tune` wrote")
    benching.add_argument("--json", type=_output_path, metavar="FILE", help="save the results")
    tuning.add_argument(
        "--backend", type=str.lower, choices=["triton", "aiter"], help="default: both"
    )
    tuning.add_argument(
        "--allow", nargs="+", action="extend", default=[], choices=list(ERROR_LIMITS)[1:],
        help="gfx950 only: also try fp8 Q and weights (error up to 5e-2), or the MXFP4 "
        "conversion instruction (up to 5e-3; never run by its authors)",
    )  # fmt: skip
    tuning.add_argument(
        "-o", "--output", type=_output_path, default="tuning.json", metavar="FILE",
        help="the table to write or add to; default: tuning.json",
    )  # fmt: skip
    bundling.add_argument("-o", "--output", type=_output_path, required=True, metavar="FILE")
    return parser


def _run(options: argparse.Namespace) -> int:
    if options.command == "tune":
        work = options.shape, options.format, options.heads, options.q_len
        return tune(*work, options.backend, options.allow, options.output)
    table = None if options.table is None else TuningTable.load(options.table)
    if options.command == "bench":
        work = options.shape, options.format, options.heads, options.q_len
        return bench(*work, options.backend, table, options.json)
    options.output.write_text(bundle(options.format, options.backend, table), encoding="utf-8")
    print(f"Wrote {options.output}, {options.output.stat().st_size} bytes.")
    if table is not None:
        print(f"Because of its table, it runs only on: {table._hardware.name}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _run(options)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        print(f"mla-decode {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
