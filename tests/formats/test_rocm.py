"""What the engines hold on ROCm: packed caches with e4m3fnuz codes, and rows of MXFP4."""

import warnings

import pytest
import torch

import mla_decode as mla
from mla_decode.flash_mla import flash_mla_with_kvcache
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.hopper import HopperKernel
from mla_decode.reference import relative_error
from mla_decode.tools.workload import Case, Workload
from tests.support.cases import DEVICE, ROCM_FORMATS, assert_exact, ints, make_cache, normal
from tests.support.flash_calls import assert_flash_exact, sparse_call
from tests.support.gfx950_cases import two_cache_case

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SLOW = pytest.mark.slow


def _only_value(cache):
    """By `dequantize` and by the reference, whose output for one token is its value."""
    q = torch.zeros(1, 1, format_named(cache.layout).key_width, device=DEVICE)
    out, _ = mla.reference_decode(q, cache, mla.TopK(ints([[0]])), sm_scale=1.0)
    values = mla.dequantize(cache).flatten()[:512]
    assert torch.equal(values.double(), out.flatten())
    return values[:2].tolist()


@pytest.mark.parametrize(
    ("layout", "scale_at", "scale"),
    [
        ("v3.2", 515, 0x40),
        ("v3.2-no-rope", 515, 0x40),
        ("v4", 576, 128),
        ("v4.1-fp8", 512, 128),
    ],
)
def test_the_same_bytes_in_either_code_type(layout, scale_at, scale):
    data = torch.zeros(1, 1, format_named(layout).data_width, dtype=torch.uint8, device=DEVICE)
    data[0, 0, [0, 1, scale_at]] = ints([0x3C, 0xFE, scale], torch.uint8)  # a scale of 2
    for cache in mla.PackedCache(data, layout, FN), mla.PackedCache(data.view(FN), layout):
        assert _only_value(cache) == [3, -896]
    for cache in mla.PackedCache(data, layout, FNUZ), mla.PackedCache(data.view(FNUZ), layout):
        assert _only_value(cache) == [1.5, -448]


@pytest.mark.parametrize(
    ("kv_format", "largest", "scale", "next_scale"),
    [("v4.1-fp8-fnuz", 224, 127, 128), ("mxfp4-no-rope", 6, 127, 128)],
)
def test_scales_step_where_vllms_do(kv_format, largest, scale, next_scale):
    values = torch.zeros(1, 512)
    values[0, 0], values[0, 32] = largest, -largest * (1 + 2**-20)
    assert make_cache(values, kv_format).data[0, -16:-14].tolist() == [scale, next_scale]


@pytest.mark.parametrize("kv_format", ROCM_FORMATS)
def test_round_trip(kv_format):
    values = normal(5, 7, format_named(kv_format).key_width).to(DEVICE) * 3
    error = 0.13 if kv_format.startswith("mxfp4") else 0.03
    restored = mla.dequantize(make_cache(values, kv_format))
    assert error / 2 < relative_error(restored, values.double()) < error


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param("v4-fnuz", "v4", marks=pytest.mark.also_emulated("portable")),  # vLLM's MI300
        pytest.param("mxfp4-no-rope", None, marks=pytest.mark.also_emulated("portable")),
        ("v3.2-fnuz", None),
        pytest.param("v3.2-no-rope-fnuz", None, marks=SLOW),
        pytest.param("v4.1-fp8", "v4.1-fp8-fnuz", marks=SLOW),
        pytest.param("mxfp4-bf16-rope", None, marks=[SLOW, pytest.mark.also_emulated("gfx950")]),
    ],
)
def test_attention(engine, first, second):
    case = two_cache_case(first, second, 70, [70, 9], [3, 40])
    assert_exact(engine(case), case)


@pytest.mark.parametrize("kv_format", ROCM_FORMATS)
def test_hoppers_kernels_refuse_them(pretend, kv_format):
    pretend("sm_90")
    problem = Workload(Case(1, 64, kv_format, addressing="topk", topk=8), DEVICE).problem()
    assert HopperKernel().refusal(problem) == f"it takes no {kv_format} cache"


