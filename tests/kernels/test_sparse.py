"""Top-k addressing, packed caches, sinks and a second cache, against float64."""

import random

import pytest
import torch

from mla_decode import ExtraCache, PackedCache, TopK, decode
from tests.support.cases import (
    DEVICE,
    PACKED_FORMATS,
    Case,
    assert_exact,
    assert_rows_close,
    ints,
    make_cache,
    make_case,
    normal,
    spread_block_scales,
)
from tests.support.selections import selection, sparse_case

PAIRS = [("v4", "v4"), ("v4.1-fp8", "v4.1-fp4"), ("v4.1-fp8", "v4.1-fp8"), ("fp8", "fp8")]


@pytest.mark.parametrize("kv_format", [*PACKED_FORMATS, "bf16", "fp8", "mxfp4"])
def test_each_query_token_has_its_own_selection(engine, kv_format):
    case = sparse_case(kv_format, (2, 2, 141))
    case.addressing.indices[1, 0] = -1
    result = engine(case)
    assert_exact(result, case)
    assert not result[0][2].any() and result[1][2].isneginf().all()


def test_one_list_for_two_query_tokens_has_no_causal_mask(engine):
    case = sparse_case("v3.2", (1, 2, 5))
    case.addressing = TopK(ints([[[3, 3, 3, 3, 3]]]).expand(1, 2, 5))
    case.cache = make_cache(normal(4, 576), "v3.2")
    result = engine(case, causal=True)
    assert_exact(result, case)
    assert torch.equal(result[0][0], result[0][1])


@pytest.mark.parametrize("kv_format", PACKED_FORMATS)
def test_widely_differing_block_scales(engine, kv_format):
    def spread(q, sequences):
        spread_block_scales(q, sequences)
        for sequence in sequences:
            sequence[:, 128:256] *= 2.0**-9
            sequence[::3] *= 2.0**-5

    case = make_case([200, 65], kv_format, "paged", edit=spread)
    assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", ["v3.2", "v3.2-no-rope"])
@pytest.mark.parametrize("power", [-30, 0, 30])
def test_scales_that_are_no_powers_of_two(engine, kv_format, power):
    case = make_case([200, 1], kv_format, "paged", q_gain=12 * 2.0**-power)
    scales = case.cache.data[..., 512:528].view(torch.float32)
    scales *= (normal(*scales.shape).to(DEVICE) / 3).exp() * 2.0**power
    (out, lse), (expected_out, expected_lse) = engine(case), case.expected()
    assert_rows_close(out, expected_out)
    # Hopper's compute-bound kernel rounds each code times its scale to fp16.
    atol = 12 * 2.0**-10 if engine.is_wide else 1e-3
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("kv_format", ["v4", "bf16"])
@pytest.mark.parametrize("partitions", [1, 5])
def test_sinks(engine, kv_format, partitions):
    sink = normal(16).to(DEVICE) * 3 + 4
    sink[:2] = torch.tensor([torch.inf, -torch.inf])
    case = sparse_case(kv_format, (3, 300), [300, 0, 17], q_gain=1.0, sink=sink)
    engine.force(partitions=partitions)
    out, lse = engine(case)
    assert_exact((out, lse), case)
    plain_out, plain_lse = engine(case, sink=None)
    assert not out[:, 0].any() and torch.equal(out[:, 1], plain_out[:, 1])
    assert torch.equal(lse, plain_lse)


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("partitions", [1, 3, 11])
def test_a_second_cache_under_the_same_softmax(engine, first, second, partitions):
    extra = selection(second, (4, 1, 150), [150, 0, 131, 0], page_size=2, seed=3, gain=1.3)
    options = {"extra": ExtraCache(*extra), "sink": normal(16).to(DEVICE)}
    case = sparse_case(first, (4, 1, 130), [130, 9, 0, 0], q_gain=2.0, **options)
    engine.force(partitions=partitions)
    assert_exact(engine(case), case)


@pytest.mark.parametrize(("first", "second"), PAIRS[:2])
@pytest.mark.parametrize("heads", [32, 64, 128])
def test_a_second_cache_with_many_heads(engine, first, second, heads):
    extra = ExtraCache(*selection(second, (2, 200), [200, 31], seed=3))
    case = sparse_case(first, (2, 70), heads=heads, extra=extra, sink=normal(heads).to(DEVICE))
    assert_exact(engine(case), case)


@pytest.mark.parametrize("empty", ["first", "second"])
def test_one_of_the_caches_has_no_slots(engine, empty):
    full, picks = selection("v4", (2, 40))
    nothing = PackedCache(full.data[:0], "v4"), TopK(ints([[-1], [-1]]))
    first, second = (nothing, (full, picks)) if empty == "first" else ((full, picks), nothing)
    alone = sparse_case("v4", (2, 40))
    both = Case(alone.q, *first, {**alone.options, "extra": ExtraCache(*second)})
    assert_exact(engine(both), alone)


