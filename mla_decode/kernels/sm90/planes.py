"""How each section of a cache sits in shared memory, and how it reaches the tensor cores.

Hopper transposes only 16-bit elements on the way out of shared memory, so every cache is read as
16-bit *words*. A word holds 1, 2 or 4 values; value p of every word makes *plane* p. Planes are
unpacked in registers, right before each product, and Q and the output are kept in planes to match.

Codes under block scales become bf16 by moving their bits, which leaves them far too small. Their
scales are stored too large, so that every scaled value comes out `SHORTFALL` times too small. As
keys, scaled e4m3 codes may become fp16 instead: then the scale multiplies the block's score.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SHORTFALL = gl.constexpr(2.0**62)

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


@gluon.constexpr_function
def planes_of(section: gl.constexpr) -> int:
    return {"bf16": 1, "fp16": 1, "e4m3": 2, "e2m1": 4}[section.plain.encoding]


@gluon.constexpr_function
def words_of(section: gl.constexpr) -> int:
    """For each token, padded to a power of two."""
    return (1 << (section.plain.width - 1).bit_length()) // planes_of(section)


@gluon.constexpr_function
def blocks_of(section: gl.constexpr) -> int:
    """Likewise."""
    return (
        words_of(section) * planes_of(section) // section.plain.block if section.plain.block else 0
    )


@gluon.constexpr_function
def scale_terms(section: gl.constexpr) -> int:
    return {None: 0, "e8m0": 1, "e4m3": 1, "fp32": 2}[section.plain.scale_encoding]


@gluon.constexpr_function
def scale_bias(section: gl.constexpr) -> int:
    """The power of two by which its scales are stored too large."""
    return {"e4m3": 120, "e2m1": 126}[section.plain.encoding] - 62


@gluon.constexpr_function
def scales_scores(section: gl.constexpr, spec: gl.constexpr) -> bool:
    """With 64 rows that costs more than scaling the keys, but an fp32 scale needs it."""
    wanted = spec.plain.block_m < 64 or section.plain.scale_encoding == "fp32"
    return section.plain.encoding == "e4m3" and section.plain.block > 0 and wanted


@gluon.constexpr_function
def value_type(section: gl.constexpr) -> gl.dtype:
    return gl.bfloat16 if section.plain.block or section.plain.encoding == "bf16" else gl.float16


@gluon.constexpr_function
def key_type(section: gl.constexpr, spec: gl.constexpr) -> gl.dtype:
    return gl.float16 if scales_scores(section, spec) else value_type(section)


@gluon.constexpr_function
def keys_fall_short(section: gl.constexpr, spec: gl.constexpr) -> bool:
    return section.plain.block > 0 and not scales_scores(section, spec)


@gluon.constexpr_function
def is_narrow(spec: gl.constexpr) -> bool:
    return spec.plain.kv.latent.encoding not in ("bf16", "fp16")


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), element_bitwidth=16, rank=2)


@gluon.jit
def to_key_planes(values: gl.tensor, PLANES: gl.constexpr) -> tuple:
    """(rows, words * planes) into a tuple of (rows, words), in the order that keys unpack to."""
    rows: gl.constexpr = values.shape[0]
    words: gl.constexpr = values.shape[1] // PLANES
    if PLANES == 2 and values.dtype == gl.float16:
        pairs = values.reshape([rows, words // 2, 2, 2]).permute([0, 1, 3, 2])
        planes = gl.split(pairs.reshape([rows, words, 2]))
    else:
        planes = to_planes(values, PLANES)
    return planes


@gluon.jit
def to_planes(values: gl.tensor, PLANES: gl.constexpr) -> tuple:
    if PLANES == 1:
        planes = (values,)
    elif PLANES == 2:
        planes = gl.split(values.reshape([values.shape[0], values.shape[1] // 2, 2]))
    else:
        even, odd = gl.split(values.reshape([values.shape[0], values.shape[1] // 4, 2, 2]))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        planes = (first, second, third, fourth)
    return planes


@gluon.jit
def from_planes(planes: gl.tuple) -> gl.tensor:
    if len(planes) == 1:
        values = planes[0]
    elif len(planes) == 2:
        values = gl.join(planes[0], planes[1])
    else:
        values = gl.join(gl.join(planes[0], planes[2]), gl.join(planes[1], planes[3]))
    return values.reshape([planes[0].shape[0], planes[0].shape[1] * len(planes)])


@gluon.jit
def _spread_scales(
    scales: gl.shared_memory_descriptor, FIRST: gl.constexpr, words: gl.tensor,
    WORD_AXIS: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Load each block's scale, from block FIRST on, into the registers that hold its words."""
    each: gl.constexpr = min(C.block // planes_of(C), words.shape[WORD_AXIS])
    count: gl.constexpr = words.shape[WORD_AXIS] // each
    scales = scales.slice(FIRST, count)
    if WORD_AXIS == 0:
        blocks = words.reshape([count, each, words.shape[1]])
    else:
        blocks = words.reshape([words.shape[0], count, each])
        scales = scales.permute([1, 0])
    spread = scales.load(gl.SliceLayout(WORD_AXIS + 1, blocks.type.layout))
    spread, _ = gl.broadcast(gl.expand_dims(spread, WORD_AXIS + 1), blocks)
    return gl.convert_layout(spread.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.jit
def unpack(
    words: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, FIRST: gl.constexpr,
    WORD_AXIS: gl.constexpr, PRODUCT: gl.constexpr, C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """From shared memory into a tuple of planes, each the left operand of a product.

    `words` is a slice that begins at word FIRST. Keys have their words on axis 1, values on axis 0.
    `scales` is (terms * blocks, the same tokens).
    """
    packed = words.load(gl.DotOperandLayout(0, PRODUCT, 2))
    if planes_of(C) == 1:
        planes = (packed,)
    elif C.encoding == "e4m3" and (C.block == 0 or (WORD_AXIS == 1 and scales_scores(C, S))):
        asm: gl.constexpr = _UNPACK_FP8_KEYS if WORD_AXIS == 1 else _UNPACK_FP8_VALUES
        planes = gl.inline_asm_elementwise(
            asm, "=r,=r,r", [packed], (gl.float16, gl.float16), True, 2
        )
    else:
        block: gl.constexpr = FIRST * planes_of(C) // C.block
        inputs = (packed, _spread_scales(scales, block, packed, WORD_AXIS, C))
        if C.encoding == "e2m1":
            planes = gl.inline_asm_elementwise(
                _UNPACK_E2M1, "=r,=r,=r,=r,r,r", inputs,
                (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
            )  # fmt: skip
        elif scale_terms(C) == 1:
            planes = gl.inline_asm_elementwise(
                _SCALE_FP8_VALUES, "=r,=r,r,r", inputs, (gl.bfloat16, gl.bfloat16), True, 2
            )
        else:
            inputs += (_spread_scales(scales, blocks_of(C) + block, packed, WORD_AXIS, C),)
            planes = gl.inline_asm_elementwise(
                _SCALE_FP8_VALUES_TWICE, "=r,=r,r,r,r", inputs, (gl.bfloat16, gl.bfloat16), True, 2
            )
    return planes


@gluon.jit
def load_key_scale(
    scales: gl.shared_memory_descriptor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """(tokens, 1): the factor on the scores of one block of e4m3 keys."""
    scale = scales.slice(BLOCK, 1).permute([1, 0]).load(LAYOUT).to(gl.float32)
    if scale_terms(C) == 2:
        scale += scales.slice(blocks_of(C) + BLOCK, 1).permute([1, 0]).load(LAYOUT).to(gl.float32)
    return scale * 2.0 ** -scale_bias(C)


@gluon.jit
def store_scales(
    stored: gl.tensor, present: gl.tensor, buffer: gl.shared_memory_descriptor, C: gl.constexpr
) -> None:
    """From (blocks, tokens) scales as the cache holds them. One that is too large turns to NaN."""
    stored = gl.where(present[None, :], stored, 0).to(stored.dtype)
    if C.scale_encoding == "e8m0":
        bits = (stored.to(gl.int32) + scale_bias(C)) << 7
        high = gl.where(bits < 0x7F80, bits, 0x7FC0).to(gl.int16).to(gl.bfloat16, bitcast=True)
    else:
        if C.scale_encoding == "e4m3":
            stored = stored.to(gl.float8e4nv, bitcast=True).to(gl.float16)
        scales = stored.to(gl.float32) * 2.0 ** scale_bias(C)
        high = scales.to(gl.bfloat16)
        if scale_terms(C) == 2:
            low = (scales - high.to(gl.float32)).to(gl.bfloat16)
            buffer.slice(blocks_of(C), blocks_of(C)).store(low)
    buffer.slice(0, blocks_of(C)).store(high)
