"""The host's side of a split-KV kernel: its tilings, and how many partitions to make."""

import functools
import warnings
from collections.abc import Iterator, Sequence

import torch

from ...problem.describe import Problem, Variant
from ..fallback import Missing
from ..interface import Config, Kernel, Tiling

MOST_Q_BLOCKS = 8
OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)  # of those that CI tests

# What the shared code does by itself, so that every kernel built on it can accept them.
SHARED_FEATURES = frozenset({
    "contiguous addressing", "indices addressing", "paged addressing", "topk addressing",
    "q as a pair", "q scale", "fp32 out", "LSE", "largest scores", "sink", "round-robin shard",
})  # fmt: skip


@functools.cache
def installed_triton_refusal() -> Missing | None:
    """Refuses a Triton below the tested range, and warns of one above it."""
    tested = "mla_decode is tested on Triton {}.{} to {}.{}".format(*OLDEST_TRITON, *NEWEST_TRITON)
    try:
        from triton import __version__  # its distribution's name varies, so we ask the module
    except ImportError as error:
        return Missing(f"Triton does not import ({error}), and {tested}")
    release = tuple(int(part) for part in __version__.split(".")[:2])
    if release < OLDEST_TRITON:
        return Missing(f"Triton {__version__} is too old, as {tested}")
    if release > NEWEST_TRITON:
        advice = "`mla-decode bench` checks its results"
        warnings.warn(f"{tested}, and this is {__version__}: {advice}.", stacklevel=2)
    return None


@functools.cache
def triton_refusal(device: torch.device, is_gpu: bool) -> str | None:
    """Why a Triton kernel cannot run on this device, if it cannot."""
    if refusal := installed_triton_refusal():
        return refusal
    from ..triton_compat import INTERPRETED

    return None if is_gpu or INTERPRETED else f"it needs tensors on a GPU, not on {device}"


def usable_sms(problem: Problem) -> int:
    sms = problem.variant.device.sms
    return min(sms, problem.options.max_sms) if problem.options.max_sms else sms


def count_q_blocks(rows: int, tiling: Tiling, sms: int) -> int:
    """Programs that read the same tokens at the same time, so that all but one find them in L2."""
    return min(-(-rows // tiling.block_m), MOST_Q_BLOCKS, sms) or 1


class SplitKvKernel(Kernel):
    most_programs_per_sm = 4

    def __init__(self) -> None:
        self.cached_refusal = functools.cache(self.variant_refusal)
        self.usable_tilings = functools.cache(self._usable_tilings)
        self.default_tiling = functools.lru_cache(maxsize=4096)(self._default_tiling)

    def _usable_tilings(self, variant: Variant) -> Sequence[Tiling]:
        tilings = self.tilings(variant.kv.format.name, variant.device)
        return [tiling for tiling in tilings if self.fits(variant, tiling)]

    def _default_tiling(self, variant: Variant, rows: int) -> Tiling:
        """The first exact one of those that cover the rows in the fewest, smallest blocks."""
        return min(
            (t for t in self.usable_tilings(variant) if self.may_default_to(variant, t)),
            key=lambda t: (t.arithmetic != "exact", -(-rows // t.block_m), t.block_m),
        )

    def fits(self, variant: Variant, tiling: Tiling) -> bool:
        return True

    def may_default_to(self, variant: Variant, tiling: Tiling) -> bool:
        return True

    def resident_programs(self, problem: Problem, tiling: Tiling) -> int:
        """For each SM."""
        return 1

    def refusal(self, problem: Problem) -> str | None:
        return self.cached_refusal(problem.variant)

    def variant_refusal(self, variant: Variant) -> str | None:
        return (
            self.missing_feature(variant)
            or (None if self.usable_tilings(variant) else f"no tiling fits {variant.device.arch}")
            or self.compiler_refusal(variant)
        )

    def compiler_refusal(self, variant: Variant) -> str | None:
        """Asked last, so that users hear of a `Missing` compiler only where it costs them."""
        return triton_refusal(variant.torch_device, variant.device.is_gpu)

    def takes(self, problem: Problem, config: Config) -> bool:
        return super().takes(problem, config) and config.tiling in self.usable_tilings(
            problem.variant
        )

    def most_partitions(self, problem: Problem, tiling: Tiling) -> int:
        """Under `max_sms` there are no more programs than that, so they can occupy no more SMs."""
        per_sm = 1 if problem.options.max_sms else self.most_programs_per_sm
        sms = usable_sms(problem)
        return per_sm * sms // count_q_blocks(problem.shape.rows, tiling, sms)

    def default_partitions(self, problem: Problem, tiling: Tiling) -> int:
        batch, kv_len = problem.shape.batch, problem.shape.kv_len
        per_sm = 1 if problem.options.max_sms else self.resident_programs(problem, tiling)
        sms = usable_sms(problem)
        most = per_sm * sms // count_q_blocks(problem.shape.rows, tiling, sms)
        most = min(most, batch * -(-kv_len // tiling.block_n)) or 1
        # If lengths are equal, cuts between sequences save combining, which is worth idle SMs.
        for partitions in range(most, most * 9 // 10, -1):
            if partitions % batch == 0 or batch % partitions == 0:
                return partitions
        return most

    def default_config(self, problem: Problem) -> Config:
        shape, variant = problem.shape, problem.variant
        tiling = self.default_tiling(
            variant, shape.heads if variant.batch_invariant else shape.rows
        )
        return Config(self.name, tiling, self.default_partitions(problem, tiling))

    def candidates(self, problem: Problem) -> Iterator[Config]:
        shape, sms = problem.shape, usable_sms(problem)
        tilings = self.usable_tilings(problem.variant)
        rows = max(shape.rows, min(tiling.block_m for tiling in tilings))
        for tiling in tilings:
            if tiling.block_m < 2 * rows or tiling in self.contenders(problem):
                usual = self.default_partitions(problem, tiling)
                most = self.most_partitions(problem, tiling)
                counts = usual // 4, usual // 2, usual, usual * 2, sms, 2 * sms, shape.batch
                for partitions in sorted({max(1, min(count, most)) for count in counts}):
                    yield Config(self.name, tiling, partitions)
