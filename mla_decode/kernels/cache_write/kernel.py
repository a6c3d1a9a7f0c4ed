"""The kernel that quantizes new tokens into a cache. Its bytes equal those of `encode_rows`."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ...core.device import describe_device
from ..common.arguments import Source
from ..common.plan import cache_stand_ins, specify_cache
from ..common.rounding import to_fp8_bytes
from ..common.slots import code_pointers, load_cache_scale, scale_pointers
from ..portable.loaders import widen_fp8
from ..triton_compat import ANY_INT32, ANY_INT64, Binary, Constants, Pointer, addressing_for
from . import WriteVariant


@triton.jit
def _choose_scales(largest: tl.tensor, C: tl.constexpr) -> tuple:
    """From the bits of each block's largest magnitude: its scale, and that as it is stored."""
    finite = largest < 0x7F800000
    largest = tl.where(finite, largest, 0)
    if C.scale_encoding == "e4m3":
        sixth = tl.div_rn(largest.to(tl.float32, bitcast=True), 6.0)
        stored = to_fp8_bytes(tl.maximum(sixth, 2.0**-9), False)
        scales, stored = widen_fp8(stored, False).to(tl.float32), tl.where(finite, stored, 0x7F)
    else:
        if C.clips:
            exponents = tl.maximum(((largest + 0x200000) >> 23) - 2, 0)
        elif C.encoding == "e2m1":
            exponents = tl.maximum(((largest + 0x3FFFFF) >> 23) - 2, 1)
        else:
            TOP: tl.constexpr = 7 if C.encoding == "e4m3fnuz" else 8  # its largest code's exponent
            exponents = tl.maximum(((largest + 0x1FFFFF) >> 23) - TOP, 1)
        scales = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
        if C.scale_encoding == "fp32":
            stored = tl.where(finite, exponents << 23, 0x7FC00000).to(tl.float32, bitcast=True)
        else:
            tl.static_assert(C.scale_encoding == "e8m0")
            stored = tl.where(finite, exponents, 255)
    return scales, stored, finite


@triton.jit
def _to_e2m1(values: tl.tensor) -> tl.tensor:
    """Two values to a byte."""
    size = tl.abs(values)
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = codes + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    codes += (values.to(tl.int32, bitcast=True) >> 28) & 8
    even, odd = tl.split(codes.reshape(values.shape[0] // 2, 2))
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def _write_section(
    cache: Source, slot: tl.tensor, token: tl.tensor, F: tl.constexpr, C: tl.constexpr
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(C.width))
    values = tl.load(token + columns, columns < C.width, 0.0).to(tl.float32)
    if F.scale_place == "cache":
        values = tl.div_rn(values, load_cache_scale(cache, F))
    if C.block > 0:
        blocks = values.reshape(columns.shape[0] // C.block, C.block)
        largest = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
        scales, stored, finite = _choose_scales(largest, C)
        places = tl.arange(0, blocks.shape[0])
        stored = tl.where(places < C.width // C.block, stored, 0)  # V4's last byte is padding
        for copy in tl.static_range(C.scale_copies):
            tl.store(scale_pointers(cache, slot, F, C) + places * C.scale_copies + copy, stored)
        blocks = tl.where(finite[:, None], tl.div_rn(blocks, scales[:, None]), 0.0)
        values = blocks.reshape(columns.shape)
    if C.encoding == "e2m1":
        row = code_pointers(cache.data, slot, F, C, tl.uint8)
        tl.store(row + tl.arange(0, C.width // 2), _to_e2m1(values))
    elif C.encoding == "e4m3" or C.encoding == "e4m3fnuz":
        codes = to_fp8_bytes(values, C.encoding == "e4m3fnuz")
        row, offsets = code_pointers(cache.data, slot, F, C, tl.uint8), columns
        if C.tile > 0:
            row -= slot % C.tile * (C.width - C.tile)
            offsets = columns // C.tile * (C.tile * C.tile) + columns % C.tile
        tl.store(row + offsets, codes, columns < C.width)
    else:
        tl.static_assert(C.encoding == "bf16" or C.encoding == "fp16")
        TYPE: tl.constexpr = tl.bfloat16 if C.encoding == "bf16" else tl.float16
        tl.store(code_pointers(cache.data, slot, F, C, TYPE) + columns, values)


@triton.jit
def write_kernel(
    cache: Source, tokens: tl.tensor, stride: tl.tensor, rope: tl.tensor, rope_stride: tl.tensor,
    F: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens,). `cache.indices` are their slots."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache.indices + token)
    if (slot >= 0) & (slot < cache.slots):
        latent = tokens + token * stride
        _write_section(cache, slot, latent, F, F.latent)
        if F.rope is not None:
            part = latent + F.latent.width if rope is None else rope + token * rope_stride
            _write_section(cache, slot, part, F, F.rope)


def _source(data: Any, scale: Any, factor: Any, slots: Any, cache_slots: int) -> Source:
    return Source(data, scale, factor, None, slots, cache_slots, None, None, None, None)


@functools.lru_cache(maxsize=1024)
def write_binary(variant: WriteVariant) -> Binary:
    held = cache_stand_ins(variant.layout, variant.scale_dtype, describe_device(variant.device))
    cache, tokens = (
        _source(*held, Pointer(variant.slot_dtype), ANY_INT32),
        Pointer(variant.token_dtype),
    )
    spec = Constants(specify_cache(variant.layout))
    stand_ins = cache, tokens, ANY_INT64, tokens if variant.paired else None, ANY_INT64, spec
    return Binary(write_kernel, stand_ins, enable_fp_fusion=False)


def write_in_triton(
    variant: WriteVariant,
    cache_slots: int,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    factor: float | None,
    parts: list[torch.Tensor],
    slots: torch.Tensor,
) -> None:
    at, binary = addressing_for(variant.device), write_binary(variant)
    cache = _source(at(data), None if scale is None else at(scale), factor, at(slots), cache_slots)
    rope = at(parts[1]) if variant.paired else None
    binary.launcher((len(slots), 1, 1))(
        cache, at(parts[0]), parts[0].stride(0), rope, parts[-1].stride(0), binary.stand_ins[-1]
    )
