"""SGLang's Triton backend, with our kernel for decode and for verifying a chain of drafts."""

import copy
import logging
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import get_parallel

import mla_decode

from ..announce import announce_warm_up
from ..requirements import require_widths

_CACHE_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def _refusal(runner: Any) -> str | None:
    model = runner.model_config
    if model.attention_arch != AttentionArch.MLA:
        flag = "; set --speculative-draft-attention-backend" if runner.is_draft_worker else ""
        return f"a model without multi-head latent attention{flag}"
    if is_deepseek_dsa(model.hf_config):
        # `arguments.py` sends a sparse target elsewhere, so this is a draft, or that did not run.
        return "sparse attention here: select it for the target model, with --attention-backend"
    if runner.sliding_window_size is not None:
        return "a sliding window"
    if runner.dtype not in (torch.bfloat16, torch.float16):
        return f"--dtype {runner.dtype}"
    if runner.kv_cache_dtype not in _CACHE_DTYPES:
        return f"--kv-cache-dtype {runner.kv_cache_dtype}"
    if get_parallel().attn_dcp_size > 1:
        return "--dcp-size above 1"
    return None


class Backend(TritonAttnBackend):
    not_overrides = ("_warm_up",)

    def __init__(self, runner: Any) -> None:
        if refusal := _refusal(runner):
            raise ValueError(f"attention backend mla_decode does not support {refusal}")
        model = runner.model_config
        require_widths(model.kv_lora_rank, model.qk_rope_head_dim)
        super().__init__(runner)
        self.max_kv_splits = 1  # sizes the scratch of the kernel that we replace
        # A tree of drafts needs a mask, and a draft model's own block may not be causal.
        self.verifies = (
            self.topk == 1 and not runner.spec_algorithm.is_ngram() and not runner.is_draft_worker
        )
        self.one_token_each = torch.arange(len(self.kv_indptr), device=self.device)
        announce_warm_up(logging.getLogger(__name__), lambda: self._warm_up(runner))

    def _warm_up(self, runner: Any) -> tuple[str, ...]:
        width = runner.model_config.kv_lora_rank + runner.model_config.qk_rope_head_dim
        pool = runner.token_to_kv_pool
        pool = pool.full_kv_pool if hasattr(pool, "full_kv_pool") else pool  # a hybrid model's
        rows = pool.get_key_buffer(pool.start_layer)
        slots = torch.zeros(1, dtype=torch.int64, device=self.device)
        return mla_decode.warmup(
            torch.empty(1, self.num_head, width, dtype=runner.dtype, device=self.device),
            mla_decode.Fp8Cache(rows, 1.0) if rows.itemsize == 1 else mla_decode.DenseCache(rows),
            mla_decode.TokenIndices(self.kv_indptr[:2], slots),
            max_q_len=self.num_draft_tokens if self.verifies else 1,
            sm_scale=1.0,
            qo_indptr=self.one_token_each[:2],
            batch_invariant=self.enable_deterministic,
        )

    def get_num_kv_splits(self, *arguments: Any) -> None:
        """Our kernel divides the work itself."""

    # To verify, Triton's metadata lists each sequence's prefix. Ours must list its drafts too.

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not (self.verifies and forward_batch.forward_mode.is_target_verify()):
            super().init_forward_metadata(forward_batch)
            return
        drafts = self._target_verify_num_tokens_per_req(forward_batch.spec_info)
        longer = copy.copy(forward_batch)
        longer.seq_lens = forward_batch.seq_lens + drafts
        if longer.seq_lens_sum is not None:
            longer.seq_lens_sum += drafts * len(longer.seq_lens)
        super().init_forward_metadata(longer)
        # In a graph it is int64, and another dtype would compile another kernel.
        self.forward_metadata.qo_indptr = self.forward_metadata.qo_indptr.long()

    def _update_target_verify_buffers(
        self, plan: Any, bs: int, seq_lens: torch.Tensor, spec_info: Any, requests: torch.Tensor
    ) -> Any:
        if self.verifies:
            seq_lens = seq_lens + self._target_verify_num_tokens_per_req(spec_info)
        return super()._update_target_verify_buffers(plan, bs, seq_lens, spec_info, requests)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **features: Any,
    ) -> torch.Tensor:
        ours = self.verifies and forward_batch.forward_mode.is_target_verify()
        forward = self.forward_decode if ours else super().forward_extend
        return forward(q, k, v, layer, forward_batch, save_kv_cache, **features)

    def forward_decode(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **features: Any,
    ) -> torch.Tensor:
        unsupported = [name for name, value in features.items() if value is not None]
        if unsupported or layer.logit_cap:
            name = unsupported[0] if unsupported else "logit_cap"
            raise ValueError(f"attention backend mla_decode does not support this model's {name}")

        # The pool holds keys divided by the layer's scale, as prefill writes them.
        scale = 1.0 if layer.k_scale is None else layer.k_scale_float
        pool, step = self.token_to_kv_pool, self.forward_metadata
        if save_kv_cache and k is not None:
            scaled = k if scale == 1 else k / scale
            pool.set_kv_buffer(layer, KVWriteLoc.for_batch(forward_batch), scaled, v)
        rows = pool.get_key_buffer(layer.layer_id)  # (slots, 1, width)
        starts = step.qo_indptr
        if starts is None:  # q may have rows of padding, so it cannot be shared out equally
            starts = self.one_token_each[: len(step.kv_indptr)]
        in_fp8 = rows.itemsize == 1
        remaining_scale = 1.0 if in_fp8 else scale
        out = mla_decode.decode(
            q.view(-1, layer.tp_q_head_num, layer.qk_head_dim),
            mla_decode.Fp8Cache(rows, scale) if in_fp8 else mla_decode.DenseCache(rows),
            mla_decode.TokenIndices(step.kv_indptr, step.kv_indices),
            sm_scale=layer.scaling * remaining_scale,
            qo_indptr=starts,
            batch_invariant=self.enable_deterministic,
        ).flatten(1)
        return out if remaining_scale == 1 else out.mul_(remaining_scale)
