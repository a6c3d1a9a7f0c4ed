"""Q in fp8 for aiter, in one launch that also checks the promise of equal lengths."""

import functools

import torch
import triton
import triton.language as tl

from ..common.rounding import to_fp8_bytes
from ..triton_compat import ANY_FLOAT, ANY_INT32, ANY_INT64, Binary, Pointer, addressing_for

_Q_BLOCK = tl.constexpr(1024)  # divides a token's 16 * 576 values
_Q_SCAN = tl.constexpr(8192)
_DYNAMIC_PROGRAMS = 64  # each reads all of Q for its maximum, which saves a launch


@triton.jit
def _load_flat(
    q: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, at: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The values of Q at these places, counted as if Q were contiguous, in fp32."""
    row = (at // 576).to(tl.int64)
    pointers = q + (row // 16 * (token_stride // 8) + row % 16 * (head_stride // 8)) * 8 + at % 576
    return tl.load(pointers, at < count, 0.0).to(tl.float32)


@triton.jit
def quantize_q_kernel(
    q: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, sign: tl.tensor,
    qo_indptr: tl.tensor, kv_indptr: tl.tensor, batch: tl.tensor, kv_len: tl.tensor,
    codes: tl.tensor, q_scale: tl.tensor, FNUZ: tl.constexpr, DYNAMIC: tl.constexpr,
) -> None:  # fmt: skip
    """Writes Q's fp8 bytes. Program 0 also writes their scale, or NaN if the lengths differ."""
    count = batch * 16 * 576
    scale = tl.full([], 1.0, tl.float32)
    if DYNAMIC:
        largest = tl.zeros([_Q_SCAN], tl.float32)
        for first in range(0, count, _Q_SCAN):
            at = first + tl.arange(0, _Q_SCAN)
            magnitudes = tl.abs(_load_flat(q, token_stride, head_stride, at, count))
            largest = tl.maximum(largest, tl.where(magnitudes < float("inf"), magnitudes, 0.0))
        scale = tl.max(largest, 0) / (240.0 if FNUZ else 448.0)
        scale = tl.where(scale > 1e-36, scale, 1.0)  # so that zeros divide by something
    for first in range(tl.program_id(0) * _Q_BLOCK, count, tl.num_programs(0) * _Q_BLOCK):
        places = first + tl.arange(0, _Q_BLOCK)
        values = _load_flat(q, token_stride, head_stride, places, count) * sign
        tl.store(codes + places, to_fp8_bytes(values / scale if DYNAMIC else values, FNUZ))

    if tl.program_id(0) == 0:
        for first in range(0, batch + 1, _Q_BLOCK):
            b = tl.minimum(first + tl.arange(0, _Q_BLOCK), batch)
            broken = tl.load(kv_indptr + b) != b * kv_len
            if qo_indptr is not None:
                broken |= tl.load(qo_indptr + b) != b
            scale = tl.where(tl.max(broken.to(tl.int32), 0) > 0, float("nan"), scale)
        tl.store(q_scale, scale)


@functools.cache
def quantize_q_binary(
    device: torch.device,
    qo_dtype: torch.dtype | None,
    kv_dtype: torch.dtype,
    fp8: torch.dtype,
    dynamic: bool,
) -> Binary:
    """The quantizer, compiled once for each combination of dtypes."""
    stand_ins = (
        Pointer(torch.bfloat16, True), ANY_INT64, ANY_INT64, ANY_FLOAT,
        qo_dtype and Pointer(qo_dtype), Pointer(kv_dtype), ANY_INT32, ANY_INT32,
        Pointer(torch.uint8, True), Pointer(torch.float32), fp8 == torch.float8_e4m3fnuz, dynamic,
    )  # fmt: skip
    return Binary(quantize_q_kernel, stand_ins, enable_fp_fusion=True)


def quantize_q(
    binary: Binary,
    q: torch.Tensor,
    sign: float,
    qo_indptr: torch.Tensor | None,
    kv_indptr: torch.Tensor,
    kv_len: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp8 bytes of (batch, 16, 576) `sign * q`, and their scale: NaN if lengths are unequal."""
    codes, q_scale = q.new_empty(q.shape, dtype=torch.uint8), q.new_empty(1, dtype=torch.float32)
    blocks, at = q.numel() // _Q_BLOCK.value, addressing_for(q.device)
    fnuz, dynamic = binary.stand_ins[-2:]
    binary.launcher((min(blocks, _DYNAMIC_PROGRAMS) if dynamic else blocks, 1, 1))(
        at(q), q.stride(0), q.stride(1), sign, None if qo_indptr is None else at(qo_indptr),
        at(kv_indptr), len(q), kv_len, at(codes), at(q_scale), fnuz, dynamic,
    )  # fmt: skip
    return codes, q_scale
