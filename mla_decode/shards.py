"""Join attention results that were computed over separate parts of a context."""

from collections.abc import Sequence

import torch

from .forms import require_tensor


def _stack(name: str, parts: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    tensors = [require_tensor(f"each of {name}", part) for part in parts]
    if not tensors:
        raise ValueError(f"{name} is empty")
    if any(t.shape != tensors[0].shape or t.device != tensors[0].device for t in tensors):
        raise ValueError(f"{name} must all have one shape and one device")
    return torch.stack(tensors)


def merge_shards(
    outs: torch.Tensor | Sequence[torch.Tensor], lses: torch.Tensor | Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(out, lse)` of the same queries over the union of disjoint shards.

    `outs` holds each shard's (..., 512) output and `lses` its (...) base-e LSE, as lists or stacked
    along a first dimension. A shard with an infinite LSE, of either sign, is empty.
    """
    out, lse = _stack("outs", outs), _stack("lses", lses).float()
    if out.shape[:-1] != lse.shape or out.device != lse.device:
        raise ValueError(
            f"lses must have shape {tuple(out.shape[:-1])} on {out.device}, to match outs, "
            f"not {tuple(lse.shape)} on {lse.device}"
        )
    empty = lse.isinf()
    lse = lse.masked_fill(empty, -torch.inf)
    weighted = lse.softmax(0)[..., None] * out
    return weighted.masked_fill(empty[..., None], 0).sum(0).to(out.dtype), lse.logsumexp(0)
