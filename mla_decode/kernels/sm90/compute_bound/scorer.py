"""The warpgroup that scores each tile and runs its softmax.

As in the memory-bound kernel, a row's max is raised only when a weight would otherwise overflow.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.arguments import Batch, Queries, Results
from ...common.combine import lay_out_partials, no_ends, note_end, partial_row, store_stats
from ...common.output import finish_rows, load_sinks
from ...common.scheduler import Split, find_group, find_place
from ...common.slots import load_cache_scale
from ...common.softmax import LOWEST, count_visible, load_score_scale
from ..pipeline import Pipeline, await_full, q_rows_per_stage, read_header, release, write_fields
from ..planes import SHORTFALL, is_narrow, keys_fall_short
from ..producer import prefetch_guess
from ..ptx import warp_uniform
from ..stage_q import stage_q
from .mailbox import (
    FINISH,
    FLAT,
    ONE_EACH,
    P_SCALE_LOG2,
    TILE,
    TILE_AFTER_RESCALE,
    Mailbox,
    await_slot,
    post,
    set_kind,
    tokens_axis,
    warpgroup_layout,
)
from .scores import score_16_bit, score_narrow, take_16_bit_q

_LARGEST_WEIGHT = gl.constexpr((127 + 15) << 23)  # the bits of 2^15, which fp16 holds
_Q_ROWS_AT_ONCE = gl.constexpr(8)


class RowState(NamedTuple):
    """In shared memory, since with tokens as the scores' rows each would take 16 registers."""

    scale: gl.shared_memory_descriptor  # (block_m,), on the scores
    offset: gl.shared_memory_descriptor  # (block_m,): the row max, less P_SCALE_LOG2
    visible: gl.shared_memory_descriptor  # (block_m,): positions under the causal mask
    peaks: gl.shared_memory_descriptor  # (128,): the bits of each thread's largest weights


