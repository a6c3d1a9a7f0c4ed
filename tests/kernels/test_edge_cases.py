"""Faults that were reported against other MLA decoders.

In a *ramp*, q is zero and token j holds the value j, so a row that sees n tokens gives (n - 1) / 2.
A ramp is blind to the scores, so each case also runs on random values in each format.
"""

import math

import pytest
import torch

from mla_decode import (
    BlockTable,
    Contiguous,
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    TokenIndices,
    decode,
    merge_shards,
)
from tests.support.cases import (
    DEVICE,
    TASK_FORMATS,
    assert_exact,
    indptr,
    ints,
    make_cache,
    make_case,
)


def ramp(q, sequences):
    q.zero_()
    for sequence in sequences:
        sequence.copy_(torch.arange(len(sequence))[:, None])


class Data:
    def __init__(self, name):
        self.is_ramp = name == "ramp"
        self.kv_format = "bf16" if self.is_ramp else name

    def case(self, lengths, addressing="contiguous", **options):
        edit = {"edit": ramp} if self.is_ramp else {}
        return make_case(lengths, self.kv_format, addressing, **edit, **options)

    def check(self, result, case, ramp_values):
        assert_exact(result, case)
        if self.is_ramp:
            expected = torch.tensor(ramp_values, device=DEVICE)[:, None, None].expand_as(result[0])
            assert torch.equal(result[0].float(), expected.float())


@pytest.fixture(params=["ramp", *TASK_FORMATS])
def data(request):
    return Data(request.param)


@pytest.mark.parametrize("partitions", [1, 4, 16])
def test_empty_sequence(engine, data, partitions):
    case = data.case([3, 2, 1, 0])
    engine.force(partitions=partitions)
    result = engine(case)
    data.check(result, case, [1, 0.5, 0, 0])
    assert result[1][3].isneginf().all()


def test_padding_rows_are_written(engine, data):
    case = data.case([3, 2, 0], q_lens=[1, 1, 0])
    case.q = torch.cat([case.q, torch.full_like(case.q, torch.nan)])
    data.check(engine(case), case, [1, 0.5, 0, 0])
    case.q, case.options["qo_indptr"] = case.q.roll(1, 0), case.options["qo_indptr"] + 1
    data.check(engine(case), case, [0, 1, 0.5, 0])


def test_nan_behind_the_last_token_of_a_page(engine, data):
    case = data.case([13], "paged", page_size=4)
    data.check(engine(case), case, [6])


def test_splits_without_tokens(engine, data):
    case = data.case([1, 2, 33])
    engine.force(partitions=32)
    data.check(engine(case), case, [0, 0.5, 16])


@pytest.mark.slow
def test_a_split_that_the_causal_mask_hides(engine, data):
    case = data.case([130], q_lens=8)
    engine.force(partitions=16)  # a cut at every tile, so one at 128
    data.check(engine(case), case, [61 + i / 2 for i in range(8)])


@pytest.mark.parametrize("heads", [16, 128])
def test_each_query_token_has_its_own_mask(engine, data, heads):
    case = data.case([10], q_lens=6, heads=heads)
    data.check(engine(case), case, [2, 2.5, 3, 3.5, 4, 4.5])


