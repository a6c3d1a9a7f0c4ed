"""What a kernel tells the dispatcher. A kernel's folder must import without Triton."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..core.device import Device
from ..problem.call import Factors, Operands
from ..problem.describe import Problem, Variant


class Tiling(NamedTuple):
    block_n: int  # tokens per loop step
    block_m: int  # query rows, which are (token, head) pairs, per program
    warps: int
    stages: int
    arithmetic: str = "exact"  # or, opt-in, "native-fp8" or "hardware-mxfp4"
    non_temporal: bool = False  # AMD's hint that the cache's bytes will not be read again


class Config(NamedTuple):
    kernel: str
    tiling: Tiling | None = None
    partitions: int = 1  # of the batch's tokens, which is split-KV; for aiter, of each sequence's


class Launch(Protocol):
    """All about a call that follows from its problem and config, worked out once."""

    @property
    def binaries(self) -> Sequence[Any]:
        """What it runs. The class of each has a `compile_together`, for `warmup`."""

    def __call__(self, operands: Operands, factors: Factors, out: Any, lse: Any) -> None: ...


def features_of(variant: Variant) -> tuple[str, ...]:
    """What a kernel must accept to run this. A new feature is refused until a kernel lists it."""
    kv, dtypes = variant.kv, variant.dtypes
    layouts = [kv] if variant.extra is None else [kv, variant.extra]
    optional = {
        "fp16 q": dtypes.q == torch.float16,
        "q as a pair": dtypes.q_rope is not None,
        "q scale": dtypes.q_scale is not None,
        "fp32 out": dtypes.out == torch.float32,
        "LSE": variant.with_lse,
        "largest scores": dtypes.max_scores is not None,
        "sink": dtypes.sink is not None,
        "extra cache": variant.extra is not None,
        "round-robin shard": variant.shard is not None,
        "batch invariance": variant.batch_invariant,
        "unaligned q": not variant.q_aligned,
        "unaligned out": not variant.out_aligned,
        "unaligned cache": not all(layout.aligned for layout in layouts),
    }
    return (
        *(f"{layout.format.name} cache" for layout in layouts),
        f"width {kv.format.key_width}",
        f"{variant.addressing} addressing",
        *(name for name, used in optional.items() if used),
    )


class Kernel:
    name: str  # in tuning tables
    backends: tuple[str, ...]  # the values of `backend=` that may choose it
    accepts: frozenset[str]  # in the words of `features_of`
    writes_flash_lse = False  # whether it heeds `Options.flash_lse_tokens`

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot run this, if it cannot."""
        return self.missing_feature(problem.variant)

    def missing_feature(self, variant: Variant) -> str | None:
        missing = [name for name in features_of(variant) if name not in self.accepts]
        return f"it takes no {missing[0]}" if missing else None

    def adopt(self, stored: Config, kv_format: str, device: Device) -> Config | None:
        """The config that a table's entry stands for, if the entry is one of this kernel's."""
        is_offered = stored.tiling is None or stored.tiling in self.tilings(kv_format, device)
        return stored if stored.kernel == self.name and is_offered else None

    def takes(self, problem: Problem, config: Config) -> bool:
        """Whether it can run this with a table's config."""
        return self.refusal(problem) is None

    def is_default(self, problem: Problem) -> bool:
        """Whether it may run this without being named by `backend=` or a table."""
        return problem.variant.device.is_gpu

    def is_exact(self, config: Config) -> bool:
        return config.tiling is None or config.tiling.arithmetic != "native-fp8"

    def tilings(self, kv_format: str, device: Device) -> Sequence[Tiling]:
        """All that it offers. Stored tables name them, so one that leaves needs an `adopt`."""
        return ()

    def default_config(self, problem: Problem) -> Config:
        return Config(self.name)

    def contenders(self, problem: Problem) -> Sequence[Tiling]:
        """If the batch or the lengths can change its default tiling: all that it chooses among."""
        return ()

    def candidates(self, problem: Problem) -> Iterable[Config]:
        """What `tune` should time."""
        return ()

    def prepare(self, problem: Problem, config: Config) -> Launch:
        raise NotImplementedError
