"""Attention on a compressed context, in the form of transformers' attention functions."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

import mla_decode

from .cache_layer import commit, growing_layer
from .positions import Positions
from .storage import Cache, make_room

# What transformers' attention functions apply to the scores, and `decode` cannot.
SCORE_KEYWORDS = ("softcap", "position_bias")


def default_format(dtype: torch.dtype) -> str:
    return "fp16" if dtype == torch.float16 else "bf16"


def query_dtype(dtype: torch.dtype, cache: Cache) -> torch.dtype:
    if dtype in (torch.bfloat16, torch.float16):
        return dtype
    return torch.float16 if cache.data.dtype == torch.float16 else torch.bfloat16


@dataclass(frozen=True)
class Context:
    """One layer's cached tokens. A forward is handed this in place of its keys and values.

    It is no tensor, so a forward that does more than pass it on fails, and is not silently wrong.
    """

    cache: Cache
    positions: Positions
    latent: torch.Tensor  # (batch, 1, count, latent width): this step's tokens, unrounded
    rope: torch.Tensor

    @classmethod
    def extend(
        cls,
        cache: Any,
        index: int,
        cache_format: str,
        tokens: tuple[torch.Tensor, torch.Tensor],
        mask: Any,
        backend: str | None = None,
    ) -> "Context":
        """Append `tokens` to layer `index` of transformers' `cache`, or refuse and leave it be."""
        latent, rope = tokens[0], tokens[1].to(tokens[0].dtype)
        layer, count = growing_layer(cache, index), latent.shape[2]
        room = make_room(layer, cache_format, latent, rope)
        positions = Positions.of(cache, index, room.keys, room.capacity, count)
        if room.keys.shape[2] > count:
            positions.require_plain(mask)
        rows = latent.flatten(0, 2), rope.flatten(0, 2)
        mla_decode.write_cache(room.cache, rows, positions.new_slots, backend=backend)
        commit(layer, room)
        return cls(room.cache, positions, latent, rope)

    @property
    def is_prompt(self) -> bool:
        return self.shape[2] == self.positions.count

    @property
    def shape(self) -> tuple[int, ...]:
        """A sparse layer reads the context's length from its keys."""
        return (*self.positions.slots.shape, self.latent.shape[3] + self.rope.shape[3])

    def to(self, device: Any, **keywords: Any) -> "Context":
        """A `device_map` moves a context that layers share. The cache stays; queries go to it."""
        return dataclasses.replace(self, latent=self.latent.to(device, **keywords))

    def dequantize(self) -> tuple[torch.Tensor, ...]:
        """Every token's latent and RoPE parts, as a stock cache would return them."""
        batch, _, length, width = self.shape
        tokens = mla_decode.dequantize(self.cache).view(batch, 1, -1, width)[:, :, :length]
        parts = tokens.to(self.latent).split([self.latent.shape[3], self.rope.shape[3]], 3)
        return tuple(part.contiguous() for part in parts)


@torch.no_grad()
def attend(
    query: torch.Tensor,
    context: Context,
    matrix: torch.Tensor,
    addressing: mla_decode.TopK,
    *,
    scaling: float,
    sink: torch.Tensor | None,
    backend: str | None = None,
) -> torch.Tensor:
    """From a (batch, heads, count, key width) query to (batch, count, heads, value width)."""
    batch, heads, count, key_width = query.shape
    rope_width = context.rope.shape[3]
    plain_width = key_width - rope_width
    matrix = matrix.to(query).unflatten(0, (heads, -1))  # (heads, plain + value width, latent)
    plain, rope = query.transpose(1, 2).flatten(0, 1).split([plain_width, rope_width], 2)
    latent = torch.bmm(plain.transpose(0, 1), matrix[:, :plain_width]).transpose(0, 1)
    device, dtype = context.cache.data.device, query_dtype(query.dtype, context.cache)
    attended = mla_decode.decode(
        (latent.to(device, dtype), rope.to(device, dtype)),
        context.cache,
        addressing,
        sm_scale=scaling,
        sink=None if sink is None else sink.to(device, torch.float32),
        backend=backend,
    )
    out = torch.bmm(attended.to(query).transpose(0, 1), matrix[:, plain_width:].mT)
    return out.transpose(0, 1).unflatten(0, (batch, count))
