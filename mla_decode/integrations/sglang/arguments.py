"""What our name on the command line means for a sparse model.

SGLang asks in many places whether the attention backend is called "dsa": to choose a model's
forward method, a draft model's backend, the way that ranks communicate. So the backend keeps that
name, and ours goes where SGLang names the kernels that "dsa" calls. Workers find it there.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_platform

from ..requirements import require_widths
from . import scores

# SGLang may load V3.2 under V3's name. Other sparse models add sinks, pooled keys or shared caches.
_ARCHITECTURES = ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
_UNSUPPORTED_SWITCHES = (
    "enable_deterministic_inference",  # SGLang's top-k has no fixed order
    "enable_hisparse",
    "enable_prefill_cp",
    "enable_unified_memory",
    "enable_amd_monokernel",  # these two would attend without us
    "enable_nvidia_megakernel",
)
# These leave the cache's layout and the model's RoPE as our decode expects them.
_OTHER_PREFILL_KERNELS = ("flashmla_sparse", "flashmla_kv", "flashmla_auto")


def _refusal(server_args: Any, model: Any, name: str) -> str | None:
    settings = resolving_view(server_args)  # `server_args` itself keeps what the user gave
    prefill, decode = attention_backends_of(server_args)
    if (architecture := model.hf_config.architectures[0]) not in _ARCHITECTURES:
        return f"{architecture}: of the sparse models, it serves DeepSeek-V3.2 and GLM-5"
    if decode != name:
        return "a sparse model's prefill alone"
    if prefill not in (name, "dsa", None):
        return f"prefill by {prefill} in a sparse model"
    if settings.dsa_decode_backend not in (name, None):
        return f"--dsa-decode-backend {settings.dsa_decode_backend}, which would replace it"
    if settings.device != "cuda":  # which is also SGLang's name for an AMD GPU
        return f"--device {settings.device} with a sparse model"
    if model.dtype != torch.bfloat16:
        return f"--dtype {model.dtype} in a sparse model"
    if settings.dcp_size > 1:
        return "--dcp-size above 1"
    for switch in _UNSUPPORTED_SWITCHES:
        if getattr(settings, switch, False):
            return f"--{switch.replace('_', '-')} in a sparse model"
    return None


def _do_without_deep_gemm_if_need_be() -> None:
    """Set SGLang's own switch for that, which workers inherit. They then score with our kernel."""
    from sglang.srt.layers.deep_gemm_wrapper import ENABLE_JIT_DEEPGEMM

    switch = envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH
    if get_platform().is_cuda and not ENABLE_JIT_DEEPGEMM and not switch.is_set():
        switch.set(True)


def resolve(server_args: Any, sglangs_step: Callable[[Any], None], name: str) -> None:
    """Put `name` in its place, around the step in which SGLang sets the model's defaults."""
    settings, model = resolving_view(server_args), model_config_of(server_args)
    if not is_deepseek_dsa(model.hf_config):
        sglangs_step(server_args)
        return
    if refusal := _refusal(server_args, model, name):
        raise ValueError(f"attention backend {name} does not support {refusal}")
    require_widths(model.kv_lora_rank, model.qk_rope_head_dim)

    fields = {"attention_backend": "dsa", "dsa_decode_backend": name}
    if attention_backends_of(server_args)[0] == name and settings.dsa_prefill_backend is None:
        fields["dsa_prefill_backend"] = name
    for role in ("prefill", "decode", "speculative_draft"):
        if getattr(settings, f"{role}_attention_backend") == name:
            fields[f"{role}_attention_backend"] = "dsa"
    declare_resolution(server_args, name, **fields)
    sglangs_step(server_args)

    if settings.dsa_prefill_backend not in (name, *_OTHER_PREFILL_KERNELS):
        raise ValueError(
            f"attention backend {name} does not support the prefill kernel "
            f"{settings.dsa_prefill_backend}. Pass --attention-backend {name} alone, or a "
            f"--dsa-prefill-backend among {', '.join(_OTHER_PREFILL_KERNELS)}"
        )
    if scores.can_be_ours(settings):
        _do_without_deep_gemm_if_need_be()
