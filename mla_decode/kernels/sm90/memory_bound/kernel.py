"""One launch that reads, attends and combines: a producer fills the pipeline for the consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Batch, Queries, Results
from ...common.combine import lay_out_partials, no_ends, note_end, partial_row, store_stats
from ...common.output import finish_rows, load_sinks
from ...common.scheduler import Split, extra_span, find_group, find_place
from ...common.slots import load_cache_scale
from ...common.softmax import (
    LOWEST,
    TOKENS_PER_ACCUMULATOR,
    count_visible,
    hide_unseen,
    load_score_scale,
)
from ..combine_ends import combine_ends
from ..pipeline import (
    PRODUCER_WARPS,
    Pipeline,
    allocate_pipeline,
    await_full,
    read_header,
    release,
)
from ..planes import SHORTFALL, keys_fall_short, mixes_formats, plane_width, product_planes
from ..producer import prefetch_extents, prefetch_guess, produce
from ..ptx import await_previous_kernel, end_role, grid_barrier_phase, warp_uniform
from ..stage_q import stage_q
from .products import add_values, hold_q, product_layout, tile_scores
from .softmax import P_SCALE, Exchange, allocate_exchange, scale_rows, weigh_tile
from .stores import store_section

_PRODUCER_REGISTERS = gl.constexpr(72)


@gluon.jit
def _zero_planes(C: gl.constexpr, S: gl.constexpr) -> tuple:
    planes = ()
    height: gl.constexpr = plane_width(C, S)
    for _ in gl.static_range(product_planes(C, S)):
        planes += (gl.zeros([height, S.block_m], gl.float32, product_layout(height, S)),)
    return planes


@gluon.jit
def _zero_acc(F: gl.constexpr, S: gl.constexpr) -> tuple:
    acc = _zero_planes(F.latent, S)
    if F.latent.width < S.value_width:
        acc += _zero_planes(F.rope, S)
    return acc


@gluon.jit
def _add_set_aside(acc: gl.tuple, aside: gl.tuple, rescale: gl.tensor, exchange: Exchange) -> tuple:
    exchange.factors.store(rescale)
    aside, added = scale_rows(aside, exchange), ()
    for plane in gl.static_range(len(acc)):
        added += (acc[plane] + aside[plane],)
    return added


@gluon.jit
def _attend_tiles(
    pipeline: Pipeline, exchange: Exchange, step: gl.tensor, state: gl.tuple,
    split: Split, start: gl.tensor, stop: gl.tensor, scale: gl.tensor, F: gl.constexpr,
    S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Consume the tiles from position `start` to `stop`. Returns the next step, and the state."""
    latent = pipeline.latent
    row_max, sums, acc = state
    tokens = gl.arange(0, S.block_n, gl.SliceLayout(1, sums.type.layout))
    rows = gl.arange(0, S.block_m, row_max.type.layout)
    held_latent, held_rope = hold_q(latent, F.latent, S), hold_q(pipeline.rope, F.rope, S)
    seen_by_all = gl.minimum(stop, count_visible(split, 0, S)) if S.causal else stop
    if keys_fall_short(F.latent, S):
        scale *= SHORTFALL
    aside, aside_max = _zero_acc(F, S), row_max

    for first in range(start, stop, S.block_n):
        stage = warp_uniform(step % S.stages)
        await_full(pipeline, step, S)
        if S.addressing == "contiguous":
            present = first + tokens < stop
        else:
            present = pipeline.present.index(stage).load(tokens.type.layout) != 0
        scores = tile_scores(latent, pipeline.rope, held_latent, held_rope, stage, F, S)
        scores *= scale[None, :]
        if S.addressing != "contiguous" or first + S.block_n > seen_by_all:
            scores = hide_unseen(scores, split, first + tokens, present, rows, 0, S)
        row_max, sums, acc = weigh_tile(
            scores, row_max, sums, acc, first == split.start, exchange, S
        )
        added = add_values(latent, stage, exchange.weights, acc, F.latent, S)
        if F.latent.width < S.value_width:
            added += add_values(pipeline.rope, stage, exchange.weights, acc[-1:], F.rope, S)
        acc = added
        release(pipeline.empty, step)
        step += 1
        if not S.split:
            if (first + S.block_n) % TOKENS_PER_ACCUMULATOR == 0:
                aside = _add_set_aside(acc, aside, gl.exp2(aside_max - row_max), exchange)
                aside_max, acc = row_max, _zero_acc(F, S)

    if not S.split:
        acc = _add_set_aside(acc, aside, gl.exp2(aside_max - row_max), exchange)
    return step, (row_max, sums, acc)


