"""Who holds what. The first axis of a tensor is the wave, and each wave has its own tokens."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WAVES = gl.constexpr(4)
LANE_PER_TOKEN = gl.constexpr(gl.BlockedLayout([1, 1], [1, 64], [4, 1], [1, 0]))


@triton.constexpr_function
def mfma_layout(depth: int) -> gl.amd.AMDMFMALayout:
    return gl.amd.AMDMFMALayout(4, [16, 16, depth], True, [4, 1, 1])


@triton.constexpr_function
def row_major(tokens: int, columns: int, across: int) -> gl.BlockedLayout:
    """A lane holds runs of `tokens` by `columns`, and `across` adjacent lanes lie along a row."""
    return gl.BlockedLayout([1, tokens, columns], [1, 64 // across, across], [4, 1, 1], [2, 1, 0])


@triton.constexpr_function
def token_major(columns: int) -> gl.BlockedLayout:
    """As QK takes its keys: adjacent lanes hold different tokens, and four lanes share each."""
    return gl.BlockedLayout([1, 1, columns], [1, 16, 4], [4, 1, 1], [1, 2, 0])


@gluon.jit
def wave_range(SIZE: gl.constexpr, STEP: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """(waves, SIZE): for each wave an arange, which starts STEP after the last wave's."""
    waves = gl.arange(0, WAVES, gl.SliceLayout(1, LAYOUT))
    return STEP * waves[:, None] + gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def column_range(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return wave_range(WIDTH, 0, gl.SliceLayout(1, LAYOUT))[:, None, :]


@gluon.jit
def spread(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """(waves, tokens) values in another layout. Unlike a conversion, a gather stays out of LDS."""
    return gl.gather(values, wave_range(values.shape[1], 0, LAYOUT), 1)


@gluon.jit
def as_rows(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A tile's flat values as (waves, tokens, 1), if they lie in this 3-D layout already."""
    values = values.reshape(WAVES, values.shape[0] // WAVES)
    return gl.convert_layout(values, gl.SliceLayout(2, LAYOUT), True)[:, :, None]
