"""Compile a launch for a GPU that is not there."""

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from mla_decode import generate_input
from mla_decode.config import LaunchConfig, Tiling
from mla_decode.dispatch import triton_launch
from mla_decode.hardware import Hardware
from mla_decode.kernels.hopper_eviction import copies_take_policy
from mla_decode.kernels.merge import merge_kernel
from mla_decode.kernels.quantize_q import quantize_q_kernel
from mla_decode.kernels.write import write_kernel
from mla_decode.problem import Operands, Options, describe

TARGETS = {
    "gfx950": GPUTarget("hip", "gfx950", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
}
SHARED_MEMORY = {"gfx950": 160 * 1024, "gfx942": 64 * 1024, "sm_90": 227 * 1024, "sm_80": 99 * 1024}


def compile_kernel(kernel: Any, arguments: tuple[Any, ...], arch: str, **options: Any) -> Any:
    """Specializes on the CPU tensors in `arguments` just as a launch would on a GPU's."""
    backend = make_backend(TARGETS[arch])
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, given = bind(*arguments, **options)
    parsed, *source = kernel._pack_args(backend, options, bound, specialization, given)
    source_type = GluonASTSource if kernel.is_gluon() else ASTSource
    with copies_take_policy():
        return triton.compile(source_type(kernel, *source), TARGETS[arch], parsed.__dict__)


def example_launch(
    arch: str,
    kv_format: str,
    tiling: Tiling,
    addressing: str = "contiguous",
    invariant: bool = False,
) -> tuple[Any, tuple[Any, ...]]:
    """A launch and its arguments: the leaderboard's call, or an engine's paged one with an LSE."""
    task_format = {"fp16": "bf16", "fp8_fnuz": "fp8"}.get(kv_format, kv_format)
    q, kv_data, qo_indptr, extents, _ = generate_input(2, 1, 64, heads=tiling.rows, device="cpu")
    kv, scale = (kv_data["bf16"], None) if task_format == "bf16" else kv_data[task_format]
    if kv_format == "fp16":
        q, kv = q.half(), kv.half()
    elif kv_format == "fp8_fnuz":
        kv = kv.view(torch.float8_e4m3fnuz)
    indices = lse = None
    if addressing != "contiguous":
        indices, lse = extents, torch.empty(q.shape[:2])
    if addressing == "paged":
        kv, extents, indices = kv.unflatten(0, (8, 16)), extents[1:], extents[1:, None]
    operands = Operands(q, kv, scale, qo_indptr, extents, indices)
    kind = "dense" if scale is None else task_format
    problem = describe(operands, Options(kind, addressing, None, True, lse is not None, invariant))
    launch: Any = triton_launch(problem, Hardware(arch, arch, 128), LaunchConfig(tiling, 128))
    return launch, launch.arguments(operands, 1.0, q.new_empty((*q.shape[:2], 512)), lse)


def compile_small_kernels(arch: str) -> list[int]:
    """The sizes of the binaries of all kernels but the two that decode."""
    launch, decoding = example_launch(arch, "bf16", Tiling("portable", 32, 16, 4, 2), "paged")
    q, codes, indptr, scale = decoding[0], decoding[0].view(torch.uint8), decoding[6], decoding[-2]
    quantizing = q, 9216, 576, 1.0, indptr, indptr, 2, 64, codes, scale, arch == "gfx942"
    calls = [(merge_kernel, (*decoding[-4:-1], launch.workers, launch.spec))]
    calls += [(quantize_q_kernel, (*quantizing, dynamic)) for dynamic in (False, True)]
    for kv_format, *cache in ("bf16", q, q), ("fp8", codes, scale), ("mxfp4", codes, codes):
        calls += [(write_kernel, (q, 576, indptr, 64, *cache, kv_format, 16, 9216, 576, 288, 18))]
    return [len(compile_kernel(kernel, arguments, arch).kernel) for kernel, arguments in calls]
