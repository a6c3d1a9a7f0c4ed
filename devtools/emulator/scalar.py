"""Scalar arithmetic and control flow."""

import operator
import re

from ..listing import Unsupported
from .operands import scalar_source, scalar_target, signed
from .wave import EXEC, VCC, WORD

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["lg"] = operator.ne
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "abs": abs,
    "bcnt1_i32": int.bit_count,
}
_LEAVING_SCC = {
    "mov": lambda a: a,
    "mul": operator.mul,
    "mul_hi": lambda a, b: a * b >> 32,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "bfm": lambda width, low: 2 ** (width % 32) - 1 << low % 32,
    "bitset0": lambda old, bit: old & ~(1 << bit % 32),
    "bitset1": lambda old, bit: old | 1 << bit % 32,
    "ff1_i32": lambda a: (a & -a).bit_length() - 1,
    "flbit_i32": lambda a: 32 - a.bit_length() if a else -1,
    "sext_i32": lambda a: a,
    "pack_ll_b32": lambda a, b: a & 0xFFFF | b << 16,
    "pack_lh_b32": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
    "pack_hh_b32": lambda a, b: a >> 16 | b & 0xFFFF0000,
}
_SUMS = {
    "add": lambda scc, a, b: a + b,
    "sub": lambda scc, a, b: a - b,
    "addc": lambda scc, a, b: a + b + scc,
    "subb": lambda scc, a, b: a - b - scc,
    **{f"lshl{n}_add": lambda scc, a, b, n=n: (a << n) + b for n in (1, 2, 3, 4)},
}
_CONDITIONS = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.pair(VCC),
    "s_cbranch_vccnz": lambda wave: wave.pair(VCC),
    "s_cbranch_execz": lambda wave: not wave.pair(EXEC),
    "s_cbranch_execnz": lambda wave: wave.pair(EXEC),
}


def _operation(name, is_signed, bits):
    """A function from SCC and the sources to the result and the new SCC."""

    def bit_field(value, control):
        width = control >> 16 & 127
        extracted = value >> control % bits & 2**width - 1
        return signed(extracted, width) if is_signed and width else extracted

    testing_zero = {
        **_LOGIC,
        "bfe": bit_field,
        "lshl": lambda a, n: a << n % bits,
        "lshr": lambda a, n: a >> n % bits,
        "ashr": lambda a, n: a >> n % bits,
    }
    if function := testing_zero.get(name):
        return lambda scc, *sources: (result := function(*sources), result % 2**bits != 0)
    if function := _LEAVING_SCC.get(name):
        return lambda scc, *sources: (function(*sources), scc)
    if function := _SUMS.get(name):
        low = -(2**31) if is_signed else 0
        return lambda *inputs: (result := function(*inputs), not low <= result <= low + WORD)
    choosing = {
        "min": lambda scc, a, b: (min(a, b), a < b),
        "max": lambda scc, a, b: (max(a, b), a > b),
        "cselect": lambda scc, a, b: (a if scc else b, scc),
    }
    if name not in choosing:
        raise Unsupported("opcode")
    return choosing[name]


def _typed_source(text, is_signed, bits):
    read = scalar_source(text, max(bits // 8, 4))
    return (lambda wave: signed(read(wave), bits)) if is_signed else read


def _compare(name, sources):
    if name.startswith("bitcmp"):

        def holds(value, bit):
            return value >> bit % 32 & 1 == int(name[-1])
    else:
        holds = _COMPARISONS[name.partition("_")[2]]
    left, right = sources

    def run(wave):
        wave.scc = holds(left(wave), right(wave))

    return run


def _save_exec(logic, write, read):
    set_exec = scalar_target("exec")

    def run(wave):
        old = wave.pair(EXEC)
        set_exec(wave, logic(read(wave), old))
        write(wave, old)
        wave.scc = wave.pair(EXEC) != 0

    return run


def _arithmetic(instruction):
    if not (parts := re.fullmatch(r"s_(\w+)_([biu])(8|16|32|64)", instruction.opcode)):
        raise Unsupported("opcode")
    name, is_signed, bits, texts = parts[1], parts[2] == "i", int(parts[3]), instruction.operands
    compares = re.fullmatch(r"cmpk?_\w\w|bitcmp[01]", name)
    updates = name in ("addk", "mulk", "bitset0", "bitset1")
    sources = texts if compares or updates else texts[1:]
    if re.match("(mov|add|mul|cmp)k", name):  # the last operand has 16 bits
        name = name.replace("k", "", 1)
        sources = [*sources[:-1], str(signed(int(texts[-1], 0), 16)) if is_signed else texts[-1]]
    sources = [_typed_source(text, is_signed, bits) for text in sources]
    if compares:
        return _compare(name, sources)
    write = scalar_target(texts[0])
    if name.endswith("_saveexec"):
        return _save_exec(_LOGIC[name.removesuffix("_saveexec")], write, *sources)
    operation = _operation(name, is_signed, bits)

    def run(wave):
        result, wave.scc = operation(wave.scc, *[read(wave) for read in sources])
        write(wave, result)

    return run


def _end(wave):
    wave.ended = True
    return True


def decode(instruction, labels):
    """A function that executes the instruction. It returns True if the wave must then stop."""
    instruction.allow()
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in ("s_nop", "s_setprio"):
        return lambda wave: None
    if opcode == "s_barrier":
        return lambda wave: True
    if opcode == "s_endpgm":
        return _end
    if opcode == "s_setreg_imm32_b32" and operands[0] == "hwreg(HW_REG_MODE, 23, 1)":
        return lambda wave: setattr(wave, "saturates", bool(int(operands[1], 0)))
    if taken := _CONDITIONS.get(opcode):
        target = labels[operands[0]]

        def branch(wave):
            if taken(wave):
                wave.pc = target

        return branch
    return _arithmetic(instruction)
