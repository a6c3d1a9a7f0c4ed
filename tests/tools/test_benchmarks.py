"""What the benchmarks conclude from their runs. Nothing is timed."""

import argparse
import functools
import types

import pytest
import torch

from mla_decode import deep_gemm, indexer
from tests.support.cases import DEVICE


def test_the_indexers_benchmark_goes_on_where_deep_gemm_refuses_a_case(monkeypatch, capsys):
    from benchmarks import indexer as benchmark

    def paged(q, *rest):
        if q[0].shape[1] > 2:  # as DeepGEMM does on Hopper, but for vLLM's copy
            raise RuntimeError("next_n == 1 or next_n == 2")
        return deep_gemm.fp8_paged_mqa_logits(q[0], *rest)

    peer = types.SimpleNamespace(
        get_paged_mqa_logits_metadata=deep_gemm.get_paged_mqa_logits_metadata,
        fp8_fp4_paged_mqa_logits=paged,
        fp8_fp4_mqa_logits=lambda q, *rest, **sizes: deep_gemm.fp8_mqa_logits(q[0], *rest, **sizes),
    )
    pool = indexer.quantize(torch.randn(1, 64, 1, 128, device=DEVICE))
    pool = indexer.IndexCache(pool.data.expand(61 * 16, -1, -1, -1).contiguous(), layout="rows")
    stand_ins = {
        "_import_deep_gemm": lambda: peer,
        "_pool": lambda: pool,
        "_PREFILL_ROWS": 8,
        "_PREFILL_KEYS": 64,
        "_compile_all": lambda *_: None,
        "_read_microseconds": lambda *_: 1.0,
        "mebibytes_beyond_results": lambda _: 0.0,
        "replay_microseconds": lambda calls: dict.fromkeys(calls, 1.0),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(benchmark, name, value)

    sizes = dict(batch=[1], length=[1], heads=[32], q_len=[4, 1])
    benchmark.main(argparse.Namespace(**sizes, vary=[], without_deep_gemm=False))

    printed, remarks = capsys.readouterr()
    assert "| 32 x 4, 1/1k | 1.0 |  | 1.0 |  |" in printed and "next_n == 1" in remarks
    assert "| 32 x 1, 1/1k | 1.0 | 1.0 | 1.0 | 1.00 |" in printed
    assert "DeepGEMM did not run in 1 of them" in printed


def test_generation_compares_logits_that_follow_the_same_token():
    """A chunked prompt reads our cache, so its last logits may favour another token."""
    pytest.importorskip("transformers")
    from benchmarks import generate
    from tests.integrations.small_models import build, tokens

    def favour(token, _module, _inputs, logits):
        return logits.index_fill(-1, torch.tensor([token], device=DEVICE), 99.0)

    model, runs = build(num_hidden_layers=1), []
    for token in 5, 6:
        with model.lm_head.register_forward_hook(functools.partial(favour, token)):
            runs.append(generate.measure(model, tokens(0), steps=1).logits[:, 7:])
    assert torch.equal(*runs)


def test_the_chart_shows_the_end_of_every_bar():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from benchmarks import chart

    rows = [
        {"label": str(ratio), "microseconds": {"mla_decode": 1.0, "FlashMLA": ratio}}
        for ratio in (0.3, 2.6)
    ]
    chart._draw(axes := figure.subplots(), "", rows)
    low, high = axes.get_xlim()
    assert low < 0.3 and high > 2.6
