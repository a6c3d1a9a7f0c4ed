"""The caches of sparse models, which hold codes and scales in one tensor of bytes."""

from dataclasses import dataclass, replace

import torch

from .base import CacheFormat, CacheParts, Section


@dataclass(frozen=True, eq=False)
class PackedCache:
    """A cache as vLLM, SGLang and FlashMLA hold it. docs/cache-formats.md gives every byte.

    `data` is bytes, shaped like a `DenseCache`. Its width follows `layout`: 656 for "v3.2", 528 for
    "v3.2-no-rope", 584 for "v4", 528 for "v4.1-fp8", 288 for "v4.1-fp4", 272 for "mxfp4-no-rope"
    and 400 for "mxfp4-bf16-rope". A "v4" cache keeps scales at the end of each page, so it must
    come in whole pages. A slice within them, such as `data[:, :32]`, looks like a pool of smaller
    pages with gaps between them, and is read as one.

    `dtype` says whether fp8 codes are e4m3fn or e4m3fnuz. So does `data`, if it has either type.
    Otherwise they are read as e4m3fn, with a warning on MI300, where the engines hold both kinds.
    """

    data: torch.Tensor
    layout: str
    dtype: torch.dtype | None = None

    def _parts(self) -> CacheParts:
        cache_format = packed_format(self.layout, self.dtype)
        return CacheParts(cache_format.kind if self.dtype is None else cache_format.name, self.data)


def _packed(
    name: str, row_bytes: int, *sections: Section, scale_bytes_in_page: int = 0
) -> CacheFormat:
    dtypes = torch.uint8, torch.int8, torch.float8_e4m3fn
    place = "page" if scale_bytes_in_page else "row"
    kind = f"{name} bytes"
    return CacheFormat(name, kind, dtypes, sections, 512, row_bytes, place, scale_bytes_in_page)


def _with_fnuz_codes(usual: CacheFormat) -> CacheFormat:
    latent, *rope = usual.sections
    return replace(
        usual,
        name=f"{usual.name}-fnuz",
        dtypes=(torch.uint8, torch.int8, torch.float8_e4m3fnuz),
        sections=(latent._replace(encoding="e4m3fnuz"), *rope),
    )


_V32_LATENT = Section(512, 0, "e4m3", "fp32", block=128, scale_offset=512)
_V4_LATENT = Section(448, 0, "e4m3", "e8m0", block=64)
_MXFP4_LATENT = Section(512, 0, "e2m1", "e8m0", block=32, scale_offset=256)

_USUAL_FORMATS = (
    _packed("v3.2", 656, _V32_LATENT, Section(64, 528, "bf16")),
    _packed("v3.2-no-rope", 528, _V32_LATENT),
    _packed("v4", 576, _V4_LATENT, Section(64, 448, "bf16"), scale_bytes_in_page=8),
    _packed("v4.1-fp8", 528, Section(512, 0, "e4m3", "e8m0", block=32, scale_offset=512)),
    _packed("v4.1-fp4", 288, Section(512, 0, "e2m1", "e4m3", block=16, scale_offset=256)),
    _packed("mxfp4-no-rope", 272, _MXFP4_LATENT),
    _packed("mxfp4-bf16-rope", 400, _MXFP4_LATENT, Section(64, 272, "bf16")),
)
_BY_LAYOUT = {usual.name: usual for usual in _USUAL_FORMATS}
_FNUZ_BY_LAYOUT = {
    usual.name: _with_fnuz_codes(usual)
    for usual in _USUAL_FORMATS
    if usual.sections[0].encoding == "e4m3"
}
PACKED_FORMATS = (*_USUAL_FORMATS, *_FNUZ_BY_LAYOUT.values())


def packed_format(layout: str, dtype: torch.dtype | None = None) -> CacheFormat:
    if not isinstance(layout, str) or layout not in _BY_LAYOUT:
        raise ValueError(f"layout must be one of {tuple(_BY_LAYOUT)}, not {layout!r}")
    if dtype in (None, torch.float8_e4m3fn):
        return _BY_LAYOUT[layout]
    if dtype != torch.float8_e4m3fnuz:
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e4m3fnuz, not {dtype}")
    if layout not in _FNUZ_BY_LAYOUT:
        raise ValueError(f"dtype cannot be {dtype} with layout {layout!r}, which has 4-bit codes")
    return _FNUZ_BY_LAYOUT[layout]


def layout_and_dtype(cache_format: CacheFormat) -> tuple[str, torch.dtype]:
    """The arguments for which `packed_format` gives this format."""
    return cache_format.name.removesuffix("-fnuz"), cache_format.dtypes[-1]
