"""The indexer's errors, its warmup, and its ops under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import mla_decode as mla
from mla_decode import BlockTable, indexer
from mla_decode.indexer import IndexCache, Spans, scoring
from mla_decode.kernels import triton_compat
from tests.indexer.cases import assert_scores_close, flat_case, paged_case
from tests.support.cases import DEVICE, ints, normal

Q, WEIGHTS, CACHE, PAGES = paged_case([70, 5], q_len=2)
ROWS = flat_case([(0, 9)]).cache
FOUR = ints([0, 0, 0, 0])


def _floats(*shape):
    return torch.zeros(shape, device=DEVICE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "q must be a tensor"),
        ({"q": Q.float()}, "q must be torch.float8"),
        ({"q": Q[..., :64]}, r"q must have shape \(total_q, heads, 128\)"),
        ({"q": Q[:3], "weights": WEIGHTS[:3]}, "the 2 rows of block table cannot share"),
        ({"q": Q[:1].expand(2**22 + 2, -1, -1)}, "over the limit"),
        ({"weights": WEIGHTS[:, :8]}, "weights must have shape"),
        ({"weights": WEIGHTS.to("meta")}, "weights is on meta"),
        ({"cache": CACHE.data}, "cache must be an IndexCache"),
        ({"cache": IndexCache(_floats(2, 64, 128).bfloat16())}, "q must be torch.bfloat16"),
        ({"cache": IndexCache(CACHE.data[..., :68])}, "cache data must have shape"),
        ({"cache": IndexCache(CACHE.data[:, ::2])}, "each page in one piece"),
        ({"cache": IndexCache(CACHE.data[0])}, "scales at the end of each page"),
        ({"cache": IndexCache(CACHE.data[:, :24], layout="tiled")}, "a multiple of 16, 132"),
        ({"cache": IndexCache(ROWS.data)}, "cache scales must be given"),
        ({"cache": IndexCache(ROWS.data, ROWS.scales[1:])}, "cache scales must have shape"),
        (
            {"cache": IndexCache(ROWS.data, ROWS.scales.half())},
            "cache scales must be torch.float32",
        ),
        ({"addressing": mla.Contiguous(FOUR)}, "addressing must be a BlockTable or Spans"),
        ({"addressing": BlockTable(PAGES.table, FOUR)}, r"lengths must have shape \(2,\) or"),
        ({"addressing": BlockTable(FOUR, FOUR)}, "block table must have shape"),
        ({"addressing": BlockTable(PAGES.table, _floats(2))}, "lengths must be torch.int32"),
        ({"addressing": Spans(FOUR[:3], FOUR)}, "starts must have shape"),
        ({"out": _floats(3, 99)}, "out must have shape"),
        ({"out": _floats(4, 99).half()}, "out must be torch.float32"),
        ({"out": _floats(1, 99).expand(4, 99)}, "its rows overlap"),
        ({"out": WEIGHTS}, "out must not share memory with weights"),
        ({"backend": "hopper"}, "backend must be"),
        ({"addressing": BlockTable(PAGES.table, ints([70, 65]))}, r"block table\[1, 1\] is 2147"),
        ({"addressing": BlockTable(PAGES.table, ints([193, 5]))}, r"lengths\[0\] is 193"),
        ({"out": _floats(4, 69)}, r"lengths\[0\] is 70, which takes more than the output's 69"),
        ({"addressing": Spans(FOUR - 1, FOUR)}, r"starts\[0\] is -1"),
        ({"addressing": Spans(FOUR, FOUR + 257)}, r"ends\[0\] is 257, outside the 256 slots"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"q": Q, "weights": WEIGHTS, "cache": CACHE, "addressing": PAGES} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        indexer.scores(**arguments, check_indices=True)


def test_the_two_kinds_of_cache_are_not_confused():
    with pytest.raises(TypeError, match="cache must be a DenseCache"):
        mla.write_cache(CACHE, _floats(4, 128), FOUR)
    with pytest.raises(TypeError, match="cache must be an IndexCache"):
        indexer.write_cache(mla.DenseCache(_floats(4, 576).half()), _floats(4, 576), FOUR)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "gfx950"])
@pytest.mark.parametrize("heads", [16, 64])
def test_warmup_builds_what_later_calls_launch(arch, heads, pretend, monkeypatch):
    pretend(arch, 100)
    scoring._prepare.cache_clear()
    warmed = []
    monkeypatch.setattr(triton_compat, "compile_together", warmed.extend)
    writing = {"tokens": _floats(4, 128), "slots": FOUR, "backend": "triton"}
    indexer.warmup(*paged_case([5], heads=heads), max_q_len=40, **writing)
    indexer.warmup(*flat_case([(0, 5)], heads=heads), backend="triton")
    assert "write_kernel" in [binary.kernel.__name__ for binary in warmed] and len(warmed) <= 10
    for q_len in *range(1, 11), 40:
        for case in (
            paged_case([9, 200], heads=heads, q_len=q_len),
            flat_case([(1, q_len)] * q_len, heads=heads),
        ):
            problem, _ = scoring.describe_operands(
                scoring.gather_operands(*case), case.cache.layout
            )
            assert scoring._prepare(problem, False, True).binary in warmed
    scoring._prepare.cache_clear()


def test_a_cache_that_grows_needs_one_kernel():
    def binary(length):
        cache = IndexCache(_floats(4, length, 128).bfloat16())
        pages = BlockTable(ints(range(4))[:, None], FOUR)
        operands = scoring.gather_operands(Q.bfloat16(), WEIGHTS, cache, pages)
        return scoring._prepare(scoring.describe_operands(operands, None)[0], False, True).binary

    assert len({binary(length) for length in range(65, 99)}) == 1


def _step(q, weights, cache, pages, tokens, slots):
    indexer.write_cache(cache, tokens, slots)
    rows = indexer.quantize(q.flatten(0, 1))
    arguments = rows.data.view(q.shape), weights * rows.scales.view_as(weights), cache, pages
    return indexer.scores(*arguments), indexer.reference_scores(*arguments)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_step_compiles_whole_for_all_sizes(compiler):
    torch.compiler.reset()
    counter = CompileCounter() if compiler == "eager" else compiler
    compiled = torch.compile(_step, fullgraph=True, dynamic=True, backend=counter)
    for lengths in [170, 5, 200], [300, 100, 7, 99, 1]:
        case = paged_case(lengths, q="bf16", q_len=2)
        tokens, before = normal(len(lengths), 128).to(DEVICE), case.cache.data.clone()
        found, expected = compiled(*case, tokens, case.addressing.table[:, 0] * 64)
        assert_scores_close(found, expected)
        assert not torch.equal(before, case.cache.data)
        assert torch.equal(found, _step(*case, tokens, case.addressing.table[:, 0] * 64)[0])
    assert compiler != "eager" or counter.frame_count == 1
