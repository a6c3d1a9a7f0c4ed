"""The one place that chooses among Hopper's kernels, their tilings and their partitions.

A model estimates a call's time from its start, its tiles, its splits and its combine. Its constants
are microseconds, estimated from trials on an H100 and an H200.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...formats.base import CacheFormat
from ...problem.describe import Problem, Variant
from ..common.split_kv import count_q_blocks, usable_sms
from ..interface import Config, Tiling

COMPUTE_BOUND = Tiling(64, 64, 12, 3)
# The memory-bound kernel's stages, so that an SM has about 64 KB of each format in flight.
_STAGES = {
    "bf16": 2, "fp16": 2, "fp8": 3, "v3.2": 3, "v3.2-no-rope": 3, "v4": 3, "v4.1-fp8": 3,
    "v4.1-fp4": 6,
}  # fmt: skip
TILINGS: dict[str, tuple[Tiling, ...]] = {
    name: (Tiling(16, 16, 12, stages), COMPUTE_BOUND) for name, stages in _STAGES.items()
}
MXFP4 = Tiling(64, 16, 12, 3)
TILINGS["mxfp4"] = MXFP4, COMPUTE_BOUND
# A sparse prefill's keys come from L2, which can keep a third stage busy.
PREFILL = Tiling(16, 16, 12, 3)
for _name in "bf16", "fp16":
    TILINGS[_name] += (PREFILL,)

# By `block_m`: for an SM to compute a token of a 16-bit cache, of plain fp8, and with block scales.
_TOKEN_TIMES = {16: (0.016, 0.02, 0.023), 64: (0.025, 0.028, 0.033)}
_MXFP4_TOKEN_TIME = 0.018  # in its own kernel
_SPLIT_TIMES = {16: 2.5, 64: 4.5}  # to take in Q and store a result
_START = 3.0  # from the launch to the first tile
_COMBINE = 2.5  # beyond its bytes
_CREW, _MOST_SPLITS_IN_A_WARP = 0.7, 32  # beyond those, the combine's warps must exchange sums
_MEMORY_BYTES = 3.05e6  # in a microsecond, by all SMs together
_SM_BYTES = 4.4e4  # by one
_PARTIAL_BYTES = 1.8e6  # written, then read and combined
_SHORT_LENGTH = 2048
_FEWEST_TOKENS = 64  # that are worth a partition


class Choice(NamedTuple):
    tiling: Tiling
    partitions: int


class Work(NamedTuple):
    """As much as the host knows."""

    rows: int  # of each sequence
    batch: int
    length: int  # the most that the mean can be
    may_be_less: bool
    may_differ: bool
    from_l2: bool  # whether most keys come from there
    sms: int


def has_equal_lengths(problem: Problem) -> bool:
    """Whether the host may expect that. Only speed depends on it."""
    dtypes = problem.variant.dtypes
    if problem.shape.addressing == "topk":
        return dtypes.kv_extents is None and dtypes.extra_extents is None
    return problem.options.equal_length is not None


def rereads_keys(problem: Problem) -> bool:
    """Whether each key is selected several times over, as in a sparse prefill."""
    shape = problem.shape
    slots = problem.kv.slots + (problem.extra.slots if problem.extra else 0)
    return shape.addressing == "topk" and shape.batch * shape.kv_len > 4 * slots


def _work_of(problem: Problem) -> Work:
    """Lengths are rounded up to three bits, so that a growing context meets few of these."""
    shape = problem.shape
    spare = max(shape.kv_len.bit_length() - 3, 0)
    return Work(
        rows=shape.rows or 1,
        batch=shape.batch or 1,
        length=-(-shape.kv_len >> spare) << spare or 1,
        may_be_less=shape.addressing in ("paged", "indices"),
        may_differ=not has_equal_lengths(problem),
        from_l2=rereads_keys(problem),
        sms=usable_sms(problem),
    )


def upkeep_steps(tiling: Tiling, batch: int) -> int:
    """What a split costs beyond its tiles, in the scheduler's steps.

    It is also the least that a partition takes, so a few sequences are better off with less.
    """
    return (64 if tiling.block_n == 16 and batch <= 4 else 128) // tiling.block_n


def _microseconds(kv: CacheFormat, work: Work, choice: Choice, equal: bool) -> float:
    tiling, partitions = choice
    q_blocks = count_q_blocks(work.rows, tiling, work.sms)
    items = work.batch * -(-work.rows // (q_blocks * tiling.block_m))
    tiles = items * -(-work.length // tiling.block_n)
    if not equal:  # the scheduler leaves partitions empty rather than give them less than an upkeep
        partitions = min(partitions, -(-tiles // upkeep_steps(tiling, work.batch)) + items - 1)
    kind = 2 if kv.sections[0].block else int(kv.scale_place == "cache")
    token_time = _MXFP4_TOKEN_TIME if tiling == MXFP4 else _TOKEN_TIMES[tiling.block_m][kind]
    token_time = max(token_time, kv.token_bytes / _SM_BYTES)
    on_one_sm = token_time * tiling.block_n * -(-tiles // partitions)
    on_all = 0 if work.from_l2 else tiles * tiling.block_n * kv.token_bytes / _MEMORY_BYTES
    time = _START + (on_one_sm**6 + on_all**6) ** (1 / 6)  # the larger, or more if they are close
    aligned = equal and (items % partitions == 0 or partitions % items == 0)
    time += (-(-items // partitions) + (not aligned)) * _SPLIT_TIMES[tiling.block_m]
    if not (aligned and partitions <= items):
        partials = partitions + min(items, partitions) * (not aligned)
        rows = min(work.rows, q_blocks * tiling.block_m)
        time += _COMBINE + partials * rows * 1024 / _PARTIAL_BYTES
        time += _CREW * (partitions > _MOST_SPLITS_IN_A_WARP * items)
    return time


def _cost(kv: CacheFormat, work: Work, choice: Choice) -> float:
    """The lengths are on the device, and a block table may be far wider than they are.

    So this is the product of two times: with the longest lengths that fit, and with short ones.
    """
    short = work
    if work.may_be_less:
        short = work._replace(length=min(-(-work.length // 2), _SHORT_LENGTH))
    longest = _microseconds(kv, work, choice, equal=True)
    return longest * _microseconds(kv, short, choice, equal=not work.may_differ)


def _partition_counts(work: Work, tiling: Tiling) -> Iterator[int]:
    """As many as there is room and work for, and the most that cut between equal sequences."""
    most = min(
        work.sms // count_q_blocks(work.rows, tiling, work.sms),
        work.batch * -(-work.length // max(tiling.block_n, _FEWEST_TOKENS)),
    )
    yield most
    if not work.may_differ:  # lengths tend to be powers of two, which these divide evenly
        yield 1 << most.bit_length() - 1
    yield min(most, _MOST_SPLITS_IN_A_WARP * work.batch)
    if work.batch <= most:
        yield from (most // work.batch * work.batch, work.batch)
    else:
        yield next(count for count in range(most, 0, -1) if work.batch % count == 0)


@functools.lru_cache(maxsize=4096)
def _cheapest(kv: CacheFormat, work: Work, tilings: tuple[Tiling, ...]) -> Choice:
    choices = {Choice(t, count): None for t in tilings for count in _partition_counts(work, t)}
    return min(choices, key=functools.partial(_cost, kv, work))


def _default_tilings(variant: Variant, rows: int) -> tuple[Tiling, ...]:
    if variant.dtypes.max_scores is not None:  # only a sparse prefill asks for them
        return (COMPUTE_BOUND if rows > 16 else PREFILL,)
    tilings = TILINGS[variant.kv.format.name]
    return tilings[:2] if rows > 16 else tilings[:1]


def contending_tilings(problem: Problem) -> tuple[Tiling, ...]:
    """All that `default_choice` can take for these rows, whatever the batch and the lengths."""
    shape, variant = problem.shape, problem.variant
    if not variant.batch_invariant:
        return _default_tilings(variant, shape.rows)
    # A row's bits depend on the tiling, so here only the model may decide it.
    sms = variant.device.sms
    typical = Work(
        shape.heads, sms, 4096, may_be_less=False, may_differ=False, from_l2=False, sms=sms
    )
    return (_cheapest(variant.kv.format, typical, _default_tilings(variant, shape.heads)).tiling,)


def default_choice(problem: Problem) -> Choice:
    tilings = contending_tilings(problem)
    if problem.variant.batch_invariant:
        return Choice(tilings[0], usable_sms(problem))
    return _cheapest(problem.variant.kv.format, _work_of(problem), tilings)


def cheapest_partitions(problem: Problem, tiling: Tiling) -> int:
    return _cheapest(problem.variant.kv.format, _work_of(problem), (tiling,)).partitions


def successor_of(stored: Config, kv_format: str) -> Config:
    """Tables of versions 1 and 2 can name "hopper-wide", and tilings of kernels that are gone.

    Such an entry keeps its partitions, and takes the kernel that now serves its rows.
    """
    tilings, old = TILINGS.get(kv_format, ()), stored.tiling
    if stored.kernel not in ("hopper", "hopper-wide") or old is None or not tilings:
        return stored
    if old in tilings:
        return stored._replace(kernel="hopper")
    return Config("hopper", COMPUTE_BOUND if old.block_m > 16 else tilings[0], stored.partitions)
