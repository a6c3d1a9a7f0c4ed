"""Rounding to fp8 in integer arithmetic, so that every target gives the same bytes."""

import triton
import triton.language as tl


@triton.jit
def to_fp8_bytes(values: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """fp32 to e4m3, to nearest even, saturating. Only NaN becomes NaN."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    magnitude = tl.minimum(tl.abs(values), 240.0 if FNUZ else 448.0)
    bits = magnitude.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23)
    normal = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # The last place of this sum is fp8's smallest step, so the addition does the rounding.
    subnormal = (magnitude + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(bits < 1 << 23, subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # its negative zero means NaN
        codes = tl.where(values != values, 0x80, tl.where(codes == 0, 0, codes | sign))
    else:
        codes = tl.where(values != values, 0x7F, codes) | sign
    return codes.to(tl.uint8)
