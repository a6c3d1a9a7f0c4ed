"""Operands as engines hold them: bytes, pairs, strides, stale padding, and many batch mates."""

import random

import pytest
import torch

from mla_decode import BlockTable, Fp8Cache, Mxfp4Cache, decode
from tests.support.cases import (
    ADDRESSINGS,
    DEVICE,
    GPU,
    TASK_FORMATS,
    assert_exact,
    assert_rows_close,
    ints,
    make_case,
    normal,
    scatter_operands,
)


@pytest.mark.parametrize("kv_format", ["fp8", "fp8_fnuz"])
def test_fp8_as_bytes_under_a_float_scale(engine, kv_format):
    case = make_case([70, 9], kv_format, "paged")
    dtype = case.cache.data.dtype
    told = None if dtype == GPU.fp8_dtype else dtype
    held = Fp8Cache(case.cache.data.view(torch.uint8), case.cache.scale.item(), told)
    assert_exact(engine(case.replace(cache=held)), case)


def test_bytes_take_the_devices_encoding(pretend):
    pretend("gfx942")
    case = make_case([70, 9], "fp8_fnuz")
    held = Fp8Cache(case.cache.data.view(torch.uint8), case.cache.scale)
    out = decode(case.q, held, case.addressing, **case.options, backend="torch")
    assert_rows_close(out, case.expected()[0])


