"""What the loop loads into registers ahead of its tiles: their slots, and MXFP4's scales."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Source
from ..common.scheduler import Span
from ..common.slots import find_slots, load_entries
from ..triton_compat import TRITON_VERSION
from .layouts import count_teams, hide, lane_per_token, pin, team_range
from .ring import Ring, request_tile
from .scales import await_scales, load_scales_ahead

# A packed instruction may name an odd register that it does not read, and LLVM then waits for any
# load to it. A pair starts at an even one. Triton 3.6 has fewer to spare, and would park the pair.
_ENTRIES_IN_A_PAIR = gl.constexpr(TRITON_VERSION > (3, 6))
# See `follow_q`. Triton 3.6 needs no such load, and would spill for it.
_ENTRIES_FOLLOW_Q = gl.constexpr(TRITON_VERSION > (3, 6))


class Window(NamedTuple):
    """The current tile and the next two. Each tensor is (teams, tokens)."""

    positions: gl.tensor
    slots: gl.tensor  # -1 for an absent token
    scales: tuple  # as `load_scales_ahead` gives them
    next_slots: gl.tensor
    later_entries: gl.tensor  # in the indices or the block table


@gluon.jit
def _slots_at(
    source: Source, span: Span, entries: gl.tensor, positions: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    slots, present = find_slots(source, span, entries, positions, S)
    return gl.where(present, slots, -1)


@gluon.jit
def open_window(ring: Ring, source: Source, span: Span, F: gl.constexpr, S: gl.constexpr) -> Window:
    """The window at the span's first tile, which this requests."""
    teams: gl.constexpr = count_teams(S)
    tokens: gl.constexpr = S.block_n // teams
    positions = span.start + team_range(teams, tokens, tokens, lane_per_token(teams, tokens))
    first = load_entries(source, span, positions, S)
    second = load_entries(source, span, positions + S.block_n, S)
    third = load_entries(source, span, positions + 2 * S.block_n, S)
    slots = _slots_at(source, span, first, positions, S)
    next_slots = _slots_at(source, span, second, positions + S.block_n, S)
    slots = request_tile(ring, 0, source, slots, F, S)
    return Window(positions, slots, load_scales_ahead(ring, source, slots, F, S), next_slots, third)


@gluon.jit
def _request_later_entries(
    source: Source, span: Span, positions: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Those of the second tile after these positions'.

    A loop that needs no load gets an idle one. Otherwise the compiler would wait for all loads
    before it, and the second tile would not be requested until the first had come.
    """
    if S.addressing == "contiguous" and F.scale_place != "tensor":
        later = gl.load(source.extents + hide(gl.zeros_like(positions))).to(gl.int32)
    else:
        later = load_entries(source, span, positions + 2 * S.block_n, S)
    return later


@gluon.jit
def follow_q(
    window: Window, source: Source, span: Span, F: gl.constexpr, S: gl.constexpr
) -> Window:
    """An opened window, whose later entries are requested after Q and not before it.

    The loop's wait for them then covers Q too. Otherwise Tritons after 3.6 wait for each piece of Q
    where it is used, in every step, and so for a part of the next tile.
    """
    positions, slots, scales, next_slots, later = window
    if _ENTRIES_FOLLOW_Q and S.block_m == 16:  # with more rows, they wait before the turns
        later = _request_later_entries(source, span, positions, F, S)
    return Window(positions, slots, scales, next_slots, later)


@gluon.jit
def _await_entries(entries: gl.tensor) -> gl.tensor:
    """Pins the wait for their load. The copy frees their registers for the next one."""
    if entries.dtype == gl.int64:
        copy = pin(entries, "v_mov_b64 $0, $1")
    elif _ENTRIES_IN_A_PAIR:
        copy = pin(entries.to(gl.uint32).to(gl.int64), "v_mov_b64 $0, $1").to(gl.int32)
    else:
        copy = pin(entries, "v_mov_b32 $0, $1")
    return copy


@gluon.jit
def slide_window(
    ring: Ring, window: Window, source: Source, span: Span, F: gl.constexpr, S: gl.constexpr
) -> tuple:
    """The current tile's scales as `await_scales` gives them, and the next tile's window.

    Loads return in order, so waiting for one means waiting for every tile requested before it.
    These are issued right after the wait for a tile, and used right after the wait for the next.
    """
    positions, entries = window.positions + S.block_n, _await_entries(window.later_entries)
    scales = await_scales(window.scales, F)
    later = _request_later_entries(source, span, positions, F, S)
    if S.addressing == "contiguous" and F.scale_place != "tensor":
        entries = load_entries(source, span, positions + S.block_n, S)
    slots = _slots_at(source, span, entries, positions + S.block_n, S)
    next_scales = load_scales_ahead(ring, source, window.next_slots, F, S)
    slots = pin(slots, "v_mov_b32 $0, $1")  # keeps the loads from sinking among the products
    return scales, Window(positions, window.next_slots, next_scales, slots, later)
