"""The kernel for every GPU, in plain Triton."""

from collections.abc import Sequence

from ...core.device import Device
from ...formats.catalog import FORMATS
from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling
from .tilings import fits_nvidia, portable_tilings


class PortableKernel(SplitKvKernel):
    name = "portable"
    backends = "triton", "portable"
    accepts = SHARED_FEATURES | {
        *(f"{cache_format.name} cache" for cache_format in FORMATS), "extra cache",
        "width 576", "width 512", "width 320", "width 288", "width 160", "fp16 q",
        "batch invariance", "unaligned q", "unaligned out", "unaligned cache",
    }  # fmt: skip

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        return portable_tilings(kv_format, device)

    def fits(self, variant: Variant, tiling: Tiling) -> bool:
        return fits_nvidia(variant, tiling) if variant.device.capability else True

    def may_default_to(self, variant: Variant, tiling: Tiling) -> bool:
        """Not to one that spills."""
        if variant.extra is not None and variant.kv.format.scale_place == "page":
            return tiling.block_n == 16
        if variant.device.capability and variant.kv.format.name in ("fp8", "bf16"):
            return tiling.block_m <= 32
        return tiling.block_m == 16

    def resident_programs(self, problem: Problem, tiling: Tiling) -> int:
        return 2 if tiling.block_n < 64 and tiling.warps == 4 else 1

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from ..common.two_launches import TwoLaunches
        from .kernel import portable_kernel

        assert config.tiling is not None
        partitions = min(config.partitions, self.most_partitions(problem, config.tiling))
        return TwoLaunches(portable_kernel, problem, config.tiling, partitions)
