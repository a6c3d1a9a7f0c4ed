"""The drop-in for DeepGEMM: its shapes, strides and columns, against float64."""

import pytest
import torch

from mla_decode import BlockTable, deep_gemm, indexer
from mla_decode.indexer import scoring
from tests.indexer.cases import assert_scores_close, flat_case, paged_case
from tests.support.cases import ints


@pytest.fixture(autouse=True, params=[False, True], ids=["torch", "triton"])
def _on_each_backend(request, monkeypatch):
    monkeypatch.setattr(scoring, "scores_in_triton", lambda *_: request.param)


def _prefill():
    """The spans are those of two sequences."""
    case = flat_case([(0, 66), (0, 67), (67, 67), (67, 68), (67, 199)], heads=32)
    kv = case.cache.data, case.cache.scales
    return case, (case.q, kv, case.weights, case.addressing.starts, case.addressing.ends)


def test_prefill_has_a_column_for_every_key():
    case, arguments = _prefill()
    logits, expected = deep_gemm.fp8_mqa_logits(*arguments), indexer.reference_scores(*case)
    expected[2:] = expected[2:].roll(67, 1)
    assert_scores_close(logits, expected)
    assert logits.shape == (5, 200) and logits.stride() == (256, 1)


def test_prefill_with_each_span_from_column_zero():
    case, arguments = _prefill()
    logits = deep_gemm.fp8_mqa_logits(*arguments, clean_logits=False, max_seqlen_k=132)
    expected = indexer.reference_scores(*case)[:, :132]
    assert_scores_close(logits.masked_fill(expected.isneginf(), -torch.inf), expected)


def _decode(q, cache, weights, lengths, table, **options):
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
    assert (schedule.shape, schedule.dtype) == ((133, 2), torch.int32)
    return deep_gemm.fp8_paged_mqa_logits(
        q, cache, weights, lengths, table, schedule, 300, **options
    )


@pytest.mark.parametrize("clean", [False, True])
@pytest.mark.parametrize("lengths", [[130, 9], [[17, 0, 130], [7, 8, 9]]], ids=["1-D", "2-D"])
def test_decode(lengths, clean):
    case = paged_case([130, 9], heads=32, q_len=3)
    q, weights, cache, pages = case.replace(
        addressing=BlockTable(case.addressing.table, ints(lengths))
    )
    arguments = q.view(2, 3, 32, 128), cache.data[:, :, None], weights, pages.lengths, pages.table
    logits = _decode(*arguments, clean_logits=clean)
    expected = indexer.reference_scores(q, weights, cache, pages)
    expected = torch.nn.functional.pad(expected, (0, 300 - 256), value=-torch.inf)
    assert logits.stride() == (512, 1)
    assert_scores_close(logits.masked_fill(expected.isneginf() & (not clean), -torch.inf), expected)


def test_both_calls_compile():
    torch.compiler.reset()
    q, weights, cache, pages = paged_case([70, 9])
    decoding = q[:, None], cache.data[:, :, None], weights, pages.lengths[:, None], pages.table

    def both(decoding, prefill):
        return _decode(*decoding, clean_logits=True), deep_gemm.fp8_mqa_logits(*prefill)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = decoding, _prefill()[1]
    assert all(map(torch.equal, compiled(*arguments), both(*arguments)))


def test_bad_input():
    _, (q, kv, weights, starts, ends) = _prefill()
    pages = torch.zeros(1, 64, 1, 132, dtype=torch.uint8, device=q.device)
    table = starts[:, None]
    with pytest.raises(TypeError, match="kv must be a pair"):
        deep_gemm.fp8_mqa_logits(q, kv[0], weights, starts, ends)
    with pytest.raises(ValueError, match="max_seqlen_k must not be negative"):
        deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends, False, -1)
    with pytest.raises(ValueError, match=r"q must have shape \(batch, n, heads, 128\)"):
        _decode(q, pages, weights, ends, table)
    with pytest.raises(ValueError, match=r"block_table must have shape \(5, "):
        _decode(q[:, None], pages, weights, ends, table[:1])
    with pytest.raises(ValueError, match="kv_cache must have shape"):  # MXFP4's 68 bytes
        _decode(q[:, None], pages[..., :68], weights, ends, table)


_PREFILL_NAMES = "q", "kv", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end"
_SPOILERS = torch.Tensor.double, torch.Tensor.tolist, lambda tensor: tensor[None]


@pytest.mark.parametrize("name", _PREFILL_NAMES)
@pytest.mark.parametrize("spoil", _SPOILERS)
def test_prefills_errors_name_deep_gemms_arguments(name, spoil):
    arguments = dict(zip(_PREFILL_NAMES, _prefill()[1], strict=True))
    value = arguments[name]
    wrong = [(spoil(value[0]), value[1]), (value[0], spoil(value[1]))] if name == "kv" else []
    for each in wrong or [spoil(value)]:
        with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
            deep_gemm.fp8_mqa_logits(**arguments | {name: each})


@pytest.mark.parametrize("name", ["q", "kv_cache", "weights", "context_lens", "block_table"])
@pytest.mark.parametrize("spoil", _SPOILERS)
def test_decodes_errors_name_deep_gemms_arguments(name, spoil):
    q, weights, cache, pages = paged_case([9, 9])
    arguments = dict(
        q=q[:, None], kv_cache=cache.data[:, :, None], weights=weights, context_lens=pages.lengths,
        block_table=pages.table, schedule_meta=None, max_context_len=64,
    )  # fmt: skip
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        deep_gemm.fp8_paged_mqa_logits(**arguments | {name: spoil(arguments[name])})
