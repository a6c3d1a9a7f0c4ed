"""Run a layer's own forward with our cache and attention in place of its own.

Every supported layer projects and rotates, updates the cache, expands the latents to keys and
values with `expand_kv`, and calls the attention function that its configuration names. We hand it a
stand-in for `self` that redirects those three steps. So its projections, RoPE, indexer and gates
stay transformers', and no state is shared between calls.
"""

from typing import Any

import torch

import mla_decode

from .positions import Positions
from .storage import Storage, make_room

ATTENTION_NAME = "mla_decode"
_CACHE_KEYWORDS = ("cache", "past_key_values")  # transformers renamed it


class _Overlay:
    """Reads as `target` does, but for the attributes given."""

    def __init__(self, target: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def _pass_through(keys: Any, values: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
    return keys, values


class LatentForward:
    """Takes the place of one attention layer's `forward`."""

    def __init__(self, layer: Any, cache_format: str | None) -> None:
        self.layer = layer
        self.widths = layer.kv_lora_rank, layer.qk_rope_head_dim
        weight = next(layer.kv_a_layernorm.parameters())  # never quantized
        self.device, self.dtype = weight.device, weight.dtype
        self.cache_format = cache_format or ("fp16" if self.dtype == torch.float16 else "bf16")
        self._probed_weight: torch.Tensor | None = None
        self._require_plain_masks()

    def _require_plain_masks(self) -> None:
        name = self.layer.config._attn_implementation
        if name not in ("sdpa", "eager"):
            raise ValueError(f"model's attn_implementation must be 'sdpa' or 'eager', not {name!r}")

    def query_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in (torch.bfloat16, torch.float16):
            return dtype
        return torch.float16 if self.cache_format == "fp16" else torch.bfloat16

    def warm_up(self) -> None:
        device = torch.device("cpu") if self.device.type == "meta" else self.device  # offloaded
        token = torch.zeros(1, 1, 1, sum(self.widths), dtype=self.dtype, device=device)
        latent, rope = token.split(self.widths, 3)
        storage = Storage.for_prompt(self.cache_format, latent, rope)
        storage.move(storage.data, storage.scales, 1)
        heads = self.layer.config.num_attention_heads
        q = token.new_empty(1, heads, sum(self.widths), dtype=self.query_dtype(self.dtype))
        slots = token.new_zeros(1, dtype=torch.int32)
        mla_decode.warmup(
            q.split(self.widths, 2),
            storage.as_cache(),
            mla_decode.TopK(slots[None]),
            tokens=(latent[0, 0], rope[0, 0]),
            slots=slots,
            sm_scale=1.0,
            sink=token.new_zeros(heads).float() if hasattr(self.layer, "sinks") else None,
        )

    def expansion_weight(self, like: torch.Tensor) -> torch.Tensor:
        """The matrix that `kv_b_proj` applies: (heads * (key + value width), latent width)."""
        projection = self.layer.kv_b_proj
        if type(projection) is torch.nn.Linear and not projection.weight.is_meta:
            return projection.weight
        # It is quantized, adapted or offloaded. Its answer to the identity is its matrix.
        weight = self._probed_weight
        if weight is None:
            identity = torch.eye(self.widths[0], dtype=like.dtype, device=like.device)
            weight = self._probed_weight = projection(identity).detach().T.contiguous()
        return weight

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        layer = self.layer
        keyword = next((name for name in _CACHE_KEYWORDS if keywords.get(name) is not None), None)
        if keyword is None:
            return type(layer).forward(layer, *arguments, **keywords)
        cache = keywords[keyword]
        call = _Call(layer, owner=self, cache=cache)
        if cache.get_seq_length(layer.layer_idx) == 0:
            self._require_plain_masks()
            self._probed_weight = None  # an adapter may have changed since the last prompt
        elif layer.training:
            raise ValueError("mla_decode has no gradient or dropout; call model.eval() first")
        elif keywords.get("output_attentions"):
            raise ValueError("mla_decode does not support output_attentions")
        else:
            call.config = _Overlay(layer.config, _attn_implementation=ATTENTION_NAME)
        keywords[keyword] = _Overlay(cache, update=_pass_through)
        return type(layer).forward(call, *arguments, **keywords)


class _Call(_Overlay):
    """The layer, as its forward sees it during one call."""

    config: Any

    def expand_kv(self, latent: torch.Tensor, rope: torch.Tensor) -> tuple[Any, Any]:
        """Store the new (batch, 1, count, width) tokens. Expand them only if they are the first."""
        index, count = self.layer_idx, latent.shape[2]
        storage, stored = make_room(self.cache, index, self.owner.cache_format, latent, rope)
        length = stored.keys.shape[2]
        self.positions = Positions.of(self.cache, index, storage, length, count)
        self.context = storage.as_cache()
        tokens = latent.flatten(0, 2), rope.to(latent.dtype).flatten(0, 2)
        mla_decode.write_cache(self.context, tokens, self.positions.new_slots)
        if length == count:
            return self._target.expand_kv(latent, rope)
        return stored.keys, stored.values  # the layer reads only their length


def attend(
    call: _Call,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: Any,
    *,
    scaling: float,
    indices: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """From a (batch, heads, count, key width) query to (batch, count, heads, value width)."""
    batch, heads, count, _ = query.shape
    plain_width, (latent_width, rope_width) = call.qk_nope_head_dim, call.owner.widths
    weight = call.owner.expansion_weight(query).view(heads, -1, latent_width)
    plain, rope = query.transpose(1, 2).flatten(0, 1).split([plain_width, rope_width], 2)
    latent = torch.bmm(plain.transpose(0, 1), weight[:, :plain_width]).transpose(0, 1)
    if indices is None:
        addressing = call.positions.unmasked(attention_mask)
    else:
        addressing = call.positions.selected(attention_mask, indices)
    dtype = call.owner.query_dtype(query.dtype)
    attended = mla_decode.decode(
        (latent.to(dtype), rope.to(dtype)),
        call.context,
        addressing,
        sm_scale=scaling,
        sink=None if s_aux is None else s_aux.float(),
    )
    out = torch.bmm(attended.to(query.dtype).transpose(0, 1), weight[:, plain_width:].mT)
    return out.transpose(0, 1).unflatten(0, (batch, count)), None
