"""What the dense and the sparse backend share: what they accept, and how they see the cache."""

import logging
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

import mla_decode

from ..announce import announce_warm_up
from ..requirements import require_widths

Query = torch.Tensor | tuple[torch.Tensor, ...]  # whole, or as (latent, rope)
Cache = mla_decode.DenseCache | mla_decode.Fp8Cache | mla_decode.PackedCache

_PLAIN = "auto", "bfloat16", "float16"
PACKED = "fp8_ds_mla"
MXFP4 = "mxfp4_mla"
_PACKED_BYTES_BEFORE_ROPE = 528

# A request with up to this many new tokens goes to `decode`, and a longer one to vLLM's prefill.
# Prefill first expands every cached token into keys and values for each head, which only many
# queries repay. On an H100 the two take as long at about this many, with 16 heads or 128.
LONGEST_DECODE = 288

logger = logging.getLogger("vllm.mla_decode")  # vLLM shows only the loggers under its name


class CommonBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN, "fp8", "fp8_e4m3", PACKED]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 512, 576]  # all that vLLM's MLA metadata admits

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        if use_mla and use_sparse != cls.is_sparse():
            return f"this model needs --attention-backend MLA_DECODE{'_SPARSE' * use_sparse}"
        # vLLM's prefill expands this cache to 576 values of bf16. Sparse layers can do without it.
        if kv_cache_dtype == PACKED and dtype != torch.bfloat16:
            return f"--kv-cache-dtype {PACKED} needs --dtype bfloat16"
        if kv_cache_dtype == PACKED and head_size not in ((576, 512) if use_sparse else (576,)):
            return f"--kv-cache-dtype {PACKED} cannot hold this model's {head_size} values a token"
        if kv_cache_dtype == MXFP4 and not (current_platform.is_rocm() and head_size == 512):
            return f"--kv-cache-dtype {MXFP4} needs ROCm, and a latent of 512 without RoPE"
        return None


class CommonImpl:
    """Goes before one of vLLM's MLA implementations among a class's bases."""

    not_overrides: tuple[str, ...] = (
        "sinks",
        "options",
        "as_cache",
        "attend",
        "example_query",
        "example_write",
    )

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    sinks: torch.Tensor | None = None

    # Set by vLLM's classes.
    num_heads: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    scale: float
    kv_cache_dtype: str
    dcp_world_size: int
    need_to_return_lse_for_decode: bool

    def __init__(self, **arguments: Any) -> None:
        for feature in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments[feature]:
                raise ValueError(f"mla_decode does not support this model's {feature}")
        if arguments["attn_type"] != AttentionType.DECODER:
            raise ValueError(f"mla_decode does not support {arguments['attn_type']} attention")
        require_widths(arguments["kv_lora_rank"], arguments["qk_rope_head_dim"])
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.fp8_dtype = current_platform.fp8_dtype()  # e4m3fnuz on MI300
        self.quantizes = self.kv_cache_dtype not in _PLAIN

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `decode` that are the same at every step."""
        return {
            "sm_scale": self.scale,
            "sink": self.sinks,
            "return_lse": self.need_to_return_lse_for_decode,
            "batch_invariant": self.batch_invariant,
        }

    def as_cache(self, data: torch.Tensor, scale: torch.Tensor) -> Cache:
        """`data` is (blocks, block_size, width)."""
        if self.kv_cache_dtype == PACKED and self.qk_rope_head_dim:
            return mla_decode.PackedCache(data, "v3.2", self.fp8_dtype)
        if self.kv_cache_dtype == PACKED:  # vLLM keeps room for the rope that the model lacks
            data = data[..., :_PACKED_BYTES_BEFORE_ROPE]
            return mla_decode.PackedCache(data, "v3.2-no-rope", self.fp8_dtype)
        if self.kv_cache_dtype == MXFP4:  # vLLM may have viewed it as fp8
            return mla_decode.PackedCache(data.view(torch.uint8), "mxfp4-no-rope")
        if self.kv_cache_dtype.startswith("fp8"):
            return mla_decode.Fp8Cache(data.view(torch.uint8), scale)
        return mla_decode.DenseCache(data)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not self.quantizes:  # for a plain copy, vLLM's C++ op takes less of the host's time
            super().do_kv_cache_update(  # type: ignore[misc]
                kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale
            )
        elif kv_cache.numel():  # it is empty while vLLM measures memory
            slots = slot_mapping.flatten()
            count = len(slots)  # the tokens may be padded further for a graph
            tokens = kv_c_normed[:count], k_pe[:count]
            mla_decode.write_cache(self.as_cache(kv_cache, k_scale), tokens, slots)

    def attend(
        self, q: Query, cache: Cache, addressing: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        result = mla_decode.decode(q, cache, addressing, **self.options, **options)
        return result if self.need_to_return_lse_for_decode else (result, None)

    def example_query(self, dtype: torch.dtype, device: torch.device) -> Query:
        """One token's query. Context parallelism gathers all ranks' heads, as one tensor."""
        widths = [self.kv_lora_rank, self.qk_rope_head_dim]
        heads = self.num_heads * self.dcp_world_size
        q = torch.empty(1, heads, sum(widths), dtype=dtype, device=device)
        return q if self.dcp_world_size > 1 else q.split(widths, dim=2)

    def example_write(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The keywords with which `warmup` compiles our writer, if that is used."""
        if not self.quantizes:
            return {}
        widths = [self.kv_lora_rank, self.qk_rope_head_dim]
        tokens = torch.empty(1, sum(widths), dtype=dtype, device=device).split(widths, dim=1)
        return {"tokens": tokens, "slots": torch.zeros(1, dtype=torch.int64, device=device)}


class CommonBuilder:
    """Goes before one of vLLM's metadata builders among a class's bases."""

    not_overrides: tuple[str, ...] = ("_warm", "warm_up", "scorer")

    layer: Any  # one of the group's
    _warm = False

    def warm_up(self) -> Iterable[str]:
        """Compile the kernels for this group's layers, and give their names."""
        raise NotImplementedError

    def scorer(self) -> str | None:
        """Who computes the indexer's scores, if the model has one."""
        return None

    def build(self, *arguments: Any, **keywords: Any) -> Any:
        # vLLM allocates the cache after the builder, then makes trial steps before it serves.
        if not self._warm and self.layer.kv_cache.numel():
            announce_warm_up(logger, self.warm_up, self.scorer())
            self._warm = True
        return super().build(*arguments, **keywords)  # type: ignore[misc]
