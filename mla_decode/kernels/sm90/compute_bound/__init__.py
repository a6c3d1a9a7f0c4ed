"""Hopper's kernel for many query rows, where the tensor cores set the time."""

import functools
from collections.abc import Sequence
from typing import Any

from ....core.device import Device
from ....problem.describe import Problem
from ...interface import Tiling
from .. import HopperKernel, refuse_mixed_caches
from ..role_pass import TRITONS_WITH_ROLE_PASS, separate_roles

_16_BIT_TILINGS = Tiling(32, 64, 4, 5), Tiling(32, 64, 4, 4)
_NARROW_TILINGS = (Tiling(64, 64, 4, 3),)


@functools.cache
def _triton_has_role_pass() -> bool:
    from ...triton_compat import TRITON_VERSION

    return TRITON_VERSION in TRITONS_WITH_ROLE_PASS


class ComputeBoundKernel(HopperKernel):
    name = "hopper-wide"

    def refusal(self, problem: Problem) -> str | None:
        if refusal := super().refusal(problem) or refuse_mixed_caches(problem):
            return refusal
        return None if _triton_has_role_pass() else "it has not run on this version of Triton"

    def suits(self, problem: Problem) -> bool:
        # Up to 64 rows its fixed cost outweighs its faster loop. With 16 heads or fewer, a model's
        # query lengths already call for three kernels.
        return problem.shape.heads > 16 and problem.shape.heads * problem.shape.q_len > 64

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        if device.arch != "sm_90" or f"{kv_format} cache" not in self.accepts:
            return ()
        if kv_format in ("mxfp4", "v4.1-fp4"):  # short of registers, ptxas would serialize products
            return ()
        return _16_BIT_TILINGS if kv_format in ("bf16", "fp16") else _NARROW_TILINGS

    def load(self) -> tuple[Any, Any]:
        from ..launch import CooperativeLaunch, Program
        from .kernel import compute_bound_kernel

        # Partials of 64 rows in fp32 would be a tenth of a typical call's traffic.
        program = Program(compute_bound_kernel, 128, bf16_partials=True, ptx_pass=separate_roles)
        return CooperativeLaunch, program
