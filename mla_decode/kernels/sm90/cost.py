"""One model of a call's time on Hopper, which picks its kernel, tiling and partitions.

The constants are microseconds on an H100, from profiles of the cases in docs/performance.md.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...problem.describe import Problem, Variant
from ..common.split_kv import count_q_blocks, usable_sms
from ..interface import Tiling

_START = 4.0  # from the launch to the first tile
_GRID_BARRIER = 2.8  # with the wait for the last program
_SPLIT_PER_ROW = 0.09  # to take in Q, fill the pipeline and store a result
_MEMORY_BYTES = 3.05e6  # in a microsecond, by all SMs together
_SM_BYTES = 4.4e4  # by one
_PARTIAL_BYTES = 1.3e6  # written, then read and combined
_SHORT_LENGTH = 2048


class TileTimes(NamedTuple):
    """For an SM to compute 64 tokens of each kind of cache: a base, and more for each row."""

    plain: tuple[float, float]
    fp8: tuple[float, float]
    scaled: tuple[float, float]

    def of(self, kv_format: str, tiling: Tiling) -> float:
        kinds = {"bf16": self.plain, "fp16": self.plain, "fp8": self.fp8}
        base, per_row = kinds.get(kv_format, self.scaled)
        return (base + per_row * tiling.block_m) * tiling.block_n / 64


class Work(NamedTuple):
    """As much as the host knows."""

    rows: int  # of each sequence
    batch: int
    length: int  # the most that the mean can be
    may_be_less: bool
    may_differ: bool
    sms: int


def work_of(problem: Problem) -> Work:
    """Lengths are rounded up to three bits, so that a growing context meets few of these."""
    _, heads, q_len, batch, length, _, addressing, _ = problem.shape
    spare = max(length.bit_length() - 3, 0)
    length = -(-length >> spare) << spare
    padded = addressing in ("paged", "indices")
    may_differ = problem.options.equal_length is None and addressing != "topk"
    fields = heads * q_len or 1, batch or 1, length or 1, padded, may_differ, usable_sms(problem)
    return tuple.__new__(Work, fields)


def upkeep_steps(tiling: Tiling) -> int:
    """What a split costs beyond its tiles, in the scheduler's steps."""
    tokens = {16: 64, 32: 128, 64: 192}[tiling.block_m]
    return min(max(tokens // tiling.block_n, 1), 4)


def has_bf16_partials(variant: Variant, tiling: Tiling) -> bool:
    """Only for a bf16 output. Under 16 rows of a narrow cache they would gain nothing."""
    gains = tiling.block_m > 16 or variant.kv.format.name == "bf16"
    return gains and variant.dtypes.out == torch.bfloat16


def microseconds(
    variant: Variant, tiling: Tiling, tile_time: float, work: Work, partitions: int, equal: bool
) -> float:
    q_blocks = count_q_blocks(work.rows, tiling, work.sms)
    passes = -(-work.rows // (q_blocks * tiling.block_m))
    items, tile_bytes = work.batch * passes, tiling.block_n * variant.kv.format.token_bytes
    tiles = items * -(-work.length // tiling.block_n)
    aligned = equal and (items % partitions == 0 or partitions % items == 0)
    splits = -(-items // partitions) + (not aligned)  # of the slowest program
    on_one_sm = max(tile_time, tile_bytes / _SM_BYTES) * -(-tiles // partitions)
    on_all = tiles * tile_bytes / _MEMORY_BYTES
    time = _START + (on_one_sm**6 + on_all**6) ** (1 / 6)  # the larger, or more if they are close
    time += splits * tiling.block_m * _SPLIT_PER_ROW
    if not (aligned and partitions <= items):
        shared = partitions + min(items, partitions) * (not aligned)
        partials = shared * q_blocks * tiling.block_m
        size = 1024 if has_bf16_partials(variant, tiling) else 2048
        time += _GRID_BARRIER + partials * size / _PARTIAL_BYTES
    return time


def _partition_counts(work: Work, tiling: Tiling) -> Iterator[int]:
    """As many as there is room and work for, and the most that cut between equal sequences."""
    most = min(
        work.sms // count_q_blocks(work.rows, tiling, work.sms),
        work.batch * -(-work.length // tiling.block_n),
    )
    yield most
    if work.batch <= most:
        yield from (most // work.batch * work.batch, work.batch)
    else:
        yield next(count for count in range(most, 0, -1) if work.batch % count == 0)


def cheapest_partitions(
    variant: Variant, tiling: Tiling, tile_time: float, work: Work
) -> tuple[float, int]:
    """The lowest cost, and its count of partitions. `tile_time` is one SM's, to compute a tile.

    The lengths are on the device, and a block table may be far wider than they are. So the cost is
    the product of two times: with the longest lengths that fit, and with short ones that differ.
    """
    short = work
    if work.may_be_less:
        short = work._replace(length=min(-(-work.length // 2), _SHORT_LENGTH))

    def cost(partitions: int) -> float:
        longest = microseconds(variant, tiling, tile_time, work, partitions, True)
        equal = not work.may_differ
        return longest * microseconds(variant, tiling, tile_time, short, partitions, equal)

    return min((cost(count), count) for count in _partition_counts(work, tiling))
