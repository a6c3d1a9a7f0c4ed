"""From transformers' positions and masks to slots. A pass works them out once for all layers."""

from dataclasses import dataclass
from typing import Any

import torch

import mla_decode

from .storage import Storage

_LIST_STEP = 256  # `decode` plans once for each shape, so a list of slots grows by this many


def _visible(mask: torch.Tensor) -> torch.Tensor:
    """(batch or 1, queries, keys) booleans, from a boolean or additive 4-D mask."""
    if mask.dim() != 4 or mask.shape[1] != 1:
        raise ValueError(f"attention_mask must be shared by all heads, not {tuple(mask.shape)}")
    return mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0


@dataclass
class Positions:
    """The slots of one forward pass, which adds `count` tokens to each sequence."""

    slots: torch.Tensor  # (batch, 1, length), of every token so far
    new_slots: torch.Tensor  # (batch * count,)
    count: int
    capacity: int
    last_layer: int
    whole_context: mla_decode.TopK | None = None

    @classmethod
    def of(cls, cache: Any, layer: int, storage: Storage, length: int, count: int) -> "Positions":
        batch, capacity, device = len(storage.data), storage.capacity, storage.data.device
        known = getattr(cache, "mla_decode_positions", None)
        if (
            known is not None
            and known.last_layer < layer  # otherwise this is a new pass
            and (known.slots.shape, known.slots.device) == ((batch, 1, length), device)
            and (known.count, known.capacity) == (count, capacity)
        ):
            known.last_layer = layer
            return known
        slots = torch.arange(batch * capacity, dtype=torch.int32, device=device)
        slots = slots.view(batch, 1, capacity)[:, :, :length]
        new_slots = slots[:, 0, length - count :].contiguous().view(-1)
        cache.mla_decode_positions = cls(slots, new_slots, count, capacity, layer)
        return cache.mla_decode_positions

    def unmasked(self, mask: torch.Tensor | None) -> mla_decode.TopK:
        """For each query token, all that the mask shows it. No mask means a causal one."""
        if self.whole_context is None:
            length = self.slots.shape[2]
            if mask is None:
                visible = self.slots.new_ones(self.count, length, dtype=torch.bool)
                visible = visible.tril_(length - self.count)
            else:
                visible = _visible(mask)[..., :length]
                if mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any():
                    raise ValueError("attention_mask may hide tokens, but not add to their scores")
            slots = self.slots.where(visible, -1).flatten(0, 1)
            slots = torch.nn.functional.pad(slots, (0, -length % _LIST_STEP), value=-1)
            self.whole_context = mla_decode.TopK(slots)
        return self.whole_context

    def selected(self, mask: torch.Tensor, chosen: torch.Tensor) -> mla_decode.TopK:
        """An indexer's (batch, count, k) positions. It may fill a list with -1 or masked ones."""
        visible = _visible(mask).expand(len(chosen), -1, -1)
        kept = visible.gather(2, chosen.clamp(min=0).long()) & (chosen >= 0)
        slots = (self.slots[:, :, :1] + chosen.int()).where(kept, -1)
        return mla_decode.TopK(slots.flatten(0, 1))
