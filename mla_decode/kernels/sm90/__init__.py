"""Hopper's two kernels, in Gluon with some PTX. The files beside their folders are shared."""

import functools
from typing import Any

import torch

from ...problem.describe import Problem
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch


class HopperKernel(SplitKvKernel):
    backends = "triton", "hopper"
    accepts = SHARED_FEATURES | {
        "bf16 cache", "fp16 cache", "fp8 cache", "mxfp4 cache", "v3.2 cache", "v3.2-no-rope cache",
        "v4 cache", "v4.1-fp8 cache", "v4.1-fp4 cache", "extra cache", "width 576", "width 512",
        "fp16 q",
    }  # fmt: skip
    most_programs_per_sm = 1

    def refusal(self, problem: Problem) -> str | None:
        variant, kv_format = problem.variant, problem.shape.kv_format
        if variant.device.arch != "sm_90":
            return f"it needs an sm_90 GPU, not {variant.device.arch}"
        if variant.dtypes.q == torch.float16 and kv_format not in ("fp16", "fp8"):
            return f"fp16 q on a {kv_format} cache takes two products, and it makes one"
        return super().refusal(problem)

    def load(self) -> tuple[Any, Any]:
        """Its launch's class and its `Program`. Only now is Triton imported."""
        raise NotImplementedError

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return self.load()

    def prepare(self, problem: Problem, config: Config) -> Launch:
        launch, program = self._loaded
        return launch(program, problem, config)


def refuse_mixed_caches(problem: Problem) -> str | None:
    """Tiles of the two caches must look alike, which under two fp8 scales they do not."""
    first, extra = problem.shape.kv_format, problem.shape.extra_format
    if extra is None or extra == first != "fp8":
        return None
    return f"it takes no extra {extra} cache beside a {first} one"
