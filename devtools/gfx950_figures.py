"""Prints what the gfx950 kernel's first wave executes on the emulator. Counts, not times."""

import re
from typing import NamedTuple

import torch
import triton

import mla_decode
from devtools.emulator import emulate
from mla_decode.core.device import KNOWN_DEVICES, Device
from mla_decode.kernels.gfx950 import Gfx950Kernel
from tests.support.cases import ADDRESSINGS, TASK_FORMATS, make_case

DEVICE = Device("gfx950", "gfx950", 4)


class Figures(NamedTuple):
    listing: str
    block_n: int
    before_loads: list  # the instructions up to the first load from the cache
    step: list  # one turn of the steady loop, from a load of a tile to that of the next
    after_loop: list  # from the last matrix instruction on

    def count(self, name):
        return int(re.search(rf"\.{name}: +(\d+)", self.listing)[1])

    @property
    def per_64_tokens(self):
        return len(self.step) * 64 / self.block_n


def is_tile_load(instruction):
    return instruction.opcode.startswith("global_load_lds") or "lds" in instruction.modifiers


def measure(kv_format, addressing, **layout):
    """One program takes a sequence of six tiles, with 16 rows, qo_indptr and an LSE."""
    block_n = Gfx950Kernel().tilings(kv_format, DEVICE)[0].block_n
    case = make_case([6 * block_n], kv_format, addressing, q_lens=[1], **layout)
    options = {"backend": "gfx950", "return_lse": True, "max_sms": 1, **case.options}
    with emulate("gfx950", tracing=True) as gpu:
        mla_decode.decode(case.q, case.cache, case.addressing, **options)
    ((_, listing, trace),) = gpu.launches
    loads = [at for at, instruction in enumerate(trace) if is_tile_load(instruction)]
    products = [at for at, instruction in enumerate(trace) if "mfma" in instruction.opcode]
    starts = loads[:: len(loads) // 7]  # the last step requests a tile of absent tokens
    step = trace[starts[2] : starts[3]]
    return Figures(listing, block_n, trace[: loads[0]], step, trace[products[-1] + 1 :])


def main():
    KNOWN_DEVICES[torch.device("cpu")] = DEVICE
    print(f"Triton {triton.__version__}. Instructions of one wave.\n")
    print("| Cache | Addressing | Registers |", end=" ")
    print("Per 64 tokens | Before the first load | After the loop |")
    print("|---" * 6 + "|")
    for kv_format in TASK_FORMATS:
        for addressing in ADDRESSINGS:
            found = measure(kv_format, addressing)
            counts = found.per_64_tokens, len(found.before_loads), len(found.after_loop)
            cells = kv_format, addressing, found.count("vgpr_count"), *map(round, counts)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
