"""From a cache's bytes to its values, in PyTorch, by the format's description."""

import torch

from .base import BITS, CacheFormat, Section

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
TORCH_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e8m0": torch.float8_e8m0fnu,
}


def byte_span(offset: int, count: int, encoding: str) -> slice:
    return slice(offset, offset + count * BITS[encoding] // 8)


def _decode_numbers(rows: torch.Tensor, offset: int, count: int, encoding: str) -> torch.Tensor:
    codes = rows[..., byte_span(offset, count, encoding)]
    if encoding != "e2m1":
        return codes.view(TORCH_DTYPES[encoding]).to(torch.float32, copy=True)
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=rows.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # (256, 2): low nibble, high nibble
    return pairs.index_select(0, codes.flatten().int()).view(*codes.shape[:-1], count)


def decode_scales(section: Section, scale_rows: torch.Tensor) -> torch.Tensor:
    """(..., blocks) fp32."""
    count = section.width // section.block * section.scale_copies
    assert section.scale_encoding is not None
    scales = _decode_numbers(scale_rows, section.scale_offset, count, section.scale_encoding)
    scales = scales[..., :: section.scale_copies]
    return scales.unflatten(-1, (section.scale_interleave, -1)).mT.flatten(-2)


def _decode_section(
    section: Section, rows: torch.Tensor, scale_rows: torch.Tensor | None
) -> torch.Tensor:
    values = _decode_numbers(rows, section.offset, section.width, section.encoding)
    if section.scale_encoding is not None and scale_rows is not None:
        blocks = values.unflatten(-1, (section.width // section.block, section.block))
        blocks.mul_(decode_scales(section, scale_rows)[..., None])
    return values


def decode_rows(
    cache_format: CacheFormat,
    rows: torch.Tensor,
    scale_rows: torch.Tensor | None,
    scale: torch.Tensor | float | None,
) -> torch.Tensor:
    """Rows of `byte_views` as fp32 keys. `scale` is the whole cache's, if its format has one."""
    keys = torch.cat([_decode_section(s, rows, scale_rows) for s in cache_format.sections], -1)
    if cache_format.scale_place == "cache" and scale is not None:
        keys *= scale.detach().reshape(()) if isinstance(scale, torch.Tensor) else scale
    return keys