def test_batch_invariant_selections(engine):
    extra = selection("v4", (5, 150), [150, 3, 99, 0, 140], seed=3)
    case = sparse_case("v4", (5, 70), heads=8, extra=ExtraCache(*extra), sink=normal(8).to(DEVICE))
    together = engine(case, batch_invariant=True)
    assert_exact(together, case)
    one = case.replace(q=case.q[2:3], addressing=TopK(case.addressing.indices[2:3]))
    its_extra = ExtraCache(extra[0], TopK(extra[1].indices[2:3], extra[1].lengths[2:3]))
    assert torch.equal(engine(one, extra=its_extra, batch_invariant=True)[0][0], together[0][2])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_no_index_leaves_a_buffer(engine, dtype):
    """All around the caches is NaN, and an index outside them counts as -1."""
    draw, sources = random.Random(0), []
    wild = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 2**30, -2, 32, 33, 47, 0, 31, 5]
    for seed in 0, 1:
        values = torch.full((6, 16, 512), torch.nan)
        values[2:4] = normal(2, 16, 512, seed=seed)
        indices = ints([[draw.choice(wild) for _ in range(70)] for _ in range(4)], dtype)
        cache = PackedCache(make_cache(values, "v4").data[2:4], "v4")
        sources += [(cache, TopK(indices, ints(wild[:4], dtype)))]
    case = sparse_case("v4", (4, 70))
    case = Case(case.q, *sources[0], {**case.options, "extra": ExtraCache(*sources[1])})
    result = engine(case)
    for _, picks in sources:
        picks.indices.masked_fill_(picks.indices >= 32, -1)
        picks.lengths.clamp_(0, 70)
    assert_exact(result, case)


@pytest.mark.gpu
def test_a_graph_replays_with_other_selections(kernel):
    extra = ExtraCache(*selection("v4", (4, 200), [200, 10, 0, 77], seed=3))
    case = sparse_case("v4", (4, 128), extra=extra, sink=normal(16).to(DEVICE))
    kernel(case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(case)
    for tensor in case.addressing.indices, extra.addressing.indices, extra.addressing.lengths:
        tensor.copy_(tensor.flip(0))
    graph.replay()
    assert_exact(result, case)


V4, PICKS = selection("v4", (2, 8))
V32 = selection("v3.2", (2, 8))[0]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache": PackedCache(V32.data, "v4")}, ValueError, "the width of v4 is 584"),
        ({"cache": PackedCache(V4.data, "v5")}, ValueError, "layout must be one of"),
        ({"cache": PackedCache(V4.data.half(), "v4")}, TypeError, "cache data must be .*uint8"),
        ({"cache": PackedCache(V4.data[0], "v4")}, ValueError, "at the end of each page"),
        ({"cache": PackedCache(V4.data[:, ::2], "v4")}, ValueError, "each page in one piece"),
        ({"cache": PackedCache(V32.data[..., 2:530], "v4.1-fp8")}, ValueError, "multiple of 4"),
        ({"cache": PackedCache(V32.data[0, :1].expand(9, -1), "v3.2")}, ValueError, "rows overlap"),
        ({"cache": V32}, ValueError, r"q must have shape \(total_q, heads, 576\)"),
        ({"addressing": TopK(PICKS.indices[:1])}, ValueError, "top-k indices must have shape"),
        ({"addressing": TopK(PICKS.indices, ints([1]))}, ValueError, "top-k lengths must have"),
        ({"qo_indptr": ints([0, 1, 2])}, ValueError, "qo_indptr has no use with TopK"),
        ({"extra": (V4, PICKS)}, TypeError, "extra must be an ExtraCache"),
        ({"extra": ExtraCache(V32, PICKS)}, ValueError, "extra holds v3.2 keys in parts of"),
        (
            {"extra": ExtraCache(V4, TopK(ints([[192], [0]])))},
            ValueError,
            r"extra top-k indices\[0, 0\]",
        ),
        ({"addressing": TopK(PICKS.indices, ints([9, 0]))}, ValueError, r"lengths\[0\] is 9"),
    ],
)
def test_refusals(changes, error, message):
    q = torch.zeros(2, 16, 512, dtype=torch.bfloat16, device=DEVICE)
    arguments = {"q": q, "cache": V4, "addressing": PICKS, "sm_scale": 1.0, "check_indices": True}
    with pytest.raises(error, match=message):
        decode(**arguments | changes)
