"""The loop over tiles. The two consumers score alternate ones.

Each posts its weights, and both multiply every tile's by their own half of the values. They drift
half a turn apart, so that the tensor cores work for one during the other's softmax:

    consumer 0   K(0) softmax  V(0)          K(2) softmax  V(1) V(2)     K(4) ...
    consumer 1   K(1) softmax       V(0) V(1)     K(3) softmax  V(2) V(3)     ...
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.scheduler import Split
from ...common.softmax import count_visible
from ..pipeline import Pipeline, await_full, release
from ..planes import is_narrow, mixes_formats
from .layouts import per_row
from .scores import score_tile
from .softmax import (
    Softmax,
    load_rows,
    needs_mask,
    raise_and_weigh,
    receive,
    try_weights,
    zero_parts,
)
from .values import add_values, scale_rows, zero_acc
from .warpgroups import meet


class Progress(NamedTuple):
    step: gl.tensor  # of the pipeline
    received: gl.tensor  # posts of the other consumer
    sums: gl.tensor  # each thread's parts of the row sums of this one's tiles


@gluon.jit
def attend_tiles(
    pipeline: Pipeline, softmax: Softmax, held: gl.tuple, split: Split, start: gl.tensor,
    stop: gl.tensor, progress: Progress, half: gl.tensor, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Consume the tiles from position `start` to `stop`. Returns the progress and the accumulator.

    Most tiles need no mask and keep the rows' max. That is tried first, and checked afterwards.
    """
    step, received, sums = progress
    tiles = gl.maximum(stop - start + (S.block_n - 1), 0) // S.block_n
    seen_by_all = gl.minimum(stop, count_visible(split, 0, S)) if S.causal else stop
    acc, raised = zero_acc(S), False
    for tile in range(tiles + 1):
        first, last_raised = start + tile * S.block_n, raised
        if ((tile & 1) == half) & (tile < tiles):
            stage = (step + tile) % S.stages
            await_full(pipeline, step + tile, S)
            careful = (first == split.start) | needs_mask(pipeline, stage, first, seen_by_all, S)
            if not is_narrow(S):  # there are registers for them, and later shared memory is busy
                rows = load_rows(softmax, S)
            if mixes_formats(S) and first >= split.first_len:
                scores = score_tile(pipeline, step + tile, held, S.extra, S)
            else:
                scores = score_tile(pipeline, step + tile, held, S.kv, S)

            added, too_large, last_raised = zero_parts(S), False, False
            if not (careful | (tile == 1)):  # tile 0 is still setting the max
                known = load_rows(softmax, S) if is_narrow(S) else rows
                added, too_large = try_weights(scores, known, softmax, half, S)
            if tile > 0:
                last_raised, received, sums = receive(softmax, 1 - half, received, sums, S)
            if (last_raised | (tile == 1)) & (not careful):
                added, too_large = try_weights(scores, load_rows(softmax, S), softmax, half, S)
            raised = (careful | too_large) & (first > split.start)
            if careful | too_large:
                added = raise_and_weigh(
                    scores, softmax, pipeline, stage, first, stop, raised, half, S
                )
                sums *= per_row(softmax.factors.index(half), sums, S)
            mbarrier.arrive(softmax.ready.index(half))
            sums += added
        elif ((tile & 1) == half) & (tile > 0):
            last_raised, received, sums = receive(softmax, 1 - half, received, sums, S)

        if tile > 0:
            last, slot = (step + tile - 1) % S.stages, (tile - 1) & 1
            if last_raised:
                acc = scale_rows(acc, per_row(softmax.factors.index(slot), acc[0], S))
            weights = softmax.weights.index(slot)
            if mixes_formats(S) and first - S.block_n >= split.first_len:
                acc = add_values(acc, pipeline, last, weights, half, S.extra, S)
            else:
                acc = add_values(acc, pipeline, last, weights, half, S.kv, S)
            release(pipeline.empty, step + tile - 1)
    meet()
    return Progress(step + tiles, received, sums), acc
