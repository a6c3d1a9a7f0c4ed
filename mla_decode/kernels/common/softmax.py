"""Online softmax in base 2: scales, masks and the update. TOKENS is the scores' token axis."""

import triton
import triton.language as tl

from .arguments import Queries
from .scheduler import Split

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The row max starts finite, so that a tile with no visible token computes no inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# Tensor cores truncate as they accumulate. So an unsplit sequence sets its accumulator aside after
# this many tokens, and starts a new one.
TOKENS_PER_ACCUMULATOR = tl.constexpr(2**15)


@triton.jit
def load_score_scale(queries: Queries) -> tl.tensor:
    """The factor from Q's products with the keys to scores in base 2."""
    scale = queries.sm_scale * LOG2_E
    if queries.scale is not None:
        scale *= tl.load(queries.scale)
    return scale


@triton.jit
def normalizer(largest: tl.tensor, POWER: tl.constexpr) -> tuple:
    """The power of two that brings a row's largest magnitude to 2^POWER, and its inverse.

    Brought to 2^14, a bf16 row fits fp16 exactly, down to 2^-31 of its largest value.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, POWER + 1)
    factor = ((254 + POWER - exponent) << 23).to(tl.float32, bitcast=True)
    return factor, ((exponent - POWER) << 23).to(tl.float32, bitcast=True)


@triton.jit
def count_visible(split: Split, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """How many of the first positions each of the split's rows sees under a causal mask."""
    count = split.diagonal + (split.first_row + rows) // S.heads + 1
    if S.shard is not None:
        block: tl.constexpr = S.shard.block
        period: tl.constexpr = block * S.shard.ranks
        count = tl.maximum(count, 0)
        last = tl.minimum(tl.maximum(count % period - S.shard.rank * block, 0), block)
        count = count // period * block + last
    return count


@triton.jit
def hide_unseen(
    scores: tl.tensor, split: Split, positions: tl.tensor, present: tl.tensor, rows: tl.tensor,
    TOKENS: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scores, with -inf for absent tokens and for those that a causal mask hides."""
    visible = tl.expand_dims(present, 1 - TOKENS)
    if S.causal:
        counts = tl.expand_dims(count_visible(split, rows, S), TOKENS)
        visible = visible & (tl.expand_dims(positions, 1 - TOKENS) < counts)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def update_softmax(
    scores: tl.tensor, row_max: tl.tensor, sums: tl.tensor, TOKENS: tl.constexpr
) -> tuple:
    """One tile's weights, the factor that rescales all earlier ones, and the new state.

    Adding `sums` up across threads can wait until the loop ends. It has the shape of `scores`, or
    on NVIDIA fewer columns: one for each thread that holds a part of a row.
    """
    new_max = tl.maximum(row_max, tl.max(scores, TOKENS))
    rescale = tl.expand_dims(tl.exp2(row_max - new_max), TOKENS)
    weights = tl.exp2(scores - tl.expand_dims(new_max, TOKENS))
    added = weights
    if sums.shape[1] < scores.shape[1]:  # a thread holds pairs of columns
        runs: tl.constexpr = scores.shape[1] // (2 * sums.shape[1])
        added = tl.sum(tl.sum(weights.reshape(sums.shape[0], runs, sums.shape[1], 2), 3), 1)
    return weights, rescale, new_max, sums * rescale + added
