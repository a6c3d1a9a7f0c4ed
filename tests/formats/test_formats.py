"""Each layout's bytes, written out by hand, and the reach of a format's description."""

import struct

import pytest
import torch

from mla_decode import PackedCache, dequantize, quantize_packed
from mla_decode.formats.base import CacheFormat, Section
from mla_decode.formats.catalog import FORMATS, format_named
from mla_decode.formats.decoding import decode_rows
from mla_decode.formats.encoding import encode_rows
from mla_decode.reference import relative_error
from tests.support.cases import DEVICE, PACKED_FORMATS, make_cache, normal

E4M3_1_5, BF16_MINUS_3 = 0x3C, b"\x40\xc0"


def _bytes(size, **at):
    """Zeros, but for the bytes at each `_OFFSET`."""
    data = bytearray(size)
    for name, value in at.items():
        value = bytes([value]) if isinstance(value, int) else value
        data[int(name[1:]) : int(name[1:]) + len(value)] = value
    return torch.frombuffer(data, dtype=torch.uint8).clone().to(DEVICE)


def _nonzero(values):
    return {tuple(at): values[tuple(at)].item() for at in values.nonzero().tolist()}


@pytest.mark.parametrize(
    ("layout", "data", "expected"),
    [
        (
            "v3.2",
            _bytes(656, _130=E4M3_1_5, _516=struct.pack("<f", 0.375), _530=BF16_MINUS_3),
            {130: 0.5625, 513: -3},
        ),
        ("v3.2-no-rope", _bytes(528, _511=E4M3_1_5, _524=struct.pack("<f", 3)), {511: 4.5}),
        ("v4.1-fp8", _bytes(528, _70=E4M3_1_5, _514=129), {70: 6}),
        ("v4.1-fp4", _bytes(288, _20=0xF3, _258=E4M3_1_5), {40: 2.25, 41: -9}),
        ("mxfp4-no-rope", _bytes(272, _20=0xF3, _257=129), {40: 6, 41: -24}),
        (
            "mxfp4-bf16-rope",
            _bytes(400, _255=0x10, _271=126, _274=BF16_MINUS_3),
            {511: 0.25, 513: -3},
        ),
    ],
)
def test_interleaved_layouts(layout, data, expected):
    values = dequantize(PackedCache(data[None], layout))[0]
    assert _nonzero(values) == {(at,): value for at, value in expected.items()}


def test_v4_keeps_its_scales_behind_the_page():
    page = _bytes(3 * 584, _706=E4M3_1_5, _1026=BF16_MINUS_3, _1738=128)  # token 1, block 2
    values = dequantize(PackedCache(page.view(1, 3, 1, 584), "v4"))
    assert _nonzero(values[0, :, 0]) == {(1, 130): 3, (1, 449): -3}
    assert quantize_packed(torch.zeros(2, 64, 1, 512), "v4").data.stride(0) == 37440


def test_a_description_reaches_layouts_that_have_no_cache_type():
    latent = Section(512, 0, "e2m1", "e4m3", block=16, scale_offset=320, scale_interleave=4)
    nvfp4 = CacheFormat("", "", (), (latent, Section(64, 256, "e4m3")), 512, 352, "row")
    row = _bytes(352, _48=0x02, _257=E4M3_1_5, _337=0x40)  # block 6's scale is at 320 + 8 * 2 + 1
    assert _nonzero(decode_rows(nvfp4, row, row, None)) == {(96,): 2, (513,): 1.5}

    pool = CacheFormat("", "", (), (Section(576, 0, "e2m1", "e8m0", 16),), 512, 288, "tensor", 36)
    assert _nonzero(decode_rows(pool, _bytes(288, _287=0x20), _bytes(36, _35=130), None)) == {
        (575,): 8
    }


def test_an_unknown_encoding_is_an_error():
    odd = CacheFormat("", "", (), (Section(512, 0, "int8"),), 512, 512)
    with pytest.raises(KeyError, match="int8"):
        decode_rows(odd, _bytes(512), None, None)
    with pytest.raises(KeyError, match="int8"):
        encode_rows(odd, torch.zeros(1, 512), None)


def test_bytes_for_each_token():
    sizes = {f.name: f.token_bytes for f in FORMATS if f is format_named(f.name)}
    assert sizes == {
        "bf16": 1152, "fp16": 1152, "fp8": 576, "fp8_fnuz": 576, "mxfp4": 306, "v3.2": 656,
        "v3.2-no-rope": 528, "v4": 584, "v4.1-fp8": 528, "v4.1-fp4": 288, "mxfp4-no-rope": 272,
        "mxfp4-bf16-rope": 400, "v3.2-fnuz": 656, "v3.2-no-rope-fnuz": 528, "v4-fnuz": 584,
        "v4.1-fp8-fnuz": 528,
    }  # fmt: skip


@pytest.mark.parametrize("layout", PACKED_FORMATS)
def test_round_trip(layout):
    values = normal(5, 7, format_named(layout).key_width).to(DEVICE) * 3
    error = 0.1 if layout == "v4.1-fp4" else 0.03
    assert (
        error / 2 < relative_error(dequantize(make_cache(values, layout)), values.double()) < error
    )
    assert not dequantize(make_cache(values * 0, layout)).any()
    values[2, 3, 200] = torch.inf
    lost = dequantize(make_cache(values, layout)).isnan()
    assert lost[2, 3, 200] and lost.sum() == format_named(layout).sections[0].block
