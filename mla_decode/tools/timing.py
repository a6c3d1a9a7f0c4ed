"""Cold-cache timing, as the leaderboard does it."""

import statistics
import timeit
from collections.abc import Callable

import torch

from ..core.device import describe_device
from ..kernels.common.split_kv import installed_triton_refusal


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of 30 calls between GPU events; on a CPU, of 3 by the clock.

    A 2 GiB write is queued before each call. It empties the GPU's caches and hides the host's time.
    """
    call()
    if device.type != "cuda":
        return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=3))
    junk = torch.empty(2**29, dtype=torch.int32, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(30)]
    for start, stop in events:
        junk.zero_()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize(device)
    return 1e3 * statistics.median(start.elapsed_time(stop) for start, stop in events)


def read_microseconds(size: int, device: torch.device) -> float:
    """The time to read `size` bytes and do nothing with them; without Triton, to find their max."""
    words = torch.empty(-(-size // 64) * 16, dtype=torch.int32, device=device).random_()
    if device.type != "cuda" or installed_triton_refusal():
        return microseconds(words.max, device)
    from .read_floor import readers

    return min(microseconds(read, device) for read in readers(words, describe_device(device).sms))
