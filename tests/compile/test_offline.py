"""Every shipped tiling compiles for its target, and is made of the instructions that it should be.

Nothing here runs a kernel. Compiling happens in a child process, outside the interpreter.
"""

import collections
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from devtools.hazards import find_hazards
from devtools.isa import measure, offered_configs, serial_cycles
from devtools.offline import SMS, example_problem
from mla_decode.core.device import Device
from mla_decode.kernels.portable import PortableKernel
from mla_decode.kernels.portable.tilings import nvidia_shared_bytes
from mla_decode.kernels.triton_compat import TRITON_VERSION
from tests.compile import offline_jobs

pytestmark = pytest.mark.offline
# Bytes of stack. Tilings are chosen on Triton 3.6, and later ones spill a little more.
MORE_SPILLS = 0 if TRITON_VERSION == (3, 6) else 224


def _shared_bytes(arch):
    return Device(arch, arch, 1).shared_bytes


def _shipped(arch, kernel, formats):
    return [
        pytest.param(name, config, id=f"{name}-{'-'.join(map(str, config.tiling))}")
        for name in formats
        for config in offered_configs(arch, name)
        if config.kernel == kernel and (kernel != "portable" or config.tiling.block_m == 16)
    ]


@pytest.fixture(scope="module")
def _children():
    """One for each AMD target, since Triton's backend remembers the first, and one for the rest."""
    pools = collections.defaultdict(
        lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    )
    yield pools
    for pool in pools.values():
        pool.shutdown()


@pytest.fixture
def in_child(_children, monkeypatch):
    def in_child(function, arch, *arguments, **keywords):
        pool = _children[arch if arch.startswith("gfx") else "nvidia"]
        return pool.submit(function, arch, *arguments, **keywords).result()

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return in_child


def _count(figures, pattern):
    return sum(count for opcode, count in figures.loop.items() if re.search(pattern, opcode))


@pytest.mark.parametrize(
    ("kv_format", "config"), _shipped("gfx950", "portable", ["bf16", "fp8", "mxfp4"])
)
def test_the_portable_kernel_on_gfx950(in_child, kv_format, config):
    figures, tiling = in_child(measure, "gfx950", kv_format, config), config.tiling
    assert figures.spills <= MORE_SPILLS and figures.shared <= _shared_bytes("gfx950")
    assert find_hazards(figures.listing, "gfx950") == []
    assert _count(figures, "v_mfma") and _count(figures, r"ds_read_b64_tr_b\d")
    latent_bytes = tiling.block_n * {"bf16": 1024, "fp8": 512, "mxfp4": 256}[kv_format]
    assert _count(figures, "load.*dwordx4") * 16 * 64 * tiling.warps >= latent_bytes
    assert bool(re.search(r"load_dwordx4.* nt", figures.listing)) == tiling.non_temporal
    if kv_format != "mxfp4" and tiling.block_n >= 64:
        assert figures.loop.total() * 64 // tiling.block_n <= 600
    if tiling.arithmetic != "exact":
        special = {"native-fp8": "mfma.*f8", "hardware-mxfp4": "cvt_scalef32_pk_bf16_fp4"}
        assert _count(figures, special[tiling.arithmetic])


@pytest.mark.parametrize("kv_format", ["bf16", pytest.param("v4", marks=pytest.mark.every_target)])
def test_shares_of_the_scores_take_one_kind_of_product_on_gfx950(in_child, kv_format):
    """With two kinds on one accumulator, only luck in LLVM's schedule would prevent a hazard."""
    call = {"addressing": "topk", "extra": kv_format, "backend": "portable"}
    figures = in_child(measure, "gfx950", kv_format, **call)
    assert set(re.findall(r"v_mfma\w+", figures.listing)) == {"v_mfma_f32_16x16x32_bf16"}
    assert find_hazards(figures.listing, "gfx950") == []


