"""A compilation that fails, or that happens under a caller's own mode, leaves nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.cache import FileCacheManager

from mla_decode.kernels.triton_compat import Binary, Pointer, compile_together

pytestmark = pytest.mark.emulated("gfx950")  # the interpreter compiles nothing


@triton.jit
def _store_kernel(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def _binary(value):
    return Binary(_store_kernel, (Pointer(torch.int32), value))


def _stored_by(binary):
    out = torch.zeros(1, dtype=torch.int32)
    binary.launcher((1, 1, 1))(out, binary.stand_ins[1])
    return out.item()


def test_a_retry_works_after_one_write_to_tritons_cache_fails(monkeypatch, tmp_path):
    def full_disk(*arguments, **keywords):
        raise OSError("No space left on device")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries = [_binary(1), _binary(2)]
    with monkeypatch.context() as failing, pytest.raises(OSError, match="No space left"):
        failing.setattr(FileCacheManager, "put", full_disk)
        compile_together(binaries)
    others = torch.zeros(1, dtype=torch.int32)
    _store_kernel[(1,)](others, 3)  # as a kernel of the caller's own would be launched
    assert others.item() == 3
    compile_together(binaries[:1])
    assert [_stored_by(binary) for binary in binaries] == [1, 2]


def test_compiling_inside_a_callers_own_mode():
    warmed, cold = _binary(4), _binary(5)
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool) as mode:
        compile_together([warmed])
        assert (_stored_by(warmed), _stored_by(cold)) == (4, 5)
        _binary(6).submit()
        assert len(mode.future_kernels) == 1  # it is still on, and got only the caller's kernel
