"""With a GPU the tests run the real kernels. Without one they run in Triton's interpreter."""

import contextlib

import interpreter
import pytest
import torch

interpreter.use_if_there_is_no_gpu()  # before any kernel is imported
pytest.register_assert_rewrite("cases")

from cases import DEVICE, ON_HOPPER  # noqa: E402

import mla_decode  # noqa: E402
from mla_decode import dispatch  # noqa: E402

KERNELS = ["portable", "hopper"] if ON_HOPPER else ["portable"]


@pytest.fixture(autouse=True)
def _start_afresh():
    dispatch.choose_launch.cache_clear()
    yield
    if DEVICE.type == "cuda" and torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()  # parallel test processes share the GPU


@contextlib.contextmanager
def _poisoned_allocations():
    """In this mode torch fills what `empty` returns with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Engine:
    """One way to run a case: PyTorch, or one of the Triton backend's kernels."""

    def __init__(self, name, monkeypatch):
        self.name, self.backend = name, "torch" if name == "torch" else "triton"
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(dispatch, "HOPPER_KERNEL_PRESENT", name == "hopper")

    def force(self, **fields):
        """Override `workers` or `tiling` in the default configuration."""
        default = mla_decode.config.default_config
        self._monkeypatch.setattr(
            dispatch, "default_config", lambda *arguments: default(*arguments)._replace(**fields)
        )
        dispatch.choose_launch.cache_clear()

    def __call__(self, case, **options):
        options = {**case.options, "backend": self.backend, "return_lse": True, **options}
        with _poisoned_allocations():
            return mla_decode.decode(case.q, case.cache, case.addressing, **options)


@pytest.fixture(params=["torch", *KERNELS])
def engine(request, monkeypatch):
    return Engine(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    return Engine(request.param, monkeypatch)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
