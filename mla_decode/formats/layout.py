"""How one cache's tokens lie in memory."""

import functools
import math
from typing import NamedTuple

import torch

from ..core.tensor_meta import MOST_ITEMS, TensorMeta, require_meta, require_values, shape_error
from .base import CacheFormat
from .catalog import identify_format


class CacheLayout(NamedTuple):
    """Strides are in bytes, from page to page and from token to token."""

    format: CacheFormat
    page_size: int
    strides: tuple[int, int]
    scale_strides: tuple[int, int]
    scale_start: int  # of the first token's scales, if they are in the data
    aligned: bool  # whether every row starts on a multiple of 16 bytes
    scales_aligned: bool  # whether the tensor that holds the scales does
    under_2_gib: bool  # AMD has faster loads for such a cache


def _page_and_token_strides(meta: TensorMeta, pages: int, page_size: int) -> tuple[int, int]:
    """The stride of a dimension of size 1 is arbitrary, so it is replaced by a regular one."""
    token = meta.strides[1] if len(meta.shape) > 2 and page_size > 1 else meta.strides[0]
    if pages * page_size <= 1:
        token = meta.shape[-1]
    page = meta.strides[0] if len(meta.shape) > 2 and pages > 1 else page_size * token
    return page * meta.dtype.itemsize, token * meta.dtype.itemsize


def _check_scale_tensor(scales: TensorMeta, data: TensorMeta, columns: int, slots: int) -> None:
    require_meta(scales, (torch.float8_e8m0fnu, torch.uint8), data.device)
    flat, padded = len(scales.shape) == 2, -(-columns // 8) * 8
    fits = flat or scales.shape[:-1] == data.shape[:-1]
    if not (fits and scales.shape[-1] in (columns, padded)):
        wanted = f"(rows, {columns} or {padded}), or begin with {tuple(data.shape[:-1])}"
        raise shape_error(scales, f"{wanted} as the data does")
    if flat and scales.shape[0] < slots:
        raise ValueError(f"{scales.name} has {scales.shape[0]} rows, too few for {slots} slots")


@functools.lru_cache(maxsize=1024)
def describe_cache(
    kind: str, data: TensorMeta, scales: TensorMeta | None, has_factor: bool, device: torch.device
) -> tuple[CacheLayout, int]:
    """The layout, and the number of slots."""
    cache_format = identify_format(kind, data, device)
    require_values(data)
    place = cache_format.scale_place
    pages, page_size = data.shape[0], data.shape[1] if len(data.shape) > 2 else 1
    if (slots := pages * page_size) > MOST_ITEMS:
        raise ValueError(f"{data.name} has {slots} slots, over the limit of {MOST_ITEMS}")
    strides = _page_and_token_strides(data, pages, page_size)
    if cache_format.sections[0].block and math.gcd(data.misalignment, *strides) % 4:
        raise ValueError(
            f"{data.name} must start on a multiple of 4 bytes, with strides that are "
            f"multiples of 4, but has strides {data.strides}"
        )

    scale_strides, scale_start = (0, 0), 0
    if scales is None and place in ("cache", "tensor") and not has_factor:
        raise TypeError(f"{data.name} in {cache_format.name} must come with its scale, not None")
    if place == "cache" and scales is not None:
        require_meta(scales, (torch.float32,), device)
        if math.prod(scales.shape) != 1:
            raise shape_error(scales, (1,))
    if place == "tensor" and scales is not None:
        _check_scale_tensor(scales, data, cache_format.scale_bytes, slots)
        scale_strides = _page_and_token_strides(scales, pages, page_size)
    if place == "row":
        if min(strides) < cache_format.row_bytes:
            raise ValueError(f"{data.name} has strides {data.strides}, so its rows overlap")
        scale_strides = strides
    if place == "page":
        size = cache_format.token_bytes
        whole = strides[0] >= page_size * size and (page_size == 1 or strides[1] == size)
        if len(data.shape) < 3 or not whole:
            raise ValueError(
                f"{data.name} keeps its scales at the end of each page, so it must be "
                f"(pages, page_size, {size}) with each page in one piece, "
                f"not {tuple(data.shape)} with strides {data.strides}"
            )
        if page_size % ((tile := cache_format.sections[0].tile) or 1):
            raise shape_error(data, f"(pages, a multiple of {tile}, {size}), as it is tiled")
        scale_start = page_size * cache_format.row_bytes
        scale_strides = strides[0], cache_format.scale_bytes
        strides = strides[0], cache_format.row_bytes

    aligned = math.gcd(data.misalignment, *strides) % 16 == 0
    scales_aligned = place != "cache" and (scales or data).misalignment == 0
    reach = max(pages * page + page_size * token for page, token in (strides, scale_strides))
    places = page_size, strides, scale_strides, scale_start
    return CacheLayout(cache_format, *places, aligned, scales_aligned, reach < 2**31), slots


def without_pages(layout: CacheLayout) -> CacheLayout:
    """For calls that name slots. If those are evenly spaced, the page size does not matter.

    So a cache that is one growing page has one layout, and needs one kernel.
    """
    (page, token), (scale_page, scale_token) = layout.strides, layout.scale_strides
    size = layout.page_size
    if size == 1 or (page, scale_page) != (size * token, size * scale_token):
        return layout
    return layout._replace(
        page_size=1, strides=(token, token), scale_strides=(scale_token, scale_token)
    )


def byte_views(
    layout: CacheLayout, data: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each token's row, and its own scales if it has any, as (pages, page_size, bytes)."""
    cache_format = layout.format
    pages = math.prod(data.shape[:-1]) // layout.page_size

    def view(tensor: torch.Tensor, size: int, strides: tuple[int, int], start: int) -> torch.Tensor:
        tensor = tensor.detach().view(torch.uint8)
        shape = pages, layout.page_size, size
        return tensor.as_strided(shape, (*strides, 1), tensor.storage_offset() + start)

    rows = view(data, cache_format.row_bytes, layout.strides, 0)
    if cache_format.scale_place in (None, "cache"):
        return rows, None
    size = cache_format.scale_bytes or cache_format.row_bytes
    return rows, view(
        data if scales is None else scales, size, layout.scale_strides, layout.scale_start
    )


def locate_rows(
    layout: CacheLayout, rows: torch.Tensor, pages: torch.Tensor, offsets: torch.Tensor
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """A view of the rows of `byte_views`, and an index into it that gives these tokens' bytes.

    If the format is tiled, `rows` are not its tokens, and each token comes as (runs, bytes).
    """
    tile = layout.format.sections[0].tile
    if not tile:
        return rows, (pages, offsets)
    tiles = rows.view(len(rows), layout.page_size // tile, rows.shape[2] // tile, tile, tile)
    return tiles.transpose(2, 3), (pages, offsets // tile, offsets % tile)
