"""Run a sparse layer's own indexer with our cache and scores in place of its own.

Its projections, RoPE, pooling, mask and top-k stay transformers'. A prompt is scored by the
indexer's own operations, and is the checked step: its keys are compressed afterwards, and only if
the indexer did nothing with them but what `indexer.scores` does.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mla_decode import indexer

from ...formats.index import INDEX_WIDTH
from . import index_storage as storage
from .attention import default_format
from .deferred import Trace

_UPDATES = "update_indexer", "update_compressed_states"  # transformers renamed it


def _operands(
    rows: torch.Tensor, key_dtype: torch.dtype, q: torch.Tensor, weights: torch.Tensor
) -> tuple[Any, ...]:
    """The arguments of `indexer.scores`. A 16-bit model's q loses nothing in its keys' dtype."""
    dtype = rows.dtype
    if dtype == torch.uint8:
        dtype = torch.float16 if key_dtype == torch.float16 else torch.bfloat16
    addressing = storage.every_key(rows, q.shape[1])
    q, weights = (part.flatten(0, 1).contiguous() for part in (q.to(dtype), weights))
    return q, weights, storage.as_pages(rows), addressing


def _score(
    rows: torch.Tensor, key_dtype: torch.dtype, q: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    scores = indexer.scores(*_operands(rows, key_dtype, q, weights), clean=False)
    return scores.unflatten(0, q.shape[:2])


def index_heads(layer: Any) -> int | None:
    """Of an indexer that we expect to score for. It decides only what is compiled early."""
    module = getattr(layer, "indexer", None)
    is_expected = getattr(module, "head_dim", None) == INDEX_WIDTH
    return getattr(module, "n_heads", None) if is_expected else None


def warm_up_scores(heads: int, like: torch.Tensor, cache_format: str) -> None:
    keys = like.new_zeros(2, 2, INDEX_WIDTH)
    rows = storage.to_rows(keys, storage.index_dtype(cache_format, like.dtype))
    q = like.new_zeros(2, 1, heads, INDEX_WIDTH)
    indexer.warmup(*_operands(rows, like.dtype, q, q[..., 0].float()))


class Indexing:
    """Stands between an indexer and the cache, during one call of its layer."""

    def __init__(self, cache: Any, cache_format: str | None) -> None:
        self._cache, self._cache_format = cache, cache_format
        self._prompts: list[tuple[Any, Trace]] = []  # each with its layer of the cache

    def cache_methods(self) -> dict[str, Callable[..., Any]]:
        names = [name for name in _UPDATES if hasattr(self._cache, name)]
        return {name: functools.partial(self._update, getattr(self._cache, name)) for name in names}

    @torch.compiler.disable  # the indexer alone may have been compiled
    def _update(
        self, update: Any, keys: torch.Tensor, layer_idx: int, *rest: Any, **keywords: Any
    ) -> torch.Tensor:
        """Append `keys` by the cache's own `update`, and return all the keys that it then holds."""

        def append(new: torch.Tensor) -> torch.Tensor:
            return update(new, layer_idx, *rest, **keywords)

        is_scorable = keys.is_floating_point() and keys.shape[2:] == (INDEX_WIDTH,)
        if not is_scorable or keywords.get("name", storage.STREAM) != storage.STREAM:
            return append(keys)
        layer = self._cache.layers[layer_idx]
        storage.drop_empty_rows(layer)
        if (past := storage.stored_rows(layer)) is None:
            stock = append(keys)
            trace = Trace(lambda: stock, stock.shape, stock.dtype, stock.device, score=None)
            self._prompts.append((layer, trace))
            return trace.deferred_keys()
        if not storage.can_score(past):
            return append(keys)
        with torch.autocast(keys.device.type, enabled=False):  # or its `cat` refuses fp16 rows
            rows = append(storage.to_rows(keys, past.dtype))
        return Trace(
            keys=functools.partial(storage.to_keys, rows, keys.dtype),
            shape=(*rows.shape[:2], INDEX_WIDTH),
            dtype=keys.dtype,
            device=rows.device,
            score=functools.partial(_score, rows, keys.dtype),
        ).deferred_keys()

    def compress_prompt(self) -> None:
        """Call this once the layer's forward has returned."""
        for layer, trace in self._prompts:
            keys = trace.keys()
            if trace.was_scored and not trace.was_read and storage.stored_rows(layer) is keys:
                cache_format = self._cache_format or default_format(keys.dtype)
                dtype = storage.index_dtype(cache_format, keys.dtype)
                storage.store_rows(layer, storage.to_rows(keys, dtype))
