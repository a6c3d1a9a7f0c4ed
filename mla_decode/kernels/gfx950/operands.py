"""The bf16 operands of the matrix instructions: Q from memory, and keys and values from LDS."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..common.assembly import GFX950_WIDEN_FP4
from .layouts import WAVES, column_range, mfma_layout, row_major, spread, token_major


@triton.constexpr_function
def _qk_layout(operand: int, section: gl.constexpr) -> gl.DotOperandLayout:
    """A lane's run of a key fills 16 bytes, if the section has that many for each of four."""
    run = min({"bf16": 8, "e4m3": 16, "e2m1": 32}[section.plain.encoding], section.plain.width // 4)
    return gl.DotOperandLayout(operand, mfma_layout(32), run)


@gluon.jit
def _widen_runs(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """(waves, tokens, words) and a scale for each run, as (waves, tokens, runs, values)."""
    words = words.reshape(WAVES, words.shape[1], scales.shape[2], words.shape[2] // scales.shape[2])
    scales = gl.convert_layout(scales, gl.SliceLayout(3, words.type.layout), True)
    pairs = gl.inline_asm_elementwise(
        GFX950_WIDEN_FP4, "=&v,=&v,=&v,=&v,v,v", [words, scales[:, :, :, None]],
        (gl.int32, gl.int32, gl.int32, gl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    pairs = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3]))
    values = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(gl.bfloat16, bitcast=True)
    return values.reshape(WAVES, words.shape[1], words.shape[2], words.shape[3] * 8)


@gluon.jit
def load_q_operand(rows: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """(waves, rows, width), from pointers that are (waves, rows). Every wave holds all of Q."""
    rows = gl.convert_layout(rows, gl.SliceLayout(2, _qk_layout(0, C)), True)
    return gl.load(rows[:, :, None] + column_range(C.width, _qk_layout(0, C)))


@gluon.jit
def read_keys(codes: gl.shared_memory_descriptor, scales: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """(waves, width, tokens)."""
    LAYOUT: gl.constexpr = _qk_layout(1, C)
    if C.encoding == "e2m1":
        words = async_copy.load_shared_relaxed(codes, token_major(LAYOUT.k_width // 8))
        keys = _widen_runs(words, scales).reshape(WAVES, codes.shape[1], C.width)
        keys = gl.convert_layout(keys.permute(0, 2, 1), LAYOUT, True)
    else:
        keys = async_copy.load_shared_relaxed(codes.permute([0, 2, 1]), LAYOUT).to(gl.bfloat16)
    return keys


@gluon.jit
def read_values(
    codes: gl.shared_memory_descriptor, scales: gl.tensor, slots: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """(waves, tokens, width), with the columns in an order that `restore_columns` undoes.

    A lane takes a whole MXFP4 block as its columns, so it needs no transposing read and few scales.
    An absent token's codes are zero, but the scale that stands in for its own could be NaN.
    """
    tokens: gl.constexpr = codes.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, mfma_layout(tokens), tokens // 4)
    if C.encoding == "e2m1":
        words = async_copy.load_shared_relaxed(codes, row_major(8, 4, 16))
        present = spread(slots, gl.SliceLayout(2, scales.type.layout))[:, :, None] >= 0
        values = _widen_runs(words, gl.where(present, scales, 0)).permute(0, 1, 3, 2)
        values = gl.convert_layout(values.reshape(WAVES, tokens, C.width), LAYOUT, True)
    else:
        values = async_copy.load_shared_relaxed(codes, LAYOUT).to(gl.bfloat16)
    return values


@gluon.jit
def restore_columns(acc: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if C.encoding == "e2m1":
        acc = acc.reshape(WAVES, acc.shape[1], 32, 16).permute(0, 1, 3, 2).reshape(acc.shape)
    return acc
