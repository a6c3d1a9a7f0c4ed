"""The softmax, whose state the two consumers take turns at, and the weights that they post.

As in the memory-bound kernel, a row's max is raised only when a weight would otherwise overflow.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.scheduler import Split
from ...common.softmax import LOWEST, count_visible
from ..pipeline import Pipeline, allocate_barriers
from ..planes import is_narrow, swizzled, value_type
from ..ptx import sync_role
from .layouts import ONE_EACH, per_row, tokens_axis, zeros_by_row
from .warpgroups import any_thread, meet

_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# A row's largest weight starts at 2^5, so fp16 keeps all down to 1e-9 of it. More would force
# more raises.
_P_SCALE_LOG2 = gl.constexpr(5)


class Softmax(NamedTuple):
    """In shared memory. Each consumer has a slot of the last four, in which it posts its tiles."""

    scale: gl.shared_memory_descriptor  # (block_m,), on the scores
    visible: gl.shared_memory_descriptor  # (block_m,): positions under the causal mask
    offset: gl.shared_memory_descriptor  # (block_m,): the row max, less _P_SCALE_LOG2
    weights: gl.shared_memory_descriptor  # (2, ...): shaped like the scores
    raised: gl.shared_memory_descriptor  # (2, 1): whether earlier tiles now need the factors
    factors: gl.shared_memory_descriptor  # (2, block_m)
    ready: gl.shared_memory_descriptor  # mbarriers


@gluon.constexpr_function
def _headroom(spec: gl.constexpr) -> int:
    """The exponent of the largest weight."""
    return 15 if value_type(spec.kv.latent) == gl.float16 else 28


@gluon.jit
def _within_threads(values: gl.tensor, FOLD: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Fold the tokens that each thread holds, which leaves 32 or 4 parts of each row."""
    if is_narrow(S):
        parts = FOLD(values.reshape([4, 2, 8, S.block_m]), 1).reshape([32, S.block_m])
    else:
        parts = FOLD(FOLD(values.reshape([64, S.block_n // 8, 4, 2]), 3), 1)
    return parts


@gluon.jit
def zero_parts(S: gl.constexpr) -> gl.tensor:
    return _within_threads(zeros_by_row(S.block_n, S), gl.sum, S)


@gluon.jit
def _as_parts(softmax: Softmax, slot: gl.tensor, S: gl.constexpr) -> gl.shared_memory_descriptor:
    """A slot that holds no weights carries parts of rows between warps."""
    shape: gl.constexpr = [32, S.block_m] if is_narrow(S) else [64, 4]
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4 if is_narrow(S) else 1, [1, 0])
    return softmax.weights.index(slot)._reinterpret(gl.float32, shape, layout)


@gluon.jit
def _load_parts(softmax: Softmax, slot: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Each warp reads all the parts of some rows."""
    by_row: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [1, 4], [1, 0])
    return _as_parts(softmax, slot, S).load(by_row if is_narrow(S) else zero_parts(S).type.layout)


@gluon.jit
def allocate_softmax(S: gl.constexpr) -> Softmax:
    weights: gl.constexpr = [2, S.block_n, S.block_m] if is_narrow(S) else [2, 64, S.block_n]
    return Softmax(
        gl.allocate_shared_memory(gl.float32, [S.block_m], _FLAT),
        gl.allocate_shared_memory(gl.int32, [S.block_m], _FLAT),
        gl.allocate_shared_memory(gl.float32, [S.block_m], _FLAT),
        gl.allocate_shared_memory(value_type(S.kv.latent), weights, swizzled(weights[2])),
        gl.allocate_shared_memory(gl.int32, [2, 1], _FLAT),
        gl.allocate_shared_memory(gl.float32, [2, S.block_m], _FLAT),
        allocate_barriers(2, 1),
    )


@gluon.jit
def reset_rows(softmax: Softmax, split: Split, S: gl.constexpr) -> None:
    softmax.offset.store(gl.full([S.block_m], LOWEST, gl.float32, ONE_EACH))
    if S.causal:
        softmax.visible.store(count_visible(split, gl.arange(0, S.block_m, ONE_EACH), S))


@gluon.jit
def total_rows(sums: gl.tensor, softmax: Softmax, half: gl.tensor, S: gl.constexpr) -> tuple:
    """Each row's max and sum. The weights' scale cancels: their sums are too large by as much."""
    _as_parts(softmax, half, S).store(sums)
    meet()
    row_sum = gl.sum(_load_parts(softmax, 0, S) + _load_parts(softmax, 1, S), tokens_axis(S))
    return softmax.offset.load(row_sum.type.layout), row_sum


@gluon.jit
def needs_mask(
    pipeline: Pipeline, stage: gl.tensor, first: gl.tensor, seen_by_all: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    masked = first + S.block_n > seen_by_all
    if S.addressing != "contiguous":
        in_each_warp: gl.constexpr = gl.BlockedLayout([S.block_n // 32], [32], [4], [0])
        masked |= gl.min(pipeline.present.index(stage).load(in_each_warp).to(gl.int32), 0) == 0
    return masked


@gluon.jit
def load_rows(softmax: Softmax, S: gl.constexpr) -> tuple:
    """The scale and the offset, to go with a tile's scores."""
    like = zeros_by_row(S.block_n, S)
    return per_row(softmax.scale, like, S), per_row(softmax.offset, like, S)


@gluon.jit
def _write_weights(
    exponents: gl.tensor, raised: gl.tensor, softmax: Softmax, half: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """Returns each thread's parts of their sums."""
    weights = gl.exp2(exponents)
    softmax.weights.index(half).store(weights.to(softmax.weights.dtype))
    softmax.raised.index(half).store(gl.zeros([1], gl.int32, ONE_EACH) + raised)
    hopper.fence_async_shared()
    return _within_threads(weights, gl.sum, S)


@gluon.jit
def try_weights(
    scores: gl.tensor, rows: gl.tuple, softmax: Softmax, half: gl.tensor, S: gl.constexpr
) -> tuple:
    """With no mask and no new max. Returns parts of their sums, and whether any is too large."""
    added = _write_weights(scores * rows[0] - rows[1], 0, softmax, half, S)
    peaks = added.to(gl.int32, bitcast=True)  # which order as the weights do
    if is_narrow(S):
        peaks = gl.max(gl.max(peaks.reshape([32, S.block_m // 8, 4, 2]), 3), 1)
    else:
        peaks = gl.max(peaks.reshape([4, 2, 8, 4]), 1)
    return added, any_thread(peaks.reshape([128]) > (127 + _headroom(S)) << 23)


@gluon.jit
def _mask(
    scores: gl.tensor, softmax: Softmax, pipeline: Pipeline, stage: gl.tensor, first: gl.tensor,
    stop: gl.tensor, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    TOKENS: gl.constexpr = tokens_axis(S)
    positions = first + gl.arange(0, S.block_n, gl.SliceLayout(1 - TOKENS, scores.type.layout))
    if S.addressing == "contiguous":
        present = positions < stop
    else:
        present = pipeline.present.index(stage).load(positions.type.layout) != 0
    visible = gl.expand_dims(present, 1 - TOKENS)
    if S.causal:
        visible &= gl.expand_dims(positions, 1 - TOKENS) < per_row(softmax.visible, scores, S)
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def raise_and_weigh(
    scores: gl.tensor, softmax: Softmax, pipeline: Pipeline, stage: gl.tensor,
    first: gl.tensor, stop: gl.tensor, raised: gl.tensor, half: gl.tensor, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The whole softmax step, for the tile at position `first`. Returns parts of its sums."""
    scores = _mask(
        scores * per_row(softmax.scale, scores, S), softmax, pipeline, stage, first, stop, S
    )
    _as_parts(softmax, half, S).store(_within_threads(scores, gl.max, S))
    sync_role()
    peaks = gl.max(_load_parts(softmax, half, S), tokens_axis(S))
    before = softmax.offset.load(peaks.type.layout)
    offset = gl.maximum(before, peaks - _P_SCALE_LOG2)
    if not S.split:  # a row's bits must not depend on when its neighbours rise
        offset = gl.where(peaks - before > _headroom(S) + 0.5, offset, before)
    softmax.offset.store(offset)
    softmax.factors.index(half).store(gl.exp2(before - offset))
    sync_role()
    exponents = scores - per_row(softmax.offset, scores, S)
    added = _write_weights(exponents, raised.to(gl.int32), softmax, half, S)
    sync_role()
    return added


@gluon.jit
def receive(
    softmax: Softmax, slot: gl.tensor, count: gl.tensor, sums: gl.tensor, S: gl.constexpr
) -> tuple:
    """Wait for post number `count`. Returns whether it raised rows, the next count, and `sums`."""
    mbarrier.wait(softmax.ready.index(slot), count & 1)
    raised = gl.max(softmax.raised.index(slot).load(ONE_EACH), 0) != 0
    if raised:
        sums *= per_row(softmax.factors.index(slot), sums, S)
    return raised, count + 1, sums
