"""Where a split's result goes, and how the splits of a shared item become one output.

Only a partition's first and last splits can be shared, so it needs two partials of scratch. A
partial is the softmax's state for `block_m` rows: their accumulators, and each one's max and sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Results
from .output import finish_rows, load_sinks, out_pointers
from .scheduler import Place, SplitGroup
from .softmax import LOWEST


class Partials(NamedTuple):
    acc: tl.tensor  # (partials * block_m, value width)
    stats: tl.tensor  # (partials * block_m, 2): row max, row sum
    notes: tl.tensor  # int32 (programs, 2, 4): the SplitGroup at each end of a program's range


@triton.jit
def lay_out_partials(results: Results, S: tl.constexpr) -> Partials:
    rows = tl.num_programs(0) * (2 * S.block_m)
    stats = results.scratch + rows * S.value_width
    notes = (stats + rows * 2).to(tl.pointer_type(tl.int32), bitcast=True)
    return Partials(results.scratch, stats, notes)


@triton.jit
def partial_row(group: SplitGroup, split: tl.tensor, place: Place, S: tl.constexpr) -> tl.tensor:
    """The first scratch row of a shared item's split number `split`.

    The next shared item starts at this one's last partition or later, so their partials never meet.
    """
    return ((2 * group.first_partition + split) * place.q_blocks + place.q_block) * S.block_m


@triton.jit
def spare_partial(partials: Partials, S: tl.constexpr) -> tl.tensor:
    """The last partial's (block_m, value width) fp32, which no split takes.

    By `partial_row`, only an item that began in the last partition could, and that is not shared.
    """
    return partials.stats - S.block_m * S.value_width


@triton.jit
def no_ends(place: Place) -> tuple:
    """The shared items that a range continues and opens. One that it lacks has no splits."""
    zero = place.partition * 0
    return SplitGroup(zero, zero, zero, zero), SplitGroup(zero, zero, zero, zero)


@triton.jit
def note_end(ends: tl.tuple, group: SplitGroup, place: Place) -> tuple:
    continued, opened = ends
    if group.first_partition < place.partition:
        continued = group
    else:
        opened = group
    return continued, opened


@triton.jit
def store_stats(
    partials: Partials, rows: tl.tensor, wanted: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    tl.store(partials.stats + rows * 2, row_max, wanted)
    tl.store(partials.stats + rows * 2 + 1, row_sum, wanted)


@triton.jit
def _load_stats(partials: Partials, rows: tl.tensor, present: tl.tensor) -> tuple:
    """Each row's max and sum, in one load."""
    both = tl.load(partials.stats.to(tl.pointer_type(tl.int64), bitcast=True) + rows, present, 0)
    row_max = both.to(tl.int32).to(tl.float32, bitcast=True)
    row_sum = (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(present, row_max, LOWEST), row_sum


@triton.jit
def combine_block(
    results: Results, group: SplitGroup, place: Place, rounds: tl.tensor, splits: tl.tensor,
    starts: tl.tensor, within: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Combine runs of an item's outputs, from P splits in each of `rounds`.

    `splits` is (P, 1, 1). The runs begin at elements `starts`, (1, R, 1), and span `within`,
    (1, 1, W), inside one row.
    """
    partials, pitch = lay_out_partials(results, S), place.q_blocks * S.block_m
    rows = starts // S.value_width
    columns = starts - rows * S.value_width  # a remainder would lose its alignment
    wanted = rows < group.rows
    out = out_pointers(results, group.first_row + rows, S) + columns
    sinks = load_sinks(results, group.first_row + rows, S)
    row_sum = (starts * 0).to(tl.float32)
    row_max = row_sum + LOWEST
    combined = ((starts + within) * 0).to(tl.float32)
    for done in range(0, rounds * splits.shape[0], splits.shape[0]):
        first = partial_row(group, done, place, S)
        present = wanted & (splits < group.splits - done)
        acc = partials.acc + (first * S.value_width + starts)
        acc += splits * (pitch * S.value_width) + within
        maxes, sums = _load_stats(partials, first + rows + splits * pitch, present)
        acc = tl.load(acc, present, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxes, 0)[None, :, :])
        rescale, weights = tl.exp2(row_max - new_max), tl.exp2(maxes - new_max)
        row_sum = row_sum * rescale + tl.sum(weights * sums, 0)[None, :, :]
        combined = combined * rescale + tl.sum(weights * acc, 0)[None, :, :]
        row_max = new_max
    rows += group.first_row
    inverse = finish_rows(results, rows, wanted & (columns == 0), row_max, row_sum, sinks)
    tl.store(out + within, combined * inverse, wanted)
