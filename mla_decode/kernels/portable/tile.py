"""One tile's two products, panel by panel: its scores, and its weighted values.

`factors` are V3.2's scales, as `load_factors` gives them. Other formats have none.
"""

import triton
import triton.language as tl

from .loaders import unpack
from .packed import widen_panel
from .panels import count_value_panels, is_packed, panel
from .products import count_shares, divides_columns, operand_type, product, token_axis


@triton.jit
def zeros(WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Zeros like a product's result, with WIDTH along the token axis."""
    shape: tl.constexpr = (S.block_m, WIDTH) if token_axis(S) == 1 else (WIDTH, S.block_m)
    return tl.zeros(shape, tl.float32)


@triton.jit
def _add_scores(
    scores: tl.tensor, q: tl.tuple, keys: tl.tuple, factor: tl.tuple, C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds panel C's product, times its factor if it has one, to the scores or to their shares."""
    planes = unpack(keys, token_axis(S) == 1, C, S)
    total = tl.zeros_like(scores) if len(factor) > 0 else scores
    for term in tl.static_range(len(q)):
        for plane in tl.static_range(len(planes)):
            if token_axis(S) == 1:
                total = product(q[term][plane], planes[plane], total)
            elif len(scores.shape) == 3:
                left = planes[plane].reshape(S.block_n, count_shares(S), C.width // count_shares(S))
                right = q[term][plane].reshape(count_shares(S), left.shape[2], S.block_m)
                total = product(left.permute(1, 0, 2), right, total)
            else:
                total = product(planes[plane], q[term][plane], total)
    return scores + total * factor[0] if len(factor) > 0 else total


@triton.jit
def score(
    q: tl.tuple, loaded: tl.tuple, factors: tl.tuple, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    """The tile's scores, and its panels as `unpack` takes them.

    A packed panel is widened right before its product, so that registers hold one at a time.
    """
    scores, tile = zeros(S.block_n, S), ()
    shares = tl.zeros([count_shares(S), S.block_n, S.block_m], tl.float32)
    for at in tl.static_range(len(q) - 1, -1, -1):
        keys = widen_panel(loaded[at], panel(at, F, S), S) if is_packed(F) else loaded[at]
        tile = (keys,) + tile
        if divides_columns(panel(at, F, S), S):
            shares = _add_scores(shares, q[at], keys, factors[at : at + 1], panel(at, F, S), S)
        else:
            scores = _add_scores(scores, q[at], keys, factors[at : at + 1], panel(at, F, S), S)
    if divides_columns(panel(0, F, S), S):
        scores += tl.sum(shares, 0)
    return scores, tile


@triton.jit
def score_in_fp8(
    q: tl.tuple, tile: tl.tuple, scale: tl.tensor, F: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The scores times `scale`, for native fp8.

    The panels take different matrix instructions, which LLVM puts too close if they share an
    accumulator. Triton would fold a plain sum back into one accumulator.
    """
    nothing = zeros(S.block_n, S)
    scores = _add_scores(nothing, q[0], tile[0], (), panel(0, F, S), S) * scale
    if len(q) > 1:
        scores += _add_scores(nothing, q[1], tile[1], (), panel(1, F, S), S) * scale
    return scores


@triton.jit
def round_weights(weights: tl.tensor, factors: tl.tuple, F: tl.constexpr, S: tl.constexpr) -> tuple:
    """The weights of each panel of the values, as a product's operand."""
    TYPE: tl.constexpr = operand_type(F.latent, S.arithmetic)
    rounded = ()
    for at in tl.static_range(count_value_panels(S)):
        rounded += ((weights * factors[at] if at < len(factors) else weights).to(TYPE),)
    return rounded


@triton.jit
def add_values(
    acc: tl.tuple, weights: tl.tuple, tile: tl.tuple, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    """Adds the product of the weights and the tile to the accumulator of each panel's planes."""
    added = ()
    for at in tl.static_range(len(weights)):
        values = unpack(tile[at], token_axis(S) == 0, panel(at, F, S), S)
        for plane in tl.static_range(len(values)):
            if token_axis(S) == 1:
                added += (product(weights[at], values[plane], acc[len(added)]),)
            else:
                added += (product(values[plane], weights[at], acc[len(added)]),)
    return added
