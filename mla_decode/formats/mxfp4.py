"""The leaderboard's MXFP4 cache."""

from dataclasses import dataclass

import torch

from .base import CacheFormat, CacheParts, Section


@dataclass(frozen=True, eq=False)
class Mxfp4Cache:
    """An E2M1 cache of 576 values in 288 bytes, the even value in each low nibble.

    `scales` has one E8M0 byte for every 32 values, in 18 columns or padded to 24. It has a row for
    every slot, spare rows allowed, or is shaped like `data`. Either tensor may be uint8.
    """

    data: torch.Tensor
    scales: torch.Tensor

    def _parts(self) -> CacheParts:
        return CacheParts("mxfp4", self.data, self.scales)


MXFP4 = CacheFormat(
    name="mxfp4",
    kind="mxfp4",
    dtypes=(torch.float4_e2m1fn_x2, torch.uint8),
    sections=(
        Section(512, 0, "e2m1", "e8m0", block=32, clips=True),
        Section(64, 256, "e2m1", "e8m0", block=32, scale_offset=16, clips=True),
    ),
    value_width=512,
    row_bytes=288,
    scale_place="tensor",
    scale_bytes=18,
)
