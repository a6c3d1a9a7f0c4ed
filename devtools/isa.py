"""What Triton makes of each tiling: registers, spills, shared memory, and the loop.

No GPU is needed and nothing is run. `sass` does the like for Hopper's kernels.
"""

import argparse
import collections
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from mla_decode.kernels.interface import Config, Tiling
from mla_decode.runtime.registry import KERNELS

from .offline import SMS, compile_problem, example_problem

_TRITON_KERNELS = [kernel for kernel in KERNELS if kernel.name != "hopper"]


class Figures(NamedTuple):
    registers: int  # on AMD, vector and accumulator registers together
    spills: int  # registers on AMD; bytes of stack on NVIDIA
    shared: int  # bytes
    loop: collections.Counter[str]  # opcodes in one step of the tile loop
    listing: str  # the whole kernel's assembly
    traffic: int  # bytes that a warp moves to or from shared memory and L1 in that step; 0 on AMD


def _tile_loop(lines: list[str], label: str, branch: str, opcode: str) -> list[str]:
    """The opcodes of the shortest span that a backward branch closes around matrix instructions."""
    labels = {m[1]: at for at, line in enumerate(lines) if (m := re.match(label, line))}
    loops = []
    for at, line in enumerate(lines):
        if (jump := re.search(branch, line)) and labels.get(jump[1], at) < at:
            body = lines[labels[jump[1]] : at + 1]
            loops.append([m[1] for text in body if (m := re.match(opcode, text))])
    matrix = [loop for loop in loops if any(re.search("mfma|wmma|MMA", name) for name in loop)]
    return min(matrix, key=len, default=[])


def _bytes_moved(opcode: str) -> int:
    """By one NVIDIA warp's load or store, which takes a cycle of shared memory for each 128."""
    name, *modifiers = opcode.split(".")
    if name not in ("LDS", "STS", "LDSM", "STSM", "LDG", "LDGSTS"):
        return 0
    return 512 if {"128", "4"} & {*modifiers} else 256 if {"64", "2"} & {*modifiers} else 128


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def figures_of(compiled: Any) -> Figures:
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        patterns = r"(\.LBB\w+):", r"s_c?branch\w* (\.LBB\w+)", r"\s*([a-z]\w+)"
        registers = _number(r"\.vgpr_count:\s+(\d+)", text)
        spills = _number(r"\.vgpr_spill_count:\s+(\d+)", text)
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            tools = triton.knobs.nvidia
            text = subprocess.check_output([tools.nvdisasm.path, "-c", cubin.name], text=True)
            usage = subprocess.check_output(
                [tools.cuobjdump.path, "-res-usage", cubin.name], text=True
            )
        patterns = (
            r"(\.L_x_\d+):",
            r"BRA\b.*\((\.L_x_\d+)\)",
            r"\s+/\*\w+\*/\s+(?:@(?!!PT)\S+ )?([A-Z][\w.]+)",
        )
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
    opcodes = _tile_loop(text.splitlines(), *patterns)
    loop = collections.Counter(opcode.split(".")[0] for opcode in opcodes)
    traffic = sum(map(_bytes_moved, opcodes))
    return Figures(registers, spills, compiled.metadata.shared, loop, text, traffic)


def serial_cycles(figures: Figures, tiling: Tiling) -> float:
    """An NVIDIA SM's cycles for a token, if issuing and shared memory's traffic never overlap.

    It knows nothing of `wgmma`, or of waiting for memory.
    """
    return (figures.loop.total() / 4 + figures.traffic / 128) * tiling.warps / tiling.block_n


def measure(
    arch: str,
    kv_format: str,
    config: Config | None = None,
    addressing: str = "contiguous",
    **keywords: Any,
) -> Figures:
    """Of the kernel that decodes. The keywords are those of `example_problem`."""
    if config is not None and config.tiling is not None:
        keywords.setdefault("heads", config.tiling.block_m)
    problem = example_problem(arch, kv_format, addressing, **keywords)
    return figures_of(compile_problem(problem, config)[0])


def offered_configs(arch: str, kv_format: str) -> list[Config]:
    device = example_problem(arch, kv_format).variant.device
    return [
        Config(kernel.name, tiling, device.sms)
        for kernel in _TRITON_KERNELS
        for tiling in kernel.tilings(kv_format, device)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=SMS, default="gfx950")
    parser.add_argument("--format", nargs="+", default=["bf16", "fp8", "mxfp4"])
    parser.add_argument("--kernel", choices=[k.name for k in _TRITON_KERNELS], help="default: all")
    parser.add_argument(
        "--addressing", choices=["contiguous", "indices", "paged", "topk"], default="contiguous"
    )
    options = parser.parse_args()
    print(f"{options.arch}, Triton {triton.__version__}.", end=" ")
    print("Loop: instructions per wave and 64 tokens. Cycles: an estimate for an SM and a token.\n")
    print("| Format | Kernel | Tokens, rows, warps, stages | Arithmetic", end=" ")
    print("| Registers | Spills | Shared KiB | Loop | Cycles |")
    print("|---" * 9 + "|")
    for kv_format in options.format:
        for config in offered_configs(options.arch, kv_format):
            if options.kernel in (None, config.kernel) and (tiling := config.tiling) is not None:
                found = measure(options.arch, kv_format, config, options.addressing)
                cells = (
                    kv_format, config.kernel, ", ".join(map(str, tiling[:4])), tiling.arithmetic,
                    found.registers, found.spills, round(found.shared / 1024),
                    found.loop.total() * 64 // tiling.block_n,
                    round(serial_cycles(found, tiling)) if found.traffic else "",
                )  # fmt: skip
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
