"""An L2 eviction policy for the ring's copies, which Triton has no way to give them.

The kernel leaves its choice in a PTX register. Inside `copies_take_policy`, a pass between Triton
and ptxas hands that register to every asynchronous copy. Results are the same without it.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .hopper_ptx import warp_uniform

_DECLARATION = ".reg .b64 copy_policy;"
_CHOOSE = gl.constexpr(
    "{"
    + _DECLARATION
    + """
    .reg .pred first; .reg .b64 fleeting, normal;
    setp.ne.u32 first, $1, 0;
    createpolicy.fractional.L2::evict_first.b64 fleeting, 1.0;
    createpolicy.fractional.L2::evict_normal.b64 normal, 1.0;
    selp.b64 copy_policy, fleeting, normal, first;
    mov.b32 $0, 0;
}"""
)
_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.cg\.shared\.global) \[ (%r\d+) \+ 0 \](.*);")
# Triton 3.6 leaves this pass out of its cache key, so clear its cache after a change here.
# The mask changes no address. It keeps ptxas from forming one out of a register and a uniform
# register, which beside a policy it encodes as an illegal instruction.
_COPY_WITH_POLICY = (
    r"{ .reg .b32 target; and.b32 target, \3, 0x0fffffff;"
    r" \1\2.L2::cache_hint [target]\4, copy_policy; }"
)
_hook_lock = threading.Lock()


@gluon.jit
def set_copy_policy(evict_first: gl.tensor) -> None:
    """Holds for this thread's later copies. If it is called at all, it must precede the first."""
    choice = warp_uniform(evict_first.to(gl.int32))
    gl.inline_asm_elementwise(_CHOOSE, "=r,r", [choice], gl.int32, False, 1)


def _apply_policy(ptx: str) -> str:
    if _DECLARATION not in ptx:
        return ptx
    head, body = ptx.replace(_DECLARATION, "").split("\n{\n", 1)
    return f"{head}\n{{\n{_DECLARATION}\n{_COPY.sub(_COPY_WITH_POLICY, body)}"


def _add_pass(_backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Triton after 3.6 also calls this without arguments, for a cache key and a hash."""
    if stages is not None and "ptx" in stages:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda module, metadata: _apply_policy(make_ptx(module, metadata))
    return _COPY_WITH_POLICY, "copy_policy"


@contextlib.contextmanager
def copies_take_policy() -> Iterator[None]:
    """Compile the kernel inside this."""
    with _hook_lock:
        previous = triton.knobs.runtime.add_stages_inspection_hook
        triton.knobs.runtime.add_stages_inspection_hook = _add_pass
        try:
            yield
        finally:
            triton.knobs.runtime.add_stages_inspection_hook = previous
