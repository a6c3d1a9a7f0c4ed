"""Whatever works eagerly works under `torch.compile`, in one graph that serves every size."""

import re

import numpy
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import run_and_get_code

import mla_decode as mla
from mla_decode.kernels.interface import Config, Tiling
from mla_decode.problem.call import Shape
from mla_decode.runtime.tuning import Entry
from tests.support.cases import (
    DEVICE,
    GPU,
    TASK_FORMATS,
    assert_exact,
    ints,
    make_cache,
    make_case,
    normal,
)
from tests.support.selections import selection, sparse_case


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result.view(torch.uint8)]
    parts = result if isinstance(result, tuple) else vars(result).values()
    return [part.view(torch.uint8) for part in parts if isinstance(part, torch.Tensor)]


def _assert_same_as_eager(function, *arguments, backend="aot_eager"):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    found, expected = _tensors(compiled(*arguments)), _tensors(function(*arguments))
    assert len(found) == len(expected) > 0 and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("kv_format", [*TASK_FORMATS, "v4"])
def test_a_decode_step_compiles_whole(kv_format):
    def step(q, cache, pages, tokens, slots, out, sm_scale):
        mla.write_cache(cache, tokens, slots)
        return mla.decode(q, cache, pages, sm_scale=sm_scale, out=out, return_lse=True)

    compiled = torch.compile(step, fullgraph=True)
    for lengths in ([16, 32], [48, 16, 16]):
        case = make_case(lengths, kv_format, "paged")
        slots = case.addressing.table[:, 0] * 16
        tokens = normal(len(lengths), case.q.shape[2]).to(DEVICE)
        before, out = case.expected()[0], torch.empty_like(case.q[..., :512])
        sm_scale = case.options["sm_scale"]
        _, lse = compiled(case.q, case.cache, case.addressing, tokens, slots, out, sm_scale)
        assert_exact((out, lse), case)
        assert not torch.equal(before, case.expected()[0])


@pytest.mark.parametrize("viewed", [False, True], ids=["as bytes", "viewed in the graph"])
def test_a_pool_of_bytes_is_not_copied(viewed):
    if viewed and torch.__version__ < "2.13":
        pytest.skip("this torch copies any tensor that is changed through a view of another dtype")

    def step(pool, q, tokens, slots):
        cache = mla.Fp8Cache(pool.view(GPU.fp8_dtype) if viewed else pool, 0.25)
        mla.write_cache(cache, (tokens[:, :512], tokens[:, 512:]), slots)
        return mla.decode(q, cache, mla.TopK(slots[:, None]), sm_scale=1.0)

    pool = torch.zeros(777, 16, 576, dtype=torch.uint8, device=DEVICE)
    q, tokens = normal(2, 4, 576).to(DEVICE).bfloat16(), torch.full((2, 576), 3.0, device=DEVICE)
    out, (code,) = run_and_get_code(
        torch.compile(step, fullgraph=True), pool, q, tokens, ints([5, 99])
    )
    assert out.eq(3).all() and pool.view(-1, 576)[99].all()
    assert not [
        line
        for line in code.splitlines()
        if "empty_strided" in line and ("777" in line or "7160832" in line)
    ]


def test_a_pool_that_holds_two_caches_is_not_copied():
    def step(first, second, tokens, slots):
        mla.write_cache(first, tokens, slots)
        mla.write_cache(second, 2 * tokens, slots)

    pool = torch.zeros(777, 2, 17 * 576, dtype=torch.uint8, device=DEVICE)
    caches = [mla.PackedCache(pool[:, at, : 16 * 584].view(777, 16, 584), "v4") for at in (0, 1)]
    tokens = torch.full((2, 512), 3.0, device=DEVICE)
    _, (code,) = run_and_get_code(
        torch.compile(step, fullgraph=True), *caches, tokens, ints([5, 99])
    )
    assert [mla.dequantize(cache)[6, 3].unique().item() for cache in caches] == [3, 6]
    sizes = [re.findall(r"\d+", line) for line in code.splitlines() if "= empty_strided" in line]
    assert all(int(size) < 777 * 16 and size != "777" for line in sizes for size in line)


