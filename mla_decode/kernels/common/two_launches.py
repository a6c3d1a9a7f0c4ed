"""Launching a decode kernel, and then a second kernel that combines its splits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from ...problem.call import Factors, Operands
from ...problem.describe import Problem, Variant
from ..interface import Tiling
from ..triton_compat import ANY_INT32, Binary
from .arguments import Results
from .combine import combine_block, lay_out_partials
from .plan import Plan, compiler_options, specify, stand_in_arguments
from .scheduler import Place, SplitGroup, find_place

_COMBINE_BLOCK = tl.constexpr(4096)  # values that a program loads at once
_COMBINERS = 2, 4  # for each decoding program: its two ends, and programs for each


@triton.jit
def leave_notes(results: Results, ends: tl.tuple, S: tl.constexpr) -> None:
    """Tell `combine_kernel` of this program's shared items. `ends` is as `note_end` leaves it."""
    notes = lay_out_partials(results, S).notes + tl.program_id(0) * 8
    continued, opened = ends
    for field in tl.static_range(4):
        tl.store(notes + field, continued[field])
        tl.store(notes + 4 + field, opened[field])


@triton.jit
def _combine_part(
    results: Results, group: SplitGroup, place: Place, SPLITS: tl.constexpr, S: tl.constexpr
) -> None:
    """Combines this program's blocks of an item's output, SPLITS partials at a time.

    A block lies within one row, which spares Triton all changes of layout.
    """
    width: tl.constexpr = min(_COMBINE_BLOCK // SPLITS, S.value_width)
    splits, within = tl.arange(0, SPLITS)[:, None, None], tl.arange(0, width)[None, None, :]
    part = place.partition - group.first_partition + group.splits * tl.program_id(2)
    rounds = tl.cdiv(group.splits, SPLITS) if SPLITS == 64 else 1
    for at in range(part, group.rows * (S.value_width // width), group.splits * tl.num_programs(2)):
        start = tl.full([1, 1, 1], at * width, tl.int32)
        combine_block(results, group, place, rounds, splits, start, within, S)


@triton.jit
def combine_kernel(results: Results, q_blocks: tl.tensor, S: tl.constexpr) -> None:
    """Grid: (programs, 1 or 2, any). All who shared an item each combine a part of it."""
    place = find_place(q_blocks, S)
    for end in range(tl.program_id(1), 2, tl.num_programs(1)):
        note = lay_out_partials(results, S).notes + tl.program_id(0) * 8 + end * 4
        group = SplitGroup(tl.load(note), tl.load(note + 1), tl.load(note + 2), tl.load(note + 3))
        if group.splits > 16:
            _combine_part(results, group, place, 64, S)
        elif group.splits > 4:
            _combine_part(results, group, place, 16, S)
        elif group.splits > 0:
            _combine_part(results, group, place, 4, S)


@functools.cache
def _binaries(kernel: Any, variant: Variant, tiling: Tiling, many: bool) -> tuple[Binary, ...]:
    spec = specify(variant, tiling, many)
    *_, results, constants = stand_ins = stand_in_arguments(variant, spec)
    options = compiler_options(spec)
    if variant.device.capability:  # or ptxas may spill to leave room for programs that never come
        options["maxnreg"] = 255
    decoding = Binary(kernel, stand_ins, **options)
    combining = Binary(combine_kernel, (results, ANY_INT32, constants), enable_fp_fusion=True)
    return (decoding, combining) if spec.split else (decoding,)


class TwoLaunches:
    def __init__(self, kernel: Any, problem: Problem, tiling: Tiling, partitions: int) -> None:
        self.plan = Plan(problem, tiling, partitions)
        self.binaries = _binaries(kernel, problem.variant, tiling, self.plan.many_q_blocks)
        self._combiners = (1, 1) if problem.options.max_sms else _COMBINERS
        self._decode: Callable[..., Any] | None = None
        self._combine: Callable[..., Any] | None = None

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        plan, constants = self.plan, self.binaries[0].stand_ins[-1]
        if self._decode is None:
            if len(self.binaries) > 1 and plan.partitions > 1:
                self._combine = self.binaries[1].launcher((plan.programs, *self._combiners))
            self._decode = self.binaries[0].launcher((plan.programs, 1, 1))
        scratch = plan.new_scratch(out)
        queries, batch, results = plan.arguments(operands, factors, out, lse, scratch)
        self._decode(queries, batch, results, constants)
        if self._combine is not None:
            self._combine(results, plan.q_blocks, constants)
