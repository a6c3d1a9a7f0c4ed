"""Attention in plain PyTorch, for any device. It reads the lengths, so on a GPU it waits."""

from ...formats.catalog import FORMATS
from ...problem.describe import Problem
from ..common.split_kv import SHARED_FEATURES
from ..interface import Config, Kernel, Launch
from .attention import TorchLaunch


class TorchKernel(Kernel):
    name = "torch"
    backends = ("torch",)
    accepts = SHARED_FEATURES | {
        *(f"{cache_format.name} cache" for cache_format in FORMATS),  # it reads their descriptions
        *(f"width {cache_format.key_width}" for cache_format in FORMATS),
        "extra cache", "fp16 q", "batch invariance",
        "unaligned q", "unaligned out", "unaligned cache",
    }  # fmt: skip

    def is_default(self, problem: Problem) -> bool:
        return True

    def prepare(self, problem: Problem, config: Config) -> Launch:
        return TorchLaunch(problem)
