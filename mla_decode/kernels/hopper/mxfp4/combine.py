"""Combining in the same launch: after a grid barrier, all who shared an item each take a part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.arguments import Results
from ...common.combine import combine_block
from ...common.scheduler import Place, SplitGroup
from .ptx import grid_arrive, grid_wait


@gluon.jit
def _combine_part(
    results: Results, group: SplitGroup, place: Place, phase: gl.tensor, pending: gl.tensor,
    SPLITS: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """In blocks that each take one trip to L2. Returns whether the barrier is still pending."""
    warps: gl.constexpr = gl.num_warps()
    vector: gl.constexpr = 4
    block: gl.constexpr = 2048 * vector // SPLITS  # outputs
    width: gl.constexpr = min(block // warps, S.value_width)  # of each of a block's runs
    deep: gl.constexpr = min(max(SPLITS // warps, 1), 32)  # threads that divide the splits
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, vector], [deep, 1, 32 // deep], [1, warps, 1], [2, 0, 1]
    )
    splits = gl.arange(0, SPLITS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    runs = gl.arange(0, block // width, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    within = gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    first = (place.partition - group.first_partition) * block
    while first < group.rows * S.value_width:
        starts = gl.multiple_of(first, vector) + runs[None, :][:, :, None] * width
        combine_block(
            results, group, place, 1, splits, starts, within, S, grid_wait, (phase, pending)
        )
        first, pending = first + group.splits * block, False
    return pending


@gluon.jit
def combine_ends(
    results: Results, ends: gl.tuple, place: Place, phase: gl.tensor, S: gl.constexpr
) -> None:
    """`ends` is as `note_end` leaves it, and `phase` is from `grid_barrier_phase`."""
    group, opened = ends
    count = (group.splits > 0).to(gl.int32) + (opened.splits > 0).to(gl.int32)
    grid_arrive(count > 0)
    if group.splits == 0:
        group = opened
    pending = count > 0
    for _end in range(count):
        # A float's exponent, so that one jump replaces a chain of tests in cold code.
        bit_length = ((group.splits - 1).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 126
        for level in gl.static_range(1, 9):  # blocks that suit 2, 4, ... 256 splits
            if bit_length == level:
                pending = _combine_part(results, group, place, phase, pending, 1 << level, S)
        group = opened
