"""The portable kernel's operands: a tile loader for each cache format, and Q to match."""

import triton
import triton.language as tl

from .schedule import Piece, slot_offsets
from .softmax import normalizer, query_pointers
from .spec import LATENT, ROPE

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A word of eight codes and their scale give four pairs of bf16. op_sel picks the byte.
_GFX950_UNPACK_MXFP4 = tl.constexpr("""
v_cvt_scalef32_pk_bf16_fp4 $0, $4, $5
v_cvt_scalef32_pk_bf16_fp4 $1, $4, $5 op_sel:[1,0,0]
v_cvt_scalef32_pk_bf16_fp4 $2, $4, $5 op_sel:[0,1,0]
v_cvt_scalef32_pk_bf16_fp4 $3, $4, $5 op_sel:[1,1,0]
""")


@triton.jit
def product(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # the interpreter would multiply the bit patterns of bf16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, addend)


@triton.jit
def as_operand(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Convert to the type in which this cache is multiplied."""
    if S.arithmetic == "native-fp8":
        values = values.to(tl.float8e4nv)
    elif S.kv_format == "bf16" or S.kv_format == "mxfp4":
        values = values.to(tl.bfloat16)
    else:
        values = values.to(tl.float16)
    return values


@triton.jit
def load_q(
    q: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, piece: Piece, S: tl.constexpr
) -> tuple:
    """Limbs that add up to Q^T, each a (latent, rope) pair; and the factor that each row lacks."""
    Q_TYPE: tl.constexpr = q.dtype.element_ty
    rows = tl.arange(0, S.rows)
    starts = query_pointers(q, piece, rows, token_stride, head_stride, S)[None, :]
    wanted = (rows < piece.rows)[None, :]
    latent = tl.load(starts + tl.arange(0, LATENT)[:, None], wanted, 0.0)
    rope = tl.load(starts + LATENT + tl.arange(0, ROPE)[:, None], wanted, 0.0)
    lacking = tl.full([S.rows], 1.0, tl.float32)
    if as_operand(lacking, S).dtype != Q_TYPE and as_operand(lacking, S).dtype != tl.bfloat16:
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(latent), 0), tl.max(tl.abs(rope), 0))
        factor, lacking = normalizer(largest, 7 if S.arithmetic == "native-fp8" else 14)
        latent, rope = latent * factor[None, :], rope * factor[None, :]
    high_latent, high_rope = as_operand(latent, S), as_operand(rope, S)
    limbs = ((high_latent, high_rope),)
    if Q_TYPE == tl.float16 and high_rope.dtype == tl.bfloat16:  # 11 bits take two limbs of 8
        low_latent = (latent.to(tl.float32) - high_latent.to(tl.float32)).to(tl.bfloat16)
        low_rope = (rope.to(tl.float32) - high_rope.to(tl.float32)).to(tl.bfloat16)
        limbs += ((low_latent, low_rope),)
    return limbs, lacking


@triton.jit
def _widen_fp8(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """For targets that cannot convert this encoding: move its fields into an fp16's."""
    codes = codes.to(tl.uint16)
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    bits = tl.where(codes == 0x80 if FNUZ else codes & 0x7F == 0x7F, 0x7E00, bits)  # NaN
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * (128.0 if FNUZ else 256.0)


@triton.jit
def _scaled_code(words: tl.tensor, scales: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The fp32 bits of one of each word's eight values. Their lower half is zero."""
    codes = words >> 4 * (CODE % 4)
    pair = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12  # two fp16, 2^14 too small
    half = (pair >> 16 * (CODE // 4)).to(tl.int16).to(tl.float16, bitcast=True)
    return (half.to(tl.float32) * 16384.0 * scales).to(tl.uint32, bitcast=True)


@triton.jit
def _widen_mxfp4(words: tl.tensor, scales: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """(tile, blocks, 4) words and (tile, blocks, 1) fp32 scales, as (tile, blocks, 4, ...) bf16."""
    if S.arithmetic == "hardware-mxfp4":
        words, scales = tl.broadcast(words, scales)
        pairs = tl.inline_asm_elementwise(
            _GFX950_UNPACK_MXFP4,
            "=&v,=&v,=&v,=&v,v,v",
            [words, scales],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            is_pure=True,
            pack=1,
        )
    else:
        pairs = ()
        for code in tl.static_range(0, 8, 2):
            even, odd = _scaled_code(words, scales, code), _scaled_code(words, scales, code + 1)
            pairs += (even >> 16 | odd & 0xFFFF0000,)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _load_columns(
    rows: tl.tensor,
    scale_rows: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    if S.kv_format == "mxfp4":
        blocks = FIRST // 32 + tl.arange(0, WIDTH // 32)[None, :, None]
        wanted = present[:, None, None]
        words = tl.load(
            rows[:, None, None] + blocks * 4 + tl.arange(0, 4)[None, None, :], wanted, 0
        )
        exponents = tl.load(scale_rows[:, None, None] + blocks, wanted, 0).to(tl.int32)
        scales = (exponents << 23).to(tl.float32, bitcast=True)
        values = _widen_mxfp4(words, scales, S).reshape(S.tile, WIDTH)
    else:
        values = tl.load(
            rows[:, None] + FIRST + tl.arange(0, WIDTH)[None, :], present[:, None], 0.0
        )
        if values.dtype == tl.uint8:
            values = _widen_fp8(values, S.kv_format == "fp8_fnuz")
        elif S.kv_format == "fp8_fnuz":
            values = values.to(tl.float32)  # gfx942 has no instruction that goes straight to fp16
    values = as_operand(values, S)
    if S.nvidia and S.kv_format != "bf16" and S.kv_format != "fp16":
        # Opaque, or Triton would move the widening behind shared memory, where warps repeat it.
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2
        )
    return values


@triton.jit
def load_tile(
    kv: tl.tensor,
    kv_scale: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    S: tl.constexpr,
) -> tuple:
    """The (tile, 512) latent and (tile, 64) RoPE values at `slots`; zero where not `present`."""
    rows = kv + slot_offsets(slots, S.page_size, S.page_stride, S.token_stride)
    scales = kv_scale + slot_offsets(slots, S.page_size, S.scale_page_stride, S.scale_token_stride)
    latent = _load_columns(rows, scales, present, 0, LATENT, S)
    rope = _load_columns(rows, scales, present, LATENT, ROPE, S)
    return latent, rope
