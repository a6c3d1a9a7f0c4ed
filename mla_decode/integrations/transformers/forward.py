"""What takes the place of an attention layer's `forward`, and the calls that it refuses."""

import inspect
import warnings
from typing import Any

import torch
import transformers

import mla_decode

from .attention import SCORE_KEYWORDS, default_format, query_dtype
from .call import Call, register_attention
from .checked_step import CheckedStep
from .indexing import index_heads, warm_up_scores
from .positions import mask_refusal
from .projection import Projection
from .storage import make_room

CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it


def cache_keyword(layer: Any) -> str | None:
    forwards = [vars(kind)["forward"] for kind in type(layer).__mro__ if "forward" in vars(kind)]
    parameters = {name for forward in forwards for name in inspect.signature(forward).parameters}
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)


def require_plain_masks(layer: Any) -> None:
    name = layer.config._attn_implementation
    if name not in ("sdpa", "eager"):
        raise ValueError(f"model's attn_implementation must be 'sdpa' or 'eager', not {name!r}")


def _require_plain_step(layer: Any, keywords: dict[str, Any]) -> None:
    if layer.training:
        raise ValueError("mla_decode has no gradient or dropout; call model.eval() first")
    if keywords.get("output_attentions", getattr(layer.config, "output_attentions", False)):
        raise ValueError("mla_decode does not support output_attentions")
    for name in SCORE_KEYWORDS:
        if keywords.get(name) is not None:
            raise ValueError(f"mla_decode does not support attention's {name}")


def _cached_tokens(cache: Any, index: int) -> int:
    """A layer that reads another's cache has no entry, or one that cannot hold tokens."""
    layer = cache.layers[index] if index < len(cache.layers) else None
    return layer.get_seq_length() if isinstance(layer, transformers.CacheLayerMixin) else 0


class _NoGradient(torch.autograd.Function):
    """Ties a step's output to its sources, so that a backward pass cannot silently go round it."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("mla_decode has no gradient for a call that continues a cache")


class LatentForward:
    def __init__(self, layer: Any, cache_format: str | None) -> None:
        self.layer = layer
        self.cache_format = cache_format
        self.projection = Projection()
        self.is_checked = False
        register_attention()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_attention()  # a pickled model may be loaded where `enable` never ran

    def example_token(self) -> torch.Tensor:
        """A (1, 1, 1, key width) zero, like those that the layer will cache."""
        # A norm is never quantized. A layer that reads another's cache has none.
        module = getattr(self.layer, "kv_a_layernorm", None) or self.layer
        like = next(p for p in module.parameters() if p.is_floating_point() and p.itemsize > 1)
        width = self.layer.kv_lora_rank + self.layer.qk_rope_head_dim
        device = "cpu" if like.is_meta else like.device  # it is offloaded
        return torch.zeros(1, 1, 1, width, dtype=like.dtype, device=device)

    def warm_up(self) -> None:
        layer, token = self.layer, self.example_token()
        widths = layer.kv_lora_rank, layer.qk_rope_head_dim
        latent, rope = token.split(widths, 3)
        cache_format = self.cache_format or default_format(token.dtype)
        cache = make_room(transformers.DynamicLayer(), cache_format, latent, rope).cache
        heads = getattr(layer, "num_heads", None) or layer.config.num_attention_heads
        q = token.new_empty(1, heads, sum(widths), dtype=query_dtype(token.dtype, cache))
        slots = token.new_zeros(1, dtype=torch.int32)
        mla_decode.warmup(
            q.split(widths, 2),
            cache,
            mla_decode.TopK(slots[None]),
            tokens=(latent[0, 0], rope[0, 0]),
            slots=slots,
            sm_scale=1.0,
            sink=token.new_zeros(heads).float() if hasattr(layer, "sinks") else None,
        )
        if (scoring_heads := index_heads(layer)) is not None:
            warm_up_scores(scoring_heads, token, cache_format)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        layer = self.layer
        keyword = next((name for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)
        if keyword is None:
            return type(layer).forward(layer, *arguments, **keywords)
        return self._run_with_cache(arguments, keywords, keyword)

    @torch.compiler.disable  # a step compares addresses, and may replace its buffers
    def _run_with_cache(self, arguments: Any, keywords: dict[str, Any], keyword: str) -> Any:
        layer, cache = self.layer, keywords[keyword]
        if not isinstance(cache, transformers.Cache):
            # An error here would end continuous batching's thread, and reach only its log.
            warnings.warn(
                "mla_decode cannot use the cache of generate_batch and "
                "cache_implementation='paged'. The model's own attention runs, and cache_format "
                "has no effect.",
                stacklevel=1,
            )
            return type(layer).forward(layer, *arguments, **keywords)

        require_plain_masks(layer)
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        check = None
        if _cached_tokens(cache, layer.layer_idx):
            _require_plain_step(layer, keywords)
        elif not self.is_checked and self._can_check(cache, hidden.shape[1], arguments, keywords):
            check = CheckedStep(layer, self.projection, cache)
            check.try_ours(arguments, keywords, keyword)
        call = Call(layer, self.projection, cache, self.cache_format)
        output = call.run_forward(arguments, keywords, keyword)
        if check is not None:
            # One token alone has no scores to compare, so the next prompt is checked too.
            self.is_checked = check.passes(output) and hidden.shape[1] > 1
        if call._read_the_cache and torch.is_grad_enabled():
            sources = hidden, *layer.parameters()
            if not isinstance(output, tuple):
                return _NoGradient.apply(output, *sources)
            return _NoGradient.apply(output[0], *sources), *output[1:]
        return output

    def _can_check(self, cache: Any, count: int, arguments: Any, keywords: dict[str, Any]) -> bool:
        """Whether this is a prompt, and one that uses nothing that a step may not."""
        return not (
            any(_cached_tokens(cache, index) > count for index in range(len(cache.layers)))
            or self.layer.training
            or any(keywords.get(name) is not None for name in SCORE_KEYWORDS)
            or any(map(mask_refusal, [*arguments, keywords.get("attention_mask")]))
        )
