"""What each instruction reads and writes, and which instructions can follow it.

A set of registers is an integer with a bit for each.
"""

import functools
import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..listing import Instruction, Listing, loads_to_lds

_FIRST_BIT = {"v": 0, "a": 256, "s": 512}
VECTORS = 2**512 - 1
VCC, EXEC, M0 = (1 << bit for bit in (640, 641, 642))
_NAMED = {"vcc": VCC, "exec": EXEC, "m0": M0}
_REGISTER = re.compile(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])|\b(vcc|exec|m0)")

_UNITS = {
    "matrix": re.compile("v_mfma"),
    "vector": re.compile("v_"),
    "memory": re.compile("(global|buffer|scratch|flat)_"),
    "lds": re.compile("ds_"),
    "scalar load": re.compile("s_(buffer_)?load"),
    "scalar": re.compile("s_"),
}
_NO_RESULT = re.compile(r".*_store_|ds_write|s_(cmp|bitcmp|cbranch|setpc|setreg)")
_TWO_RESULTS = re.compile(r"v_(\w+_co_|mad_[ui]64|div_scale|swap|permlane\d+_swap)")
_READS_ITS_RESULT = re.compile(r"v_(fmac|mac|pk_fmac|dot\w+c|swap|permlane\d+_swap|writelane)")


class Hazard(NamedTuple):
    problem: str
    earlier: str  # the two instructions
    later: str

    def __str__(self) -> str:
        return f"{self.problem}: `{self.earlier}`, then `{self.later}`"


class Node(NamedTuple):
    instruction: Instruction
    unit: str  # a key of _UNITS
    operands: list[int]
    reads: int
    writes: int
    successors: list[int]  # places in the listing


def is_dpp(instruction: Instruction) -> bool:
    return "row_mask" in instruction.modifiers


@functools.cache
def _registers(operand: str) -> int:
    if not (found := _REGISTER.search(operand)):
        return 0
    bank, only, first, last, name = found.groups()
    if name:
        return _NAMED[name]
    return (2 << int(only or last)) - (1 << int(only or first)) << _FIRST_BIT[bank]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


@functools.cache
def _unit(opcode: str) -> str:
    for unit, pattern in _UNITS.items():
        if pattern.match(opcode):
            return unit
    raise ValueError(f"{opcode!r} is no instruction of gfx942 or gfx950")


def _effects(instruction: Instruction, operands: list[int]) -> tuple[int, int]:
    """The registers that it reads and writes, with those that it does not name."""
    opcode, direct = instruction.opcode, loads_to_lds(instruction)
    results = 0 if direct or _NO_RESULT.match(opcode) else 2 if _TWO_RESULTS.match(opcode) else 1
    reads, writes = _union(operands[results:]), _union(operands[:results])
    if _READS_ITS_RESULT.match(opcode) or is_dpp(instruction):
        reads |= writes
    if direct:
        reads |= M0
    if opcode.startswith("v_div_fmas"):
        reads |= VCC
    if opcode.startswith("v_cmpx") or "saveexec" in opcode:
        writes |= EXEC
    return reads, writes


def trace_flow(listing: Listing) -> list[Node]:
    flow, end = [], len(listing.instructions)
    for at, instruction in enumerate(listing.instructions):
        opcode, operands = instruction.opcode, [*map(_registers, instruction.operands)]
        if opcode == "s_setpc_b64":
            raise ValueError("the listing has an indirect branch, which cannot be followed")
        successors = [] if opcode in ("s_branch", "s_endpgm") else [at + 1]
        if opcode.startswith(("s_branch", "s_cbranch")):
            successors.append(listing.labels[instruction.operands[0]])
        successors = [place for place in successors if place < end]
        effects = _effects(instruction, operands)
        flow.append(Node(instruction, _unit(opcode), operands, *effects, successors))
    return flow
