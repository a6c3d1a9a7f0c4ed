"""Every cache type and format, and which of them a tensor holds."""

import warnings

import torch

from ..core.device import describe_device
from ..core.tensor_meta import TensorMeta, require_meta, shape_error
from .base import CacheFormat, CacheParts
from .index import INDEX_FORMATS
from .mxfp4 import MXFP4, Mxfp4Cache
from .packed import PACKED_FORMATS, PackedCache
from .plain import PLAIN_FORMATS, DenseCache, Fp8Cache

Cache = DenseCache | Fp8Cache | Mxfp4Cache | PackedCache
_CACHE_TYPES = DenseCache, Fp8Cache, Mxfp4Cache, PackedCache
FORMATS = (*PLAIN_FORMATS, MXFP4, *PACKED_FORMATS)  # those that can be attended to


def cache_parts(name: str, cache: Cache) -> CacheParts:
    if not isinstance(cache, _CACHE_TYPES):
        raise TypeError(
            f"{name} must be a DenseCache, Fp8Cache, Mxfp4Cache or PackedCache, "
            f"not {type(cache).__name__}"
        )
    return cache._parts()


def format_named(name: str, key_width: int | None = None) -> CacheFormat:
    """Without `key_width`, the format's usual one."""
    for cache_format in FORMATS:
        if cache_format.name == name and key_width in (None, cache_format.key_width):
            return cache_format
    raise ValueError(f"there is no format {name!r}" + f" of width {key_width}" * bool(key_width))


def identify_format(kind: str, data: TensorMeta, device: torch.device) -> CacheFormat:
    formats = [f for f in (*FORMATS, *INDEX_FORMATS) if kind in (f.kind, f.name)]
    require_meta(data, tuple(dict.fromkeys(d for f in formats for d in f.dtypes)), device)
    formats = [f for f in formats if data.dtype in f.dtypes]
    shape = data.shape
    found = [f for f in formats if len(shape) > 1 and shape[-1] == f.data_width]
    if not found or shape[2:-1] not in ((), (1,)) or shape[1] == 0:
        widths = " or ".join(dict.fromkeys(str(f.data_width) for f in formats))
        shapes = "(slots, width), (pages, page_size, width) or (pages, page_size, 1, width)"
        raise shape_error(data, f"{shapes}, where the width of {formats[0].name} is {widths}")
    # Only bytes of fp8 leave a choice. Plain codes are the device's own, and packed ones e4m3fn.
    own = describe_device(device).fp8_dtype
    chosen = max(found, key=lambda f: f.dtypes[0] == own)
    if len(found) > 1 and own not in chosen.dtypes:
        warnings.warn(
            f"{data.name} is read as {chosen.name} with e4m3fn codes, but on this GPU the engines "
            "also write e4m3fnuz, which would be misread. Say which it holds: give PackedCache a "
            f"dtype, or view the tensor as torch.float8_e4m3fn or {own}",
            stacklevel=2,
        )
    return chosen
