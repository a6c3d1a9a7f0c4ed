"""`mla-decode info`: the versions, the device, and which kernel takes a call."""

import contextlib
import importlib.metadata
import platform

import torch

from .. import __version__
from ..core.device import describe_device
from ..kernels.interface import Config, Kernel
from ..problem.describe import Problem
from ..runtime.dispatch import Choice, choose
from ..runtime.registry import KERNELS
from ..runtime.table_file import TuningTable
from .workload import Case, Workload

# Shown if they are installed. Their metadata is read, as importing some takes minutes.
_DISTRIBUTIONS = (
    "numpy", "amd-aiter", "aiter", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12",
    "transformers", "vllm", "sglang",
)  # fmt: skip


def _triton_version() -> str:
    try:
        from triton import __version__
    except ImportError as error:
        return f"does not import ({error})"
    return __version__


def describe_setup(device: torch.device) -> str:
    """The versions and the device, one on each line."""
    cuda, rocm, gpu = torch.version.cuda, torch.version.hip, describe_device(device)
    built_for = f"ROCm {rocm}" if rocm else f"CUDA {cuda}" if cuda else "no GPU"
    facts = {
        "mla_decode": __version__,
        "Python": f"{platform.python_version()}, on {platform.platform()}",
        "torch": f"{torch.__version__}, built for {built_for}",
        "Triton": _triton_version(),
    }
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    units = "SMs" if gpu.capability else "compute units"
    facts["device"] = f"{gpu.name} ({gpu.arch}, {gpu.sms} {units})" if gpu.is_gpu else gpu.name
    width = max(map(len, facts))
    return "\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items())


def describe_config(config: Config) -> str:
    if (tiling := config.tiling) is None:
        return f"{config.partitions} splits"
    sizes = "{arithmetic}, tile {block_n}, {block_m} rows, {warps} warps, {stages} stages"
    loads = ", non-temporal" * tiling.non_temporal
    return f"{sizes.format_map(tiling._asdict())}{loads}, {config.partitions} partitions"


def _verdict(kernel: Kernel, problem: Problem, choice: Choice | None) -> str:
    if choice is not None and kernel is choice.kernel:
        return "CHOSEN" if kernel.name == "torch" else f"CHOSEN: {describe_config(choice.config)}"
    if refusal := kernel.refusal(problem):
        return f"refuses: {refusal}"
    backend = problem.options.backend
    if backend is not None and backend not in kernel.backends:
        return f"could run it, but is not of backend {backend}"
    if backend is None and not kernel.is_default(problem):
        return "could run it, but only if a backend or a table names it"
    return "could run it, but another is preferred"


def info(
    cases: list[Case], device: torch.device, backend: str | None, table: TuningTable | None
) -> int:
    print(describe_setup(device))
    for case in cases:
        problem, choice = Workload(case, device).problem(backend), None
        try:
            choice = choose(problem, table)
        finally:  # the refusals matter most when no kernel is left
            print(f"\n{'custom_kernel' if case.is_task else 'decode'}: {case.label}")
            print(f"  {'kernel':12} {'backends':17} verdict")
            for kernel in KERNELS:
                backends = ", ".join(kernel.backends)
                print(f"  {kernel.name:12} {backends:17} {_verdict(kernel, problem, choice)}")
    return 0
