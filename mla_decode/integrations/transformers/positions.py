"""From transformers' positions and masks to slots. A pass works them out once for all layers."""

from dataclasses import dataclass
from typing import Any

import torch

import mla_decode

_LIST_STEP = 256  # `decode` plans once for each shape, so a list of slots grows by this many


def mask_refusal(mask: Any) -> str | None:
    """Why no list of slots can stand for this mask. Only a 4-D one goes to attention as it is."""
    if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
        return None
    if mask.shape[1] != 1:
        return f"attention_mask must be shared by all heads, not {tuple(mask.shape)}"
    if mask.dtype != torch.bool and ((mask != 0) & ~(mask <= -1e4)).any():
        return "attention_mask may hide tokens, but not add to their scores"
    return None


def _visible(mask: torch.Tensor) -> torch.Tensor:
    """(batch or 1, queries or 1, keys) booleans, from a boolean or additive 4-D mask."""
    return mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0


@dataclass
class Positions:
    """The slots of one forward pass, which adds `count` tokens to each sequence.

    The methods list slots for the last `queries` of those tokens, with a row for each.
    """

    slots: torch.Tensor  # (batch, 1, length), of every token so far
    new_slots: torch.Tensor  # (batch * count,)
    count: int
    capacity: int
    last_layer: int
    plain_mask: Any = None  # the last that `require_plain` passed
    listed: tuple[Any, mla_decode.TopK] | None = None  # the last mask of `unmasked`, and its slots

    @classmethod
    def of(
        cls, cache: Any, layer: int, keys: torch.Tensor, capacity: int, count: int
    ) -> "Positions":
        batch, _, length, _ = keys.shape
        known = getattr(cache, "mla_decode_positions", None)
        if (
            known is not None
            and known.last_layer < layer  # otherwise this is a new pass
            and (known.slots.shape, known.slots.device) == ((batch, 1, length), keys.device)
            and (known.count, known.capacity) == (count, capacity)
        ):
            known.last_layer = layer
            return known
        slots = torch.arange(batch * capacity, dtype=torch.int32, device=keys.device)
        slots = slots.view(batch, 1, capacity)[:, :, :length]
        new_slots = slots[:, 0, length - count :].contiguous().view(-1)
        cache.mla_decode_positions = cls(slots, new_slots, count, capacity, layer)
        return cache.mla_decode_positions

    def require_plain(self, mask: Any) -> None:
        if mask is not self.plain_mask and (refusal := mask_refusal(mask)):
            raise ValueError(refusal)
        self.plain_mask = mask

    def unmasked(self, mask: torch.Tensor | None, queries: int, causal: bool) -> mla_decode.TopK:
        """All that the mask shows each token. `causal` says what the lack of a mask means."""
        if self.listed is None or self.listed[0] is not mask:
            self.require_plain(mask)
            length = self.slots.shape[2]
            if mask is None:
                visible = self.slots.new_ones(queries, length, dtype=torch.bool)
                if causal and self.count > 1:  # as in sdpa, whose mask starts at the first key
                    visible.tril_(self.count - queries)
            else:
                visible = _visible(mask[:, :, -queries:, :length]).to(self.slots.device)
            slots = self.slots.expand(-1, queries, -1).where(visible, -1).flatten(0, 1)
            slots = torch.nn.functional.pad(slots, (0, -length % _LIST_STEP), value=-1)
            self.listed = mask, mla_decode.TopK(slots)
        return self.listed[1]

    def selected(
        self, mask: torch.Tensor | None, chosen: torch.Tensor, queries: int
    ) -> mla_decode.TopK:
        """An indexer's (batch, count, k) positions. It pads with masked or impossible ones."""
        chosen = chosen[:, -queries:]
        kept = (chosen >= 0) & (chosen < self.slots.shape[2])
        if mask is not None:
            visible = _visible(mask[:, :, -queries:]).expand(len(chosen), queries, -1)
            kept &= visible.gather(2, chosen.where(kept, 0).long())
        positions = chosen.int().where(kept, -1).to(self.slots.device)
        slots = (self.slots[:, :, :1] + positions).where(positions >= 0, -1)
        return mla_decode.TopK(slots.flatten(0, 1))
