"""What the loop loads into registers ahead of its tiles: their slots, and MXFP4's scales."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Source
from ..common.scheduler import Span
from ..common.slots import find_slots, load_entries, scale_pointers
from .layouts import (
    LANE_PER_TOKEN,
    WAVES,
    as_rows,
    column_range,
    row_major,
    spread,
    token_major,
    wave_range,
)
from .ring import Ring, request_tile


class Window(NamedTuple):
    """The current tile and the next two, each as (waves, tokens)."""

    positions: gl.tensor
    slots: gl.tensor  # -1 for an absent token
    scales: tuple  # for each lane's runs of the latent keys, RoPE keys and values
    next_slots: gl.tensor
    later_entries: gl.tensor


@gluon.jit
def _load_run_scales(
    source: Source, slots: gl.tensor, RUN: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    slots = gl.maximum(spread(slots, gl.SliceLayout(2, LAYOUT)), 0).reshape(S.block_n)
    blocks = column_range(C.width // RUN, LAYOUT) * RUN // C.block
    return gl.load(as_rows(scale_pointers(source, slots, S.kv, C), LAYOUT) + blocks).to(gl.int32)


@gluon.jit
def _load_tile_scales(source: Source, slots: gl.tensor, S: gl.constexpr) -> tuple:
    if S.kv.latent.encoding == "e2m1":
        scales = (
            _load_run_scales(source, slots, 32, token_major(1), S.kv.latent, S),
            _load_run_scales(source, slots, 16, token_major(1), S.kv.rope, S),
            _load_run_scales(source, slots, 32, row_major(8, 1, 16), S.kv.latent, S),
        )
    else:
        scales = (slots, slots, slots)  # never read
    return scales


@gluon.jit
def _slots_at(
    source: Source, span: Span, entries: gl.tensor, positions: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    slots, present = find_slots(source, span, entries, positions, S)
    return gl.where(present, slots, -1)


@gluon.jit
def open_window(ring: Ring, source: Source, span: Span, S: gl.constexpr) -> Window:
    """At the span's first tile, which this requests."""
    positions = span.start + wave_range(S.block_n // WAVES, S.block_n // WAVES, LANE_PER_TOKEN)
    first = load_entries(source, span, positions, S)
    second = load_entries(source, span, positions + S.block_n, S)
    third = load_entries(source, span, positions + 2 * S.block_n, S)
    slots = _slots_at(source, span, first, positions, S)
    next_slots = _slots_at(source, span, second, positions + S.block_n, S)
    slots = request_tile(ring, 0, source, slots, S)
    return Window(positions, slots, _load_tile_scales(source, slots, S), next_slots, third)


@gluon.jit
def _pinned_shift(loaded: gl.tensor, SHIFT: gl.constexpr) -> gl.tensor:
    """Uses a load's result exactly here. Any earlier or later, the loop would wait for a tile."""
    bits: gl.constexpr = loaded.dtype.primitive_bitwidth
    code: gl.constexpr = f"v_lshlrev_b{bits} $0, {SHIFT}, $1"
    return gl.inline_asm_elementwise(code, "=v,v", [loaded], loaded.dtype, is_pure=False, pack=1)


@gluon.jit
def slide_window(ring: Ring, window: Window, source: Source, span: Span, S: gl.constexpr) -> tuple:
    """The current tile's scales as fp32 bits, and the next step's window.

    Loads return in order. Issued right after a wait, these have a whole step until the next one.
    A loop that needs no load gets an idle one. Otherwise the compiler would wait for all loads
    before it, and the second tile would not be requested until the first had come.
    """
    positions, scales = window.positions + S.block_n, window.scales
    entries = _pinned_shift(window.later_entries, 0)
    if S.kv.latent.encoding == "e2m1":
        scales = (
            _pinned_shift(scales[0], 23),
            _pinned_shift(scales[1], 23),
            _pinned_shift(scales[2], 23),
        )
    if S.addressing == "contiguous" and S.kv.latent.encoding != "e2m1":
        later = gl.load(ring.zeros + positions * 0)
        entries = load_entries(source, span, positions + S.block_n, S)
    else:
        later = load_entries(source, span, positions + 2 * S.block_n, S)
    slots = _slots_at(source, span, entries, positions + S.block_n, S)
    next_scales = _load_tile_scales(source, window.next_slots, S)
    slots = _pinned_shift(slots, 0)  # keeps the loads from sinking into the step
    return scales, Window(positions, window.next_slots, next_scales, slots, later)
