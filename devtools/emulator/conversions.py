"""Conversions from and to fp8 and fp4, whose meaning depends on the architecture."""

import functools
import re

import numpy as np

from . import floats
from .operands import registers, vector_source

WIDENING = re.compile(r"v_cvt(_scalef32)?(_pk)?_(f32|f16|bf16)_(fp8|fp4)")
NARROWING = re.compile(r"v_cvt(_scalef32)?_pk_fp8_f32")
_ROUNDINGS = {"f16": floats.to_fp16, "bf16": floats.to_bf16}


@functools.cache
def _scaled_values(narrow, wide, arch):
    """The bits of every code's value under every scale: (scale's exponent, code)."""
    values = floats.E8M0[:, None] * (floats.FP4 if narrow == "fp4" else floats.FP8[arch])
    return values.astype(np.float32).view(np.uint32) if wide == "f32" else _ROUNDINGS[wide](values)


def _exponent_source(text):
    """Of a scale, only the exponent counts."""
    read = vector_source(text, "u32")
    return lambda wave: read(wave) >> 23 & 255


def decode_widening(instruction, arch):
    instruction.allow("op_sel", "src0_sel")
    scaled, paired, wide, narrow = WIDENING.fullmatch(instruction.opcode).groups()
    (target, source, *scale), modifiers = instruction.operands, instruction.modifiers
    read = vector_source(source, "u32", modifiers.get("src0_sel", "DWORD"))
    exponents = _exponent_source(scale[0] if scaled else "1.0")
    table, span = _scaled_values(narrow, wide, arch), registers(target).span
    width, selection = int(narrow[-1]), modifiers.get("op_sel", [0, 0])
    count = 2 if paired else 1
    lows = width * (count * (selection[0] + 2 * selection[1]) + np.arange(count)[:, None])

    def run(wave):
        bits = table[exponents(wave), read(wave) >> lows & 2**width - 1]
        wave.write(span, bits if wide == "f32" else bits[0] | bits[1] << 16)

    return run


def decode_narrowing(instruction, arch):
    instruction.allow("op_sel")
    target, *texts = instruction.operands
    sources = [vector_source(text, "f32") for text in texts[:2]]
    exponents = _exponent_source(texts[2] if texts[2:] else "1.0")
    first, low = registers(target).first, 16 * instruction.modifiers.get("op_sel", [0])[-1]

    def run(wave):
        scale = floats.E8M0[exponents(wave)]
        a, b = (floats.to_fp8(read(wave) / scale, arch, wave.saturates) for read in sources)
        wave.write(first, wave.vgprs[first] & (0xFFFF0000 >> low) | (a | b << 8) << low)

    return run
