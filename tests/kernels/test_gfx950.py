"""The gfx950 kernel's machine code on the emulator, against float64."""

import re

import pytest
import torch

from devtools.emulator import ORDERS
from mla_decode import BlockTable, Fp8Cache, RoundRobin, TopK
from tests.support.cases import (
    ADDRESSINGS,
    TASK_FORMATS,
    assert_exact,
    assert_rows_close,
    indptr,
    ints,
    make_case,
    normal,
    planting,
    spread_block_scales,
)

pytestmark = pytest.mark.emulated("gfx950")

each_format = pytest.mark.parametrize("kv_format", TASK_FORMATS)


def usual_case(lengths, kv_format, addressing="paged", **options):
    """With the operands of the listing's tests, whose compiled kernels it then shares."""
    return make_case(lengths, kv_format, addressing, q_lens=[1] * len(lengths), **options)


def scoring(score_at):
    """An edit that adds about `score_at(positions)` nats to the scores of every other head."""

    def edit(q, sequences):
        q[..., 512:] = 0
        q[:, ::2, 512:] = 12  # so that a RoPE part of ones scores 32
        for sequence in sequences:
            sequence[:, 512:] = score_at(torch.arange(len(sequence)))[:, None] / 32

    return edit


@each_format
@pytest.mark.parametrize("addressing", ADDRESSINGS)
def test_ragged_lengths_beside_nan(emulated, kv_format, addressing):
    case = usual_case([700, 1, 0, 33, 129], kv_format, addressing, q_gain=3)
    assert_exact(emulated("gfx950")(case), case)


@each_format
def test_causal_rows_in_several_blocks_with_ordinary_loads(emulated, kv_format):
    case = make_case([260, 2, 130], kv_format, "paged", q_lens=[3, 4, 1], heads=12, page_size=7)
    run = emulated("gfx950", sms=15)
    run.force(partitions=5)  # 15 programs, so that numbering them by die is no identity
    assert_exact(run(case), case)
    assert not re.search(r"load_lds.* nt\b", run.gpu.launches[0].listing)


@each_format
def test_tokens_at_the_edges_of_waves_and_tiles_count(emulated, kv_format):
    positions = [0, 15, 16, 31, 32, 63, 64, 127, 128, 129]
    case = usual_case([130] * len(positions), kv_format, edit=planting(positions))
    assert_exact(emulated("gfx950")(case), case)


SCORES = {  # the nats at each position, and the passes that they take
    "sink": (lambda at: 12.0 * (at == 0), 1),
    "rising": (lambda at: at / 8, 1),
    "falling": (lambda at: -at / 1, 1),
    "far below zero": (lambda at: at * 0 - 256.0, 1),
    "steeply rising": (lambda at: at / 1, 2),
    "late peak": (lambda at: 128.0 * (at == 370), 2),
}


@each_format
@pytest.mark.parametrize("pattern", SCORES)
def test_only_a_steep_rise_takes_a_second_pass(emulated, kv_format, pattern):
    score_at, passes = SCORES[pattern]
    case, run = (
        usual_case([384], kv_format, edit=scoring(score_at)),
        emulated("gfx950", tracing=True),
    )
    assert_exact(run(case, max_sms=1), case)
    trace = run.gpu.launches[0].trace
    first_product = next(instruction for instruction in trace if "mfma" in instruction.opcode)
    steps = sum(instruction is first_product for instruction in trace)
    assert steps == passes * (6 if kv_format == "bf16" else 3)


@each_format
def test_peaked_scores_in_shared_splits(emulated, kv_format):
    case = usual_case([900, 300], kv_format, q_gain=64)
    assert_exact(emulated("gfx950")(case), case)


@each_format
def test_nan_in_slot_0_stays_in_its_own_sequence(emulated, kv_format):
    case = usual_case([1, 70], kv_format, "contiguous", edit=lambda q, kv: kv[0].fill_(torch.nan))
    out, _ = emulated("gfx950")(case)
    assert out[0].isnan().all()
    assert_rows_close(out[1:], case.expected()[0][1:])


def test_rounded_weights_still_add_up_to_one(emulated):
    def level_values(q, sequences):
        sequences[0][:, :512] = 255 / 128  # where bf16's steps are finest

    case = usual_case([320], "bf16", edit=level_values, q_gain=64)
    assert (emulated("gfx950")(case, max_sms=1)[0] == 255 / 128).all()


def test_mxfp4_scales_that_differ_widely(emulated):
    case = usual_case([300, 70], "mxfp4", edit=spread_block_scales)
    assert_exact(emulated("gfx950")(case), case)


