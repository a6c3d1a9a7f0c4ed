"""Random inputs for the leaderboard's task."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from ..api.conversions import quantize_fp8, quantize_mxfp4
from ..core.device import default_device
from ..core.scalars import whole_number
from .task import TASK_DIMENSIONS, TASK_FORMATS, TaskInput

# (batch, kv_len)
BENCHMARK_SHAPES = [(batch, kv_len) for batch in (4, 32, 64, 256) for kv_len in (1024, 8192)]


def _lengths(name: str, lengths: int | Sequence[int], batch: int) -> list[int]:
    given = [lengths] * batch if isinstance(lengths, numbers.Number) else lengths
    listed = [whole_number(name, length) for length in given]  # type: ignore[union-attr]
    if len(listed) != batch or any(length < 0 for length in listed):
        raise ValueError(f"{name} must be one length or {batch}, none negative, not {lengths}")
    return listed


def task_config(batch: int, heads: int, q_len: int, kv_len: int) -> dict[str, Any]:
    sizes = {"batch_size": batch, "num_heads": heads, **TASK_DIMENSIONS}
    return {**sizes, "q_seq_len": q_len, "kv_seq_len": kv_len, "sm_scale": 576**-0.5}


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
    batchsize, heads = whole_number("batchsize", batchsize), whole_number("heads", heads)
    if batchsize < 1:
        raise ValueError(f"batchsize must be at least 1, not {batchsize}")
    if not formats or not set(formats) <= set(TASK_FORMATS):
        raise ValueError(f"formats must be a list drawn from {TASK_FORMATS}, not {formats!r}")
    q_lens = _lengths("qseqlen", qseqlen, batchsize)
    kv_lens = _lengths("kvseqlen", kvseqlen, batchsize)
    device = default_device() if device is None else device
    generator = torch.Generator(device).manual_seed(whole_number("seed", seed))
    q, values = (
        torch.randn((*size, 576), dtype=torch.bfloat16, device=device, generator=generator)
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
    config = task_config(batchsize, heads, max(q_lens), max(kv_lens))
    return q, kv_data, qo_indptr, kv_indptr, config
