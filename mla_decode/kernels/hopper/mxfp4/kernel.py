"""One launch that reads, attends and combines: a producer fills the pipeline for the consumer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Batch, Queries, Results
from ...common.combine import lay_out_partials, no_ends, note_end, partial_row, store_stats
from ...common.output import finish_rows, load_sinks, out_pointers
from ...common.planes import join_planes
from ...common.scheduler import Split, find_group, find_place
from ...common.softmax import LOWEST, count_visible, hide_unseen, load_score_scale
from .combine import combine_ends
from .pipeline import PRODUCER_WARPS, Pipeline, allocate_pipeline, await_full, read_header, release
from .producer import prefetch_extents, prefetch_guess, produce
from .products import add_scores, add_values, product_layout, stage_q
from .ptx import await_previous_kernel, end_role, grid_barrier_phase, warp_uniform
from .softmax import Exchange, allocate_exchange, scale_rows, weigh_tile
from .unpack import PLANES, SHORTFALL, words_of

_PRODUCER_REGISTERS = gl.constexpr(72)


@gluon.jit
def _attend_tiles(
    pipeline: Pipeline, exchange: Exchange, step: gl.tensor, split: Split, scale: gl.tensor,
    S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Consume a split's tiles. Returns the next step, each row's max and sum, and the planes."""
    layout: gl.constexpr = product_layout(S)
    tokens = gl.arange(0, S.block_n, gl.SliceLayout(1, layout))
    rows = gl.arange(0, S.block_m, gl.SliceLayout(0, layout))
    zeros = gl.zeros([S.block_n, S.block_m], gl.float32, layout)
    row_max, sums, acc = gl.full([S.block_m], LOWEST, gl.float32, rows.type.layout), zeros, ()
    for _ in gl.static_range(PLANES):
        acc += (gl.zeros([words_of(S.kv.latent), S.block_m], gl.float32, layout),)
    seen_by_all = gl.minimum(split.stop, count_visible(split, 0, S)) if S.causal else split.stop

    for first in range(split.start, split.stop, S.block_n):
        stage = warp_uniform(step % S.stages)
        await_full(pipeline, step, S)
        if S.addressing == "contiguous":
            present = first + tokens < split.stop
        else:
            present = pipeline.present.index(stage).load(tokens.type.layout) != 0
        halves = add_scores(pipeline.latent, stage, (zeros, zeros), S.kv.latent, S)
        halves = add_scores(pipeline.rope, stage, halves, S.kv.rope, S)
        scores = (halves[0] + halves[1]) * scale[None, :]
        if S.addressing != "contiguous" or first + S.block_n > seen_by_all:
            scores = hide_unseen(scores, split, first + tokens, present, rows, 0, S)
        row_max, sums, acc = weigh_tile(
            scores, row_max, sums, acc, first == split.start, exchange, S
        )
        acc = add_values(pipeline.latent, stage, exchange.weights, acc, S.kv.latent, S)
        release(pipeline.empty, step)
        step += 1
    return step, row_max, gl.sum(sums, 0), acc


@gluon.jit
def _store_acc(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor, acc: gl.tuple,
    pipeline: Pipeline, S: gl.constexpr,
) -> None:  # fmt: skip
    """Store `count` rows to `partials`, or if that is None to the output."""
    planes = ()
    for plane in gl.static_range(PLANES):
        planes += ((acc[plane] * SHORTFALL).permute([1, 0]),)
    out_type: gl.constexpr = (results.out if partials is None else partials).dtype.element_ty
    if out_type != gl.float32:  # through where Q was, to fill 16-byte stores
        layout: gl.constexpr = gl.BlockedLayout([1, 8 // PLANES], [1, 32], [S.warps, 1], [1, 0])
        for plane in gl.static_range(PLANES):
            pipeline.latent.q.index(plane).store(planes[plane].to(gl.bfloat16))
        planes = ()
        for plane in gl.static_range(PLANES):
            planes += (pipeline.latent.q.index(plane).load(layout),)
    values = join_planes(planes)
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, values.type.layout))[:, None]
    columns = gl.arange(0, S.value_width, gl.SliceLayout(0, values.type.layout))[None, :]
    if partials is None:
        starts = out_pointers(results, first_row + rows, S)
    else:
        starts = gl.multiple_of(partials + first_row * S.value_width, 16) + rows * S.value_width
    gl.store(starts + columns, values, rows < count)


@gluon.jit
def _consume(
    queries: Queries, batch: Batch, results: Results, pipeline: Pipeline, S: gl.constexpr
) -> None:
    prefetch_guess(queries, batch, S)
    await_previous_kernel(S)
    place = find_place(batch.q_blocks, S)
    per_row: gl.constexpr = gl.SliceLayout(0, product_layout(S))
    rows = gl.arange(0, S.block_m, per_row)
    exchange = allocate_exchange(S)
    score_scale, phase = load_score_scale(queries), grid_barrier_phase()

    step, more, ends = 0, 1, no_ends(place)
    while more != 0:
        await_full(pipeline, step, S)
        split, steps, more = read_header(pipeline, step % S.stages)
        scale = stage_q(pipeline, step % S.stages, per_row, S) * score_scale
        release(pipeline.empty, step)
        group = find_group(split, steps, place, S)
        sinks = load_sinks(results, split.first_row + rows, S)
        step, row_max, row_sum, acc = _attend_tiles(
            pipeline, exchange, step + 1, split, scale * SHORTFALL, S
        )
        if group.splits > 1:
            partials = lay_out_partials(results, S)
            first = partial_row(group, place.partition - group.first_partition, place, S)
            _store_acc(results, partials.acc, first, split.rows, acc, pipeline, S)
            store_stats(partials, first + rows, rows < split.rows, row_max, row_sum)
            ends = note_end(ends, group, place)
        else:
            wanted = rows < split.rows
            inverse = finish_rows(results, split.first_row + rows, wanted, row_max, row_sum, sinks)
            exchange.factors.store(inverse)
            acc = scale_rows(acc, exchange)
            _store_acc(results, None, split.first_row, split.rows, acc, pipeline, S)

    combine_ends(results, ends, place, phase, S)
    end_role()


@gluon.jit
def mxfp4_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    prefetch_extents(batch, S)
    pipeline = allocate_pipeline(S)
    gl.warp_specialize(
        [
            (_consume, (queries, batch, results, pipeline, S)),
            (produce, (queries, batch, results, pipeline, S)),
        ],
        [PRODUCER_WARPS],
        [_PRODUCER_REGISTERS],
    )
