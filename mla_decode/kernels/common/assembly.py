"""gfx950's conversions of narrow codes, which Triton cannot give a scale."""

import triton
import triton.language as tl

from ..triton_compat import TRITON_VERSION

# The compiler keeps no distance between assembly and matrix instructions. Those go on reading their
# addends for three cycles, which Triton after 3.6 puts in the registers that we then write. They
# must also not read our results for two cycles.
_AFTER_PRODUCTS, _BEFORE_PRODUCTS = "s_nop 2\n" * (TRITON_VERSION > (3, 6)), "s_nop 1"
# In each conversion op_sel picks two codes of a word, and only the scale's exponent counts.
_BYTES = "", " op_sel:[1,0,0]", " op_sel:[0,1,0]", " op_sel:[1,1,0]"

# From a word of eight E2M1 codes ($4) and their scale ($5) to four pairs of bf16.
GFX950_WIDEN_FP4 = tl.constexpr(
    _AFTER_PRODUCTS
    + "".join(f"v_cvt_scalef32_pk_bf16_fp4 ${n}, $4, $5{_BYTES[n]}\n" for n in range(4))
    + _BEFORE_PRODUCTS
)
# From two such words ($8, $9) and any scales (the first fp32 of $10 and of $11) to pairs of fp32.
# The words' pairs alternate.
GFX950_SCALE_FP4 = tl.constexpr(
    _AFTER_PRODUCTS
    + "".join(
        f"v_cvt_scalef32_pk_f32_fp4 ${n}, ${8 + n % 2}, 1.0{_BYTES[n // 2]}\n" for n in range(8)
    )
    + "\n".join(f"v_pk_mul_f32 ${n}, ${n}, ${10 + n % 2} op_sel_hi:[1,0]" for n in range(8))
)
# From eight e4m3 scales ($8 on), each to the first fp32 of a pair, for GFX950_SCALE_FP4.
GFX950_WIDEN_SCALES = tl.constexpr(
    _AFTER_PRODUCTS + "\n".join(f"v_cvt_scalef32_pk_f32_fp8 ${n}, ${8 + n}, 1.0" for n in range(8))
)


@triton.constexpr_function
def gfx950_widen_fp8(words: int) -> str:
    """From words of e4m3 codes, and a scale for each, to pairs of bf16.

    The operands are, `words` of each: the lower halves' pairs, the upper's, the words, the scales.
    """
    conversions = (
        f"v_cvt_scalef32_pk_bf16_fp8 ${half * words + n}, ${2 * words + n}, ${3 * words + n}"
        f"{_BYTES[half]}\n"
        for half in range(2)
        for n in range(words)
    )
    return _AFTER_PRODUCTS + "".join(conversions) + _BEFORE_PRODUCTS
