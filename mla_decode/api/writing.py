"""`write_cache`."""

from typing import Any

import torch

from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..core.scalars import finite_number
from ..core.tensor_meta import meta_of, require_tensor
from ..formats.base import CacheParts
from ..formats.catalog import Cache, cache_parts
from ..kernels.cache_write import WriteVariant, describe_write, write_in_torch
from ..kernels.common.split_kv import triton_refusal
from ..problem.index_check import refuse_first
from .decoding import Keys, split_pair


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


def writes_in_triton(device: torch.device, backend: str | None) -> bool:
    if backend not in (None, "triton", "torch"):
        raise ValueError(f"backend must be 'triton', 'torch' or None, not {backend!r}")
    is_gpu = describe_device(device).is_gpu
    if backend == "triton" and (refusal := triton_refusal(device, is_gpu)):
        raise ValueError(f"backend 'triton' cannot run this call: {refusal}")
    return backend == "triton" or (backend is None and is_gpu and not triton_refusal(device, True))


def _write(
    cache: CacheParts,
    tokens: torch.Tensor,
    rope: torch.Tensor | None,
    slots: torch.Tensor,
    check_indices: bool,
    backend: str | None,
) -> None:
    variant, cache_slots = check_write(cache, tokens, rope, slots)
    factor = None if cache.factor is None else finite_number("cache scale", cache.factor)
    if check_indices:
        refuse_first(
            "slots", slots, slots >= cache_slots, f"outside the cache's {cache_slots} slots"
        )
    work = cache.data, cache.scale, factor, [tokens] if rope is None else [tokens, rope], slots
    if not writes_in_triton(variant.device, backend):
        write_in_torch(variant.layout, *work)
    elif len(slots) and cache_slots:
        from ..kernels.cache_write.kernel import write_in_triton

        with torch.cuda.device(slots.get_device()):
            write_in_triton(variant, cache_slots, *work)


def _write_into(
    written: list[torch.Tensor], kind: str, scale: Any, factor: Any, *rest: Any
) -> None:
    _write(CacheParts(kind, written[0], written[1] if written[1:] else scale, factor), *rest)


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

    Args:
        cache: changed in place. An fp8 cache keeps its scale, and values beyond it saturate.
        tokens: (count, key width) or (count, 1, key width), in bf16, fp16 or fp32; or their latent
            and RoPE parts, as a pair.
        slots: (count,) distinct values of `page * page_size + offset`. A negative slot marks
            padding. It is skipped, as is one beyond the cache.
        check_indices: read `slots`, waiting for the GPU, and report any beyond the cache.
        backend: "triton", the default on a GPU, or "torch".
    """
    parts = cache_parts("cache", cache)
    rest = *split_pair("tokens", tokens), slots, bool(check_indices), backend
    if not torch.compiler.is_compiling():
        _write(parts, *rest)
    elif parts.kind == "mxfp4":
        written = [parts.data, require_tensor("cache scale", parts.scale)]
        _write_op(written, parts.kind, None, None, *rest)
    else:
        _write_op([parts.data], parts.kind, parts.scale, parts.factor, *rest)
