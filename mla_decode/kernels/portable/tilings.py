"""The portable kernel's tilings for each family of GPUs. The preferred come first."""

import functools

import torch

from ...core.device import Device
from ...problem.describe import Variant
from ..interface import Tiling

_SMALL = [Tiling(32, 16, 4, 2), Tiling(16, 16, 4, 2)]
_UNSCALED = "bf16", "fp16", "fp8", "fp8_fnuz"
_4_BIT = "mxfp4", "v4.1-fp4", "mxfp4-no-rope", "mxfp4-bf16-rope"


def _nvidia_tilings(kv_format: str, arch: str) -> list[Tiling]:
    """Timed on an H100. Those with more rows spill, but for 32 rows of fp8."""
    if kv_format in _UNSCALED:
        tilings = [Tiling(64, 16, 8, 3), Tiling(32, 16, 4, 3)]
    elif kv_format in _4_BIT:
        tilings = [Tiling(32, 16, 4, 3), Tiling(64, 16, 8, 3)]
        if arch == "sm_90":  # where the first is a little faster, but spills
            tilings.reverse()
    else:
        tilings = [Tiling(32, 16, 8, 2), Tiling(16, 16, 8, 2)]
    return [*tilings, *_SMALL, Tiling(64, 32, 8, 3), Tiling(32, 64, 8, 2)]


def _amd_tilings(kv_format: str, arch: str) -> list[Tiling]:
    """Chosen by their listings. Those with more rows spill."""
    scaled_fp8 = kv_format not in _UNSCALED + _4_BIT
    if arch.startswith("gfx1"):
        return [] if scaled_fp8 and arch < "gfx12" else [Tiling(16, 16, 16, 1), *_SMALL]
    tilings = _SMALL[::-1] if scaled_fp8 else _SMALL
    if arch == "gfx950":
        tilings = _SMALL[:1] if scaled_fp8 else [Tiling(64, 16, 4, 2), _SMALL[0]]
        if kv_format in ("v4", "v4-fnuz"):
            tilings += _SMALL[1:]
        if kv_format == "fp8":
            tilings += [Tiling(block_n, 16, 4, 2, "native-fp8") for block_n in (64, 128)]
        if kv_format == "mxfp4":
            tilings += [Tiling(64, 16, 4, 2, "hardware-mxfp4")]
    tilings = [*tilings, tilings[0]._replace(non_temporal=True)]
    tilings += [Tiling(32, 32, 4, 2), Tiling(16, 64, 4, 2)] * (kv_format in _UNSCALED)
    return tilings


@functools.cache
def portable_tilings(kv_format: str, device: Device) -> list[Tiling]:
    if device.capability:
        return _nvidia_tilings(kv_format, device.arch)
    return _amd_tilings(kv_format, device.arch) if device.arch.startswith("gfx") else _SMALL


def fits_nvidia(variant: Variant, tiling: Tiling) -> bool:
    """By an estimate of Triton's shared memory. Before sm_80 no tiling fits."""
    needed = 0
    for layout in filter(None, (variant.kv, variant.extra)):
        latent, key_bytes = layout.format.sections[0], 2 * layout.format.key_width
        in_bf16 = latent.encoding == "bf16" or latent.block
        q_terms = 2 if in_bf16 and variant.dtypes.q == torch.float16 else 1
        widened = {None: 0, "e8m0": 1, "e4m3": 1, "fp32": 2}[latent.scale_encoding]
        tokens = max(tiling.stages - 1, 1) * layout.format.row_bytes + widened * key_bytes
        needed = max(needed, tiling.block_n * tokens + tiling.block_m * (q_terms * key_bytes + 512))
    needed = max(needed, tiling.block_m * 2048)  # to store the accumulator
    return variant.device.capability >= 80 and needed <= variant.device.shared_bytes
