"""Kernels that only read a buffer. The fastest of them is the floor for any decode."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit
def _read_kernel(
    words: tl.tensor, count: tl.tensor, sink: tl.tensor, BLOCK: tl.constexpr, POLICY: tl.constexpr
) -> None:
    seen = tl.zeros([BLOCK], tl.int32)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        seen ^= tl.load(words + at, at < count, 0, eviction_policy=POLICY)
    tl.store(sink + tl.program_id(0), tl.xor_sum(seen, 0))


def readers(words: torch.Tensor, sms: int) -> list[Callable[[], object]]:
    sink = words.new_empty(16 * sms)

    def reader(block: int, per_sm: int, policy: str) -> Callable[[], object]:
        grid = (min(per_sm * sms, triton.cdiv(len(words), block)),)
        options = {"num_warps": 8, "enable_fp_fusion": False}  # Triton 3.9 warns if it is unsaid
        return lambda: _read_kernel[grid](words, len(words), sink, block, policy, **options)

    sizes = (2048, 8), (8192, 4)
    return [reader(*size, policy) for size in sizes for policy in ("", "evict_first")]