@gluon.jit
def _take_q(
    pipeline: Pipeline, step: gl.tensor, state: RowState, scale: gl.tensor, Q_TYPE: gl.constexpr,
    S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Consume Q's stages. Returns the next step, and any of Q that stays in registers."""
    if is_narrow(S):
        held = ()
        for first in gl.static_range(0, S.block_m, q_rows_per_stage(S)):
            await_full(pipeline, step, S)
            for some in gl.static_range(0, q_rows_per_stage(S), _Q_ROWS_AT_ONCE):
                stage = step % S.stages
                descale = stage_q(
                    pipeline, stage, some, first + some, _Q_ROWS_AT_ONCE, Q_TYPE, None, S
                )
                state.scale.slice(first + some, _Q_ROWS_AT_ONCE).store(descale * scale)
            hopper.fence_async_shared()
            release(pipeline.empty, step)
            step += 1
    else:
        state.scale.store(gl.full([S.block_m], 0, gl.float32, ONE_EACH) + scale)
        await_full(pipeline, step + 1, S)
        held = take_16_bit_q(pipeline, step, S)
        hopper.fence_async_shared()
        release(pipeline.empty, step)
        release(pipeline.empty, step + 1)
        step += 2
    return step, held


@gluon.jit
def _add_within_threads(weights: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Each thread's sum for each of its rows. Their tokens are on axis 0 or 1, as in the scores."""
    if is_narrow(S):
        sums = gl.sum(weights.reshape([4, 2, 8, 64]), 1).reshape([32, 64])
    else:
        sums = gl.sum(gl.sum(weights.reshape([64, S.block_n // 8, 4, 2]), 3), 1)
    return sums


@gluon.jit
def _max_within_threads(sums: gl.tensor, S: gl.constexpr) -> gl.tensor:
    if is_narrow(S):
        peaks = gl.max(gl.max(sums.reshape([32, 8, 4, 2]), 3), 1)
    else:
        peaks = gl.max(sums.reshape([4, 2, 8, 4]), 1)
    return peaks.reshape([128])


@gluon.jit
def _per_row(buffer: gl.shared_memory_descriptor, like: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(
        buffer.load(gl.SliceLayout(tokens_axis(S), like.type.layout)), tokens_axis(S)
    )


@gluon.jit
def _write_weights(
    scores: gl.tensor, offset: gl.tensor, mailbox: Mailbox, slot: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    weights = gl.exp2(scores - offset)
    mailbox.weights.index(slot).store(weights.to(mailbox.weights.dtype))
    return _add_within_threads(weights, S)


@gluon.jit
def _weigh_tile(
    scores: gl.tensor, sums: gl.tensor, state: RowState, mailbox: Mailbox, slot: gl.tensor,
    is_first: gl.tensor, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Write the tile's message, and return `sums` with its weights added."""
    TOKENS: gl.constexpr = tokens_axis(S)
    added, must_raise = sums, is_first
    if not is_first:
        set_kind(mailbox, slot, TILE)
        added = _write_weights(scores, _per_row(state.offset, scores, S), mailbox, slot, S)
        state.peaks.store(_max_within_threads(added, S).to(gl.int32, bitcast=True))
        hopper.fence_async_shared()
        tl.debug_barrier()
        in_each_warp: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
        must_raise = gl.max(state.peaks.load(in_each_warp), 0) > _LARGEST_WEIGHT
    if must_raise:
        peaks = gl.max(scores, TOKENS)
        before = gl.where(is_first, LOWEST, state.offset.load(peaks.type.layout))
        offset = gl.maximum(before, peaks - P_SCALE_LOG2)
        state.offset.store(offset)
        mailbox.factors.index(slot).store(gl.exp2(before - offset))
        set_kind(mailbox, slot, gl.where(is_first, TILE, TILE_AFTER_RESCALE))
        added = _write_weights(scores, gl.expand_dims(offset, TOKENS), mailbox, slot, S)
        hopper.fence_async_shared()
        tl.debug_barrier()
        sums *= _per_row(mailbox.factors.index(slot), sums, S)
    return sums + added


@gluon.jit
def _mask(
    scores: gl.tensor, state: RowState, pipeline: Pipeline, stage: gl.tensor, split: Split,
    first: gl.tensor, seen_by_all: gl.tensor, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """An absent token's keys are zero, so adding -inf to its scores hides it."""
    TOKENS: gl.constexpr = tokens_axis(S)
    positions = first + gl.arange(0, S.block_n, gl.SliceLayout(1 - TOKENS, scores.type.layout))
    if S.addressing == "contiguous":
        present = positions < split.stop
    else:
        present = pipeline.present.index(stage).load(positions.type.layout) != 0
    bias = gl.expand_dims(gl.where(present, 0.0, float("-inf")), 1 - TOKENS)
    scores = scores * _per_row(state.scale, scores, S) + bias
    if S.causal:
        if first + S.block_n > seen_by_all:
            seen = gl.expand_dims(positions, 1 - TOKENS) < _per_row(state.visible, scores, S)
            scores = gl.where(seen, scores, float("-inf"))
    return scores


@gluon.jit
def score(
    queries: Queries, batch: Batch, results: Results, pipeline: Pipeline, mailbox: Mailbox,
    S: gl.constexpr,
) -> None:  # fmt: skip
    state = RowState(
        gl.allocate_shared_memory(gl.float32, [S.block_m], FLAT),
        gl.allocate_shared_memory(gl.float32, [S.block_m], FLAT),
        gl.allocate_shared_memory(gl.int32, [S.block_m], FLAT),
        gl.allocate_shared_memory(gl.int32, [128], FLAT),
    )
    cache_scale = load_cache_scale(batch.kv, S.kv)
    scale = load_score_scale(queries) * cache_scale
    prefetch_guess(queries, batch, S)
    if keys_fall_short(S.kv.latent, S):
        scale *= SHORTFALL

    place = find_place(batch.q_blocks, S)
    step, message, more, ends = 0, 0, 1, no_ends(place)
    while more != 0:
        await_full(pipeline, step, S)
        split, steps, more = read_header(pipeline, step % S.stages)
        step, held = _take_q(pipeline, step, state, scale, queries.latent.dtype.element_ty, S)
        seen_by_all, rows = count_visible(split, 0, S), gl.arange(0, S.block_m, ONE_EACH)
        if S.causal:
            state.visible.store(count_visible(split, rows, S))
        sums = _add_within_threads(
            gl.zeros([64, S.block_n], gl.float32, warpgroup_layout(S.block_n)), S
        )
        for first in range(split.start, split.stop, S.block_n):
            stage, has_last = warp_uniform(step % S.stages), first > split.start
            await_full(pipeline, step, S)
            if is_narrow(S):
                scores = score_narrow(pipeline, stage, mailbox, message - 1, has_last, S)
            else:
                scores = score_16_bit(pipeline, stage, held, mailbox, message - 1, has_last, S)
            scores = _mask(scores, state, pipeline, stage, split, first, seen_by_all, S)
            await_slot(pipeline, step, S)
            sums = _weigh_tile(scores, sums, state, mailbox, message & 1, not has_last, S)
            mbarrier.arrive(pipeline.empty.index(stage))
            step, message = step + 1, message + 1
        post(mailbox, message - 1, split.start < split.stop)

        group = find_group(split, steps, place, S)
        sinks = load_sinks(results, split.first_row + rows, S)
        # The weights' scale cancels: they and their sums are both too large by as much.
        row_sum = gl.convert_layout(gl.sum(sums, tokens_axis(S)), ONE_EACH)
        row_max = gl.where(split.start < split.stop, state.offset.load(ONE_EACH), LOWEST)
        factors = gl.full([S.block_m], 1.0, gl.float32, ONE_EACH)
        first_row = split.first_row
        if group.splits > 1:
            ends = note_end(ends, group, place)
            first_row = partial_row(group, place.partition - group.first_partition, place, S)
            store_stats(
                lay_out_partials(results, S), first_row + rows, rows < split.rows, row_max, row_sum
            )
        else:
            wanted = rows < split.rows
            factors = finish_rows(results, split.first_row + rows, wanted, row_max, row_sum, sinks)
        await_slot(pipeline, step, S)
        mailbox.factors.index(message & 1).store(factors * cache_scale)
        destination = (first_row, split.rows, (group.splits > 1).to(gl.int32), more)
        write_fields(mailbox.notes.index(message & 1), destination + ends[0][:] + ends[1][:])
        set_kind(mailbox, message & 1, FINISH)
        release(mailbox.ready, message)
        message += 1
