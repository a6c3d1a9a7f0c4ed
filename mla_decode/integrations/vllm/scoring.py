"""The indexer's scores, in place of DeepGEMM's or aiter's. Selection stays vLLM's.

vLLM has no public way to choose who scores. So its own indexer runs, and the private functions in
which that ends are replaced.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.platforms import current_platform
from vllm.utils import deep_gemm as vllm_deep_gemm
from vllm.v1.attention.backends.mla import indexer as indexer_metadata

from mla_decode import BlockTable, deep_gemm, indexer

from .plugin import VLLM

OPTION = "mla_decode_scores"  # a key of --additional-config
_ROCM_MODEL = "vllm.models.deepseek_v32.amd.model"  # V3.2 and GLM-5
_ROCM_OPS = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
_POOLED_INDEXER = "vllm.models.glm5next.nvidia.sparse_indexer"  # GLM-5.3-Flash has its own

_KEY_BYTES = 132
_FEWEST_DEEP_GEMM_HEADS = 32  # a model with fewer may pad its heads to this


def _layout_of(pages: torch.Tensor) -> str:
    """vLLM's layouts all have the same shape, so only the platform tells them apart."""
    if current_platform.is_rocm():
        return "tiled" if pages.shape[1] > 1 else "rows"
    return "rows-e8m0" if vllm_deep_gemm.mqa_logits_use_mx_scales() else "rows"


def _score_pages(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule: torch.Tensor,
    max_model_len: int,
    **unused: Any,
) -> torch.Tensor:
    """The keywords are hints on dividing the work, and a dtype: vLLM's top-k always takes fp32."""
    layout = _layout_of(kv_cache)
    return deep_gemm.fp8_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, schedule, max_model_len, layout=layout
    )


def _score_spans(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """On CUDA a row's span begins at column 0. ROCm gives no `max_seqlen_k`: a column is a key."""
    return deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends, False, max_seqlen_k)


# On CUDA, q comes with its block scales. For fp8 those are absent, or all 1.
def _score_pages_on_cuda(q: tuple[torch.Tensor, Any], *rest: Any, **keywords: Any) -> torch.Tensor:
    return _score_pages(q[0], *rest, **keywords)


def _score_spans_on_cuda(q: tuple[torch.Tensor, Any], *rest: Any, **keywords: Any) -> torch.Tensor:
    return _score_spans(q[0], *rest, **keywords)


def requested(config: Any) -> bool | None:
    """What the user asked for, if anything."""
    extra = config.additional_config
    choice = extra.get(OPTION) if isinstance(extra, dict) else None
    if not (choice is None or isinstance(choice, bool)):
        raise ValueError(f"{OPTION} in --additional-config must be true or false, not {choice!r}")
    return choice


def is_rocm_v32(model_class: type) -> bool:
    """By the class, as other models import its module too. Pooling tasks make a subclass."""
    return any(base.__module__ == _ROCM_MODEL for base in model_class.__mro__)


def _refusal(config: Any, model_class: type) -> str | None:
    if (keys := config.attention_config.resolve_indexer_kv_dtype("fp8")) != "fp8":
        return f"they need the indexer's keys in fp8, not {keys}"
    if current_platform.is_rocm():
        return None if is_rocm_v32(model_class) else "on ROCm they serve only V3.2 and GLM-5"
    return None if current_platform.is_cuda() else "they need CUDA or ROCm"


def _vllm_has_a_kernel() -> bool:
    if current_platform.is_rocm():  # without aiter it scores in PyTorch
        aiter = import_module("vllm._aiter_ops").rocm_aiter_ops
        return bool(aiter.is_enabled() or aiter.is_rdna_aiter_enabled())
    return bool(vllm_deep_gemm.is_deep_gemm_supported())


def should_score(config: Any, model_class: type) -> bool:
    choice, refusal = requested(config), _refusal(config, model_class)
    if choice and refusal:
        raise ValueError(f"{OPTION} asks for mla_decode's scores, but {refusal}")
    return not (refusal or _vllm_has_a_kernel()) if choice is None else choice


