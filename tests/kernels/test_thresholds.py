"""Both sides of each size and value at which a kernel takes another path.

Where kernels put a threshold in different places, a test sweeps all the places that it could be.
"""

import pytest
import torch

from mla_decode import BlockTable, Contiguous, DenseCache, ExtraCache, Fp8Cache, TokenIndices, TopK
from mla_decode.core.device import describe_device
from mla_decode.kernels.interface import Tiling
from tests.support.cases import (
    DEVICE,
    GPU,
    INTERPRETED,
    SM_SCALE,
    Case,
    assert_each_row_close,
    assert_exact,
    indptr,
    ints,
    make_cache,
    make_case,
    normal,
)
from tests.support.selections import selection, sparse_case

LONGEST_TILE = 32 if INTERPRETED else 128

on_gfx950_too = pytest.mark.also_emulated("gfx950")


def assert_exact_in_each_row(result, case):
    assert_exact(result, case)
    assert_each_row_close(result[0], case.expected()[0])


def usual_case(lengths, kv_format="fp8", **options):
    """In the form that most tests have, so that it needs no compilation of its own."""
    return make_case(lengths, kv_format, "paged", **{"q_lens": [1] * len(lengths), **options})


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


@on_gfx950_too
def test_lengths_around_each_size_of_tile(kernel):
    """The last token has much of the weight, and NaN lies behind it."""

    def stress_the_last(q, sequences):
        for query, sequence in zip(q, sequences, strict=True):
            query[:, 512:], sequence[-1, 512:] = 1, 2

    edges = (16, 32, 64) if INTERPRETED else (16, 32, 64, 128, 256)
    case = usual_case(around(*edges), edit=stress_the_last)
    kernel.force(partitions=2)
    assert_exact_in_each_row(kernel(case), case)


@pytest.mark.parametrize("rows", [16, 17, 32, 33, 64, 65] + [128, 129, 512, 513] * GPU.is_gpu)
def test_rows_around_each_size_of_q_block(kernel, rows):
    """With one head, each row has a mask of its own."""
    case = make_case([rows + 3 if GPU.is_gpu else 30], "fp8", heads=1, q_lens=rows)
    kernel.force(partitions=2 if GPU.is_gpu else 1)
    assert_exact(kernel(case), case)


@on_gfx950_too
def test_sequences_around_each_scan_of_the_lengths(kernel):
    """There is a partition for each, or near enough, so that each is also found by a search."""
    busy = [128 * scan + step for scan in range(1, 5 if INTERPRETED else 9) for step in (-1, 0)]
    lengths = [3 * (sequence in busy) for sequence in range(busy[-1] + 1)]
    case = usual_case(lengths, q_lens=[min(length, 1) for length in lengths])
    for partitions in 1, len(busy):
        kernel.force(partitions=partitions)
        assert_exact(kernel(case), case)


@on_gfx950_too
@pytest.mark.parametrize("live", [127, 128, 255, 256, 383, 384] + [511, 512, 1024] * GPU.is_gpu)
def test_a_fall_in_qo_indptr_around_each_scan(kernel, live):
    """The stale sequences behind it name the real rows, and have other keys."""
    lengths = [9] + [0] * (live - 2) + [5, 4, 4, 4]
    case = usual_case(lengths, q_lens=[1] + [0] * (live - 2) + [1, 0, 0, 0])
    case.options["qo_indptr"][-3:] = ints([0, 1, 2])
    kernel.force(partitions=1)
    assert_exact(kernel(case), case)


@on_gfx950_too
def test_more_idle_rows_than_the_programs_clear_at_once(kernel):
    case = usual_case([0, 5, 0, 0, 0], q_lens=[1, 1, 3, 0, 1])
    padding = torch.full_like(case.q[:3], torch.nan)
    case.q = torch.cat([padding, case.q, padding])
    case.options["qo_indptr"] += 3
    assert_exact(kernel(case, max_sms=2), case)


