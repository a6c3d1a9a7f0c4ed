"""A listing, ready to be executed."""

from ..listing import Unsupported, parse_listing
from . import conversions, lanes, matrix, scalar, transfers, vector
from .wave import Fault


class Program:
    def __init__(self, text, arch):
        self.listing, self.arch = parse_listing(text), arch
        self._steps = [None] * len(self.listing.instructions)  # decoded when first reached

    def _decode(self, instruction):
        opcode = instruction.opcode
        for pattern, decode in transfers.DECODERS.items():
            if parts := pattern.fullmatch(opcode):
                return decode(instruction, *parts.groups())
        if opcode.startswith("s_"):
            return scalar.decode(instruction, self.listing.labels)
        if opcode.startswith("v_mfma"):
            return matrix.decode(instruction, self.arch)
        if opcode in lanes.DECODERS:
            instruction.allow()
            return lanes.DECODERS[opcode](*instruction.operands)
        if conversions.WIDENING.fullmatch(opcode):
            return conversions.decode_widening(instruction, self.arch)
        if conversions.NARROWING.fullmatch(opcode):
            return conversions.decode_narrowing(instruction, self.arch)
        return vector.decode(instruction)

    def run(self, wave, trace=None):
        """Runs a wave to its next barrier or its end, and adds what it executes to `trace`."""
        steps, instructions = self._steps, self.listing.instructions
        pc = wave.pc
        try:
            for _ in wave.budget:
                pc = wave.pc
                wave.pc = pc + 1
                if (step := steps[pc]) is None:
                    step = steps[pc] = self._decode(instructions[pc])
                if trace is not None:
                    trace.append(instructions[pc])
                if step(wave):
                    return
            raise Fault("the wave does not end")
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error}, in `{instructions[pc].text}`") from None
