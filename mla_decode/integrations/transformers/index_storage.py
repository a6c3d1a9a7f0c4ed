"""An indexer's keys, kept where transformers keeps them, in a form that `indexer.scores` reads.

They stay one (batch, keys, width) tensor, whose dtype tells their format. So transformers' own code
appends to them, and whatever crops, reorders, copies or saves a stock cache does the same for ours.
"""

from typing import Any

import torch

from mla_decode import BlockTable, indexer

from ...core.device import describe_device
from ...formats.index import INDEX_WIDTH

STREAM = "indexer"  # later versions of transformers keep several streams of states, by name
_FP8_KEY_BYTES = INDEX_WIDTH + 4  # the codes, and then an fp32 scale
_FP8_ROW_BYTES = 144  # the next multiple of 16, so that the kernel's loads are aligned
_PLAIN_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def index_dtype(cache_format: str, key_dtype: torch.dtype) -> torch.dtype:
    """uint8 stands for fp8. A 16-bit format never rounds keys that have 16 bits already."""
    if cache_format not in _PLAIN_DTYPES:
        return torch.uint8
    return key_dtype if key_dtype.itemsize == 2 else _PLAIN_DTYPES[cache_format]


def can_score(rows: torch.Tensor) -> bool:
    if rows.dtype == torch.uint8:
        return rows.shape[2:] == (_FP8_ROW_BYTES,)
    return rows.dtype in _PLAIN_DTYPES.values() and rows.shape[2:] == (INDEX_WIDTH,)


def stored_rows(layer: Any) -> torch.Tensor | None:
    """What a layer of transformers' cache holds for its indexer."""
    if hasattr(layer, "compressed_states"):
        return layer.compressed_states.get(STREAM)
    return getattr(layer, "indexer_keys", None)


def store_rows(layer: Any, rows: torch.Tensor | None) -> None:
    if not hasattr(layer, "compressed_states"):
        layer.indexer_keys, layer.is_indexer_initialized = rows, rows is not None
    elif rows is None:
        del layer.compressed_states[STREAM]
    else:
        layer.compressed_states[STREAM] = rows


def drop_empty_rows(layer: Any) -> None:
    """A cache that was cropped to nothing must not bind its next keys to its last format."""
    if (rows := stored_rows(layer)) is not None and not rows.numel():
        store_rows(layer, None)


def as_pages(rows: torch.Tensor) -> indexer.IndexCache:
    """Each key is a page, so that one kernel serves every length."""
    pages = rows.flatten(0, 1)[:, None]
    if rows.dtype != torch.uint8:
        return indexer.IndexCache(pages)
    return indexer.IndexCache(pages[..., :_FP8_KEY_BYTES], layout="rows")


def every_key(rows: torch.Tensor, count: int) -> BlockTable:
    """Each of a sequence's `count` query tokens sees all its keys. The indexer masks the scores."""
    batch, length, _ = rows.shape
    table = torch.arange(batch * length, dtype=torch.int32, device=rows.device).view(batch, length)
    return BlockTable(table, table.new_full((batch, count), length))


def to_rows(keys: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From (batch, count, 128) keys to their rows."""
    if dtype != torch.uint8:
        return keys.to(dtype)
    pages = indexer.quantize(keys.detach().contiguous().view(-1, 1, INDEX_WIDTH), layout="rows")
    rows = pages.data.view(*keys.shape[:2], _FP8_KEY_BYTES)
    return torch.nn.functional.pad(rows, (0, _FP8_ROW_BYTES - _FP8_KEY_BYTES))


def to_keys(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if rows.dtype != torch.uint8:
        return rows.to(dtype)
    codes = rows[..., :INDEX_WIDTH].view(describe_device(rows.device).fp8_dtype)
    return (codes.float() * rows[..., INDEX_WIDTH:_FP8_KEY_BYTES].view(torch.float32)).to(dtype)