@pytest.mark.parametrize(
    "splits", [4, 5, 16, 17, 64, 65] + [2, 3, 8, 9, 32, 33, 128, 129] * GPU.is_gpu
)
def test_splits_around_each_size_of_combine(kernel, pretend, splits):
    """The scores rise, so each round of a combine must rescale those before it."""

    def rise(q, sequences):
        q[..., -32:] = 3
        sequences[0][:, -32:] = torch.linspace(0, 1, len(sequences[0]))[:, None]

    if not GPU.is_gpu:
        pretend(describe_device(DEVICE).arch, sms=splits)
    case = make_case([splits * LONGEST_TILE], heads=1, width=512, edit=rise)
    kernel.force(partitions=splits)
    assert_exact(kernel(case, max_sms=None if GPU.is_gpu else splits), case)


@on_gfx950_too
@pytest.mark.parametrize(
    "heights",
    [(2, 5, 6, 8, 12, 22), (33, 45, 60, 66, 67, 78), (89, 100, 115, 0, 128, 0, 256, 0)],
    ids=["low", "middling", "high"],
)
def test_a_late_peak_of_each_height(kernel, heights):
    """Kernels let weights grow before they rescale or start again, each by its own margin.

    The values are near 2^40, the most that every kernel takes. One program has all the sequences,
    so a flat one behind a peak shows whether anything of that is left.
    """

    def peak(q, sequences):
        q[..., :512], q[..., 512:] = 0, 1
        for sequence, nats in zip(sequences, heights, strict=True):
            sequence[:, :512] *= 2.0**37
            sequence[:, 512:] = 0
            sequence[-1, 512:] = nats / (64 * SM_SCALE)

    case = usual_case([LONGEST_TILE + 2] * len(heights), "bf16", edit=peak)
    assert_exact_in_each_row(kernel(case, max_sms=1), case)


@pytest.mark.parametrize("kernel", ["portable"], indirect=True)
@pytest.mark.parametrize("length", [2**15, 2**15 + 1, 2**16 + 70])
def test_lengths_around_setting_an_accumulator_aside(kernel, length):
    def rise(q, sequences):
        q[..., 128:] = 1
        sequences[0][:] += torch.linspace(0, 2, length)[:, None]

    if not INTERPRETED:
        pytest.skip("only the interpreter takes such a tile; a GPU has a test with its own")
    case = make_case([length], width=160, q_gain=0.1, edit=rise)
    kernel.force(tiling=Tiling(4096, 16, 4, 2), partitions=1)
    assert_exact(kernel(case, batch_invariant=True), case)


@pytest.mark.parametrize("kernel", ["portable"], indirect=True)
def test_queries_around_the_smallest_that_fp16_can_be_scaled_to(kernel):
    """A row is raised by at most 2^126, which brings one of 2^-112 to the top of fp16's range."""

    def shrink(q, sequences):
        q *= 2.0 ** torch.arange(-120, -104)[:, None]
        q[0, 0] = 0
        sequences[0][:] *= 2.0**60

    case = make_case([40], "fp8", edit=shrink)
    case.options["sm_scale"] *= 2.0**50
    assert_exact_in_each_row(kernel(case), case)


@pytest.mark.parametrize("scale", [0.0, 2.0**-40, -0.01])
def test_a_second_cache_under_a_scale_of_zero_or_near_it(engine, scale):
    cache, picks = selection("fp8", (2, 9), seed=3)
    extra = ExtraCache(Fp8Cache(cache.data, scale), picks)
    case = sparse_case("fp8", (2, 9), q_gain=1.0, extra=extra)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("first_len", [0, LONGEST_TILE, LONGEST_TILE + 1])
def test_a_first_cache_that_ends_around_a_tile(kernel, first_len):
    extra = ExtraCache(*selection("v4", (1, LONGEST_TILE + 9), seed=3))
    case = sparse_case("v4", (1, LONGEST_TILE + 9), [first_len], q_gain=1.0, extra=extra)
    kernel.force(partitions=4)
    assert_exact(kernel(case), case)


@pytest.mark.parametrize("page_size", [1, 16, LONGEST_TILE, 2 * LONGEST_TILE])
def test_the_last_page_and_the_first_beyond_it(engine, page_size):
    """A page that holds whole tiles is looked up once for each. The length is one too many."""
    pool = make_cache(normal(4, page_size, 576), "bf16").data
    pool[0] = pool[3] = torch.nan
    cache = DenseCache(pool[1:3])
    q, options = make_case([1]).q, {"sm_scale": SM_SCALE, "causal": False}
    given = BlockTable(ints([[2, 1, -1, 0, 1]])[:, :4], ints([4 * page_size + 1]))
    meant = BlockTable(ints([[1, 0]]), ints([2 * page_size]))
    assert_exact(engine(Case(q, cache, given, options)), Case(q, cache, meant, options))


