"""Which lane of which wave holds what.

A wave attends for 16 query rows. Waves with different rows and the same tokens form a *team*: with
16, 32 or 64 rows there are 4, 2 or 1 teams. A tensor's first axis is the team, but where tiles are
loaded it is the wave, as each wave loads a quarter of the tokens.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WAVES = gl.constexpr(4)


@triton.constexpr_function
def count_teams(spec: gl.constexpr) -> int:
    return 64 // spec.plain.block_m


@triton.constexpr_function
def lane_per_token(teams: int, tokens: int) -> gl.BlockedLayout:
    """Of (teams, tokens), where each wave holds all of its team's."""
    return gl.BlockedLayout([1, max(tokens // 64, 1)], [1, 64], [teams, 4 // teams], [1, 0])


@triton.constexpr_function
def mfma_layout(teams: int, depth: int = 32) -> gl.amd.AMDMFMALayout:
    """Of a product's (teams, rows, columns) result, by instructions that sum `depth` terms."""
    return gl.amd.AMDMFMALayout(4, [16, 16, depth], True, [teams, 4 // teams, 1])


@triton.constexpr_function
def row_major(teams: int, tokens: int, columns: int, across: int) -> gl.BlockedLayout:
    """A lane holds runs of `tokens` by `columns`, and `across` adjacent lanes lie along a row."""
    waves = [teams, 4 // teams, 1]
    return gl.BlockedLayout([1, tokens, columns], [1, 64 // across, across], waves, [2, 1, 0])


@triton.constexpr_function
def token_major(teams: int, columns: int) -> gl.BlockedLayout:
    """As QK takes its keys: adjacent lanes hold different tokens, and four lanes share each."""
    return gl.BlockedLayout([1, 1, columns], [1, 16, 4], [teams, 4 // teams, 1], [1, 2, 0])


@gluon.jit
def team_range(
    TEAMS: gl.constexpr, SIZE: gl.constexpr, STEP: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """(TEAMS, SIZE): for each team an arange, which starts STEP after the last team's."""
    teams = gl.arange(0, TEAMS, gl.SliceLayout(1, LAYOUT))
    return STEP * teams[:, None] + gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def column_range(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """(1, 1, WIDTH): the columns' numbers, in a 3-D layout."""
    return team_range(1, WIDTH, 0, gl.SliceLayout(1, LAYOUT))[:, None, :]


@gluon.jit
def spread(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """(teams, tokens) values in another layout. Unlike a conversion, a gather stays out of LDS."""
    return gl.gather(values, team_range(values.shape[0], values.shape[1], 0, LAYOUT), 1)


@gluon.jit
def own_quarter(values: gl.tensor) -> gl.tensor:
    """From a tile's (teams, tokens) values, the (waves, tokens) that each wave loads."""
    teams: gl.constexpr = values.shape[0]
    tokens: gl.constexpr = values.shape[1]
    if teams < WAVES:
        EACH: gl.constexpr = row_major(teams, 1, max(tokens // 64, 1), 64)
        values = gl.convert_layout(values.reshape(teams, 1, tokens), EACH, True)
        values = values.broadcast_to(teams, WAVES // teams, tokens).reshape(WAVES, tokens)
        values = gl.convert_layout(values, lane_per_token(WAVES, tokens), True)
        quarter: gl.constexpr = teams * tokens // WAVES
        own = team_range(WAVES, quarter, quarter, lane_per_token(WAVES, quarter)) % tokens
        values = gl.gather(values, own, 1)
    return values


@gluon.jit
def pin(values: gl.tensor, CODE: gl.constexpr) -> gl.tensor:
    """Assembly that the compiler cannot move: it needs `values` by here, and its result no sooner.

    CODE makes $0 from $1. If it is empty, the values stay as they are and no instruction runs.
    """
    operands: gl.constexpr = "=v,0" if CODE == "" else "=v,v"
    return gl.inline_asm_elementwise(CODE, operands, [values], values.dtype, is_pure=False, pack=1)


@gluon.jit
def hide(values: gl.tensor) -> gl.tensor:
    """The same values in vector registers, about which the compiler then knows nothing."""
    return gl.inline_asm_elementwise("", "=v,0", [values], values.dtype, is_pure=True, pack=1)