@gluon.jit
def _store_acc(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor, acc: gl.tuple,
    unit: gl.tensor, pipeline: Pipeline, S: gl.constexpr,
) -> None:  # fmt: skip
    """`unit` is the factor that the latent values lack, beyond that of the weights."""
    C: gl.constexpr = S.kv.latent
    planes = ()
    for plane in gl.static_range(product_planes(C, S)):
        planes += (acc[plane] * (unit / P_SCALE),)
    store_section(results, partials, first_row, count, planes, pipeline.latent, 0, C, S)
    if C.width < S.value_width:
        rope = (acc[-1] * (1 / P_SCALE),)
        store_section(
            results, partials, first_row, count, rope, pipeline.rope, C.width, S.kv.rope, S
        )


@gluon.jit
def _consume(
    queries: Queries, batch: Batch, results: Results, pipeline: Pipeline, S: gl.constexpr
) -> None:
    prefetch_guess(queries, batch, S)
    await_previous_kernel(S)
    place = find_place(batch.q_blocks, S)
    layout: gl.constexpr = product_layout(S.block_n, S)
    per_row: gl.constexpr = gl.SliceLayout(0, layout)
    rows = gl.arange(0, S.block_m, per_row)
    exchange = allocate_exchange(S)
    cache_scale, score_scale = load_cache_scale(batch.kv, S.kv), load_score_scale(queries)
    phase = grid_barrier_phase() if S.split else place.partition

    step, more, ends = 0, 1, no_ends(place)
    while more != 0:
        await_full(pipeline, step, S)
        split, steps, more = read_header(pipeline, step % S.stages)
        Q_TYPE: gl.constexpr = queries.latent.dtype.element_ty
        scale = stage_q(
            pipeline.latent, pipeline.rope, step % S.stages, S.block_m, Q_TYPE, per_row, S
        )
        scale = scale * score_scale * cache_scale
        release(pipeline.empty, step)
        group = find_group(split, steps, place, S)
        sinks = load_sinks(results, split.first_row + rows, S)

        sums = gl.zeros([S.block_n, S.block_m], gl.float32, layout)
        state = (gl.full([S.block_m], LOWEST, gl.float32, per_row), sums, _zero_acc(S.kv, S))
        stop = split.stop
        if mixes_formats(S):
            stop = gl.minimum(stop, split.first_len)
        step, state = _attend_tiles(
            pipeline, exchange, step + 1, state, split, split.start, stop, scale,
            S.kv, S,
        )  # fmt: skip
        if mixes_formats(S):
            second = extra_span(split, S)
            start = split.stop - second.stop + second.start
            step, state = _attend_tiles(
                pipeline, exchange, step, state, split, start, split.stop, scale,
                S.extra, S,
            )  # fmt: skip

        row_max, row_sum, acc = state[0], gl.sum(state[1], 0), state[2]
        unit = SHORTFALL if S.kv.latent.block > 0 else cache_scale
        if S.split and group.splits > 1:  # Triton 3.6 crashes on a branch that it finds dead later
            partials = lay_out_partials(results, S)
            first = partial_row(group, place.partition - group.first_partition, place, S)
            _store_acc(results, partials.acc, first, split.rows, acc, unit, pipeline, S)
            store_stats(partials, first + rows, rows < split.rows, row_max, row_sum)
            ends = note_end(ends, group, place)
        else:
            wanted = rows < split.rows
            inverse = finish_rows(results, split.first_row + rows, wanted, row_max, row_sum, sinks)
            exchange.factors.store(inverse)
            acc = scale_rows(acc, exchange)
            _store_acc(results, None, split.first_row, split.rows, acc, unit, pipeline, S)

    if S.split:
        combine_ends(results, ends, place, phase, 0, 1, S)
    end_role()


@gluon.jit
def memory_bound_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    prefetch_extents(batch, S)
    pipeline = allocate_pipeline(1, S)
    gl.warp_specialize(
        [
            (_consume, (queries, batch, results, pipeline, S)),
            (produce, (queries, batch, results, pipeline, S)),
        ],
        [PRODUCER_WARPS],
        [_PRODUCER_REGISTERS],
    )
