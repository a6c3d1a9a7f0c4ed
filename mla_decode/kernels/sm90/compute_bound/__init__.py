"""Hopper's kernel for many query rows, where the tensor cores set the time."""

from collections.abc import Sequence
from typing import Any

from ....core.device import Device
from ....problem.describe import Problem, Variant
from ...interface import Tiling
from .. import HopperKernel
from ..cost import TileTimes
from .ptx_pass import TRITONS_WITH_PASS, finish_ptx

_16_BIT_TILINGS = (Tiling(32, 64, 4, 4),)
_NARROW_TILINGS = Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3)


class ComputeBoundKernel(HopperKernel):
    name = "hopper-wide"
    tile_times = TileTimes(plain=(0.0, 0.029), fp8=(0.65, 0.02), scaled=(1.6, 0.014))

    def __init__(self, rival: HopperKernel) -> None:
        super().__init__()
        self._rival = rival

    def variant_refusal(self, variant: Variant) -> str | None:
        if refusal := super().variant_refusal(variant):
            return refusal
        from ...triton_compat import TRITON_VERSION

        return None if TRITON_VERSION in TRITONS_WITH_PASS else "it has not run on this Triton"

    def suits(self, problem: Problem) -> bool:
        """If it is cheaper, or has a tiling with as many rows as its rival would take."""
        if problem.shape.rows <= 16:
            return False
        rival_cost, (_, theirs, _) = self._rival.cost(problem)
        own_rows = [tiling.block_m for tiling in self.usable_tilings(problem.variant)]
        return (theirs is not None and theirs.block_m in own_rows) or (
            self.cost(problem)[0] < rival_cost
        )

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        if device.arch != "sm_90" or f"{kv_format} cache" not in self.accepts:
            return ()
        return _16_BIT_TILINGS if kv_format in ("bf16", "fp16") else _NARROW_TILINGS

    def load(self) -> tuple[Any, Any]:
        from ..launch import CooperativeLaunch, Program
        from .kernel import compute_bound_kernel

        return CooperativeLaunch, Program(compute_bound_kernel, (finish_ptx,))
