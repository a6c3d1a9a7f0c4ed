"""Caches shaped (sequences, length, width), whose length may change from call to call.

To a kernel that length is the page size, which it is compiled for. So such a cache is passed on as
a flat list of rows, and its indices are translated to match, at the price of a few small launches.
"""

import torch

from ..core.tensor_meta import INDEX_DTYPES, MOST_ITEMS
from ..formats.base import CacheParts
from ..formats.catalog import FORMATS
from ..formats.index import INDEX_FORMATS
from ..problem.call import Operands, Options

# The widths of caches whose rows are not tokens, and which cannot grow.
_WITH_SCALES_IN_PAGES = {
    f.data_width for f in (*FORMATS, *INDEX_FORMATS) if f.scale_place == "page"
}


def holds_sequences(data: torch.Tensor) -> bool:
    """Whether its pages are too few and too oddly sized to be those of a pool."""
    shape = data.shape
    return len(shape) > 2 and shape[1] & (shape[1] - 1) != 0 and shape[1] > shape[0] > 0


class FlatCache:
    """A view of all rows from a cache's first to its last, the gaps between its pages included."""

    def __init__(self, data: torch.Tensor, scales: torch.Tensor | None) -> None:
        self._pages, self._page_size = data.shape[:2]
        self._pitch = self._pitch_of(data)  # rows from one page to the next
        self.has_gaps = self._pitch != self._page_size
        self._rows = (self._pages - 1) * self._pitch + self._page_size
        self.data, self.scales = data, scales

    @classmethod
    def of(cls, kind: str | None, data: torch.Tensor, scales: object) -> "FlatCache | None":
        """None if the cache needs no such view, or has none. Its usual checks then apply."""
        if not holds_sequences(data) or data.shape[2:-1] not in ((), (1,)):
            return None
        if data.shape[-1] in _WITH_SCALES_IN_PAGES:
            return None
        if not (scales is None or isinstance(scales, torch.Tensor)):
            return None
        flat = cls(data, scales)
        if not flat._page_size <= flat._pitch <= MOST_ITEMS // flat._pages:
            return None
        if kind == "mxfp4" and scales is not None:
            if scales.shape[:-1] == data.shape[:-1] and flat._pitch_of(scales) == flat._pitch:
                flat.scales = flat._rows_of(scales)
            elif scales.dim() != 2 or flat.has_gaps:
                return None
        flat.data = flat._rows_of(data)
        return flat

    def _pitch_of(self, tensor: torch.Tensor) -> int:
        """0 if its pages do not start on whole rows."""
        page, row = tensor.stride()[:2]
        if self._pages == 1:
            return self._page_size
        return page // row if row and page % row == 0 else 0

    def _rows_of(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, strides = (self._rows, tensor.shape[-1]), (tensor.stride(1), tensor.stride(-1))
        return tensor.detach().as_strided(shape, strides)

    def rows_at(self, slots: torch.Tensor) -> torch.Tensor:
        """A slot outside the cache gives a row outside the view."""
        slots = slots.clamp(-1, self._pages * self._page_size).contiguous()
        return slots.add_(slots // self._page_size, alpha=self._pitch - self._page_size)

    def rows_in(self, pages: torch.Tensor) -> torch.Tensor:
        """(batch, 1) page numbers as (batch, page size) rows."""
        offsets = torch.arange(self._page_size, dtype=pages.dtype, device=pages.device)
        return offsets.add(pages.clamp(-1, self._pages), alpha=self._pitch)


def _is_index_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in INDEX_DTYPES


def on_flat_cache(operands: Operands, options: Options) -> tuple[Operands, Options]:
    """An equal call whose kernel does not depend on the cache's length; or else the same call."""
    indices, addressing = operands.kv_indices, options.addressing
    if addressing != "paged" and operands.kv.is_contiguous():  # `without_pages` sees to these
        return operands, options
    flat = FlatCache.of(options.cache_kind, operands.kv, operands.kv_scale)
    if flat is None or not (addressing == "contiguous" or _is_index_tensor(indices)):
        return operands, options
    if addressing == "paged":
        if indices.shape[1:] != (1,):
            return operands, options
        indices = flat.rows_in(indices)
    elif flat.has_gaps:
        if addressing == "contiguous":
            slots = operands.kv.shape[0] * operands.kv.shape[1]
            indices = torch.arange(slots, dtype=torch.int32, device=operands.kv.device)
            options = options._replace(addressing="indices", equal_length=None)
        indices = flat.rows_at(indices)
    return operands._replace(kv=flat.data, kv_scale=flat.scales, kv_indices=indices), options


def flat_for_writing(cache: CacheParts, slots: torch.Tensor) -> tuple[CacheParts, torch.Tensor]:
    """The same for a write: the cache and the slots in it."""
    flat = FlatCache.of(cache.kind, cache.data, cache.scale)
    if flat is None or not flat.has_gaps or not _is_index_tensor(slots):
        return cache, slots
    return cache._replace(data=flat.data, scale=flat.scales), flat.rows_at(slots)
