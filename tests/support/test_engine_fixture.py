"""The `kernel` fixture skips what a kernel does not offer, and fails on every other refusal."""

import pytest

from mla_decode.kernels.fallback import Missing
from mla_decode.runtime.registry import KERNELS
from tests.support.cases import make_case

pytestmark = pytest.mark.parametrize("engine", ["gfx950"], indirect=True)


@pytest.fixture
def outcome(engine, monkeypatch):
    """The type of what a call raises, once the kernel refuses it for a cause."""
    (kernel,) = (kernel for kernel in KERNELS if kernel.name == engine.name)

    def outcome(kv_format, cause):
        monkeypatch.setattr(kernel, "refusal", lambda problem: cause)
        with pytest.raises((ValueError, pytest.skip.Exception), match=cause) as caught:
            engine(make_case([5], kv_format))
        return caught.type

    return outcome


@pytest.mark.parametrize("cause", [Missing("Triton is not installed"), "no tiling fits gfx950"])
def test_a_refusal_of_listed_features_fails(outcome, cause):
    assert outcome("bf16", cause) is ValueError


def test_an_unlisted_feature_or_a_documented_combination_is_skipped(outcome):
    assert outcome("fp8_fnuz", "it takes no fp8_fnuz cache") is pytest.skip.Exception
    assert outcome("fp8", "it takes no extra fp8 cache beside a fp8 one") is pytest.skip.Exception
