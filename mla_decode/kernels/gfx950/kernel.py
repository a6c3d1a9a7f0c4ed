"""The gfx950 decode kernel. `combine_kernel` finishes what it splits.

Each team of waves attends to its own tokens with its own softmax, and they merge once a split.
So the tile loop never stores to LDS, before which the compiler would wait for every load.

Nor does it rescale. Weights are bf16 and have fp32's range, so they can be taken relative to a
*reference* that the first tile fixes. If later scores rise too far above it, the split runs again.
Only an fp16 cache needs fp16 weights, and so a reference that follows the row max.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..common.arguments import Batch, Queries, Results, Source
from ..common.combine import (
    lay_out_partials,
    no_ends,
    note_end,
    partial_row,
    spare_partial,
    store_stats,
)
from ..common.output import clear_idle_rows, finish_rows, load_sinks, out_pointers
from ..common.scheduler import (
    Span,
    Split,
    extra_span,
    find_group,
    find_place,
    find_range,
    first_span,
    take_split,
)
from ..common.slots import load_cache_scale, query_pointers
from ..common.softmax import LOWEST, count_visible, load_score_scale
from ..common.two_launches import leave_notes
from .layouts import WAVES, count_teams, mfma_layout, team_range
from .parts import count_parts, part_at
from .products import add_part_scores, add_part_values, load_q_part, restore_columns
from .ring import (
    Ring,
    allocate_ring,
    finish_reads,
    quarters_at,
    request_tile,
    share_accumulator,
    view_for_extra,
)
from .scales import find_scales
from .window import Window, follow_q, open_window, slide_window

# Exponents of two: of the first tile's largest weight, and of the largest that is kept.
_FIRST_WEIGHT = gl.constexpr(-32.0)
_LARGEST_WEIGHT = gl.constexpr(64.0)
_LARGEST_FP16_WEIGHT = gl.constexpr(14.0)


class TeamSoftmax(NamedTuple):
    accs: tuple  # (teams, rows, width) for each part of the value
    reference: gl.tensor  # (teams, rows). LOWEST until the row has seen a token.
    row_max: gl.tensor
    sums: gl.tensor  # of the weights: (teams, rows, tokens), added up across lanes only at the end
    rounded_sums: gl.tensor  # of the weights as they went into `accs`


@gluon.jit
def _start_softmax(reference: gl.tensor, S: gl.constexpr) -> TeamSoftmax:
    teams: gl.constexpr = count_teams(S)
    tokens: gl.constexpr = S.block_n // WAVES
    LAYOUT: gl.constexpr = mfma_layout(teams, tokens)
    accs, sums = (), gl.zeros([teams, S.block_m, tokens], gl.float32, mfma_layout(teams))
    for at in gl.static_range(count_parts(S.kv, S.value_width)):
        accs += (gl.zeros([teams, S.block_m, part_at(S.kv, at).width], gl.float32, LAYOUT),)
    return TeamSoftmax(accs, reference, gl.full_like(reference, LOWEST), sums, sums)


@gluon.jit
def _rescale(accs: gl.tuple, factors: gl.tensor) -> tuple:
    factors, scaled = gl.convert_layout(factors, gl.SliceLayout(2, accs[0].type.layout), True), ()
    for at in gl.static_range(len(accs)):
        scaled += (accs[at] * factors[:, :, None],)
    return scaled


@gluon.jit
def _take_turn(
    state: TeamSoftmax, q: gl.tuple, quarters: gl.tuple, loaded_scales: gl.tuple, seen: gl.tensor,
    scale: gl.tensor, F: gl.constexpr,
) -> TeamSoftmax:  # fmt: skip
    """Each team adds a quarter of a tile to its state. `seen` masks the scores."""
    IN_FP16: gl.constexpr = F.latent.encoding == "fp16"
    accs, reference, row_max, sums, rounded_sums = state
    key_scales, value_scales = find_scales(quarters, loaded_scales, F)
    scores = gl.zeros_like(sums)
    for at in gl.static_range(len(q) - 1, -1, -1):
        scores = add_part_scores(scores, q[at], quarters[at], key_scales[at], part_at(F, at))
    scores = gl.where(seen, scores * scale, float("-inf"))
    row_max = gl.maximum(row_max, gl.max(scores, 2))
    if IN_FP16:
        factors = gl.exp2(reference - (row_max - _LARGEST_FP16_WEIGHT))
        reference, accs = row_max - _LARGEST_FP16_WEIGHT, _rescale(accs, factors)
        sums, rounded_sums = sums * factors[:, :, None], rounded_sums * factors[:, :, None]
    else:
        reference = gl.where(reference == LOWEST, row_max - _FIRST_WEIGHT, reference)
    weights = gl.exp2(scores - reference[:, :, None])
    rounded, added = weights.to(gl.float16 if IN_FP16 else gl.bfloat16), ()
    for at in gl.static_range(len(accs)):
        added += (add_part_values(accs[at], rounded, quarters[at], value_scales, part_at(F, at)),)
    rounded_sums += rounded.to(gl.float32)
    return TeamSoftmax(added, reference, row_max, sums + weights, rounded_sums)


@gluon.jit
def _attend_by_teams(
    state: TeamSoftmax, ring: Ring, window: Window, queries: Queries, source: Source, split: Split,
    span: Span, scale: gl.tensor, F: gl.constexpr, S: gl.constexpr,
) -> TeamSoftmax:  # fmt: skip
    """Adds one cache's tokens to the state. `window` has requested their first tile."""
    teams: gl.constexpr = count_teams(S)
    tokens: gl.constexpr = S.block_n // WAVES
    rows = team_range(teams, S.block_m, 0, gl.SliceLayout(2, mfma_layout(teams)))
    rows = gl.minimum(rows, split.rows - 1)  # spare rows repeat the last
    q_latent, q_rope = query_pointers(queries, gl.maximum(split.first_row + rows, 0), S)
    q = ()
    for at in gl.static_range(count_parts(F)):
        q += (load_q_part(q_latent, q_rope, part_at(F, at), S),)
    window = follow_q(window, source, span, F, S)
    visible = count_visible(split, rows, S)[:, :, None] if S.causal else span.stop
    in_quarter = team_range(teams, tokens, 0, gl.SliceLayout(1, mfma_layout(teams)))

    for tile in range(gl.cdiv(span.stop - span.start, S.block_n)):
        request_tile(ring, (tile + 1) & 1, source, window.next_slots, F, S)
        async_copy.wait_group(1)
        scales, following = slide_window(ring, window, source, span, F, S)
        positions = gl.where(window.slots < 0, 2**31 - 1, window.positions)
        for turn in range(WAVES // teams):
            seen = gl.gather(positions, turn * tokens + in_quarter, 1)[:, None, :] < visible
            quarters = quarters_at(ring, tile & 1, turn, S)
            state = _take_turn(state, q, quarters, scales, seen, scale, F)
        window = following
        if teams < WAVES:  # the next request overwrites what other waves have been reading
            finish_reads()

    async_copy.wait_group(0)
    return state


@triton.constexpr_function
def _merging_layout(teams: int) -> gl.BlockedLayout:
    """A lane holds the same values of every team."""
    return gl.BlockedLayout([teams, 1, 4], [1, 4, 16], [1, 4, 1], [2, 1, 0])


@gluon.jit
def _share_rows(values: gl.tensor) -> gl.shared_memory_descriptor:
    """Puts a (teams, rows) tensor in LDS, for the other waves to read."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    return gl.allocate_shared_memory(gl.float32, values.shape, plain, values)


@gluon.jit
def _merge_teams(ring: Ring, state: TeamSoftmax, S: gl.constexpr) -> tuple:
    """The split's (rows, width) accumulator for each part of the value, its row max and row sum.

    Dividing by the rounded weights' sum takes out the error that they have in common.
    """
    MERGING: gl.constexpr = _merging_layout(count_teams(S))
    STATS: gl.constexpr = gl.SliceLayout(2, MERGING)
    shared = ()
    for at in gl.static_range(len(state.accs)):
        shared += (
            share_accumulator(ring.buffers[at], restore_columns(state.accs[at], part_at(S.kv, at))),
        )
    references, maxima = _share_rows(state.reference), _share_rows(state.row_max)
    sums = _share_rows(gl.sum(state.sums, 2))
    rounded_sums = _share_rows(gl.sum(state.rounded_sums, 2))
    row_max = gl.max(maxima.load(STATS), 0)
    factors = gl.exp2(references.load(STATS) - row_max[None, :])
    row_sum = gl.sum(sums.load(STATS) * factors, 0)
    rounded_sum = gl.sum(rounded_sums.load(STATS) * factors, 0)
    factors *= gl.where(rounded_sum == 0, 0.0, row_sum / rounded_sum)[None, :]
    accs = ()
    for at in gl.static_range(len(shared)):
        accs += (gl.sum(shared[at].load(MERGING) * factors[:, :, None], 0),)
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(0, MERGING))
    return accs, gl.convert_layout(row_max, ROWS, True), gl.convert_layout(row_sum, ROWS, True)


@gluon.jit
def _store_parts(
    rows: gl.tensor, accs: gl.tuple, factor: gl.tensor, wanted: gl.tensor, S: gl.constexpr
) -> None:
    """Stores merged accumulators, times `factor`, at the pointers `rows`."""
    for at in gl.static_range(len(accs)):
        columns = gl.arange(0, accs[at].shape[1], gl.SliceLayout(0, accs[at].type.layout))
        pointers = rows[:, None] + part_at(S.kv, at).column + columns[None, :]
        gl.store(pointers, accs[at] * factor, wanted[:, None])


@gluon.jit
def gfx950_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    """The first tile is requested outside the loop, and so before all that is hoisted out of it."""
    teams: gl.constexpr = count_teams(S)
    MERGED: gl.constexpr = gl.SliceLayout(0, _merging_layout(teams))
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, MERGED))
    sequences = gl.arange(0, 256, gl.BlockedLayout([1], [64], [WAVES], [0]))
    place, partials = find_place(batch.q_blocks, S), lay_out_partials(results, S)
    scale, v_scale = load_score_scale(queries), load_cache_scale(batch.kv, S.kv)
    cursor = find_range(batch, place, sequences, sequences, S)
    busy, ends = cursor.step < cursor.stop, no_ends(place)
    split, cursor = take_split(batch, cursor, place, sequences, S)
    ring = allocate_ring(spare_partial(partials, S), S)
    window = open_window(ring, batch.kv, first_span(split, S), S.kv, S)
    unset = gl.full([teams, S.block_m], LOWEST, gl.float32, gl.SliceLayout(2, mfma_layout(teams)))
    reference, scale = unset, scale * v_scale

    while busy:
        state, span = _start_softmax(reference, S), first_span(split, S)
        state = _attend_by_teams(
            state, ring, window, queries, batch.kv, split, span, scale, S.kv, S
        )
        if S.extra is not None:
            finish_reads()  # a wave's share of the ring may differ for this format
            viewed, span = view_for_extra(ring, S), extra_span(split, S)
            opened = open_window(viewed, batch.extra, span, S.extra, S)
            state = _attend_by_teams(
                state, viewed, opened, queries, batch.extra, split, span, scale, S.extra, S
            )
        overflowed = state.row_max - state.reference > _LARGEST_WEIGHT
        if gl.max(gl.max(overflowed.to(gl.int32), 1), 0) > 0:
            # The other rows repeat their sums bit for bit, as batch invariance needs.
            reference = gl.where(overflowed, state.row_max - _FIRST_WEIGHT, reference)
        else:
            accs, row_max, row_sum = _merge_teams(ring, state, S)
            group, wanted = find_group(split, cursor.steps, place, S), rows < split.rows
            if S.split and group.splits > 1:
                at = rows + partial_row(group, place.partition - group.first_partition, place, S)
                _store_parts(partials.acc + at * S.value_width, accs, v_scale, wanted, S)
                store_stats(partials, at, wanted, row_max, row_sum)
                ends = note_end(ends, group, place)
            else:
                at = rows + split.first_row
                sinks = load_sinks(results, at, S)
                factor = finish_rows(results, at, wanted, row_max, row_sum, sinks) * v_scale
                _store_parts(out_pointers(results, at, S), accs, factor[:, None], wanted, S)
            busy, reference = cursor.step < cursor.stop, unset
            if busy:
                split, cursor = take_split(batch, cursor, place, sequences, S)
        if busy:
            window = open_window(ring, batch.kv, first_span(split, S), S.kv, S)

    async_copy.wait_group(0)
    if S.split:
        leave_notes(results, ends, S)
    if cursor.idle_tokens > 0:
        columns = gl.arange(0, S.value_width, gl.SliceLayout(0, MERGED))[None, :]
        clear_idle_rows(results, batch, place, sequences, sequences, rows[:, None], columns, S)
