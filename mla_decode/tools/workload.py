"""A benchmark input with its float64 answer, for `bench` and `tune`."""

import sys

import torch

from ..addressing import Contiguous
from ..config import ERROR_LIMITS, LaunchConfig
from ..formats import unpack_cache
from ..inputs import BENCHMARK_SHAPES, generate_input
from ..leaderboard import TaskInput, task_addressing, task_cache
from ..problem import Operands, Options, Problem, describe
from ..reference import reference_decode

_CPU_SHAPES = [(batch, kv_len) for batch, kv_len in BENCHMARK_SHAPES if batch * kv_len <= 2**16]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def default_shapes(device: torch.device) -> list[tuple[int, int]]:
    if device.type == "cuda":
        return BENCHMARK_SHAPES
    progress("No GPU: running only the shapes that a CPU finishes within a minute.")
    return _CPU_SHAPES


def error_limit(choice: LaunchConfig | int | None) -> float:
    """For a Triton configuration, an aiter split count, or the PyTorch backend."""
    if isinstance(choice, int):
        return ERROR_LIMITS["native-fp8"]  # aiter rounds Q and the weights to fp8 too
    return ERROR_LIMITS["exact" if choice is None else choice.tiling.arithmetic]


def task_answer(data: TaskInput, kv_format: str) -> torch.Tensor:
    q, kv_data, qo_indptr, kv_indptr, config = data
    cache, sm_scale = task_cache(kv_data, kv_format), config["sm_scale"]
    out, _ = reference_decode(
        q, cache, Contiguous(kv_indptr), sm_scale=sm_scale, qo_indptr=qo_indptr
    )
    return out


class Workload:
    def __init__(self, batch: int, kv_len: int, kv_format: str, heads: int, q_len: int) -> None:
        self.data = generate_input(batch, q_len, kv_len, seed=0, heads=heads, formats=[kv_format])
        q, kv_data, qo_indptr, kv_indptr, _ = self.data
        self.expected = task_answer(self.data, kv_format)
        cache = task_cache(kv_data, kv_format)
        kind, kv, scale = unpack_cache(cache)
        equal_length = task_addressing(self.data, cache).equal_length
        self.problem: Problem = describe(
            Operands(q, kv, scale, qo_indptr, kv_indptr, None),
            Options(kind, "contiguous", equal_length, True, False, False),
        )
