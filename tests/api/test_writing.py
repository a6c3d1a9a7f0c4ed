"""Writes whose operands share memory, and scales that nothing can be divided by."""

import itertools
import random
import warnings

import numpy
import pytest
import torch

import mla_decode as mla
from mla_decode.core.tensor_meta import rows_overlap
from tests.support.cases import DEVICE, ints, make_cache, make_case, normal

BACKENDS = ["torch", "triton"]


def _bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8, device=DEVICE)


def _tokens(count, width=576):
    return normal(count, width).to(DEVICE)


def test_rows_overlap_agrees_with_counting_bytes():
    draw = random.Random(0)
    for _ in range(3000):
        counts, width = (draw.randint(0, 5), draw.randint(0, 5)), draw.randint(1, 4)
        strides = draw.randint(0, 24), draw.randint(0, 24)
        cells = itertools.product(range(counts[0]), range(counts[1]), range(width))
        places = [i * strides[0] + j * strides[1] + k for i, j, k in cells]
        assert rows_overlap(counts, strides, width) == (len(set(places)) < len(places))


@pytest.mark.parametrize(
    ("cache", "name"),
    [
        (mla.DenseCache(_bytes(1, 1152).view(torch.bfloat16).expand(4, 576)), "data"),
        (mla.Fp8Cache(_bytes(4000).as_strided((4, 576), (575, 1)), 1.0), "data"),
        (mla.Fp8Cache(_bytes(6, 576).as_strided((2, 4, 576), (1152, 576, 1)), 1.0), "data"),
        (mla.PackedCache(_bytes(6, 656).as_strided((2, 4, 656), (1312, 656, 1)), "v3.2"), "data"),
        (mla.Mxfp4Cache(_bytes(4, 288), _bytes(1, 18).expand(4, 18)), "scale"),
    ],
)
def test_rows_that_overlap_can_be_read_but_not_written(cache, name):
    assert not mla.dequantize(cache).any()
    with pytest.raises(ValueError, match=f"cache {name} has strides .* its rows overlap"):
        mla.write_cache(cache, _tokens(1), ints([0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_scales_may_lie_between_the_rows_but_not_in_them(backend):
    pool, tokens = _bytes(3, 320), _tokens(3)
    cache = mla.Mxfp4Cache(pool[:, :288], pool[:, 288:306])
    mla.write_cache(cache, tokens, ints([0, 1, 2]), backend=backend)
    assert torch.equal(mla.dequantize(cache), mla.dequantize(mla.quantize_mxfp4(tokens)))
    with pytest.raises(ValueError, match="scale must not share memory with cache data"):
        cache = mla.Mxfp4Cache(pool[:, :288], pool[:, 280:298])
        mla.write_cache(cache, tokens, ints([0, 1, 2]), backend=backend)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("backend", "count"), [("torch", 9000), ("triton", 5)])
def test_tokens_in_the_cache_are_read_before_any_is_written(backend, count, paired):
    data = _tokens(count, 160).bfloat16()
    tokens, expected = data[:-1], torch.cat([data[:1], data[:-1]])
    tokens = (tokens[:, :128].clone(), tokens[:, 128:]) if paired else tokens
    mla.write_cache(mla.DenseCache(data), tokens, ints(range(1, count)), backend=backend)
    assert torch.equal(data, expected)


def test_so_are_slots_and_a_scale_in_the_cache():
    data, tokens = _bytes(3, 160), _tokens(3, 160)
    slots, scale = data[0, :12].view(torch.int32), data[0, 12:16].view(torch.float32)
    slots.copy_(ints([0, 1, 2]))
    mla.write_cache(mla.Fp8Cache(data, scale.fill_(0.5)), tokens, slots, backend="triton")
    assert torch.equal(data, mla.quantize_fp8(tokens, scale=0.5).data.view(torch.uint8))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_repeated_slot_harms_no_other_and_is_reported_on_request(backend):
    tokens, cache = _tokens(5), make_cache(_tokens(3) * 0, "v3.2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mla.write_cache(cache, tokens, ints([0, 0, 2, 0, 1]), backend=backend)
        mla.write_cache(cache, tokens, ints([-1, -1, 2, 0, 1]), backend=backend, check_indices=True)
    with pytest.warns(UserWarning, match="slots holds 0 more than once"):
        mla.write_cache(cache, tokens, ints([0, 0, 2, 0, 1]), backend=backend, check_indices=True)
    assert torch.equal(cache.data[1:], make_cache(tokens[[4, 2]], "v3.2").data)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.0, 1e-46, 1e39, -1e39, float("nan")])
def test_a_scale_that_cannot_divide_is_refused_before_any_write(scale, as_tensor):
    scale = (
        torch.tensor([scale], dtype=torch.float64, device=DEVICE).float() if as_tensor else scale
    )
    with pytest.raises(ValueError, match="cache scale must"):
        mla.quantize_fp8(_tokens(1), scale=scale)
    cache = mla.Fp8Cache(_bytes(1, 576), scale)
    with pytest.raises(ValueError, match="cache scale must"):
        mla.write_cache(cache, _tokens(1), ints([0]), backend="triton", check_indices=as_tensor)
    assert not cache.data.any()


@pytest.mark.parametrize("scale", [1e39, -3e38, 10**400, numpy.float64(1e39)])
def test_a_factor_beyond_fp32_is_refused(scale):
    case = make_case([3], "fp8")
    with pytest.raises(ValueError, match="sm_scale must be finite"):
        mla.decode(case.q, case.cache, case.addressing, sm_scale=scale)
    cache = mla.Fp8Cache(case.cache.data, scale)
    with pytest.raises(ValueError, match="cache scale must be finite"):
        mla.decode(case.q, cache, case.addressing, sm_scale=1.0)
    with pytest.raises(ValueError, match="cache scale must be finite"):
        mla.dequantize(cache)


def test_a_cache_can_be_read_under_a_scale_of_zero_and_nan_is_reported_on_request():
    case = make_case([3], "fp8")
    case.cache.scale.zero_()
    options = {"sm_scale": 1.0, "check_indices": True}
    assert not mla.decode(case.q, case.cache, case.addressing, **options).any()
    case.cache.scale.fill_(torch.nan)
    with pytest.raises(ValueError, match="cache scale must be finite"):
        mla.decode(case.q, case.cache, case.addressing, **options)


@pytest.mark.parametrize(("value", "stored"), [(3000.0, 2688), (1e-4, 0)])
def test_values_that_miss_the_range_of_fp4_bring_a_warning(value, stored):
    with pytest.warns(UserWarning, match="'v4.1-fp4' saturates at 2688"):
        cache = mla.quantize_packed(torch.full((1, 512), value, device=DEVICE), "v4.1-fp4")
    assert mla.dequantize(cache).eq(stored).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mla.quantize_packed(torch.full((1, 512), float(stored), device=DEVICE), "v4.1-fp4")
