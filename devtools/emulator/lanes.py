"""Vector instructions that move values between lanes."""

import numpy as np

from .operands import registers, scalar_source, scalar_target
from .wave import LANES

_IN_ROW, _ROW = LANES % 16, LANES // 16 * 16
# For each control of DPP: the lane that each lane reads, and whether there is one.
_PATTERNS = {
    "quad_perm": lambda picks: (LANES // 4 * 4 + np.take(picks, LANES % 4), True),
    "row_shl": lambda n: (LANES + n, _IN_ROW + n < 16),
    "row_shr": lambda n: (LANES - n, _IN_ROW >= n),
    "row_ror": lambda n: (_ROW + (_IN_ROW - n) % 16, True),
    "row_newbcast": lambda n: (_ROW + n, True),
    "row_bcast": lambda n: (_ROW - 1 if n == 15 else np.full(64, 31), LANES > n),
    "row_mirror": lambda _: (LANES ^ 15, True),
    "row_half_mirror": lambda _: (LANES ^ 7, True),
}
DPP_MODIFIERS = *_PATTERNS, "row_mask", "bank_mask", "bound_ctrl"


def dpp_source(read, modifiers):
    """`read` as seen through a DPP control, and a function for the lanes written, if not all."""
    (control,) = modifiers.keys() & _PATTERNS.keys()
    origins, exists = _PATTERNS[control](modifiers[control])
    origins = origins % 64
    chosen = modifiers["row_mask"] >> LANES // 16 & modifiers["bank_mask"] >> _IN_ROW // 4 & 1 > 0
    complete = np.all(exists)

    def valid(wave):
        return exists if wave.all_active else exists & wave.active[origins]

    def moved(wave):
        values = read(wave)[origins]
        return values if complete and wave.all_active else np.where(valid(wave), values, 0)

    if "bound_ctrl" in modifiers:  # a lane without a source reads zero
        return moved, None if chosen.all() else lambda wave: chosen
    return moved, lambda wave: chosen & valid(wave)


def _read_lane(target, source, lane=None):
    write, first = scalar_target(target), registers(source).first
    which = scalar_source(lane) if lane else lambda wave: wave.active.argmax()
    return lambda wave: write(wave, int(wave.vgprs[first, which(wave) % 64]))


def _write_lane(target, source, lane):
    first, read, which = registers(target).first, scalar_source(source), scalar_source(lane)

    def run(wave):
        wave.vgprs[first, which(wave) % 64] = read(wave)

    return run


def _swap_lanes(distance):
    """Exchanges the first register's odd runs of `distance` lanes with the second's even runs."""
    even = LANES[LANES & distance == 0]

    def decode(*texts):
        first, second = (registers(text).first for text in texts)

        def run(wave):
            wave.require_all_active()
            vgprs, odd = wave.vgprs, even + distance
            vgprs[first, odd], vgprs[second, even] = vgprs[second, even], vgprs[first, odd]

        return run

    return decode


def _swap_registers(*texts):
    first, second = (registers(text).first for text in texts)

    def run(wave):
        old = wave.vgprs[first].copy()
        wave.write(first, wave.vgprs[second])
        wave.write(second, old)

    return run


DECODERS = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": _swap_lanes(16),
    "v_permlane32_swap_b32": _swap_lanes(32),
    "v_swap_b32": _swap_registers,
}
