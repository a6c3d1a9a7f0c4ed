"""Finishing rows: their LSE, their sink, and the zeros of those that see no key."""

import triton
import triton.language as tl

from .arguments import Batch, Results
from .scheduler import Place, count_live, load_clamped, measure
from .slots import row_offsets
from .softmax import LN_2, LOG2_E


@triton.jit
def out_pointers(results: Results, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    offsets = row_offsets(rows, results.token_stride, results.head_stride, S.out_alignment, S)
    return results.out + offsets


@triton.jit
def load_sinks(results: Results, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each row's sink logit, for `finish_rows`. Loaded early, they need not be waited for."""
    sinks = 0.0
    if results.sink is not None:
        sinks = tl.load(results.sink + rows % S.heads)
    return sinks


@triton.jit
def finish_rows(
    results: Results, rows: tl.tensor, wanted: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    sinks: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Store the LSE, and return the factor on the accumulator: -inf and 0 for an empty row.

    If the call asks for the largest scores, `row_max` must be the true maximum.
    """
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    if results.lse is not None:
        lse = tl.where(empty, float("-inf"), (row_max + tl.log2(row_sum)) * LN_2)
        tl.store(results.lse + rows, lse, wanted)
    if results.max_scores is not None:
        tl.store(results.max_scores + rows, tl.where(empty, float("-inf"), row_max * LN_2), wanted)
    if results.sink is not None:
        row_sum += tl.exp2(sinks * LOG2_E - row_max)
    return tl.where(empty, 0.0, 1 / row_sum)


@triton.jit
def _clear_rows(
    results: Results, start: tl.tensor, stop: tl.tensor, stride: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    for first in range(start, stop, stride):
        wanted = first + rows < stop
        tl.store(out_pointers(results, first + rows, S) + columns, 0.0, wanted)
        if results.lse is not None:
            tl.store(results.lse + first + rows, float("-inf"), wanted)
        if results.max_scores is not None:
            tl.store(results.max_scores + first + rows, float("-inf"), wanted)


@triton.jit
def clear_idle_rows(
    results: Results, batch: Batch, place: Place, near: tl.tensor, far: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Give 0 and -inf to the rows that no split writes: those of no sequence, or of an empty one.

    `rows` is (any number, 1) and `columns` is (1, value width). The rest is as for `find_range`,
    whose cursor says whether there are any such rows.
    """
    program, programs, height = tl.program_id(0), tl.num_programs(0), rows.shape[0]
    each = (batch.size + programs - 1) // programs
    live = count_live(batch, near, far)
    for sequence in range(program * each, tl.minimum(program * each + each, live)):
        extent = measure(batch, sequence, place, S)
        stop = tl.where(extent.steps == 0, extent.q_stop, 0) * S.heads
        _clear_rows(results, extent.q_start * S.heads, stop, height, rows, columns, S)
    if batch.qo_indptr is not None:
        low = load_clamped(batch.qo_indptr, 0, batch.total_q)
        high = load_clamped(batch.qo_indptr + live, low, batch.total_q)
        for after in range(2):
            start = tl.where(after == 1, high, 0) * S.heads + program * height
            stop = tl.where(after == 1, batch.total_q, low) * S.heads
            _clear_rows(results, start, stop, programs * height, rows, columns, S)
