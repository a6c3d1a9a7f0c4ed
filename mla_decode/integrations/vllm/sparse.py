"""`MLA_DECODE_SPARSE`: attention over the tokens that a model's indexer selects."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import vllm
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import mla_decode

from ..requirements import release_of
from . import scoring
from .common import (
    LONGEST_DECODE,
    MXFP4,
    PACKED,
    Cache,
    CommonBackend,
    CommonBuilder,
    CommonImpl,
    Query,
)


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

    def scorer(self) -> str:
        if scoring.scores_are_ours():
            return "mla_decode"
        if scoring.requested(self.vllm_config):
            raise RuntimeError(
                f"{scoring.OPTION} asks for mla_decode's scores, but this worker did not load its "
                "model with --attention-backend MLA_DECODE_SPARSE"
            )
        return "vLLM"

    def warm_up(self) -> Iterator[str]:
        impl, dtype = self.layer.impl, self.model_config.dtype
        queries = [impl.example_query(dtype, self.device)]
        if getattr(self, "use_shardq", False):
            # q then comes whole: with this rank's heads to decode, and all ranks' to prefill.
            for ranks in 1, self.vllm_config.parallel_config.tensor_parallel_size:
                shape = 1, ranks * impl.num_heads, impl.head_size
                queries.append(torch.empty(shape, dtype=dtype, device=self.device))
        cache = impl.as_rows(self.layer.kv_cache, self.layer._k_scale)
        selected = impl.topk_indices_buffer[:1]
        for q in queries:
            yield from mla_decode.warmup(
                q, cache, mla_decode.TopK(selected, selected.new_zeros(1)), **impl.options
            )
        if scoring.scores_are_ours():
            scoring.warm_up_scoring(self.vllm_config, self.device)


class SparseImpl(CommonImpl, SparseMLACommonImpl):
    not_overrides: tuple[str, ...] = ("as_rows",)
    if release_of(vllm.__version__) < (0, 36):
        not_overrides += ("supports_shardq",)

    group_conversion_decode_only = True
    supports_shardq = True  # each rank attends for a share of a prefill's tokens, with all heads

    def __init__(self, sinks: torch.Tensor | None = None, **arguments: Any) -> None:
        # A rank holds only its own heads' sinks. On ROCm, vLLM does not share V3.2's prefill.
        if sinks is not None or current_platform.is_rocm():
            self.supports_shardq = False
        super().__init__(**arguments)
        if sinks is not None and self.dcp_world_size > 1:  # every rank would count the sink
            raise ValueError(
                "mla_decode does not support attention sinks with --decode-context-parallel-size"
            )
        self.sinks = sinks
        # vLLM's dense prefill has no sink, and cannot read a packed cache without rope.
        self.supports_dense_mha_prefill = sinks is None and not (
            self.kv_cache_dtype in (PACKED, MXFP4) and self.qk_rope_head_dim == 0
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
    supported_kv_cache_dtypes: ClassVar = [*CommonBackend.supported_kv_cache_dtypes, MXFP4]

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
