"""The layouts of pages that have one shape: rows, ROCm's tiles, and E8M0 scales."""

import warnings

import pytest
import torch

from mla_decode import deep_gemm, indexer
from mla_decode.indexer import scoring
from tests.indexer.cases import ON_EMULATOR, assert_scores_close, flat_case, paged_case
from tests.support.cases import DEVICE, ints, normal

LAYOUTS = ["tiled", "rows-e8m0"]
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.fixture(params=["torch", "triton", ON_EMULATOR])
def backend(request):
    scoring._prepare.cache_clear()
    return "torch" if request.param == "torch" else "triton"


def _four_e8m0(scales):
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return exponents[..., None].repeat_interleave(4, -1)


def _rearranged(cache, layout):
    """Pages of rows in another layout. For "rows-e8m0" their scales must be powers of two."""
    pages, size, _ = cache.data.shape
    codes, scales = cache.data.flatten(1).split([128 * size, 4 * size], 1)
    if layout == "tiled":
        codes = codes.view(pages, size // 16, 16, 8, 16).transpose(2, 3)
    else:
        scales = _four_e8m0(scales.view(torch.float32))
    data = torch.cat([codes.flatten(1), scales.flatten(1)], 1).view(cache.data.shape)
    return indexer.IndexCache(data, layout=layout)


def _case_in(layout, page_size=64, **options):
    """A case in this layout, and the scores of the same keys in rows."""
    case = paged_case([150, 0, 21], page_size=page_size, **options)
    scales = case.cache.data.flatten(1)[:, 128 * page_size :].view(torch.int32)
    scales &= 0x7F800000
    return case.replace(cache=_rearranged(case.cache, layout)), indexer.reference_scores(*case)


@pytest.mark.parametrize(
    ("layout", "page_size", "q"),
    [("tiled", 64, "fp8"), ("tiled", 48, "bf16"), ("tiled", 128, "fp8"), ("rows-e8m0", 64, "fp8")],
)
def test_scores(backend, layout, page_size, q):
    case, expected = _case_in(layout, page_size, q=q)
    assert torch.equal(indexer.reference_scores(*case), expected)
    assert_scores_close(indexer.scores(*case, backend=backend), expected)


@pytest.mark.emulated("gfx942")
@pytest.mark.parametrize("keys", [FNUZ, FN], ids=str)
def test_tiled_pages_on_mi300(keys):
    """vLLM's V4.1 writes e4m3fn keys there, beside a q in e4m3fnuz."""
    case, _ = _case_in("tiled")
    data = case.cache.data
    codes = data.flatten(1)[:, : 128 * 64]
    codes[codes & 0x7F == 0x7F] = 0x7E  # e4m3fn's NaN
    case = case.replace(cache=indexer.IndexCache(data.view(keys), layout="tiled"))
    assert_scores_close(indexer.scores(*case, backend="triton"), indexer.reference_scores(*case))


@pytest.mark.parametrize(("keys", "q"), [(FN, FNUZ), (FNUZ, FN)], ids=str)
def test_q_and_the_keys_may_differ_in_their_fp8(backend, keys, q):
    case = flat_case([(3, 70)], q="bf16")
    cache = indexer.IndexCache(case.cache.data.float().to(keys), case.cache.scales)
    case = case.replace(q=case.q.to(q), cache=cache)
    assert_scores_close(indexer.scores(*case, backend=backend), indexer.reference_scores(*case))


def test_gathered_keys_with_e8m0_scales(backend):
    case = flat_case([(3, 70), (66, 130)])
    scales = case.cache.scales.log2().ceil().exp2()
    scales[5] = torch.nan
    expected = indexer.reference_scores(
        *case.replace(cache=indexer.IndexCache(case.cache.data, scales))
    )
    words = _four_e8m0(scales).view(torch.int32)[:, 0]
    case = case.replace(cache=indexer.IndexCache(case.cache.data, words))
    for found in indexer.scores(*case, backend=backend), indexer.reference_scores(*case).float():
        assert found.isnan().nonzero().tolist() == [[0, 2]]
        assert_scores_close(found[:, 3:], expected[:, 3:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_written_bytes(backend, layout):
    values = (normal(2, 32, 128) * (4 * normal(2, 32, 1, seed=1)).exp2()).to(DEVICE)
    cache, slots = indexer.quantize(values, layout=layout), [63, 0, 17, 40, -1, 64]
    tokens = normal(6, 128, seed=2).to(DEVICE) * 1e4
    indexer.write_cache(cache, tokens, ints(slots), backend=backend)
    values.view(64, 128)[slots[:4]] = tokens[:4]
    assert torch.equal(cache.data, _rearranged(indexer.quantize(values), layout).data)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_deep_gemms_interface_takes_a_layout_and_compiles(layout):
    (q, weights, cache, pages), expected = _case_in(layout)
    arguments = q[:, None], cache.data[:, :, None], weights, pages.lengths, pages.table, None, 256
    compiled = torch.compile(deep_gemm.fp8_paged_mqa_logits, fullgraph=True, backend="eager")
    assert_scores_close(compiled(*arguments, True, layout=layout), expected)


@pytest.mark.parametrize(
    ("arch", "page_size", "other"),
    [
        ("gfx950", 64, "tiled"),
        ("gfx1201", 16, "tiled"),
        ("gfx950", 1, None),
        ("sm_103", 64, "rows-e8m0"),
        ("sm_90", 64, None),
        ("sm_120", 64, None),
    ],
)
def test_an_unsaid_layout_warns_where_the_engines_hold_two(
    pretend, monkeypatch, arch, page_size, other
):
    pretend(arch)
    monkeypatch.setattr(scoring, "scores_in_triton", lambda *_: False)
    q, weights, said, pages = paged_case([5], page_size=page_size)
    unsaid = indexer.IndexCache(said.data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = indexer.scores(q, weights, said, pages)
        assert not caught
        assert torch.equal(indexer.scores(q, weights, unsaid, pages), expected)
        deep_gemm.fp8_paged_mqa_logits(
            q[:, None], said.data[:, :, None], weights, pages.lengths, pages.table, None, 5
        )
        indexer.write_cache(unsaid, normal(1, 128).to(DEVICE), ints([0]), backend="torch")
    assert [f"layout={other!r}" in str(each.message) for each in caught] == [True] * 3 * bool(other)


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((2, 16, 128), "shuffled", "layout must be one of"),
        ((2, 24, 128), "tiled", r"must have shape \(pages, a multiple of 16, 128\)"),
        ((32, 128), "tiled", "layout is only for pages"),
    ],
)
def test_bad_layouts(shape, layout, message):
    with pytest.raises(ValueError, match=message):
        indexer.quantize(torch.zeros(shape, device=DEVICE), layout=layout)
