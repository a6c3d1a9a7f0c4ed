"""A 16-bit *word* of a cache holds 1, 2 or 4 values. Value p of every word makes *plane* p."""

import triton
import triton.language as tl


@triton.jit
def split_planes(values: tl.tensor, PLANES: tl.constexpr) -> tuple:
    """(rows, words * PLANES) into a tuple of (rows, words)."""
    if PLANES == 1:
        planes = (values,)
    else:
        planes = values.reshape([values.shape[0], values.shape[1] // 2, 2]).split()
        if PLANES == 4:
            even, odd = split_planes(planes[0], 2), split_planes(planes[1], 2)
            planes = (even[0], odd[0], even[1], odd[1])
    return planes


@triton.jit
def join_planes(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        values = planes[0]
    else:
        if len(planes) == 4:
            planes = (join_planes((planes[0], planes[2])), join_planes((planes[1], planes[3])))
        values = tl.join(planes[0], planes[1]).reshape([planes[0].shape[0], 2 * planes[0].shape[1]])
    return values
