"""The schedule by itself: who takes which tokens, and on which die."""

import collections
import itertools
import random
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.common.plan import Plan, specify, stand_in_arguments
from mla_decode.kernels.common.scheduler import find_place, find_range, take_split
from mla_decode.kernels.interface import Tiling
from mla_decode.kernels.triton_compat import Binary, Constants
from mla_decode.problem.describe import describe_call
from tests.support.cases import DEVICE, make_case


@triton.jit
def _follow(queries, batch, results, S: tl.constexpr):
    """Notes the tokens of each partition, or -1 if it did not come to an end.

    Like a kernel that requests its first tile early, it takes a split before it tests for the end.
    """
    place, near = find_place(batch.q_blocks, S), tl.arange(0, 16)
    cursor = find_range(batch, place, near, tl.arange(0, 32), S)
    more, splits, tokens = place.partition * 0 + 1, 0, 0
    while (more != 0) & (splits < 12):
        split, cursor = take_split(batch, cursor, place, near, S)
        tokens += tl.maximum(split.stop - split.start, 0)
        more, splits = (cursor.step < cursor.stop).to(tl.int32), splits + 1
    tl.store(results.scratch + tl.program_id(0), tl.where(more != 0, -1, tokens))


@pytest.mark.parametrize("seed", range(6))
def test_every_partition_ends_and_each_token_is_taken_once(seed):
    draw, lengths = random.Random(seed), [0] * 100
    for sequence in draw.sample(range(100), 3):
        lengths[sequence] = draw.randint(1, 150)
    case, tiling = make_case(lengths, heads=1), Tiling(64, 16, 4, 1)
    operands, options, factors = flatten_call(case.q, case.cache, case.addressing, 1.0)
    problem = describe_call(operands, options, factors)
    plan = Plan(problem, tiling, partitions=[2, 5, 16][seed % 3])
    stand_ins = stand_in_arguments(problem.variant, specify(problem.variant, tiling, False))
    tokens = torch.zeros(plan.programs, device=DEVICE)

    arguments = plan.arguments(operands, factors, case.q, None, tokens)
    Binary(_follow, stand_ins).launcher((plan.programs, 1, 1))(*arguments, stand_ins[-1])

    assert tokens.min() >= 0 and tokens.sum() == sum(lengths)


class _Target(NamedTuple):
    arch: str
    many_q_blocks: bool = True


@triton.jit
def _note_place(places, q_blocks, S: tl.constexpr):
    place = find_place(q_blocks, S)
    tl.store(places + 2 * tl.program_id(0), place.partition)
    tl.store(places + 2 * tl.program_id(0) + 1, place.q_block)


def _places(arch, partitions, q_blocks):
    """The (partition, Q block) of each program."""
    places = torch.zeros(partitions * q_blocks, 2, dtype=torch.int32, device=DEVICE)
    _note_place[(len(places),)](places, q_blocks, Constants(_Target(arch)))
    return [tuple(place) for place in places.tolist()]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("partitions", "q_blocks"), [(8, 8), (16, 3), (38, 2), (21, 3), (1, 5)])
def test_on_amd_the_q_blocks_of_a_partition_share_a_die(arch, partitions, q_blocks):
    places, dies = _places(arch, partitions, q_blocks), collections.defaultdict(set)
    assert sorted(places) == list(itertools.product(range(partitions), range(q_blocks)))
    for program, (partition, _) in enumerate(places):
        dies[partition].add(program % 8)
    extra_reads = sum(len(its_dies) - 1 for its_dies in dies.values())
    assert extra_reads <= (7 if partitions % 8 else 0)


@pytest.mark.parametrize("arch", ["sm_90", "gfx90a"])
def test_elsewhere_they_have_adjacent_numbers(arch):
    assert _places(arch, 9, 3) == list(itertools.product(range(9), range(3)))
