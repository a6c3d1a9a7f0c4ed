"""Choosing a call's kernel, and running it. The choice is cached by the tensors' metadata."""

import functools
from typing import Any, NamedTuple

import torch

from ..kernels.fallback import Missing, warn_of_fallback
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
    refusals: dict[str, str] = {}
    choice = _first_choice(problem, table, refusals)
    backend, last = problem.options.backend, next(reversed(refusals), None)
    if choice is None:
        raise ValueError(f"backend {backend!r} cannot run this call: {last and refusals[last]}")
    for name, cause in refusals.items():
        # PyTorch is so slow that a fall to it deserves a warning whatever the cause.
        if isinstance(cause, Missing) or (choice.kernel.name == "torch" and name == last):
            warn_of_fallback(cause, name, choice.kernel.name)
    return choice


def _first_choice(
    problem: Problem, table: Tuning | None, refusals: dict[str, str]
) -> Choice | None:
    """Adds to `refusals` each kernel that it passes over, with the cause."""
    backend = problem.options.backend
    kernels = KERNELS if backend is None else [k for k in KERNELS if backend in k.backends]
    if not kernels:
        raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
    if table is not None:
        for stored in tuned_configs(table, problem):
            for kernel in kernels:
                if config := kernel.adopt(stored, problem.shape.kv_format, problem.variant.device):
                    if kernel.takes(problem, config):
                        return Choice(kernel, config)
                    if isinstance(cause := kernel.refusal(problem), Missing):
                        refusals[kernel.name] = cause
    for kernel in kernels:
        if backend or kernel.is_default(problem):
            if (cause := kernel.refusal(problem)) is None:
                return Choice(kernel, kernel.default_config(problem))
            refusals[kernel.name] = cause
    return None


class _AttendToNothing:
    binaries = ()

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        out.zero_()
        for statistic in lse, operands.max_scores:
            if statistic is not None:
                statistic.fill_(-torch.inf)


class _WithFlashLse:
    """Turns a launch's LSE into FlashMLA's form, for the kernels that cannot write it so."""

    def __init__(self, launch: Launch, tokens: int) -> None:
        self.binaries, self._launch, self._tokens = launch.binaries, launch, tokens

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        self._launch(operands, factors, out, plain := torch.empty_like(lse))
        by_head = plain.view(len(lse) // self._tokens, self._tokens, lse.shape[1]).mT
        torch.nan_to_num(by_head, torch.nan, torch.inf, torch.inf, out=lse.view(by_head.shape))


@functools.lru_cache(maxsize=128)  # more would make each new shape pay for cold memory
def plan_call(
    prints: tuple[Any, ...], options: Options, has_factors: tuple[bool, bool], table: Tuning | None
) -> tuple[Problem, Launch, tuple[int, int, int], list[tuple[int, int]]]:
    """The tuple is the output's shape, and the list is for `measure_reaches` to fill."""
    problem = describe(prints, options, has_factors)
    has_keys = problem.kv.slots and problem.kv.capacity
    if problem.extra is not None:
        has_keys = has_keys or (problem.extra.slots and problem.extra.capacity)
    launch: Launch
    if problem.total_q and problem.shape.batch and has_keys:
        kernel, config = choose(problem, table)
        launch, writes_flash_lse = kernel.prepare(problem, config), kernel.writes_flash_lse
    else:
        problem.shape = problem.shape._replace(q_len=1, batch=1)
        choose(problem, table)  # for its errors
        launch, writes_flash_lse = _AttendToNothing(), False
    if options.flash_lse_tokens and not writes_flash_lse:
        launch = _WithFlashLse(launch, options.flash_lse_tokens)
    out_shape = problem.total_q, problem.shape.heads, problem.variant.kv.format.value_width
    return problem, launch, out_shape, []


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
    problem, launch, out_shape, reaches = plan_call(prints, options, has_factors, table)
    if check_indices:
        check_index_values(problem, operands)
    out = operands.out
    tokens, heads, width = out_shape
    if out is None:
        out = operands.q.new_empty(tokens, heads, width)
    elif tokens:
        reaches[:] = reaches or measure_reaches(operands)
        refuse_overlap(operands, reaches, options.addressing)
    if options.with_lse and lse is None:
        lse = out.new_empty(tokens, heads, dtype=torch.float32)
    # `torch.cuda.current_device` would first check that CUDA has started, as it has for `out`.
    if out.is_cuda and out.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(out.device):
            launch(operands, factors, out, lse)
    else:  # a needless change of device would cost host time
        launch(operands, factors, out, lse)
    return out, lse
