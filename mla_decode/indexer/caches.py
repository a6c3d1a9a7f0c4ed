"""Making an `IndexCache`, and writing to one."""

from typing import Any

import torch

from ..api.conversions import own_fp8, rows_of
from ..api.writing import write_parts
from ..core.graph_op import graph_op
from ..core.tensor_meta import meta_of, require_meta, require_tensor, shape_error
from ..formats.base import CacheParts
from ..formats.index import INDEX_WIDTH, IndexCache


def require_index_cache(cache: IndexCache) -> IndexCache:
    if not isinstance(cache, IndexCache):
        raise TypeError(f"cache must be an IndexCache, not {type(cache).__name__}")
    require_tensor("cache data", cache.data)
    if cache.scales is not None:
        require_tensor("cache scales", cache.scales)
    return cache


def index_parts(data: torch.Tensor, scales: torch.Tensor | None) -> CacheParts:
    """Separate scales become rows of bytes, which is how a format describes them."""
    if scales is None:
        if data.itemsize == 1 and data.shape[-1:] == (INDEX_WIDTH,):
            raise ValueError("cache scales must be given with cache data of 128 fp8 codes")
        return CacheParts("index", data)
    require_meta(meta := meta_of("cache scales", scales), (torch.float32,), data.device)
    if data.dim() != 2 or scales.shape != data.shape[:1]:
        raise shape_error(meta, f"(slots,), beside cache data of (slots, {INDEX_WIDTH})")
    return CacheParts("index with scales", data, scales.detach().view(-1, 1).view(torch.uint8))


def _write_keys(written: list[torch.Tensor], keys: Any, *rest: Any) -> None:
    write_parts(index_parts(written[0], written[1] if written[1:] else None), keys, None, *rest)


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
    write([data] if scales is None else [data, scales], tokens, slots, bool(check_indices), backend)


def quantize(values: torch.Tensor) -> IndexCache:
    """Round keys to the device's own fp8, to nearest even, each under a power of two of its own.

    (pages, page_size, 128) values give the engines' pages, in uint8. (slots, 128) values give fp8
    rows and their scales, so this also quantizes q. A key with NaN or inf gets a scale of NaN.
    """
    rows = rows_of(values, (INDEX_WIDTH,))
    slots = torch.arange(len(rows), device=rows.device)
    if values.dim() > 2:
        pages = rows.new_empty((*values.shape[:-1], INDEX_WIDTH + 4), dtype=torch.uint8)
        write_cache(IndexCache(pages), rows, slots)
        return IndexCache(pages)
    codes = rows.new_empty(rows.shape, dtype=torch.uint8)
    scales = rows.new_empty(len(rows), dtype=torch.float32)
    write_cache(IndexCache(codes, scales), rows, slots)
    return IndexCache(codes.view(own_fp8(rows.device)), scales)
