"""The softmax step, which raises a row's max only when it must.

Softmax is the same whichever score is subtracted, so `row_max` need not be the true maximum, only
near enough that no weight overflows. Most tiles therefore keep it, which spares them a reduction
across warps, two barriers and the rescaling of the accumulator.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .unpack import swizzled

_LARGEST_WEIGHT = gl.constexpr((127 + 8) << 23)  # the bits of 2^8


class Exchange(NamedTuple):
    """Shared memory through which warps hand each other their parts of a tile."""

    weights: gl.shared_memory_descriptor  # (1, block_m, block_n)
    peaks: gl.shared_memory_descriptor  # (block_n, 1): the largest weight's bits
    factors: gl.shared_memory_descriptor  # (block_m,)


@gluon.jit
def allocate_exchange(S: gl.constexpr) -> Exchange:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    weights: gl.constexpr = [1, S.block_m, S.block_n]
    return Exchange(
        gl.allocate_shared_memory(gl.bfloat16, weights, swizzled(S.block_n)),
        gl.allocate_shared_memory(gl.int32, [S.block_n, 1], plain),
        gl.allocate_shared_memory(gl.float32, [S.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def scale_rows(acc: gl.tuple, exchange: Exchange) -> tuple:
    """Multiply each row's accumulator by its entry in `exchange.factors`."""
    factors = exchange.factors.load(gl.SliceLayout(0, acc[0].type.layout))[None, :]
    scaled = ()
    for plane in gl.static_range(len(acc)):
        scaled += (acc[plane] * factors,)
    return scaled


@gluon.jit
def _hand_over(weights: gl.tensor, exchange: Exchange) -> None:
    exchange.weights.index(0).store(weights.to(exchange.weights.dtype).permute([1, 0]))
    tl.debug_barrier()


@gluon.jit
def weigh_tile(
    scores: gl.tensor, row_max: gl.tensor, sums: gl.tensor, acc: gl.tuple, is_first: gl.tensor,
    exchange: Exchange, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Leave the tile's weights in `exchange`, and return `row_max`, `sums` and `acc` to match."""
    weights, must_raise = scores, is_first
    if not is_first:
        weights = gl.exp2(scores - row_max[None, :])
        peaks = gl.max(weights.reshape([S.block_n, 1, S.block_m]), 2)
        exchange.peaks.store(peaks.to(gl.int32, bitcast=True))  # a warp finds an int's max at once
        _hand_over(weights, exchange)
        in_each_warp: gl.constexpr = gl.BlockedLayout(
            [S.block_n // 32, 1], [32, 1], [S.warps, 1], [1, 0]
        )
        must_raise = gl.max(gl.max(exchange.peaks.load(in_each_warp), 1), 0) > _LARGEST_WEIGHT
    if must_raise:
        new_max = gl.maximum(row_max, gl.max(scores, 0))
        rescale, row_max = gl.exp2(row_max - new_max), new_max
        weights = gl.exp2(scores - row_max[None, :])
        exchange.factors.store(rescale)
        _hand_over(weights, exchange)
        sums, acc = sums * rescale[None, :], scale_rows(acc, exchange)
    return row_max, sums + weights, acc
