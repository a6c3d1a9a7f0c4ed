"""The kernel that quantizes new tokens into a cache."""

import triton
import triton.language as tl

from .rounding import to_fp8_bytes
from .schedule import slot_offsets
from .spec import LATENT, ROPE


@triton.jit
def _to_mxfp4(blocks: tl.tensor) -> tuple:
    """(blocks, 32) fp32 as (blocks, 16) packed codes and (blocks,) scales, like `mxfp4_bytes`."""
    bits = blocks.to(tl.int32, bitcast=True)
    largest = tl.max(bits & 0x7FFFFFFF, 1)
    finite = largest < 0x7F800000
    exponent = tl.maximum(((tl.where(finite, largest, 0) + 0x200000) >> 23) - 2, 0)
    size = tl.abs(blocks) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + ((bits >> 28) & 8)
    even, odd = tl.split(tl.where(finite[:, None], codes, 0).reshape(blocks.shape[0], 16, 2))
    return (even | odd << 4).to(tl.uint8), tl.where(finite, exponent, 255).to(tl.uint8)


@triton.jit(do_not_specialize=["cache_slots"])
def write_kernel(
    tokens: tl.tensor, stride: tl.tensor, slots: tl.tensor, cache_slots: tl.tensor,
    kv: tl.tensor, kv_scale: tl.tensor, FORMAT: tl.constexpr, PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    SCALE_PAGE_STRIDE: tl.constexpr, SCALE_TOKEN_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens,)."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    if (slot >= 0) & (slot < cache_slots):
        blocks = tl.arange(0, 32)
        used = blocks < (LATENT + ROPE) // 32
        columns = blocks[:, None] * 32 + tl.arange(0, 32)[None, :]
        values = tl.load(tokens + token * stride + columns, used[:, None], 0.0).to(tl.float32)
        row = kv + slot_offsets(slot, PAGE_SIZE, PAGE_STRIDE, TOKEN_STRIDE)
        if FORMAT == "mxfp4":
            codes, exponents = _to_mxfp4(values)
            tl.store(row + blocks[:, None] * 16 + tl.arange(0, 16)[None, :], codes, used[:, None])
            scales = kv_scale + slot_offsets(slot, PAGE_SIZE, SCALE_PAGE_STRIDE, SCALE_TOKEN_STRIDE)
            tl.store(scales + blocks, exponents, used)
        elif FORMAT == "fp8" or FORMAT == "fp8_fnuz":
            codes = to_fp8_bytes(tl.div_rn(values, tl.load(kv_scale)), FORMAT == "fp8_fnuz")
            tl.store(row + columns, codes, used[:, None])
        else:
            tl.store(row + columns, values, used[:, None])
