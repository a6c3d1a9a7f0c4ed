"""Hopper's two kernels, in Gluon with some PTX. The files beside their folders are shared."""

import functools
import math
from typing import Any

import torch

from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling
from .cost import TileTimes, Work, cheapest_partitions, work_of

_MIXED_FORMATS = "v4.1-fp8", "v4.1-fp4"


class HopperKernel(SplitKvKernel):
    backends = "triton", "hopper"
    accepts = SHARED_FEATURES | {
        "bf16 cache", "fp16 cache", "fp8 cache", "mxfp4 cache", "v3.2 cache", "v3.2-no-rope cache",
        "v4 cache", "v4.1-fp8 cache", "v4.1-fp4 cache", "extra cache", "width 576", "width 512",
        "fp16 q", "batch invariance",
    }  # fmt: skip
    most_programs_per_sm = 1
    tile_times: TileTimes

    def __init__(self) -> None:
        super().__init__()
        self.cheapest = functools.lru_cache(maxsize=4096)(self._cheapest)

    def variant_refusal(self, variant: Variant) -> str | None:
        kv_format = variant.kv.format.name
        if variant.device.arch != "sm_90":
            return f"it needs an sm_90 GPU, not {variant.device.arch}"
        if variant.dtypes.q == torch.float16 and kv_format not in ("fp16", "fp8"):
            return f"fp16 q on a {kv_format} cache takes two products, and it makes one"
        # The two caches' tiles must look alike, which under two fp8 scales they do not.
        extra = variant.extra and variant.extra.format.name
        if extra and not (extra == kv_format != "fp8" or (kv_format, extra) == _MIXED_FORMATS):
            return f"it takes no extra {extra} cache beside a {kv_format} one"
        return super().variant_refusal(variant)

    def _tilings_for(self, variant: Variant, rows: int) -> list[Tiling]:
        """The first of each `block_m` that the rows could fill.

        Only the wider tilings serve in blocks, so that a deployment needs few kernels.
        """
        firsts = {tiling.block_m: tiling for tiling in reversed(self.usable_tilings(variant))}
        return [t for m, t in firsts.items() if (rows <= 16 if m == 16 else rows > m // 2)]

    def contenders(self, problem: Problem) -> list[Tiling]:
        if problem.variant.batch_invariant or self.refusal(problem):
            return []
        return self._tilings_for(problem.variant, problem.shape.rows)

    def _cheapest(self, variant: Variant, work: Work) -> tuple[float, Config]:
        best = math.inf, Config(self.name)
        for tiling in self._tilings_for(variant, work.rows):
            tile_time = self.tile_times.of(variant.kv.format.name, tiling)
            cost, partitions = cheapest_partitions(variant, tiling, tile_time, work)
            if cost < best[0]:
                best = cost, Config(self.name, tiling, partitions)
        return best

    def cost(self, problem: Problem) -> tuple[float, Config]:
        """With batch invariance, only the model may decide the kernel and its tiling."""
        variant = problem.variant
        if variant.batch_invariant:
            sms = variant.device.sms
            return self.cheapest(variant, Work(variant.heads, sms, 4096, False, False, sms))
        return self.cheapest(variant, work_of(problem))

    def default_partitions(self, problem: Problem, tiling: Tiling) -> int:
        tile_time = self.tile_times.of(problem.shape.kv_format, tiling)
        return cheapest_partitions(problem.variant, tiling, tile_time, work_of(problem))[1]

    def default_config(self, problem: Problem) -> Config:
        config = self.cost(problem)[1]
        if problem.variant.batch_invariant:
            return config._replace(partitions=problem.variant.device.sms)
        return config

    def load(self) -> tuple[Any, Any]:
        """Its launch's class and its `Program`. Only now is Triton imported."""
        raise NotImplementedError

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return self.load()

    def prepare(self, problem: Problem, config: Config) -> Launch:
        launch, program = self._loaded
        return launch(program, problem, config)
