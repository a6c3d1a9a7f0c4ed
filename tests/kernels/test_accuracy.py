"""`decode` against float64, on every engine."""

import pytest
import torch

from mla_decode import BlockTable, Contiguous, DenseCache, dequantize
from mla_decode.runtime.registry import KERNELS
from tests.support.cases import (
    ADDRESSINGS,
    DEVICE,
    FORMATS,
    GPU,
    PACKED_FORMATS,
    TASK_FORMATS,
    assert_exact,
    assert_rows_close,
    ints,
    make_case,
    planting,
    slow_except,
    spread_block_scales,
)

LENGTHS = [130, 1, 0, 64, 257]


@pytest.mark.parametrize("addressing", slow_except("paged", ADDRESSINGS))
@pytest.mark.parametrize("kv_format", FORMATS + PACKED_FORMATS)
def test_flat_and_peaked_scores(engine, kv_format, addressing):
    for q_gain in (1, 12):
        case = make_case(LENGTHS, kv_format, addressing, q_gain=q_gain)
        assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", FORMATS)
def test_fp16_queries(engine, kv_format):
    case = make_case([70, 33], kv_format, q_dtype=torch.float16, q_gain=12)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_one_planted_token_decides_the_output(engine, kv_format):
    positions = [0, 31, 32, 63, 64, 127, 128, 139]
    case = make_case([140] * 8, kv_format, edit=planting(positions))
    planted = dequantize(case.cache)[[140 * b + at for b, at in enumerate(positions)], :, :512]
    engine.force(partitions=19)
    out, _ = engine(case)
    assert_rows_close(out, planted.double().expand(-1, 16, -1))


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("partitions", [1, 3, 7, 20] + [2, 13, 50, 131] * (DEVICE.type == "cuda"))
def test_every_token_counts_once_wherever_the_cuts_fall(kernel, kv_format, partitions):
    lengths = [700, 3, 0, 129] if DEVICE.type == "cpu" else [20000, 3, 0, 129, 5000]
    case = make_case(lengths, kv_format, q_gain=0)
    kernel.force(partitions=partitions)
    result = kernel(case)
    assert result[1][:, 0].double().exp().round().tolist() == lengths  # each weight is 1
    assert_exact(result, case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_scores_that_keep_rising_or_falling(engine, kv_format):
    def slopes(q, sequences):
        for query, sequence, slope in zip(q, sequences, (0.7, 2.5, 9, -9), strict=True):
            query[:, 512:] = slope
            sequence[:, 512:] = torch.linspace(-4, 4, len(sequence))[:, None]

    case = make_case([400] * 4, kv_format, edit=slopes)
    engine.force(partitions=1)
    assert_exact(engine(case), case)


def test_the_largest_values_under_rising_scores(engine):
    """Weights grow past 1 before a row's max is raised. These sums leave them a margin of 2^28."""
    if engine.backend == "gfx950":
        pytest.skip("its range is narrower")

    def rise(q, sequences):
        q[..., :512], q[..., 512:] = 0, 2.5
        sequences[0][:, :512] = 2.0**90
        sequences[0][:, 512:] = torch.linspace(-8, 8, 512)[:, None]

    case = make_case([512], "bf16", edit=rise)
    engine.force(partitions=1)
    assert_exact(engine(case), case)


def test_mxfp4_with_widely_differing_block_scales(engine):
    case = make_case([200, 65], "mxfp4", edit=spread_block_scales)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("width", [576, 512])
def test_bf16_queries_beyond_the_range_of_an_fp16_cache(engine, width):
    def grow(q, sequences):
        q *= 2.0 ** (20 + torch.arange(64) % 5)[:, None]

    case = make_case([100, 40], "fp16", heads=64, width=width, edit=grow)
    case.options["sm_scale"] *= 2.0**-21
    assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.parametrize("power", [-40, 40])
def test_bf16_queries_keep_their_range(engine, kv_format, power):
    def rescale(q, sequences):
        q *= 2.0**power
        for sequence in sequences:
            sequence *= 2.0**-power

    case = make_case([100, 40], kv_format, edit=rescale)
    assert_exact(engine(case), case)


@pytest.mark.parametrize(
    ("heads", "kv_format"), [(1, "fp8"), (12, "mxfp4"), (32, "mxfp4"), (40, "fp8"), (128, "bf16")]
)
def test_any_head_count(engine, heads, kv_format):
    case = make_case([150, 9], kv_format, heads=heads)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("q_lens", [2, [3, 0, 1, 9]], ids=["equal", "ragged"])
def test_several_query_tokens(engine, q_lens, causal):
    case = make_case([65, 20, 1, 4], "fp8", q_lens=q_lens, causal=causal)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("width", [512, 320, 288, 160])
@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
def test_other_widths(engine, kv_format, width):
    """The slot behind each sequence's last token is NaN, and must not leak in."""
    case = make_case([130, 0, 7], kv_format, "paged", width=width, q_lens=2, heads=8, q_gain=8)
    engine.force(partitions=3)
    assert_exact(engine(case), case)


def _every_tiling(gpu, formats):
    return [
        pytest.param(name, kernel, tiling, id=f"{name}-{kernel.name}-{'-'.join(map(str, tiling))}")
        for name in formats
        for kernel in KERNELS
        for tiling in kernel.tilings(name, gpu)
    ]


@pytest.mark.parametrize(
    ("kv_format", "owner", "tiling"), _every_tiling(GPU, [*TASK_FORMATS, "v3.2", "v4", "v4.1-fp8"])
)
def test_every_tiling_of_this_device(request, kernel, kv_format, owner, tiling):
    if request.node.callspec.params["kernel"] != owner.name:
        pytest.skip("a tiling of another kernel")
    case = make_case([500, 70], kv_format, "paged", heads=max(16, tiling.block_m - 8))
    kernel.force(kernel=owner.name, tiling=tiling, partitions=3)
    limit = 5e-2 if tiling.arithmetic == "native-fp8" else 5e-3
    assert_rows_close(kernel(case)[0], case.expected()[0], limit)


@pytest.mark.parametrize("kernel", ["portable"], indirect=True)
@pytest.mark.parametrize("kv_format", [*TASK_FORMATS, "v3.2", "v4"])
def test_the_portable_kernel_in_its_form_for_amd(kernel, pretend, kv_format):
    if GPU.is_gpu:
        pytest.skip("only the interpreter can take one target for another")
    pretend("gfx950")
    case = make_case([200, 70], kv_format, "paged", q_lens=2, heads=8, q_gain=8)
    assert_exact(kernel(case), case)


def test_tensors_at_odd_addresses(engine):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    case = make_case([50, 17])
    moved = case.replace(q=shifted(case.q), cache=DenseCache(shifted(case.cache.data)))
    assert_exact(engine(moved), case)


def test_out_is_filled_and_returned(engine):
    case = make_case([40, 0])
    out = case.q.new_full((2, 16, 512), torch.nan)
    result = engine(case, out=out)
    assert result[0] is out
    assert_exact(result, case)


@pytest.mark.parametrize("total_q", [0, 2])
def test_an_empty_cache(engine, total_q):
    case = make_case([1, 1])
    nothing = {"cache": DenseCache(case.cache.data[:0]), "addressing": Contiguous(ints([0, 0, 0]))}
    out, lse = engine(case.replace(q=case.q[:total_q], **nothing))
    assert out.shape == (total_q, 16, 512) and not out.any() and lse.isneginf().all()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_a_million_tokens(kernel, kv_format):
    """A block table that repeats a few pages, and has one more at its very end."""
    case = make_case([16 * 1024, 16], kv_format, "paged")
    table = case.addressing.table[:1, :1024].repeat(1, 64)
    table[0, -1] = case.addressing.table[1, 0]
    case = case.replace(q=case.q[:1] * 3, addressing=BlockTable(table, ints([2**20])))
    assert_exact(kernel(case), case)
