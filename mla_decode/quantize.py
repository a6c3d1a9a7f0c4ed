"""From values to a cache's bytes, in PyTorch."""

import itertools

import torch

from .formats import (
    FP8_DTYPES,
    KEY_WIDTH,
    MXFP4_BLOCK,
    MXFP4_PADDED_SCALES,
    MXFP4_SCALES,
    Fp8Cache,
    Mxfp4Cache,
)
from .forms import form_of, require_form, require_shape
from .hardware import hardware_of
from .widen import E2M1_MAGNITUDES

VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ROWS_AT_ONCE = 2**15  # bounds the fp32 temporaries


def _rows_of(values: torch.Tensor) -> torch.Tensor:
    form = form_of("values", values)
    require_form(form, VALUE_DTYPES, form.device)
    require_shape(form, len(form.shape) > 1 and form.shape[-1] == KEY_WIDTH, f"(..., {KEY_WIDTH})")
    return values.detach().reshape(-1, KEY_WIDTH)


def fp8_bytes(rows: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return (rows.float() / scale.reshape(1)).clamp_(-largest, largest).to(dtype).view(torch.uint8)


def mxfp4_bytes(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(n, 576) values as (n, 288) packed codes and (n, 18) scales."""
    blocks = rows.float().unflatten(1, (MXFP4_SCALES, MXFP4_BLOCK))
    largest = blocks.abs().amax(2, keepdim=True)
    finite = largest.isfinite()
    # The largest value lands in [3.5, 7): the addition carries from a significand of 1.75.
    exponent = (((largest.view(torch.int32) + 0x200000) >> 23) - 2).clamp_(0, 253)
    magnitudes = blocks.abs() * ((254 - exponent) << 23).view(torch.float32)
    codes = blocks.signbit().to(torch.uint8) * 8
    for below, (low, high) in enumerate(itertools.pairwise(E2M1_MAGNITUDES)):
        middle = (low + high) / 2
        codes += magnitudes >= middle if below % 2 else magnitudes > middle  # ties go to even
    codes = (codes * finite).flatten(1)
    scales = exponent.where(finite, 255).squeeze(2).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales


def quantize_fp8(
    values: torch.Tensor, *, scale: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> Fp8Cache:
    """Round (..., 576) values to fp8, to nearest, saturating.

    The default `scale` maps the largest finite magnitude to fp8's largest. The default `dtype` is
    the device's own: e4m3fnuz on MI300, e4m3fn elsewhere.
    """
    rows = _rows_of(values)
    dtype = hardware_of(values.device).fp8_dtype if dtype is None else dtype
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype must be {FP8_DTYPES[0]} or {FP8_DTYPES[1]}, not {dtype}")
    parts = rows.split(_ROWS_AT_ONCE)
    if scale is None:
        scale = rows.new_full((1,), 1e-30, dtype=torch.float32)  # so that zeros divide by something
        for part in parts if len(rows) else ():
            scale = scale.maximum(part.abs().nan_to_num_(0, 0).amax().float())
        scale = scale / torch.finfo(dtype).max
    form = form_of("scale", scale)
    require_form(form, (torch.float32,), values.device)
    require_shape(form, scale.numel() == 1, "(1,)")
    data = torch.cat([fp8_bytes(part, scale, dtype) for part in parts])
    return Fp8Cache(data.view(dtype).view(values.shape), scale)


def quantize_mxfp4(values: torch.Tensor, *, padded: bool = False) -> Mxfp4Cache:
    """Round (..., 576) values to MXFP4, to nearest even. A block with NaN or inf becomes NaN.

    Both tensors are uint8, and the scales are (slots, 18). With `padded` they come as the
    leaderboard gives them: in torch's fp4 and E8M0 dtypes, with scales in 24 columns and a multiple
    of 256 rows.
    """
    parts = [mxfp4_bytes(part) for part in _rows_of(values).split(_ROWS_AT_ONCE)]
    data = torch.cat([codes for codes, _ in parts]).view(*values.shape[:-1], KEY_WIDTH // 2)
    scales = torch.cat([scales for _, scales in parts])
    if not padded:
        return Mxfp4Cache(data, scales)
    padding = (0, MXFP4_PADDED_SCALES - MXFP4_SCALES, 0, -len(scales) % 256)
    scales = torch.nn.functional.pad(scales, padding)
    return Mxfp4Cache(data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu))
