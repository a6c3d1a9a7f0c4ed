"""Both sides of the sizes at which a launch is planned otherwise. Most change only its speed."""

import dataclasses
import itertools

import pytest
import torch
import triton
import triton.language as tl

from devtools.offline import example_problem
from mla_decode import BlockTable, DenseCache
from mla_decode.api.decoding import flatten_call
from mla_decode.kernels.common.plan import Plan, specify, stand_in_arguments
from mla_decode.kernels.common.scheduler import find_place, find_range
from mla_decode.kernels.interface import Tiling
from mla_decode.kernels.portable.loaders import code_type
from mla_decode.kernels.triton_compat import Binary
from mla_decode.problem.describe import describe_call
from mla_decode.runtime import dispatch
from tests.support.cases import DEVICE, ints, make_case

TILING = Tiling(64, 16, 4, 1)


def _config(arch, heads=16, batch=64, kv_len=8192, **keywords):
    problem = example_problem(arch, "fp8", heads=heads, **keywords)
    shape = problem.shape._replace(batch=batch, kv_len=kv_len)
    return dispatch.choose(dataclasses.replace(problem, shape=shape, total_q=batch), None).config


@pytest.mark.parametrize(
    ("heads", "max_sms", "q_blocks"),
    [(16, None, 1), (17, None, 2), (112, None, 7), (113, None, 8), (129, None, 8), (49, 3, 3)],
)
def test_q_blocks(heads, max_sms, q_blocks):
    plan = Plan(example_problem("sm_80", "fp8", heads=heads, max_sms=max_sms), TILING, 5)
    assert (plan.q_blocks, plan.programs) == (q_blocks, 5 * q_blocks)
    assert plan.many_q_blocks == (q_blocks > 1)


def test_a_17th_row_takes_another_tiling():
    assert [_config("sm_100", heads).tiling.block_m for heads in (16, 17)] == [16, 32]
    assert [_config("gfx950", heads).tiling.non_temporal for heads in (64, 65)] == [True, False]


@pytest.mark.parametrize(
    ("batch", "kv_len", "partitions"),
    [
        (91, 8192, 91),  # under a tenth of the SMs idle, for no sequence cut in two
        (90, 8192, 100),
        (182, 8192, 91),
        (13, 8192, 91),
        (1, 640, 10),  # a partition has at least a tile
        (1, 641, 11),
    ],
)
def test_partitions(batch, kv_len, partitions):
    config = _config("sm_100", batch=batch, kv_len=kv_len, max_sms=100)
    assert (config.tiling.block_n, config.partitions) == (64, partitions)


def test_the_first_nvidia_gpu_that_converts_fp8():
    assert [code_type("e4m3", arch) for arch in ("sm_87", "sm_89")] == [tl.uint8, tl.float8e4nv]


@pytest.mark.parametrize(("pages", "small"), [(2**17 - 2, True), (2**17, False)])
def test_a_cache_of_2_gib_takes_no_32_bit_offsets(pretend, pages, small):
    pretend("gfx950")
    case = make_case([1], "bf16", "paged", width=512)
    cache = DenseCache(case.q.new_empty(pages, 16, 512))
    problem = describe_call(*flatten_call(case.q, cache, case.addressing, 1.0))
    assert problem.variant.kv.under_2_gib == small


@triton.jit
def _note_range(queries, batch, results, S: tl.constexpr):
    cursor = find_range(batch, find_place(batch.q_blocks, S), tl.arange(0, 16), tl.arange(0, 64), S)
    notes = results.scratch.to(tl.pointer_type(tl.int32), bitcast=True) + 3 * tl.program_id(0)
    tl.store(notes, cursor.step)
    tl.store(notes + 1, cursor.stop)
    tl.store(notes + 2, cursor.sequence)


@pytest.mark.parametrize("batch", [63, 64, 300])
def test_the_line_of_steps_saturates(batch):
    """Wild lengths of 2^30 tokens, too many to run. The ranges must still follow one another."""
    case = make_case([1] * batch, "bf16", "paged", heads=1, page_size=256)
    table = case.addressing.table.new_empty(2**22).expand(batch, -1)
    call = flatten_call(case.q, case.cache, BlockTable(table, ints([2**30] * batch)), 1.0)
    problem, each = describe_call(*call), 2**30 // TILING.block_n + 1
    plan, notes = Plan(problem, TILING, partitions=5), torch.zeros(5, 3, device=DEVICE)
    stand_ins = stand_in_arguments(problem.variant, specify(problem.variant, TILING, False))

    arguments = plan.arguments(call[0], call[2], case.q, None, notes)
    Binary(_note_range, stand_ins).launcher((5, 1, 1))(*arguments, stand_ins[-1])

    cuts = [min(batch * each, 2**30 - 1) * partition // 5 for partition in range(6)]
    expected = [[start, stop, start // each] for start, stop in itertools.pairwise(cuts)]
    assert notes.view(torch.int32).tolist() == expected
