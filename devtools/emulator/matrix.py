"""Matrix instructions: D = A B + C, with square results of side 16 or 32.

Lane l holds part of A's row and of B's column `l % side`; the lanes that share one divide its
depth. It holds column `l % side` of D, whose rows go to those same lanes in runs of four.
"""

import re

import numpy as np

from ..listing import Unsupported
from . import floats
from .operands import registers, vector_source

_OPCODE = re.compile(r"v_mfma_f32_(16|32)x\1x\d+_?(f16|bf16|fp8_fp8|f8f6f4|f32)(_1k)?")


def _operand(text, side, kind, arch):
    """Reads (side, depth), in an order of depth that is the same for A and B."""
    source = registers(text)
    table = {"f16": floats.FP16, "bf16": floats.BF16, "f32": None}.get(kind, floats.FP8[arch])
    code = np.float32 if table is None else np.uint8 if len(table) == 256 else np.uint16
    span = source.span

    def read(wave):
        codes = wave.vgprs[span].reshape(-1, side).T.copy().view(code)
        return (codes if table is None else table.take(codes)).astype(np.float64)

    return read


def decode(instruction, arch):
    instruction.allow()  # cbsz and blgp would broadcast, or choose a format other than e4m3
    if not (parts := _OPCODE.fullmatch(instruction.opcode)):
        raise Unsupported("opcode")
    side, (target, *factors, addend) = int(parts[1]), instruction.operands
    left, right = (_operand(text, side, parts[2], arch) for text in factors)
    span, held = registers(target).span, registers(addend)
    fixed = None if held else vector_source(addend, "f32")

    def run(wave):
        product = left(wave) @ right(wave).T
        product = product.reshape(-1, 64 // side, 4, side).transpose(0, 2, 1, 3).reshape(-1, 64)
        values = wave.vgprs.view(np.float32)
        values[span] = product + (values[held.span] if held else fixed(wave))

    return run
