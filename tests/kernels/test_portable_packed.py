"""The portable kernel's loop for packed caches: its widening, its panels and its reading ahead."""

import pytest
import torch

import mla_decode as mla
from mla_decode.core.device import describe_device
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.interface import Tiling
from tests.support.cases import DEVICE, GPU, Case, assert_exact, ints, make_cache, make_case, normal
from tests.support.selections import selection, sparse_case

pytestmark = pytest.mark.parametrize("kernel", ["portable"], indirect=True)


def _pretend_in_the_interpreter(pretend, arch):
    if arch is not None:
        if describe_device(DEVICE).is_gpu:
            pytest.skip("only the interpreter can take one target for another")
        pretend(arch)


@pytest.mark.also_emulated
@pytest.mark.parametrize(
    ("kv_format", "arch"),
    [(name, None) for name in ("v3.2", "v4", "v4.1-fp8-fnuz", "v4.1-fp4")]
    + [("v4.1-fp8", "sm_90"), ("v4.1-fp4", "sm_90"), ("mxfp4-bf16-rope", "sm_90")],
)
def test_one_tokens_values_come_back_exactly(kernel, pretend, kv_format, arch):
    """Its row has every code under many scales. The other rows have one code of NaN each."""
    _pretend_in_the_interpreter(pretend, arch)
    cache_format = format_named(kv_format)
    latent, width = cache_format.sections[0], cache_format.key_width
    gains = 2.0 ** (torch.arange(width) // latent.block * 3 % 7 - 3)
    cache = make_cache((normal(3, 1, width) * gains), kv_format)
    codes = cache.data.view(torch.uint8)[:, 0, : 256 if latent.encoding == "e2m1" else latent.width]
    codes[:] = torch.arange(codes.shape[1]) * 37 % 256
    nans = {"e4m3": [0x7F, 0xFF], "e4m3fnuz": [0x80, 0x80], "e2m1": []}[latent.encoding]
    for nan in nans:
        codes[codes == nan] = 1
    for row, nan in enumerate(nans, 1):
        codes[row, 200 + row] = nan
    q = torch.zeros(3, 16, width, dtype=torch.bfloat16, device=DEVICE)
    case = Case(q, cache, mla.TopK(ints([[0], [1], [2]])), {"sm_scale": 1.0})
    found = kernel(case, out=q.new_empty(3, 16, 512, dtype=torch.float32), max_sms=1)[0]
    expected = mla.dequantize(cache).float().reshape(3, 1, width)[..., :512].repeat(1, 16, 1)
    expected[1 : 1 + len(nans)] = torch.nan
    rtol = 2.0**-8 if latent.scale_encoding == "fp32" else 0  # which is rounded as a weight
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("partitions", [1, 2])
def test_each_tile_has_its_own_scales_and_mask(kernel, partitions):
    """Five tiles, so that reading one tile ahead and two tiles' entries reaches a steady state."""
    case = sparse_case("v3.2", (1, 90), [70], q_gain=1.0)
    scales = case.cache.data[..., 512:528].view(torch.float32)
    scales *= normal(*scales.shape).to(DEVICE).exp()
    kernel.force(tiling=Tiling(16, 16, 4, 2), partitions=partitions)
    assert_exact(kernel(case), case)


@pytest.mark.also_emulated
@pytest.mark.parametrize(("first", "second"), [("v3.2", "mxfp4"), ("fp8", "v3.2")])
def test_a_dense_cache_beside_a_packed_one(kernel, first, second):
    extra = mla.ExtraCache(*selection(second, (1, 40), seed=3))
    case = sparse_case(first, (1, 40), q_gain=2.0, extra=extra)
    assert_exact(kernel(case, max_sms=1), case)


@pytest.mark.also_emulated
@pytest.mark.parametrize("kv_format", ["v3.2", "v4"])
def test_a_tiling_of_many_rows(kernel, pretend, kv_format):
    """On AMD each wave then has query rows of its own."""
    if not GPU.is_gpu and not describe_device(DEVICE).is_gpu:
        pretend("gfx942")
    case = sparse_case(kv_format, (1, 40), heads=56)
    assert_exact(kernel(case, max_sms=1), case)


def test_v32s_fewer_partial_sums_on_nvidia(kernel, pretend):
    _pretend_in_the_interpreter(pretend, "sm_90")
    case = make_case([150, 3], "v3.2", "indices", q_gain=3)
    kernel.force(partitions=1)
    assert_exact(kernel(case), case)
