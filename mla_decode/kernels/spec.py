"""What a decode kernel is compiled for."""

from dataclasses import dataclass

import triton.language as tl

LATENT = tl.constexpr(512)  # values that serve as both K and V
ROPE = tl.constexpr(64)  # values that serve as K alone

# Arguments of the decode kernels whose values must not cause another compilation.
UNSPECIALIZED_SIZES = ["size", "total_q", "slots", "capacity", "table_stride"]
UNSPECIALIZED_POINTERS = ["kv_scale", "qo_indptr", "kv_extents", "indices", "lse"]


@dataclass(eq=False)
class Spec:
    """The kernels' one compile-time argument, `S`. Nothing here varies with lengths or batch."""

    kv_format: tl.constexpr  # "bf16", "fp16", "fp8", "fp8_fnuz" or "mxfp4"
    addressing: tl.constexpr  # "contiguous", "indices" or "paged"
    page_size: tl.constexpr
    page_stride: tl.constexpr  # the cache's two strides, in elements of the kernel's pointer
    token_stride: tl.constexpr
    scale_page_stride: tl.constexpr  # the same for MXFP4's scales, in bytes
    scale_token_stride: tl.constexpr
    heads: tl.constexpr
    ragged: tl.constexpr  # whether qo_indptr is given
    causal: tl.constexpr
    with_lse: tl.constexpr
    tile: tl.constexpr  # tokens per loop step
    rows: tl.constexpr  # query rows, which are (token, head) pairs, per program
    lanes: tl.constexpr  # programs that read the same tokens, each for its own rows
    warps: tl.constexpr
    stages: tl.constexpr
    split: tl.constexpr  # whether several workers may share a sequence
    arithmetic: tl.constexpr  # "exact", "native-fp8" or "hardware-mxfp4"
    nvidia: tl.constexpr
    native_fp8: tl.constexpr  # whether the target converts this cache's fp8 encoding by itself

    def __post_init__(self) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})
