"""The drop-in's conventions, against float64. test_engine_calls.py has the engines' calls."""

import sys
import types
import warnings

import numpy
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from mla_decode.flash_mla import (
    decoding,
    flash_mla_with_kvcache,
    get_mla_metadata,
    merge_shards,
)
from tests.support.cases import DEVICE, ints, normal
from tests.support.flash_calls import assert_flash_exact, dense_call, sparse_call


@pytest.mark.parametrize(("kv_heads", "causal"), [(1, False), (2, True)])
def test_shapes_values_and_conventions(kv_heads, causal):
    cases = [dense_call(heads=8, causal=causal, seed=seed)[0] for seed in range(kv_heads)]
    q = torch.cat([case.q for case in cases], 1).unflatten(0, (3, 2))
    k_cache = torch.stack([case.cache.data for case in cases], 2)
    pages, options = cases[0].addressing, {}
    if causal:
        options = {"causal": True, "attn_sink": normal(16).to(DEVICE) + 3}
        for case, sink in zip(cases, options["attn_sink"].split(8), strict=True):
            case.options["sink"] = sink
    metadata, splits = get_mla_metadata(pages.lengths, 16, kv_heads)
    out, lse = flash_mla_with_kvcache(
        q, k_cache, pages.table, pages.lengths, 512, metadata, splits, **options
    )
    assert (out.shape, lse.shape) == ((3, 2, 8 * kv_heads, 512), (3, 8 * kv_heads, 2))
    assert lse[1].isposinf().all()
    for case, *result in zip(cases, out.split(8, 2), lse.split(8, 1), strict=True):
        assert_flash_exact([part.contiguous() for part in result], case)


@pytest.mark.parametrize(
    ("kv_format", "width", "heads"),
    [("bf16", 512, 20), ("fp16", 320, 3), ("fp8", 288, 12), ("bf16", 160, 1)],
)
def test_other_widths_and_head_counts(kv_format, width, heads):
    case, arguments = dense_call(kv_format=kv_format, width=width, heads=heads)
    case.options["sm_scale"] *= width**-0.5 / arguments.pop("softmax_scale")
    assert_flash_exact(flash_mla_with_kvcache(**arguments), case)


@pytest.mark.parametrize(
    ("layout", "extra_layout", "options"),
    [
        ("v3.2", None, {"is_fp8_kvcache": None}),
        ("bf16", None, {}),
        ("v4.1-fp8", None, {}),
        ("v4.1-fp8", None, {"kv_format": "V41"}),
        ("v3.2-no-rope", "v3.2-no-rope", {"kv_format": "V32_NO_ROPE"}),
    ],
)
def test_the_width_and_kv_format_choose_the_layout(layout, extra_layout, options):
    case, arguments = sparse_call(layout, extra_layout)
    assert_flash_exact(flash_mla_with_kvcache(**arguments, **options), case)


def test_an_empty_batch():
    _, arguments = sparse_call()
    nothing = {name: arguments[name][:0] for name in ("q", "indices")}
    out, lse = flash_mla_with_kvcache(**arguments | nothing)
    assert (out.shape, lse.shape) == ((0, 2, 16, 512), (0, 16, 2))


def test_batch_invariance_by_keyword(submitted):
    _, arguments = sparse_call()
    together = flash_mla_with_kvcache(**arguments, enable_batch_invariant=True)
    last = {name: arguments[name][2:] for name in ("q", "indices")}
    alone = flash_mla_with_kvcache(**arguments | last, enable_batch_invariant=True)
    assert all(torch.equal(whole[2:], part) for whole, part in zip(together, alone, strict=True))
    flash_mla_with_kvcache(**arguments)
    assert [options.batch_invariant for _, options in submitted] == [True, True, False]


