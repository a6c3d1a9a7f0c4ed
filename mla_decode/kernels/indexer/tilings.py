"""How the scoring kernel is cut up on each target. Only Hopper's fp8 tilings have been timed."""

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
    products: int = 1  # that share the heads, so that one runs while another is summed


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _on_hopper(block_tokens: int, block_heads: int, paged: bool) -> ScoreTiling:
    columns = block_tokens * block_heads
    return ScoreTiling(
        64,
        block_tokens,
        block_heads,
        warps=4,
        # Both keep two tiles in flight. Loading a page's number takes the other two stages.
        stages=5 if paged else 3,
        programs_per_sm=4 if columns <= 64 else 3 if columns == 128 else 2,
        # With fewer columns an SM has room for more programs, which an early start deals unevenly.
        early_launch=columns >= 128,
        products=2 if columns == 256 else 1,
    )


def choose_tiling(
    device: Device, heads: int, q_len: int, fp8_products: bool, paged: bool
) -> ScoreTiling:
    """As many query tokens share a tile as the registers allow."""
    hopper_fp8 = device.capability == 90 and fp8_products  # whose Q stays in shared memory
    most_columns = 256 if hopper_fp8 else 64 if device.arch.startswith("gfx1") else 128
    block_heads = min(max(_power_of_two_from(heads), 16), most_columns, 128)
    block_tokens = min(_power_of_two_from(q_len), most_columns // block_heads, MOST_BLOCK_TOKENS)
    if hopper_fp8:
        return _on_hopper(block_tokens, block_heads, paged)
    return ScoreTiling(64, block_tokens, block_heads, 4, 3 if device.capability else 2, 2)
