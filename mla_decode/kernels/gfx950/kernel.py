"""The gfx950 decode kernel. `combine_kernel` finishes what it splits.

Each wave attends to its own tokens with its own softmax, and the four meet once for each split.
So the tile loop never stores to LDS, before which the compiler would wait for every load.

Nor does it rescale. Weights are bf16 and have fp32's range, so they can be taken relative to a
*reference* that the first tile fixes. If later scores rise too far above it, the split runs again.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy, mfma

from ..common.arguments import Batch, Queries, Results, Source
from ..common.combine import lay_out_partials, no_ends, note_end, partial_row, store_stats
from ..common.output import clear_idle_rows, finish_rows, load_sinks, out_pointers
from ..common.scheduler import Split, find_group, find_place, find_range, first_span, take_split
from ..common.slots import load_cache_scale, query_pointers
from ..common.softmax import LOWEST, count_visible, load_score_scale
from ..common.two_launches import leave_notes
from .layouts import WAVES, mfma_layout, spread, wave_range
from .operands import load_q_operand, read_keys, read_values, restore_columns
from .ring import Ring, allocate_ring, as_accumulators, request_tile
from .window import Window, open_window, slide_window

# Exponents of two: of the first tile's largest weight, and of the largest that is kept.
_FIRST_WEIGHT = gl.constexpr(-32.0)
_LARGEST_WEIGHT = gl.constexpr(64.0)


class WaveSoftmax(NamedTuple):
    acc: gl.tensor  # (waves, rows, value width)
    reference: gl.tensor  # (waves, rows), like the rest
    row_max: gl.tensor
    row_sum: gl.tensor
    rounded_sum: gl.tensor  # of the weights as they went into `acc`


@gluon.jit
def _attend_by_waves(
    ring: Ring, window: Window, queries: Queries, source: Source, split: Split,
    reference: gl.tensor, scale: gl.tensor, S: gl.constexpr,
) -> WaveSoftmax:  # fmt: skip
    """One pass over the split. A row whose `reference` is LOWEST takes it from its first tokens."""
    tokens: gl.constexpr = S.block_n // WAVES
    SCORES: gl.constexpr = mfma_layout(32)
    rows = wave_range(S.block_m, 0, gl.SliceLayout(2, SCORES))
    rows = gl.minimum(rows, split.rows - 1)  # spare rows repeat the last
    q_latent, q_rope = query_pointers(queries, gl.maximum(split.first_row + rows, 0), S)
    q_latent, q_rope = load_q_operand(q_latent, S.kv.latent), load_q_operand(q_rope, S.kv.rope)
    visible = count_visible(split, rows, S)[:, :, None] if S.causal else split.stop
    acc = gl.zeros([WAVES, S.block_m, S.value_width], gl.float32, mfma_layout(tokens))
    sums = gl.zeros([WAVES, S.block_m, tokens], gl.float32, SCORES)
    rounded_sums, row_max = sums, gl.full_like(reference, LOWEST)

    for step in range(gl.cdiv(split.stop - split.start, S.block_n)):
        request_tile(ring, (step + 1) & 1, source, window.next_slots, S)
        async_copy.wait_group(1)
        scales, following = slide_window(ring, window, source, first_span(split, S), S)
        latent, rope = ring.latent.index(step & 1), ring.rope.index(step & 1)
        scores = mfma(q_rope, read_keys(rope, scales[1], S.kv.rope), gl.zeros_like(sums))
        scores = mfma(q_latent, read_keys(latent, scales[0], S.kv.latent), scores)
        positions = gl.where(window.slots < 0, 2**31 - 1, window.positions)
        positions = spread(positions, gl.SliceLayout(1, SCORES))[:, None, :]
        scores = gl.where(positions < visible, scores * scale, float("-inf"))
        row_max = gl.maximum(row_max, gl.max(scores, 2))
        reference = gl.where(reference == LOWEST, row_max - _FIRST_WEIGHT, reference)
        weights = gl.exp2(scores - reference[:, :, None])
        rounded = weights.to(gl.bfloat16)
        sums, rounded_sums = sums + weights, rounded_sums + rounded.to(gl.float32)
        rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, acc.type.layout, tokens // 4))
        acc = mfma(rounded, read_values(latent, scales[2], window.slots, S.kv.latent), acc)
        window = following

    async_copy.wait_group(0)
    return WaveSoftmax(acc, reference, row_max, gl.sum(sums, 2), gl.sum(rounded_sums, 2))


@gluon.jit
def _merge_waves(ring: Ring, state: WaveSoftmax, OUT: gl.constexpr, S: gl.constexpr) -> tuple:
    """The split's accumulator, row max and row sum.

    Dividing by the rounded weights' sum takes out the error that they have in common.
    """
    accs = as_accumulators(ring)
    accs.store(restore_columns(state.acc, S.kv.latent))
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    stats = ()
    for field in gl.static_range(1, 5):
        stats += (gl.allocate_shared_memory(gl.float32, [WAVES, S.block_m], plain, state[field]),)
    STATS: gl.constexpr = gl.SliceLayout(2, OUT)
    row_max = gl.max(stats[1].load(STATS), 0)
    factors = gl.exp2(stats[0].load(STATS) - row_max[None, :])
    row_sum = gl.sum(stats[2].load(STATS) * factors, 0)
    rounded_sum = gl.sum(stats[3].load(STATS) * factors, 0)
    factors *= gl.where(rounded_sum == 0, 0.0, row_sum / rounded_sum)[None, :]
    acc = gl.sum(accs.load(OUT) * factors[:, :, None], 0)
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return acc, gl.convert_layout(row_max, ROWS, True), gl.convert_layout(row_sum, ROWS, True)


@gluon.jit
def gfx950_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    """The first tile is requested outside the loop, and so before all that is hoisted out of it.

    The program's notes are free until its end, and meanwhile serve as the ring's zeros.
    """
    OUT: gl.constexpr = gl.BlockedLayout([WAVES, 1, 4], [1, 4, 16], [1, WAVES, 1], [2, 1, 0])
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, gl.SliceLayout(0, OUT)))
    columns = gl.arange(0, S.value_width, gl.SliceLayout(0, gl.SliceLayout(0, OUT)))[None, :]
    sequences = gl.arange(0, 256, gl.BlockedLayout([1], [64], [WAVES], [0]))
    place, partials = find_place(batch.q_blocks, S), lay_out_partials(results, S)
    scale, unit = load_score_scale(queries), load_cache_scale(batch.kv, S.kv)
    cursor = find_range(batch, place, sequences, sequences, S)
    busy, ends = cursor.step < cursor.stop, no_ends(place)
    split, cursor = take_split(batch, cursor, place, sequences, S)
    ring = allocate_ring(partials.notes + gl.program_id(0) * 8, S)
    window = open_window(ring, batch.kv, first_span(split, S), S)
    unset = gl.full([WAVES, S.block_m], LOWEST, gl.float32, gl.SliceLayout(2, mfma_layout(32)))
    reference, scale = unset, scale * unit

    while busy:
        state = _attend_by_waves(ring, window, queries, batch.kv, split, reference, scale, S)
        overflowed = state.row_max - state.reference > _LARGEST_WEIGHT
        if gl.max(gl.max(overflowed.to(gl.int32), 1), 0) > 0:
            reference = state.row_max - _FIRST_WEIGHT
        else:
            acc, row_max, row_sum = _merge_waves(ring, state, OUT, S)
            group, wanted = find_group(split, cursor.steps, place, S), rows < split.rows
            if group.splits > 1:
                at = rows + partial_row(group, place.partition - group.first_partition, place, S)
                partial = partials.acc + at[:, None] * S.value_width
                gl.store(partial + columns, acc * unit, wanted[:, None])
                store_stats(partials, at, wanted, row_max, row_sum)
                ends = note_end(ends, group, place)
            else:
                at = rows + split.first_row
                sinks = load_sinks(results, at, S)
                acc *= (finish_rows(results, at, wanted, row_max, row_sum, sinks) * unit)[:, None]
                gl.store(out_pointers(results, at, S)[:, None] + columns, acc, wanted[:, None])
            busy, reference = cursor.step < cursor.stop, unset
            if busy:
                split, cursor = take_split(batch, cursor, place, sequences, S)
        if busy:
            window = open_window(ring, batch.kv, first_span(split, S), S)

    async_copy.wait_group(0)
    leave_notes(results, ends, S)
    if cursor.idle_tokens > 0:
        clear_idle_rows(results, batch, place, sequences, sequences, rows[:, None], columns, S)