@each_format
def test_absent_tokens_are_skipped_even_if_they_fill_the_first_tile(emulated, kv_format):
    case = usual_case([400, 40], kv_format, "indices")
    case.addressing.kv_indices[:150] = case.addressing.kv_indices[200::3] = -1
    case.addressing.kv_indices[400:] = -1
    assert_exact(emulated("gfx950")(case, max_sms=1), case)


@pytest.mark.parametrize("wild", [2**31 - 1, -(2**31), 5000])
def test_wild_pages_and_lengths_stay_inside_every_tensor(emulated, wild):
    case = usual_case([100, 100, 100], "mxfp4")
    expected, _ = case.expected()
    case.addressing.table[0, 2], case.addressing.lengths[2] = wild, wild
    assert_rows_close(emulated("gfx950")(case)[0][1:2], expected[1:2])


def test_pages_beyond_4_gib(emulated):
    case = usual_case([200], "fp8")
    pages, first = len(case.cache.data), 2**32 // (16 * 576) + 1
    data = torch.empty(first + pages, 16, 576, dtype=torch.uint8)  # only what is touched is mapped
    data[first:] = case.cache.data.view(torch.uint8)
    table = BlockTable(case.addressing.table[:, :-1] + first, case.addressing.lengths)
    far = case.replace(cache=Fp8Cache(data, case.cache.scale), addressing=table)
    assert_exact(emulated("gfx950")(far), case)


def test_more_sequences_than_the_scheduler_reads_at_once(emulated):
    case = usual_case([40, *[0] * 300, 150, 9], "fp8")
    assert_exact(emulated("gfx950")(case), case)


def test_top_k_with_a_sink_and_q_as_a_pair(emulated):
    case = make_case([300], "fp8", q_lens=3, heads=8)
    chosen = torch.randint(-20, 300, (3, 200), generator=torch.Generator().manual_seed(0))
    case = case.replace(addressing=TopK(ints(chosen), ints([200, 0, 77])))
    case.options["sink"] = normal(8) + 5
    pair = case.replace(q=(case.q[..., :512].clone(), case.q[..., 512:].clone()))
    assert_exact(emulated("gfx950")(pair), case)


def test_a_shard_into_fp32(emulated):
    case = make_case([150, 3], "bf16", "indices", q_lens=4, heads=4)
    case.options |= {"shard": RoundRobin(1, 2, ints([300, 7])), "qo_indptr": indptr([4, 4])}
    out, _ = emulated("gfx950")(case, out=torch.empty(8, 4, 512))
    assert_rows_close(out, case.expected()[0], 2e-3)


@pytest.mark.parametrize("order", ORDERS)
def test_the_order_of_waves_changes_no_bit(emulated, order):
    case = usual_case([300, 20, 200], "fp8", "contiguous")
    first = emulated("gfx950", order=order)(case)
    assert_exact(first, case)
    other = ORDERS[ORDERS.index(order) - 1]
    assert torch.equal(first[0], emulated("gfx950", order=other)(case)[0])


def _drop_a_token(listing):
    """Zeroes the first weight in each lane."""
    loop = listing.index("v_mfma")
    return listing[:loop] + re.sub(
        r"v_exp_f32_e32 (\w+), .*", r"v_mov_b32 \1, 0", listing[loop:], count=1
    )


def _weaken_the_waits_by_one_tile_load(listing):
    return re.sub(r"vmcnt\((18|19)\)", "vmcnt(20)", listing)


def _remove_the_merges_barrier(listing):
    """The last one before the waves read each other's accumulators."""
    read = listing.index("ds_read_b128", listing.rindex("ds_write_b128"))
    before, _, after = listing[:read].rpartition("s_barrier")
    return before + after + listing[read:]


def _pick_the_wrong_half(listing):
    return re.sub(r"(v_cvt_scalef32_pk_bf16_fp8 .*) op_sel:\[1,0,0\]", r"\1", listing, count=1)


@pytest.mark.parametrize(
    "plant",
    [_drop_a_token, _weaken_the_waits_by_one_tile_load, _remove_the_merges_barrier,
     _pick_the_wrong_half],
)  # fmt: skip
def test_the_emulator_catches_a_planted_fault(emulated, plant):
    case = usual_case([300], "fp8", "contiguous")
    assert_exact(emulated("gfx950")(case, max_sms=1), case)
    with pytest.raises(AssertionError, match="relative error"):
        assert_exact(emulated("gfx950", edit=plant)(case, max_sms=1), case)
