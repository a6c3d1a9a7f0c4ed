"""The two consumers run one copy of their code, which Triton takes for one warpgroup's.

That sets three rules for it:
- Which half a consumer is becomes known only as it runs.
- It must not make Triton use scratch in shared memory, as reductions across warps and most changes
  of layout do. Both would use the same.
- It places its own barriers, with `sync_role` and `meet`. `ptx_pass` drops those that Triton adds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..ptx import end_role

_BYTES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def second_consumer() -> None:
    """Never run: `ptx_pass` sends its warps to the first."""
    end_role()


@gluon.jit
def own_half() -> gl.tensor:
    """0 or 1. The producer's warps come first. `ptx_pass` looks for the comment."""
    asm: gl.constexpr = """{
        .reg .b32 thread;  mov.u32 thread, %tid.x;  shr.u32 thread, thread, 8;
        shfl.sync.idx.b32 $0, thread, 0, 31, -1; // half
    }"""
    return gl.inline_asm_elementwise(asm, "=r", [], gl.int32, False, 1)


@gluon.jit
def meet() -> None:
    """A barrier for both consumers. Triton numbers its own from 0, and has one for each role."""
    asm: gl.constexpr = "{ bar.sync 15, 256; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(asm, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def any_thread(votes: gl.tensor) -> gl.tensor:
    """A barrier for this consumer, which tells whether any of its (128,) votes is true.

    Assembly cannot make a scalar of a tensor. So the first part opens a scope for the second.
    The warp's own vote only tells ptxas that its threads agree.
    """
    vote: gl.constexpr = """{
        .reg .pred vote;
        setp.ne.u32 vote, $1, 0;  bar.red.or.pred vote, own_barrier, 128, vote;
        vote.sync.any.pred vote, vote, -1;  mov.b32 $0, 0;"""
    gl.inline_asm_elementwise(vote, "=r,r,~{memory}", [votes.to(gl.int32)], gl.int32, False, 1)
    return (
        gl.inline_asm_elementwise("selp.b32 $0, 1, 0, vote; }", "=r", [], gl.int32, False, 1) != 0
    )


@gluon.jit
def shifted(
    buffer: gl.shared_memory_descriptor, count: gl.tensor, BYTES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same buffer, `count * BYTES` further on. Gluon's slices must be known as it compiles.

    A swizzle repeats after eight rows, so a swizzled buffer can move by any multiple of those.
    """
    moved = buffer._reinterpret(gl.int8, [2, BYTES], _BYTES).index(count)
    return moved._reinterpret(buffer.dtype, buffer.shape, buffer.layout)
