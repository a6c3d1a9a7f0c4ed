"""Checks of the machine code of Hopper's kernels. No GPU is needed and nothing is run.

`python -m devtools.sass` prints each default tiling's registers and loops.
"""

import collections
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import triton

from mla_decode.kernels.hopper import compiler
from mla_decode.kernels.hopper.choice import TILINGS
from mla_decode.kernels.hopper.plan import LaunchPlan
from mla_decode.kernels.interface import Config

from .offline import example_problem

_GLOBAL_ACCESS = r"LDG|STG|LDGSTS|UBLKCP|ATOMG|RED|REDG|LD|ST|ATOM"

# More moves than this mean that a loop's descriptors have spilled from uniform registers.
_MOST_MOVES = 16


class Instruction(NamedTuple):
    opcode: str
    text: str
    successors: tuple[int, ...]


def _parse(section: str) -> list[Instruction]:
    lines: list[tuple[str, str, str]] = []
    labels = {}
    for line in section.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(lines)
        elif found := re.match(r"\s+/\*\w+\*/\s+(@\S+ )?(([A-Z][A-Z0-9]*).*?)\s*;", line):
            lines.append((found[1], found[3], found[2]))
    instructions = []
    for at, (guard, opcode, text) in enumerate(lines):
        jump = opcode == "BRA" and re.search(r"\((\.L_x_\d+)\)", text)
        always_leaves = not guard and (opcode in ("EXIT", "BPT") or re.match(r"BRA(\.U)? `", text))
        successors = [labels[jump[1]]] if jump else []
        successors += [] if always_leaves or at + 1 == len(lines) else [at + 1]
        instructions.append(Instruction(opcode, text, tuple(successors)))
    return instructions


def disassemble(cubin: bytes) -> dict[str, list[Instruction]]:
    """By the names of its kernels."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True
        )
    _, *parts = re.split(r"^\.text\.(\w+):", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], map(_parse, parts[1::2]), strict=True))


def tile_loops(code: list[Instruction]) -> dict[str, list[Instruction]]:
    """For each shape of product, the innermost loop that holds one."""
    loops: dict[str, list[Instruction]] = {}
    ends: dict[int, int] = {}  # of each loop, by its start
    for at, instruction in enumerate(code):
        # A wait's retry lies behind all the code, and jumps back without closing a loop.
        is_retry = any(other.opcode in ("SYNCS", "ENDCOLLECTIVE") for other in code[at - 2 : at])
        for start in instruction.successors:
            if start < at and not (is_retry and len(instruction.successors) == 1):
                ends[start] = at
    for start, end in sorted(ends.items(), key=lambda loop: loop[0] - loop[1]):
        body = code[start : end + 1]
        loops |= {i.text.split(".F32")[0]: body for i in body if i.opcode in ("HMMA", "HGMMA")}
    return loops


def accesses_before_the_wait(code: list[Instruction]) -> list[str]:
    """To global memory, on any path that has not yet waited for the previous kernel."""
    reached, waiting = set(), [0]
    while waiting:
        if (at := waiting.pop()) not in reached and code[at].opcode != "ACQBULK":
            reached.add(at)
            waiting += code[at].successors
    return [
        code[at].text for at in sorted(reached) if re.fullmatch(_GLOBAL_ACCESS, code[at].opcode)
    ]


def find_faults(source: compiler.Source) -> Iterator[str]:
    built = compiler.build(source)
    kernels = disassemble(built.cubin)
    code = kernels[f"{source.kernel}_kernel"]
    # These say that warpgroup products were serialized, or that registers were not redistributed.
    yield from re.findall(r"\(C75\d\d\).*", built.log)
    if not (loops := tile_loops(code)):
        yield "no loop holds a product"
    for product, body in loops.items():
        if spills := sum(instruction.opcode in ("LDL", "STL") for instruction in body):
            yield f"{spills} spills in the loop of {product}"
        if (moves := sum(instruction.opcode == "R2UR" for instruction in body)) > _MOST_MOVES:
            yield f"{moves} moves to uniform registers in the loop of {product}"
    for access in accesses_before_the_wait(code):
        yield f"before the wait for the previous kernel: {access}"
    # The combine may read its two notes early: see `note_groups`.
    if len(early := accesses_before_the_wait(kernels["combine_kernel"])) != 2:
        yield f"before the combine's wait for the previous kernel: {early}"
    for instruction in code:  # see `copy_target`
        if re.match(r"LDGSTS\S*\.128 \[R\d+\+UR", instruction.text):
            yield f"an illegal copy: {instruction.text}"


def main() -> None:
    print(
        "NVRTC {}.{}. A loop's length includes its rare paths.\n".format(*compiler.nvrtc_version())
    )
    print("| Format | Tokens, rows, warps, stages | Loop | Instructions | Commonest |")
    print("|---" * 5 + "|")
    for kv_format, tilings in TILINGS.items():
        for tiling in tilings:
            problem = example_problem("sm_90", kv_format, "paged", tiling.block_m)
            source = LaunchPlan(problem, Config("hopper", tiling, 132)).source
            code = disassemble(compiler.build(source).cubin)[f"{source.kernel}_kernel"]
            for product, body in tile_loops(code).items():
                counts = collections.Counter(instruction.opcode for instruction in body)
                commonest = ", ".join(f"{n} {opcode}" for opcode, n in counts.most_common(5))
                cells = kv_format, ", ".join(map(str, tiling[:4])), product, len(body), commonest
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
