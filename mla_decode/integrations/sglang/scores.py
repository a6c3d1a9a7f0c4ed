"""Our kernel for the indexer's scores, where SGLang does without DeepGEMM."""

import functools
from typing import Any

import torch
from sglang.srt.configs.model_config import get_dsa_index_head_dim, get_dsa_index_n_heads
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_platform

import mla_decode
from mla_decode import deep_gemm, indexer

_FEWEST_PREFILL_HEADS = 32  # SGLang pads q to these, for DeepGEMM
_PAGE_LAYOUT = "rows"  # with fp32 scales, on every NVIDIA GPU

_paged_logits = functools.partial(deep_gemm.fp8_paged_mqa_logits, layout=_PAGE_LAYOUT)
_RESOLVE = "sglang.srt.layers.attention.dsa.utils.resolve_"
# SGLang calls each of these for the function that it should use.
REPLACEMENTS = {
    f"{_RESOLVE}fp8_mqa_logits_fn": lambda: deep_gemm.fp8_mqa_logits,
    f"{_RESOLVE}fp8_paged_mqa_logits_fn": lambda: _paged_logits,
    f"{_RESOLVE}paged_mqa_logits_metadata_fn": lambda: deep_gemm.get_paged_mqa_logits_metadata,
}


def can_be_ours(settings: Any) -> bool:
    """On ROCm SGLang calls aiter whatever is set. These options' kernels need a real schedule."""
    return not (
        get_platform().is_hip
        or settings.dsa_paged_mqa_logits_backend == "cutedsl"
        or getattr(settings, "enable_fp4_indexer", False)
    )


def are_ours() -> bool:
    """With this switch SGLang would score in PyTorch."""
    return envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() and can_be_ours(get_exec().kernel)


def warm_up(config: Any, page_size: int, device: str) -> None:
    """In decode, SGLang then makes each query token a sequence. In prefill, it gathers the keys."""
    heads, width = get_dsa_index_n_heads(config), get_dsa_index_head_dim(config)
    pages = indexer.quantize(torch.zeros(2, page_size, width, device=device), layout=_PAGE_LAYOUT)
    codes = torch.zeros(page_size, width, dtype=torch.float8_e4m3fn, device=device)
    gathered = indexer.IndexCache(codes, torch.ones(page_size, device=device))
    zero = torch.zeros(1, 1, dtype=torch.int32, device=device)
    for count, cache, addressing in (
        (heads, pages, mla_decode.BlockTable(zero, zero)),
        (max(heads, _FEWEST_PREFILL_HEADS), gathered, indexer.Spans(zero[0], zero[0])),
    ):
        q, weights = codes.new_empty(1, count, width), torch.empty(1, count, device=device)
        indexer.warmup(q, weights, cache, addressing)
