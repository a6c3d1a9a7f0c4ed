"""From a stage's words to the left operands of products, in two steps that may be kept apart."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .pipeline import Columns
from .planes import blocks_of, planes_of, product_planes, scale_terms, scales_scores

# Of a left operand: its summed dimension is the last.
KEYS, VALUES = gl.constexpr(1), gl.constexpr(0)  # the axis on which each has its words

# Two words of one token. Any order of dimensions suits K Q^T, so each word widens as it lies.
_UNPACK_FP8_KEYS = gl.constexpr("""{
    .reg .b16 first, second;
    mov.b32 {first, second}, $2;
    cvt.rn.f16x2.e4m3x2 $0, first;
    cvt.rn.f16x2.e4m3x2 $1, second;
}""")

# A word from each of two tokens: pair bytes 0 and 2, and bytes 1 and 3, then widen each pair.
_UNPACK_FP8_VALUES = gl.constexpr("""{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even;
    cvt.rn.f16x2.e4m3x2 $1, odd;
}""")

# The same words as bf16: extend each byte's sign, shift its fields into place, and mask. Then
# multiply by the tokens' scales, which take two terms if they were fp32.
_FP8_TO_BF16 = """{
    .reg .b32 a, b, small_a, small_b;
    prmt.b32 a, $2, 0, 0xA280;  shl.b32 a, a, 4;  and.b32 a, a, 0x87F087F0;
    prmt.b32 b, $2, 0, 0xB391;  shl.b32 b, b, 4;  and.b32 b, b, 0x87F087F0;
"""
_SCALE_FP8_VALUES = gl.constexpr(
    _FP8_TO_BF16 + "mul.rn.bf16x2 a, a, $3;  mul.rn.bf16x2 $1, b, $3;  mov.b32 $0, a; }"
)
_SCALE_FP8_VALUES_TWICE = gl.constexpr(
    _FP8_TO_BF16
    + """
    mul.rn.bf16x2 small_a, a, $4;  fma.rn.bf16x2 a, a, $3, small_a;
    mul.rn.bf16x2 small_b, b, $4;  fma.rn.bf16x2 $1, b, $3, small_b;
    mov.b32 $0, a;
}"""
)

# Two words and their scales. A code's sign belongs in bit 15 of a bf16 and its other three bits in
# bits 8 to 6, so the sign must first move 6 bits away: `low` does that for nibbles 0 and 1 of each
# word, `high` for nibbles 2 and 3. Then a shift and a mask make each plane.
_UNPACK_E2M1 = gl.constexpr("""{
    .reg .b32 low, high, a, b, c, d;
    shl.b32 low, $4, 6;   lop3.b32 low, low, $4, 0x22002200, 0xE4;
    shr.u32 high, $4, 6;  lop3.b32 high, $4, high, 0x88008800, 0xE4;
    shl.b32 a, low, 6;    and.b32 a, a, 0x81C081C0;
    shl.b32 b, low, 2;    and.b32 b, b, 0x81C081C0;
    shl.b32 c, high, 4;   and.b32 c, c, 0x81C081C0;
    and.b32 d, high, 0x81C081C0;
    mul.rn.bf16x2 a, a, $5;  mul.rn.bf16x2 b, b, $5;
    mul.rn.bf16x2 c, c, $5;  mul.rn.bf16x2 d, d, $5;
    mov.b32 $0, a;  mov.b32 $1, b;  mov.b32 $2, c;  mov.b32 $3, d;
}""")


@gluon.jit
def _load_words(
    columns: Columns, stage: gl.tensor, CORNER: gl.constexpr, SIZE: gl.constexpr,
    WORD_AXIS: gl.constexpr, PRODUCT: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """The block's words, or its even and its odd ones."""
    words = columns.words.index(stage).slice(CORNER[0], SIZE[0])
    words = words.slice(CORNER[1] // planes_of(C), SIZE[1] // planes_of(C), 1)
    if WORD_AXIS == VALUES:
        words = words.permute([1, 0])
    operand: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    if product_planes(C, S) == planes_of(C):
        loaded = (words.load(operand),)
    else:
        tokens: gl.constexpr = SIZE[0]
        pairs: gl.constexpr = SIZE[1] // product_planes(C, S)
        if WORD_AXIS == KEYS:
            like = gl.zeros([tokens, pairs], words.dtype, operand)
            both = words.load(gl.join(like, like).reshape(words.shape).type.layout)
            both = both.reshape([tokens, pairs, 2])
        else:
            like = gl.zeros([pairs, tokens], words.dtype, operand)
            both = words.load(
                gl.join(like, like).permute([0, 2, 1]).reshape(words.shape).type.layout
            )
            both = both.reshape([pairs, 2, tokens]).permute([0, 2, 1])
        even, odd = gl.split(both)
        loaded = (
            gl.convert_layout(even, operand, assert_trivial=True),
            gl.convert_layout(odd, operand, assert_trivial=True),
        )
    return loaded


@gluon.jit
def _spread_scales(
    scales: gl.shared_memory_descriptor, FIRST: gl.constexpr, words: gl.tensor,
    WORD_AXIS: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Load each block's scale, from block FIRST on, into the registers that hold its words."""
    each: gl.constexpr = min(C.block // product_planes(C, S), words.shape[WORD_AXIS])
    count: gl.constexpr = words.shape[WORD_AXIS] // each
    scales = scales.slice(FIRST, count)
    if WORD_AXIS == VALUES:
        blocks = words.reshape([count, each, words.shape[1]])
    else:
        blocks = words.reshape([words.shape[0], count, each])
        scales = scales.permute([1, 0])
    spread = scales.load(gl.SliceLayout(WORD_AXIS + 1, blocks.type.layout))
    spread, _ = gl.broadcast(gl.expand_dims(spread, WORD_AXIS + 1), blocks)
    return gl.convert_layout(spread.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _scales_codes(section: gl.constexpr, word_axis: int, spec: gl.constexpr) -> bool:
    return section.plain.block > 0 and not (word_axis == KEYS and scales_scores(section, spec))


@gluon.jit
def load_packed(
    columns: Columns, stage: gl.tensor, CORNER: gl.constexpr, SIZE: gl.constexpr,
    WORD_AXIS: gl.constexpr, PRODUCT: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """A block of the tile, for `widen`. CORNER and SIZE are (tokens, columns)."""
    words, scales = _load_words(columns, stage, CORNER, SIZE, WORD_AXIS, PRODUCT, C, S), ()
    if _scales_codes(C, WORD_AXIS, S):
        owned = columns.scales.index(stage).slice(CORNER[0], SIZE[0], 1)
        for first in gl.static_range(0, scale_terms(C) * blocks_of(C), blocks_of(C)):
            scales += (
                _spread_scales(owned, first + CORNER[1] // C.block, words[0], WORD_AXIS, C, S),
            )
    return words, scales


@gluon.jit
def widen(packed: gl.tuple, WORD_AXIS: gl.constexpr, C: gl.constexpr) -> tuple:
    """Into a tuple of planes, each the left operand of a product."""
    words, scales = packed
    planes = ()
    for part in gl.static_range(len(words)):
        inputs = (words[part],) + scales
        if planes_of(C) == 1:
            planes += inputs
        elif C.encoding == "e2m1":
            planes += gl.inline_asm_elementwise(
                _UNPACK_E2M1, "=r,=r,=r,=r,r,r", inputs,
                (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
            )  # fmt: skip
        elif len(scales) == 0:
            planes += gl.inline_asm_elementwise(
                _UNPACK_FP8_KEYS if WORD_AXIS == KEYS else _UNPACK_FP8_VALUES, "=r,=r,r", inputs,
                (gl.float16, gl.float16), True, 2,
            )  # fmt: skip
        elif len(scales) == 1:
            planes += gl.inline_asm_elementwise(
                _SCALE_FP8_VALUES, "=r,=r,r,r", inputs, (gl.bfloat16, gl.bfloat16), True, 2
            )
        else:
            planes += gl.inline_asm_elementwise(
                _SCALE_FP8_VALUES_TWICE, "=r,=r,r,r,r", inputs, (gl.bfloat16, gl.bfloat16), True, 2
            )
    return planes
