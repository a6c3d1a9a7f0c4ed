"""Assembly that more than one kernel uses."""

import triton.language as tl

from ..triton_compat import TRITON_VERSION

# A word of eight codes and their scale give four pairs of bf16; op_sel picks the byte. The
# compiler keeps no assembly apart from matrix instructions. These must not read a result for two
# cycles, and go on reading their addends for three, which Triton after 3.6 puts in these registers.
GFX950_WIDEN_FP4 = tl.constexpr(
    "s_nop 2" * (TRITON_VERSION > (3, 6))
    + """
v_cvt_scalef32_pk_bf16_fp4 $0, $4, $5
v_cvt_scalef32_pk_bf16_fp4 $1, $4, $5 op_sel:[1,0,0]
v_cvt_scalef32_pk_bf16_fp4 $2, $4, $5 op_sel:[0,1,0]
v_cvt_scalef32_pk_bf16_fp4 $3, $4, $5 op_sel:[1,1,0]
s_nop 1"""
)
