"""Run a layer's own forward with our cache and attention in place of its own.

A layer projects and rotates, updates the cache, expands the latents to keys and values with
`expand_kv`, and calls the attention function that its configuration names. We hand it a stand-in
for `self` that redirects those three steps. So its projections, RoPE and gates stay transformers',
and no state is shared between calls. indexing.py does the like for a sparse layer's indexer.
"""

import warnings
from typing import Any

import torch
import transformers

import mla_decode

from .attention import SCORE_KEYWORDS, Context, attend, default_format
from .indexing import Indexing
from .projection import Projection, is_bare_linear

_ATTENTION_NAME = "mla_decode"


def register_attention() -> None:
    transformers.AttentionInterface.register(_ATTENTION_NAME, Call.attention)


class _Overlay:
    """Reads as `target` does, but for the attributes given."""

    def __init__(self, target: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)


class Call(_Overlay):
    """The layer, as its forward sees it during one call.

    Our own attributes begin with an underscore, so that they hide none of the layer's.
    """

    def __init__(
        self, layer: Any, projection: Projection, cache: Any, cache_format: str | None
    ) -> None:
        super().__init__(layer)
        self._projection, self._cache, self._cache_format = projection, cache, cache_format
        self._keywords: dict[str, Any] = {}
        self._tokens: Any = None  # the latent and RoPE parts that the layer's `expand_kv` was given
        self._matrix: Any = None
        self._read_the_cache = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a subclass's forward can call `super().forward`."""
        return type(self._target)

    def run_forward(self, arguments: Any, keywords: dict[str, Any], cache_keyword: str) -> Any:
        self._keywords = keywords
        indexing = Indexing(self._cache, self._cache_format)
        cache = _Overlay(self._cache, update=self._update, **indexing.cache_methods())
        output = type(self._target).forward(self, *arguments, **{**keywords, cache_keyword: cache})
        indexing.compress_prompt()
        return output

    def _update(self, keys: Any, values: Any, index: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """The cache's `update`. It returns a prompt as it came, for the layer's own attention."""
        # The sparse layers of transformers 5.17 expand their tokens before they cache them.
        expanded = self._tokens is not None
        tokens = self._tokens if expanded else (keys, values)
        cache_format = self._cache_format or default_format(tokens[0].dtype)
        mask = self._keywords.get("attention_mask")
        context = Context.extend(self._cache, index, cache_format, tokens, mask)
        if context.is_prompt:
            return keys, values
        layer = self._target
        if expanded and ("expand_kv" in vars(layer) or not is_bare_linear(layer.kv_b_proj)):
            warnings.warn(
                f"If {type(layer).__name__}'s kv_b_proj changes while a cache is in use, as "
                "when an adapter is switched, mla_decode applies the change to the whole context. "
                "This version of transformers would apply it only to new tokens.",
                stacklevel=1,
            )
        return self.expand_kv(context, context) if expanded else (context, context)

    def expand_kv(self, latent: Any, rope: Any) -> tuple[Any, Any]:
        """Leave a context compressed. It may be another layer's, where layers share one cache."""
        layer = self._target
        if not isinstance(latent, Context):
            self._tokens = latent, rope
            return layer.expand_kv(latent, rope)
        self._read_the_cache = True
        if "expand_kv" not in vars(layer):
            self._matrix = self._projection.matrix(layer.kv_b_proj, latent.latent)
        if self._matrix is None:
            return self._expand_context(latent)
        self.config = _Overlay(layer.config, _attn_implementation=_ATTENTION_NAME)
        return latent, rope

    def _expand_context(self, context: Context) -> tuple[Any, Any]:
        warnings.warn(
            f"{type(self._target).__name__}'s kv_b_proj is not one matrix for every token: it has "
            "a hook (as PEFT's adapter_names adds), a bias or a nonlinear part, or expand_kv was "
            "replaced. So mla_decode expands the cache for the layer's own attention, which is "
            "no faster than the stock model.",
            stacklevel=1,
        )
        return self._target.expand_kv(*context.dequantize())

    def attention(
        self,
        query: torch.Tensor,
        keys: Context,
        values: Context,
        attention_mask: Any,
        *,
        scaling: float,
        indices: torch.Tensor | None = None,
        s_aux: torch.Tensor | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        """What transformers finds under our name, and calls with the layer as first argument."""
        for name in SCORE_KEYWORDS:
            if others.get(name) is not None:
                raise ValueError(f"mla_decode does not support attention's {name}")
        queries = self._queries(query)
        if indices is not None:
            addressing = keys.positions.selected(attention_mask, indices, queries)
        else:
            is_causal = others.get("is_causal")
            is_causal = getattr(self, "is_causal", True) if is_causal is None else is_causal
            is_sdpa = self._target.config._attn_implementation == "sdpa"  # eager has only its mask
            addressing = keys.positions.unmasked(attention_mask, queries, is_causal and is_sdpa)
        return self._attend(query, keys, addressing, scaling=scaling, sink=s_aux), None

    def _queries(self, query: torch.Tensor) -> int:
        """How many of the last query tokens to attend for."""
        return query.shape[2]

    def _attend(
        self, query: torch.Tensor, context: Context, addressing: mla_decode.TopK, **options: Any
    ) -> torch.Tensor:
        return attend(query, context, self._matrix, addressing, **options)