@pytest.mark.parametrize("addressing", ["contiguous", "indices", "paged"])
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_offsets_beyond_32_bits(engine, data, boundary, addressing):
    case = data.case([13])
    small = case.cache.data.view(torch.uint8)
    crossing = boundary // small.shape[2]  # the slot in which a byte offset passes the boundary
    first = (crossing // 16 + 1) * 16 if addressing == "paged" else crossing - 5

    def far(rows):  # untouched memory costs a CPU nothing
        large = rows.new_empty(((first // 16 + 2) * 16, *rows.shape[1:]))
        large[first : first + len(rows)] = rows
        return large

    pages = far(small).view(case.cache.data.dtype).view(-1, 16, case.cache.data.shape[2])
    if data.kv_format == "mxfp4":
        cache = Mxfp4Cache(pages, far(case.cache.scales))
    else:
        cache = Fp8Cache(pages, case.cache.scale) if data.kv_format == "fp8" else DenseCache(pages)
    where = {
        "contiguous": Contiguous(ints([first, first + 13])),
        "indices": TokenIndices(indptr([13]), ints(range(first, first + 13))),
        "paged": BlockTable(ints([[first // 16]]), ints([13])),
    }
    data.check(engine(case.replace(cache=cache, addressing=where[addressing])), case, [6])


def test_pages_larger_than_one_token(engine, data):
    case = data.case([65], "paged", page_size=32)
    data.check(engine(case), case, [32])


def _captured(kernel, case):
    kernel(case)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(case)
    return graph, result


@pytest.mark.gpu
def test_a_graph_replays_after_other_shapes(kernel, data):
    case = data.case([13, 201])
    graph, result = _captured(kernel, case)
    other = data.case([1] * 201)
    for batch in range(1, 201):
        lengths = Contiguous(other.addressing.kv_indptr[: batch + 1])
        kernel(other.replace(q=other.q[:batch], addressing=lengths))
    torch.cuda.empty_cache()
    junk = [torch.full((2**power,), torch.nan, device=DEVICE) for power in range(4, 24)]
    graph.replay()
    data.check(result, case, [6, 100])
    assert all(tensor.isnan().all() for tensor in junk)


def _swap_sequences(case):
    for tensor in (case.addressing.table, case.addressing.lengths):
        tensor.copy_(tensor.flip(0))


def test_lengths_and_tables_rewritten_in_place(engine, data):
    case = data.case([13, 65], "paged")
    data.check(engine(case), case, [6, 32])
    _swap_sequences(case)
    data.check(engine(case), case, [32, 6])


@pytest.mark.gpu
def test_a_graph_replays_after_lengths_and_tables_change(kernel, data):
    case = data.case([13, 65], "paged")
    graph, result = _captured(kernel, case)
    graph.replay()
    data.check(result, case, [6, 32])
    _swap_sequences(case)
    graph.replay()
    data.check(result, case, [32, 6])


def test_the_lse_and_the_merge_share_a_base(engine, data):
    case = data.case([10])
    shards = [engine(case.replace(addressing=Contiguous(ints(span)))) for span in ([0, 2], [2, 10])]
    if data.is_ramp:
        assert [lse[0, 0].item() for _, lse in shards] == pytest.approx([math.log(2), math.log(8)])
    data.check(merge_shards(*zip(*shards, strict=True)), case, [4.5])


@pytest.mark.parametrize(
    ("dtype", "byte", "value"),
    [
        (torch.float8_e4m3fn, 0x40, 2),
        (torch.float8_e4m3fn, 0x80, 0),
        (torch.float8_e4m3fn, 0x7F, math.nan),
        (torch.float8_e4m3fnuz, 0x40, 1),
        (torch.float8_e4m3fnuz, 0x80, math.nan),
        (torch.float8_e4m3fnuz, 0x7F, 240),
    ],
)
def test_the_two_fp8_encodings(engine, dtype, byte, value):
    token = torch.full((1, 576), byte, dtype=torch.uint8, device=DEVICE).view(dtype)
    case = make_case([1], edit=ramp).replace(cache=Fp8Cache(token, torch.ones(1, device=DEVICE)))
    out, _ = engine(case)
    torch.testing.assert_close(out, torch.full_like(out, value), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("last", [0x7E, 0x7F, 0xFF])
def test_every_fp8_code_without_an_instruction_to_convert_it(pretend, last):
    if DEVICE.type == "cuda" and torch.version.hip:
        pytest.skip("the conversion is in PTX")
    pretend("sm_80")
    codes = torch.arange(576, device=DEVICE).to(torch.uint8)[None]
    codes[codes % 128 == 127], codes[0, 511] = 0, last
    cache = Fp8Cache(codes.view(torch.float8_e4m3fn), torch.ones(1, device=DEVICE))
    case = make_case([1], "fp8")
    out = decode(case.q, cache, case.addressing, sm_scale=1.0, backend="portable")
    expected = cache.data.float()[0, :512] if last == 0x7E else math.nan
    expected = torch.zeros_like(out) + expected
    torch.testing.assert_close(out.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_more_rows_than_a_grid_dimension_holds(engine):
    if DEVICE.type == "cpu" and engine.backend != "torch":
        pytest.skip("the interpreter has no such limit")
    rows = 2**16 + 1
    q = torch.zeros((rows, 1, 576), dtype=torch.bfloat16, device=DEVICE)
    cache = make_cache(torch.arange(3.0)[None, :, None].repeat(1, 1, 576), "bf16")
    pages = BlockTable(ints([[0]] * rows), ints([3] * rows))
    assert decode(q, cache, pages, sm_scale=1.0, backend=engine.backend).eq(1).all()


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
@pytest.mark.slow
def test_batch_invariant_rows_ignore_their_batch_mates(engine, kv_format):
    mates = [(7 * b) % 40 if DEVICE.type == "cpu" else 37 * b for b in range(63)]
    crowd = make_case([*mates[:9], 1000, *mates[9:]], kv_format)
    span = Contiguous(crowd.addressing.kv_indptr[9:11].clone())
    alone = engine(crowd.replace(q=crowd.q[9:10], addressing=span), batch_invariant=True)
    together = engine(crowd, batch_invariant=True)
    assert_exact(together, crowd)
    assert torch.equal(alone[0][0], together[0][9]) and torch.equal(alone[1][0], together[1][9])


def test_a_first_tile_of_skipped_indices(engine, data):
    case = data.case([3, 0], "indices")
    skipped = ints([-1] * 128)
    indices = torch.cat([skipped, case.addressing.kv_indices, skipped])
    case.addressing = TokenIndices(indptr([131, 128]), indices)
    data.check(engine(case), case, [1, 0])
