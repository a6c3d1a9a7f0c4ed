"""The quantizers, and `dequantize`."""

import math
import warnings
from typing import Any

import torch

from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..core.scalars import finite_number
from ..core.tensor_meta import meta_of, require_meta, require_tensor, shape_error
from ..formats.base import GEOMETRIES
from ..formats.catalog import FORMATS, Cache, cache_parts, format_named
from ..formats.decoding import decode_rows
from ..formats.encoding import VALUE_DTYPES
from ..formats.layout import byte_views, describe_cache
from ..formats.mxfp4 import MXFP4, Mxfp4Cache
from ..formats.packed import PackedCache, layout_and_dtype, packed_format
from ..formats.plain import Fp8Cache
from .writing import write_cache

_ROWS_AT_ONCE = 2**15  # bounds the temporaries


def rows_of(values: torch.Tensor, widths: tuple[int, ...]) -> torch.Tensor:
    meta = meta_of("values", values)
    require_meta(meta, VALUE_DTYPES, meta.device)
    if len(meta.shape) < 2 or meta.shape[-1] not in widths:
        raise shape_error(meta, f"(..., {' or '.join(map(str, widths))})")
    return values.detach().reshape(-1, values.shape[-1])


def _fill(cache: Cache, rows: torch.Tensor) -> None:
    write_cache(cache, rows, torch.arange(len(rows), device=rows.device), backend="torch")


def _largest_finite(rows: torch.Tensor) -> torch.Tensor:
    largest = rows.new_zeros(1, dtype=torch.float32)
    for part in rows.split(_ROWS_AT_ONCE) if len(rows) else ():
        largest = largest.maximum(part.abs().nan_to_num_(0, 0).amax().float())
    return largest


def _find_scale(written: list[torch.Tensor], rows: torch.Tensor, largest_code: float) -> None:
    largest = _largest_finite(rows).clamp_(min=1e-30)  # so that zeros divide by something
    written[0].copy_(largest / largest_code)


_find_scale_op = graph_op("find_scale", _find_scale)


@torch.compiler.assume_constant_result
def own_fp8(device: torch.device) -> torch.dtype:
    return describe_device(device).fp8_dtype


def quantize_fp8(
    values: torch.Tensor,
    *,
    scale: torch.Tensor | float | None = None,
    dtype: torch.dtype | None = None,
) -> Fp8Cache:
    """Round (..., key width) values to fp8, to nearest, saturating.

    The default `scale` maps the largest finite magnitude to fp8's largest. The default `dtype` is
    the device's own: e4m3fnuz on MI300, e4m3fn elsewhere.
    """
    rows = rows_of(values, tuple(GEOMETRIES))
    dtype = own_fp8(values.device) if dtype is None else dtype
    data = rows.new_empty(rows.shape, dtype=torch.uint8)
    if scale is None:
        scale = rows.new_empty(1, dtype=torch.float32)
        find = _find_scale_op if torch.compiler.is_compiling() else _find_scale
        find([scale], rows, 240.0 if dtype == torch.float8_e4m3fnuz else 448.0)
    _fill(Fp8Cache(data, scale, dtype), rows)
    return Fp8Cache(data.view(values.shape).view(dtype), scale)


def quantize_mxfp4(values: torch.Tensor, *, padded: bool = False) -> Mxfp4Cache:
    """Round (..., 576) values to MXFP4, to nearest even. A block with NaN or inf becomes NaN.

    Both tensors are uint8, and the scales are (slots, 18). With `padded` they come as the
    leaderboard gives them: in torch's fp4 and E8M0 dtypes, with scales in 24 columns and a multiple
    of 256 rows.
    """
    rows = rows_of(values, (MXFP4.key_width,))
    count = rows.shape[0]
    data = rows.new_empty((count, MXFP4.row_bytes), dtype=torch.uint8)
    scales = data.new_zeros(((count + 255) // 256 * 256, 24) if padded else (count, 18))
    _fill(Mxfp4Cache(data, scales), rows)
    data = data.view(*values.shape[:-1], MXFP4.row_bytes)
    if padded:
        return Mxfp4Cache(data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu))
    return Mxfp4Cache(data, scales)


def _warn_beyond_fp4(rows: torch.Tensor) -> None:
    """The scales of "v4.1-fp4" are e4m3, from 2^-9 to 448, and its codes run from 0.5 to 6."""
    largest = _largest_finite(rows).item()
    if largest > 448 * 6 or 0 < largest < 2**-9:
        warnings.warn(
            f"the largest of values is {largest:.3g}, but 'v4.1-fp4' saturates at 2688 and turns "
            "magnitudes up to 2^-11 into zero",
            stacklevel=2,
        )


def _pack(written: list[torch.Tensor], rows: torch.Tensor, name: str, *shape: int) -> None:
    """`written` holds the cache's memory, of which `shape` may leave some as padding."""
    if name == "v4.1-fp4":
        _warn_beyond_fp4(rows)
    data = _without_padding(written[0], shape)
    _fill(PackedCache(data, *layout_and_dtype(format_named(name))), rows)


def _without_padding(pages: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return pages[:, : math.prod(shape[1:])].view(shape)


_pack_op = graph_op("quantize_packed", _pack)


def quantize_packed(
    values: torch.Tensor, layout: str, *, dtype: torch.dtype | None = None
) -> PackedCache:
    """Round values that are shaped like a cache to one of `PackedCache`'s layouts, to nearest even.

    A block with NaN or inf becomes NaN. The data is uint8. Pages of "v4" are padded, as the engines
    pad them, to a multiple of 576 bytes. "v4.1-fp4" has a narrow range, and values that miss it
    bring a warning. `dtype` is that of fp8 codes: e4m3fn by default on every device, or e4m3fnuz.
    """
    dtype = torch.float8_e4m3fn if dtype is None else dtype
    cache_format = packed_format(layout, dtype)
    rows = rows_of(values, (cache_format.key_width,))
    shape = (*values.shape[:-1], cache_format.data_width)
    size, row = math.prod(shape[1:]), cache_format.row_bytes
    pages = rows.new_zeros((shape[0], (size + row - 1) // row * row), dtype=torch.uint8)
    (_pack_op if torch.compiler.is_compiling() else _pack)([pages], rows, cache_format.name, *shape)
    return PackedCache(_without_padding(pages, shape), layout, dtype)


def _dequantize(kind: str, data: torch.Tensor, scale: Any, factor: Any) -> torch.Tensor:
    metas = meta_of("cache data", data), None if scale is None else meta_of("cache scale", scale)
    layout, _ = describe_cache(kind, *metas, factor is not None, data.device)
    whole = scale if factor is None else finite_number("cache scale", factor)
    values = decode_rows(layout.format, *byte_views(layout, data, scale), whole)
    return values.reshape(*data.shape[:-1], layout.format.key_width)


_dequantize_op = graph_op(
    "dequantize", lambda written, *parts: written[0].copy_(_dequantize(*parts))
)
_KEY_WIDTHS = {(kind, f.data_width): f.key_width for f in FORMATS for kind in (f.kind, f.name)}


def dequantize(cache: Cache) -> torch.Tensor:
    """The values that `cache` stands for, in fp32, shaped like its data but as wide as a key."""
    parts = cache_parts("cache", cache)
    if not torch.compiler.is_compiling():
        return _dequantize(*parts)
    *leading, size = require_tensor("cache data", parts.data).shape
    widths = [
        key for (kind, data), key in _KEY_WIDTHS.items() if kind == parts.kind and data == size
    ]
    values = parts.data.new_empty((*leading, sum(widths)), dtype=torch.float32)
    _dequantize_op([values], *parts)
    return values
