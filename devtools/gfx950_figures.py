"""Prints what the gfx950 kernel's first wave executes on the emulator. Counts, not times."""

import re
from typing import Any, NamedTuple

import torch
import triton

import mla_decode as mla
from mla_decode.core.device import KNOWN_DEVICES, Device
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.gfx950 import Gfx950Kernel

from .emulator import emulate
from .listing import Instruction, loads_to_lds
from .offline import example_cache

DEVICE = Device("gfx950", "gfx950", 4)
TILES = 4  # in the sequence that is measured
CALLS = {
    **dict.fromkeys(["bf16", "fp8", "mxfp4"], ("contiguous", "paged")),
    "fp16": ("paged",),
    **dict.fromkeys(["v3.2", "v4", "v4.1-fp8", "v4.1-fp4", "mxfp4-no-rope"], ("topk",)),
}


class Figures(NamedTuple):
    listing: str
    block_n: int
    before_loads: list[Instruction]  # up to the first load from the cache
    step: list[Instruction]  # one turn of the steady loop, from its first matrix instruction on
    after_loop: list[Instruction]  # from the last matrix instruction on

    def metadata(self, name: str) -> int:
        return int(re.findall(rf"\.{name}: +(\d+)", self.listing)[0])

    @property
    def per_64_tokens(self) -> float:
        return len(self.step) * 64 / self.block_n


def block_n_of(kv_format: str) -> int:
    return Gfx950Kernel().tilings(kv_format, DEVICE)[0].block_n


def measure(kv_format: str, *arguments: Any, **keywords: Any) -> Figures:
    """Of a call of `decode` on one sequence of TILES tiles, run by one program, with an LSE."""
    with emulate("gfx950", tracing=True) as gpu:
        mla.decode(*arguments, **keywords, backend="gfx950", return_lse=True, max_sms=1)
    ((_, listing, trace),) = gpu.launches
    first_load = next(at for at, instruction in enumerate(trace) if loads_to_lds(instruction))
    products = [at for at, instruction in enumerate(trace) if "mfma" in instruction.opcode]
    turns = [at for at in products if trace[at] is trace[products[0]]]
    starts = turns[:: len(turns) // TILES]  # with more than 16 rows, a tile takes several turns
    step, after_loop = trace[starts[1] : starts[2]], trace[products[-1] + 1 :]
    return Figures(listing, block_n_of(kv_format), trace[:first_load], step, after_loop)


def _measure_example(kv_format: str, addressing: str) -> Figures:
    """With 16 rows and pages of 64 tokens."""
    length = TILES * block_n_of(kv_format)
    slots, indptr = torch.arange(length).int(), torch.tensor([0, length]).int()
    where = {
        "contiguous": mla.Contiguous(indptr),
        "indices": mla.TokenIndices(indptr, slots),
        "paged": mla.BlockTable(slots[None, : length // 64], indptr[1:]),
        "topk": mla.TopK(slots[None]),
    }
    dtype = torch.float16 if kv_format == "fp16" else torch.bfloat16
    q = torch.zeros(1, 16, format_named(kv_format).key_width, dtype=dtype)
    cache = example_cache(kv_format, pages=length // 64)
    qo_indptr = None if addressing == "topk" else slots[:2]
    return measure(kv_format, q, cache, where[addressing], sm_scale=1.0, qo_indptr=qo_indptr)


def main() -> None:
    KNOWN_DEVICES[torch.device("cpu")] = DEVICE
    print(f"Triton {triton.__version__}. Instructions of one wave.\n")
    print("| Cache | Addressing | Registers |", end=" ")
    print("Per 64 tokens | Before the first load | After the loop |")
    print("|---" * 6 + "|")
    for kv_format, addressings in CALLS.items():
        for addressing in addressings:
            found = _measure_example(kv_format, addressing)
            counts = found.per_64_tokens, len(found.before_loads), len(found.after_loop)
            cells = kv_format, addressing, found.metadata("vgpr_count"), *map(round, counts)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
