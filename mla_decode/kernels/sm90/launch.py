"""Hopper's one launch. Its programs wait for each other, so they must all be resident at once."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...problem.call import Factors, Operands
from ...problem.describe import Problem, Variant
from ..common.plan import Plan, compiler_options, specify, stand_in_arguments
from ..common.split_kv import usable_sms
from ..interface import Config, Tiling
from ..triton_compat import TRITON_VERSION, Binary, current_stream
from .cost import has_bf16_partials, upkeep_steps
from .eviction import TRITONS_WITH_POLICY, apply_copy_policy
from .green_context import sms_of_stream
from .ptx import starts_early

_MOST_PARTITIONS = 256  # that `combine_ends` has blocks for
_REGISTERS = 168  # that each thread starts with
_BINARIES: dict[tuple[Any, ...], Binary] = {}


class Program(NamedTuple):
    kernel: Any
    ptx_passes: tuple[Callable[[str], str], ...] = ()


def _specialize(program: Program, variant: Variant, tiling: Tiling, many: bool) -> Binary:
    spec = specify(variant, tiling, many)._replace(
        evict_first=TRITON_VERSION in TRITONS_WITH_POLICY,
        bf16_partials=has_bf16_partials(variant, tiling),
        upkeep_steps=upkeep_steps(tiling),
    )
    binary = Binary(
        program.kernel, stand_in_arguments(variant, spec), **compiler_options(spec),
        maxnreg=_REGISTERS, launch_cooperative_grid=spec.split,
        launch_pdl=starts_early(spec.addressing),
    )  # fmt: skip
    binary.ptx_passes = program.ptx_passes + (apply_copy_policy,) * spec.evict_first
    return binary


class CooperativeLaunch:
    def __init__(self, program: Program, problem: Problem, config: Config) -> None:
        assert config.tiling is not None
        partitions = min(config.partitions, _MOST_PARTITIONS)
        self.plan = Plan(problem, config.tiling, partitions, usable_sms(problem))
        key = problem.variant, config.tiling, self.plan.many_q_blocks
        if (binary := _BINARIES.get((config.kernel, key))) is None:
            binary = _BINARIES[config.kernel, key] = _specialize(program, *key)
        self.binaries, self._recipe = (binary,), (program, problem, config)
        self._on_fewer_sms: dict[int, CooperativeLaunch] = {}

    def _capped(self, sms: int) -> "CooperativeLaunch":
        if sms not in self._on_fewer_sms:
            program, problem, config = self._recipe
            capped = dataclasses.replace(problem, options=problem.options._replace(max_sms=sms))
            self._on_fewer_sms[sms] = CooperativeLaunch(program, capped, config)
        return self._on_fewer_sms[sms]

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        device_index, plan = out.get_device(), self.plan
        stream = current_stream(device_index)
        if (sms := sms_of_stream(device_index, stream)) is not None and sms < plan.programs:
            return self._capped(sms)(operands, factors, out, lse)
        scratch, binary = plan.new_scratch(out), self.binaries[0]
        arguments = plan.arguments(operands, factors, out, lse, scratch)
        binary.launch_on(stream, plan.programs, *arguments, binary.stand_ins[-1])
