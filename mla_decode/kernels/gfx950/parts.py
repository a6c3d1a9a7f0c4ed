"""A format's sections, cut into the *parts* that the kernel loads and multiplies one by one.

Each part has its own buffer in LDS, and its own accumulator if it belongs to the value. A part's
width is a power of two, so V4's 448 fp8 columns make three parts. The scales' encoding says where
they are applied:

| Scales | Applied |
|---|---|
| E8M0 | by the instruction that widens the codes |
| e4m3 | to the widened codes, in fp32. With E2M1 codes, bf16 holds the product exactly. |
| fp32 | to the scores and the weights, as bf16 could not hold the keys. Each block is a part. |
"""

from typing import Any, NamedTuple

import triton

from ...formats.base import BITS
from ..triton_compat import Constants


class Part(NamedTuple):
    """`P` in the kernel."""

    width: int
    column: int  # its first, in the key
    offset: int  # bytes into the token's row
    encoding: str
    bits: int  # of a code
    scale_encoding: str | None
    block: int  # values that share a scale, or 0
    first_scale: int  # among the token's scales
    scales_in_lds: bool
    scales_codes: bool  # whether its codes are scaled as they are widened
    # The adjacent columns that a lane reads from LDS, under one scale. They fill 16 bytes at most:
    # LLVM would split a longer read, forget what it may overlap, and wait for every tile before it.
    key_run: int
    value_run: int


@triton.constexpr_function
def _cut_sections(cache: Any) -> list[Part]:
    parts, column = [], 0
    for section in filter(None, (cache.plain.latent, cache.plain.rope)):
        bits, block, encoding = BITS[section.encoding], section.block, section.scale_encoding
        start, scales_codes = 0, encoding in ("e8m0", "e4m3")
        while start < section.width:
            width = block if encoding == "fp32" else 1 << (section.width - start).bit_length() - 1
            first_scale = section.scale_offset - cache.plain.latent.scale_offset
            run = min(128 // bits, block or width)
            part = Part(
                width=width,
                column=column + start,
                offset=section.offset + start * bits // 8,
                encoding=section.encoding,
                bits=bits,
                scale_encoding=encoding,
                block=block,
                first_scale=first_scale + start // block if block else 0,
                scales_in_lds=scale_bytes_in_lds(cache) > 0,
                scales_codes=scales_codes,
                key_run=min(run, width // 4),
                value_run=min(run, width // 16),
            )
            parts.append(part)
            start += width
        column += section.width
    return parts


@triton.constexpr_function
def count_parts(cache: Any, width: int = 2**30) -> int:
    """The parts of a key of this `CacheSpec`, or those of its first `width` columns."""
    return sum(part.column < width for part in _cut_sections(cache))


@triton.constexpr_function
def part_at(cache: Any, index: int) -> Constants:
    return Constants(_cut_sections(cache)[index])


@triton.constexpr_function
def scale_bytes_in_lds(cache: Any) -> int:
    """For each token, rounded up to a power of two. Only a packed cache has any."""
    latent = cache.plain.latent
    if cache.plain.scale_place not in ("row", "page"):
        return 0
    return triton.next_power_of_2(latent.width // latent.block * BITS[latent.scale_encoding] // 8)
