"""One launch that reads, attends and combines: a producer fills the pipeline for two consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Batch, Queries, Results
from ...common.combine import no_ends, note_end
from ...common.scheduler import SplitGroup, find_group, find_place
from ...common.slots import load_cache_scale
from ...common.softmax import TOKENS_PER_ACCUMULATOR, load_score_scale
from ..combine_ends import combine_ends
from ..pipeline import (
    Pipeline,
    allocate_fields,
    allocate_pipeline,
    await_full,
    read_fields,
    read_header,
    write_fields,
)
from ..planes import SHORTFALL, keys_fall_short
from ..producer import prefetch_extents, prefetch_guess, produce
from ..ptx import await_previous_kernel, end_role, grid_barrier_phase
from .finish import add_set_aside, finish_split
from .queries import take_q
from .softmax import Softmax, allocate_softmax, reset_rows, zero_parts
from .tiles import Progress, attend_tiles
from .values import zero_acc
from .warpgroups import meet, own_half, second_consumer

# Three warpgroups share 504. If any is short of them, ptxas serializes all products.
_CONSUMER_REGISTERS = gl.constexpr(232)


@gluon.jit
def _consume(
    queries: Queries, batch: Batch, results: Results, pipeline: Pipeline, softmax: Softmax,
    notes: gl.shared_memory_descriptor, S: gl.constexpr,
) -> None:  # fmt: skip
    half, place = own_half(), find_place(batch.q_blocks, S)
    if half == 0:
        prefetch_guess(queries, batch, S)
    await_previous_kernel(S)
    cache_scale = load_cache_scale(batch.kv, S.kv)
    scale = load_score_scale(queries) * cache_scale
    if keys_fall_short(S.kv.latent, S):
        scale *= SHORTFALL

    step, received, phase, more, ends = 0, 0, 0, 1, no_ends(place)
    while more != 0:
        await_full(pipeline, step, S)
        split, steps, more = read_header(pipeline, step % S.stages)
        meet()  # the other may still be finishing the last split
        if half == 0:
            reset_rows(softmax, split, S)
        else:  # the loop has no registers to spare for what it does not use
            group = find_group(split, steps, place, S)
            if group.splits > 1:
                ends = note_end(ends, group, place)
            write_fields(notes, group[:] + ends[0][:] + ends[1][:] + (more,))
        Q_TYPE: gl.constexpr = queries.latent.dtype.element_ty
        step, held = take_q(pipeline, step, softmax.scale, scale, half, Q_TYPE, S)
        meet()

        progress = Progress(step, received, zero_parts(S))
        if S.split:
            progress, acc = attend_tiles(
                pipeline, softmax, held, split, split.start, split.stop, progress, half, S
            )
            phase = grid_barrier_phase()
        else:
            acc = zero_acc(S)
            for start in range(split.start, split.stop, TOKENS_PER_ACCUMULATOR):
                stop = gl.minimum(start + TOKENS_PER_ACCUMULATOR, split.stop)
                progress, acc = attend_tiles(
                    pipeline, softmax, held, split, start, stop, progress, half, S
                )
                if split.stop > TOKENS_PER_ACCUMULATOR:
                    acc = add_set_aside(acc, results, softmax, start > 0, half, S)

        step, received, sums = progress
        noted = read_fields(notes, 13)
        group, more = SplitGroup(*noted[:4]), noted[12]
        ends = SplitGroup(*noted[4:8]), SplitGroup(*noted[8:12])
        finish_split(results, group, place, sums, acc, cache_scale, pipeline, softmax, half, S)

    if S.split:
        combine_ends(results, ends, place, phase, half, 2, S)
    end_role()


@gluon.jit
def compute_bound_kernel(queries: Queries, batch: Batch, results: Results, S: gl.constexpr) -> None:
    prefetch_extents(batch, S)
    pipeline, softmax = allocate_pipeline(2, S), allocate_softmax(S)
    notes = allocate_fields(1).index(0)
    gl.warp_specialize(
        [
            (produce, (queries, batch, results, pipeline, S)),
            (_consume, (queries, batch, results, pipeline, softmax, notes, S)),
            (second_consumer, ()),
        ],
        [4, 4],
        [_CONSUMER_REGISTERS, _CONSUMER_REGISTERS],
    )
