"""What an engine meets: pages, uneven batches, long contexts, host time and memory."""

import functools
import random
import statistics
import timeit
from collections.abc import Callable, Iterable

import torch

from mla_decode import (
    BlockTable,
    DenseCache,
    Fp8Cache,
    Mxfp4Cache,
    TokenIndices,
    custom_kernel,
    decode,
    generate_input,
)
from mla_decode.formats import Cache
from mla_decode.inputs import BENCHMARK_SHAPES
from mla_decode.leaderboard import TASK_FORMATS, TaskInput
from mla_decode.reference import relative_error
from mla_decode.tools.timing import microseconds

from .paging import into_pages


def _time(data: TaskInput) -> float:
    return microseconds(lambda: custom_kernel(data), data[0].device)


def _paged_call(data: TaskInput, kv_format: str, page_size: int) -> Callable[[], torch.Tensor]:
    """The same attention over shuffled pages. Single tokens are addressed as TokenIndices."""
    q, kv_data, qo_indptr, kv_indptr, config = data
    kv, scale = (kv_data["bf16"], None) if kv_format == "bf16" else kv_data[kv_format]
    pages, table = into_pages(kv, kv_indptr, page_size, shuffled=True)
    cache: Cache
    if scale is None:
        cache = DenseCache(pages)
    elif kv_format == "fp8":
        cache = Fp8Cache(pages, scale)
    else:
        cache = Mxfp4Cache(pages, into_pages(scale[:, None], kv_indptr, page_size, True)[0])
    where: BlockTable | TokenIndices = table
    if page_size == 1:
        where = TokenIndices(kv_indptr, table.table.flatten())
    call = functools.partial(
        decode, q, cache, where, sm_scale=config["sm_scale"], qo_indptr=qo_indptr
    )
    if not relative_error(call(), custom_kernel(data).double()) < 5e-3:
        raise RuntimeError(f"pages of {page_size} changed the result")
    return call


def _paging(kv_format: str) -> Iterable[tuple[str, str]]:
    ratios: dict[int, list[float]] = {64: [], 1: []}
    for batch, kv_len in BENCHMARK_SHAPES:
        data = generate_input(batch, 1, kv_len, formats=[kv_format])
        contiguous = _time(data)
        for page_size, found in ratios.items():
            call = _paged_call(data, kv_format, page_size)
            found.append(microseconds(call, data[0].device) / contiguous)
    for name, found in zip(("pages of 64", "single tokens"), ratios.values(), strict=True):
        figures = f"{statistics.geometric_mean(found):.3f} ({max(found):.3f})"
        yield f"Shuffled {name} over contiguous: geomean (worst)", figures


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
    for batch, kv_len in (32, 8192), (32, 32768), (32, 81920), (1, 2**20):
        time = _time(generate_input(batch, 1, kv_len, formats=[kv_format]))
        each = time * 1e3 / (batch * kv_len)
        yield f"{batch} x {kv_len:,} tokens: µs (ns per token)", f"{time:.0f} ({each:.3f})"


def _overheads(kv_format: str) -> Iterable[tuple[str, str]]:
    data = generate_input(4, 1, 1024, formats=[kv_format])
    calls = {
        "custom_kernel": lambda: custom_kernel(data),
        "decode": _paged_call(data, kv_format, 64),
    }
    for name, call in calls.items():
        times = timeit.repeat(call, setup=torch.cuda.synchronize, number=100, repeat=20)
        yield f"Host time of a warm `{name}`, µs", f"{statistics.median(times) * 1e4:.1f}"
    extra = 0
    for batch, kv_len in BENCHMARK_SHAPES:
        data = generate_input(batch, 1, kv_len, formats=[kv_format])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output_size = custom_kernel(data).nbytes
        extra = max(extra, torch.cuda.max_memory_allocated() - before - output_size)
    yield "Most memory beyond the output, MiB", f"{extra / 2**20:.1f}"


def main() -> None:
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(TASK_FORMATS)} |\n|---|---|---|---|")
    for measure in _paging, _uneven, _long, _overheads:
        for row in zip(*(list(measure(kv_format)) for kv_format in TASK_FORMATS), strict=True):
            print(f"| {row[0][0]} | {' | '.join(figure for _, figure in row)} |", flush=True)


if __name__ == "__main__":
    main()
