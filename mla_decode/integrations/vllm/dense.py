"""`MLA_DECODE`: attention over a sequence's whole context. Prefill is inherited from vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len

import mla_decode

from .common import LONGEST_DECODE, CommonBackend, CommonBuilder, CommonImpl, Query

# An H100 computes this many scores in 70 µs, which is what a second call costs the host.
_SCORES_FOR_A_CALL = 2**24


class Group(NamedTuple):
    """Consecutive requests, which one call of `decode` serves."""

    tokens: slice  # their rows of the query
    pages: mla_decode.BlockTable
    qo_indptr: torch.Tensor
    shard: mla_decode.RoundRobin | None


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    """A step in a CUDA graph has one group. That holds only views of the model runner's buffers,
    so the graph replays with new contents.
    """

    groups: list[Group]


class DenseBuilder(CommonBuilder, MLACommonMetadataBuilder):
    not_overrides = ("_shard", "_group_bounds")

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = LONGEST_DECODE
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
        self.generating_q_len = max_decode_query_len(vllm_config)  # one token, and its drafts

    def _shard(self, total_lengths: torch.Tensor | None) -> mla_decode.RoundRobin | None:
        impl = self.layer.impl
        if total_lengths is None or impl.dcp_world_size == 1:
            return None
        block = self.cp_kv_cache_interleave_size
        return mla_decode.RoundRobin(impl.dcp_rank, impl.dcp_world_size, total_lengths, block)

    def warm_up(self) -> Iterator[str]:
        impl, dtype, device = self.layer.impl, self.model_config.dtype, self.device
        indices = torch.zeros(2, dtype=torch.int32, device=device)
        for causal in (True, False) if self.non_causal_multi_token_decode else (True,):
            yield from mla_decode.warmup(
                impl.example_query(dtype, device),
                impl.as_cache(self.layer.kv_cache, self.layer._k_scale),
                mla_decode.BlockTable(indices[None], indices[:1]),
                max_q_len=self.reorder_batch_threshold,
                qo_indptr=indices,
                causal=causal,
                shard=self._shard(indices[:1]) if causal else None,
                **impl.example_write(dtype, device),
                **impl.options,
            )

    def _group_bounds(self, starts: list[int], max_seq_len: int) -> list[int]:
        """Part the generating requests, which vLLM puts first, from follow-up turns, if that pays.

        `decode` chooses one tiling for a call, by the mean number of query tokens. Long turns
        raise that, and the generating requests' tiles are then mostly empty rows.
        """
        q_lens = [stop - start for start, stop in pairwise(starts)]
        generating = next((n for n, q_len in enumerate(q_lens) if q_len > self.generating_q_len), 0)
        empty_tokens = generating * starts[-1] / len(q_lens) - starts[generating]
        wasted_scores = empty_tokens * self.num_heads * self.dcp_world_size * max_seq_len
        if wasted_scores > _SCORES_FOR_A_CALL:
            return [0, generating, len(q_lens)]
        return [0, len(q_lens)]

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        dcp_tot_seq_lens_device: torch.Tensor | None,
        **host_values: Any,
    ) -> DecodeMetadata:
        starts, groups = query_start_loc_cpu.tolist(), []
        for first, stop in pairwise(self._group_bounds(starts, max_seq_len)):
            is_last = stop == len(starts) - 1  # which also takes the rows that pad a graph
            qo_indptr, totals = query_start_loc_device[first : stop + 1], dcp_tot_seq_lens_device
            group = Group(
                slice(starts[first], None if is_last else starts[stop]),
                mla_decode.BlockTable(block_table_tensor[first:stop], seq_lens_device[first:stop]),
                qo_indptr - starts[first] if first else qo_indptr,
                self._shard(None if totals is None else totals[first:stop]),
            )
            groups.append(group)
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            groups=groups,
        )

    def update_draft_decode_metadata(self, metadata: MLACommonMetadata) -> None:
        """Nothing is derived from the lengths, so nothing goes stale between draft steps."""


def _rows_of(q: Query, rows: slice) -> Query:
    return q[rows] if isinstance(q, torch.Tensor) else tuple(part[rows] for part in q)


class DenseImpl(CommonImpl, MLACommonImpl):
    def forward_mqa(
        self,
        q: Query,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        cache, causal = self.as_cache(kv_c_and_k_pe_cache, layer._k_scale), attn_metadata.causal

        def attend(rows: Query, group: Group) -> tuple[torch.Tensor, torch.Tensor | None]:
            shard = group.shard if causal else None
            return self.attend(
                rows, cache, group.pages, qo_indptr=group.qo_indptr, causal=causal, shard=shard
            )

        groups = attn_metadata.decode.groups
        if len(groups) == 1:
            return attend(q, groups[0])
        outs, lses = zip(
            *(attend(_rows_of(q, group.tokens), group) for group in groups), strict=True
        )
        return torch.cat(outs), None if lses[0] is None else torch.cat(lses)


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
