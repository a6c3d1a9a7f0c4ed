"""Put our forward on a model's attention layers, and take it off."""

import torch
import transformers

from ..requirements import release_of, require_widths
from .attention import ATTENTION_NAME, LatentForward, attend
from .storage import FORMATS

# Layers whose forward has been compared with ours. Others may use the cache in another way.
_KNOWN_LAYERS = (
    "AXK1Attention",
    "AXK2Attention",
    "DeepseekV2Attention",
    "DeepseekV3Attention",
    "DeepseekV32Attention",
    "Glm4MoeLiteAttention",
    "GlmMoeDsaAttention",
    "HYV4Attention",
    "KimiLinearAttention",
    "LongcatFlashMLA",
    "MiniCPM3Attention",
    "Mistral4Attention",
    "YoutuAttention",
)


def _forward_attribute(layer: torch.nn.Module) -> str:
    """Under a `device_map`, accelerate owns `forward` and calls this one."""
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"


def _latent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [module for module in model.modules() if hasattr(module, "kv_b_proj")]


def _require_known(layer: torch.nn.Module) -> None:
    kind = type(layer)
    if not kind.__module__.startswith("transformers.models."):
        raise ValueError(
            f"model's {kind.__name__} is not transformers' own; load it without trust_remote_code"
        )
    if kind.__name__ not in _KNOWN_LAYERS:
        raise ValueError(f"model's {kind.__name__} is not one of {', '.join(_KNOWN_LAYERS)}")
    forward = getattr(layer, _forward_attribute(layer))
    ours = isinstance(forward, LatentForward)
    if not ours and getattr(forward, "__func__", None) is not kind.forward:
        raise ValueError(f"model's {kind.__name__} has had its forward replaced by other code")


def enable(model: torch.nn.Module, *, cache_format: str | None = None) -> None:
    """Make `model` keep its context compressed, and decode from it with `mla_decode.decode`.

    The first call on a cache, normally the prompt, runs the model's own attention. Later calls run
    ours, which has no gradient. Only this instance changes, and its weights do not.

    Args:
        model: a transformers model with multi-head latent attention, such as DeepSeek-V3 or V3.2.
        cache_format: "bf16", "fp16", "fp8", "mxfp4" or "v3.2" (656 bytes a token). By default,
            "fp16" for an fp16 model and "bf16" for any other.
    """
    if not (5, 17) <= release_of(transformers.__version__) < (6,):
        raise RuntimeError(
            f"mla_decode needs transformers>=5.17,<6, and this is {transformers.__version__}"
        )
    if cache_format is not None and cache_format not in FORMATS:
        raise ValueError(f"cache_format must be one of {', '.join(FORMATS)}, not {cache_format!r}")
    layers = _latent_layers(model)
    if not layers:
        raise ValueError(f"model has no multi-head latent attention: {type(model).__name__}")
    for layer in layers:
        _require_known(layer)
    forwards = [LatentForward(layer, cache_format) for layer in layers]
    for forward in forwards:
        require_widths(*forward.widths)
        if cache_format == "v3.2" and forward.widths != (512, 64):
            raise ValueError(
                "cache_format 'v3.2' holds 512+64 values a token, "
                f"but this model has {forward.widths[0]}+{forward.widths[1]}"
            )
    for forward in {forward.device: forward for forward in forwards}.values():
        forward.warm_up()

    transformers.AttentionInterface.register(ATTENTION_NAME, attend)
    for layer, forward in zip(layers, forwards, strict=True):
        setattr(layer, _forward_attribute(layer), forward)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. The model can no longer continue from a cache that was filled meanwhile."""
    for layer in _latent_layers(model):
        if isinstance(vars(layer).get("forward"), LatentForward):
            del layer.forward
        if isinstance(vars(layer).get("_old_forward"), LatentForward):
            vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