def _unsaid(case):
    return mla.PackedCache(case.cache.data, case.cache.layout)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_unsaid_codes_are_e4m3fn_with_a_warning_on_mi300(pretend, arch):
    case = two_cache_case("v4", "v4", 8, [8], [8])
    expected = mla.dequantize(case.cache)
    pretend(arch)
    extra = mla.ExtraCache(_unsaid(case), case.addressing)
    tokens, options = normal(1, 512).to(DEVICE), {"sm_scale": 1.0, "backend": "torch"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(
            mla.dequantize(_unsaid(case)), expected, rtol=0, atol=0, equal_nan=True
        )
        mla.decode(case.q, case.cache, case.addressing, extra=extra, **options)
        spare = mla.PackedCache(case.cache.data[:1].clone(), "v4")
        mla.write_cache(spare, tokens, ints([0]), backend="torch")
    names = [str(warning.message).partition(" is read as v4 with e4m3fn")[0] for warning in caught]
    assert names == ["cache data", "extra cache data", "cache data"] * (arch == "gfx942")


@pytest.mark.filterwarnings("error")
def test_nothing_warns_where_nothing_is_guessed(pretend):
    pretend("gfx942")
    values = normal(2, 4, 512).to(DEVICE)
    cache = mla.quantize_packed(values, "v4")
    assert cache.dtype == FN
    mla.dequantize(cache)
    mla.dequantize(mla.PackedCache(cache.data.view(FN), "v4"))
    for layout in "v4.1-fp4", "mxfp4-no-rope":
        mla.dequantize(mla.PackedCache(mla.quantize_packed(values, layout).data, layout))


@pytest.mark.parametrize(
    ("data_dtype", "layout", "dtype", "error", "message"),
    [
        (FN, "v4.1-fp8", FNUZ, TypeError, "cache data must be .*e4m3fnuz"),
        (FNUZ, "v4.1-fp8", FN, TypeError, "cache data must be .*e4m3fn"),
        (torch.uint8, "v4.1-fp8", torch.float8_e5m2, TypeError, "dtype must be"),
        (torch.uint8, "v4.1-fp4", FNUZ, ValueError, "which has 4-bit codes"),
    ],
)
def test_contradictions_are_refused(data_dtype, layout, dtype, error, message):
    data = torch.zeros(2, format_named(layout).data_width, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(error, match=message):
        mla.dequantize(mla.PackedCache(data.view(data_dtype), layout, dtype))


def test_the_flash_mla_drop_in_takes_the_code_type_from_each_tensor(pretend, monkeypatch):
    case, arguments = sparse_call("v4-fnuz", "v4")
    pretend("gfx942")
    monkeypatch.setattr("mla_decode.runtime.dispatch.KERNELS", mla.runtime.dispatch.KERNELS[-1:])
    with pytest.warns(UserWarning, match="view the tensor as") as caught:
        flash_mla_with_kvcache(**arguments)
    assert len(caught) == 2
    arguments["k_cache"] = arguments["k_cache"].view(FNUZ)
    arguments["extra_k_cache"] = arguments["extra_k_cache"].view(FN)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_flash_exact(flash_mla_with_kvcache(**arguments), case)


@pytest.mark.parametrize("layout", ["mxfp4-no-rope", "mxfp4-bf16-rope"])
def test_the_flash_mla_drop_in_knows_rows_of_mxfp4_by_their_width(layout):
    case, arguments = sparse_call(layout)
    assert_flash_exact(flash_mla_with_kvcache(**arguments), case)


@pytest.mark.parametrize(("layout", "dtype"), [("v4", FNUZ), ("mxfp4-no-rope", None)])
def test_every_call_compiles_whole(layout, dtype):
    def step(values, q, slots):
        cache = mla.quantize_packed(values, layout, dtype=dtype)
        mla.write_cache(cache, values[0, :2] * 2, slots)
        arguments = q, cache, mla.TopK(slots[None])
        expected, _ = mla.reference_decode(*arguments, sm_scale=0.1)
        return mla.decode(*arguments, sm_scale=0.1), expected, mla.dequantize(cache)

    given = normal(2, 4, 512).to(DEVICE), normal(1, 4, 512).to(DEVICE).bfloat16(), ints([6, 1])
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(*given)
    assert all(map(torch.equal, found, step(*given)))
    assert relative_error(found[0], found[1]) < 5e-3
