"""From a Problem to the backend that runs it."""

import functools
import importlib.util
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import torch

from .backends.aiter_backend import AiterLaunch, aiter_refusal
from .backends.aiter_plan import default_splits
from .backends.torch_backend import attend_in_torch
from .config import LaunchConfig, default_config
from .formats import VALUE_WIDTH
from .forms import form_of, require_form, require_shape
from .hardware import Hardware, hardware_of
from .index_check import check_index_values
from .problem import Operands, Options, Problem, describe
from .table import TuningTable, table_entries

BACKENDS = ("triton", "torch", "aiter", "aiter-dynamic")
HOPPER_KERNEL_PRESENT = True  # the leaderboard's single file leaves it out

Launch = Callable[[Operands, float, torch.Tensor, torch.Tensor | None], None]


class Chosen(NamedTuple):
    backend: str
    choice: LaunchConfig | int | None  # Triton's configuration, or aiter's split count
    launch: Launch


def triton_refusal(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return f"it needs tensors on a GPU, not on {device}"
    return None


def _fits_hopper_kernel(problem: Problem, hardware: Hardware) -> bool:
    kv_format = problem.shape.kv_format
    # fp16 Q on bf16 operands takes two products, which only the portable kernel makes.
    one_product = problem.q.dtype == torch.bfloat16 or kv_format in ("fp16", "fp8")
    available = HOPPER_KERNEL_PRESENT and hardware.arch == "sm_90"
    return available and problem.aligned and one_product and kv_format != "fp8_fnuz"


def triton_launch(problem: Problem, hardware: Hardware, config: LaunchConfig) -> Launch:
    if config.tiling.kernel == "hopper":
        from .backends.hopper_launch import HopperLaunch

        return HopperLaunch(problem, config, hardware)
    from .backends.triton_backend import PortableLaunch

    return PortableLaunch(problem, config, hardware)


def _tuned_choice(
    problem: Problem, hardware: Hardware, backend: str | None, table: TuningTable | None
) -> LaunchConfig | int | None:
    """The table's fastest entry for this shape that suits both the input and the backend named."""
    for shape, choice, _ in () if table is None else table_entries(table, hardware):
        if shape != problem.shape or problem.options.batch_invariant or backend == "torch":
            continue
        if isinstance(choice, int):
            if backend != "triton" and aiter_refusal(problem, hardware) is None:
                return choice
        elif backend in (None, "triton") and (
            choice.tiling.kernel == "portable" or _fits_hopper_kernel(problem, hardware)
        ):
            return choice
    return None


def _default_backend(problem: Problem, hardware: Hardware, tuned: LaunchConfig | int | None) -> str:
    if tuned is not None:
        return "aiter" if isinstance(tuned, int) else "triton"
    if hardware.arch == "gfx950" and aiter_refusal(problem, hardware) is None:
        return "aiter"
    return "triton" if hardware.arch.startswith(("sm_", "gfx")) else "torch"


def _attend_to_nothing(
    operands: Operands, sm_scale: float, out: torch.Tensor, lse: torch.Tensor | None
) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)


@functools.lru_cache(maxsize=4096)
def choose_launch(problem: Problem, backend: str | None, table: TuningTable | None) -> Chosen:
    shape, hardware = problem.shape, hardware_of(problem.q.device)
    tuned = _tuned_choice(problem, hardware, backend, table)
    backend = backend or _default_backend(problem, hardware, tuned)
    refusal = aiter_refusal(problem, hardware) if backend.startswith("aiter") else None
    if backend != "torch" and (refusal := refusal or triton_refusal(problem.q.device)):
        raise ValueError(f"backend {backend!r} cannot run this call: {refusal}")

    if 0 in (shape.batch, shape.q_len, problem.capacity, problem.cache.slots):
        return Chosen(backend, None, _attend_to_nothing)
    if backend == "torch":
        return Chosen(backend, None, functools.partial(attend_in_torch, problem))
    if backend == "triton":
        if not isinstance(tuned, LaunchConfig):
            kernel = "hopper" if _fits_hopper_kernel(problem, hardware) else "portable"
            tuned = default_config(shape, hardware, kernel, problem.options.batch_invariant)
        return Chosen(backend, tuned, triton_launch(problem, hardware, tuned))
    if not isinstance(tuned, int):
        tuned = default_splits(shape.batch, shape.kv_len, hardware.cores)
    return Chosen(backend, tuned, AiterLaunch(problem, hardware, tuned, backend == "aiter-dynamic"))


def _check_out(out: torch.Tensor, operands: Operands, shape: tuple[int, ...]) -> None:
    form = form_of("out", out)
    require_form(form, (operands.q.dtype,), operands.q.device)
    require_shape(form, form.shape == shape, str(shape))
    if not (out.is_contiguous() and form.aligned):
        raise ValueError("out must be contiguous, and start on a multiple of 16 bytes")


def run_decode(
    operands: Operands,
    options: Options,
    sm_scale: float,
    out: torch.Tensor | None,
    check_indices: bool,
    backend: str | None,
    table: TuningTable | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
    if type(sm_scale) is not float and not isinstance(sm_scale, numbers.Real):
        raise TypeError(f"sm_scale must be a number, not {type(sm_scale).__name__}")
    if not math.isfinite(sm_scale):
        raise ValueError(f"sm_scale must be finite, not {sm_scale}")
    problem = describe(operands, options)
    launch = choose_launch(problem, backend, table).launch
    if check_indices:
        check_index_values(problem, operands)

    total_q, heads, _ = problem.q.shape
    if out is None:
        out = operands.q.new_empty(total_q, heads, VALUE_WIDTH)
    else:
        _check_out(out, operands, (total_q, heads, VALUE_WIDTH))
    lse = out.new_empty((total_q, heads), dtype=torch.float32) if options.with_lse else None
    if out.is_cuda and out.get_device() != torch.cuda.current_device():
        with torch.cuda.device(out.device):
            launch(operands, float(sm_scale), out, lse)
    else:  # a needless change of device would cost host time
        launch(operands, float(sm_scale), out, lse)
    return out, lse
