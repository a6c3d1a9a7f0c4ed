"""The warnings for a call that passes over a kernel, and for a Triton outside the tested range."""

import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
import triton

from devtools.offline import example_problem
from mla_decode.api.writing import runs_in_triton
from mla_decode.core.device import KNOWN_DEVICES, Device
from mla_decode.kernels import fallback
from mla_decode.kernels.common import split_kv
from mla_decode.kernels.fallback import Missing
from mla_decode.kernels.gfx950 import Gfx950Kernel
from mla_decode.kernels.portable import PortableKernel
from mla_decode.kernels.pytorch import TorchKernel
from mla_decode.runtime import dispatch
from mla_decode.runtime.tuning import Entry, Tuning

RANGE = "tested on Triton 3.6 to 3.9"


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """As in a new process, where nothing has been asked or warned of."""
    kernels = Gfx950Kernel(), PortableKernel(), TorchKernel()
    monkeypatch.setattr(dispatch, "KERNELS", kernels)
    monkeypatch.setattr(fallback, "WARNED_CAUSES", set())
    caches = split_kv.installed_triton_refusal, split_kv.triton_refusal
    for cached in caches:
        cached.cache_clear()
    yield kernels
    for cached in caches:
        cached.cache_clear()


def _choose_twice(arch, table=None, **keywords):
    """The kernel of two different calls, and all that they warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (name,) = {
            dispatch.choose(example_problem(arch, "bf16", heads=heads, **keywords), table)[0].name
            for heads in (16, 8)
        }
    return name, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("backend", [None, "triton"])
def test_missing_software_warns_once_and_other_refusals_do_not(kernels, monkeypatch, backend):
    monkeypatch.setattr(kernels[0], "refusal", lambda problem: "it takes no such call")
    assert _choose_twice("gfx950", backend=backend) == ("portable", [])
    monkeypatch.setattr(kernels[0], "refusal", lambda problem: Missing("a library is absent"))
    name, (warning,) = _choose_twice("gfx950", backend=backend)
    assert name == "portable"
    assert all(part in warning for part in ("'gfx950'", "a library is absent", "'portable'"))


def test_a_kernel_that_only_a_table_asks_for_warns_too(kernels, monkeypatch):
    problem = example_problem("gfx950", "bf16")
    entry = Entry(problem.shape, kernels[0].default_config(problem), 1.0)
    monkeypatch.setattr(kernels[0], "is_default", lambda problem: False)
    monkeypatch.setattr(kernels[0], "refusal", lambda problem: Missing("a library is absent"))
    assert _choose_twice("gfx950") == ("portable", [])
    name, (warning,) = _choose_twice("gfx950", Tuning(problem.variant.device, [entry]))
    assert name == "portable" and "a library is absent" in warning


def test_a_gpu_that_no_tiling_fits_takes_pytorch_with_one_warning():
    name, (warning,) = _choose_twice("sm_75")
    assert name == "torch" and "'portable' kernel: no tiling fits sm_75" in warning


@pytest.mark.parametrize(
    ("version", "kernel", "warns"),
    [
        ("3.5.1", "torch", True),
        ("3.6.0+rocm7.2.0.git1a2b3c4", "portable", False),
        ("3.9.2", "portable", False),
        ("3.10.0", "portable", True),
        ("4.0.0rc1", "portable", True),
    ],
)
def test_a_triton_outside_the_range_gets_one_warning(monkeypatch, version, kernel, warns):
    monkeypatch.setattr(triton, "__version__", version)
    name, said = _choose_twice("sm_80")
    assert name == kernel and len(said) == warns
    assert all(RANGE in warning and version in warning for warning in said)
    assert not any("gfx950" in warning for warning in said)  # that kernel is not for this GPU


def test_without_triton_calls_take_pytorch_unless_they_name_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert _choose_twice("gfx950", backend="torch") == ("torch", [])
    with pytest.raises(ValueError, match=f"cannot run this call: Triton does not import.*{RANGE}"):
        _choose_twice("gfx950", backend="triton")
    name, (warning,) = _choose_twice("gfx950")
    assert name == "torch" and RANGE in warning


def test_without_triton_writes_to_a_gpu_take_pytorch_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    gpu = torch.device("cuda", 7)
    monkeypatch.setitem(KNOWN_DEVICES, gpu, Device("A100", "sm_80", 108))
    with pytest.warns(UserWarning, match=RANGE) as said:
        assert not runs_in_triton(gpu, None) and not runs_in_triton(gpu, None)
    assert len(said) == 1


def test_the_range_is_the_one_that_ci_runs_and_the_docs_state():
    root = Path(__file__).parents[2]
    in_ci = set(re.findall(r"triton(?:-|==)(\d+\.\d+\.\d+)", (root / ".ci/run").read_text()))
    (major, oldest), (_, newest) = split_kv.OLDEST_TRITON, split_kv.NEWEST_TRITON
    releases = {f"{major}.{minor}" for minor in range(oldest, newest + 1)}
    assert {version.rpartition(".")[0] for version in in_ci} == releases
    page = (root / "docs/install.md").read_text(encoding="utf-8")
    assert all(version in page for version in in_ci)