@pytest.mark.parametrize("kv_format", ["fp8_fnuz", "mxfp4"])
def test_caches_in_dtypes_that_inductor_lacks(kv_format):
    def step(cache, tokens):
        mla.write_cache(cache, tokens, ints([2, 0]))
        return mla.dequantize(cache)

    values = normal(3, 576).to(DEVICE)
    caches = [
        mla.quantize_mxfp4(values, padded=True)
        if kv_format == "mxfp4"
        else make_cache(values, kv_format)
        for _ in range(2)
    ]
    if kv_format == "mxfp4" and DEVICE.type == "cpu":  # Inductor's C++ cannot store E8M0
        caches = [mla.Mxfp4Cache(cache.data, cache.scales.view(torch.uint8)) for cache in caches]
    expected = step(caches[0], values[:2])
    assert torch.equal(torch.compile(step, fullgraph=True)(caches[1], values[:2]), expected)
    assert torch.equal(mla.dequantize(caches[1]), expected)


def test_q_that_requires_grad_numpy_numbers_and_a_table():
    case = make_case([40, 40], "fp8")
    entry = Entry(Shape("fp8", 16, 1, 2, 40), Config("portable", Tiling(32, 16, 4, 2), 3), 1.0)
    table, data = mla.TuningTable(GPU, [entry]), case.cache.data

    def call(q, sm_scale, scale, length):
        where = mla.Contiguous(case.addressing.kv_indptr, length)
        return mla.decode(q, mla.Fp8Cache(data, scale), where, sm_scale=sm_scale, table=table)

    numbers = numpy.float32(0.04), numpy.float64(0.01), numpy.int64(40)
    _assert_same_as_eager(call, case.q.requires_grad_(), *numbers, backend="inductor")


def test_sparse_decode_and_its_reference():
    extra = mla.ExtraCache(*selection("v4.1-fp4", (2, 30), [30, 4]))
    case = sparse_case("v4.1-fp8", (2, 9), extra=extra, sink=normal(16).to(DEVICE))
    for function in mla.decode, mla.reference_decode:
        _assert_same_as_eager(
            lambda c, f=function: f(c.q, c.cache, c.addressing, **c.options), case
        )


def test_a_shard_with_q_as_a_pair_and_an_fp32_out():
    def call(case, lengths):
        pair, out = case.q.split([512, 64], 2), case.q.new_empty((4, 16, 512), dtype=torch.float32)
        shard = mla.RoundRobin(1, 2, lengths)
        result = mla.decode(
            pair, case.cache, case.addressing, sm_scale=0.1, shard=shard, out=out, return_lse=True
        )
        return mla.merge_shards([result[0]] * 2, [result[1]] * 2, sink=result[1][0])

    _assert_same_as_eager(call, make_case([9, 20], q_lens=2), ints([18, 41]))


@pytest.mark.parametrize("kv_format", TASK_FORMATS)
def test_custom_kernel_needs_one_graph_for_all_lengths(kv_format):
    counter = CompileCounter()
    compiled = torch.compile(mla.custom_kernel, fullgraph=True, dynamic=True, backend=counter)
    for kv_len in range(40, 50):
        data = mla.generate_input(3, 1, kv_len, formats=[kv_format])
        assert torch.equal(compiled(data), mla.custom_kernel(data))
    assert counter.frame_count == 1
    _assert_same_as_eager(lambda data: mla.custom_kernel(data), data, backend="inductor")


@pytest.mark.parametrize(
    "quantize",
    [
        mla.quantize_fp8,
        lambda values: mla.quantize_fp8(values, dtype=torch.float8_e4m3fnuz),
        mla.quantize_mxfp4,
        lambda values: mla.quantize_mxfp4(values, padded=True),
        lambda values: mla.quantize_packed(values, "v3.2"),
        lambda values: mla.quantize_packed(values[..., :512], "v4"),
    ],
)
def test_the_quantizers_and_dequantize(quantize):
    values = normal(3, 5, 576).to(DEVICE).half()
    _assert_same_as_eager(quantize, values, backend="inductor")
    _assert_same_as_eager(mla.dequantize, quantize(values), backend="inductor")
