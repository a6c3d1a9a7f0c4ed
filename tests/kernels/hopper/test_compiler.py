"""The cache of compiled kernels, and what happens without NVRTC. No kernel is really built here."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtools.offline import example_problem
from mla_decode.kernels import fallback
from mla_decode.kernels.common import split_kv
from mla_decode.kernels.hopper import HopperKernel, compiler
from mla_decode.kernels.hopper.choice import TILINGS
from mla_decode.kernels.hopper.compiler import Built, Source, cache_path, cached_cubin
from mla_decode.kernels.portable import PortableKernel
from mla_decode.runtime import dispatch

SOURCE = Source("memory_bound", "one variant")


@pytest.fixture
def builds(monkeypatch, tmp_path):
    built = []

    def build(source):
        built.append(source)
        return Built(repr(source).encode() * 10_000, "")

    monkeypatch.setenv("MLA_DECODE_CACHE", str(tmp_path / "a new folder"))
    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (13, 0))
    return built


def test_a_kernel_is_built_once(builds):
    assert cached_cubin(SOURCE) == cached_cubin(SOURCE) == repr(SOURCE).encode() * 10_000
    assert builds == [SOURCE]


def test_all_that_shapes_a_binary_is_in_its_key(builds, monkeypatch):
    paths = [cache_path(SOURCE), cache_path(SOURCE._replace(kernel="compute_bound"))]
    paths.append(cache_path(SOURCE._replace(variant_header="another variant")))
    for name, text in compiler.read_sources().items():
        monkeypatch.setitem(compiler.read_sources(), name, text + "\n")
        paths.append(cache_path(SOURCE))
    for name, value in ("_OPTIONS", ("-G",)), ("nvrtc_version", lambda: (13, 1)):
        monkeypatch.setattr(compiler, name, value)
        paths.append(cache_path(SOURCE))
    assert len(set(paths)) == len(paths) > 10


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda entry: entry[:-1], lambda entry: b"?" + entry[1:]]
)
def test_a_damaged_entry_is_rebuilt(builds, damage):
    cubin, path = cached_cubin(SOURCE), cache_path(SOURCE)
    path.write_bytes(damage(path.read_bytes()))
    assert cached_cubin(SOURCE) == cached_cubin(SOURCE) == cubin and len(builds) == 2


def test_an_entry_under_anothers_name_is_rebuilt(builds):
    other = SOURCE._replace(kernel="compute_bound")
    cached_cubin(other)
    cache_path(other).rename(cache_path(SOURCE))
    assert cached_cubin(SOURCE).startswith(repr(SOURCE).encode())


def test_a_cache_that_cannot_be_written(builds, monkeypatch, tmp_path):
    (file := tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("MLA_DECODE_CACHE", str(file / "cache"))
    assert cached_cubin(SOURCE) == cached_cubin(SOURCE) and len(builds) == 2


def test_many_writers_at_once_leave_one_whole_entry(builds):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(cached_cubin, [SOURCE] * 32))) == 1
    builds.clear()
    assert cached_cubin(SOURCE) and builds == []
    assert [*cache_path(SOURCE).parent.iterdir()] == [cache_path(SOURCE)]


def test_without_nvrtc_the_portable_kernel_runs_after_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(compiler, "nvrtc_version", compiler.nvrtc_version.__wrapped__)
    monkeypatch.setattr(
        "mla_decode.kernels.hopper.nvrtc_refusal", compiler.nvrtc_refusal.__wrapped__
    )
    monkeypatch.setattr(dispatch, "KERNELS", [HopperKernel(), PortableKernel()])
    monkeypatch.setattr(fallback, "WARNED_CAUSES", set())
    with pytest.warns(UserWarning, match="pip install cuda-bindings") as warned:
        kernels = [
            dispatch.choose(example_problem("sm_90", f), None).kernel for f in ("bf16", "fp8")
        ]
    assert [kernel.name for kernel in kernels] == ["portable"] * 2 and len(warned) == 1


def test_no_format_needs_triton(monkeypatch):
    monkeypatch.setattr(split_kv, "triton_refusal", lambda *_: fallback.Missing("no Triton"))
    monkeypatch.setattr("mla_decode.kernels.hopper.nvrtc_refusal", lambda: None)
    assert not any(HopperKernel().refusal(example_problem("sm_90", name)) for name in TILINGS)
