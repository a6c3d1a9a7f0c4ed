"""A flattened decode call goes to the dispatcher, or into the graph that is being traced."""

import functools
import json
from typing import Any

import torch

from ..core.graph_op import graph_op
from ..core.scalars import LARGEST_FACTOR, finite_number, whole_number
from ..core.tensor_meta import require_tensor
from ..formats.base import GEOMETRIES
from ..problem.call import Factors, Operands, Options, Result
from ..problem.describe import describe_call
from ..problem.index_check import check_index_values
from ..runtime.dispatch import run_decode
from ..runtime.table_file import TuningTable, table_from_document
from .growing import holds_sequences, on_flat_cache


def check_numbers(options: Options, factors: Factors) -> tuple[Options, Factors]:
    """Also makes NumPy's numbers Python's."""
    if options.equal_length is not None and type(options.equal_length) is not int:
        options = options._replace(equal_length=whole_number("equal_length", options.equal_length))
    if options.max_sms is not None:
        if (max_sms := whole_number("max_sms", options.max_sms)) < 1:
            raise ValueError(f"max_sms must be at least 1, not {max_sms}")
        options = options._replace(max_sms=max_sms)
    if options.shard is not None:
        rank, ranks, block = (whole_number("each of shard's counts", n) for n in options.shard)
        options = options._replace(shard=(rank, ranks, block))
    sm_scale, kv, extra = factors
    if type(sm_scale) is float and extra is None and abs(sm_scale) <= LARGEST_FACTOR:
        if kv is None or (type(kv) is float and abs(kv) <= LARGEST_FACTOR):
            return options, factors
    return options, Factors(
        finite_number("sm_scale", sm_scale),
        None if kv is None else finite_number("cache scale", kv),
        None if extra is None else finite_number("extra cache scale", extra),
    )


def check_table(table: TuningTable | None) -> TuningTable | None:
    if not (table is None or isinstance(table, TuningTable)):
        raise TypeError(f"table must come from TuningTable.load, not be a {type(table).__name__}")
    return table


@functools.lru_cache(maxsize=16)
def table_from_text(text: str | None) -> TuningTable | None:
    return None if text is None else table_from_document(json.loads(text))


def empty_output(q: torch.Tensor, q_rope: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """For tracing. If q has no width that we know, the op will say so when it runs."""
    key_width = require_tensor("q", q).shape[-1] + (0 if q_rope is None else q_rope.shape[-1])
    widths = [latent for width, (latent, _) in GEOMETRIES.items() if width == key_width]
    return q.new_empty((*q.shape[:2], sum(widths)), dtype=dtype)


def run_eagerly(
    operands: Operands,
    options: Options,
    factors: Factors,
    table: TuningTable | None,
    check_indices: bool,
    lse: torch.Tensor | None = None,
) -> Result:
    """It skips torch's dispatcher, to save host time."""
    if table is not None:
        check_table(table)
    options, factors = check_numbers(options, factors)
    if isinstance(operands.kv, torch.Tensor) and holds_sequences(operands.kv):
        if check_indices:  # before they are translated, so that an error shows the caller's
            check_index_values(describe_call(operands, options, factors), operands)
        (operands, options), check_indices = on_flat_cache(operands, options), False
    return run_decode(operands, options, factors, table, check_indices, lse)


def _decode_into(written: list[torch.Tensor], *values: Any) -> None:
    take = iter(values).__next__
    out, lse, max_scores = (*written, None, None)[:3]
    operands = Operands._make([*(take() for _ in Operands._fields[:-2]), max_scores, out])
    plain, shard = [take() for _ in Options._fields[:-1]], (take(), take(), take())
    options = Options._make([*plain, None if shard[0] is None else shard])
    factors = Factors(take(), take(), take())
    run_eagerly(operands, options, factors, table_from_text(take()), take(), lse)


_decode_op = graph_op("decode", _decode_into)


def submit(
    operands: Operands,
    options: Options,
    factors: Factors,
    table: TuningTable | None = None,
    check_indices: bool = False,
) -> Result:
    """A call with `operands.max_scores` must also ask for the LSE."""
    if not torch.compiler.is_compiling():
        return run_eagerly(operands, options, factors, table, check_indices)
    table = check_table(table)
    out, lse = operands.out, None
    if out is None:
        out = empty_output(operands.q, operands.q_rope, operands.q.dtype)
    if options.with_lse:
        lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    _decode_op(
        [result for result in (out, lse, operands.max_scores) if result is not None],
        *operands[:-2], *options[:-1], *(options.shard or (None, None, None)), *factors,
        None if table is None else table._text, bool(check_indices),
    )  # fmt: skip
    return out, lse
