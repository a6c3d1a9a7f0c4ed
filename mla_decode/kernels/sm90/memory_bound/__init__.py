"""Hopper's kernel for few query rows, where reading the cache sets the time."""

from collections.abc import Sequence
from typing import Any

from ....core.device import Device
from ....problem.describe import Problem
from ...common.split_kv import usable_sms
from ...interface import Tiling
from .. import HopperKernel, refuse_mixed_caches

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
    "v4.1-fp8": (Tiling(128, 16, 8, 2), Tiling(64, 32, 8, 2)),  # with room for a second Q
    "v4.1-fp4": _4_BIT_TILINGS,
}


class MemoryBoundKernel(HopperKernel):
    name = "hopper"
    accepts = HopperKernel.accepts | {"batch invariance"}

    def refusal(self, problem: Problem) -> str | None:
        first, extra = problem.shape.kv_format, problem.shape.extra_format
        mixable = (first, extra) == ("v4.1-fp8", "v4.1-fp4")
        return super().refusal(problem) or (None if mixable else refuse_mixed_caches(problem))

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        return _TILINGS.get(kv_format, ()) if device.arch == "sm_90" else ()

    def default_partitions(self, problem: Problem, tiling: Tiling) -> int:
        shape, sms = problem.shape, usable_sms(problem)
        # Half of an H100's SMs can read a 16-bit cache at full speed. So a short call gains from a
        # partition for each sequence, which leaves nothing to combine if lengths are equal.
        short = shape.batch * shape.kv_len <= 2**16 and shape.heads * shape.q_len <= 16
        if short and shape.kv_format in ("bf16", "fp16") and 0.45 * sms < shape.batch <= sms:
            return shape.batch
        return super().default_partitions(problem, tiling)

    def load(self) -> tuple[Any, Any]:
        from ..launch import CooperativeLaunch, Program
        from .kernel import memory_bound_kernel

        return CooperativeLaunch, Program(memory_bound_kernel, registers=168)
