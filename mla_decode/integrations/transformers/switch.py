"""Put our forward on a model's attention layers, and take it off."""

from typing import Any

import torch
import transformers

from ..requirements import release_of, require_widths
from .forward import CACHE_KEYWORDS, LatentForward, cache_keyword, require_plain_masks
from .indexing import index_heads
from .storage import FORMATS, rows_for

# What we use of a layer. Whether it computes what we do is for its checked step to show.
_STRUCTURE = ("expand_kv", "kv_lora_rank", "qk_rope_head_dim", "layer_idx", "config")


def _forward_attribute(layer: torch.nn.Module) -> str:
    """Under a `device_map`, accelerate owns `forward` and calls this one."""
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"


def _latent_layers(model: torch.nn.Module) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # A wrapper may pass attributes through, but only the layer has the module as its child.
    return [module for module in model.modules() if "kv_b_proj" in module._modules]


def _why_no_layer(model: torch.nn.Module) -> str:
    name = type(model).__name__
    if any(hasattr(module, "compressor") for module in model.modules()):
        return (
            f"{name} attends, as DeepSeek-V4 does, to a sliding window and a compressed cache that "
            "its layers join themselves. It has no kv_b_proj, and no expansion for enable() to "
            "save; mla_decode.decode takes such caches directly, with extra="
        )
    if _latent_layers(model):
        return f"every latent attention layer of {name} has a sliding window"
    return f"model has no multi-head latent attention: {name}"


def _require_structure(layer: Any, cache_format: str | None) -> None:
    kind = type(layer)
    missing = [name for name in _STRUCTURE if not hasattr(layer, name)]
    if cache_keyword(layer) is None:
        missing.append(f"argument {' or '.join(CACHE_KEYWORDS)}")
    if missing:
        is_remote = kind.__module__.startswith("transformers_modules.")
        raise ValueError(
            f"model's {kind.__name__} is not built like transformers' latent attention: it has no "
            f"{', '.join(missing)}{'; load it without trust_remote_code' if is_remote else ''}"
        )
    forward = getattr(layer, _forward_attribute(layer))
    ours = isinstance(forward, LatentForward)
    if not ours and getattr(forward, "__func__", None) is not kind.forward:
        raise ValueError(f"model's {kind.__name__} has had its forward replaced by other code")
    require_plain_masks(layer)
    latent, rope = layer.kv_lora_rank, layer.qk_rope_head_dim
    require_widths(latent, rope)
    if cache_format is not None and cache_format not in rows_for(latent + rope):
        raise ValueError(
            f"cache_format {cache_format!r} holds 512+64 values a token, "
            f"but this model has {latent}+{rope}"
        )


def build_forwards(model: torch.nn.Module, cache_format: str | None) -> list[LatentForward]:
    """Our forward for each layer that takes one. The model does not change."""
    if not (5, 17) <= release_of(transformers.__version__) < (6,):
        raise RuntimeError(
            f"mla_decode needs transformers>=5.17,<6, and this is {transformers.__version__}"
        )
    if cache_format is not None and cache_format not in FORMATS:
        raise ValueError(f"cache_format must be one of {', '.join(FORMATS)}, not {cache_format!r}")
    # A layer with a sliding window stays as it is: its cache is short, and drops old tokens.
    layers = [
        layer for layer in _latent_layers(model) if getattr(layer, "sliding_window", None) is None
    ]
    if not layers:
        raise ValueError(_why_no_layer(model))
    for layer in layers:
        _require_structure(layer, cache_format)
    return [LatentForward(layer, cache_format) for layer in layers]


def install(forwards: list[LatentForward]) -> None:
    for forward in forwards:
        setattr(forward.layer, _forward_attribute(forward.layer), forward)


def remove(model: torch.nn.Module) -> list[LatentForward]:
    """Returns the forwards that were installed."""
    removed = []
    for layer in _latent_layers(model):
        attribute = _forward_attribute(layer)
        if isinstance(vars(layer).get(attribute), LatentForward):
            removed.append(vars(layer).pop(attribute))
            if attribute != "forward":
                vars(layer)[attribute] = type(layer).forward.__get__(layer)
    return removed


def enable(model: torch.nn.Module, *, cache_format: str | None = None) -> None:
    """Make `model` keep its context compressed, and decode from it with `mla_decode.decode`.

    The first call on a cache, normally the prompt, runs the model's own attention. Later calls run
    ours, which has no gradient. Only this instance changes, and its weights do not. The model's
    first prompt also checks our attention against each layer's own, and raises if they differ.
    A sparse model's later calls also score its indexer's keys with `mla_decode.indexer.scores`.

    Args:
        model: a transformers model with multi-head latent attention, such as DeepSeek-V3 or V3.2.
        cache_format: "bf16", "fp16", "fp8", "mxfp4" or "v3.2" (656 bytes a token). By default,
            "fp16" for an fp16 model and "bf16" for any other. An indexer's keys have 16 bits under
            the first two, and are fp8 under the rest. With "fp8" a layer has one scale, which grows
            with its tokens. A cache keeps the format in which it began.
    """
    forwards = build_forwards(model, cache_format)
    tokens = [forward.example_token() for forward in forwards]
    kinds = [
        (token.device, token.shape, index_heads(forward.layer))
        for token, forward in zip(tokens, forwards, strict=True)
    ]
    for kind in dict.fromkeys(kinds):
        forwards[kinds.index(kind)].warm_up()
    install(forwards)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. The model can no longer continue from a cache that was filled meanwhile."""
    remove(model)
