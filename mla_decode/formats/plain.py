"""Caches that hold each key as a row of one type: bf16, fp16, or fp8 under a single scale."""

from dataclasses import dataclass

import torch

from .base import BITS, GEOMETRIES, CacheFormat, CacheParts, Section

FP8_NAMES = {torch.float8_e4m3fn: "fp8", torch.float8_e4m3fnuz: "fp8_fnuz"}


@dataclass(frozen=True, eq=False)
class DenseCache:
    """A bf16 or fp16 cache.

    In every format `data` is (slots, width) or (pages, page_size, width), or has a KV head of size
    1 before the width. Only its last stride must be 1. Here the width is 576, 512, 320, 288 or 160.
    """

    data: torch.Tensor

    def _parts(self) -> CacheParts:
        return tuple.__new__(CacheParts, ("dense", self.data, None, None))  # quicker than the class


@dataclass(frozen=True, eq=False)
class Fp8Cache:
    """An e4m3 cache, shaped like a `DenseCache`, to be multiplied by one `scale`.

    `scale` is a number, or one fp32 element on the device. uint8 `data` is read as `dtype`, which
    is by default the device's own: e4m3fnuz on MI300, e4m3fn elsewhere.
    """

    data: torch.Tensor
    scale: torch.Tensor | float
    dtype: torch.dtype | None = None

    def _parts(self) -> CacheParts:
        if self.dtype is not None and self.dtype not in FP8_NAMES:
            raise TypeError(f"dtype must be {' or '.join(map(str, FP8_NAMES))}, not {self.dtype}")
        kind = "e4m3" if self.dtype is None else FP8_NAMES[self.dtype]
        if isinstance(self.scale, torch.Tensor):
            return tuple.__new__(CacheParts, (kind, self.data, self.scale, None))
        return tuple.__new__(CacheParts, (kind, self.data, None, self.scale))


def _plain_format(name: str, dtype: torch.dtype, encoding: str, width: int) -> CacheFormat:
    (latent, rope), size = GEOMETRIES[width], BITS[encoding] // 8
    both = Section(latent, 0, encoding), Section(rope, latent * size, encoding)
    sections = both if rope else both[:1]
    if size == 1:
        return CacheFormat(name, "e4m3", (dtype, torch.uint8), sections, latent, width, "cache")
    return CacheFormat(name, "dense", (dtype,), sections, latent, width * size)


PLAIN_FORMATS = tuple(
    _plain_format(*element, width)
    for element in (
        ("bf16", torch.bfloat16, "bf16"),
        ("fp16", torch.float16, "fp16"),
        ("fp8", torch.float8_e4m3fn, "e4m3"),
        ("fp8_fnuz", torch.float8_e4m3fnuz, "e4m3fnuz"),
    )
    for width in GEOMETRIES
)
