"""The kernel for gfx950 (MI350X and MI355X), in Gluon: what it accepts, and its tilings."""

from collections.abc import Sequence

from ...core.device import Device
from ...problem.describe import Problem
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling

_GFX950_BLOCK_N = {"bf16": 64, "fp8": 128, "mxfp4": 128}


class Gfx950Kernel(SplitKvKernel):
    name = "gfx950"
    backends = "triton", "gfx950"
    accepts = SHARED_FEATURES | {"bf16 cache", "fp8 cache", "mxfp4 cache", "width 576"}

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        if device.arch != "gfx950" or kv_format not in _GFX950_BLOCK_N:
            return ()
        block_n = _GFX950_BLOCK_N[kv_format]
        return [Tiling(block_n, 16, 4, 2, non_temporal=hint) for hint in (True, False)]

    def default_config(self, problem: Problem) -> Config:
        """Programs that share tokens should find them in L2, so their loads are ordinary."""
        once, shared = self.usable_tilings(problem.variant)
        tiling = once if problem.shape.rows <= once.block_m else shared
        return Config(self.name, tiling, self.default_partitions(problem, tiling))

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from ..common.two_launches import TwoLaunches
        from .kernel import gfx950_kernel

        assert config.tiling is not None
        partitions = min(config.partitions, self.most_partitions(problem, config.tiling))
        return TwoLaunches(gfx950_kernel, problem, config.tiling, partitions)
