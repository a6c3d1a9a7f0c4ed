"""The gfx950 kernel cannot be timed here, so its machine code is held to what speed needs."""

import collections
import re

import pytest
import torch
import triton
import triton.language as tl

from devtools.emulator import Fault
from devtools.gfx950_figures import TILES, block_n_of, measure
from devtools.hazards import find_hazards
from devtools.listing import loads_to_lds
from mla_decode.formats.base import BITS
from mla_decode.formats.catalog import format_named
from mla_decode.kernels.common.assembly import GFX950_WIDEN_FP4
from mla_decode.kernels.triton_compat import TRITON_VERSION
from tests.support.cases import ADDRESSINGS, TASK_FORMATS, make_case
from tests.support.gfx950_cases import GFX950_SPARSE_CACHES, two_cache_case

pytestmark = pytest.mark.emulated("gfx950")

MOST_PER_64_TOKENS = {
    "bf16": 510, "fp8": 420, "mxfp4": 600, "v3.2": 520, "v3.2-no-rope": 520, "v4": 520,
    "v4.1-fp8": 520, "v4.1-fp4": 650, "mxfp4-no-rope": 520, "mxfp4-bf16-rope": 520,
}  # fmt: skip
# Later Tritons need one more s_nop before each piece of our assembly, and add some of their own.
ALLOWANCE = 1 if TRITON_VERSION == (3, 6) else 1.1
VARIANTS = [(name, kind, torch.int32) for name in TASK_FORMATS for kind in ADDRESSINGS]
VARIANTS.append(("fp8", "indices", torch.int64))


def _measure(kv_format, addressing, **layout):
    case = make_case([TILES * block_n_of(kv_format)], kv_format, addressing, q_lens=[1], **layout)
    return measure(kv_format, case.q, case.cache, case.addressing, **case.options)


def _waits(step):
    """For each load that a wait delivers in the steady state: the matrix instructions since it
    was issued, and the tile loads that the wait leaves in flight."""
    requests, products = collections.deque(), 0
    for instruction in step * 3:
        products += "mfma" in instruction.opcode
        if instruction.opcode.startswith(("global_", "buffer_")):
            requests.append((products, loads_to_lds(instruction)))
        elif allowed := re.search(r"vmcnt\((\d+)\)", instruction.text):
            delivered = [requests.popleft() for _ in range(len(requests) - int(allowed[1]))]
            for issued, _ in delivered:
                yield products - issued, sum(of_tile for _, of_tile in requests)


def _assert_lean(found, kv_format, rows=16, has_extra=False):
    opcodes = [instruction.opcode for instruction in found.step]
    assert found.per_64_tokens <= MOST_PER_64_TOKENS[kv_format] * ALLOWANCE * rows / 16

    loads = [instruction for instruction in found.step if loads_to_lds(instruction)]
    of_codes = [load for load in loads if load.opcode.endswith("dwordx4")]
    assert all("nt" in load.modifiers for load in of_codes)
    sections = format_named(kv_format).sections
    code_bytes = sum(section.width * BITS[section.encoding] // 8 for section in sections)
    assert len(of_codes) * 16 * 256 == found.block_n * code_bytes, "each tile is loaded once"

    assert not any("vmcnt(0)" in instruction.text for instruction in found.step)
    # Later Tritons wait sooner for MXFP4's scales, and in a kernel with two loops.
    if TRITON_VERSION == (3, 6) or (kv_format != "mxfp4" and not has_extra):
        since, in_flight = zip(*_waits(found.step), strict=True)
        assert min(in_flight) == len(loads), "a whole tile stays requested"
        assert min(since) >= 0.9 * sum("mfma" in name for name in opcodes), "each load has a step"

    assert found.metadata("private_segment_fixed_size") == 0
    assert not [name for name in opcodes if name.startswith(("ds_write", "v_writelane"))]


@pytest.mark.parametrize(("kv_format", "addressing", "index_dtype"), VARIANTS, ids=str)
def test_the_steady_loop(kv_format, addressing, index_dtype):
    found = _measure(kv_format, addressing, index_dtype=index_dtype)
    _assert_lean(found, kv_format)
    parks_two = index_dtype == torch.int64 and TRITON_VERSION >= (3, 9)  # in other registers
    assert found.metadata("vgpr_spill_count") <= 2 * parks_two
    assert len(found.before_loads) <= 950 and len(found.after_loop) <= 800


@pytest.mark.parametrize(("first", "second", "heads"), GFX950_SPARSE_CACHES)
def test_the_steady_loops_of_the_sparse_models(first, second, heads):
    """Each of two caches has a loop of its own, which is measured while the other has no token."""
    count = TILES * block_n_of(first)
    for kv_format, lengths in [(first, (count, 0)), (second, (0, count))][: 1 + bool(second)]:
        case = two_cache_case(first, second, count, *([length] for length in lengths), heads)
        found = measure(kv_format, case.q, case.cache, case.addressing, **case.options)
        _assert_lean(found, kv_format, heads, second is not None)
        assert found.metadata("vgpr_spill_count") <= (4 if second else 0)  # to other registers


@pytest.mark.parametrize("whose", ["our assembly's", "the compiler's"])
def test_the_hazard_check_fails_without_s_nop(whose):
    """The emulator checks every listing that it runs. Here the check is shown to bite."""
    listing = _measure("mxfp4", "paged").listing
    pieces = re.split(r";;#ASM(?:START|END)", listing)  # ours are the odd ones
    chosen = slice(whose == "our assembly's", None, 2)
    pieces[chosen] = [re.sub(r"s_nop \d+", "", piece) for piece in pieces[chosen]]
    assert find_hazards(listing, "gfx950") == []
    hazards = find_hazards("".join(pieces), "gfx950")
    assert hazards and all("wait states" in hazard.problem for hazard in hazards)


@pytest.mark.skipif(TRITON_VERSION == (3, 6), reason="it does not give us an addend's registers")
def test_our_assembly_may_overwrite_the_addend_of_the_last_product():
    """Whether a kernel does so depends on its registers, which can change with any edit."""
    product = "v_mfma_f32_16x16x32_bf16 v[{}], v[8:11], v[12:15], v[0:3]\n"
    code = product.format("0:3") + product.format("16:19") + GFX950_WIDEN_FP4.value
    assert find_hazards(code.replace("$", "v"), "gfx950") == []
    assert find_hazards(code.replace("$", "v").replace("s_nop 6", "s_nop 5"), "gfx950")


def test_the_emulator_refuses_a_kernel_with_a_hazard_in_its_assembly():
    @triton.jit
    def exponentiate(values, CODE: tl.constexpr):
        at = values + tl.arange(0, 64)
        tl.store(at, tl.inline_asm_elementwise(CODE, "=v,v", [tl.load(at)], tl.float32, True, 1))

    code, values = "v_exp_f32 $0, $1\ns_nop 0\nv_add_f32 $0, $0, $0", torch.full((64,), 3.0)
    exponentiate[(1,)](values, code, num_warps=1)
    assert (values == 16).all()
    with pytest.raises(Fault, match="uses a transcendental result after 0 wait states of 1"):
        exponentiate[(1,)](values, code.replace("s_nop 0", ""), num_warps=1)
