"""The caches of DeepSeek's sparse models, which hold codes and scales in one tensor of bytes."""

from dataclasses import dataclass

import torch

from .base import CacheFormat, CacheParts, Section


@dataclass(frozen=True, eq=False)
class PackedCache:
    """A cache as vLLM, SGLang and FlashMLA hold it. docs/cache-formats.md gives every byte.

    `data` is uint8, int8 or e4m3fn, and shaped like a `DenseCache`. Its width follows `layout`:
    656 for "v3.2", 528 for "v3.2-no-rope", 584 for "v4", 528 for "v4.1-fp8" and 288 for
    "v4.1-fp4". A "v4" cache keeps scales at the end of each page, so it must come in whole
    pages. A slice within them, such as `data[:, :32]`, looks like a pool of smaller pages with gaps
    between them, and is read as one.
    """

    data: torch.Tensor
    layout: str

    def _parts(self) -> CacheParts:
        return CacheParts(packed_format(self.layout).kind, self.data)


def _packed(
    name: str, row_bytes: int, *sections: Section, scale_bytes_in_page: int = 0
) -> CacheFormat:
    dtypes = torch.uint8, torch.int8, torch.float8_e4m3fn
    place = "page" if scale_bytes_in_page else "row"
    return CacheFormat(name, name, dtypes, sections, 512, row_bytes, place, scale_bytes_in_page)


_V32_LATENT = Section(512, 0, "e4m3", "fp32", block=128, scale_offset=512)
_V4_LATENT = Section(448, 0, "e4m3", "e8m0", block=64)

PACKED_FORMATS = (
    _packed("v3.2", 656, _V32_LATENT, Section(64, 528, "bf16")),
    _packed("v3.2-no-rope", 528, _V32_LATENT),
    _packed("v4", 576, _V4_LATENT, Section(64, 448, "bf16"), scale_bytes_in_page=8),
    _packed("v4.1-fp8", 528, Section(512, 0, "e4m3", "e8m0", block=32, scale_offset=512)),
    _packed("v4.1-fp4", 288, Section(512, 0, "e2m1", "e4m3", block=16, scale_offset=256)),
)
_BY_LAYOUT = {cache_format.name: cache_format for cache_format in PACKED_FORMATS}


def packed_format(layout: str) -> CacheFormat:
    if not isinstance(layout, str) or layout not in _BY_LAYOUT:
        raise ValueError(f"layout must be one of {tuple(_BY_LAYOUT)}, not {layout!r}")
    return _BY_LAYOUT[layout]
