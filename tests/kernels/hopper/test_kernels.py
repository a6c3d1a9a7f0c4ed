"""What is particular to Hopper's kernels, against float64, on a GPU or in the emulator.

`EMULATE=sm_90 pytest` runs every test of every kernel in that way too.
"""

import pytest
import torch

import mla_decode
from devtools.cuda_emulator import Fault, emulate_hopper
from mla_decode.flash_mla import flash_mla_with_kvcache
from tests.support.cases import (
    GPU,
    PACKED_FORMATS,
    TASK_FORMATS,
    assert_exact,
    assert_rows_close,
    make_case,
    task_answer,
)

pytestmark = pytest.mark.also_emulated("hopper", "hopper-wide")


@pytest.fixture
def hopper(kernel, pretend):
    if kernel.name != "hopper":
        pytest.skip("a test of Hopper's kernels")
    if not GPU.is_gpu:
        pretend("sm_90", 132)
    return kernel


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4", *PACKED_FORMATS])
def test_each_format_on_peaked_scores(hopper, kv_format):
    case = make_case([130, 1, 0, 257], kv_format, "paged", q_lens=2, q_gain=12, page_size=7)
    hopper.force(partitions=3)
    assert_exact(hopper(case), case)


@pytest.mark.parametrize("splits", [4, 5, 20, 21, 40, 41, 80, 81, 132])
def test_each_way_to_combine(hopper, splits):
    """Every 16th token holds an equal share of the output, so each split has some."""

    def plant(q, sequences):
        q[..., 512:], sequences[0][1::16, 512:] = 3.0, 4.0

    length = (64 if hopper.is_wide else 32) * (splits + 1)
    case = make_case([length], "bf16", heads=3, q_gain=0.1, edit=plant)
    case.addressing = mla_decode.Contiguous(case.addressing.kv_indptr, len(case.cache.data) - 2)
    hopper.force(partitions=splits)
    assert_exact(hopper(case), case)


@pytest.mark.parametrize("batch", [16, 17, 33, 50])
def test_more_splits_than_one_round_of_the_plan_holds(hopper, batch):
    case = make_case([1 + b % 5 for b in range(batch)], "bf16", heads=3)
    hopper.force(partitions=1 + batch // 50)
    assert_exact(hopper(case), case)


@pytest.mark.parametrize("partitions", [2, 4, 7, 8])
@pytest.mark.parametrize("lengths", [[80] * 4, [80, 80, 90, 70], [0, 0, 0, 320]], ids=str)
def test_an_expectation_of_equal_lengths_changes_no_result(hopper, lengths, partitions):
    case = make_case(lengths, "bf16", heads=3)
    promised = case.replace(addressing=mla_decode.Contiguous(case.addressing.kv_indptr, 80))
    hopper.force(partitions=partitions)
    assert_exact(hopper(promised), case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize(("batch", "partitions"), [(2, 12), (5, 7), (6, 3)])
def test_the_grid_barrier_of_custom_kernel(hopper, kv_format, batch, partitions):
    if hopper.is_wide:
        pytest.skip("it has none")
    data = mla_decode.generate_input(batch, 1, 200, seed=0)
    hopper.force(partitions=partitions)
    out = mla_decode.custom_kernel(data, kv_format=kv_format, backend="hopper")
    assert_rows_close(out, task_answer(data, kv_format))


@pytest.mark.parametrize("partitions", [1, 5])
def test_the_lse_in_flash_mlas_form(hopper, partitions, monkeypatch):
    case = make_case([300, 0, 1], "bf16", "paged", q_lens=3, heads=3, page_size=64)
    hopper.force(partitions=partitions)
    monkeypatch.delattr(torch, "nan_to_num")  # the kernel writes it so by itself
    pages = case.cache.data[:, :, None], case.addressing.table, case.addressing.lengths
    _, lse = flash_mla_with_kvcache(case.q.unflatten(0, (3, 3)), *pages, 512, None, causal=True)
    expected = case.expected()[1].view(3, 3, 3).mT
    expected = expected.where(expected.isfinite(), torch.inf)
    torch.testing.assert_close(lse.double(), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.emulated("sm_90")
@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [
        ("hopper", "/ V.heads + 1;", "/ V.heads + 2;"),
        ("hopper", "row_sum[r] *= factors[r];", ""),
        ("hopper", "sync_named(FIRST_TEAM_BARRIER + role.team, TEAM_THREADS);", ""),
        ("hopper-wide", "wait_for_copies();", ""),
        ("hopper-wide", "* value_scale;", ";"),
    ],
    indirect=["kernel"],
)
def test_the_emulator_shows_planted_faults(hopper, old, new):
    def rise(q, sequences):
        q[..., 512:], sequences[0][:, 512:] = 3, torch.linspace(-2, 2, 300)[:, None]

    case = make_case([300, 5], "fp8", "paged", q_lens=2, edit=rise, page_size=7)
    hopper.force(partitions=1)
    assert_exact(hopper(case), case)
    with emulate_hopper(edit=(old, new)), pytest.raises((AssertionError, Fault)):
        hopper.force(partitions=1)
        assert_exact(hopper(case), case)
