"""Sparse prefill through `flash_mla_sparse_fwd`, ours beside FlashMLA's, in a CUDA graph."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch

from mla_decode import TopK, flash_mla, reference_decode
from mla_decode.core.device import default_device
from mla_decode.reference import relative_error
from mla_decode.tools.workload import Case, Workload, progress

from .graph import replay_microseconds
from .report import Figures, mebibytes_beyond_results, run_comparison

_CHECKED_TOKENS = 64
SUITES = {"prefill": [Case(1, 32768, "bf16", heads, 4096, "topk") for heads in (16, 128)]}


def measure(case: Case, left_out: Sequence[str]) -> Figures:
    """Both give all three results. FlashMLA takes 64 or 128 heads, and its padding is not timed."""
    work = Workload(case, default_device())
    indices, scale = work.addressing.indices.transpose(0, 1), work.keywords["sm_scale"]
    rest = work.cache.data.view(-1, 1, work.width), indices.contiguous(), scale
    calls: dict[str, Any] = {
        "mla_decode": functools.partial(flash_mla.flash_mla_sparse_fwd, work.q, *rest)
    }
    if "FlashMLA" not in left_out and importlib.util.find_spec("flash_mla"):
        from flash_mla import flash_mla_sparse_fwd

        padded = torch.nn.functional.pad(work.q, (0, 0, 0, -case.heads % 64))
        calls["FlashMLA"] = functools.partial(flash_mla_sparse_fwd, padded, *rest, use_legacy=True)

    checked = slice(_CHECKED_TOKENS)
    picks = TopK(indices[checked])
    expected, _ = reference_decode(work.q[checked], work.cache, picks, sm_scale=scale)
    times = replay_microseconds({name: [call] for name, call in calls.items()})
    progress(
        f"Ours takes {mebibytes_beyond_results(calls['mla_decode']):.1f} MiB beyond its results."
    )
    return {
        name: (times[name], relative_error(call()[0][checked, : case.heads], expected))
        for name, call in calls.items()
    }


if __name__ == "__main__":
    run_comparison(__doc__, SUITES, measure)
