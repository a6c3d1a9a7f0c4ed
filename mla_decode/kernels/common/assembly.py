"""gfx950's conversions of narrow codes, which Triton cannot give a scale."""

import triton
import triton.language as tl

from ..triton_compat import TRITON_VERSION

# The compiler keeps no distance between assembly and matrix instructions. Triton after 3.6 gives us
# the registers of the last one's addend, which the one before it may write for eight cycles from
# its start. They must also not read our results for two cycles.
_AFTER_PRODUCTS, _BEFORE_PRODUCTS = "s_nop 6\n" * (TRITON_VERSION > (3, 6)), "s_nop 1"
# In each conversion op_sel picks two codes of a word, and only the scale's exponent counts.
_PAIRS = "", " op_sel:[1,0,0]", " op_sel:[0,1,0]", " op_sel:[1,1,0]"


@triton.constexpr_function
def gfx950_widen(bits: int, words: int) -> str:
    """From words of e4m3 or E2M1 codes, and a scale for each, to pairs of bf16.

    The operands are, `words` of each: the first pairs, the second and so on, the words, the scales.
    """
    pairs = 16 // bits  # in a word
    conversions = (
        f"v_cvt_scalef32_pk_bf16_fp{bits} ${pair * words + n}, ${pairs * words + n}, "
        f"${(pairs + 1) * words + n}{_PAIRS[pair]}\n"
        for pair in range(pairs)
        for n in range(words)
    )
    return _AFTER_PRODUCTS + "".join(conversions) + _BEFORE_PRODUCTS


# From a word of eight E2M1 codes ($4) and their scale ($5) to four pairs of bf16.
GFX950_WIDEN_FP4 = tl.constexpr(gfx950_widen.fn(4, 1))
# From eight e4m3 scales ($8 on), each to the first fp32 of a pair, for `gfx950_scale_fp4`.
GFX950_WIDEN_SCALES = tl.constexpr(
    _AFTER_PRODUCTS + "\n".join(f"v_cvt_scalef32_pk_f32_fp8 ${n}, ${8 + n}, 1.0" for n in range(8))
)


@triton.constexpr_function
def gfx950_scale_fp4(words: int) -> str:
    """The same from E2M1 to pairs of fp32, under any scales. Each is the first fp32 of a pair."""
    results = range(4 * words)
    conversions = (
        f"v_cvt_scalef32_pk_f32_fp4 ${n}, ${4 * words + n % words}, 1.0{_PAIRS[n // words]}"
        for n in results
    )
    products = (
        f"v_pk_mul_f32 ${n}, ${n}, ${5 * words + n % words} op_sel_hi:[1,0]" for n in results
    )
    return _AFTER_PRODUCTS + "\n".join([*conversions, *products])
