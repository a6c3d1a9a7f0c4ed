"""Says which kernel a shape takes: as a call runs, or beforehand on any machine."""

import dataclasses
import functools
import sys
from typing import Any

import torch

from ...core.device import Device
from ...kernels.interface import Config
from ...problem.describe import Problem, describe_call
from ...runtime.dispatch import choose
from ...runtime.registry import KERNELS
from ..inputs import BENCHMARK_SHAPES, task_config
from ..task import TaskInput, flatten_task
from .settings import SplitTable, runs_if_installed


def _kernel_line(problem: Problem, config: Config | None) -> str:
    """One shape, with its kernel and splits."""
    shape = problem.shape
    line = f"batch {shape.batch}, kv_len {shape.kv_len}, {shape.kv_format}: "
    if config is None:
        return line + "no kernel of this file can run it"
    splits = "" if config.kernel == "torch" else f", splits {config.partitions}"
    return f"{line}kernel {config.kernel}{splits}"


@functools.cache
def _say_once(line: str) -> None:
    """Writes to stderr, which the leaderboard's report shows."""
    print(line, file=sys.stderr)


def show_kernel(data: TaskInput, kv_format: str | None, backend: str | None, table: Any) -> None:
    """Says which kernel this call takes, unless that has been said."""
    problem = describe_call(*flatten_task(data, kv_format, backend))
    _say_once(_kernel_line(problem, choose(problem, table).config))


def benchmark_problems(kv_format: str, device: Device) -> list[Problem]:
    """The leaderboard's eight calls on `device`, scaled up from a call of one token on the CPU."""
    q, indptr = torch.empty(1, 16, 576, dtype=torch.bfloat16), torch.arange(2, dtype=torch.int32)
    kv_data = {
        "fp8": (q.new_empty(1, 1, 576, dtype=device.fp8_dtype), torch.ones(1, dtype=torch.float32)),
        "bf16": q.new_empty(1, 1, 576),
        "mxfp4": (q.new_empty(1, 1, 288).byte(), q.new_empty(1, 24).byte()),
    }
    data = q, kv_data, indptr, indptr, task_config(1, 16, 1, 1)
    small = describe_call(*flatten_task(data, kv_format, None))
    variant = dataclasses.replace(small.variant, device=device)
    shapes = [small.shape._replace(batch=b, kv_len=kv_len) for b, kv_len in BENCHMARK_SHAPES]
    return [dataclasses.replace(small, variant=variant, shape=s, total_q=s.batch) for s in shapes]


def preview_kernels(kv_format: str | None, backend: str | None, table: SplitTable) -> None:
    """Prints what the leaderboard's shapes would take on the device that the rows are for."""
    print(f"The settings are valid. On {table.device.name}, if nothing fails to import:")
    for problem in benchmark_problems(kv_format or "fp8", table.device):
        allowed = [kernel for kernel in KERNELS if backend in (None, *kernel.backends)]
        able = {kernel.name: kernel for kernel in allowed if runs_if_installed(kernel, problem)}
        configs = [config for config in table.configs(problem) if config.kernel in able]
        unlisted = [kernel for kernel in able.values() if backend or kernel.is_default(problem)]
        configs += [kernel.default_config(problem) for kernel in unlisted]
        print(_kernel_line(problem, configs[0] if configs else None))
