"""The kernels that every GPU shares, as gfx950 and gfx942 code on the emulator."""

import importlib.util
import os
import sys

import pytest
import torch

from mla_decode import ExtraCache, TopK, generate_input, write_cache
from mla_decode.core.device import Device
from mla_decode.kernels.portable import PortableKernel
from mla_decode.leaderboard.bundle import bundle
from tests.support.cases import (
    PACKED_FORMATS,
    assert_exact,
    assert_rows_close,
    indptr,
    ints,
    make_cache,
    make_case,
    normal,
    task_answer,
)

pytestmark = pytest.mark.emulated

ARCH = os.environ.get("EMULATE") or "gfx950"
EMULATED = Device(ARCH, ARCH, 4)
OWN_FORMATS = ["bf16", "fp8_fnuz" if ARCH == "gfx942" else "fp8", "mxfp4"]
LIMITS = {"exact": 5e-3, "hardware-mxfp4": 5e-3, "native-fp8": 5e-2}


def _tilings():
    """Each of gfx950's, and gfx942's defaults. A cache hint changes nothing that is emulated."""
    for kv_format in OWN_FORMATS:
        offered = PortableKernel().tilings(kv_format, EMULATED)[: None if ARCH == "gfx950" else 1]
        for tiling in dict.fromkeys(tiling._replace(non_temporal=False) for tiling in offered):
            yield kv_format, tiling


def _name(value):
    return "-".join(map(str, value[:5])) if isinstance(value, tuple) else str(value)


@pytest.mark.parametrize(
    ("kv_format", "tiling", "addressing"),
    [
        pytest.param(
            kv_format,
            tiling,
            ("paged", "contiguous", "indices")[n % 3],
            marks=[pytest.mark.slow] * (ARCH == "gfx950" and tiling.block_n == 32),  # never default
        )
        for n, (kv_format, tiling) in enumerate(_tilings())
    ],
    ids=_name,
)
def test_portable_tilings(emulated, kv_format, tiling, addressing):
    case = make_case([150, 0, 5], kv_format, addressing, q_lens=2, heads=tiling.block_m // 2)
    run = emulated("portable", sms=2)
    run.force(tiling=tiling, partitions=2)
    assert_rows_close(run(case)[0], case.expected()[0], LIMITS[tiling.arithmetic])
    assert [launch.name for launch in run.gpu.launches] == ["portable_kernel", "combine_kernel"]


@pytest.mark.slow
def test_q_blocks_that_are_numbered_by_die_are_combined(emulated):
    case = make_case([200, 70], "bf16", "paged", q_lens=1, heads=24)
    run = emulated("portable", sms=10)
    run.force(partitions=5)
    assert_exact(run(case, max_sms=10), case)


def _chosen(rows, count, slots):
    return ints(torch.randint(-8, slots, (rows, count), generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("kv_format", PACKED_FORMATS)
def test_top_k_of_a_packed_cache(emulated, kv_format):
    case = make_case([96], kv_format, q_lens=2, q_gain=3)
    case = case.replace(addressing=TopK(_chosen(2, 70, 96), ints([70, 9])))
    assert_exact(emulated("portable", sms=1)(case, max_sms=1), case)


@pytest.mark.slow
def test_a_sink_and_a_second_cache(emulated):
    case = make_case([96], "v4.1-fp8", q_lens=2)
    extra = ExtraCache(make_cache(normal(4, 16, 512, seed=5), "v4.1-fp4"), TopK(_chosen(2, 40, 64)))
    case = case.replace(addressing=TopK(_chosen(2, 70, 96)))
    case.options |= {"sink": normal(16) + 4, "extra": extra}
    assert_exact(emulated("portable", sms=3)(case, max_sms=3), case)


@pytest.mark.emulated("gfx950")
@pytest.mark.parametrize("splits", [2, 5, 12, 34])
def test_each_size_of_combine(emulated, splits):
    case = make_case([64 * splits - 70], "bf16", "paged", q_lens=[1], q_gain=4)
    run = emulated("gfx950", sms=splits)
    run.force(partitions=splits)
    assert_exact(run(case, max_sms=splits), case)
    assert run.gpu.launches[-1].name == "combine_kernel"


def _bytes_of(cache):
    parts = [part for part in vars(cache).values() if torch.is_tensor(part)]
    return torch.cat([part.flatten().view(torch.uint8) for part in parts])


@pytest.mark.parametrize("kv_format", [*OWN_FORMATS, *PACKED_FORMATS, "v4-fnuz", "mxfp4-no-rope"])
def test_cache_writes_give_pytorchs_bytes(emulated, kv_format):
    width = make_case([1], kv_format).q.shape[-1]
    written, expected = (make_cache(normal(2, 8, width), kv_format) for _ in range(2))
    tokens = (normal(6, width, seed=1) * 4.0 ** torch.arange(-3, 3)[:, None]).bfloat16()
    slots, gpu = ints([9, -1, 0, 15, 16, 4]), emulated(None).gpu
    write_cache(written, tokens, slots)
    write_cache(expected, tokens, slots, backend="torch")
    assert len(gpu.launches) == 1 and torch.equal(_bytes_of(written), _bytes_of(expected))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_quantizer_of_q(dynamic):
    from mla_decode.kernels.aiter.quantize_q import quantize_q, quantize_q_binary

    fp8 = EMULATED.fp8_dtype
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    q = normal(1, 16, 576).bfloat16() if dynamic else every[every.isfinite()].repeat(2)[: 8 * 9216]
    q, largest = q.view(-1, 16, 576), torch.finfo(fp8).max
    binary = quantize_q_binary(q.device, None, torch.int32, fp8, dynamic)
    codes, scale = quantize_q(binary, q, 1.0, None, indptr([5] * len(q)), 5)
    assert scale == (q.float().abs().max() / largest if dynamic else 1)
    expected = (q.float() / scale).clamp(-largest, largest).to(fp8)
    assert torch.equal(codes, expected.view(torch.uint8))


@pytest.mark.emulated("gfx950")
@pytest.mark.parametrize(
    ("kv_format", "backend", "kernel"),
    [
        ("bf16", None, "gfx950_kernel"),
        pytest.param("fp8", "gfx950", "gfx950_kernel", marks=pytest.mark.slow),
        pytest.param("mxfp4", "triton", "gfx950_kernel", marks=pytest.mark.slow),
        ("fp8", "portable", "portable_kernel"),
    ],
)
def test_the_bundle(emulated, monkeypatch, tmp_path, kv_format, backend, kernel):
    (tmp_path / "submission.py").write_text(bundle(kv_format, backend, None))
    found = importlib.util.spec_from_file_location("submission", tmp_path / "submission.py")
    submission = importlib.util.module_from_spec(found)
    monkeypatch.setitem(sys.modules, "submission", submission)
    found.loader.exec_module(submission)
    submission.describe_device = lambda _: submission.Device("MI355X", "gfx950", 2)
    data, gpu = generate_input(3, 1, [300, 2, 140], formats=[kv_format]), emulated(None).gpu
    assert_rows_close(submission.custom_kernel(data), task_answer(data, kv_format))
    assert gpu.launches[0].name == kernel
