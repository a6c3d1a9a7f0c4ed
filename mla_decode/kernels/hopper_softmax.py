"""Hopper's softmax step, which raises a row's reference score only when it must.

Softmax is the same whichever score is subtracted, so the reference need not be the maximum, only
near enough that no weight overflows. Most tiles therefore keep it, which spares them a reduction
across warps, two barriers and the rescaling of all sums.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .hopper_tiles import operand_type, planes_of, product_layout, scale_planes, swizzled
from .spec import Spec

BOOST = gl.constexpr(2.0**7)  # keeps small weights alive in fp16
_LARGEST_WEIGHT = gl.constexpr((127 + 8) << 23)  # the bits of 2^8, which fp16 holds once boosted


class Exchange(NamedTuple):
    """Shared memory through which warps hand each other their parts of a tile."""

    weights: gl.shared_memory_descriptor  # (1, rows, tile)
    peaks: gl.shared_memory_descriptor  # (tile, groups of rows): the largest weight's bits
    factors: gl.shared_memory_descriptor  # (rows,)


@gluon.constexpr_function
def _row_groups(spec: Spec) -> int:
    return product_layout(spec.tile.value, spec).warps_per_cta[1]


@gluon.jit
def allocate_exchange(S: gl.constexpr) -> Exchange:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return Exchange(
        gl.allocate_shared_memory(operand_type(S), [1, S.rows, S.tile], swizzled(S.tile)),
        gl.allocate_shared_memory(gl.int32, [S.tile, _row_groups(S)], plain),
        gl.allocate_shared_memory(gl.float32, [S.rows], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def scale_rows(sums: gl.tuple, exchange: Exchange, S: gl.constexpr) -> tuple:
    """Multiply each row's sums by its entry in `exchange.factors`."""
    factors = exchange.factors.load(gl.SliceLayout(0, sums[0].type.layout))
    return scale_planes(sums, factors[None, :], S)


@gluon.jit
def _hand_over(weights: gl.tensor, exchange: Exchange, S: gl.constexpr) -> None:
    exchange.weights.index(0).store((weights * BOOST).to(operand_type(S)).permute([1, 0]))
    if planes_of(S) == 1:
        hopper.fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def weigh_tile(
    scores: gl.tensor,
    top: gl.tensor,
    totals: gl.tensor,
    sums: gl.tuple,
    is_first: gl.tensor,
    exchange: Exchange,
    S: gl.constexpr,
) -> tuple:
    """Leave the tile's weights in `exchange`, and return `top`, `totals` and `sums` to match."""
    groups: gl.constexpr = _row_groups(S)
    weights, must_raise = scores, is_first
    if not is_first:
        weights = gl.exp2(scores - top[None, :])
        peaks = gl.max(weights.reshape([S.tile, groups, S.rows // groups]), 2)
        exchange.peaks.store(peaks.to(gl.int32, bitcast=True))  # a warp finds an int's max at once
        _hand_over(weights, exchange, S)
        in_each_warp: gl.constexpr = gl.BlockedLayout(
            [S.tile // 32, groups], [32, 1], [S.warps, 1], [1, 0]
        )
        must_raise = gl.max(gl.max(exchange.peaks.load(in_each_warp), 1), 0) > _LARGEST_WEIGHT
    if must_raise:
        new_top = gl.maximum(top, gl.max(scores, 0))
        decay, top = gl.exp2(top - new_top), new_top
        weights = gl.exp2(scores - top[None, :])
        exchange.factors.store(decay)
        _hand_over(weights, exchange, S)
        totals, sums = totals * decay[None, :], scale_rows(sums, exchange, S)
    return top, totals + weights, sums
