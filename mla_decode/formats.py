"""The three cache formats, and how a cache's tokens lie in memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .forms import MOST_ITEMS, Form, require_form, require_shape

KEY_WIDTH = 576  # 512 latent values, then 64 for RoPE
VALUE_WIDTH = 512
MXFP4_BLOCK = 32  # values that share a scale
MXFP4_SCALES = KEY_WIDTH // MXFP4_BLOCK
MXFP4_PADDED_SCALES = 24

FORMAT_OF_DTYPE = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8_fnuz",
    torch.float4_e2m1fn_x2: "mxfp4",
    torch.uint8: "mxfp4",
}
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_DTYPES_OF_KIND = {
    "dense": (torch.bfloat16, torch.float16),
    "fp8": FP8_DTYPES,
    "mxfp4": (torch.float4_e2m1fn_x2, torch.uint8),
}


@dataclass(frozen=True, eq=False)
class DenseCache:
    """A bf16 or fp16 cache.

    In every format `data` is (slots, width) or (pages, page_size, width), or has a KV head of size
    1 before the width. Here the width is 576. Only the last stride must be 1.
    """

    data: torch.Tensor


@dataclass(frozen=True, eq=False)
class Fp8Cache:
    """An e4m3fn or e4m3fnuz cache of width 576, to be multiplied by one fp32 `scale`."""

    data: torch.Tensor
    scale: torch.Tensor


@dataclass(frozen=True, eq=False)
class Mxfp4Cache:
    """An E2M1 cache of width 288 bytes, the even value in each low nibble.

    `scales` has one E8M0 byte for every 32 values, in 18 columns or padded to 24. It has a row for
    every slot, spare rows allowed, or is shaped like `data`. Either tensor may be uint8.
    """

    data: torch.Tensor
    scales: torch.Tensor


Cache = DenseCache | Fp8Cache | Mxfp4Cache


class CacheLayout(NamedTuple):
    kv_format: str
    pages: int
    page_size: int
    strides: tuple[int, int]  # from page to page and from token to token, in elements
    scale_strides: tuple[int, int]  # the same for MXFP4's scales

    @property
    def slots(self) -> int:
        return self.pages * self.page_size


def unpack_cache(cache: Cache) -> tuple[str, torch.Tensor, torch.Tensor | None]:
    """The cache's kind, data and scales."""
    if isinstance(cache, Fp8Cache):
        return "fp8", cache.data, cache.scale
    if isinstance(cache, DenseCache):
        return "dense", cache.data, None
    if isinstance(cache, Mxfp4Cache):
        return "mxfp4", cache.data, cache.scales
    raise TypeError(
        f"cache must be a DenseCache, Fp8Cache or Mxfp4Cache, not {type(cache).__name__}"
    )


def _paged_strides(form: Form, pages: int, page_size: int) -> tuple[int, int]:
    """The stride of a dimension of size 1 is arbitrary, so it is replaced by a regular one."""
    token = form.strides[1] if len(form.shape) > 2 and page_size > 1 else form.strides[0]
    if pages * page_size <= 1:
        token = form.shape[-1]
    return (form.strides[0] if len(form.shape) > 2 and pages > 1 else page_size * token), token


def describe_cache(kind: str, data: Form, scales: Form | None, device: torch.device) -> CacheLayout:
    require_form(data, _DTYPES_OF_KIND[kind], device)
    width = KEY_WIDTH // 2 if kind == "mxfp4" else KEY_WIDTH
    rank = len(data.shape)
    require_shape(
        data,
        rank >= 2
        and data.shape[-1] == width
        and data.shape[2:-1] in ((), (1,))
        and data.shape[1] > 0,
        f"(slots, {width}), (pages, page_size, {width}) or (pages, page_size, 1, {width})",
    )
    pages, page_size = data.shape[0], data.shape[1] if rank > 2 else 1
    slots = pages * page_size
    if slots > MOST_ITEMS:
        raise ValueError(f"{data.name} has {slots} slots, over the limit of {MOST_ITEMS}")

    scale_strides = (0, 0)
    if scales is None:
        if kind != "dense":
            raise TypeError(f"cache of format {kind} must have a tensor as its scale, not None")
    elif kind == "fp8":
        require_form(scales, (torch.float32,), device)
        require_shape(scales, all(size == 1 for size in scales.shape), "(1,)")
    else:
        require_form(scales, (torch.float8_e8m0fnu, torch.uint8), device)
        flat = len(scales.shape) == 2
        require_shape(
            scales,
            (flat or scales.shape[:-1] == data.shape[:-1])
            and scales.shape[-1] in (MXFP4_SCALES, MXFP4_PADDED_SCALES),
            f"(rows, 18 or 24), or begin with {tuple(data.shape[:-1])} as the data does",
        )
        if flat and scales.shape[0] < slots:
            raise ValueError(f"{scales.name} has {scales.shape[0]} rows, too few for {slots} slots")
        scale_strides = _paged_strides(scales, pages, page_size)
    strides = _paged_strides(data, pages, page_size)
    if kind == "mxfp4" and not (data.aligned and strides[0] % 4 == strides[1] % 4 == 0):
        raise ValueError(
            f"{data.name} must start on a multiple of 16 bytes, with strides that are "
            f"multiples of 4, but has strides {data.strides}"
        )
    return CacheLayout(FORMAT_OF_DTYPE[data.dtype], pages, page_size, strides, scale_strides)


def paged_views(
    layout: CacheLayout, data: torch.Tensor, scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data, and MXFP4's scales, as (pages, page_size, width). 8-bit types become uint8."""

    def view(tensor: torch.Tensor, width: int, strides: tuple[int, int]) -> torch.Tensor:
        tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return tensor.as_strided((layout.pages, layout.page_size, width), (*strides, 1))

    if scales is not None and layout.kv_format == "mxfp4":
        scales = view(scales, MXFP4_SCALES, layout.scale_strides)
    return view(data, data.shape[-1], layout.strides), scales
