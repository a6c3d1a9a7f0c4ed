"""The quantizers, and `write_cache`, whose bytes must equal theirs."""

import pytest
import torch

from mla_decode import (
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    dequantize,
    quantize_fp8,
    quantize_mxfp4,
    write_cache,
)
from mla_decode.formats.catalog import format_named
from mla_decode.kernels import cache_write
from mla_decode.reference import relative_error
from tests.support.cases import (
    DEVICE,
    FORMATS,
    PACKED_FORMATS,
    ROCM_FORMATS,
    ints,
    make_cache,
    normal,
)


def _row(*values):
    return torch.tensor([[*values] + [0.0] * (576 - len(values))], device=DEVICE)


@pytest.mark.parametrize(
    ("kv_format", "error"), [("fp8", 0.03), ("fp8_fnuz", 0.03), ("mxfp4", 0.12)]
)
@pytest.mark.parametrize("gain", [1e-20, 1, 1e20])
def test_round_trip(kv_format, error, gain):
    values = normal(5, 7, 576).to(DEVICE) * gain
    restored = dequantize(make_cache(values, kv_format))
    assert error / 2 < relative_error(restored, values.double()) < error
    assert not dequantize(make_cache(values * 0, kv_format)).any()


def test_mxfp4_bytes():
    cache = quantize_mxfp4(_row(6, -0.5, 1.5, 3) * 4)
    assert cache.data[0, :3].tolist() == [0x97, 0x53, 0]
    assert cache.scales[0, :2].tolist() == [129, 0]


def test_mxfp4_ties_go_to_even_and_large_values_saturate():
    values = _row(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6.9)
    assert dequantize(quantize_mxfp4(values))[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert dequantize(quantize_mxfp4(_row(7)))[0, 0] == 8


def test_every_mxfp4_code_has_its_value():
    codes = torch.arange(288, device=DEVICE).to(torch.uint8)[None]
    values = dequantize(Mxfp4Cache(codes, codes.new_full((1, 18), 126)))[0]
    halves = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]
    assert values[0:32:2].tolist() == values[1:512:32].tolist() == halves + [-h for h in halves]


def test_what_is_not_finite_stays_local():
    values = _row(torch.inf, torch.nan, 2)
    assert dequantize(quantize_mxfp4(values)).isnan()[0].nonzero()[:, 0].tolist() == [*range(32)]
    restored = dequantize(quantize_fp8(values))[0]
    assert restored[[0, 2]].tolist() == pytest.approx([2, 2]) and restored.isnan().sum() == 1


@pytest.mark.filterwarnings("ignore:the largest of values")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kv_format", FORMATS + PACKED_FORMATS + ROCM_FORMATS)
def test_written_bytes_equal_the_quantizers(backend, kv_format, dtype):
    cache_format = format_named(kv_format)
    tokens = normal(9, 576) * 2.0 ** torch.arange(-27, 27, 3).repeat_interleave(32)
    tokens[1], tokens[2], tokens[3] = 0, torch.arange(-288, 288) / 4, normal(576) * 1e-38
    tokens[4, 40], tokens[5] = -torch.inf, torch.arange(576) % 28 / 4
    tokens = tokens[:, : cache_format.key_width].to(DEVICE, dtype)
    values = normal(3, 4, cache_format.key_width, seed=1).to(DEVICE)
    cache = make_cache(values, kv_format)

    slots, latent = [11, 0, 4, 7, 3, 9, -1, 12, 2**31 - 1], cache_format.sections[0].width
    pair = tokens[:, :latent].clone(), tokens[:, None, latent:].clone()
    write_cache(cache, pair if dtype == torch.bfloat16 else tokens, ints(slots), backend=backend)
    values.view(12, -1)[slots[:6]] = tokens[:6].float()
    if isinstance(cache, Fp8Cache):
        expected = quantize_fp8(values, scale=cache.scale, dtype=cache.data.dtype)
    else:
        expected = make_cache(values, kv_format)
    for written, wanted in zip(vars(cache).values(), vars(expected).values(), strict=True):
        if isinstance(written, torch.Tensor):
            assert torch.equal(written.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("width", [576, 512, 320, 288, 160])
def test_writes_into_a_parameter_of_bytes_under_a_float_scale(backend, width):
    pool = torch.nn.Parameter(torch.zeros(6, width, dtype=torch.uint8, device=DEVICE), False)
    tokens = normal(2, width).to(DEVICE).requires_grad_()
    write_cache(Fp8Cache(pool, 0.03), tokens, ints([4, 1]), backend=backend)
    expected = quantize_fp8(tokens, scale=torch.tensor([0.03], device=DEVICE))
    assert torch.equal(dequantize(Fp8Cache(pool, 0.03))[[4, 1]], dequantize(expected))

    weights = torch.nn.Parameter(torch.zeros(6, width, dtype=torch.bfloat16, device=DEVICE))
    write_cache(DenseCache(weights), tokens, ints([4, 1]), backend=backend)
    assert torch.equal(weights[[4, 1]], tokens.bfloat16())


def test_pytorch_writes_a_bounded_number_of_tokens_at_a_time(monkeypatch):
    encode, counts = cache_write.encode_rows, []
    monkeypatch.setattr(
        cache_write, "encode_rows", lambda *a: counts.append(len(a[1])) or encode(*a)
    )
    values = normal(9000, 160).to(DEVICE)
    assert relative_error(dequantize(quantize_fp8(values)), values.double()) < 0.03
    assert sum(counts) == 9000 and max(counts) <= 4096


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_writes_into_the_leaderboards_padded_layout(backend):
    values = normal(6, 1, 576).to(DEVICE)
    cache, expected = (quantize_mxfp4(v, padded=True) for v in (values * 0, values))
    write_cache(cache, values.flip(0), ints(range(5, -1, -1), torch.int64), backend=backend)
    assert torch.equal(dequantize(cache), dequantize(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, t: quantize_fp8(t[:, :500]), "values must have shape"),
        (lambda c, t: quantize_fp8(t, dtype=torch.float8_e5m2), "dtype must be"),
        (lambda c, t: quantize_fp8(t, scale="2"), "scale must be a number"),
        (lambda c, t: quantize_mxfp4(t.int()), "values must be"),
        (lambda c, t: write_cache(c, t[:, :512], ints([0])), "tokens must have shape"),
        (lambda c, t: write_cache(c, t, ints([0, 1])), "slots must have shape"),
        (lambda c, t: write_cache(c, t, ints([1]), check_indices=True), r"slots\[0\] is 1"),
        (lambda c, t: write_cache(c, t, ints([0]), backend="aiter"), "backend must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_cache(_row(1), "fp8"), _row(1))
