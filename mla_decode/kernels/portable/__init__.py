"""The kernel for every GPU, in plain Triton: what it accepts, and its tilings."""

import functools
from collections.abc import Sequence

from ...core.device import Device
from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling


@functools.cache
def _portable_tilings(kv_format: str, arch: str) -> list[Tiling]:
    if arch != "gfx950":
        return [Tiling(32, 16, 4, 2), Tiling(16, 16, 4, 2)]
    tilings = [Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 2)]
    if kv_format == "fp8":
        tilings += [Tiling(block_n, 16, 4, 2, "native-fp8") for block_n in (64, 128)]
    if kv_format == "mxfp4":
        tilings += [Tiling(64, 16, 4, 2, "hardware-mxfp4")]
    return tilings


class PortableKernel(SplitKvKernel):
    name = "portable"
    backends = "triton", "portable"
    accepts = SHARED_FEATURES | {
        "bf16 cache", "fp16 cache", "fp8 cache", "fp8_fnuz cache", "mxfp4 cache", "v3.2 cache",
        "v3.2-no-rope cache", "v4 cache", "v4.1-fp8 cache", "v4.1-fp4 cache", "extra cache",
        "width 576", "width 512", "width 320", "width 288", "width 160", "fp16 q",
        "batch invariance", "unaligned q", "unaligned out", "unaligned cache",
    }  # fmt: skip

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        return _portable_tilings(kv_format, device.arch)

    def fits(self, variant: Variant, tiling: Tiling) -> bool:
        return variant.device.arch != "sm_75"

    def resident_programs(self, problem: Problem, tiling: Tiling) -> int:
        return 2 if tiling.block_n < 64 else 1

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from ..common.two_launches import TwoLaunches
        from .kernel import portable_kernel

        assert config.tiling is not None
        partitions = min(config.partitions, self.most_partitions(problem, config.tiling))
        return TwoLaunches(portable_kernel, problem, config.tiling, partitions)
