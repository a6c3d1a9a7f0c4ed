"""Hopper's kernels compile with NVRTC, to code that is free of the faults that we can see in it."""

import pytest
import torch

from devtools.offline import example_problem
from devtools.sass import find_faults
from mla_decode.kernels.hopper import compiler
from mla_decode.kernels.hopper.choice import COMPUTE_BOUND, PREFILL, TILINGS
from mla_decode.kernels.hopper.plan import LaunchPlan
from mla_decode.kernels.interface import Config

pytestmark = [pytest.mark.offline, pytest.mark.every_target]

CALLS = [
    ("bf16", "paged", {}),
    ("bf16", "indices", {"width": 512, "batch_invariant": True}),
    ("fp16", "paged", {"q_dtype": torch.bfloat16}),
    ("fp8", "paged", {"heads": 128}),
    ("fp8", "contiguous", {"q_dtype": torch.float16, "heads": 12}),
    ("mxfp4", "contiguous", {}),
    ("mxfp4", "paged", {"batch_invariant": True}),
    ("v3.2", "topk", {}),
    ("v3.2-no-rope", "topk", {}),
    ("v4", "topk", {"extra": "v4"}),
    ("v4.1-fp8", "topk", {"extra": "v4.1-fp4"}),
    ("v4.1-fp4", "topk", {}),
]


def _source(kv_format, addressing, keywords, tiling, alone=False):
    problem = example_problem("sm_90", kv_format, addressing, **keywords)
    problem.options = problem.options._replace(prefer_aiter=alone)
    return LaunchPlan(problem, Config("hopper", tiling, 7)).source


@pytest.mark.parametrize(
    ("call", "tiling"),
    [
        pytest.param(call, tiling, id=f"{call[0]}-{call[1]}-{'-'.join(map(str, tiling[:4]))}")
        for call in CALLS
        for tiling in TILINGS[call[0]][:2]
    ],
)
def test_no_spill_no_serialized_product_and_no_early_access(call, tiling):
    assert [*find_faults(_source(*call, tiling))] == []


@pytest.mark.parametrize(("heads", "tiling"), [(16, PREFILL), (128, COMPUTE_BOUND)])
def test_sparse_prefills_kernels(heads, tiling):
    source = _source("bf16", "topk", {"heads": heads}, tiling)
    header = source.variant_header.replace("has_max_scores = false", "has_max_scores = true")
    assert header != source.variant_header
    assert [*find_faults(source._replace(variant_header=header))] == []


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_the_leaderboards_kernels(kv_format):
    source = _source(kv_format, "contiguous", {}, TILINGS[kv_format][0], alone=True)
    assert "grid_barrier = true" in source.variant_header and [*find_faults(source)] == []


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("compute_bound.cu", "  wait_for_previous_kernel();", "", "before the wait"),
        ("combine.cuh", "    wait();", "", "before the combine's wait"),
        ("compute_bound.cu", "    wgmma_wait<0>();\n    pin_registers(scores);", "", "serialized"),
        ("compute_bound.cu", "SWAPS_STEPS = HELD_STEPS == 32", "SWAPS_STEPS = false", "spills"),
        ("ptx.cuh", "return __shfl_sync(ALL_LANES, value, 0);", "return value;", "to uniform"),
    ],
)
def test_planted_faults_are_found(monkeypatch, name, old, new, fault):
    sources = compiler.read_sources()
    assert old in sources[name]
    monkeypatch.setitem(sources, name, sources[name].replace(old, new))
    assert fault in str([*find_faults(_source("bf16", "paged", {}, COMPUTE_BOUND))])
