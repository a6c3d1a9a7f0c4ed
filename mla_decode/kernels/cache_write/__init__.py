"""Quantizing new tokens into a cache: the checks, and the way that needs no Triton."""

import functools
from typing import Any, NamedTuple

import torch

from ...core.tensor_meta import INDEX_DTYPES, TensorMeta, require_meta, rows_overlap, shape_error
from ...formats.encoding import VALUE_DTYPES, encode_rows
from ...formats.layout import CacheLayout, byte_views, describe_cache, locate_rows, without_pages

_TOKENS_PER_PASS = 2**12  # bounds PyTorch's temporaries


class WriteVariant(NamedTuple):
    """All that the compiled kernel depends on."""

    device: torch.device
    layout: CacheLayout
    scale_dtype: torch.dtype | None
    token_dtype: torch.dtype
    paired: bool
    slot_dtype: torch.dtype


def _check_tokens(tokens: TensorMeta, width: int, count: Any, device: torch.device) -> None:
    require_meta(tokens, VALUE_DTYPES, device)
    if tokens.shape[1:] not in ((width,), (1, width)) or count not in (None, tokens.shape[0]):
        count = "count" if count is None else count
        raise shape_error(tokens, f"({count}, {width}) or ({count}, 1, {width})")


def _check_rows_apart(
    layout: CacheLayout, cache_slots: int, data: TensorMeta, scale: TensorMeta | None
) -> None:
    """Rows that overlap can be read, but a write to one would change another."""
    counts, cache_format = (cache_slots // layout.page_size, layout.page_size), layout.format
    held = [(data, layout.strides, cache_format.row_bytes)]
    if cache_format.scale_place == "tensor" and scale is not None:
        held.append((scale, layout.scale_strides, cache_format.scale_bytes))
    for meta, strides, width in held:
        if rows_overlap(counts, strides, width):
            raise ValueError(f"{meta.name} has strides {meta.strides}, so its rows overlap")


@functools.lru_cache(maxsize=4096)
def describe_write(
    kind: str,
    data: TensorMeta,
    scale: TensorMeta | None,
    has_factor: bool,
    tokens: TensorMeta,
    rope: TensorMeta | None,
    slots: TensorMeta,
) -> tuple[WriteVariant, int]:
    """The variant, and the cache's number of slots."""
    layout, cache_slots = describe_cache(kind, data, scale, has_factor, data.device)
    _check_rows_apart(layout, cache_slots, data, scale)
    width = layout.format.key_width if rope is None else layout.format.sections[0].width
    _check_tokens(tokens, width, None, data.device)
    if rope is not None:
        require_meta(rope, (tokens.dtype,), data.device)
        _check_tokens(rope, layout.format.key_width - width, tokens.shape[0], data.device)
    require_meta(slots, INDEX_DTYPES, data.device)
    if slots.shape != tokens.shape[:1]:
        raise shape_error(slots, f"({tokens.shape[0]},), one for each token")
    dtypes = scale and scale.dtype, tokens.dtype, rope is not None, slots.dtype
    return WriteVariant(data.device, without_pages(layout), *dtypes), cache_slots


def write_in_torch(
    layout: CacheLayout,
    data: torch.Tensor,
    scale: torch.Tensor | None,
    factor: float | None,
    parts: list[torch.Tensor],
    slots: torch.Tensor,
) -> None:
    """`parts` are the tokens whole, or their latent and RoPE parts."""
    rows, scale_rows = byte_views(layout, data, scale)
    kept = ((slots >= 0) & (slots < len(rows) * layout.page_size)).nonzero()[:, 0]
    for some in kept.split(_TOKENS_PER_PASS) if len(kept) else ():
        keys = torch.cat([part.detach()[some].flatten(1) for part in parts], 1)
        codes, scales = encode_rows(
            layout.format, keys, factor if scale is None else scale.detach()
        )
        where = slots[some] // layout.page_size, slots[some] % layout.page_size
        view, index = locate_rows(layout, rows, *where)
        view[index] = codes.unflatten(1, view.shape[len(index) :])
        if scale_rows is not None and scales is not codes:
            scale_rows[where] = scales
