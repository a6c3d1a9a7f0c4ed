"""Quantize new tokens into a cache."""

import torch

from .dispatch import triton_refusal
from .formats import KEY_WIDTH, Cache, CacheLayout, describe_cache, paged_views, unpack_cache
from .forms import INDEX_DTYPES, form_of, require_form, require_shape
from .index_check import refuse_first
from .quantize import VALUE_DTYPES, fp8_bytes, mxfp4_bytes


def _write_in_torch(
    layout: CacheLayout,
    kv: torch.Tensor,
    kv_scale: torch.Tensor | None,
    tokens: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    kept = (slots >= 0) & (slots < layout.slots)
    tokens, slots = tokens[kept], slots[kept]
    where = (slots // layout.page_size, slots % layout.page_size)
    data, scales = paged_views(layout, kv, kv_scale)
    if scales is None:
        data[where] = tokens.to(data.dtype)
    elif layout.kv_format == "mxfp4":
        data[where], scales[where] = mxfp4_bytes(tokens)
    else:
        data[where] = fp8_bytes(tokens, scales, kv.dtype)


def run_write(
    kv: torch.Tensor,
    kv_scale: torch.Tensor | None,
    tokens: torch.Tensor,
    slots: torch.Tensor,
    cache_kind: str,
    check_indices: bool,
    backend: str | None,
) -> None:
    if backend not in (None, "triton", "torch"):
        raise ValueError(f"backend must be 'triton', 'torch' or None, not {backend!r}")
    data, new, places = (
        form_of("cache data", kv),
        form_of("tokens", tokens),
        form_of("slots", slots),
    )
    scale = None if kv_scale is None else form_of("cache scale", kv_scale)
    layout = describe_cache(cache_kind, data, scale, data.device)
    require_form(new, VALUE_DTYPES, data.device)
    fits = new.shape[1:] in ((KEY_WIDTH,), (1, KEY_WIDTH))
    require_shape(new, fits, f"(count, {KEY_WIDTH}) or (count, 1, {KEY_WIDTH})")
    require_form(places, INDEX_DTYPES, data.device)
    require_shape(places, places.shape == new.shape[:1], f"({new.shape[0]},), one for each token")
    if check_indices:
        cause = f"outside the cache's {layout.slots} slots"
        refuse_first("slots", slots, slots >= layout.slots, cause)

    tokens = tokens.detach().flatten(1)
    if backend == "torch" or (backend is None and not kv.is_cuda):
        _write_in_torch(layout, kv, kv_scale, tokens, slots)
    elif refusal := triton_refusal(data.device):
        raise ValueError(f"backend 'triton' cannot run this call: {refusal}")
    elif len(tokens) and layout.slots:
        from .kernels.write import write_kernel

        pages, scales = paged_views(layout, kv, kv_scale)
        with torch.cuda.device(kv.get_device()):
            write_kernel[(len(tokens),)](
                tokens, tokens.stride(0), slots, layout.slots,
                pages, pages if scales is None else scales,
                layout.kv_format, layout.page_size, *layout.strides, *layout.scale_strides,
            )  # fmt: skip


def write_cache(
    cache: Cache,
    tokens: torch.Tensor,
    slots: torch.Tensor,
    *,
    check_indices: bool = False,
    backend: str | None = None,
) -> None:
    """Quantize `tokens` into `cache`, in one launch on a GPU. The bytes equal the quantizers'.

    Args:
        cache: changed in place. An fp8 cache keeps its scale, and values beyond it saturate.
        tokens: (count, 576) or (count, 1, 576), in bf16, fp16 or fp32.
        slots: (count,) distinct values of `page * page_size + offset`. A negative slot marks
            padding. It is skipped, as is one beyond the cache.
        check_indices: read `slots`, waiting for the GPU, and report any beyond the cache.
        backend: "triton", the default on a GPU, or "torch".
    """
    kind, kv, kv_scale = unpack_cache(cache)
    write = torch.ops.mla_decode.write_cache if torch.compiler.is_compiling() else run_write
    write(kv, kv_scale, tokens, slots, kind, check_indices, backend)
