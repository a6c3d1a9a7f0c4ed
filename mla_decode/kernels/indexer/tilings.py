"""How the scoring kernel is cut up on each target. No timing has chosen among these yet."""

from typing import NamedTuple

from ...core.device import Device

MOST_BLOCK_TOKENS = 8


class ScoreTiling(NamedTuple):
    block_n: int  # keys per loop step
    block_tokens: int  # query tokens of one sequence that share each tile of keys
    block_heads: int  # a product has block_tokens * block_heads columns
    warps: int
    stages: int
    programs_per_sm: int  # that its registers and shared memory leave room for
    early_launch: bool = False  # from sm_90 on: start while the kernel before it is finishing


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def choose_tiling(device: Device, heads: int, q_len: int, fp8_products: bool) -> ScoreTiling:
    """As many query tokens share a tile as the registers allow."""
    hopper_fp8 = device.capability == 90 and fp8_products  # whose Q stays in shared memory
    most_columns = 256 if hopper_fp8 else 64 if device.arch.startswith("gfx1") else 128
    block_heads = min(max(_power_of_two_from(heads), 16), most_columns, 128)
    block_tokens = min(_power_of_two_from(q_len), most_columns // block_heads, MOST_BLOCK_TOKENS)
    columns = block_tokens * block_heads
    if not device.capability:
        return ScoreTiling(64, block_tokens, block_heads, 4, 2, 2)
    if hopper_fp8:
        programs = 4 if columns <= 64 else 3 if columns == 128 else 2
        return ScoreTiling(64, block_tokens, block_heads, 4, 5, programs, early_launch=True)
    return ScoreTiling(64, block_tokens, block_heads, 4, 3, 2)
