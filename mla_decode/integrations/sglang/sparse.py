"""SGLang's backend for sparse models, with our kernel over the tokens that the indexer selects."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.runtime_context import get_platform

import mla_decode

from ..announce import announce_warm_up
from . import scores


class SparseBackend(DeepseekSparseAttnBackend):
    """It takes the place of FlashAttention-3, to which SGLang hands just what `decode` needs.

    Each query token comes with its own slots, so one call serves decode, verification, a draft
    model's steps and prefill.
    """

    not_overrides = ("_as_cache", "_warm_up")

    def __init__(self, model_runner: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(model_runner, *arguments, **options)
        ours: str = self.dsa_decode_impl
        self.dsa_decode_impl: str = "fa3"
        if self.dsa_prefill_impl == ours:
            self.dsa_prefill_impl: str = "fa3"
        # Short prompts take SGLang's dense prefill, which on ROCm may misread a packed prefix.
        self.supports_mha_one_shot &= not (get_platform().is_hip and self.dsa_kv_cache_store_fp8)
        announce_warm_up(logging.getLogger(__name__), lambda: self._warm_up(model_runner))

    def _as_cache(self, rows: torch.Tensor) -> Any:
        """`rows` is (slots, 1, width), and its dtype names the encoding of any fp8 codes."""
        if self.dsa_kv_cache_store_fp8:
            return mla_decode.PackedCache(rows, "v3.2")
        if rows.itemsize == 1:  # on MI300, SGLang casts whole rows to e4m3fnuz, with no scale
            return mla_decode.Fp8Cache(rows, 1.0)
        return mla_decode.DenseCache(rows)

    def _warm_up(self, runner: Any) -> tuple[str, ...]:
        pool, widths = self.token_to_kv_pool, (self.kv_lora_rank, self.qk_rope_head_dim)
        q = torch.empty(1, self.num_q_heads, sum(widths), dtype=runner.dtype, device=self.device)
        slots = torch.zeros(1, self.dsa_index_topk, dtype=torch.int32, device=self.device)
        kernels = mla_decode.warmup(
            q.split(widths, dim=2),
            self._as_cache(pool.get_key_buffer(pool.start_layer)),
            mla_decode.TopK(slots, slots.new_zeros(1)),
            sm_scale=1.0,
        )
        if not scores.are_ours():
            return kernels
        scores.warm_up(runner.model_config.hf_config, pool.index_page_size, self.device)
        return (*kernels, "indexer")

    def _forward_fa3(
        self,
        q_rope: torch.Tensor,  # (rows, heads, rope)
        kv_cache: torch.Tensor,
        v_head_dim: int,
        q_nope: torch.Tensor,  # (rows, heads, latent)
        page_table: torch.Tensor,  # (rows, k) slots, and then -1
        cache_seqlens: torch.Tensor,  # how many slots each row has
        cu_seqlens_q: torch.Tensor,
        cu_seqlens_k: torch.Tensor,
        max_seqlen_q: int,
        sm_scale: float,
        logit_cap: float,
        page_size: int,
    ) -> torch.Tensor:
        if logit_cap:
            raise ValueError("attention backend mla_decode does not support this model's logit_cap")
        # To keep ranks in step, SGLang may pad either q or the counts without the other.
        counts, rows = cache_seqlens, len(q_nope)
        if len(counts) < rows:
            counts = torch.nn.functional.pad(counts, (0, rows - len(counts)))
        return mla_decode.decode(
            (q_nope, q_rope),
            self._as_cache(kv_cache),
            mla_decode.TopK(page_table, counts[:rows]),
            sm_scale=sm_scale,
        )