@pytest.mark.parametrize(("kv_format", "latent"), [("bf16", 512), ("fp8", 512), ("v4", 448)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_q_as_a_pair_and_out_with_heads_outermost(engine, kv_format, latent, dtype):
    case = make_case([300, 0, 9], kv_format, "paged", q_lens=2, heads=8, q_gain=4)
    pair = case.q[..., :latent].transpose(0, 1).contiguous().transpose(0, 1), case.q[..., latent:]
    memory = torch.full((8, 6, 640), 7, dtype=dtype, device=DEVICE)
    engine.force(partitions=3)
    out, _ = engine(case.replace(q=pair), out=memory[..., :512].transpose(0, 1))
    assert_rows_close(out, case.expected()[0])
    assert memory[..., 512:].eq(7).all()


def test_out_may_lie_between_the_rows_of_q(engine):
    case = make_case([40, 9])
    memory = torch.cat([case.q, torch.zeros_like(case.q)], 2)
    assert_exact(engine(case.replace(q=memory[..., :576]), out=memory[..., 576:-64]), case)
    with pytest.raises(ValueError, match="out must not share memory with q"):
        engine(case.replace(q=memory[..., :576]), out=memory[..., 568:-72])


@pytest.mark.parametrize("seed", range(16))
def test_any_strides_offsets_and_alignments(seed):
    """No backend is named where a GPU has a choice: its kernel must run this, or hand it over."""
    case, scattered = scatter_operands(seed)
    arguments = scattered.q, scattered.cache, scattered.addressing
    assert_exact(decode(*arguments, **scattered.options, backend="triton", return_lse=True), case)


def test_mxfp4_rows_that_hold_their_own_scales():
    case = make_case([100, 17], "mxfp4")
    rows = case.cache.data.new_zeros((len(case.cache.data), 308))
    rows[:, :288], rows[:, 288:306] = case.cache.data[:, 0], case.cache.scales
    cache = Mxfp4Cache(rows[:, :288], rows[:, 288:306])
    out = decode(case.q, cache, case.addressing, **case.options, backend="triton")
    assert_rows_close(out, case.expected()[0])


def test_slots_of_mxfp4_pages_whose_scales_alone_are_padded(engine):
    case = make_case([50, 14], "mxfp4")
    scales = case.cache.scales.view(torch.uint8)[:64].reshape(4, 16, -1)
    padded = torch.nn.functional.pad(scales, (0, 0, 0, 2))
    cache = Mxfp4Cache(case.cache.data[:64].view(4, 16, 288), padded[:, :16])
    assert_exact(engine(case.replace(cache=cache)), case)


def test_q_as_the_first_columns_of_584(engine):
    case = make_case([100, 17], "fp8")
    wide = torch.nn.functional.pad(case.q, (0, 8), value=torch.nan)
    assert_exact(engine(case.replace(q=wide[..., :576])), case)


@pytest.mark.parametrize("block", [3, 17])
def test_an_mxfp4_scale_of_255_is_nan(engine, block):
    case = make_case([5, 5], "mxfp4", edit=lambda q, sequences: q.abs_())
    case.cache.data[2], case.cache.scales[2, block] = 0xAA, 255  # as infinity, a score of -inf
    out, _ = engine(case)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("addressing", ADDRESSINGS)
@pytest.mark.parametrize("real", [8, 70])
@pytest.mark.slow
def test_stale_padding_never_changes_a_real_row(engine, addressing, real):
    case = make_case(
        [20] * real + [0, 9, 0, 30], "fp8", addressing, q_lens=[1] * real + [0] * 4, heads=4
    )
    case.q = torch.cat([case.q, case.q[:2]])
    for stale in [0, 0, 0, 0], [0, 1, 2, 3], [real, -7, 2**31 - 1, 1]:
        stale_indptr = ints([*range(real + 1), *stale])
        assert_exact(engine(case, qo_indptr=stale_indptr), case)


@pytest.mark.parametrize("padding", [3, 600])
@pytest.mark.slow
def test_empty_sequences_around_and_between_real_ones(engine, padding):
    case = make_case(
        [0] * padding + [130, 0, 0, 70] + [0] * padding + [5, 0], "fp8", "paged", heads=2
    )
    assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("heads", [3, 8, 64])
@pytest.mark.slow
def test_a_token_has_the_same_bits_verified_or_decoded_alone(engine, kv_format, heads):
    def jumps(q, sequences):  # so that some rows outgrow their running max while others do not
        draw = random.Random(0)
        for position in draw.sample(range(len(sequences[0])), 12):
            sequences[0][position] += q[draw.randrange(4), draw.randrange(heads)] * position / 600

    length = 962 if DEVICE.type == "cuda" else 258
    case = make_case([length], kv_format, "paged", q_lens=4, heads=heads, q_gain=1.5, edit=jumps)
    out, lse = engine(case, batch_invariant=True)
    assert_exact((out, lse), case)
    for token in range(4):
        pages = BlockTable(case.addressing.table, ints([length - 3 + token]))
        alone = engine(case.replace(q=case.q[token][None], addressing=pages), batch_invariant=True)
        assert torch.equal(alone[0][0], out[token]) and torch.equal(alone[1][0], lse[token])


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", ["fp8", "bf16", "mxfp4"])
def test_batch_invariance_over_a_million_tokens_with_a_mean(kernel, kv_format):
    def shift(q, sequences):
        sequences[0][:] += normal(576, seed=5) * 2

    case = make_case([2**14], kv_format, "paged", page_size=64, edit=shift)
    pages = BlockTable(case.addressing.table[:, :256].repeat(1, 64), ints([2**20]))
    out, _ = kernel(case.replace(addressing=pages), batch_invariant=True)
    assert_rows_close(out, case.expected()[0], limit=2.5e-3)  # little beyond bf16's own rounding


def test_an_accumulator_that_is_set_aside_is_rescaled(kernel):
    def rising(q, sequences):
        q[..., 128:] = 1
        sequences[0][:, 128:] = torch.linspace(0, 6, len(sequences[0]))[:, None]

    if not GPU.is_gpu:
        pytest.skip("too many tiles for the interpreter")
    case = make_case([2**16 + 70], "bf16", width=512, q_gain=0.1, edit=rising)
    case.options["sm_scale"] = 0.005
    assert_exact(kernel(case, batch_invariant=True), case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("lead", [8, 22, 40])
def test_the_error_bound_holds_behind_a_sink_token(engine, kv_format, lead):
    """The error is within 5e-3 of the output, and 1e-9 of the longest value for each token."""

    def sink(q, sequences):
        q[..., 512:], sequences[0][0] = 2, 0
        sequences[0][0, 512:] = lead / (128 * 576**-0.5)
        sequences[0][1:, 512:] = 0

    case = make_case([400], kv_format, edit=sink)
    out, expected = engine(case)[0], case.expected()[0]
    assert (out - expected).norm(dim=2).le(5e-3 * expected.norm(dim=2) + 1e-9 * 400 * 26).all()
    if lead == 8:
        assert_rows_close(out, expected)
