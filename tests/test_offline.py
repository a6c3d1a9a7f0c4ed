"""Every shipped tiling compiles for its target, and is made of the instructions that it should be.

Nothing here runs a kernel. Compiling happens in a child process, outside the interpreter.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import triton

from benchmarks.isa import measure
from benchmarks.offline import SHARED_MEMORY, compile_small_kernels
from mla_decode.config import offered_tilings

pytestmark = pytest.mark.offline
FORMATS = {"gfx950": "fp8", "gfx942": "fp8_fnuz", "sm_90": "fp8"}


def _shipped(arch):
    formats = "bf16", FORMATS[arch], "mxfp4"
    return [(name, tiling) for name in formats for tiling in offered_tilings(name, arch)]


@pytest.fixture(scope="module")
def _children():
    """One for each target: Triton's AMD backend remembers the first that it compiled for."""
    pools = {arch: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for arch in FORMATS}
    yield pools
    for pool in pools.values():
        pool.shutdown()


@pytest.fixture
def in_child(_children, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return lambda function, arch, *rest: _children[arch].submit(function, arch, *rest).result()


def _count(figures, pattern):
    return sum(count for opcode, count in figures.loop.items() if re.search(pattern, opcode))


def _assert_copies_take_a_policy(listing):
    """A policy travels in a pair of uniform registers. An odd first one is illegal."""
    copies = re.findall(r"LDGSTS\S* \[(.*?)\], desc\[UR(\d+)\]", listing)
    assert len(copies) == listing.count("LDGSTS.") > 0
    assert all(re.fullmatch(r"R\d+", target) and int(pair) % 2 == 0 for target, pair in copies)


@pytest.mark.parametrize(("kv_format", "tiling"), _shipped("gfx950"), ids=str)
def test_gfx950(in_child, kv_format, tiling):
    figures = in_child(measure, "gfx950", kv_format, tiling)
    assert figures.spills == 0 and figures.shared <= SHARED_MEMORY["gfx950"]
    assert _count(figures, "v_mfma") and _count(figures, r"ds_read_b64_tr_b\d")
    latent_bytes = tiling.tile * {"bf16": 1024, "fp8": 512, "mxfp4": 256}[kv_format]
    assert _count(figures, "load.*dwordx4") * 16 * 64 * tiling.warps >= latent_bytes
    if kv_format != "mxfp4" and tiling.tile >= 64:
        assert figures.loop.total() * 64 // tiling.tile <= 600
    if tiling.arithmetic != "exact":
        special = {"native-fp8": "mfma.*f8", "hardware-mxfp4": "cvt_scalef32_pk_bf16_fp4"}
        assert _count(figures, special[tiling.arithmetic])


@pytest.mark.parametrize(("kv_format", "tiling"), _shipped("gfx942"), ids=str)
def test_gfx942(in_child, kv_format, tiling):
    figures = in_child(measure, "gfx942", kv_format, tiling, "paged")
    assert figures.shared <= SHARED_MEMORY["gfx942"] and _count(figures, "v_mfma")


@pytest.mark.parametrize(("kv_format", "tiling"), _shipped("sm_90"), ids=str)
def test_sm_90(in_child, kv_format, tiling):
    addressing = ["contiguous", "paged", "indices"][(tiling.stages + tiling.rows // 32) % 3]
    figures = in_child(measure, "sm_90", kv_format, tiling, addressing)
    assert figures.shared <= SHARED_MEMORY["sm_90"] and _count(figures, "HG?MMA")
    if tiling.kernel == "hopper":
        # 32 rows of fp8 are the one tiling whose loop is short of registers.
        assert _count(figures, "STL") <= (3 if (kv_format, tiling.rows) == ("fp8", 32) else 0)
        assert _count(figures, "LDL|STL") <= (0 if tiling.rows == 16 else 12)
        # Bytes of stack. Triton 3.9 spills more outside the tile loop than 3.6, which was timed.
        assert figures.spills <= (32 if triton.__version__.startswith("3.6") else 256)
        _assert_copies_take_a_policy(figures.listing)


@pytest.mark.parametrize("arch", FORMATS)
def test_the_batch_invariant_kernel(in_child, arch):
    tiling = offered_tilings("bf16", arch)[0]
    assert _count(in_child(measure, arch, "bf16", tiling, "paged", True), "mfma|MMA")


@pytest.mark.parametrize("arch", FORMATS)
def test_the_merge_and_the_quantizing_kernels(in_child, arch):
    assert all(in_child(compile_small_kernels, arch))
