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
from .loaders import load_section, unpack
from .products import (
    count_planes,
    divides_columns,
    load_q,
    operand_type,
    product,
    token_axis,
)


class SoftmaxState(NamedTuple):
    row_max: tl.tensor  # (rows,)
    sums: tl.tensor  # shaped like the scores
    acc: tuple  # the latent values, then the RoPE values if V has them


@triton.jit
def _zeros(WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Zeros like a product's result: (rows, WIDTH) on NVIDIA, and (WIDTH, rows) on AMD."""
    shape: tl.constexpr = (S.block_m, WIDTH) if token_axis(S) == 1 else (WIDTH, S.block_m)
    return tl.zeros(shape, tl.float32)


@triton.jit
def _add_scores(
    scores: tl.tensor, q: tl.tuple, tile: tl.tuple, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Adds the product of Q's terms and section C of the tile's keys to the scores."""
    keys = unpack(tile, token_axis(S) == 1, C, S)
    for term in tl.static_range(len(q)):
        for plane in tl.static_range(len(keys)):
            if token_axis(S) == 1:
                scores = product(q[term][plane % len(q[term])], keys[plane], scores)
            elif divides_columns(S) and C.width >= 16 * S.warps:
                left = keys[plane].reshape(S.block_n, S.warps, keys[0].shape[1] // S.warps)
                right = q[term][0].reshape(S.warps, left.shape[2], S.block_m)
                scores += tl.sum(product(left.permute(1, 0, 2), right, None), 0)
            else:
                scores = product(keys[plane], q[term][0], scores)
    return scores


@triton.jit
def _add_values(
    acc: tl.tuple, weights: tl.tensor, tile: tl.tuple, C: tl.constexpr, S: tl.constexpr
) -> tuple:
    """Adds the product of the weights and section C of the tile to each plane's accumulator."""
    values, added = unpack(tile, token_axis(S) == 0, C, S), ()
    for plane in tl.static_range(count_planes(C, S)):
        if token_axis(S) == 1:
            added += (product(weights, values[plane], acc[plane]),)
        else:
            added += (product(values[plane], weights, acc[plane]),)
    return added


@triton.jit
def _scale_all(tensors: tl.tuple, factor: tl.tensor) -> tuple:
    scaled = ()
    for at in tl.static_range(len(tensors)):
        scaled += (tensors[at] * factor,)
    return scaled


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
    PLANES: tl.constexpr = count_planes(F.latent, S)
    # Weights are at most 1. Scaled up, the small ones keep their precision in fp16 or fp8.
    WEIGHT_SCALE: tl.constexpr = 2.0**8 if S.arithmetic == "native-fp8" else 2.0**14
    q_latent, q_rope, scale = load_q(queries, split, F, S)
    v_scale = load_cache_scale(source, F)
    scale = tl.expand_dims(scale * load_score_scale(queries) * v_scale, TOKENS)
    row_max, sums, acc = state
    acc = split_planes(acc[0], PLANES) + acc[1:]
    if CONTINUES:
        v_scale = tl.where(v_scale == 0, 2.0**-60, v_scale)
        acc = _scale_all(acc, WEIGHT_SCALE / v_scale)
    aside, aside_max = _scale_all(acc, 0.0), row_max

    # Counted from zero, or Triton 3.9 loses track of alignment and loads single elements.
    for tile in range(tl.cdiv(span.stop - span.start, S.block_n)):
        first, within = span.start + tile * S.block_n, tl.arange(0, S.block_n)
        positions = first + within
        if S.addressing == "paged" and F.page_size % S.block_n == 0:  # one page holds the tile
            slot, found = find_slots(source, span, load_entries(source, span, first, S), first, S)
            slots, present = slot + within, within < tl.where(found, span.stop - first, 0)
        else:
            entries = load_entries(source, span, positions, S)
            slots, present = find_slots(source, span, entries, positions, S)
        latent = load_section(source, slots, present, F, F.latent, S)
        scores = _zeros(S.block_n, S)
        if F.rope is not None:
            rope = load_section(source, slots, present, F, F.rope, S)
            scores = _add_scores(scores, q_rope, rope, F.rope, S)
        if S.arithmetic == "native-fp8":
            # The two sections take different matrix instructions, which LLVM puts too close if
            # they share an accumulator. Triton would fold a plain sum back into one accumulator.
            latent_scores = _add_scores(_zeros(S.block_n, S), q_latent, latent, F.latent, S)
            scores = scores * scale + latent_scores * scale
        else:
            scores = _add_scores(scores, q_latent, latent, F.latent, S) * scale
        scores = hide_unseen(scores, split, positions, present, tl.arange(0, S.block_m), TOKENS, S)
        weights, rescale, row_max, sums = update_softmax(scores, row_max, sums, TOKENS)
        weights = (weights * WEIGHT_SCALE).to(operand_type(F.latent, S.arithmetic))
        earlier = _scale_all(acc, rescale)
        added = _add_values(earlier, weights, latent, F.latent, S)
        if F.latent.width < S.value_width:
            added += _add_values(earlier[PLANES:], weights, rope, F.rope, S)
        acc = added
        if not S.split:
            if (span.start + (tile + 1) * S.block_n) % TOKENS_PER_ACCUMULATOR == 0:
                aside, aside_max = _add_set_aside(acc, row_max, aside, aside_max, S), row_max
                acc = _scale_all(acc, 0.0)

    if not S.split:
        acc = _add_set_aside(acc, row_max, aside, aside_max, S)
    acc = (join_planes(acc[:PLANES]),) + acc[PLANES:]
    return SoftmaxState(row_max, sums, _scale_all(acc, v_scale / WEIGHT_SCALE))


@triton.jit
def _store_values(rows: tl.tensor, acc: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> None:
    """Stores the accumulators of the `wanted` rows at the pointers `rows`."""
    TOKENS: tl.constexpr = token_axis(S)
    rows, wanted = tl.expand_dims(rows, TOKENS), tl.expand_dims(wanted, TOKENS)
    columns = tl.expand_dims(tl.arange(0, acc[0].shape[TOKENS]), 1 - TOKENS)
    tl.store(rows + columns, acc[0], wanted & (columns < S.kv.latent.width))
    if S.kv.latent.width < S.value_width:
        rope_columns = tl.expand_dims(tl.arange(0, S.kv.rope.width), 1 - TOKENS)
        tl.store(rows + S.kv.latent.width + rope_columns, acc[1], wanted)


@triton.jit
def portable_kernel(queries: Queries, batch: Batch, results: Results, S: tl.constexpr) -> None:
    TOKENS: tl.constexpr = token_axis(S)
    place, near, far = find_place(batch.q_blocks, S), tl.arange(0, 128), tl.arange(0, 256)
    cursor = find_range(batch, place, near, far, S)
    ends = no_ends(place)
    while cursor.step < cursor.stop:
        split, cursor = take_split(batch, cursor, place, near, S)
        acc = (_zeros(S.value_width, S),)
        if S.kv.latent.width < S.value_width:
            acc += (_zeros(S.kv.rope.width, S),)
        state = SoftmaxState(tl.full([S.block_m], LOWEST, tl.float32), _zeros(S.block_n, S), acc)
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
            values = _scale_all(state.acc, tl.expand_dims(inverse, TOKENS))
            _store_values(out_pointers(results, rows, S), values, wanted, S)

    if S.split:
        leave_notes(results, ends, S)
    few_rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, S.value_width)[None, :]
    if cursor.idle_tokens > 0:
        clear_idle_rows(results, batch, place, near, far, few_rows, columns, S)
