"""Turns the text of an operand into a function that reads it from a wave, or writes it."""

import functools
import re
import struct
from typing import NamedTuple

import numpy as np

from ..listing import Unsupported
from .wave import EXEC, FIRST_AGPR, M0, VCC, WORD

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("buif", "uuif", strict=True)
    for bits in (16, 32, 64)
}
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
}  # fmt: skip


class Registers(NamedTuple):
    vector: bool
    first: int
    count: int

    @property
    def span(self):
        return slice(self.first, self.first + self.count)


@functools.cache
def registers(text):
    """The registers that an operand names, or None for a constant."""
    if text in _NAMED:
        return Registers(False, *_NAMED[text])
    if named := re.fullmatch(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])", text):
        first = int(named[2] or named[3])
        count = int(named[4] or first) - first + 1
        return Registers(named[1] != "s", first + FIRST_AGPR * (named[1] == "a"), count)
    return None


def constant(text, size):
    """The bits of a constant in an operand of `size` bytes."""
    if re.fullmatch(r"-?\d+\.\d+", text):
        return int.from_bytes(struct.pack({2: "e", 4: "f", 8: "d"}[size], float(text)), "little")
    if re.fullmatch(r"-?(\d+|0x[\da-f]+)", text):
        return int(text, 0) % 2 ** (8 * size)
    raise Unsupported(f"operand {text}")


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def scalar_source(text, size=4):
    """Reads an unsigned Python integer."""
    if (source := registers(text)) is None:
        value = constant(text, size)
        return lambda wave: value
    first = source.first
    return (lambda wave: wave.pair(first)) if source.count == 2 else lambda wave: wave.sgprs[first]


def scalar_target(text):
    _, first, count = registers(text)

    def write(wave, value):
        wave.sgprs[first] = value & WORD
        if count == 2:
            wave.sgprs[first + 1] = value >> 32 & WORD
        if first >= EXEC:
            wave.note_exec()

    return write


def field(selector):
    """The lowest bit and the width of the part of a register that SDWA selects, as in BYTE_2."""
    width = {"BYTE": 8, "WORD": 16}[selector[:4]]
    return width * int(selector[-1]), width


def _bits_source(text, size):
    source, unsigned = registers(text), np.uint64 if size == 8 else np.uint32
    if source is None:
        values = np.full(64, constant(text, size), unsigned)
        return lambda wave: values
    if not source.vector:
        read = scalar_source(text)
        return lambda wave: np.array([read(wave)], unsigned)
    first = source.first
    if size == 8:
        return lambda wave: wave.vgprs[first : first + 2].T.copy().view(np.uint64)[:, 0]
    return lambda wave: wave.vgprs[first]


@functools.cache
def vector_source(text, kind, selector="DWORD"):
    """Reads an array of this kind, such as "f32", with one value or one for each lane."""
    if negated := re.fullmatch(r"-([sva|].*)|neg\((.*)\)", text):
        inner = vector_source(negated[1] or negated[2], kind, selector)
        return lambda wave: -inner(wave)
    if text.startswith("|"):
        inner = vector_source(text[1:-1], kind, selector)
        return lambda wave: abs(inner(wave))
    dtype, extended = TYPES[kind], text.startswith("sext(")
    source = registers(text)
    if source and source.vector and dtype.itemsize == 4 and selector == "DWORD":  # the usual case
        view, first = dtype.kind, source.first
        return lambda wave: wave.typed[view][first]
    read = whole = _bits_source(text[5:-1] if extended else text, dtype.itemsize)
    if selector != "DWORD":
        (low, width), shifted_as = field(selector), np.int32 if extended else np.uint32

        def read(wave):
            return ((whole(wave) << 32 - low - width).view(shifted_as) >> 32 - width).view("u4")

    if dtype.itemsize == 2:
        return lambda wave: read(wave).astype(np.uint16).view(dtype)
    return read if dtype.kind == "u" else lambda wave: read(wave).view(dtype)


def words_of(values):
    """Values as register contents: (lanes,), or (2, lanes) for 64 bits. 16 bits are padded."""
    if values.itemsize == 2:
        return values.view(np.uint16).astype(np.uint32)
    if values.itemsize == 8:
        return values.view(np.uint32).reshape(-1, 2).T
    return values.view(np.uint32)
