"""What else an engine meets: uneven batches, long contexts, padding, host time and memory."""

import functools
import random
import statistics
import timeit
from collections.abc import Callable, Iterable

import torch

from mla_decode import BlockTable, TokenIndices, custom_kernel, decode, generate_input, write_cache
from mla_decode.core.device import default_device
from mla_decode.leaderboard.inputs import BENCHMARK_SHAPES
from mla_decode.leaderboard.task import TASK_FORMATS, TaskInput
from mla_decode.tools.timing import microseconds
from mla_decode.tools.workload import Case, Workload

from .graph import layers_of, replay_microseconds
from .report import mebibytes_beyond_results


def _time(data: TaskInput) -> float:
    return microseconds(lambda: custom_kernel(data), data[0].device)


def _padding(kv_format: str) -> Iterable[tuple[str, str]]:
    """In a graph. The empty sequences have rows of q, so their output must be cleared."""
    work = Workload(Case(4, 4096, kv_format, addressing="paged"), default_device())
    layers, calls = layers_of(work), {}
    for batch in 4, 256, 1024:
        pad = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, batch - 4))
        q = pad(work.q.flatten(1)).view(batch, 16, -1)
        pages = BlockTable(pad(work.addressing.table), pad(work.lengths[:, None])[:, 0])
        calls[batch] = [
            functools.partial(decode, q, layer.cache, pages, **work.keywords) for layer in layers
        ]
    for batch, time in (times := replay_microseconds(calls)).items():  # type: ignore[arg-type]
        yield f"4 x 4,096 in a batch of {batch}: µs (over 4)", f"{time:.1f} ({time / times[4]:.2f})"


def _uneven(kv_format: str) -> Iterable[tuple[str, str]]:
    draw = random.Random(0)
    for name, lengths in {
        "One of 128k among 63 of 1k": [2**10] * 20 + [2**17] + [2**10] * 43,
        "64 uniform in 1..16k": [draw.randint(1, 2**14) for _ in range(64)],
    }.items():
        uneven, even = (
            _time(generate_input(64, 1, kv_len, formats=[kv_format]))
            for kv_len in (lengths, sum(lengths) // 64)
        )
        yield f"{name}: µs (over equal lengths)", f"{uneven:.1f} ({uneven / even:.2f})"


def _long(kv_format: str) -> Iterable[tuple[str, str]]:
    for batch, kv_len in (32, 8192), (32, 81920), (1, 2**20):
        time = _time(generate_input(batch, 1, kv_len, formats=[kv_format]))
        each = time * 1e3 / (batch * kv_len)
        yield f"{batch} x {kv_len:,} tokens: µs (ns per token)", f"{time:.0f} ({each:.3f})"


def _host_microseconds(call: Callable[[], object]) -> str:
    call()
    times = timeit.repeat(call, setup=torch.cuda.synchronize, number=100, repeat=20)
    return f"{statistics.median(times) * 1e4:.1f}"


def _overheads(kv_format: str) -> Iterable[tuple[str, str]]:
    task, paged, listed = (
        Workload(Case(4, 1024, kv_format, addressing=addressing), default_device())
        for addressing in ("contiguous", "paged", "indices")
    )
    indptr, indices = vars(listed.addressing).values()
    growing = iter([TokenIndices(indptr, indices[:count]) for count in range(2000, 4096)])
    calls: dict[str, Callable[[], object]] = {
        "a warm `custom_kernel`": task.call(),
        "a warm `decode`": paged.call(),
        "`decode` on a new shape": lambda: decode(
            listed.q, listed.cache, next(growing), sm_scale=1.0
        ),
        "`write_cache`": functools.partial(write_cache, paged.cache, paged.q[:, 0], indices[:4]),
    }
    for name, call in calls.items():
        yield f"Host time of {name}, µs", _host_microseconds(call)
    inputs = (generate_input(b, 1, kv_len, formats=[kv_format]) for b, kv_len in BENCHMARK_SHAPES)
    extra = max(mebibytes_beyond_results(functools.partial(custom_kernel, data)) for data in inputs)
    yield "Most memory beyond the output, MiB", f"{extra:.1f}"


def main() -> None:
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(TASK_FORMATS)} |\n|---|---|---|---|")
    for measure in _padding, _uneven, _long, _overheads:
        for row in zip(*(list(measure(kv_format)) for kv_format in TASK_FORMATS), strict=True):
            print(f"| {row[0][0]} | {' | '.join(figure for _, figure in row)} |", flush=True)


if __name__ == "__main__":
    main()
