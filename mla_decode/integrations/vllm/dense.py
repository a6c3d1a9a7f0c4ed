"""`MLA_DECODE`: attention over a sequence's whole context. Prefill is inherited from vLLM."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import mla_decode

from .common import CommonBackend, CommonBuilder, CommonImpl, Query


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    """It holds only views of the model runner's buffers, so a graph replays with new contents."""

    pages: mla_decode.BlockTable
    qo_indptr: torch.Tensor
    shard: mla_decode.RoundRobin | None


class DenseBuilder(CommonBuilder, MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    supports_non_causal_multi_token_dcp = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        # Under context parallelism, vLLM does not advance a rank's lengths between draft steps.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        self.layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]

    def _shard(self, total_lengths: torch.Tensor | None) -> mla_decode.RoundRobin | None:
        impl = self.layer.impl
        if total_lengths is None or impl.dcp_world_size == 1:
            return None
        block = self.cp_kv_cache_interleave_size
        return mla_decode.RoundRobin(impl.dcp_rank, impl.dcp_world_size, total_lengths, block)

    def warm_up(self) -> None:
        impl, dtype, device = self.layer.impl, self.model_config.dtype, self.device
        indices = torch.zeros(2, dtype=torch.int32, device=device)
        token = torch.empty(1, impl.head_size, dtype=dtype, device=device)
        for causal in (True, False) if self.non_causal_multi_token_decode else (True,):
            mla_decode.warmup(
                impl.example_query(dtype, device),
                impl.as_cache(self.layer.kv_cache, self.layer._k_scale),
                mla_decode.BlockTable(indices[None], indices[:1]),
                max_q_len=self.reorder_batch_threshold,
                tokens=token.split([impl.kv_lora_rank, impl.qk_rope_head_dim], dim=1),
                slots=indices[:1].long(),
                qo_indptr=indices,
                causal=causal,
                shard=self._shard(indices[:1]) if causal else None,
                **impl.options,
            )

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        dcp_tot_seq_lens_device: torch.Tensor | None,
        **host_values: Any,
    ) -> DecodeMetadata:
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            pages=mla_decode.BlockTable(block_table_tensor, seq_lens_device),
            qo_indptr=query_start_loc_device,
            shard=self._shard(dcp_tot_seq_lens_device),
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """Nothing is derived from the lengths, so nothing goes stale between draft steps."""


class DenseImpl(CommonImpl, MLACommonImpl):
    def forward_mqa(
        self,
        q: Query,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        step, causal = attn_metadata.decode, attn_metadata.causal
        return self.attend(
            q,
            self.as_cache(kv_c_and_k_pe_cache, layer._k_scale),
            step.pages,
            qo_indptr=step.qo_indptr,
            causal=causal,
            shard=step.shard if causal else None,
        )


class DenseBackend(CommonBackend, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "MLA_DECODE"

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
