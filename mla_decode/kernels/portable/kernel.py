"""The portable decode kernel. `combine_kernel` finishes what it splits."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import Batch, Queries, Results, Source
from ..common.combine import lay_out_partials, no_ends, note_end, partial_row, store_stats
from ..common.output import clear_idle_rows, finish_rows, load_sinks, out_pointers
from ..common.planes import join_planes, split_planes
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
from ..common.slots import find_slots, load_cache_scale, load_entries
from ..common.softmax import (
    LOWEST,
    TOKENS_PER_ACCUMULATOR,
    hide_unseen,
    load_score_scale,
    update_softmax,
)
from ..common.two_launches import leave_notes
from .loaders import load_tile
from .packed import fetch_tile, load_factors
from .panels import count_value_panels, is_packed, panel
from .products import count_planes, count_sums, load_q, scale_all, token_axis
from .tile import add_values, round_weights, score, score_in_fp8, zeros


class SoftmaxState(NamedTuple):
    row_max: tl.tensor  # (rows,)
    sums: tl.tensor  # as `update_softmax` keeps them
    acc: tuple  # one for each panel of the values


@triton.jit
def _locate(
    source: Source, span: Span, first: tl.tensor, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    """The slots of the tile that begins at position `first`, and which of them hold a token."""
    within = tl.arange(0, S.block_n)
    if S.addressing == "paged" and F.page_size % S.block_n == 0:  # one page holds the tile
        slot, found = find_slots(source, span, load_entries(source, span, first, S), first, S)
        slots, present = slot + within, within < tl.where(found, span.stop - first, 0)
    else:
        entries = load_entries(source, span, first + within, S)
        slots, present = find_slots(source, span, entries, first + within, S)
    return slots, present


@triton.jit
def _add_set_aside(
    acc: tl.tuple, row_max: tl.tensor, aside: tl.tuple, aside_max: tl.tensor, S: tl.constexpr
) -> tuple:
    """The sum of the accumulators and those that were set aside under an earlier row max."""
    rescale, added = tl.expand_dims(tl.exp2(aside_max - row_max), token_axis(S)), ()
    for at in tl.static_range(len(acc)):
        added += (acc[at] + aside[at] * rescale,)
    return added


@triton.jit
def _attend_span(
    state: SoftmaxState, queries: Queries, source: Source, split: Split, span: Span,
    F: tl.constexpr, S: tl.constexpr, CONTINUES: tl.constexpr,
) -> SoftmaxState:  # fmt: skip
    """Adds one cache's tokens to the state. CONTINUES says that it already holds another's."""
    TOKENS: tl.constexpr = token_axis(S)
    PLANES: tl.constexpr = count_planes(panel(0, F, S), S)
    # Weights are at most 1. Scaled up, the small ones keep their precision in fp16 or fp8.
    WEIGHT_SCALE: tl.constexpr = 2.0**8 if S.arithmetic == "native-fp8" else 2.0**14
    within, rows, factors = tl.arange(0, S.block_n), tl.arange(0, S.block_m), ()
    if is_packed(F):
        slots, present = _locate(source, span, span.start, F, S)
        entries = load_entries(source, span, span.start + S.block_n + within, S)
        fetched = fetch_tile(source, slots, present, F, S)
        factors = load_factors(source, slots, present, F, S)
    q, scale = load_q(queries, split, F, S)
    v_scale = load_cache_scale(source, F)
    scale = tl.expand_dims(scale * load_score_scale(queries) * v_scale, TOKENS)
    row_max, sums, acc = state.row_max, state.sums, ()
    for at in tl.static_range(len(state.acc)):
        acc += split_planes(state.acc[at], PLANES)
    if CONTINUES:
        v_scale = tl.where(v_scale == 0, 2.0**-60, v_scale)
        acc = scale_all(acc, WEIGHT_SCALE / v_scale)
    aside, aside_max = scale_all(acc, 0.0), row_max

    # Counted from zero, or Triton 3.9 loses track of alignment and loads single elements.
    for step in range(tl.cdiv(span.stop - span.start, S.block_n)):
        first = span.start + step * S.block_n
        if is_packed(F):
            scores, tile = score(q, fetched, factors, F, S)
            scores *= scale
            # The next tile arrives during the softmax and the second product, as do the entries
            # of the one after it.
            slots, arriving = find_slots(source, span, entries, first + S.block_n + within, S)
            fetched = fetch_tile(source, slots, arriving, F, S)
            entries = load_entries(source, span, first + 2 * S.block_n + within, S)
        else:
            slots, present = _locate(source, span, first, F, S)
            tile = load_tile(source, slots, present, F, S)
            if S.arithmetic == "native-fp8":
                scores = score_in_fp8(q, tile, scale, F, S)
            else:
                scores = score(q, tile, factors, F, S)[0] * scale
        scores = hide_unseen(scores, split, first + within, present, rows, TOKENS, S)
        weights, rescale, row_max, sums = update_softmax(scores, row_max, sums, TOKENS)
        weights = round_weights(weights * WEIGHT_SCALE, factors, F, S)
        if is_packed(F):  # not before the last use of these factors, or a copy would wait for them
            factors, present = load_factors(source, slots, arriving, F, S), arriving
        acc = add_values(scale_all(acc, rescale), weights, tile, F, S)
        if not S.split:
            if (span.start + (step + 1) * S.block_n) % TOKENS_PER_ACCUMULATOR == 0:
                aside, aside_max = _add_set_aside(acc, row_max, aside, aside_max, S), row_max
                acc = scale_all(acc, 0.0)

    if not S.split:
        acc = _add_set_aside(acc, row_max, aside, aside_max, S)
    joined = ()
    for at in tl.static_range(0, len(acc), PLANES):
        joined += (join_planes(acc[at : at + PLANES]),)
    return SoftmaxState(row_max, sums, scale_all(joined, v_scale / WEIGHT_SCALE))


@triton.jit
def _store_values(rows: tl.tensor, acc: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> None:
    """Stores the accumulators of the `wanted` rows at the pointers `rows`."""
    TOKENS: tl.constexpr = token_axis(S)
    rows, wanted = tl.expand_dims(rows, TOKENS), tl.expand_dims(wanted, TOKENS)
    for at in tl.static_range(len(acc)):
        columns = tl.expand_dims(tl.arange(0, acc[at].shape[TOKENS]), 1 - TOKENS)
        tl.store(rows + columns, acc[at], wanted)
        rows += acc[at].shape[TOKENS]


@triton.jit
def portable_kernel(queries: Queries, batch: Batch, results: Results, S: tl.constexpr) -> None:
    TOKENS: tl.constexpr = token_axis(S)
    place, near, far = find_place(batch.q_blocks, S), tl.arange(0, 128), tl.arange(0, 256)
    cursor = find_range(batch, place, near, far, S)
    ends = no_ends(place)
    while cursor.step < cursor.stop:
        split, cursor = take_split(batch, cursor, place, near, S)
        acc = ()
        for at in tl.static_range(count_value_panels(S)):
            acc += (zeros(panel(at, S.kv, S).width, S),)
        sums = zeros(count_sums(S), S)
        state = SoftmaxState(tl.full([S.block_m], LOWEST, tl.float32), sums, acc)
        state = _attend_span(state, queries, batch.kv, split, first_span(split, S), S.kv, S, False)
        if S.extra is not None:
            span = extra_span(split, S)
            state = _attend_span(state, queries, batch.extra, split, span, S.extra, S, True)

        group, rows = find_group(split, cursor.steps, place, S), tl.arange(0, S.block_m)
        wanted, row_sum = rows < split.rows, tl.sum(state.sums, TOKENS)
        if S.split and group.splits > 1:
            partials = lay_out_partials(results, S)
            rows += partial_row(group, place.partition - group.first_partition, place, S)
            _store_values(partials.acc + rows * S.value_width, state.acc, wanted, S)
            store_stats(partials, rows, wanted, state.row_max, row_sum)
            ends = note_end(ends, group, place)
        else:
            rows += split.first_row
            sinks = load_sinks(results, rows, S)
            inverse = finish_rows(results, rows, wanted, state.row_max, row_sum, sinks)
            values = scale_all(state.acc, tl.expand_dims(inverse, TOKENS))
            _store_values(out_pointers(results, rows, S), values, wanted, S)

    if S.split:
        leave_notes(results, ends, S)
    few_rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, S.value_width)[None, :]
    if cursor.idle_tokens > 0:
        clear_idle_rows(results, batch, place, near, far, few_rows, columns, S)
