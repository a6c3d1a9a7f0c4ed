"""The one launch. Its programs wait for each other, so they must all be resident at once."""

import dataclasses
import functools
from typing import Any

import torch

from ....problem.call import Factors, Operands
from ....problem.describe import Problem, Variant
from ...common.plan import Plan, compiler_options, specify, stand_in_arguments
from ...common.split_kv import usable_sms
from ...triton_compat import TRITON_VERSION, Binary
from ..choice import GLUON_MXFP4
from .eviction import TRITONS_WITH_POLICY, BinaryWithPolicy
from .green_context import sms_of_stream
from .kernel import mxfp4_kernel
from .ptx import starts_early

_REGISTERS = 168  # that each thread starts with


@functools.cache
def _specialize(variant: Variant, many_q_blocks: bool) -> Binary:
    spec = specify(variant, GLUON_MXFP4, many_q_blocks)
    spec = spec._replace(evict_first=TRITON_VERSION in TRITONS_WITH_POLICY)
    return BinaryWithPolicy(
        mxfp4_kernel, stand_in_arguments(variant, spec), **compiler_options(spec),
        maxnreg=_REGISTERS, launch_cooperative_grid=True, launch_pdl=starts_early(spec.addressing),
    )  # fmt: skip


class CooperativeLaunch:
    def __init__(self, problem: Problem, partitions: int) -> None:
        self.plan = Plan(problem, GLUON_MXFP4, partitions, usable_sms(problem))
        self.binaries = (_specialize(problem.variant, self.plan.many_q_blocks),)
        self._problem, self._partitions = problem, partitions
        self._on_fewer_sms: dict[int, CooperativeLaunch] = {}
        self._launcher: Any = None

    def _capped(self, sms: int) -> "CooperativeLaunch":
        if sms not in self._on_fewer_sms:
            options = self._problem.options._replace(max_sms=sms)
            capped = dataclasses.replace(self._problem, options=options)
            self._on_fewer_sms[sms] = CooperativeLaunch(capped, self._partitions)
        return self._on_fewer_sms[sms]

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        device_index, plan = out.get_device(), self.plan
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        if (sms := sms_of_stream(device_index, stream)) is not None and sms < plan.programs:
            return self._capped(sms)(operands, factors, out, lse)
        scratch, binary = plan.new_scratch(out), self.binaries[0]
        arguments = plan.arguments(operands, factors, out, lse, scratch)
        if self._launcher is None:
            self._launcher = binary.launcher((plan.programs, 1, 1))
        self._launcher(*arguments, binary.stand_ins[-1], stream=stream)
