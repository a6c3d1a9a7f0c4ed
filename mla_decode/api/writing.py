"""`write_cache`."""

import warnings
from typing import Any

import torch

from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..core.scalars import finite_number
from ..core.tensor_meta import meta_of, require_tensor
from ..formats.base import CacheParts
from ..formats.catalog import Cache, cache_parts
from ..formats.layout import byte_views
from ..kernels.cache_write import WriteVariant, describe_write, write_in_torch
from ..kernels.common.split_kv import triton_refusal
from ..kernels.fallback import warn_of_fallback
from ..problem.index_check import refuse_first
from ..problem.overlap import apart_from, may_share_memory, share_memory
from .decoding import Keys, split_pair
from .growing import flat_for_writing, holds_sequences


def check_write(
    cache: CacheParts, tokens: torch.Tensor, rope: torch.Tensor | None, slots: torch.Tensor
) -> tuple[WriteVariant, int]:
    return describe_write(
        cache.kind,
        meta_of("cache data", cache.data),
        None if cache.scale is None else meta_of("cache scale", cache.scale),
        cache.factor is not None,
        meta_of("tokens", tokens),
        None if rope is None else meta_of("the tokens' RoPE part", rope),
        meta_of("slots", slots),
    )


def runs_in_triton(device: torch.device, backend: str | None) -> bool:
    if backend not in (None, "triton", "torch"):
        raise ValueError(f"backend must be 'triton', 'torch' or None, not {backend!r}")
    is_gpu = describe_device(device).is_gpu
    if backend == "triton" and (refusal := triton_refusal(device, is_gpu)):
        raise ValueError(f"backend 'triton' cannot run this call: {refusal}")
    if backend is None and is_gpu and (refusal := triton_refusal(device, is_gpu)):
        warn_of_fallback(refusal, "triton", "torch")
        return False
    return backend == "triton" or (backend is None and is_gpu)


def check_slots(slots: torch.Tensor, cache_slots: int) -> None:
    """It reads them, so it waits for the GPU."""
    refuse_first("slots", slots, slots >= cache_slots, f"outside the cache's {cache_slots} slots")
    named, counts = slots[slots >= 0].unique(return_counts=True)
    if repeated := named[counts > 1].tolist():
        warnings.warn(
            f"slots holds {repeated[0]} more than once, so that slot may get a mixture of its "
            "tokens' bytes. Mark padding with -1",
            stacklevel=2,
        )


def _check_divisor(scale: Any) -> float:
    """Tokens are divided by an fp8 cache's scale, in fp32."""
    if abs(value := finite_number("cache scale", scale)) <= 2.0**-150:
        raise ValueError(f"cache scale must not be zero in fp32, as {value} is")
    return value


def _check_scales_apart(variant: WriteVariant, data: torch.Tensor, scales: torch.Tensor) -> None:
    if may_share_memory(data, scales):
        rows, scale_rows = byte_views(variant.layout, data, scales)
        if scale_rows is not None and share_memory(rows, scale_rows):
            raise ValueError("cache scale must not share memory with cache data")


def write_parts(
    cache: CacheParts,
    tokens: torch.Tensor,
    rope: torch.Tensor | None,
    slots: torch.Tensor,
    check_indices: bool,
    backend: str | None,
) -> None:
    variant, cache_slots = check_write(cache, tokens, rope, slots)
    in_triton = runs_in_triton(variant.device, backend)
    factor = None if cache.factor is None else _check_divisor(cache.factor)
    if check_indices:
        check_slots(slots, cache_slots)
    if in_triton and holds_sequences(cache.data) and not cache.data.is_contiguous():
        cache, slots = flat_for_writing(cache, slots)
        variant, cache_slots = check_write(cache, tokens, rope, slots)
    written, scale = [cache.data], cache.scale
    if scale is not None and variant.layout.format.scale_place == "tensor":
        _check_scales_apart(variant, cache.data, scale)
        written.append(scale)
    elif scale is not None:
        if check_indices or not in_triton:  # either waits for the GPU in any case
            _check_divisor(scale.item())
        (scale,) = apart_from(written, [scale])
    tokens, rope, slots = apart_from(written, [tokens, rope, slots])
    work = cache.data, scale, factor, [tokens] if rope is None else [tokens, rope], slots
    if not in_triton:
        write_in_torch(variant.layout, *work)
    elif slots.numel() and cache_slots:
        from ..kernels.cache_write.kernel import write_in_triton

        with torch.cuda.device(slots.get_device()):
            write_in_triton(variant, cache_slots, *work)


def _write_into(
    written: list[torch.Tensor], kind: str, scale: Any, factor: Any, *rest: Any
) -> None:
    write_parts(CacheParts(kind, written[0], written[1] if written[1:] else scale, factor), *rest)


_write_op = graph_op("write_cache", _write_into)


def write_cache(
    cache: Cache,
    tokens: Keys,
    slots: torch.Tensor,
    *,
    check_indices: bool = False,
    backend: str | None = None,
) -> None:
    """Quantize `tokens` into `cache`, in one launch on a GPU. The bytes equal the quantizers'.

    Under `torch.compile`, pass the cache's tensors in the dtype that they were allocated in, which
    may be uint8. Before torch 2.13, Inductor copies a tensor that is changed through a view of
    another dtype. Keep MXFP4's scales as uint8 too: Inductor may copy E8M0 ones, and on a CPU it
    cannot store them.

    Args:
        cache: changed in place, so its rows must not overlap. An fp8 cache keeps its scale, which
            must not be zero, and values beyond it saturate.
        tokens: (count, key width) or (count, 1, key width), in bf16, fp16 or fp32; or their latent
            and RoPE parts, as a pair. Tokens that lie in the cache's memory are copied first.
        slots: (count,) values of `page * page_size + offset`. A negative slot marks padding. It is
            skipped, as is one beyond the cache. A slot that is given twice may get a mixture of
            its tokens' bytes, and no other slot is affected.
        check_indices: wait for the GPU, refuse a slot beyond the cache or a scale tensor that is
            zero or not finite, and warn of a repeated slot.
        backend: "triton", the default on a GPU, or "torch".
    """
    parts = cache_parts("cache", cache)
    rest = *split_pair("tokens", tokens), slots, bool(check_indices), backend
    if not torch.compiler.is_compiling():
        write_parts(parts, *rest)
    elif parts.kind == "mxfp4":
        written = [parts.data, require_tensor("cache scale", parts.scale)]
        _write_op(written, parts.kind, None, None, *rest)
    else:
        _write_op([parts.data], parts.kind, parts.scale, parts.factor, *rest)
