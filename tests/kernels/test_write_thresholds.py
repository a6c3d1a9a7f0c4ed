"""Both sides of each value and size at which a quantizer decides otherwise."""

import pytest
import torch

from mla_decode import Fp8Cache, dequantize, quantize_fp8, quantize_mxfp4, write_cache
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.aiter.quantize_q import quantize_q, quantize_q_binary
from tests.support.cases import DEVICE, GPU, indptr, ints, make_cache, normal

each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def neighbours(values):
    """The fp32 numbers just below and just above."""
    values = torch.as_tensor(values, dtype=torch.float32)
    return values.nextafter(values * 0), values.nextafter(values * 2)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_around_each_tie_between_fp8_codes(backend, dtype):
    codes = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    codes = codes[codes.isfinite()]
    ties = (codes[:-1] + codes[1:]) / 2
    even = torch.where(torch.arange(len(ties)) % 2 == 0, codes[:-1], codes[1:])
    below, above = neighbours(ties)
    token, expected = torch.zeros(2, 512), torch.zeros(2, 512)
    token[:, : 3 * len(ties) + 2] = torch.cat(
        [below, ties, above, codes[-1:] * 1.1, codes[-1:] * 9]
    )
    expected[:, : 3 * len(ties) + 2] = torch.cat([codes[:-1], even, codes[1:], codes[[-1, -1]]])
    token[1], expected[1] = -token[1], -expected[1]

    cache = Fp8Cache(torch.zeros(2, 512, device=DEVICE).to(dtype), 1.0)
    write_cache(cache, token.to(DEVICE), ints([0, 1]), backend=backend)
    assert torch.equal(dequantize(cache).cpu(), expected)


@each_backend
@pytest.mark.parametrize(
    ("kv_format", "largest", "smallest"),
    [  # A block's largest value on each side of a change of scale, and the smallest step of each.
        ("mxfp4", (neighbours(7)[0], 7), (0.5, 1)),
        ("mxfp4", (neighbours(7 * 2**-100)[0], 7 * 2**-100), (2**-101, 2**-100)),
        ("v3.2", (448, neighbours(448)[1]), (2**-9, 2**-8)),
        ("v4", (448, neighbours(448)[1]), (2**-9, 2**-8)),
        ("v4.1-fp8", (448 * 2**90, neighbours(448.0 * 2**90)[1]), (2**81, 2**82)),
        ("v4.1-fp8", (448 * 2**-130, 448 * 2**-125), (2**-135, 2**-134)),  # no scale is smaller
        ("v4.1-fp4", (6 * 17 / 16, 6 * 17 / 16 + 2**-18), (0.5, 0.5 * 9 / 8)),
        ("v4.1-fp4", (6 * 2**-11, 6 * 2**-8), (2**-10, 2**-9)),  # nor here
    ],
)
def test_around_each_change_of_a_blocks_scale(backend, kv_format, largest, smallest):
    """Three quarters of the smallest step round to it, which shows the scale."""
    width = format_named(kv_format).key_width
    tokens, smallest = torch.zeros(2, width), torch.tensor([float(step) for step in smallest])
    tokens[:, 0], tokens[:, 1] = torch.tensor([float(value) for value in largest]), 0.75 * smallest
    tokens[:, 2] = 0.375 * smallest
    cache = make_cache(torch.ones(1, 2, width), kv_format)
    write_cache(cache, tokens.to(DEVICE), ints([0, 1]), backend=backend)
    values = dequantize(cache)[0].cpu()
    assert torch.equal(values[:, 1], smallest) and not values[:, 2:].any()


@each_backend
def test_around_each_tie_between_fp4_codes(backend):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    token = torch.zeros(1, 576)
    token[0, :22] = torch.cat([*neighbours(ties), ties, torch.tensor([6.0])])
    cache = make_cache(torch.ones(1, 576), "mxfp4")
    write_cache(cache, token.to(DEVICE), ints([0]), backend=backend)
    codes, even = [0, 0.5, 1, 1.5, 2, 3, 4, 6], [0, 1, 1, 2, 2, 4, 4]
    assert dequantize(cache)[0, :21].tolist() == codes[:-1] + codes[1:] + even


@each_backend
def test_tokens_and_slots_beyond_32_bits(backend):
    """The gaps cost a CPU nothing."""
    tokens = normal(3, 576).to(DEVICE, torch.bfloat16)
    far = tokens.new_empty_strided(tokens.shape, (2**30, 1)).copy_(tokens)
    data = torch.empty(2**32 // 576 + 3, 576, dtype=torch.uint8, device=DEVICE)
    slots = ints([2**31 // 576 + 1, len(data) - 1, 0])
    data[slots] = 0
    write_cache(Fp8Cache(data, 0.02), (far[:, :512], far[:, 512:]), slots, backend=backend)
    assert torch.equal(data[slots], quantize_fp8(tokens, scale=0.02).data.view(torch.uint8))


@pytest.mark.parametrize("rows", [2**15, 2**15 + 1])
def test_the_largest_value_in_the_last_row_sets_the_scale(rows):
    values = torch.ones(rows, 160, dtype=torch.bfloat16, device=DEVICE)
    values[-1, -1] = -896
    cache = quantize_fp8(values, dtype=torch.float8_e4m3fn)
    assert cache.scale == 2 and torch.equal(dequantize(cache), values.float())


@pytest.mark.parametrize(("rows", "padded"), [(256, 256), (257, 512)])
def test_padded_scales_come_in_multiples_of_256_rows(rows, padded):
    cache = quantize_mxfp4(torch.ones(rows, 576, device=DEVICE), padded=True)
    assert cache.scales.shape == (padded, 24) and dequantize(cache).eq(1).all()


@pytest.mark.parametrize("batch", [7, 8] + [1023, 1024, 1025] * GPU.is_gpu)
def test_aiters_q_around_one_block_for_each_program(batch):
    """The last value is the largest. Then the last sequence alone breaks the promise of lengths."""
    q, fp8 = normal(batch, 16, 576).to(DEVICE, torch.bfloat16), torch.float8_e4m3fn
    q[-1, -1, -1] = 896
    binary, spans = quantize_q_binary(q.device, None, torch.int32, fp8, True), indptr([5] * batch)
    codes, scale = quantize_q(binary, q, 1.0, None, spans, 5)
    assert scale.item() == pytest.approx(2, rel=1e-6)
    assert (codes.view(fp8).float() * 2 - q).abs().le(q.abs() / 16 + 2**-9).all()
    spans[-1] += 1
    binary = quantize_q_binary(q.device, None, torch.int32, fp8, False)
    assert quantize_q(binary, q, 1.0, None, spans, 5)[1].isnan()