@pytest.mark.parametrize(("kind", "casts"), [("fp8", ["_to_copy"]), ("sparse", [])])
def test_the_only_other_work_is_the_cast_of_fp8(kind, casts, monkeypatch):
    case, arguments = dense_call(kv_format="fp8") if kind == "fp8" else sparse_call("v4", "v4")
    results, work = (torch.zeros_like(case.q[..., :512]), case.q[..., 0].float()), []
    monkeypatch.setattr(decoding, "submit", lambda *call: results)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.__name__:
                work.append(op.__name__.split(".")[0])
            return op(*args, **kwargs or {})

    with Recorder():
        get_mla_metadata(results[1][0], 32, 1)
        flash_mla_with_kvcache(**arguments)
    assert work == casts


@pytest.mark.parametrize("stacked", [False, True])
def test_merging_shards_when_q_len_equals_heads(stacked):
    case, arguments = sparse_call(q_len=8, heads=8)
    indices, sink = arguments.pop("indices"), normal(8).to(DEVICE) + 8
    indices[2, :, :30] = -1  # empty in one shard, as entry 1 is in both
    shards = [flash_mla_with_kvcache(**arguments, indices=part) for part in indices.split(30, 2)]
    outs, lses = (torch.stack(parts) if stacked else parts for parts in zip(*shards, strict=True))
    case.options["sink"] = sink
    assert_flash_exact(merge_shards(outs, lses, sink=sink), case)


def test_merging_refuses_results_in_other_forms():
    out, lse = flash_mla_with_kvcache(**sparse_call()[1])
    with pytest.raises(ValueError, match=r"lses must be 1 of \(batch, heads, q_len\)"):
        merge_shards([out], [lse.mT])
    with pytest.raises(ValueError, match="each of outs must have shape"):
        merge_shards([out[0]], [lse[0]])


def _two_kv_heads(batch):
    case, arguments = dense_call([70, 0, 3, 9, 1][:batch])
    return case, arguments | {"k_cache": arguments["k_cache"].expand(-1, -1, 2, -1)}


CALLS = {
    "fp8": lambda batch: dense_call([70, 0, 3, 9, 1][:batch], "fp8"),
    "two KV heads": _two_kv_heads,
    "v4": lambda batch: sparse_call("v4", "v4", batch),
    "v4.1": lambda batch: sparse_call("v4.1-fp8", "v4.1-fp4", batch),
}


@pytest.mark.parametrize("kind", CALLS)
def test_one_compiled_graph_serves_every_batch(kind):
    def step(arguments, lengths):
        metadata, _ = get_mla_metadata(lengths, 32, 1)
        out, lse = flash_mla_with_kvcache(**arguments | {"tile_scheduler_metadata": metadata})
        return (out, lse), merge_shards([out], [lse])

    torch.compiler.reset()
    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend=(count := CompileCounter())
    )
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for batch in (3, 5):
            case, arguments = CALLS[kind](batch)
            for result in compiled(arguments, ints([1] * batch)):
                assert_flash_exact(result, case)
    assert count.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_out_numpy_numbers_and_q_that_requires_grad(dynamic):
    def step(output, arguments):
        return flash_mla_with_kvcache(**arguments, out=output[:3].unsqueeze(1))[1]

    case, arguments = sparse_call("v3.2-no-rope", q_len=1)
    arguments |= {
        "q": arguments["q"].clone().requires_grad_(),
        "softmax_scale": numpy.float64(512**-0.5),
        "head_dim_v": numpy.int64(512),
        "kv_format": "V32_NO_ROPE",
    }
    output = torch.ones(5, 16, 512, dtype=torch.bfloat16, device=DEVICE)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    lse = compiled(output, arguments)
    assert_flash_exact((output[:3, None], lse), case)
    assert (output[3:] == 1).all()


def _zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


ONE, PICKS = torch.ones(1, device=DEVICE), _zeros(3, 2, 4, dtype=torch.int32)
VALID = {
    "bf16": dense_call,
    "fp8": lambda: dense_call(kv_format="fp8"),
    "v3.2": sparse_call,
    "v4.1": lambda: sparse_call("v4.1-fp8"),
}


