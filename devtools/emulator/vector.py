"""Vector instructions: their operands, carries, sub-word selection and packed forms."""

import functools
import re

import numpy as np

from ..listing import Unsupported
from . import floats
from .arithmetic import OPERATIONS, Operation
from .lanes import DPP_MODIFIERS, dpp_source
from .operands import (
    TYPES,
    constant,
    field,
    registers,
    scalar_source,
    scalar_target,
    vector_source,
    words_of,
)
from .wave import lanes_of, mask_of

_SDWA_MODIFIERS = "dst_sel", "dst_unused", "src0_sel", "src1_sel"
_CARRIES = re.compile(r"v_(add|addc|sub|subb|subrev|subbrev)_co_u32")


def _truth_table(table):
    def function(a, b, c):
        terms = [
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
            if table >> row & 1
        ]
        return functools.reduce(np.bitwise_or, terms)

    return function


def _with_carry(name):
    def function(a, b, carry=0):
        a, b = (b, a) if "rev" in name else (a, b)
        return a.astype(np.int64) + (b.astype(np.int64) + carry) * (1 if "add" in name else -1)

    return function


def _look_up(instruction):
    """The operation, its sources' texts, and the modifiers that chose it."""
    opcode, (target, *texts), modifiers, _ = instruction
    if opcode == "v_cndmask_b32":  # as floats, since its sources may be negated
        select = Operation("f32", ["f32", "f32", "mask"], lambda a, b, mask: np.where(mask, b, a))
        return select, texts, ()
    if opcode in ("v_bitop3_b32", "v_bitop3_b16"):
        kind = opcode[-3:]
        return Operation(kind, [kind] * 3, _truth_table(modifiers["bitop3"])), texts, ["bitop3"]
    if carrying := _CARRIES.fullmatch(opcode):
        kinds = ["u32", "u32", "mask"][: len(texts) - 1]
        return Operation("u32", kinds, _with_carry(carrying[1])), texts[1:], ()
    if opcode == "v_sub_u32" and "clamp" in modifiers:
        return Operation("u32", ["u32"] * 2, lambda a, b: a - np.minimum(a, b)), texts, ["clamp"]
    if opcode not in OPERATIONS:
        raise Unsupported("opcode")
    if re.match("v_mad_[ui]64|v_div_scale", opcode):  # the second result is not modelled
        texts = texts[1:]
    return OPERATIONS[opcode], [*texts, target] if "fmac" in opcode else texts, ()


def _source(text, kind, selector):
    if kind == "mask":
        read = scalar_source(text, 8)
        return lambda wave: lanes_of(read(wave))
    return vector_source(text, kind, selector)


def _target(instruction, kind, enabled):
    text, modifiers = instruction.operands[0], instruction.modifiers
    if kind == "mask":
        write_mask = scalar_target(text)
        return lambda wave, values: write_mask(wave, mask_of(values & wave.active))
    dtype, target = TYPES[kind], registers(text)
    span = target.first if target.count == 1 else target.span
    selector, unused = modifiers.get("dst_sel", "DWORD"), modifiers.get("dst_unused", "UNUSED_PAD")
    if unused == "UNUSED_SEXT" or any(modifiers.get("op_sel", [0])[-1:]):
        raise Unsupported("destination")
    if dtype.itemsize == 4 and selector == "DWORD" and not enabled:  # the usual case
        view = dtype.kind
        return lambda wave, values: wave.write(span, values, view)
    low, width = (0, 32) if selector == "DWORD" else field(selector)
    written = np.uint32(2**width - 1 << low)

    def write(wave, values):
        words = words_of(values.astype(dtype, copy=False))
        if width < 32:
            words = words << low & written
            if unused == "UNUSED_PRESERVE":
                words = words | wave.vgprs[span] & ~written
        if enabled:
            words = np.where(enabled(wave), words, wave.vgprs[span])
        wave.write(span, words)

    return write


def _joined(function, write, a, b=None, c=None):
    if c:
        return lambda wave: write(wave, function(a(wave), b(wave), c(wave)))
    if b:
        return lambda wave: write(wave, function(a(wave), b(wave)))
    return lambda wave: write(wave, function(a(wave)))


