"""FlashMLA's form of the LSE, and merging results that are in that form."""

import torch

from ..api.shards import Shards, merge_stacked, stack_shards


def flash_lse(lse: torch.Tensor) -> torch.Tensor:
    """From (batch, q_len, heads) to (batch, heads, q_len) and from -inf to +inf, in one launch."""
    lse = lse.mT
    inf = torch.inf
    if torch.compiler.is_compiling() or lse.requires_grad:  # neither takes `out` well
        return lse.nan_to_num(torch.nan, inf, inf).contiguous()
    return torch.nan_to_num(lse, torch.nan, inf, inf, out=lse.new_empty(lse.shape))


def merge_shards(
    outs: Shards, lses: Shards, *, sink: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `flash_mla_with_kvcache` would return for the union of disjoint shards.

    `outs` holds each shard's (batch, q_len, heads, width) output and `lses` its (batch, heads,
    q_len) LSE, as lists or stacked along a first dimension. The shards must have been decoded
    without `attn_sink`: pass the (heads,) fp32 `sink` here instead.
    """
    out, lse = stack_shards("outs", outs), stack_shards("lses", lses)
    if out.dim() != 5:
        raise ValueError(
            f"each of outs must have shape (batch, q_len, heads, width), not {tuple(out.shape[1:])}"
        )
    shards, batch, q_len, heads, _ = out.shape
    if lse.shape != (shards, batch, heads, q_len) or lse.device != out.device:
        raise ValueError(
            f"lses must be {shards} of (batch, heads, q_len) = {(batch, heads, q_len)} on "
            f"{out.device}, to match outs, not {len(lse)} of {tuple(lse.shape[1:])} on {lse.device}"
        )
    out, lse = merge_stacked(out, lse.mT, sink)
    return out.contiguous(), flash_lse(lse)
