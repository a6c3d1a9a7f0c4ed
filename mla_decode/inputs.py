"""Random inputs for the leaderboard's task."""

from collections.abc import Sequence
from typing import Any

import torch

from .formats import KEY_WIDTH
from .hardware import default_device
from .leaderboard import TASK_DIMENSIONS, TASK_FORMATS, TaskInput
from .quantize import quantize_fp8, quantize_mxfp4

# (batch, kv_len)
BENCHMARK_SHAPES = [(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]


def _lengths(name: str, lengths: int | Sequence[int], batch: int) -> list[int]:
    listed = [lengths] * batch if isinstance(lengths, int) else list(lengths)
    if len(listed) != batch or any(length < 0 for length in listed):
        raise ValueError(f"{name} must be one length or {batch}, none negative, not {lengths}")
    return listed


def generate_input(
    batchsize: int,
    qseqlen: int | Sequence[int],
    kvseqlen: int | Sequence[int],
    seed: int = 0,
    *,
    heads: int = 16,
    formats: Sequence[str] = TASK_FORMATS,
    device: torch.device | str | None = None,
) -> TaskInput:
    """Unit-normal `data` for `custom_kernel`, on the GPU if there is one.

    Each length is one number for all sequences, or a number for each.
    """
    if batchsize < 1:
        raise ValueError(f"batchsize must be at least 1, not {batchsize}")
    if not formats or not set(formats) <= set(TASK_FORMATS):
        raise ValueError(f"formats must be a list drawn from {TASK_FORMATS}, not {formats!r}")
    q_lens = _lengths("qseqlen", qseqlen, batchsize)
    kv_lens = _lengths("kvseqlen", kvseqlen, batchsize)
    device = default_device() if device is None else device
    generator = torch.Generator(device).manual_seed(seed)
    q, values = (
        torch.randn((*size, KEY_WIDTH), dtype=torch.bfloat16, device=device, generator=generator)
        for size in ((sum(q_lens), heads), (sum(kv_lens), 1))
    )
    kv_data: dict[str, Any] = {}
    if "bf16" in formats:
        kv_data["bf16"] = values
    if "fp8" in formats:
        fp8 = quantize_fp8(values)
        kv_data["fp8"] = (fp8.data, fp8.scale)
    if "mxfp4" in formats:
        mxfp4 = quantize_mxfp4(values, padded=True)
        kv_data["mxfp4"] = (mxfp4.data, mxfp4.scales)
    qo_indptr, kv_indptr = (
        torch.tensor([0, *lengths], device=device).cumsum(0).int() for lengths in (q_lens, kv_lens)
    )
    config = {
        "batch_size": batchsize,
        "num_heads": heads,
        **TASK_DIMENSIONS,
        "q_seq_len": max(q_lens),
        "kv_seq_len": max(kv_lens),
        "sm_scale": KEY_WIDTH**-0.5,
    }
    return q, kv_data, qo_indptr, kv_indptr, config
