"""Hopper's kernel for many query rows, where the tensor cores set the time."""

from collections.abc import Sequence
from typing import Any

from ....core.device import Device
from ....problem.describe import Problem
from ...interface import Tiling
from .. import HopperKernel, refuse_mixed_caches

_16_BIT_TILINGS = Tiling(32, 64, 4, 5), Tiling(32, 64, 4, 4)
_NARROW_TILINGS = (Tiling(64, 64, 4, 3),)


class ComputeBoundKernel(HopperKernel):
    name = "hopper-wide"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or refuse_mixed_caches(problem)

    def suits(self, problem: Problem) -> bool:
        return problem.shape.heads * problem.shape.q_len > 32

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        if device.arch != "sm_90" or f"{kv_format} cache" not in self.accepts:
            return ()
        return _16_BIT_TILINGS if kv_format in ("bf16", "fp16") else _NARROW_TILINGS

    def load(self) -> tuple[Any, Any]:
        from ...triton_compat import TRITON_VERSION
        from ..launch import CooperativeLaunch, Program
        from ..role_pass import TRITONS_WITH_ROLE_PASS, separate_roles
        from .kernel import compute_bound_kernel

        # Partials of 64 rows in fp32 would be a tenth of a typical call's traffic.
        program = Program(compute_bound_kernel, registers=128, bf16_partials=True)
        if TRITON_VERSION in TRITONS_WITH_ROLE_PASS:
            program = program._replace(ptx_pass=separate_roles)
        return CooperativeLaunch, program
