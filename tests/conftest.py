"""With a GPU the tests run the real kernels. Without one they run in Triton's interpreter.

With EMULATE=gfx950 or gfx942, the kernels' numerical tests run as that GPU's code on the emulator.
With EMULATE=sm_90 they run on the source of Hopper's kernels, built for the CPU.
"""

import contextlib
import os
import re
from unittest import mock

import pytest
import torch

from devtools import interpreter

# Before any kernel is imported. A process either interprets kernels or compiles them.
if EMULATED_ARCH := os.environ.get("EMULATE"):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
if EMULATED_ARCH in (None, "", "sm_90"):
    interpreter.use_if_there_is_no_gpu()
pytest.register_assert_rewrite("tests.support.cases", "tests.support.calls")

import mla_decode  # noqa: E402
from devtools.cuda_emulator import emulate_hopper  # noqa: E402
from devtools.emulator import emulate  # noqa: E402
from mla_decode.core.device import KNOWN_DEVICES, Device  # noqa: E402
from mla_decode.formats.layout import describe_cache  # noqa: E402
from mla_decode.kernels.cache_write import describe_write  # noqa: E402
from mla_decode.kernels.hopper import compiler  # noqa: E402
from mla_decode.kernels.hopper.choice import COMPUTE_BOUND  # noqa: E402
from mla_decode.runtime import dispatch  # noqa: E402
from tests.support.cases import DEVICE, GPU  # noqa: E402

if SANITIZER := os.environ.get("SANITIZER"):  # .ci/gpu sets it; see sanitizer.cuh
    compiler._OPTIONS += f"-DSANITIZER={SANITIZER.upper()}", "-lineinfo"

_OWN_KERNELS = {"sm_90": ["hopper", "hopper-wide"], "gfx950": ["gfx950"]}
KERNELS = ["portable"] * (EMULATED_ARCH != "sm_90") + _OWN_KERNELS.get(
    EMULATED_ARCH or GPU.arch, []
)
_CHOOSE = dispatch.choose


def _forget_calls():
    for cached in dispatch.plan_call, describe_cache, describe_write:
        cached.cache_clear()


@pytest.fixture(autouse=True)
def _start_afresh():
    _forget_calls()
    yield
    if DEVICE.type == "cuda" and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()  # parallel test processes share the GPU


@pytest.fixture
def pretend(monkeypatch):
    """Has the package take the tests' device for another."""

    def pretend(arch, sms=4, name=None):
        monkeypatch.setitem(KNOWN_DEVICES, DEVICE, Device(name or arch, arch, sms))
        if "gfx950" not in KERNELS:  # Gluon cannot be interpreted
            others = [kernel for kernel in dispatch.KERNELS if kernel.name != "gfx950"]
            monkeypatch.setattr(dispatch, "KERNELS", others)
        _forget_calls()
        return KNOWN_DEVICES[DEVICE]

    return pretend


@contextlib.contextmanager
def _poisoned_allocations():
    """In this mode torch fills what `empty` returns with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


# Combinations that a kernel refuses though it lists each of their features. See docs/design.md.
_DOCUMENTED_REFUSALS = r"fp16 q on a \S+ cache takes two products|takes no extra \S+ cache beside"


def _kernel_named(name):
    return next(kernel for kernel in dispatch.KERNELS if kernel.name == name)


def _may_refuse(problem, error):
    """Not for a version, a missing package or a tiling that does not fit: those are failures."""
    kernels = [kernel for kernel in dispatch.KERNELS if problem.options.backend in kernel.backends]
    lacking = kernels and all(kernel.missing_feature(problem.variant) for kernel in kernels)
    return bool(lacking or re.search(_DOCUMENTED_REFUSALS, str(error)))


class Engine:
    """One way to run a case: PyTorch, or one of the kernels."""

    def __init__(self, name, monkeypatch):
        """The name "hopper-wide" stands for Hopper's compute-bound kernel, whatever the call."""
        self.is_wide = name == "hopper-wide"
        self.name = self.backend = "hopper" if self.is_wide else name
        self._monkeypatch, self._forced = monkeypatch, {}
        if self.is_wide:
            self.use_defaults()

    def use_defaults(self):
        """Undo `force`."""
        self._forced.clear()
        _forget_calls()
        if self.is_wide:
            self.force(tiling=COMPUTE_BOUND)

    def force(self, **fields):
        """Override fields of the default `Config`, with values or functions of the problem."""
        self._forced.update(fields)
        self._monkeypatch.setattr(dispatch, "choose", self._choose)
        _forget_calls()

    def _choose(self, problem, table):
        _, config = _CHOOSE(problem, table)
        for name, field in self._forced.items():
            config = config._replace(**{name: field(problem) if callable(field) else field})
        return _kernel_named(config.kernel), config

    def __call__(self, case, **options):
        """Skips the test if the backend lacks one of the call's features."""
        options = {**case.options, "backend": self.backend, "return_lse": True, **options}
        choose = dispatch.choose

        def choose_or_skip(problem, table):
            try:
                return choose(problem, table)
            except ValueError as error:
                if self.backend not in ("torch", "portable") and _may_refuse(problem, error):
                    pytest.skip(str(error))
                raise

        with _poisoned_allocations(), mock.patch.object(dispatch, "choose", choose_or_skip):
            return mla_decode.decode(case.q, case.cache, case.addressing, **options)


@pytest.fixture(params=["torch", *KERNELS])
def engine(request, monkeypatch):
    return Engine(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    return Engine(request.param, monkeypatch)


@pytest.fixture
def emulated(pretend, monkeypatch):
    """Makes an `Engine` that runs on a fresh emulated GPU, which is its `gpu`."""
    with contextlib.ExitStack() as stack:

        def start(backend, sms=4, **settings):
            pretend(EMULATED_ARCH, sms)
            engine = Engine(backend, monkeypatch)
            if EMULATED_ARCH == "sm_90":
                stack.enter_context(emulate_hopper(**settings))
            else:
                engine.gpu = stack.enter_context(emulate(EMULATED_ARCH, **settings))
            return engine

        yield start


@pytest.fixture(autouse=bool(EMULATED_ARCH))
def _on_the_emulator(emulated):
    emulated(None)


def _engine_of(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return given.get("kernel", given.get("engine"))


def _runs_on_the_emulator(item):
    if marker := item.get_closest_marker("emulated"):
        return EMULATED_ARCH in (marker.args or ["gfx950", "gfx942"])
    return _engine_of(item) in KERNELS


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "also_emulated(*kernels): under EMULATE it is `emulated` and `slow`, for these or all",
    )


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Each test belongs to the run with EMULATE, to the one without, or to both."""
    if EMULATED_ARCH:
        items[:] = filter(_runs_on_the_emulator, items)
        for item in items:
            marker = item.get_closest_marker("also_emulated")
            if marker and _engine_of(item) in (marker.args or KERNELS):
                item.add_marker("emulated")
                item.add_marker("slow")
    else:
        items[:] = [item for item in items if not item.get_closest_marker("emulated")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
