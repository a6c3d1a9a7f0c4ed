"""Online softmax in base 2, on scores laid out as (tokens, rows)."""

import triton
import triton.language as tl

from .schedule import Piece

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The running maximum starts finite, so that a tile with no visible token computes no inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def query_pointers(
    q: tl.tensor,
    piece: Piece,
    rows: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    row = piece.first_row + rows
    tokens, heads = (row // S.heads).to(tl.int64), (row % S.heads).to(tl.int64)
    return q + tokens * token_stride + heads * head_stride


@triton.jit
def normalizer(largest: tl.tensor, POWER: tl.constexpr) -> tuple:
    """The power of two that brings a row's largest magnitude to 2^POWER, and its inverse.

    Brought to 2^14, a bf16 row fits fp16 exactly, down to 2^-31 of its largest value.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, POWER + 1)
    factor = ((254 + POWER - exponent) << 23).to(tl.float32, bitcast=True)
    return factor, ((exponent - POWER) << 23).to(tl.float32, bitcast=True)


@triton.jit
def hide_unseen(
    scores: tl.tensor,
    piece: Piece,
    positions: tl.tensor,
    present: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    visible = present[:, None]
    if S.causal:
        last = piece.diagonal + (piece.first_row + rows) // S.heads
        visible = visible & (positions[:, None] <= last[None, :])
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def softmax_step(
    scores: tl.tensor, top: tl.tensor, totals: tl.tensor, BOOST: tl.constexpr
) -> tuple:
    """Weights for one tile, and the factor by which all earlier sums decay.

    Weights come multiplied by BOOST, which keeps small ones alive in a narrow type. `totals` has
    the shape of `scores`: summing it across threads can wait until the loop ends.
    """
    new_top = tl.maximum(top, tl.max(scores, 0))
    decay = tl.exp2(top - new_top)
    weights = tl.exp2(scores - new_top[None, :])
    return weights * BOOST, decay, new_top, totals * decay[None, :] + weights
