"""The flags that describe a call, which `bench`, `tune` and `info` share."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

from ..formats.base import GEOMETRIES
from ..formats.catalog import FORMATS
from . import values
from .models import MODELS, model_fields
from .workload import Case, check_size, progress


def add_shape_flag(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument(
        "--shape", type=values.shape, nargs="+", action="extend", metavar="BATCHxLENGTH",
        help=f"such as 4x1024 or 32/8k; default: {default}",
    )  # fmt: skip


def add_case_flags(command: argparse.ArgumentParser) -> None:
    """Each flag that has a `Case` field as its destination overrides the model's value."""
    add, formats = command.add_argument, list(dict.fromkeys(f.name for f in FORMATS))
    count, word = values.count, values.word
    add("--model", type=values.model, choices=MODELS, help="take the flags below from a model")
    add("--tp", type=count, help="ranks that share the model's heads; default: 1")
    add("--format", dest="kv_format", type=word, choices=formats, help="default: fp8")
    add("--heads", type=count, help="default: 16")
    add("--q-len", type=count, help="query tokens; default: 1")
    add("--key-width", type=count, choices=GEOMETRIES, help="default: the format's usual one")
    add("--addressing", type=values.addressing, choices=["contiguous", "indices", "paged", "topk"])
    add("--page-size", type=count, help="for paged and topk; default: 64")
    add("--table-width", type=count, help="for paged: pages in a row of the block table")
    add("--ragged", action="store_true", default=None, help="log-normal lengths about LENGTH")
    add("--topk", type=count, help="tokens that each query token selects; default: 2048")
    add("--extra-format", type=word, choices=formats, help="of a second cache, under topk")
    add("--extra-topk", type=count, help="tokens selected from that cache; default: 512")
    add("--sink", action="store_true", default=None, help="add an attention sink")


def _unused_flags(given: dict[str, Any], fields: dict[str, Any]) -> dict[str, str]:
    """The fields of `given` that a call with these `fields` has no use for, each with the cause."""
    addressing = fields.get("addressing", "contiguous")
    used_with = {"topk": ["topk"], "page_size": ["paged", "topk"], "table_width": ["paged"]}
    unused = {
        name: f"it is for --addressing {' or '.join(kinds)}, and this is {addressing}"
        for name, kinds in used_with.items()
        if addressing not in kinds
    }
    if "extra_format" not in fields:
        unused["extra_topk"] = "it is for a second cache, and there is no --extra-format"
    return {name: cause for name, cause in unused.items() if name in given}


def cases_of(
    options: argparse.Namespace, shapes: Sequence[tuple[int, int]], device: torch.device
) -> list[Case]:
    """A flag that has no effect is named and left out. Scripts pass such, so it is no error."""
    if options.tp is not None and options.model is None:
        raise ValueError("--tp divides the heads of a --model; without one, give --heads")
    if options.tp is not None and options.heads is not None:
        progress("Ignoring --tp: --heads already gives the heads of one rank.")
    ranks = 1 if options.heads else options.tp or 1
    fields = model_fields(options.model, ranks) if options.model else {}
    given = {k: v for k, v in vars(options).items() if k in Case._fields and v is not None}
    if given.keys() & {"topk", "extra_format", "extra_topk"}:
        fields["addressing"] = "topk"
    elif given.keys() & {"page_size", "table_width"}:
        fields.setdefault("addressing", "paged")
    fields |= given
    if "extra_format" in fields and fields["addressing"] != "topk":
        source = "--extra-format" if options.extra_format else f"--model {options.model}"
        raise ValueError(f"{source} has a second cache, which needs --addressing topk")
    for name, cause in _unused_flags(given, fields).items():
        progress(f"Ignoring --{name.replace('_', '-')}: {cause}.")
        del fields[name]
    cases = [Case(*shape, **fields) for shape in shapes]
    for case in cases:
        check_size(case, device)
    return cases
