"""What `warmup` reports."""

import pytest

import mla_decode
from mla_decode.kernels import triton_compat
from tests.support.cases import make_case


@pytest.mark.parametrize("backend", ["torch", "portable"])
def test_it_names_the_kernels_that_it_prepared(backend, monkeypatch):
    monkeypatch.setattr(triton_compat, "compile_together", lambda binaries: None)
    case = make_case([5])
    names = mla_decode.warmup(case.q, case.cache, case.addressing, max_q_len=8, backend=backend)
    assert names == (backend,)
