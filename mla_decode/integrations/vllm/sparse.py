"""`MLA_DECODE_SPARSE`: attention over the tokens that a model's indexer selects."""

from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import mla_decode

from .common import LONGEST_DECODE, PACKED, Cache, CommonBackend, CommonBuilder, CommonImpl, Query


class SparseBuilder(CommonBuilder, SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(
            LONGEST_DECODE, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self.layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]

    def warm_up(self) -> tuple[str, ...]:
        impl = self.layer.impl
        selected = impl.topk_indices_buffer[:1]
        return mla_decode.warmup(
            impl.example_query(self.model_config.dtype, self.device),
            impl.as_rows(self.layer.kv_cache, self.layer._k_scale),
            mla_decode.TopK(selected, selected.new_zeros(1)),
            **impl.options,
        )


class SparseImpl(CommonImpl, SparseMLACommonImpl):
    not_overrides = ("as_rows",)

    group_conversion_decode_only = True

    def __init__(self, sinks: torch.Tensor | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        if sinks is not None and self.dcp_world_size > 1:  # every rank would count the sink
            raise ValueError(
                "mla_decode does not support attention sinks with --decode-context-parallel-size"
            )
        self.sinks = sinks
        # vLLM's dense prefill has no sink, and cannot read a packed cache without rope.
        self.supports_dense_mha_prefill = sinks is None and not (
            self.kv_cache_dtype == PACKED and self.qk_rope_head_dim == 0
        )

    def as_rows(self, pages: torch.Tensor, scale: torch.Tensor) -> Cache:
        """vLLM's slots count rows of memory, including other layers' between two blocks."""
        rows, _ = flat_kv_row_view(pages, pages.shape[1])
        return self.as_cache(rows[:, None], scale)

    def _forward_mqa_kernel(
        self,
        q: Query,
        kv_cache: torch.Tensor,
        topk_indices: torch.Tensor,
        valid_counts: torch.Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        selected = mla_decode.TopK(topk_indices, valid_counts)
        return self.attend(q, self.as_rows(kv_cache, layer._k_scale), selected)


class SparseBackend(CommonBackend):
    @staticmethod
    def get_name() -> str:
        return "MLA_DECODE_SPARSE"

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(64)]  # the indexer's

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
