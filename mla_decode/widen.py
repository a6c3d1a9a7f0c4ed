"""From a cache's bytes to its values, in PyTorch."""

import torch

from .formats import KEY_WIDTH, MXFP4_BLOCK, Cache, describe_cache, paged_views, unpack_cache
from .forms import form_of

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def widen_rows(kv_format: str, rows: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """Rows of `paged_views` as (..., 576) fp32. For MXFP4, `scales` has the matching rows."""
    if scales is None:
        return rows.float()
    if kv_format != "mxfp4":
        dtype = torch.float8_e4m3fn if kv_format == "fp8" else torch.float8_e4m3fnuz
        return rows.view(dtype).float().mul_(scales.reshape(()))
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=rows.device)
    codes = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(codes, codes).flip(1)  # (256, 2): low nibble, high nibble
    blocks = pairs.index_select(0, rows.flatten().int()).view(*scales.shape, MXFP4_BLOCK)
    return blocks.mul_(scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


def dequantize(cache: Cache) -> torch.Tensor:
    """The values that `cache` stands for, in fp32, shaped like its data but 576 wide."""
    kind, data, scales = unpack_cache(cache)
    scale_form = None if scales is None else form_of("cache scale", scales)
    layout = describe_cache(kind, form_of("cache data", data), scale_form, data.device)
    values = widen_rows(layout.kv_format, *paged_views(layout, data, scales))
    return values.reshape(*data.shape[:-1], KEY_WIDTH)
