"""Hopper's kernel for few query rows, where reading the cache sets the time."""

from collections.abc import Sequence
from typing import Any

from ....core.device import Device
from ...interface import Tiling
from .. import HopperKernel
from ..cost import TileTimes

# The default for each number of rows comes first.
_16_BIT_TILINGS = Tiling(64, 16, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 64, 8, 2)
_SCALED_FP8_TILINGS = Tiling(64, 16, 8, 2), Tiling(128, 16, 8, 2), Tiling(128, 32, 8, 2)
_4_BIT_TILINGS = Tiling(128, 16, 8, 2), Tiling(128, 16, 8, 4), Tiling(128, 32, 8, 3)
_TILINGS = {
    "bf16": _16_BIT_TILINGS,
    "fp16": _16_BIT_TILINGS,
    "fp8": (Tiling(64, 16, 8, 2), Tiling(64, 16, 8, 3), Tiling(128, 32, 8, 2)),
    "mxfp4": _4_BIT_TILINGS,
    "v3.2": _SCALED_FP8_TILINGS,
    "v3.2-no-rope": _SCALED_FP8_TILINGS,
    "v4": _SCALED_FP8_TILINGS,
    "v4.1-fp8": (Tiling(128, 16, 8, 2), Tiling(64, 32, 8, 2)),
    "v4.1-fp4": _4_BIT_TILINGS,
}


class MemoryBoundKernel(HopperKernel):
    name = "hopper"
    tile_times = TileTimes(plain=(0.75, 0.028), fp8=(0.4, 0.053), scaled=(0.3, 0.08))

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        return _TILINGS.get(kv_format, ()) if device.arch == "sm_90" else ()

    def load(self) -> tuple[Any, Any]:
        from ..launch import CooperativeLaunch, Program
        from .kernel import memory_bound_kernel

        return CooperativeLaunch, Program(memory_bound_kernel)