def vouch_for_deep_gemm() -> None:
    """Without it, an indexer refuses to be built, and its metadata takes a less tried form.

    Only the indexers' own modules are told that it exists. vLLM's GEMMs still hear the truth.
    """
    for module in sparse_attn_indexer, indexer_metadata, sys.modules.get(_POOLED_INDEXER):
        if module is not None:
            VLLM.replace(module, has_deep_gemm=lambda: True)


def take_over_scoring() -> None:
    if current_platform.is_rocm():
        VLLM.replace(
            import_module(_ROCM_OPS),
            rocm_fp8_paged_mqa_logits=_score_pages,
            rocm_fp8_mqa_logits=_score_spans,
        )
        return
    functions = {
        "_fp8_fp4_paged_mqa_logits_impl": _score_pages_on_cuda,
        "_fp8_fp4_mqa_logits_impl": _score_spans_on_cuda,
        "_get_paged_mqa_logits_metadata_impl": deep_gemm.get_paged_mqa_logits_metadata,
    }
    VLLM.require_names(vllm_deep_gemm, "_lazy_init", "mqa_logits_use_mx_scales", *functions)
    vllm_deep_gemm._lazy_init()  # once any function is set, it would no longer look up the GEMMs
    VLLM.replace(vllm_deep_gemm, **functions)
    # Otherwise each draft token would become a sequence of its own, and read the keys again.
    VLLM.replace(indexer_metadata, _supports_native_decode=lambda next_n: True)
    if hasattr(indexer_metadata, "get_num_sms"):  # 0.36 asks DeepGEMM, to size the schedule
        VLLM.replace(indexer_metadata, get_num_sms=lambda: 0)


def scores_are_ours() -> bool:
    if current_platform.is_rocm():
        return getattr(sys.modules.get(_ROCM_OPS), "rocm_fp8_mqa_logits", None) is _score_spans
    return getattr(vllm_deep_gemm, "_fp8_fp4_mqa_logits_impl", None) is _score_spans_on_cuda


def _index_caches(layers: Iterable[Any]) -> Iterable[torch.Tensor]:
    """One of each page size and stride."""
    caches = [getattr(layer, "kv_cache", None) for layer in layers]
    return {
        (cache.shape[1:], cache.stride()): cache
        for cache in caches
        if isinstance(cache, torch.Tensor) and cache.shape[2:] == (_KEY_BYTES,)
    }.values()


def warm_up_scoring(config: Any, device: torch.device) -> None:
    """Compile the kernels for decode, with any number of drafts, and for prefill."""
    has_e8m0 = vllm_deep_gemm.mqa_logits_use_mx_scales()
    heads = getattr(config.model_config.hf_text_config, "index_n_heads", _FEWEST_DEEP_GEMM_HEADS)
    fp8 = current_platform.fp8_dtype()
    bounds = torch.zeros(1, dtype=torch.int32, device=device)
    gathered = indexer.IndexCache(
        torch.empty(2, 128, dtype=fp8, device=device),
        torch.empty(2, dtype=torch.int32 if has_e8m0 else torch.float32, device=device),
    )
    calls: list[tuple[Any, Any]] = [(gathered, indexer.Spans(bounds, bounds))]
    for cache in _index_caches(config.compilation_config.static_forward_context.values()):
        pages = indexer.IndexCache(cache, layout=_layout_of(cache))
        calls.append((pages, BlockTable(bounds[None], bounds[None])))
    for count in {heads, max(heads, _FEWEST_DEEP_GEMM_HEADS)}:
        q = torch.empty(1, count, 128, dtype=fp8, device=device)
        for dtype in (torch.float32, torch.bfloat16) if has_e8m0 else (torch.float32,):
            weights = torch.empty(1, count, dtype=dtype, device=device)
            for call in calls:
                indexer.warmup(q, weights, *call, max_q_len=1 + config.num_speculative_tokens)
