"""The PTX that Gluon lacks: prefetches, barriers, the ends of a launch, and a hint to ptxas."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_PREFETCH_SPAN = gl.constexpr("""{
    .reg .pred leader; .reg .b32 thread; .reg .b64 policy;
    mov.u32 thread, %tid.x;  and.b32 thread, thread, $3;
    setp.eq.u32 leader, thread, 0;  setp.gt.and.s32 leader, $2, 0, leader;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    @leader cp.async.bulk.prefetch.L2.global.L2::cache_hint [$1], $2, policy;
    mov.b32 $0, 0;
}""")
_PREFETCH_SECTORS = gl.constexpr("""{
    .reg .pred wanted;
    setp.ne.u32 wanted, $2, 0;
    @wanted prefetch.global.L2 [$1];
    mov.b32 $0, 0;
}""")

# A cooperative launch comes with a word that the driver keeps for grid barriers, at the address in
# two environment registers. By CUDA's convention the arrivals of one barrier add up to 2^31, so
# the word's top bit flips when the last program arrives, and nothing has to be reset.
_BARRIER_WORD = """
    .reg .b32 low, high; .reg .b64 workspace;
    mov.u32 high, %envreg1;  mov.u32 low, %envreg2;  mov.b64 workspace, {low, high};
"""
_READ_BARRIER = gl.constexpr(
    "{" + _BARRIER_WORD + "ld.relaxed.gpu.global.u32 $0, [workspace + 4]; }"
)
_ARRIVE = gl.constexpr(
    "{"
    + _BARRIER_WORD
    + """
    .reg .pred leader, publish, plain; .reg .b32 thread;
    mov.u32 thread, %tid.x;  and.b32 thread, thread, $3;  setp.eq.u32 leader, thread, 0;
    setp.ne.and.u32 publish|plain, $2, 0, leader;
    @publish red.release.gpu.global.add.u32 [workspace + 4], $1;
    @plain red.relaxed.gpu.global.add.u32 [workspace + 4], $1;
    mov.b32 $0, 0;
}"""
)
# The second warp polls, since the first may still be held up by its release. A branch that
# could divide a warp would make ptxas give up uniform registers in the whole role.
_WAIT = gl.constexpr(
    "{"
    + _BARRIER_WORD
    + """
    .reg .pred done; .reg .b32 now;
    mov.u32 now, %tid.x;  and.b32 now, now, $2;  setp.ne.u32 done, now, 32;
    @done bra.uni PASSED;
WAIT:
    ld.acquire.gpu.global.u32 now, [workspace + 4];
    xor.b32 now, now, $1;  setp.lt.s32 done, now, 0;
    @!done bra.uni WAIT;
PASSED:
    mov.b32 $0, 0;
}"""
)


@gluon.jit
def sync_role() -> None:
    """A barrier for this role's warps."""
    tl.debug_barrier()


@gluon.jit
def prefetch_span(pointer: gl.tensor, size: gl.tensor) -> None:
    """Ask for `size` bytes, a multiple of 16, to be brought into L2."""
    inputs = [pointer, size, gl.to_tensor(32 * gl.num_warps() - 1)]
    gl.inline_asm_elementwise(_PREFETCH_SPAN, "=r,l,r,r", inputs, gl.int32, False, 1)


@gluon.jit
def prefetch_sectors(pointers: gl.tensor, wanted: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        _PREFETCH_SECTORS, "=r,l,r", [pointers, wanted.to(gl.int32)], gl.int32, False, 1
    )


@gluon.jit
def grid_barrier_phase() -> gl.tensor:
    """Read this at any time before `grid_arrive`."""
    return gl.inline_asm_elementwise(_READ_BARRIER, "=r", [], gl.int32, False, 1)


@gluon.jit
def grid_arrive(publish: gl.tensor) -> None:
    """Every program arrives once. If `publish`, those that wait will see its earlier stores."""
    amount = gl.where(gl.program_id(0) == 0, 0x7FFFFFFF - (gl.num_programs(0) - 2), 1)
    sync_role()
    inputs = [amount, publish.to(gl.int32), gl.to_tensor(32 * gl.num_warps() - 1)]
    gl.inline_asm_elementwise(_ARRIVE, "=r,r,r,r", inputs, gl.int32, False, 1)


@gluon.jit
def grid_wait(phase: gl.tensor, pending: gl.tensor) -> None:
    """Wait until all have arrived, unless an earlier wait has seen that."""
    inputs = [phase, gl.where(pending, 32 * (gl.num_warps() - 1), 0)]
    gl.inline_asm_elementwise(_WAIT, "=r,r,r", inputs, gl.int32, False, 1)
    sync_role()


@gluon.jit
def warp_uniform(value: gl.tensor) -> gl.tensor:
    """Tell ptxas that a warp agrees on `value`, so what follows from it uses uniform registers."""
    asm: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(asm, "=r,r", [value], gl.int32, False, 1)


@gluon.constexpr_function
def starts_early(addressing: str) -> bool:
    """Whether the launch may overlap the end of the stream's last kernel.

    That gains among a model's layers, and loses about as much in the leaderboard's lone calls.
    """
    return addressing != "contiguous"


@gluon.jit
def await_previous_kernel(S: gl.constexpr) -> None:
    """Until then a role may only prefetch. This also lets the next kernel start early."""
    if starts_early(S.addressing):
        asm: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
        gl.inline_asm_elementwise(asm, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def end_role() -> None:
    """Exit without meeting the other roles, which also shows ptxas that nothing follows."""
    gl.inline_asm_elementwise("{ exit; mov.b32 $0, 0; }", "=r,~{memory}", [], gl.int32, False, 1)
