"""Compile a call for a GPU that is not there, through the package's own launch code."""

import dataclasses
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

import mla_decode as mla
from mla_decode.api.decoding import flatten_call
from mla_decode.core.device import Device
from mla_decode.formats.catalog import Cache, format_named
from mla_decode.kernels.interface import Config
from mla_decode.kernels.triton_compat import Binary
from mla_decode.problem.addressing import Addressing
from mla_decode.problem.describe import Problem, describe_call, shared_variant
from mla_decode.runtime.dispatch import choose
from mla_decode.runtime.registry import KERNELS
from mla_decode.tools.workload import make_cache

SMS = {
    "gfx90a": 104, "gfx942": 304, "gfx950": 256, "gfx1100": 48, "gfx1201": 32, "sm_75": 40,
    "sm_80": 108, "sm_89": 128, "sm_90": 132, "sm_100": 148, "sm_120": 170,
}  # fmt: skip


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def get_current_target(self) -> GPUTarget:
        if self._arch.startswith("sm_"):
            return GPUTarget("cuda", int(self._arch[3:]), 32)
        return GPUTarget("hip", self._arch, 64 if self._arch.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self._arch

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_for(arch: str, binary: Binary) -> Any:
    """Use one process for each AMD target: Triton's backend remembers the first."""
    triton.runtime.driver.set_active(_AbsentGpu(arch))
    return binary.compile()


def on_target(arch: str, *arguments: Any, **keywords: Any) -> Problem:
    """The problem that this call of `decode`, on CPU tensors, would be on that GPU."""
    problem = describe_call(*flatten_call(*arguments, **{"sm_scale": 1.0, **keywords}))
    variant = shared_variant(
        *(vars(problem.variant) | {"device": Device(arch, arch, SMS[arch])}).values()
    )
    return dataclasses.replace(problem, variant=variant)


def example_cache(kv_format: str, width: int | None = None, pages: int = 2) -> Cache:
    values = torch.zeros(pages, 64, format_named(kv_format, width).key_width)
    return make_cache(values, kv_format)


def example_problem(
    arch: str,
    kv_format: str,
    addressing: str = "contiguous",
    heads: int = 16,
    *,
    width: int | None = None,
    q_dtype: torch.dtype | None = None,
    extra: str | None = None,
    **keywords: Any,
) -> Problem:
    """The leaderboard's call if it is contiguous, or else an engine's, with an LSE."""
    indptr = torch.tensor([0, 1, 2], dtype=torch.int32)
    rows = indptr.expand(2, 3)
    where: dict[str, Addressing] = {
        "contiguous": mla.Contiguous(indptr),
        "indices": mla.TokenIndices(indptr, indptr),
        "paged": mla.BlockTable(rows, indptr[1:]),
        "topk": mla.TopK(rows),
    }
    usual: dict[str, Any] = (
        {"qo_indptr": indptr} if addressing == "contiguous" else {"return_lse": True}
    )
    if extra is not None:
        second = mla.ExtraCache(example_cache(extra), mla.TopK(rows, indptr[1:]))
        usual |= {"extra": second, "sink": torch.zeros(heads)}
    dtype = q_dtype or (torch.float16 if kv_format == "fp16" else torch.bfloat16)
    q = torch.zeros(2, heads, format_named(kv_format, width).key_width, dtype=dtype)
    return on_target(
        arch, q, example_cache(kv_format, width), where[addressing], **usual | keywords
    )


def compile_problem(problem: Problem, config: Config | None = None) -> list[Any]:
    """A Triton kernel's binaries, the one that decodes first."""
    config = config or choose(problem, None).config
    kernel = next(kernel for kernel in KERNELS if kernel.name == config.kernel)
    binaries = kernel.prepare(problem, config).binaries
    return [compile_for(problem.variant.device.arch, binary) for binary in binaries]
