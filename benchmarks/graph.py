"""Decode as an engine runs it: one CUDA graph over many layers' caches, with no flush of L2."""

import copy
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mla_decode.core.device import default_device, describe_device
from mla_decode.reference import relative_error
from mla_decode.tools.read_floor import readers
from mla_decode.tools.workload import Case, Workload

from .peers import Call
from .report import Figures, entrants, run_comparison

_ROUNDS = 15
_SM_SCALE = 0.1352  # DeepSeek-V3's
_DENSE = [  # heads, query tokens, batch, mean length
    (16, 1, 1, 4000), (16, 1, 8, 4000), (16, 1, 48, 2500), (16, 1, 160, 2500), (8, 1, 48, 2500),
    (16, 2, 48, 2500), (16, 4, 48, 2500), (64, 1, 48, 4000), (128, 1, 48, 4000), (128, 2, 48, 4000),
]  # fmt: skip
_SPECULATIVE = [(8, 6, 1, 64000), (8, 6, 8, 32000)]  # Kimi on 8 GPUs, with five draft tokens


def _dense(kv_format: str, sizes: list[tuple[int, int, int, int]]) -> list[Case]:
    paged = {"addressing": "paged", "ragged": True, "table_width": 2560}
    return [Case(b, length, kv_format, h, n, **paged) for h, n, b, length in sizes]  # type: ignore[arg-type]


def _windowed(first: str, second: str) -> list[Case]:
    return [
        Case(
            64,
            8192,
            first,
            heads,
            2,
            "topk",
            topk=128,
            extra_format=second,
            extra_topk=k,
            sink=True,
        )
        for heads, k in ((16, 1024), (64, 512), (128, 1024))
    ]


SUITES = {
    "bf16": _dense("bf16", _DENSE),
    "fp8": _dense("fp8", _DENSE + _SPECULATIVE),
    "v3.2": [
        Case(batch, 8192, "v3.2", heads, q_len, "topk")
        for heads, q_len, batch in ((16, 1, 8), (16, 2, 64), (64, 1, 32), (128, 2, 64))
    ],
    "v4": _windowed("v4", "v4"),
    "v4.1-fp8": _windowed("v4.1-fp8", "v4.1-fp8")[:1],
    "v4.1-fp4": _windowed("v4.1-fp8", "v4.1-fp4")[:1],
}


def _moved(cache: Any) -> Any:
    data = cache.data
    twin = torch.empty_strided(data.shape, data.stride(), dtype=data.dtype, device=data.device)
    return dataclasses.replace(cache, data=twin.copy_(data))


def layers_of(work: Workload) -> list[Workload]:
    """Each with caches of its own. Together they read about 1 GB, if 61 layers can."""
    layers = [copy.copy(work) for _ in range(min(max(10**9 // work.bytes_read(), 6), 61))]
    for layer in layers:
        layer.cache, layer.keywords = _moved(work.cache), dict(work.keywords)
        if (extra := work.keywords.get("extra")) is not None:
            layer.keywords["extra"] = dataclasses.replace(extra, cache=_moved(extra.cache))
    return layers


def replay_microseconds(calls: dict[Any, Sequence[Callable[[], object]]]) -> dict[Any, float]:
    """For each layer. The entrants take turns, since the card meets its power limit."""
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, graph in graphs.items():
        for call in calls[name]:
            call()
        with torch.cuda.graph(graph):
            for call in calls[name]:
                call()
    events: dict[Any, list[Any]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, graph in graphs.items():
            events[name].append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[name][-1][0].record()
            graph.replay()
            events[name][-1][1].record()
    torch.cuda.synchronize()
    return {
        name: 1e3
        * statistics.median(start.elapsed_time(stop) for start, stop in pairs)
        / len(calls[name])
        for name, pairs in events.items()
    }


def workload_of(case: Case) -> Workload:
    work = Workload(case, default_device())
    work.keywords["sm_scale"] = _SM_SCALE
    return work


def race(work: Workload, runners: dict[str, Callable[[Workload], Call]]) -> Figures:
    layers, device = layers_of(work), work.device
    calls: dict[Any, Any] = {name: [*map(run, layers)] for name, run in runners.items()}
    errors = {name: relative_error(calls[name][0](), work.expected) for name in calls}
    words = torch.randint(
        2**31, (len(layers), work.bytes_read() // 64 * 16), device=device, dtype=torch.int32
    )
    kernels = list(zip(*(readers(row, describe_device(device).sms) for row in words), strict=True))
    times = replay_microseconds(calls | dict(enumerate(kernels)))
    read = min(times[at] for at in range(len(kernels)))
    return {**{name: (times[name], errors[name]) for name in calls}, "Read": (read, None)}


def measure(case: Case, left_out: Sequence[str]) -> Figures:
    return race(workload_of(case), entrants(case, left_out))


if __name__ == "__main__":
    run_comparison(__doc__, SUITES, measure)