@pytest.mark.parametrize(
    ("valid", "changes", "message"),
    [
        ("bf16", {"q": _zeros(3, 2, 16, 192)}, "q must have shape"),
        ("bf16", {"head_dim_v": 128}, "head_dim_v must be 512"),
        ("bf16", {"k_cache": _zeros(1, 64, 576)}, "k_cache must have 4 dimensions"),
        ("bf16", {"k_cache": _zeros(1, 64, 3, 576)}, "cannot share equally"),
        ("bf16", {"cache_seqlens": ints([1, 1])}, "cache_seqlens must have shape"),
        ("bf16", {"block_table": None}, "block_table must be a tensor"),
        ("bf16", {"is_fp8_kvcache": True}, "is_fp8_kvcache is True, but"),
        ("bf16", {"is_fp8_kvcache": ONE}, "pass descale_q and descale_k by keyword"),
        ("bf16", {"descale_q": ONE}, "descale_q is only for"),
        ("bf16", {"descale_k": ONE}, "descale_k is only for"),
        ("bf16", {"kv_format": "V32"}, "kv_format 'V32' has rows of 656 bytes"),
        ("bf16", {"attn_sink": ONE}, "attn_sink must have shape"),
        ("bf16", {"topk_length": ints([1, 1, 1])}, "topk_length has no meaning without indices"),
        ("bf16", {"extra_k_cache": _zeros(1, 1, 1, 656)}, "extra_k_cache has no meaning"),
        ("bf16", {"out": _zeros(2, 3, 16, 512)}, "out must have shape"),
        ("bf16", {"out": _zeros(3, 3, 16, 512)[:, :2]}, "out must space its tokens evenly"),
        ("fp8", {"descale_q": None}, "descale_q must be given"),
        ("fp8", {"descale_k": None}, "descale_k must be given"),
        ("fp8", {"descale_k": ONE.repeat(2)}, "descale_k must be one float32"),
        ("v3.2", {"causal": True}, "causal must be False"),
        ("v3.2", {"descale_k": ONE}, "descale_k is only for"),
        ("v3.2", {"indices": PICKS.view(2, 3, 4)}, r"indices must have shape \(3, 2, topk\)"),
        ("v3.2", {"k_cache": _zeros(1, 64, 2, 656)}, "k_cache must have 1 KV head"),
        ("v3.2", {"k_cache": _zeros(1, 64, 1, 352)}, "nvfp4_ds_mla is not supported"),
        ("v3.2", {"k_cache": _zeros(1, 64, 1, 600)}, "k_cache has rows of 600 bytes"),
        ("v3.2", {"k_cache": _zeros(1, 64, 1, 584)}, "q must have shape"),
        ("v3.2", {"kv_format": "v3.2"}, "kv_format must be one of"),
        ("v3.2", {"kv_format": "V4"}, "kv_format 'V4' has rows of 584 bytes"),
        ("v3.2", {"extra_indices_in_kvcache": PICKS}, "no meaning without extra_k_cache"),
        ("v3.2", {"extra_topk_length": ints([1, 1, 1])}, "no meaning without extra_k_cache"),
        ("v3.2", {"extra_k_cache": _zeros(1, 1, 1, 656)}, "extra_indices_in_kvcache must be a"),
        ("v3.2", {"extra_k_cache": _zeros(1, 1, 1, 576)}, "extra_k_cache cannot be plain fp8"),
        ("v4.1", {"use_legacy": True}, "use_legacy=True says that k_cache"),
        ("v4.1", {"use_legacy": True, "kv_format": "V41"}, "use_legacy=True says that k_cache"),
        ("v4.1", {"num_splits": ints([0] * 4)}, "kv_format must say which"),
    ],
)
def test_refusals(valid, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        flash_mla_with_kvcache(**VALID[valid]()[1] | changes)


@pytest.mark.parametrize(("release", "warned"), [("0.31.1", 1), ("0.32.0", 1), ("0.33.0", 0)])
def test_a_vllm_that_lays_out_v41_otherwise_brings_a_warning(release, warned, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=release))
    q = normal(1, 1, 2, 512).to(DEVICE).bfloat16()
    cache = torch.zeros(1, 4, 1, 528, dtype=torch.uint8, device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flash_mla_with_kvcache(q, cache, None, None, 512, None, indices=ints([[[0]]]))
    assert sum("use vLLM 0.33 or later" in str(found.message) for found in caught) == warned