@pytest.mark.every_target
@pytest.mark.parametrize(
    ("arch", "kv_format", "extra"), [("gfx942", "bf16", "bf16"), ("sm_89", "v4", None)]
)
def test_two_terms_of_q_fit_a_small_shared_memory(in_child, arch, kv_format, extra):
    call = {"addressing": "topk", "extra": extra, "q_dtype": torch.float16}
    assert in_child(measure, arch, kv_format, **call).shared <= _shared_bytes(arch)


def test_a_users_hooks_see_our_kernels(in_child):
    assert in_child(offline_jobs.kernels_seen_by_a_hook, "sm_90") == [
        "portable_kernel",
        "combine_kernel",
    ]


def _defaults():
    calls = [("bf16", "contiguous", {}), ("fp8", "paged", {"heads": 128}), ("mxfp4", "paged", {})]
    calls += [("v3.2", "topk", {}), ("v4", "topk", {"extra": "v4"})]
    calls += [("bf16", "paged", {"heads": 64})]
    for arch in [arch for arch in SMS if arch != "sm_75"]:
        more = [
            ("fp8", "contiguous", {}), ("v3.2-no-rope", "topk", {}),
            ("fp16", "paged", {"width": 160}), ("v4.1-fp8", "topk", {"extra": "v4.1-fp4"}),
            ("bf16", "paged", {"batch_invariant": True}), ("v3.2", "topk", {"heads": 64}),
        ]  # fmt: skip
        for at, (name, *call) in enumerate(calls + more * (arch in ("sm_89", "gfx942"))):
            if not (arch == "gfx1100" and name[0] == "v"):  # it has no tiling for these
                marks = [] if at < 2 and arch in ("sm_80", "gfx942") else [pytest.mark.every_target]
                name = "fp8_fnuz" if (arch, name) == ("gfx942", "fp8") else name
                yield pytest.param(arch, name, *call, marks=marks, id=f"{arch}-{name}-{at}")


@pytest.mark.parametrize(("arch", "kv_format", "addressing", "keywords"), [*_defaults()])
def test_portable_defaults_fit_and_do_not_spill(in_child, arch, kv_format, addressing, keywords):
    figures = in_child(measure, arch, kv_format, None, addressing, backend="portable", **keywords)
    assert figures.shared <= _shared_bytes(arch) and _count(figures, "mfma|wmma|MMA")
    if arch.startswith("sm_") and addressing == "topk":  # the scheduler's state waits on the stack
        assert _count(figures, "LDL|STL") <= figures.loop.total() // 100
    else:  # with batch invariance, so may the second accumulator
        assert figures.spills <= MORE_SPILLS or "batch_invariant" in keywords
    assert arch not in ("gfx942", "gfx950") or find_hazards(figures.listing, arch) == []


@pytest.mark.parametrize(
    ("kv_format", "heads", "cycles"),
    [
        ("v3.2", 16, 76),
        pytest.param("v3.2", 128, 106, marks=pytest.mark.every_target),
        pytest.param("v4", 128, 90, marks=pytest.mark.every_target),
        pytest.param("v4.1-fp4", 16, 70, marks=pytest.mark.every_target),
    ],
)
def test_a_packed_loop_is_short_and_loads_widely(in_child, kv_format, heads, cycles):
    call = {"addressing": "topk", "heads": heads, "backend": "portable"}
    variant = example_problem("sm_90", kv_format, **call).variant
    tiling = PortableKernel().default_tiling(variant, heads)
    figures = in_child(measure, "sm_90", kv_format, **call)
    assert serial_cycles(figures, tiling) <= cycles
    assert figures.shared <= nvidia_shared_bytes(variant, tiling) <= _shared_bytes("sm_90")
    assert _count(figures, "LDL|STL") <= figures.loop.total() // 25
    assert _count(figures, "LDG") <= 48  # up to 20 loads of 16 bytes, then entries and scales


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.every_target) for n in range(2, 6))]
)
def test_odd_strides_compile_to_loads_that_their_alignment_allows(in_child, seed):
    assert in_child(offline_jobs.overreaching_loads, "sm_90", seed) == []


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_the_kernels_that_write_a_cache(in_child, arch):
    assert all(in_child(offline_jobs.write_kernel_sizes, arch))
