"""The gfx950 kernel's machine code on the emulator, against float64."""

import re

import pytest
import torch

from devtools.emulator import ORDERS
from mla_decode import BlockTable, ExtraCache, Fp8Cache, PackedCache, RoundRobin, TopK, dequantize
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
    slow_except,
    spread_block_scales,
)
from tests.support.gfx950_cases import GFX950_SPARSE_CACHES, two_cache_case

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
@pytest.mark.parametrize("addressing", slow_except("contiguous", ADDRESSINGS))
def test_ragged_lengths_beside_nan(emulated, kv_format, addressing):
    case = usual_case([700, 1, 0, 33, 129], kv_format, addressing, q_gain=3)
    assert_exact(emulated("gfx950")(case), case)


@pytest.mark.parametrize(
    "kv_format", ["fp8", "mxfp4", pytest.param("bf16", marks=pytest.mark.slow)]
)
def test_causal_rows_in_several_blocks_with_ordinary_loads(emulated, kv_format):
    case = make_case([140, 2], kv_format, "paged", q_lens=[3, 4], heads=18, page_size=7)
    run = emulated("gfx950")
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


@pytest.mark.parametrize(("first", "second", "heads"), GFX950_SPARSE_CACHES)
def test_the_sparse_models_beside_nan(emulated, first, second, heads):
    case = two_cache_case(first, second, 150, [130, 9, 0, 0], [150, 0, 70, 0], heads)
    assert_exact(emulated("gfx950")(case), case)


def test_fp32_scales_that_are_no_powers_of_two(emulated):
    case = two_cache_case("v3.2", None, 150, [150, 1], None, heads=32)
    scales = case.cache.data[..., 512:528].view(torch.float32)
    scales *= (normal(*scales.shape) / 3).exp()
    case.q *= 4
    assert_exact(emulated("gfx950")(case), case)


@pytest.mark.slow
def test_a_steep_rise_in_the_second_cache_repeats_both(emulated):
    case = two_cache_case("v4.1-fp8", "v4.1-fp4", 150, [70], [70])
    cache, picks = vars(case.options["extra"]).values()
    case.q[0, ::2] = 8 * dequantize(cache).flatten(0, 1)[picks.indices[0, :70].max()]
    assert case.expected()[1].max() > 200
    assert_exact(emulated("gfx950")(case, max_sms=1), case)


@pytest.mark.slow
def test_a_cache_with_no_slots_has_no_scales_to_read(emulated):
    case = two_cache_case("v4.1-fp8", "v4.1-fp4", 150, [70], [0])
    expected = case.expected()[0]
    nothing = PackedCache(case.options["extra"].cache.data[:0], "v4.1-fp4")
    extra = ExtraCache(nothing, case.options["extra"].addressing)
    assert_rows_close(emulated("gfx950")(case, extra=extra)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kv_format", "width"), [("fp16", 576), ("fp8", 512)])
def test_fp16_q(emulated, kv_format, width):
    case = usual_case([330, 1, 70], kv_format, q_dtype=torch.float16, q_gain=12, width=width)
    assert_exact(emulated("gfx950")(case), case)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", SCORES)
def test_fp16_weights_follow_the_row_max(emulated, pattern):
    case = usual_case([384], "fp16", q_dtype=torch.float16, edit=scoring(SCORES[pattern][0]))
    out, _ = emulated("gfx950")(case, max_sms=1)
    assert_rows_close(out, case.expected()[0], 6e-4)


@pytest.mark.slow
def test_batch_invariant_bits_ignore_a_row_that_takes_a_second_pass(emulated):
    def late_peak(q, sequences):
        sequences[1][290, 512:] = 4

    case = usual_case([70, 300], "fp8", edit=late_peak)
    run = emulated("gfx950")
    calm = run(case, batch_invariant=True)
    assert_exact(calm, case)
    case.q[1, 0, 512:] = 12  # a score of 128
    stirred = run(case, batch_invariant=True, max_sms=1)
    assert_exact(stirred, case)
    assert all(torch.equal(a[:, 1:], b[:, 1:]) for a, b in zip(calm, stirred, strict=True))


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


def test_the_emulator_catches_a_team_that_does_not_wait_for_its_readers(emulated):
    def remove_the_barriers_before_requests(listing):
        listing = re.sub(r"s_barrier(?=\s*;;#ASMEND)", "", listing)  # ours, and then Triton's
        return re.sub(r"s_barrier(?=(?:(?!s_barrier|v_mfma).)*?load_lds)", "", listing, flags=re.S)

    case = two_cache_case("v4", None, 150, [150], None, heads=64)
    with pytest.raises(AssertionError, match="relative error"):
        run = emulated("gfx950", edit=remove_the_barriers_before_requests)
        assert_exact(run(case, max_sms=1), case)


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
