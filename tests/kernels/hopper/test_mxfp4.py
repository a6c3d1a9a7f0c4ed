"""What is particular to cuda/mxfp4.cu: its teams, their row max, and the range of its scales."""

import pytest
import torch

from devtools.cuda_emulator import Fault, emulate_hopper
from mla_decode.kernels.hopper.choice import MXFP4
from tests.support.cases import (
    assert_each_row_close,
    assert_exact,
    make_case,
    planting,
    spread_block_scales,
)

pytestmark = pytest.mark.also_emulated("hopper")


@pytest.fixture
def mxfp4(kernel):
    if kernel.name != "hopper" or kernel.is_wide:
        pytest.skip("a test of Hopper's kernel for MXFP4")
    kernel.force(tiling=MXFP4, partitions=1)
    return kernel


def rising_case():
    """Scores rise all the way, each head's at its own rate, so every tile raises some row's max."""

    def rise(q, sequences):
        q[..., 512:] = torch.linspace(0, 12, q.shape[1])[:, None]
        sequences[0][:, 512:] = torch.linspace(-4, 4, 500)[:, None]

    return make_case([500, 5, 70], "mxfp4", "paged", q_lens=2, heads=7, edit=rise, page_size=7)


@pytest.mark.parametrize("partitions", [1, 3])
def test_rising_scores_under_a_causal_mask(mxfp4, partitions):
    mxfp4.force(partitions=partitions)
    out, lse = mxfp4(case := rising_case())
    assert_exact((out, lse), case)
    assert_each_row_close(out, case.expected()[0])


def test_a_deciding_token_in_each_quarter_of_each_teams_tile(mxfp4):
    """Each sequence has three tiles, so the rings are at another stage for each."""
    positions = [17 * quarter + 2 for quarter in range(9)]
    case = make_case([150] * 9, "mxfp4", "indices", edit=planting(positions))
    assert_exact(mxfp4(case), case)


@pytest.mark.parametrize("power", [-55, 0, 55])
def test_blocks_that_differ_widely_at_the_ends_of_the_range(mxfp4, power):
    def edit(q, sequences):
        spread_block_scales(q, sequences)
        q *= 2.0**-power
        sequences[0].mul_(2.0**power)

    case = make_case([200], "mxfp4", edit=edit)
    assert_exact(mxfp4(case), case)


@pytest.mark.gpu
def test_an_accumulator_that_is_set_aside_is_rescaled(mxfp4):
    def rise(q, sequences):
        q[..., 512:] = torch.linspace(1, 2, 16)[:, None]
        sequences[0][:, 512:] = torch.linspace(0, 6, len(sequences[0]))[:, None]

    case = make_case([2**16 + 4000], "mxfp4", q_gain=0.1, edit=rise)
    assert_exact(mxfp4(case, batch_invariant=True), case)


@pytest.mark.emulated("sm_90")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    acc.rescale(factors);\n  }", "  }"),
        ("      wgmma_wait<0>();\n      role.sync_team();", "      wgmma_wait<0>();"),
        ("      store_weights();\n      role.sync_team();", "      store_weights();"),
        ("token = role.token + 8 * row_of(i)", "token = role.lane / 4 + 8 * row_of(i)"),
    ],
)
def test_the_emulator_shows_planted_faults(mxfp4, old, new):
    with emulate_hopper(edit=(old, new)), pytest.raises((AssertionError, Fault)):
        assert_exact(mxfp4(case := rising_case()), case)
