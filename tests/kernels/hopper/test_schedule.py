"""Hopper's schedule, addressing and masks, built for the host, give what the Triton kernels' do."""

import random
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from devtools.cuda_emulator import run_plan
from mla_decode import RoundRobin
from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.common.plan import Plan, specify
from mla_decode.kernels.common.scheduler import find_place, find_range, first_span, take_split
from mla_decode.kernels.common.slots import find_slots, load_entries
from mla_decode.kernels.common.softmax import count_visible
from mla_decode.kernels.hopper.choice import TILINGS, upkeep_steps
from mla_decode.kernels.hopper.plan import LaunchPlan
from mla_decode.kernels.interface import Config
from mla_decode.kernels.triton_compat import Constants
from mla_decode.problem.describe import describe_call
from tests.support.cases import ints, make_case

pytestmark = pytest.mark.emulated("sm_90")
MOST_SPLITS, FIELDS = 64, 8


@triton.jit
def _schedule(queries, batch, results, S: tl.constexpr):
    place, near = find_place(batch.q_blocks, S), tl.arange(0, 64)
    cursor = find_range(batch, place, near, tl.arange(0, 128), S)
    fields, ends = results.out + tl.program_id(0) * (64 * 8), tl.arange(0, 2)
    while cursor.step < cursor.stop:
        split, cursor = take_split(batch, cursor, place, near, S)
        if (split.rows > 0) & (split.start < split.stop):
            span = first_span(split, S)
            positions = tl.where(ends == 0, split.start, split.stop - 1)
            entries = load_entries(batch.kv, span, positions, S)
            slots, present = find_slots(batch.kv, span, entries, positions, S)
            tl.store(fields + ends, tl.where(ends == 0, split.first_row, split.rows))
            tl.store(fields + 2 + ends, positions + ends)
            tl.store(fields + 4 + ends, tl.where(present, slots, -1))
            tl.store(
                fields + 6 + ends, tl.maximum(count_visible(split, ends * (split.rows - 1), S), 0)
            )
            fields += 8


def _our_splits(case, tiling, partitions):
    operands, options, factors = flatten_call(case.q, case.cache, case.addressing, **case.options)
    plan = LaunchPlan(
        describe_call(operands, options, factors), Config("hopper", tiling, partitions)
    )
    splits = torch.zeros(plan.grid.programs, MOST_SPLITS, FIELDS, dtype=torch.int32)
    plan.source, plan.combine_grid = plan.source._replace(kernel="schedule"), None
    files = {"schedule.cu": Path(__file__).with_name("schedule.cu").read_text()}
    run_plan(plan, operands, factors, splits, None, files)
    return splits, plan.grid


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("addressing", "tiling"), [("contiguous", 0), ("paged", 0), ("indices", 1)]
)
def test_every_program_gets_the_same_splits(pretend, addressing, tiling, seed):
    pretend("sm_90", 24)
    draw, tiling = random.Random(seed), TILINGS["bf16"][tiling]
    batch = [1, 3, 40, 140, 7, 300][seed]
    lengths = [draw.choice([0, 1, 64, draw.randint(1, 3000 // batch + 20)]) for _ in range(batch)]
    lengths[0] += 70
    q_lens = [draw.choice([0, 1, 1, 2, 60 // batch]) + (b == 0) for b in range(batch)]
    case = make_case(lengths, "bf16", addressing, q_lens=q_lens, heads=12, page_size=7)
    if seed == 4:  # the last two sequences are stale
        case.options["qo_indptr"][-2] = 0
    if addressing == "paged":
        case.options["shard"] = RoundRobin(1, 3, ints(lengths) * 3, block=2)
    ours, grid = _our_splits(case, tiling, draw.choice([5, 11, 24]))

    operands, options, factors = flatten_call(case.q, case.cache, case.addressing, **case.options)
    problem, theirs = describe_call(operands, options, factors), torch.zeros_like(ours)
    their_plan = Plan(problem, tiling, grid.partitions)
    spec = specify(problem.variant, tiling, True)._replace(
        upkeep_steps=upkeep_steps(tiling, problem.shape.batch)
    )
    arguments = their_plan.arguments(operands, factors, theirs, None, theirs)
    _schedule[(their_plan.programs,)](*arguments, Constants(spec))

    ours[..., 6:].clamp_(min=0)
    assert theirs.any() and ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("tiling", TILINGS["bf16"][:2])
def test_two_partitions_halve_a_sequence_evenly(pretend, tiling):
    """Even though the host cannot know that these lengths are equal."""
    pretend("sm_90", 24)
    splits, _ = _our_splits(make_case([512] * 6, "bf16", "paged", heads=12), tiling, 12)
    assert splits[:, 0, 2:4].tolist() == [[0, 256], [256, 512]] * 6 and not splits[:, 1:].any()
