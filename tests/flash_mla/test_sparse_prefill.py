"""`flash_mla_sparse_fwd` against float64: the output, the largest scores and the LSE."""

import math
import random

import pytest
import torch

from mla_decode import DenseCache, TopK
from mla_decode.flash_mla import flash_mla_sparse_fwd, prefill
from tests.support.cases import DEVICE, Case, assert_exact, assert_rows_close, ints, normal


def prefill_call(tokens=4, heads=16, topk=150, width=576, dtype=torch.bfloat16, seed=0):
    """Token 1 lists no valid slot. Slots that no token lists hold NaN."""
    generator, slots = torch.Generator().manual_seed(seed), 300
    indices = torch.randint(-20, slots + 20, (tokens, 1, topk), generator=generator)
    indices[1:2] = torch.tensor([-1, slots]).repeat(topk)[:topk]
    kv = normal(slots, 1, width, seed=seed + 1)
    kv[~torch.isin(torch.arange(slots), indices)] = torch.nan
    return {
        "q": (normal(tokens, heads, width, seed=seed + 2) * 3).to(DEVICE, dtype),
        "kv": kv.to(DEVICE, dtype),
        "indices": indices.to(DEVICE, torch.int32),
        "sm_scale": width**-0.5,
    }


def case_of(q, kv, indices, sm_scale, attn_sink=None, topk_length=None):
    listed = (indices >= 0) & (indices < len(kv))
    if topk_length is not None:
        listed &= torch.arange(indices.shape[2], device=DEVICE) < topk_length[:, None, None]
    picks, options = TopK(indices.where(listed, -1)), {"sm_scale": sm_scale, "sink": attn_sink}
    return Case(q, DenseCache(kv), picks, options)


def assert_all_three_exact(results, q, kv, indices, sm_scale, attn_sink=None, topk_length=None):
    out, max_scores, lse = results
    assert max_scores.shape == lse.shape == q.shape[:2] and not lse.isneginf().any()
    assert max_scores.is_contiguous() and lse.is_contiguous()
    case = case_of(q, kv, indices, sm_scale, attn_sink, topk_length)
    assert_exact((out, lse.masked_fill(lse.isinf(), -torch.inf)), case)

    slots = case.addressing.indices
    keys = kv[slots[:, 0].clamp(min=0).long(), 0].double()
    scores = (q.double() @ keys.mT * sm_scale).masked_fill(slots < 0, -torch.inf)
    torch.testing.assert_close(max_scores.double(), scores.amax(2), rtol=2e-5, atol=2e-5)


@pytest.fixture
def on_engine(engine, monkeypatch):
    """The drop-in, made to run on each kernel in turn."""
    submit = prefill.submit

    def submit_there(operands, options, factors):
        operands.max_scores.fill_(torch.nan)
        return submit(operands, options._replace(backend=engine.backend), factors)

    monkeypatch.setattr(prefill, "submit", submit_there)
    return engine


@pytest.mark.also_emulated("hopper", "gfx950")
@pytest.mark.parametrize(("heads", "partitions"), [(20, 1), (20, 4), (16, 4)])
def test_the_largest_score_is_found_wherever_it_lies(on_engine, heads, partitions):
    """Each head's peak is at another position, and too low to raise a lazy row max."""
    arguments = prefill_call(tokens=3, heads=heads, topk=200)
    q, kv, indices = arguments["q"], arguments["kv"], arguments["indices"]
    kv.nan_to_num_()
    kv[:20] = normal(20, 1, 576, seed=9)
    indices[0::2, 0, 9::10] = ints(range(20))
    q[0::2] = q[0::2] / 6 + kv[:heads, 0] / 5
    on_engine.force(partitions=partitions)
    assert_all_three_exact(flash_mla_sparse_fwd(**arguments), **arguments)


@pytest.mark.also_emulated("hopper")
def test_lengths_a_sink_and_scores_that_are_all_negative(on_engine):
    arguments = prefill_call(heads=8, width=512)
    arguments |= {"q": -arguments["q"].abs(), "kv": arguments["kv"].abs()}
    sink = (normal(8) - 30).to(DEVICE)
    sink[0], sink[1] = torch.inf, -torch.inf
    arguments |= {"attn_sink": sink, "topk_length": ints([150, 70, 0, 3])}
    results = flash_mla_sparse_fwd(**arguments)
    assert_all_three_exact(results, **arguments)
    assert results[1].max() < -10 and results[2][1:3].isposinf().all()


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(seed):
    draw = random.Random(seed)
    tokens, heads, topk = draw.randint(1, 9), draw.choice([1, 16, 64, 128]), draw.randint(1, 300)
    width, dtype = draw.choice([576, 512]), draw.choice([torch.bfloat16, torch.float16])
    arguments = prefill_call(tokens, heads, topk, width, dtype, seed)
    if draw.random() < 0.5:
        arguments["topk_length"] = ints([draw.randint(0, topk) for _ in range(tokens)])
    assert_all_three_exact(flash_mla_sparse_fwd(**arguments), **arguments)


def test_vllms_call_on_slices_of_padded_heads():
    arguments, padded = prefill_call(heads=64), torch.ones(4, 64, 512, device=DEVICE).bfloat16()
    arguments["q"], out = arguments["q"][:, :16], padded[:, :16]
    results = flash_mla_sparse_fwd(**arguments, out=out)
    assert results[0] is out and (padded[:, 16:] == 1).all()
    assert_all_three_exact(results, **arguments)


def test_sglangs_statistics_in_base_2_or_none():
    arguments = prefill_call()
    out, *statistics = flash_mla_sparse_fwd(**arguments, use_legacy=True, return_log2_lse=True)
    assert_all_three_exact((out, *(value * math.log(2) for value in statistics)), **arguments)
    alone, *statistics = flash_mla_sparse_fwd(**arguments, return_log2_lse=False)
    assert statistics == [None, None]
    # Another kernel may serve this call, so its output need not round as the first one's does.
    assert alone.dtype == out.dtype
    assert_rows_close(alone, case_of(**arguments).expected()[0])


@pytest.mark.parametrize("emptied", ["kv", "indices"])
def test_no_keys_at_all(emptied):
    arguments = prefill_call()
    arguments[emptied] = arguments[emptied].narrow(2 * (emptied == "indices"), 0, 0)
    out, max_scores, lse = flash_mla_sparse_fwd(**arguments)
    assert not out.any() and max_scores.isneginf().all() and lse.isposinf().all()


def test_under_torch_compile():
    arguments = prefill_call()
    compiled = torch.compile(flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    assert_all_three_exact(compiled(**arguments), **arguments)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q", lambda q: q[None], "q must have 3 dimensions"),
        ("kv", lambda kv: kv.expand(-1, 2, -1), r"kv must have shape \(slots, 1, 576\)"),
        ("kv", lambda kv: kv.to(torch.float8_e4m3fn), "kv must be bf16 or fp16"),
        ("indices", lambda indices: indices.view(2, 2, -1), r"indices must have shape \(4, 1, "),
        ("d_v", lambda _: 576, "d_v must be 512 for q of width 576"),
        ("topk_length", lambda _: ints([1, 2]), r"topk_length must have shape \(4,\)"),
        ("attn_sink", lambda _: torch.zeros(3), r"attn_sink must have shape \(16,\)"),
        ("out", lambda _: True, "pass use_legacy by keyword"),
    ],
)
def test_bad_input_is_named(name, spoil, message):
    arguments = prefill_call()
    with pytest.raises((ValueError, TypeError), match=message):
        flash_mla_sparse_fwd(**arguments | {name: spoil(arguments.get(name))})
