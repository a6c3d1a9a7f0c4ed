"""The schedule as Hopper's producers follow it: they take a split before they test for the end."""

import random

import pytest
import torch
import triton
import triton.language as tl

from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.common.plan import Plan, specify, stand_in_arguments
from mla_decode.kernels.common.scheduler import find_place, find_range, take_split
from mla_decode.kernels.interface import Tiling
from mla_decode.kernels.triton_compat import Binary
from mla_decode.problem.describe import describe_call
from tests.support.cases import DEVICE, make_case


@triton.jit
def _follow(queries, batch, results, S: tl.constexpr):
    """Notes the tokens of each partition, or -1 if it did not come to an end."""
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
