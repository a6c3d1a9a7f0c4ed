"""The two matrix products of one part of a tile, and their operands: Q, keys and values."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy, mfma

from ..common.assembly import gfx950_scale_fp4, gfx950_widen
from .layouts import column_range, count_teams, mfma_layout, row_major, token_major
from .scales import read_scales, read_token_scales


@gluon.jit
def _in_order(four: gl.tuple) -> gl.tensor:
    """Four tensors as one with two more axes, along which they follow each other."""
    return gl.join(gl.join(four[0], four[2]), gl.join(four[1], four[3]))


@gluon.jit
def _unpair(pairs: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Integers that each hold two values of type HALF, as those values along a new axis."""
    bits: gl.constexpr = HALF.primitive_bitwidth
    INTEGER: gl.constexpr = gl.int16 if bits == 16 else gl.int32
    return gl.join(pairs.to(INTEGER), (pairs >> bits).to(INTEGER)).to(HALF, bitcast=True)


@triton.constexpr_function
def _words_at_once(part: gl.constexpr, teams: int, tokens: int) -> int:
    """Each piece of assembly is padded with idle cycles, so it takes several of a lane's words.

    More than these would spill.
    """
    most = 8 if part.plain.encoding == "e4m3" else 4
    if not part.plain.scales_in_lds:
        most = 1
    elif part.plain.scale_encoding == "e4m3" and teams < 4:
        most = 2
    return min(tokens * part.plain.width * part.plain.bits // 32 // 64, most)


@gluon.jit
def _widen(words: gl.tensor, scales: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """(teams, tokens, words) codes times their scales, as (teams, tokens, width) bf16 or fp32."""
    teams: gl.constexpr = words.shape[0]
    tokens: gl.constexpr = words.shape[1]
    count: gl.constexpr = P.width // P.block if P.scales_in_lds else scales.shape[2]
    words = words.reshape(teams, tokens, count, words.shape[2] // count)
    LAYOUT: gl.constexpr = gl.SliceLayout(3, words.type.layout)
    if P.scales_in_lds:
        scales = read_scales(scales, LAYOUT, P)[:, :, :, None]
    else:
        scales = gl.convert_layout(scales, LAYOUT, True)[:, :, :, None]
    pairs: gl.constexpr = 16 // P.bits  # in a word
    pack: gl.constexpr = _words_at_once(P, teams, tokens)
    operands: gl.constexpr = "=&v," * (pairs * pack) + "v," * (2 * pack - 1) + "v"
    if P.encoding == "e4m3":
        lower, upper = gl.inline_asm_elementwise(
            gfx950_widen(8, pack), operands, [words, scales], (gl.int32, gl.int32), True, pack
        )
        values = _unpair(gl.join(lower, upper), gl.bfloat16)
    elif P.scale_encoding == "e8m0":
        four = gl.inline_asm_elementwise(
            gfx950_widen(4, pack), operands, [words, scales],
            (gl.int32, gl.int32, gl.int32, gl.int32), True, pack,
        )  # fmt: skip
        values = _unpair(_in_order(four), gl.bfloat16)
    else:
        four = gl.inline_asm_elementwise(
            gfx950_scale_fp4(pack), operands, [words, scales],
            (gl.int64, gl.int64, gl.int64, gl.int64), True, pack,
        )  # fmt: skip
        values = _unpair(_in_order(four), gl.float32)
    return values.reshape(teams, tokens, P.width)


@gluon.jit
def load_q_part(latent: gl.tensor, rope: gl.tensor, P: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """(teams, rows, width), from pointers that are (teams, rows). Every team holds all of Q."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mfma_layout(count_teams(S)), P.key_run)
    rows = latent + P.column if P.column < S.kv.latent.width else rope
    rows = gl.convert_layout(rows, gl.SliceLayout(2, LAYOUT), True)
    return gl.load(rows[:, :, None] + column_range(P.width, LAYOUT))


@gluon.jit
def add_part_scores(
    scores: gl.tensor, q: gl.tensor, codes: gl.shared_memory_descriptor, scales: gl.tensor,
    P: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Adds the product of Q and the keys to the (teams, rows, tokens) scores.

    `scales` is what `find_scales` gives for this part: a tensor, or a place in LDS.
    """
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, scores.type.layout, P.key_run)
    if P.scales_codes:
        words = async_copy.load_shared_relaxed(
            codes, token_major(codes.shape[0], P.key_run * P.bits // 32)
        )
        keys = gl.convert_layout(_widen(words, scales, P).permute(0, 2, 1), LAYOUT, True)
    else:
        keys = async_copy.load_shared_relaxed(codes.permute([0, 2, 1]), LAYOUT)
    if P.scale_encoding == "fp32":
        unscaled = mfma(q, keys.to(q.dtype), gl.zeros_like(scores))
        factors = read_token_scales(scales, P).broadcast_to(scores.shape)
        scores = gl.fma(unscaled, factors, scores)
    else:
        scores = mfma(q, keys.to(q.dtype), scores)
    return scores


@gluon.jit
def _swap_columns(values: gl.tensor, RUNS: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """Transposes each group of RUNS runs of RUN columns."""
    groups = values.reshape(
        values.shape[0], values.shape[1], values.shape[2] // (RUNS * RUN), RUNS, RUN
    )
    return groups.permute(0, 1, 2, 4, 3).reshape(values.shape)


@gluon.jit
def add_part_values(
    acc: gl.tensor, weights: gl.tensor, codes: gl.shared_memory_descriptor, scales: gl.tensor,
    P: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Adds the product of the weights and the values to the (teams, rows, width) accumulator.

    With block scales, each of 16 lanes reads adjacent columns, so it needs few scales and no
    transposing read. That leaves the columns in an order which `restore_columns` undoes.
    """
    tokens: gl.constexpr = codes.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, acc.type.layout, tokens // 4)
    if P.block > 0:
        run: gl.constexpr = P.value_run * codes.shape[2] // P.width
        values = async_copy.load_shared_relaxed(
            codes, row_major(codes.shape[0], tokens // 4, run, 16)
        )
        values = _widen(values, scales, P) if P.scales_codes else values.to(gl.bfloat16)
        values = _swap_columns(values, 16, P.value_run)
        values = gl.convert_layout(values, LAYOUT, True)
    else:
        values = async_copy.load_shared_relaxed(codes, LAYOUT)
    if P.scale_encoding == "fp32":
        weights = (weights.to(gl.float32) * read_token_scales(scales, P)).to(gl.bfloat16)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, tokens // 4))
    return mfma(weights, values.to(weights.dtype), acc)


@gluon.jit
def restore_columns(acc: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """An accumulator of `add_part_values`, with its columns in the cache's order."""
    if P.block > 0:
        acc = _swap_columns(acc, P.value_run, 16)
    return acc
