"""The kernel for every GPU, in plain Triton."""

from collections.abc import Sequence

import torch

from ...core.device import Device
from ...formats.catalog import FORMATS
from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling
from .tilings import PACKED_BY_NAME, nearest_tiling, nvidia_shared_bytes, portable_tilings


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

    def adopt(self, stored: Config, kv_format: str, device: Device) -> Config | None:
        tiling, offered = stored.tiling, self.tilings(kv_format, device)
        if kv_format in PACKED_BY_NAME and offered and tiling and tiling not in offered:
            stored = stored._replace(tiling=nearest_tiling(tiling, offered))
        return super().adopt(stored, kv_format, device)

    def fits(self, variant: Variant, tiling: Tiling) -> bool:
        device = variant.device
        if device.capability:
            needed = nvidia_shared_bytes(variant, tiling)
            return device.capability >= 80 and needed <= device.shared_bytes
        # With a second cache, Q waits in LDS beside the tile, and here it has two terms.
        two_terms = (variant.kv.format.name, variant.dtypes.q) == ("bf16", torch.float16)
        is_tight = two_terms and variant.extra is not None and device.shared_bytes <= 2**16
        return not is_tight or tiling[:2] == (16, 16)

    def may_default_to(self, variant: Variant, tiling: Tiling) -> bool:
        """Not to one that spills much, or that would leave an SM with only four warps."""
        device, kv_format = variant.device, variant.kv.format
        if kv_format.name not in PACKED_BY_NAME:
            takes_32_rows = device.capability and kv_format.name in ("fp8", "bf16")
            return tiling.block_m <= (32 if takes_32_rows else 16)
        if not device.capability:  # a second accumulator or a second term of Q would not fit
            crowded = variant.batch_invariant or variant.dtypes.q == torch.float16
            return tiling.block_m == 16 or not crowded
        if (tiling.block_n, tiling.warps) == (64, 4):
            return 2 * nvidia_shared_bytes(variant, tiling) < device.shared_bytes
        return True

    def resident_programs(self, problem: Problem, tiling: Tiling) -> int:
        is_small = problem.variant.device.capability or max(tiling.block_n, tiling.block_m) < 64
        return 2 if is_small and tiling.warps == 4 else 1

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from ..common.two_launches import TwoLaunches
        from .kernel import portable_kernel

        assert config.tiling is not None
        partitions = min(config.partitions, self.most_partitions(problem, config.tiling))
        return TwoLaunches(portable_kernel, problem, config.tiling, partitions)
