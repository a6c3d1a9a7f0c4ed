"""Join attention results that were computed over separate parts of a context."""

import warnings
from collections.abc import Sequence

import torch

from ..core.tensor_meta import meta_of, require_meta, require_tensor, shape_error

Shards = torch.Tensor | Sequence[torch.Tensor]


def stack_shards(name: str, parts: Shards) -> torch.Tensor:
    tensors = [require_tensor(f"each of {name}", part) for part in parts]
    if not tensors:
        raise ValueError(f"{name} is empty")
    if any(t.shape != tensors[0].shape or t.device != tensors[0].device for t in tensors):
        raise ValueError(f"{name} must all have one shape and one device")
    return torch.stack(tensors)


def merge_stacked(
    out: torch.Tensor, lse: torch.Tensor, sink: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if out.shape[:-1] != lse.shape or out.device != lse.device:
        raise ValueError(
            f"lses must have shape {tuple(out.shape[:-1])} on {out.device}, to match outs, "
            f"not {tuple(lse.shape)} on {lse.device}. FlashMLA's order of axes is "
            "for mla_decode.flash_mla.merge_shards"
        )
    empty = lse.isinf()
    lse = lse.float().masked_fill(empty, -torch.inf)
    weights, total = lse.softmax(0), lse.logsumexp(0)
    if sink is not None:
        require_meta(meta := meta_of("sink", sink), (torch.float32,), out.device)
        if sink.shape != total.shape[-1:]:
            raise shape_error(meta, tuple(total.shape[-1:]))
        weights = weights * (total - sink).sigmoid()
    return (weights[..., None] * out).masked_fill(empty[..., None], 0).sum(0).to(out.dtype), total


def merge_shards(
    outs: Shards, lses: Shards, *, sink: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(out, lse)` of the same queries over the union of disjoint shards.

    `outs` holds each shard's (..., heads, width) output and `lses` its (..., heads) base-e LSE, as
    lists or stacked along a first dimension. A shard whose LSE is inf or -inf is empty.
    The shards must have been decoded without a sink: pass the (heads,) fp32 `sink` here instead.
    """
    out, lse = stack_shards("outs", outs), stack_shards("lses", lses)
    if not torch.compiler.is_compiling() and lse.dim() == 4 and lse.shape[2] == lse.shape[3] > 1:
        warnings.warn(
            "lses are taken as (batch, q_len, heads), but q_len equals heads. If they are "
            "FlashMLA's, which are transposed, call mla_decode.flash_mla.merge_shards. "
            "If not, flatten batch and q_len into one axis.",
            stacklevel=2,
        )
    return merge_stacked(out, lse, sink)
