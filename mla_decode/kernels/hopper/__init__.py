"""Hopper's kernels, in CUDA C++ that NVRTC builds at run time. docs/hopper.md explains them.

`cuda/` holds the kernels. `choice` picks among them, `arguments` describes a call to them,
`compiler` builds them, and `launch` runs them.
"""

from collections.abc import Sequence

import torch

from ...core.device import Device
from ...problem.describe import Problem, Variant
from ..common.split_kv import SHARED_FEATURES, SplitKvKernel
from ..interface import Config, Launch, Tiling
from .choice import TILINGS, cheapest_partitions, contending_tilings, default_choice, successor_of
from .compiler import nvrtc_refusal

_MIXED_FORMATS = "v4.1-fp8", "v4.1-fp4"


class HopperKernel(SplitKvKernel):
    """To the dispatcher the kernels are one, and the tiling says which of them runs."""

    name = "hopper"
    backends = "triton", "hopper"
    accepts = SHARED_FEATURES | {f"{name} cache" for name in TILINGS} | {
        "extra cache", "width 576", "width 512", "fp16 q", "batch invariance",
    }  # fmt: skip
    most_programs_per_sm = 1
    writes_flash_lse = True

    def variant_refusal(self, variant: Variant) -> str | None:
        kv_format = variant.kv.format.name
        if variant.device.arch != "sm_90":
            return f"it needs an sm_90 GPU, not {variant.device.arch}"
        if variant.dtypes.q == torch.float16 and kv_format not in ("fp16", "fp8"):
            return f"fp16 q on a {kv_format} cache takes two products, and it makes one"
        # The two caches' operands must be alike, which under two fp8 scales they are not.
        extra = variant.extra and variant.extra.format.name
        if extra and not (extra == kv_format != "fp8" or (kv_format, extra) == _MIXED_FORMATS):
            return f"it takes no extra {extra} cache beside a {kv_format} one"
        return super().variant_refusal(variant)

    def compiler_refusal(self, variant: Variant) -> str | None:
        return nvrtc_refusal()

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        return TILINGS.get(kv_format, ()) if device.arch == "sm_90" else ()

    def adopt(self, stored: Config, kv_format: str, device: Device) -> Config | None:
        return super().adopt(successor_of(stored, kv_format), kv_format, device)

    def contenders(self, problem: Problem) -> Sequence[Tiling]:
        return contending_tilings(problem)

    def default_partitions(self, problem: Problem, tiling: Tiling) -> int:
        return cheapest_partitions(problem, tiling)

    def default_config(self, problem: Problem) -> Config:
        return Config(self.name, *default_choice(problem))

    def prepare(self, problem: Problem, config: Config) -> Launch:
        from .launch import HopperLaunch

        return HopperLaunch(problem, config)
