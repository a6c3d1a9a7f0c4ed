"""The kernel for gfx950 (MI350X and MI355X), in Gluon: what it accepts, and its tilings."""

from collections.abc import Sequence

import torch

from ...core.device import Device
from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling

# Tokens in a tile. The packed formats share the size of V3.2, for which LDS has no more room.
_GFX950_BLOCK_N = {
    "bf16": 64, "fp16": 64, "fp8": 128, "mxfp4": 128, "v3.2": 64, "v3.2-no-rope": 64, "v4": 64,
    "v4.1-fp8": 64, "v4.1-fp4": 64, "mxfp4-no-rope": 64, "mxfp4-bf16-rope": 64,
}  # fmt: skip


class Gfx950Kernel(SplitKvKernel):
    name = "gfx950"
    backends = "triton", "gfx950"
    accepts = SHARED_FEATURES | {
        *(f"{name} cache" for name in _GFX950_BLOCK_N),
        "extra cache", "width 576", "width 512", "fp16 q", "batch invariance",
    }  # fmt: skip

    def missing_feature(self, variant: Variant) -> str | None:
        """Q must have the type that the keys widen to. Two caches share LDS and accumulators."""
        if missing := super().missing_feature(variant):
            return missing
        first, fp16_q = variant.kv.format.name, variant.dtypes.q == torch.float16
        if first != "fp8" and fp16_q != (first == "fp16"):
            return f"it takes no {'fp16' if fp16_q else 'bf16'} q with a {first} cache"
        if variant.extra is not None:
            second = variant.extra.format.name
            if not (first == second != "fp8" or {first, second} == {"v4.1-fp8", "v4.1-fp4"}):
                return f"it takes no extra {second} cache beside a {first} cache"
        return None

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        if device.arch != "gfx950" or kv_format not in _GFX950_BLOCK_N:
            return ()
        block_n = _GFX950_BLOCK_N[kv_format]
        return [
            Tiling(block_n, block_m, 4, 2, non_temporal=hint)
            # MXFP4's scales wait in registers, which have no room for other waves' tokens.
            for block_m in ((16,) if kv_format == "mxfp4" else (16, 32, 64))
            for hint in (True, False)
        ]

    def default_config(self, problem: Problem) -> Config:
        """Programs that share tokens should find them in L2, so their loads are ordinary."""
        config = super().default_config(problem)
        assert config.tiling is not None
        read_once = problem.shape.rows <= config.tiling.block_m
        return config._replace(tiling=config.tiling._replace(non_temporal=read_once))

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from ..common.two_launches import TwoLaunches
        from .kernel import gfx950_kernel

        assert config.tiling is not None
        partitions = min(config.partitions, self.most_partitions(problem, config.tiling))
        return TwoLaunches(gfx950_kernel, problem, config.tiling, partitions)
