"""The loop takes a key in *panels*: runs of columns that each have their own products.

A dense cache's panels are its latent part and its RoPE part. A packed cache's are narrower, so that
none needs padding to a power of two, and none has more than one of V3.2's scales.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...formats.base import BITS
from ..triton_compat import Constants
from .tilings import PACKED_PLACES


class Panel(NamedTuple):
    """`C` in the portable kernel. The first six fields are as in a `Section`."""

    width: int
    offset: int
    encoding: str
    scale_encoding: str | None
    block: int
    scale_offset: int
    column: int  # the first, within the latent part or the RoPE part
    is_rope: bool
    is_packed: bool


@triton.constexpr_function
def is_packed(cache: tl.constexpr) -> bool:
    return cache is not None and cache.plain.scale_place in PACKED_PLACES


@triton.constexpr_function
def _panels(cache: tl.constexpr, spec: tl.constexpr) -> list[Panel]:
    """A call's two caches are cut alike, as they share the accumulators."""
    widest = 128 if is_packed(spec.kv) or is_packed(spec.extra) else 512
    latent, rope, panels = cache.plain.latent, cache.plain.rope, []
    for section in filter(None, (latent, rope)):
        width, offset, encoding, scale_encoding, block, scale_offset = section[:6]
        for column in range(0, width, widest):
            scales = column // block * BITS[scale_encoding] // 8 if block else 0
            panels += [Panel(
                min(widest, width - column), offset + column * BITS[encoding] // 8, encoding,
                scale_encoding, block, scale_offset + scales, column, section is rope,
                is_packed(cache),
            )]  # fmt: skip
    return panels


@triton.constexpr_function
def panel(at: int, cache: tl.constexpr, spec: tl.constexpr) -> Constants:
    return Constants(_panels(cache, spec)[at])


@triton.constexpr_function
def count_key_panels(spec: tl.constexpr) -> int:
    return len(_panels(spec.kv, spec))


@triton.constexpr_function
def count_value_panels(spec: tl.constexpr) -> int:
    """They are the first of the key's. Only V4's values take in the RoPE part."""
    takes_rope = spec.plain.kv.latent.width < spec.plain.value_width
    return sum(takes_rope or not each.is_rope for each in _panels(spec.kv, spec))
