"""An L2 eviction policy for the pipeline's copies, which Triton 3.6 has no way to give them.

The kernel leaves its choice in a PTX register, and `apply_copy_policy`, a pass between Triton and
ptxas, hands that register to every asynchronous copy. Results are the same without it.
"""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...triton_compat import Binary
from .ptx import warp_uniform

# The pass works round a fault of ptxas, so it is used only where it has run on a GPU.
TRITONS_WITH_POLICY = (3, 6), (3, 9)

_hook_lock = threading.Lock()
_DECLARATION = ".reg .b64 copy_policy;"
# Triton keys its cache on this text but not on the pass, so change the number with the pass.
_CHOOSE = gl.constexpr(
    "{"
    + _DECLARATION
    + """ // 1
    .reg .pred first; .reg .b64 fleeting, normal;
    setp.ne.u32 first, $1, 0;
    createpolicy.fractional.L2::evict_first.b64 fleeting, 1.0;
    createpolicy.fractional.L2::evict_normal.b64 normal, 1.0;
    selp.b64 copy_policy, fleeting, normal, first;
    mov.b32 $0, 0;
}"""
)
_COPY = re.compile(r"(@%p\d+ )?(cp\.async\.cg\.shared\.global) \[ (%r\d+) \+ 0 \](.*);")
# The mask changes no address. It keeps ptxas from forming one out of a register and a uniform
# register, which beside a policy it encodes as an illegal instruction.
_COPY_WITH_POLICY = (
    r"{ .reg .b32 target; and.b32 target, \3, 0x0fffffff;"
    r" \1\2.L2::cache_hint [target]\4, copy_policy; }"
)


@gluon.jit
def set_copy_policy(evict_first: gl.tensor) -> None:
    """Holds for this thread's later copies. If it is called at all, it must precede the first."""
    choice = warp_uniform(evict_first.to(gl.int32))
    gl.inline_asm_elementwise(_CHOOSE, "=r,r", [choice], gl.int32, False, 1)


def apply_copy_policy(ptx: str) -> str:
    if _DECLARATION not in ptx:
        return ptx
    head, body = ptx.replace(_DECLARATION, "").split("\n{\n", 1)
    body, changed = _COPY.subn(_COPY_WITH_POLICY, body)
    if not 0 < changed == ptx.count("cp.async.cg"):
        raise RuntimeError(
            f"the eviction pass matched {changed} of this Triton's {ptx.count('cp.async.cg')} "
            "copies; backend='portable' does without it"
        )
    return f"{head}\n{{\n{_DECLARATION}\n{body}"


@contextlib.contextmanager
def _applying_copy_policy() -> Iterator[None]:
    """Puts the pass between Triton and ptxas, behind any hook that the user has set."""

    def hook(*arguments: Any) -> Any:
        theirs = None if previous is None else previous(*arguments)
        if not arguments:  # Triton after 3.6 asks for a cache key and a hash
            return theirs or ("", "")
        stages = arguments[1]
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda *source: apply_copy_policy(make_ptx(*source))
        return theirs

    with _hook_lock:
        previous = triton.knobs.runtime.add_stages_inspection_hook
        triton.knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            triton.knobs.runtime.add_stages_inspection_hook = previous


class BinaryWithPolicy(Binary):
    def compile(self) -> Any:
        with _applying_copy_policy():
            return super().compile()

    @staticmethod
    def compile_together(binaries: Iterable[Binary]) -> None:
        with _applying_copy_policy():
            Binary.compile_together(binaries)
