"""Choosing a call's kernel, and running it. The choice is cached by the tensors' metadata."""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from ..kernels.interface import Config, Kernel, Launch
from ..problem.call import Factors, Operands, Options, Result
from ..problem.describe import Problem, describe, fingerprint
from ..problem.index_check import check_index_values
from ..problem.overlap import measure_reaches, refuse_overlap
from .registry import BACKENDS, KERNELS
from .tuning import Tuning, tuned_configs


class Choice(NamedTuple):
    kernel: Kernel
    config: Config


def choose(problem: Problem, table: Tuning | None) -> Choice:
    """The table's best entry that suits the call, or else the first kernel that accepts it."""
    backend = problem.options.backend
    kernels = KERNELS if backend is None else [k for k in KERNELS if backend in k.backends]
    if not kernels:
        raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
    if table is not None:
        for config in tuned_configs(table, problem):
            for kernel in kernels:
                if kernel.name == config.kernel and kernel.takes(problem, config):
                    return Choice(kernel, config)
    refusal = None
    for kernel in kernels:
        if (backend or kernel.is_default(problem)) and kernel.suits(problem):
            if (cause := kernel.refusal(problem)) is None:
                if refusal and not backend and kernel.name == "torch":
                    _warn_once(f"mla_decode runs this call in PyTorch, which is slow: {refusal}")
                return Choice(kernel, kernel.default_config(problem))
            refusal = cause
    raise ValueError(f"backend {backend!r} cannot run this call: {refusal}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


class _AttendToNothing:
    binaries = ()

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)


@functools.lru_cache(maxsize=128)  # more would make each new shape pay for cold memory
def plan_call(
    prints: tuple[Any, ...], options: Options, has_factors: tuple[bool, bool], table: Tuning | None
) -> tuple[Problem, Launch, list[tuple[int, int]]]:
    """The list is for `measure_reaches` to fill."""
    problem = describe(prints, options, has_factors)
    has_keys = problem.kv.slots and problem.kv.capacity
    if problem.extra is not None:
        has_keys = has_keys or (problem.extra.slots and problem.extra.capacity)
    if not (problem.total_q and problem.shape.batch and has_keys):
        problem.shape = problem.shape._replace(q_len=1, batch=1)
        choose(problem, table)  # for its errors
        return problem, _AttendToNothing(), []
    kernel, config = choose(problem, table)
    return problem, kernel.prepare(problem, config), []


def run_decode(
    operands: Operands,
    options: Options,
    factors: Factors,
    table: Tuning | None,
    check_indices: bool = False,
    lse: torch.Tensor | None = None,
) -> Result:
    """Fills `operands.out` and `lse`, or makes them."""
    has_factors = factors.kv is not None, factors.extra is not None
    prints = fingerprint(operands, options.addressing)
    problem, launch, reaches = plan_call(prints, options, has_factors, table)
    if check_indices:
        check_index_values(problem, operands)
    out, rows = operands.out, (problem.total_q, problem.shape.heads)
    if operands.out is None:
        out = operands.q.new_empty(*rows, problem.variant.kv.format.value_width)
    elif problem.total_q:
        reaches[:] = reaches or measure_reaches(operands)
        refuse_overlap(operands, reaches, options.addressing)
    if options.with_lse and lse is None:
        lse = out.new_empty(rows, dtype=torch.float32)
    if out.is_cuda and out.get_device() != torch.cuda.current_device():
        with torch.cuda.device(out.device):
            launch(operands, factors, out, lse)
    else:  # a needless change of device would cost host time
        launch(operands, factors, out, lse)
    return out, lse
