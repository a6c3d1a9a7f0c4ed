"""Finds two instructions that stand closer than the hardware allows. It has no interlock for them.

Each instruction between them is one *wait state*, and `s_nop n` is n + 1. The distances are those
that LLVM's GCNHazardRecognizer keeps on CDNA3 and CDNA4. It lacks the one for an accumulator that
passes between two kinds of matrix instruction (llvm-project issue 218363).
"""

import re
from collections.abc import Iterator

from ..listing import loads_to_lds
from .flow import EXEC, M0, VCC, VECTORS, Hazard, Node, is_dpp

Rules = Iterator[tuple[str, int]]  # what the later instruction does, and the wait states it needs

_TRANSCENDENTAL = re.compile("v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_WIDE_STORE = re.compile(r"\w+_store_dwordx[34]")


def _passes(product: Node) -> int:
    """Of four cycles each."""
    opcode, _, modifiers, _ = product.instruction
    passes = {"4": 2, "16": 4, "32": 8}[opcode.split("_")[3].split("x")[0]]
    if "f8f6f4" in opcode and min(modifiers.get("cbsz", 0), modifiers.get("blgp", 0)) < 2:
        return 2 * passes  # one of its factors has eight bits
    return passes


def _after_product(product: Node, later: Node, arch: str) -> Rules:
    passes, slower = _passes(product), arch == "gfx950"
    result, addend = product.writes, product.operands[3]
    finished = passes + 3 + (slower and passes > 2)
    if later.unit == "matrix":
        _, left, right, its_addend, *_ = later.operands
        if result & (left | right):
            yield "multiplies a matrix result", finished
        chained = result == its_addend and product.instruction.opcode == later.instruction.opcode
        if result & its_addend and not chained:
            yield "adds to a matrix result of another kind or extent", passes + 1 + slower
    else:
        if result & (later.reads | later.writes):
            yield "uses a matrix result", finished
        if addend & later.writes:
            yield "overwrites a matrix addend", passes - 1


def _writes_part_of_a_register(node: Node) -> bool:
    opcode, operands, modifiers, _ = node.instruction
    selection = modifiers.get("op_sel", [])
    upper_half = len(selection) >= len(operands) and selection[-1] == 1
    packed = opcode.startswith(("v_pk_", "v_fma_mix"))
    return modifiers.get("dst_sel", "DWORD") != "DWORD" or (upper_half and not packed)


def _after_vector_result(earlier: Node, later: Node) -> Rules:
    opcode, is_read = later.instruction.opcode, earlier.writes & later.reads & VECTORS
    if is_read and later.unit == "matrix":
        yield "multiplies or adds a vector result", 2
    if is_read and (is_dpp(later.instruction) or opcode.startswith("v_permlane")):
        yield "moves a vector result between lanes", 2
    if is_read and opcode.startswith(("v_readlane", "v_readfirstlane")):
        yield "reads a lane of a vector result", 1
    if later.unit == "vector":
        slow = _TRANSCENDENTAL.match(earlier.instruction.opcode)
        if is_read and slow and not _TRANSCENDENTAL.match(opcode):
            yield "uses a transcendental result", 1
        if _writes_part_of_a_register(earlier):
            yield "uses a register that was written in part", 1


def _after_scalar_result(earlier: Node, later: Node) -> Rules:
    """The earlier one is a vector instruction that writes a scalar register."""
    opcode, written = later.instruction.opcode, earlier.writes & ~VECTORS
    if written & later.reads and later.unit in ("vector", "memory"):
        yield "reads a vector instruction's scalar result", 2 if later.unit == "vector" else 5
    if opcode.startswith(("v_readlane", "v_writelane")) and written & later.operands[2]:
        yield "selects a lane by a vector instruction's scalar result", 4
    if opcode.startswith("v_div_fmas") and written & VCC:
        yield "divides under a new vcc", 4
    if written & EXEC and (later.unit == "matrix" or is_dpp(later.instruction)):
        yield "runs under a new exec", 4 if later.unit == "matrix" else 5


def _after_wide_store(store: Node, later: Node) -> Rules:
    to_buffer = store.instruction.opcode.startswith("buffer")
    data, scalar_offset = store.operands[0 if to_buffer else 1], to_buffer and store.operands[3]
    if data & later.writes and later.unit in ("vector", "matrix"):
        yield "overwrites the data of a wide store", 1 if scalar_offset else 2


def _rules(earlier: Node, later: Node, arch: str) -> Rules:
    if earlier.unit == "matrix":
        yield from _after_product(earlier, later, arch)
    elif earlier.unit == "vector":
        if earlier.writes & (later.reads | later.writes) & VECTORS:
            yield from _after_vector_result(earlier, later)
        yield from _after_scalar_result(earlier, later)
    elif earlier.unit == "memory":
        yield from _after_wide_store(earlier, later)
    elif loads_to_lds(later.instruction):
        yield "loads to LDS at a new m0", 1


def _reach(node: Node) -> int:
    """The most wait states that any rule asks for after it."""
    if node.unit == "matrix":
        return _passes(node) + 4
    if node.unit == "vector":
        return 5 if node.writes & ~VECTORS else 2
    if node.unit == "scalar" and node.writes & M0:
        return 1
    return 2 if _WIDE_STORE.match(node.instruction.opcode) else 0


def _distances(flow: list[Node], start: Node) -> dict[tuple[int, int], int]:
    """The wait states on the shortest path to each place within its reach.

    Each place comes with the registers that hold its result there. Matrix instructions of one kind
    finish in order, so what a later one has written is no longer this one's.
    """
    reach, paths = _reach(start), [(at, start.writes, 0) for at in start.successors]
    distances: dict[tuple[int, int], int] = {}
    while paths:
        at, result, distance = paths.pop()
        if distance < distances.get((at, result), reach):
            distances[at, result], node = distance, flow[at]
            opcode, operands, _, _ = node.instruction
            distance += 1 + (int(operands[0], 0) if opcode == "s_nop" else 0)
            if start.unit == "matrix" and opcode == start.instruction.opcode:
                result &= ~node.writes
            paths += [(following, result, distance) for following in node.successors]
    return distances


def find_close_pairs(flow: list[Node], arch: str) -> Iterator[Hazard]:
    for earlier in flow:
        touched = earlier.reads | earlier.writes
        for (at, result), distance in _distances(flow, earlier).items():
            later = flow[at]
            if touched & (later.reads | later.writes | EXEC):
                for action, needed in _rules(earlier._replace(writes=result), later, arch):
                    if distance < needed:
                        problem = f"{action} after {distance} wait states of {needed}"
                        yield Hazard(problem, earlier.instruction.text, later.instruction.text)
