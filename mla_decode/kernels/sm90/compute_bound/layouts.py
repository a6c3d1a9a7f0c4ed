"""Which way round the products lie. What must be unpacked has to be a left operand, in registers.

A 16-bit cache has query rows as the rows of both products: Q K^T, then P V.
A narrow one has K Q^T, then V^T P.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..planes import is_narrow

ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def tokens_axis(spec: gl.constexpr) -> int:
    """Of the scores. The accumulator has its columns there."""
    return 0 if is_narrow(spec) else 1


@gluon.constexpr_function
def warpgroup_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros_by_row(LENGTH: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """A product's result, with LENGTH values for each query row."""
    shape: gl.constexpr = [LENGTH, S.block_m] if is_narrow(S) else [S.block_m, LENGTH]
    return gl.zeros(shape, gl.float32, warpgroup_layout(shape[1]))


@gluon.jit
def per_row(buffer: gl.shared_memory_descriptor, like: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """A value for each query row, to go with a product's result."""
    values = buffer.load(gl.SliceLayout(tokens_axis(S), like.type.layout))
    return gl.expand_dims(values, tokens_axis(S))
