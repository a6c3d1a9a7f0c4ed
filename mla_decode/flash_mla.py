"""FlashMLA's dense decode interface, so that changing the import is enough."""

from typing import Any

import torch

from .api.decoding import decode
from .core.tensor_meta import require_tensor
from .formats.plain import DenseCache
from .problem.addressing import BlockTable

KEY_WIDTH, VALUE_WIDTH = 576, 512

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Holds nothing: the kernels divide their work themselves, on every call."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments of its older releases are accepted and ignored."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense attention of (batch, q_len, heads, 576) `q` over (pages, page_size, kv_heads, 576).

    Returns the (batch, q_len, heads, 512) output and the (batch, heads, q_len) LSE, which is +inf
    for a row that sees no key. The arguments from `is_fp8_kvcache` on are for sparse attention, and
    are refused.
    """
    sparse = {
        "is_fp8_kvcache": is_fp8_kvcache or None,
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    for name, value in sparse.items():
        if value is not None:
            raise ValueError(
                f"{name} belongs to FlashMLA's sparse decode, and only dense decode is offered "
                "here; mla_decode.decode takes an Fp8Cache, and top-k selections as TokenIndices"
            )
    if head_dim_v != VALUE_WIDTH:
        raise ValueError(f"head_dim_v must be {VALUE_WIDTH}, not {head_dim_v}")
    for name, tensor in (("q", q), ("k_cache", k_cache)):
        if require_tensor(name, tensor).dim() != 4 or tensor.shape[3] != KEY_WIDTH:
            raise ValueError(
                f"{name} must have 4 dimensions, the last {KEY_WIDTH}, not {tuple(tensor.shape)}"
            )
    batch, q_len, heads, _ = q.shape
    kv_heads = k_cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which k_cache's {kv_heads} cannot share equally")
    if require_tensor("cache_seqlens", cache_seqlens).shape != (batch,):
        raise ValueError(f"cache_seqlens must have shape ({batch},), not {cache_seqlens.shape}")

    results = [
        decode(
            group.flatten(0, 1),
            DenseCache(k_cache[:, :, kv_head]),
            BlockTable(block_table, cache_seqlens),
            sm_scale=KEY_WIDTH**-0.5 if softmax_scale is None else softmax_scale,
            causal=causal,
            return_lse=True,
        )
        for kv_head, group in enumerate(q.chunk(kv_heads, 2))
    ]
    out, lse = (
        results[0] if kv_heads == 1 else (torch.cat(p, 1) for p in zip(*results, strict=True))
    )
    lse = lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)
    return out.view(batch, q_len, heads, VALUE_WIDTH), lse.view(batch, q_len, heads).mT.contiguous()
