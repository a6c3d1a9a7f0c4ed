"""The Triton backend's launch on Hopper."""

from typing import Any

import torch
import triton

from ..config import LaunchConfig
from ..hardware import Hardware
from ..kernels.hopper import hopper_kernel
from ..kernels.hopper_eviction import copies_take_policy
from ..problem import Operands, Problem
from .triton_backend import PortableLaunch


class HopperLaunch(PortableLaunch):
    kernel = hopper_kernel

    def __init__(self, problem: Problem, config: LaunchConfig, hardware: Hardware) -> None:
        super().__init__(problem, config, hardware)
        # 168 registers are what 12 warps can each start with.
        self.options |= {"maxnreg": 168, "launch_cooperative_grid": self.split}
        self._launcher: Any = None

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        # A Problem fixes every dtype, size and alignment that Triton specializes on here,
        # so later calls can skip its search for the compiled kernel.
        grid = (self.programs, 1, 1)
        with copies_take_policy():
            compiled = self.kernel.warmup(*arguments, grid=grid, **self.options)
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._launcher = compiled[grid]

    def __call__(
        self, operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
    ) -> None:
        if self._launcher is None:
            self._compile(self.arguments(operands, sm_scale, out, lse))
        # Triton takes addresses as they are, but would ask the driver about each tensor.
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in operands]
        q, kv, kv_scale, qo_indptr, extents, indices = addresses
        scratch = self.new_scratch(out)
        self._launcher(
            q, *self.q_strides, kv, kv_scale, sm_scale, qo_indptr, extents, indices, *self.sizes,
            out.data_ptr(), 0 if lse is None else lse.data_ptr(), scratch.data_ptr(), self.spec,
            stream=self._current_stream(out.get_device()),
        )  # fmt: skip
