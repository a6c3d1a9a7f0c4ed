"""Programs as users of the released versions wrote them: their strings, attributes and results.

These are never edited to suit a change. test_released_api.py holds the signatures.
"""

import inspect
import re
from pathlib import Path

import pytest

import mla_decode as mla
from mla_decode import flash_mla
from mla_decode.runtime.registry import BACKENDS
from tests.support.cases import DEVICE, ints, normal

ROOT = Path(__file__).parents[2]


def _near(out, expected):
    return out.shape == expected.shape and (out - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_a_program_of_the_first_release(kv_format):
    q, values = normal(2, 16, 576).to(DEVICE).bfloat16(), normal(4, 8, 576).to(DEVICE)
    fp8, mxfp4 = mla.quantize_fp8(values), mla.quantize_mxfp4(values)
    cache = {
        "bf16": mla.DenseCache(data=values.bfloat16()),
        "fp8": mla.Fp8Cache(data=fp8.data, scale=fp8.scale),
        "mxfp4": mla.Mxfp4Cache(data=mxfp4.data, scales=mxfp4.scales),
    }[kv_format]
    assert mla.write_cache(cache, values[0, :1], ints([9])) is None
    assert mla.dequantize(cache).shape == values.shape
    pages = mla.BlockTable(table=ints([[0, 1], [2, 3]]), lengths=ints([15, 16]))
    pages.lengths[0] += 1
    spans = mla.Contiguous(kv_indptr=ints([0, 16, 32]), equal_length=16)
    expected, expected_lse = mla.reference_decode(q, cache, pages, sm_scale=0.04)
    for where in pages, spans, mla.TokenIndices(spans.kv_indptr, ints(range(32))):
        out, lse = mla.decode(q, cache, where, sm_scale=0.04, return_lse=True, backend="torch")
        merged, _ = mla.merge_shards([out, out], [lse, lse])
        assert _near(merged, expected) and _near(lse, expected_lse)

    data = mla.generate_input(batchsize=2, qseqlen=1, kvseqlen=8, seed=0)
    q, kv_data, qo_indptr, kv_indptr, config = data
    assert kv_data.keys() == {"bf16", "fp8", "mxfp4"} and qo_indptr.tolist() == [0, 1, 2]
    held = kv_data[kv_format]
    cache = type(cache)(held) if kv_format == "bf16" else type(cache)(*held)
    where = mla.Contiguous(kv_indptr)
    expected, _ = mla.reference_decode(q, cache, where, sm_scale=config["sm_scale"])
    assert _near(mla.custom_kernel(data, kv_format=kv_format, backend="torch"), expected)


@pytest.mark.parametrize(
    ("layout", "kv_format", "width"),
    [
        ("v3.2", "V32", 656),
        ("v3.2-no-rope", "V32_NO_ROPE", 528),
        ("v4", "V4", 584),
        ("v4.1-fp8", "V41", 528),
        ("v4.1-fp4", "V41_FP4", 288),
    ],
)
def test_a_program_of_the_second_release(layout, kv_format, width):
    key_width = 576 if layout == "v3.2" else 512
    q = normal(2, 1, 4, key_width).to(DEVICE).bfloat16()
    cache = mla.quantize_packed(normal(2, 8, 1, key_width).to(DEVICE), layout)
    assert (cache.layout, cache.data.shape) == (layout, (2, 8, 1, width))
    picks = mla.TopK(indices=ints([[[3, 9, -1]], [[0, 15, 4]]]))
    mla.warmup(q[:, 0], cache, picks, sm_scale=0.04, backend="torch")
    expected, _ = mla.reference_decode(q[:, 0], cache, picks, sm_scale=0.04)
    metadata, splits = flash_mla.get_mla_metadata()
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache.data, None, None, 512, metadata, splits, 0.04,
        indices=picks.indices, kv_format=kv_format,
    )  # fmt: skip
    assert _near(out[:, 0], expected) and lse.shape == (2, 4, 1)


def test_the_backends_names():
    released = {"triton", "torch", "aiter", "aiter-dynamic", "portable", "hopper", "gfx950"}
    assert released <= set(BACKENDS)


def test_the_transformers_switch():
    from mla_decode.integrations.transformers import disable, enable

    inspect.signature(enable).bind(model=None, cache_format="fp8")
    inspect.signature(enable).bind(None)
    inspect.signature(disable).bind(model=None)


def test_the_plugins_names():
    """As `VLLM_PLUGINS` and `SGLANG_PLUGINS` list them. tests/engines selects the backends."""
    project = (ROOT / "pyproject.toml").read_text()
    for group in "vllm.general_plugins", "sglang.srt.plugins":
        assert re.search(rf'entry-points\."{group}"\]\nmla_decode = ', project)
