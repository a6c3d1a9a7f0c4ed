"""The state of one wave of 64 lanes."""

import collections
import functools

import numpy as np

LANES = np.arange(64)
WORD = 2**32 - 1
POISON = 0x7FFF7FFF  # NaN as fp32, fp16, bf16 and e4m3, and far out of range as an index
VCC, M0, EXEC = 106, 124, 126  # numbers of scalar registers
FIRST_AGPR = 256
MOST_INSTRUCTIONS = 2_000_000  # for one wave, so that a test fails where a GPU would hang


class Fault(Exception):
    """The program did something that a GPU would punish, or might."""


@functools.lru_cache(4096)
def lanes_of(mask):
    return np.unpackbits(np.array([mask], np.uint64).view(np.uint8), bitorder="little").view(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


class Wave:
    def __init__(self, memory, lds, scratch):
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.vgprs = np.full((512, 64), POISON, np.uint32)
        self.typed = {kind: self.vgprs.view(f"{kind}4") for kind in "uif"}
        self.sgprs = [POISON] * EXEC + [WORD, WORD]
        self.note_exec()
        self.scc = self.pc = 0
        self.saturates = False  # the mode bit FP16_OVFL
        self.ended = False
        self.budget = iter(range(MOST_INSTRUCTIONS))
        # What each wait count counts: for each request, oldest first, a function that delivers it.
        self.vector_requests = collections.deque()
        self.lds_requests = collections.deque()
        self.scalar_requests = collections.deque()

    def pair(self, first):
        return self.sgprs[first] | self.sgprs[first + 1] << 32

    def note_exec(self):
        """Must follow every change of exec."""
        self.active, self.all_active = lanes_of(self.pair(EXEC)), self.pair(EXEC) == 2**64 - 1

    def require_all_active(self):
        if not self.all_active:
            raise Fault("this instruction needs every lane to be active")

    def write(self, registers, values, kind="u"):
        """Sets the active lanes of a vector register, or of a slice of them."""
        if self.all_active:
            self.typed[kind][registers] = values
        else:
            np.copyto(self.typed[kind][registers], values, "unsafe", self.active)