@pytest.mark.parametrize(
    "given",
    [
        Contiguous(ints([-1, 9])),
        TokenIndices(ints([-1, 11]), ints([0, 8, -1, *range(8), 0])[1:-1]),
        TopK(ints([[8, -1, *range(8), 0]])[:, :-1], ints([11])),
    ],
    ids=["contiguous", "indices", "topk"],
)
def test_the_last_slot_and_the_first_beyond_it(engine, given):
    case = make_case([10], causal=False)
    case.cache.data[0] = case.cache.data[9] = torch.nan
    case = case.replace(cache=DenseCache(case.cache.data[1:9]))
    meant = case.replace(addressing=Contiguous(indptr([8])))
    assert_exact(engine(case.replace(addressing=given)), meant)


def _spread_out(tensor, axis=0):
    """A copy whose third item along `axis` begins 2^31 elements in. Gaps cost a CPU nothing."""
    assert tensor.shape[axis] == 3
    strides = [2**30 if at == axis else step for at, step in enumerate(tensor.stride())]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@pytest.mark.parametrize("axis", [0, 1], ids=["tokens", "heads"])
def test_rows_of_q_and_out_beyond_32_bits(engine, axis):
    case = make_case([5, 0, 2 * LONGEST_TILE], "fp8", heads=3)
    out = _spread_out(torch.ones_like(case.q[..., :512]), axis)
    engine.force(partitions=3)
    assert_exact(engine(case.replace(q=_spread_out(case.q, axis)), out=out), case)


@pytest.mark.parametrize("rows", ["table", "entries", "tokens"])
def test_rows_of_indices_beyond_32_bits(engine, rows):
    if rows == "table":
        case = make_case([5, 20, 9], "fp8", "paged")
        far = BlockTable(_spread_out(case.addressing.table), case.addressing.lengths)
    else:
        case = sparse_case("fp8", (3, 9) if rows == "entries" else (1, 3, 9))
        far = TopK(_spread_out(case.addressing.indices, -2 % case.addressing.indices.dim()))
    assert_exact(engine(case.replace(addressing=far)), case)


@pytest.mark.emulated("gfx950")
@pytest.mark.slow
@pytest.mark.parametrize("spare_pages", [-2, 1])
def test_the_end_of_a_cache_around_2_gib(emulated, spare_pages):
    """Below that size the portable kernel takes AMD's buffer loads, whose offsets have 32 bits."""
    pages = 2**31 // (16 * 1152) + spare_pages
    data = torch.empty(pages, 16, 576, dtype=torch.bfloat16)
    data[-2:] = normal(2, 16, 576)
    table = BlockTable(ints([[pages - 1, pages - 2]]), ints([32]))
    case = make_case([1]).replace(cache=DenseCache(data), addressing=table)
    assert_exact(emulated("portable")(case), case)


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
@pytest.mark.parametrize(
    ("lengths", "heads", "q_len"),
    [
        ([4095, 4096, 4097, 4099, 8193], 2, 3),  # tokens at once, with a mask across that edge
        ([1024] * 5 + [1023, 2049, 2048], 2, 1),  # tokens of a group
        ([5] * 17, 64, 1),  # rows of a group
        ([9, 4], 128, 3),  # rows of a task
        ([9, 4], 257, 2),
        ([9, 4], 1025, 1),
    ],
)
def test_sizes_around_what_pytorch_takes_at_once(engine, lengths, heads, q_len):
    def rise(q, sequences):
        q[..., 128:] = 1
        for sequence in sequences:
            sequence[:, 128:] = torch.linspace(0, 3, len(sequence))[:, None]
            sequence[-1, 128:] = 7

    case = make_case(lengths, "fp8", "paged", heads=heads, q_lens=q_len, width=160, edit=rise)
    assert_exact_in_each_row(engine(case), case)