def _elementwise(instruction):
    (result, kinds, function), texts, used = _look_up(instruction)
    halves = ["op_sel"] * all(kind.endswith("16") for kind in kinds)
    instruction.allow(*_SDWA_MODIFIERS, *DPP_MODIFIERS, *used, *halves)
    modifiers, sources, enabled = instruction.modifiers, [], None
    for number, (text, kind) in enumerate(zip(texts, kinds, strict=True)):
        upper = modifiers.get("op_sel", [0] * 3)[number]
        selector = modifiers.get(f"src{number}_sel", "WORD_1" if upper else "DWORD")
        sources.append(_source(text, kind, selector))
    if "row_mask" in modifiers:
        sources[0], enabled = dpp_source(sources[0], modifiers)
    write = _target(instruction, result, enabled)
    if not _CARRIES.fullmatch(instruction.opcode):
        return _joined(function, write, *sources)
    write_carry = scalar_target(instruction.operands[1])

    def run(wave):
        exact = function(*[read(wave) for read in sources])
        write(wave, exact)
        write_carry(wave, mask_of((exact >> 32 != 0) & wave.active))

    return run


def _half_source(text, kind, upper, negated):
    source = registers(text)
    if kind.endswith("32"):
        name = source and f"{'v' if source.vector else 's'}{source.first + upper}"
        read = vector_source(name or ("0" if upper else text), kind)
    elif source:
        read = vector_source(text, kind, f"WORD_{upper}")
    else:
        bits = constant(text, 2 if "." in text else 4)
        read = vector_source(str(bits >> 16 * upper & 0xFFFF), kind)
    return (lambda wave: -read(wave)) if negated else read


def _packed(instruction):
    """Two results at once. For each, op_sel or op_sel_hi says which half of a source it reads."""
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    opcode, (target, *texts), modifiers, _ = instruction
    if (operation := OPERATIONS.get(opcode.replace("pk_", ""))) is None:
        raise Unsupported("opcode")
    kind, span, halves = operation.result, registers(target).span, []
    for selection, default, negation in ("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi"):
        choices = modifiers.get(selection, [default] * 3), modifiers.get(negation, [0] * 3)
        halves.append([_half_source(t, kind, *c) for t, *c in zip(texts, *choices, strict=False)])
    if opcode == "v_pk_mov_b32":  # one half from each source, both chosen by op_sel
        halves = [[read] for read in halves[0]]
    function, dtype = operation.function, TYPES[kind]

    def run(wave):
        results = np.empty((2, 64), dtype)
        results[0] = function(*[read(wave) for read in halves[0]])
        results[1] = function(*[read(wave) for read in halves[1]])
        if dtype.itemsize == 4:
            wave.write(span, results, dtype.kind)
        else:
            low, high = words_of(results)
            wave.write(span, low | high << 16)

    return run


def _mixed(instruction):
    """A multiply-add in fp32, where op_sel_hi marks the sources that are fp16."""
    instruction.allow("op_sel", "op_sel_hi")
    opcode, (target, *texts), modifiers, _ = instruction
    choices = modifiers.get("op_sel_hi", [0] * 3), modifiers.get("op_sel", [0] * 3)
    sources = [
        vector_source(text, "f16", f"WORD_{upper}") if narrow else vector_source(text, "f32")
        for text, narrow, upper in zip(texts, *choices, strict=True)
    ]
    first, low = registers(target).first, 16 * ("mixhi" in opcode)

    def run(wave):
        a, b, c = (read(wave).astype(np.float64) for read in sources)
        result = (a * b + c).astype(np.float32)
        if opcode.endswith("f16"):
            result = wave.vgprs[first] & (0xFFFF0000 >> low) | floats.to_fp16(result) << low
        wave.write(first, words_of(result))

    return run


def decode(instruction):
    if instruction.opcode.startswith("v_pk_"):
        return _packed(instruction)
    if instruction.opcode in ("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16"):
        return _mixed(instruction)
    return _elementwise(instruction)
