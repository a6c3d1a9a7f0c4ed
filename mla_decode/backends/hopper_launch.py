"""The Triton backend's launch on Hopper."""

from typing import Any

import torch

from ..config import LaunchConfig
from ..hardware import Hardware
from ..kernels.hopper import hopper_kernel
from ..problem import Operands, Problem
from .triton_backend import PortableLaunch


class HopperLaunch(PortableLaunch):
    kernel = hopper_kernel

    def __init__(self, problem: Problem, config: LaunchConfig, hardware: Hardware) -> None:
        super().__init__(problem, config, hardware)
        # 168 registers are what 12 warps can each start with.
        self.options |= {"maxnreg": 168, "launch_cooperative_grid": self.split}
        self._launcher: Any = None

    def __call__(
        self, operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
    ) -> None:
        arguments = self.arguments(operands, sm_scale, out, lse)
        if self._launcher is None:
            # A Problem fixes every dtype, size and alignment that Triton specializes on here,
            # so later calls can skip its search for the compiled kernel.
            grid = (self.programs, 1, 1)
            self._launcher = self.kernel.warmup(*arguments, grid=grid, **self.options)[grid]
            self._as_bytes = self._scales_as_bytes = False  # from now on only addresses matter
        self._launcher(*arguments)
