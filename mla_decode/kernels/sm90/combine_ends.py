"""Combining in the same launch: after a grid barrier, all who shared an item each take a part."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Results
from ..common.combine import combine_block
from ..common.scheduler import Place, SplitGroup
from .ptx import grid_arrive, grid_wait


@gluon.jit
def _combine_part(
    results: Results, group: SplitGroup, place: Place, phase: gl.tensor, SPLITS: gl.constexpr,
    TEAM: gl.constexpr, TEAMS: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """In blocks that each take one trip to L2."""
    warps: gl.constexpr = gl.num_warps()
    vector: gl.constexpr = 8 if S.bf16_partials else 4
    block: gl.constexpr = 2048 * vector // SPLITS  # outputs
    width: gl.constexpr = min(block // warps, S.value_width)  # of each of a block's runs
    deep: gl.constexpr = min(max(SPLITS // warps, 1), 32)  # threads that divide the splits
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, vector], [deep, 1, 32 // deep], [1, warps, 1], [2, 0, 1]
    )
    splits = gl.arange(0, SPLITS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    runs = gl.arange(0, block // width, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    within = gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    first = (place.partition - group.first_partition + TEAM * group.splits) * block
    while first < group.rows * S.value_width:
        starts = gl.multiple_of(first, vector) + runs[None, :][:, :, None] * width
        combine_block(results, group, place, 1, splits, starts, within, S, grid_wait, phase)
        first += group.splits * (TEAMS * block)


@gluon.jit
def combine_ends(
    results: Results, ends: gl.tuple, place: Place, phase: gl.tensor, TEAM: gl.constexpr,
    TEAMS: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Each of a program's TEAMS groups of warps calls this.

    `ends` is as `note_end` leaves it, and `phase` is from `grid_barrier_phase`.
    """
    group, opened = ends
    count = (group.splits > 0).to(gl.int32) + (opened.splits > 0).to(gl.int32)
    grid_arrive(count > 0, TEAM, TEAMS)
    if group.splits == 0:
        group = opened
    for _end in range(count):
        # A float's exponent, so that one jump replaces a chain of tests in cold code.
        bit_length = ((group.splits - 1).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 126
        if TEAMS > 1:  # each team has its own copy of the code, so they make do with fewer sizes
            bit_length = gl.where(bit_length > 5, 8, gl.where(bit_length == 4, 5, bit_length))
        for level in gl.static_range(1, 9):  # blocks that suit 2, 4, ... 256 splits
            if (TEAMS == 1 or level < 4 or level == 5 or level == 8) and bit_length == level:
                _combine_part(results, group, place, phase, 1 << level, TEAM, TEAMS, S)
        group = opened
