"""How MXFP4 sits in shared memory, and how it becomes the left operand of a product.

Hopper transposes only 16-bit elements on the way out of shared memory, so the cache is read as
16-bit words of four codes. Each of those belongs to one *plane*. Planes are unpacked in registers,
right before each product, and Q and the output are kept in planes to match.

Codes become bf16 by moving their bits, which leaves them 2^126 too small. Their scales are stored
too large, so that every scaled value comes out `SHORTFALL` times too small.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

PLANES = gl.constexpr(4)
SHORTFALL = gl.constexpr(2.0**62)
_SCALE_BIAS = gl.constexpr(126 - 62)
KEYS, VALUES = gl.constexpr(1), gl.constexpr(0)  # the axis on which each operand has its words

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
def words_of(section: gl.constexpr) -> int:
    """For each token."""
    return section.plain.width // PLANES.value


@gluon.constexpr_function
def blocks_of(section: gl.constexpr) -> int:
    return section.plain.width // section.plain.block


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), element_bitwidth=16, rank=2)


@gluon.jit
def store_scales(
    stored: gl.tensor, present: gl.tensor, buffer: gl.shared_memory_descriptor
) -> None:
    """From (blocks, tokens) scales as the cache holds them. One that is too large turns to NaN."""
    stored = gl.where(present[None, :], stored, 0).to(stored.dtype)
    bits = (stored.to(gl.int32) + _SCALE_BIAS) << 7
    buffer.store(gl.where(bits < 0x7F80, bits, 0x7FC0).to(gl.int16).to(gl.bfloat16, bitcast=True))


@gluon.jit
def _spread_scales(
    scales: gl.shared_memory_descriptor, FIRST: gl.constexpr, words: gl.tensor,
    WORD_AXIS: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Load each block's scale, from block FIRST on, into the registers that hold its words."""
    each: gl.constexpr = C.block // PLANES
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


@gluon.jit
def unpack(
    columns: gl.tuple, stage: gl.tensor, CORNER: gl.constexpr, SIZE: gl.constexpr,
    WORD_AXIS: gl.constexpr, PRODUCT: gl.constexpr, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """A block of a stage's `Columns`, as planes. CORNER and SIZE are (tokens, columns)."""
    words = columns.words.index(stage).slice(CORNER[0], SIZE[0])
    words = words.slice(CORNER[1] // PLANES, SIZE[1] // PLANES, 1)
    if WORD_AXIS == VALUES:
        words = words.permute([1, 0])
    words = words.load(gl.DotOperandLayout(0, PRODUCT, 2))
    scales = columns.scales.index(stage).slice(CORNER[0], SIZE[0], 1)
    scales = _spread_scales(scales, CORNER[1] // C.block, words, WORD_AXIS, C)
    return gl.inline_asm_elementwise(
        _UNPACK_E2M1, "=r,=r,=r,=r,r,r", (words, scales),
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 2,
    )  # fmt: skip
