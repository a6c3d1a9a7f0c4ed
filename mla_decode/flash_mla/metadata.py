"""Stand-ins for FlashMLA's schedule. Our kernels divide their work themselves, on every call."""

from dataclasses import dataclass
from typing import Any

import torch

from ..core.tensor_meta import meta_of, require_tensor, shape_error

# The engines copy a schedule into a buffer with 8 columns and a row for each SM. A single row
# would ask for batch invariance.
_SCHEDULE_SHAPE = 2, 8


@dataclass(eq=False, kw_only=True)
class FlashMLASchedMeta:
    """Holds what an engine puts in it. No call changes it, so one serves any shapes and lengths."""

    tile_scheduler_metadata: torch.Tensor | None = None
    num_splits: torch.Tensor | None = None


def _blank_schedule(name: str, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Nothing reads the values, so no launch is spent on them."""
    if require_tensor(name, lengths).dim() != 1:
        raise shape_error(meta_of(name, lengths), "(batch,)")
    return (
        lengths.new_empty(_SCHEDULE_SHAPE, dtype=torch.int32),
        lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32),
    )


def get_mla_metadata(cache_seqlens: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """`(FlashMLASchedMeta(), None)`; or, given lengths, `get_mla_decoding_metadata`'s tensors.

    For the same arguments SGLang expects tensors, and vLLM an object to set attributes on. A tensor
    is both. All other arguments are ignored.
    """
    if isinstance(cache_seqlens, torch.Tensor):
        return _blank_schedule("cache_seqlens", cache_seqlens)
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: torch.Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """SGLang's planner: int32 tensors of a constant (rows, 8) and of (batch + 1,), left unset."""
    return _blank_schedule("seqlens_k", seqlens_k)


def get_mla_metadata_dense_fp8(
    cache_seqlens: torch.Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's planner for fp8. It returns what `get_mla_decoding_metadata` does."""
    return _blank_schedule("cache_seqlens", cache_seqlens)


def forbids_splitting(metadata: object) -> bool:
    """vLLM asks for batch invariance by writing a schedule of one partition itself."""
    schedule = getattr(metadata, "tile_scheduler_metadata", None)
    if schedule is None:
        schedule = metadata
    return isinstance(schedule, torch.Tensor) and schedule.dim() == 2 and schedule.shape[0] == 1
