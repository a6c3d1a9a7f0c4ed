"""The portable kernel's tilings for each family of GPUs. The preferred come first."""

import functools
from collections.abc import Sequence

import torch

from ...core.device import Device
from ...formats.catalog import FORMATS
from ...problem.describe import Variant
from ..interface import Tiling

PACKED_PLACES = "row", "page"  # where a packed cache has its scales
PACKED_BY_NAME = {each.name: each for each in FORMATS if each.scale_place in PACKED_PLACES}
_SMALL = [Tiling(32, 16, 4, 2), Tiling(16, 16, 4, 2)]


def _nvidia_tilings(kv_format: str, arch: str) -> list[Tiling]:
    """Timed on an H100. Those with more rows spill, but for 32 rows of fp8."""
    tilings = [Tiling(64, 16, 8, 3), Tiling(32, 16, 4, 3)]
    if kv_format == "mxfp4" and arch != "sm_90":  # where the second is a little faster, but spills
        tilings.reverse()
    return [*tilings, *_SMALL, Tiling(64, 32, 8, 3), Tiling(32, 64, 8, 2)]


def _nvidia_packed_tilings(device: Device) -> list[Tiling]:
    """Timed on an H200. With 64 rows Triton takes `wgmma`, and spills.

    Each warp reads all of Q for each tile, so 16 tokens to a warp cost less than 8. Two programs
    of four warps hide each other's waits, where shared memory has room for two.
    """
    narrow = [Tiling(64, 16, 4, 2), _SMALL[0], Tiling(64, 16, 8, 3)]
    if device.shared_bytes < 2**17:
        narrow.reverse()
    wide = [Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 3)]
    past_l1 = [tilings[0]._replace(non_temporal=True) for tilings in (narrow, wide)]
    return [*narrow, _SMALL[1], *wide, *past_l1]


def _amd_tilings(kv_format: str, arch: str) -> list[Tiling]:
    """Chosen by their listings. Those with more rows spill."""
    if arch.startswith("gfx1"):
        return [Tiling(16, 16, 16, 1), *_SMALL]
    tilings = _SMALL
    if arch == "gfx950":
        tilings = [Tiling(64, 16, 4, 2), _SMALL[0]]
        if kv_format == "fp8":
            tilings += [Tiling(block_n, 16, 4, 2, "native-fp8") for block_n in (64, 128)]
        if kv_format == "mxfp4":
            tilings += [Tiling(64, 16, 4, 2, "hardware-mxfp4")]
    tilings = [*tilings, tilings[0]._replace(non_temporal=True)]
    return tilings + [Tiling(32, 32, 4, 2), Tiling(16, 64, 4, 2)] * (kv_format != "mxfp4")


def _amd_packed_tilings(encoding: str, arch: str) -> list[Tiling]:
    """Chosen by their listings. RDNA 3 lacks the registers for fp8 codes."""
    if arch.startswith("gfx1"):
        return [Tiling(16, 16, 8, 1), *_SMALL] if encoding == "e2m1" or arch >= "gfx12" else []
    more = [_SMALL[0]._replace(non_temporal=True), Tiling(64, 16, 4, 2), Tiling(16, 64, 4, 2)]
    return _SMALL + more


@functools.cache
def portable_tilings(kv_format: str, device: Device) -> list[Tiling]:
    packed = PACKED_BY_NAME.get(kv_format)
    if not device.is_gpu:  # the interpreter's time goes by the steps, and a packed one takes long
        return [Tiling(128, 16, 4, 2), *_SMALL] if packed else _SMALL
    if not packed:
        return (_nvidia_tilings if device.capability else _amd_tilings)(kv_format, device.arch)
    if device.capability:
        return _nvidia_packed_tilings(device)
    return _amd_packed_tilings(packed.sections[0].encoding, device.arch)


def nearest_tiling(stored: Tiling, offered: Sequence[Tiling]) -> Tiling:
    """For a table of version 2, which can name a tiling that packed caches no longer have.

    It is the preferred one for those rows, unless its tile is too long to fit every GPU.
    """
    return min(
        offered,
        key=lambda tiling: (
            abs(tiling.block_m - stored.block_m),
            tiling.block_n > 64,
            tiling.non_temporal != stored.non_temporal,
        ),
    )


def nvidia_shared_bytes(variant: Variant, tiling: Tiling) -> int:
    """An estimate from above of the shared memory that Triton takes."""
    needed = tiling.block_m * 2048  # to store the accumulator
    for layout in filter(None, (variant.kv, variant.extra)):
        latent, key_bytes = layout.format.sections[0], 2 * layout.format.key_width
        in_bf16 = latent.encoding == "bf16" or latent.block
        q_bytes = key_bytes * (2 if in_bf16 and variant.dtypes.q == torch.float16 else 1)
        if layout.format.name in PACKED_BY_NAME:
            if q_bytes > key_bytes and tiling.warps == 8:  # two terms then take the room of three
                q_bytes += key_bytes
            token_bytes = key_bytes
            weight_bytes = tiling.block_n * (8 if latent.scale_encoding == "fp32" else 2)
        else:
            token_bytes = max(tiling.stages - 1, 1) * layout.format.row_bytes
            token_bytes, weight_bytes = token_bytes + key_bytes * bool(latent.block), 512
        needed = max(
            needed, tiling.block_n * token_bytes + tiling.block_m * (q_bytes + weight_bytes)
        )
    return needed
