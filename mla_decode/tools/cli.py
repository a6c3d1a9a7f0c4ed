"""Check and time MLA decode, tune it for this GPU, or bundle it for the leaderboard."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..core.device import default_device
from ..formats.base import GEOMETRIES
from ..formats.catalog import FORMATS
from ..leaderboard.bundle import bundle
from ..leaderboard.task import TASK_FORMATS
from ..runtime.registry import BACKENDS
from ..runtime.table_file import TuningTable
from .bench import bench
from .models import MODELS, model_fields
from .tune import tune
from .workload import Case, check_size, default_shapes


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


def _add_case_flags(command: argparse.ArgumentParser) -> None:
    """Each flag that has a `Case` field as its destination overrides the model's value."""
    add, formats = command.add_argument, list(dict.fromkeys(f.name for f in FORMATS))
    add(
        "--shape", type=_shape, nargs="+", action="extend", metavar="BATCHxLENGTH",
        help="default: the leaderboard's eight",
    )  # fmt: skip
    add("--model", type=str.lower, choices=MODELS, help="take the flags below from a model")
    add("--tp", type=_positive, help="ranks that share the model's heads; default: 1")
    add("--format", dest="kv_format", type=str.lower, choices=formats, help="default: fp8")
    add("--heads", type=_positive, help="default: 16")
    add("--q-len", type=_positive, help="query tokens; default: 1")
    add("--key-width", type=int, choices=GEOMETRIES, help="default: the format's usual one")
    add("--addressing", type=str.lower, choices=["contiguous", "indices", "paged", "topk"])
    add("--page-size", type=_positive, help="for paged and topk; default: 64")
    add("--table-width", type=_positive, help="pages in a row of the block table")
    add("--ragged", action="store_true", default=None, help="log-normal lengths about LENGTH")
    add("--topk", type=_positive, help="tokens that each query token selects; default: 2048")
    add("--extra-format", type=str.lower, choices=formats, help="of a second cache, under topk")
    add("--extra-topk", type=_positive, help="default: 512")
    add("--sink", action="store_true", default=None, help="add an attention sink")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mla-decode", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    benching = commands.add_parser("bench", help="check, then time, each shape")
    tuning = commands.add_parser("tune", help="find each shape's fastest settings on this GPU")
    bundling = commands.add_parser("bundle", help="write the single file for the leaderboard")
    for command in (benching, tuning):
        _add_case_flags(command)
    bundling.add_argument("--format", type=str.lower, choices=TASK_FORMATS, help="default: fp8")
    for command in (benching, bundling):
        command.add_argument(
            "--backend", type=str.lower, choices=BACKENDS, help="default: the best"
        )
        command.add_argument("--table", metavar="FILE", help="a table that `tune` wrote")
    benching.add_argument("--json", type=_output_path, metavar="FILE", help="save the results")
    tunable = [backend for backend in BACKENDS if backend not in ("torch", "aiter-dynamic")]
    tuning.add_argument("--backend", type=str.lower, choices=tunable, help="default: all")
    tuning.add_argument(
        "--allow", nargs="+", action="extend", default=[], choices=["native-fp8", "hardware-mxfp4"],
        help="gfx950 only: also try the portable kernel with Q and the weights in fp8, which is "
        "not exact, or with the MXFP4 conversion instruction",
    )  # fmt: skip
    tuning.add_argument(
        "-o", "--output", type=_output_path, default="tuning.json", metavar="FILE",
        help="the table to write or add to; default: tuning.json",
    )  # fmt: skip
    bundling.add_argument("-o", "--output", type=_output_path, required=True, metavar="FILE")
    return parser


def _cases(options: argparse.Namespace, device: torch.device) -> list[Case]:
    if options.tp is not None and options.model is None:
        raise ValueError("--tp divides the heads of a --model; without one, give --heads")
    fields = model_fields(options.model, options.tp or 1) if options.model else {}
    given = {k: v for k, v in vars(options).items() if k in Case._fields and v is not None}
    if given.keys() & {"topk", "extra_format", "extra_topk"}:
        fields["addressing"] = "topk"
    elif given.keys() & {"page_size", "table_width"}:
        fields.setdefault("addressing", "paged")
    cases = [Case(*shape, **fields | given) for shape in options.shape or default_shapes(device)]
    for case in cases:
        check_size(case, device)
    return cases


def _load_table(name: str | None, output: Path | None) -> TuningTable | None:
    if name is None:
        return None
    table = TuningTable.load(name)
    if output is not None and output.exists() and output.samefile(Path(name).expanduser()):
        raise ValueError(f"{output} is the table, and would be overwritten")
    return table


def _run(options: argparse.Namespace) -> int:
    if options.command != "bundle":
        cases = _cases(options, device := default_device())
        if options.command == "tune":
            return tune(cases, device, options.backend, options.allow, options.output)
        table = _load_table(options.table, options.json)
        return bench(cases, device, options.backend, table, options.json)
    table = _load_table(options.table, options.output)
    options.output.write_text(bundle(options.format, options.backend, table), encoding="utf-8")
    print(f"Wrote {options.output}, {options.output.stat().st_size} bytes.")
    if table is not None:
        print(f"Because of its table, it runs only on: {table._device.name}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _run(options)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        print(f"mla-decode {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"mla-decode {options.command}: interrupted", file=sys.stderr)
        return 130
