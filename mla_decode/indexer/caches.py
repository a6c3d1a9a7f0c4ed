"""Making an `IndexCache`, and writing to one."""

import warnings
from typing import Any

import torch

from ..api.conversions import own_fp8, rows_of
from ..api.writing import write_parts
from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..core.tensor_meta import meta_of, require_meta, require_tensor, shape_error
from ..formats.base import CacheParts
from ..formats.index import INDEX_WIDTH, KINDS_OF_PAGES, KINDS_OF_ROWS, TILE, IndexCache

_PAGED_KEY_BYTES = INDEX_WIDTH + 4


def require_index_cache(cache: IndexCache) -> IndexCache:
    if not isinstance(cache, IndexCache):
        raise TypeError(f"cache must be an IndexCache, not {type(cache).__name__}")
    require_tensor("cache data", cache.data)
    if cache.scales is not None:
        require_tensor("cache scales", cache.scales)
    if cache.layout is not None:
        if not isinstance(cache.layout, str) or cache.layout not in KINDS_OF_PAGES:
            raise ValueError(f"layout must be one of {tuple(KINDS_OF_PAGES)}, not {cache.layout!r}")
        if cache.scales is not None or cache.data.shape[-1:] != (_PAGED_KEY_BYTES,):
            raise ValueError(f"layout is only for pages of {_PAGED_KEY_BYTES} bytes a key")
    return cache


def _warn_of_other_layouts(pages: torch.Tensor) -> None:
    device, other = describe_device(pages.device), None
    if device.arch.startswith("gfx") and pages.shape[1] % TILE == 0:
        other = "tiled"
    elif device.capability // 10 == 10:
        other = "rows-e8m0"
    if other is not None:
        warnings.warn(
            f"the indexer's pages are read with layout='rows', but on {device.arch} vLLM also "
            f"holds them with layout={other!r}, which would be misread. Say which they have",
            stacklevel=2,
        )


def index_parts(
    data: torch.Tensor,
    scales: torch.Tensor | None,
    layout: str | None,
    data_name: str = "cache data",
    scales_name: str = "cache scales",
) -> CacheParts:
    """Separate scales become rows of bytes, which is how a format describes them."""
    if scales is None:
        if data.itemsize == 1 and data.shape[-1:] == (INDEX_WIDTH,):
            raise ValueError(f"{scales_name} must be given with {data_name} of 128 fp8 codes")
        if layout is None and data.dim() > 2 and data.shape[-1] == _PAGED_KEY_BYTES:
            _warn_of_other_layouts(data)
        return CacheParts(KINDS_OF_PAGES[layout or "rows"], data)
    require_meta(meta := meta_of(scales_name, scales), tuple(KINDS_OF_ROWS), data.device)
    if data.dim() != 2 or scales.shape != data.shape[:1]:
        raise shape_error(meta, f"(slots,), beside {data_name} of (slots, {INDEX_WIDTH})")
    scale_rows = scales.detach()[:, None].view(torch.uint8)
    return CacheParts(KINDS_OF_ROWS[scales.dtype], data, scale_rows)


def _write_keys(written: list[torch.Tensor], layout: Any, keys: Any, *rest: Any) -> None:
    parts = index_parts(written[0], written[1] if written[1:] else None, layout)
    write_parts(parts, keys, None, *rest)


_write_keys_op = graph_op("write_index_cache", _write_keys)


def write_cache(
    cache: IndexCache,
    tokens: torch.Tensor,
    slots: torch.Tensor,
    *,
    check_indices: bool = False,
    backend: str | None = None,
) -> None:
    """Quantize the (count, 128) keys of new `tokens` into `cache`, in one launch on a GPU.

    The bytes equal those of `quantize`. All else is as for `mla_decode.write_cache`.
    """
    data, scales = require_index_cache(cache).data, cache.scales
    write = _write_keys_op if torch.compiler.is_compiling() else _write_keys
    written = [data] if scales is None else [data, scales]
    write(written, cache.layout, tokens, slots, bool(check_indices), backend)


def _require_pages(values: torch.Tensor, layout: str | None) -> None:
    meta, page_size = meta_of("values", values), values.shape[1]
    if not page_size or values.shape[2:-1] not in ((), (1,)):
        raise shape_error(
            meta, "(slots, 128), (pages, page_size, 128) or (pages, page_size, 1, 128)"
        )
    if layout == "tiled" and page_size % TILE:
        raise shape_error(meta, f"(pages, a multiple of {TILE}, {INDEX_WIDTH}) for layout='tiled'")


def quantize(values: torch.Tensor, *, layout: str | None = None) -> IndexCache:
    """Round keys to the device's own fp8, to nearest even, each under a power of two of its own.

    (pages, page_size, 128) values give the engines' pages, in uint8 and by default in the `layout`
    "rows". (slots, 128) values give fp8 rows and their fp32 scales, so this also quantizes q. A key
    with NaN or inf gets a scale of NaN.
    """
    rows = rows_of(values, (INDEX_WIDTH,))
    slots = torch.arange(len(rows), device=rows.device)
    if values.dim() > 2:
        _require_pages(values, layout)
        pages = rows.new_empty((*values.shape[:-1], _PAGED_KEY_BYTES), dtype=torch.uint8)
        cache = IndexCache(pages, layout="rows" if layout is None else layout)
        write_cache(cache, rows, slots)
        return cache
    codes = rows.new_empty(rows.shape, dtype=torch.uint8)
    scales = rows.new_empty(len(rows), dtype=torch.float32)
    write_cache(IndexCache(codes, scales, layout), rows, slots)
    return IndexCache(codes.view(own_fp8(rows.device)), scales)
