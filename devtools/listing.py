"""Parses an AMD assembly listing, such as a compiled kernel's `asm["amdgcn"]`."""

import re
from typing import Any, NamedTuple

_WORD = re.compile(r"(?:[^\s,(\[]|\(.*?\)|\[.*?\])+")
_FLAGS = {"offen", "lds", "clamp", "sc0", "sc1", "nt", "row_mirror", "row_half_mirror"}


class Unsupported(Exception):
    """The listing holds an instruction, operand or modifier that the emulator does not know."""


class Instruction(NamedTuple):
    opcode: str  # without the suffix that names its encoding
    operands: list[str]
    modifiers: dict[str, Any]
    text: str

    def allow(self, *known: str) -> None:
        if unknown := self.modifiers.keys() - set(known):
            raise Unsupported(f"modifier {', '.join(sorted(unknown))}")


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str  # "global_buffer", "by_value", or "hidden_..." for what the runtime fills in


class Listing(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]  # the .amdhsa_ directives
    arguments: list[Argument]


def loads_to_lds(instruction: Instruction) -> bool:
    return "_load_lds" in instruction.opcode or "lds" in instruction.modifiers


def _modifier_value(text: str) -> list[int] | str | int:
    if text[0] == "[":
        return [int(item) for item in text[1:-1].split(",")]
    return text if text[0].isalpha() else int(text, 0)


def parse_instruction(text: str) -> Instruction:
    opcode, *words = _WORD.findall(text)
    operands: list[str] = []
    modifiers: dict[str, Any] = {}
    for word in words:
        if named := re.fullmatch(r"(\w+):(.*)", word):
            modifiers[named[1]] = _modifier_value(named[2])
        elif word in _FLAGS:
            modifiers[word] = True
        else:
            operands.append(word)
    return Instruction(re.sub("_(e32|e64|dpp|sdwa)$", "", opcode), operands, modifiers, text)


def parse_listing(text: str) -> Listing:
    code, _, metadata = text.partition(".amdgpu_metadata")
    instructions: list[Instruction] = []
    labels = {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))
    descriptor = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", code)}
    fields = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", metadata)
    arguments = [Argument(int(offset), int(size), kind) for offset, size, kind in fields]
    return Listing(instructions, labels, descriptor, arguments)
