"""The gfx950 kernel cannot be timed here, so its machine code is held to what speed needs."""

import collections
import re

import pytest
import torch

from devtools.emulator.operands import registers
from devtools.gfx950_figures import is_tile_load, measure
from mla_decode.kernels.triton_compat import TRITON_VERSION
from tests.support.cases import ADDRESSINGS, TASK_FORMATS

pytestmark = pytest.mark.emulated("gfx950")

MOST_PER_64_TOKENS = {"fp8": 420, "bf16": 510, "mxfp4": 600}
TOKEN_BYTES = {"fp8": 576, "bf16": 1152, "mxfp4": 288}
VARIANTS = [(name, kind, torch.int32) for name in TASK_FORMATS for kind in ADDRESSINGS]
VARIANTS.append(("fp8", "indices", torch.int64))


def _waits(step):
    """For each load that a wait delivers in the steady state: the matrix instructions since it
    was issued, and the tile loads that the wait leaves in flight."""
    requests, products = collections.deque(), 0
    for instruction in step * 3:
        products += "mfma" in instruction.opcode
        if instruction.opcode.startswith(("global_", "buffer_")):
            requests.append((products, is_tile_load(instruction)))
        elif allowed := re.search(r"vmcnt\((\d+)\)", instruction.text):
            delivered = [requests.popleft() for _ in range(len(requests) - int(allowed[1]))]
            for issued, _ in delivered:
                yield products - issued, sum(of_tile for _, of_tile in requests)


@pytest.mark.parametrize(("kv_format", "addressing", "index_dtype"), VARIANTS, ids=str)
def test_the_steady_loop(kv_format, addressing, index_dtype):
    found = measure(kv_format, addressing, index_dtype=index_dtype)
    opcodes = [instruction.opcode for instruction in found.step]
    assert found.per_64_tokens <= MOST_PER_64_TOKENS[kv_format]

    loads = [instruction for instruction in found.step if is_tile_load(instruction)]
    assert all(load.opcode.endswith("dwordx4") and "nt" in load.modifiers for load in loads)
    assert len(loads) * 16 * 256 == found.block_n * TOKEN_BYTES[kv_format]

    assert not any("vmcnt(0)" in instruction.text for instruction in found.step)
    if TRITON_VERSION == (3, 6):  # the leaderboard's; later ones wait sooner for indices and scales
        since, in_flight = zip(*_waits(found.step), strict=True)
        assert min(in_flight) == len(loads), "a whole tile stays requested"
        assert min(since) >= 0.9 * sum("mfma" in name for name in opcodes), "each load has a step"

    assert found.count("vgpr_spill_count") == found.count("private_segment_fixed_size") == 0
    assert not [name for name in opcodes if name.startswith(("ds_write", "v_writelane"))]
    assert len(found.before_loads) <= 950 and len(found.after_loop) <= 800


def _named(text):
    found = registers(text)
    return set(range(found.first, found.first + found.count)) if found and found.vector else set()


@pytest.mark.parametrize("addressing", ADDRESSINGS)
def test_the_assembly_keeps_its_distance_from_matrix_instructions(addressing):
    """The compiler leaves these hazards to whoever writes assembly, and the emulator has none.

    A matrix instruction of four passes may read a vector result after 2 wait states. Its addend
    may be overwritten after 3, and its own result after 8.
    """
    clock, readable, writable = 0, {}, {}
    for opcode, operands, _, text in measure("mxfp4", addressing).step * 2:
        clock += 1 + (int(operands[0]) if opcode == "s_nop" else 0)
        if opcode == "v_cvt_scalef32_pk_bf16_fp4":
            (target,) = _named(operands[0])
            assert clock > writable.get(target, 0), text
            readable[target] = clock + 2
        elif "mfma" in opcode:
            factors = _named(operands[1]) | _named(operands[2])
            assert all(clock > readable.get(register, 0) for register in factors), text
            for operand, states in (operands[3], 3), (operands[0], 8):
                writable |= {n: max(writable.get(n, 0), clock + states) for n in _named(operand)}
    assert readable and writable
