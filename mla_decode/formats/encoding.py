"""From values to a cache's bytes, in PyTorch, by the format's description."""

import itertools

import torch

from .base import CacheFormat, Section
from .decoding import E2M1_MAGNITUDES, TORCH_DTYPES, byte_span

VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _encode_numbers(values: torch.Tensor, encoding: str) -> torch.Tensor:
    """fp32 to bytes, to nearest even. Codes of 8 bits or fewer saturate."""
    if encoding != "e2m1":
        dtype = TORCH_DTYPES[encoding]
        if encoding in ("e4m3", "e4m3fnuz"):
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return values.to(dtype).contiguous().view(torch.uint8)
    codes, magnitudes = values.signbit().to(torch.uint8) * 8, values.abs()
    for below, (low, high) in enumerate(itertools.pairwise(E2M1_MAGNITUDES)):
        middle = (low + high) / 2
        codes += magnitudes >= middle if below % 2 else magnitudes > middle
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _choose_scales(largest: torch.Tensor, section: Section) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale, and the scales' bytes. A block that is not finite gets NaN."""
    finite, bits = largest.isfinite(), largest.view(torch.int32)
    match section.encoding, section.scale_encoding:
        case "e2m1", "e4m3":  # the largest value lands near 6
            sixth = largest / largest.new_full((), 6)  # a GPU would multiply by a number's inverse
            stored = _encode_numbers(sixth.clamp_(min=2**-9), "e4m3").where(finite, 0x7F)
            return stored.view(torch.float8_e4m3fn).float(), stored
        case "e2m1", "e8m0" if section.clips:  # in [3.5, 7): the addition carries from 1.75 on
            exponents = (((bits + 0x200000) >> 23) - 2).clamp_(0, 253)
        case "e2m1", "e8m0":  # in (3, 6]
            exponents = (((bits + 0x3FFFFF) >> 23) - 2).clamp_(1, 253)
        case "e4m3", "e8m0" | "fp32":  # in (224, 448], by a power of two that every reader takes
            exponents = (((bits + 0x1FFFFF) >> 23) - 8).clamp_(1, 253)
        case "e4m3fnuz", "e8m0" | "fp32":  # in (112, 224]
            exponents = (((bits + 0x1FFFFF) >> 23) - 7).clamp_(1, 253)
        case _:
            raise ValueError(f"there is no rule for choosing the scales of {section}")
    stored = exponents.where(finite, 255).to(torch.uint8)
    scales = stored.view(torch.float8_e8m0fnu).float()
    if section.scale_encoding == "fp32":
        stored = (exponents << 23).where(finite, 0x7FC00000).view(torch.uint8)
    return scales, stored


def encode_rows(
    cache_format: CacheFormat,
    keys: torch.Tensor,
    scale: torch.Tensor | float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """(n, key width) keys as the rows of `byte_views`. `scale` is as for `decode_rows`."""
    keys = keys.float()
    if cache_format.scale_place == "cache" and scale is not None:
        keys = keys / torch.as_tensor(scale, dtype=torch.float32, device=keys.device).reshape(1)
    rows = keys.new_zeros((len(keys), cache_format.row_bytes), dtype=torch.uint8)
    scale_rows = rows
    if cache_format.scale_bytes:
        scale_rows = rows.new_zeros((len(keys), cache_format.scale_bytes))
    sections = cache_format.sections
    for section, values in zip(sections, keys.split([s.width for s in sections], 1), strict=True):
        if section.scale_encoding is not None:
            blocks = values.unflatten(1, (section.width // section.block, section.block))
            scales, stored = _choose_scales(blocks.abs().amax(2), section)
            stored = stored.repeat_interleave(section.scale_copies, 1)
            scale_rows[:, section.scale_offset :][:, : stored.shape[1]] = stored
            scales = scales[..., None]
            values = (blocks / scales).masked_fill_(scales.isnan(), 0).flatten(1)
        codes = _encode_numbers(values, section.encoding)
        rows[:, byte_span(section.offset, section.width, section.encoding)] = codes
    return rows, scale_rows
