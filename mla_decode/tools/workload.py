"""Random calls for `bench` and `tune`, each with its float64 answer."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..api.conversions import quantize_fp8, quantize_mxfp4, quantize_packed
from ..api.decoding import decode, flatten_call
from ..core.device import describe_device
from ..core.tensor_meta import MOST_ITEMS
from ..formats.catalog import Cache, format_named
from ..formats.packed import layout_and_dtype
from ..formats.plain import FP8_NAMES, DenseCache
from ..leaderboard.entry import custom_kernel
from ..leaderboard.inputs import BENCHMARK_SHAPES, task_config
from ..leaderboard.task import TASK_FORMATS, TaskInput
from ..problem.addressing import Addressing, BlockTable, Contiguous, ExtraCache, TokenIndices, TopK
from ..problem.describe import Problem, describe_call
from ..reference import reference_decode, relative_error

EXACT_LIMIT = 5e-3  # on every kind of scores
INEXACT_LIMIT = 5e-2  # for Q and weights in fp8, and on flat scores alone
# Unit-normal values; the same with Q times 8; and a first token of value 0, 8 ahead of the rest.
SCORE_KINDS = "flat", "peaked", "sink"


class Case(NamedTuple):
    batch: int
    kv_len: int
    kv_format: str = "fp8"
    heads: int = 16
    q_len: int = 1
    addressing: str = "contiguous"
    page_size: int = 64
    ragged: bool = False  # lengths are log-normal about kv_len
    key_width: int | None = None
    topk: int = 2048
    extra_format: str | None = None
    extra_topk: int = 512
    sink: bool = False
    table_width: int | None = None  # of a block table; by default just enough

    @property
    def is_task(self) -> bool:
        plain = self.addressing == "contiguous" and not (self.ragged or self.sink)
        return plain and self.kv_format in TASK_FORMATS and self.key_width in (None, 576)

    @property
    def label(self) -> str:
        """Such as "4x1024, fp8, 16 heads, contiguous"."""
        paging = f"{self.addressing}, page size {self.page_size}"
        addressing = {"paged": paging, "topk": f"top {self.topk}"}.get(self.addressing)
        parts = [
            f"{self.batch}x{self.kv_len}{' ragged' * self.ragged}",
            self.kv_format + (f" of width {self.key_width}" if self.key_width else ""),
            f"{self.heads} heads" + (f" x {self.q_len} tokens" if self.q_len > 1 else ""),
            addressing or self.addressing,
            f"top {self.extra_topk} of {self.extra_format}" if self.extra_format else "",
            "sink" * self.sink,
        ]
        return ", ".join(filter(None, parts))


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def default_shapes(
    device: torch.device, shapes: list[tuple[int, int]] = BENCHMARK_SHAPES
) -> list[tuple[int, int]]:
    if device.type == "cuda":
        return shapes
    progress("No GPU: running only the shapes that a CPU finishes within a minute.")
    return [(batch, kv_len) for batch, kv_len in shapes if batch * kv_len <= 2**15]


def check_size(case: Case, device: torch.device) -> None:
    """Before anything is allocated: a CPU that runs out of memory gives no error."""
    tokens, rows = case.batch * case.kv_len, case.batch * case.q_len * case.heads
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[1]
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needed = 2000 * tokens + 10_000 * (case.kv_len + rows)  # values, cache and reference
    if max(tokens, rows) > MOST_ITEMS or needed > memory:
        raise ValueError(
            f"shape {case.batch}x{case.kv_len} needs about {needed / 1e9:,.0f} GB, "
            f"but {device} has {memory / 1e9:,.0f}"
        )


def make_cache(values: torch.Tensor, kv_format: str) -> Cache:
    cache_format = format_named(kv_format)
    if cache_format.kind == "dense":
        return DenseCache(values.to(cache_format.dtypes[0]))
    if cache_format.kind == "e4m3":
        return quantize_fp8(values, dtype=cache_format.dtypes[0])
    if cache_format.kind == "mxfp4":
        return quantize_mxfp4(values, padded=True)
    layout, dtype = layout_and_dtype(cache_format)
    return quantize_packed(values, layout, dtype=dtype)


class Workload:
    """`q`, `cache`, `addressing` and `keywords` are the arguments of `decode`."""

    def __init__(self, case: Case, device: torch.device, scores: str = "flat") -> None:
        own_fp8 = FP8_NAMES[describe_device(device).fp8_dtype]
        self.format = own_fp8 if case.kv_format == "fp8" else case.kv_format
        self.case, self.device = case, device
        self._generator = torch.Generator(device).manual_seed(0)
        self.width = format_named(self.format, case.key_width).key_width
        self.lengths = self._draw_lengths()
        dtype = torch.float16 if self.format == "fp16" else torch.bfloat16
        self.q = self._normal(case.batch * case.q_len, case.heads).to(dtype)
        self.keywords: dict[str, Any] = {"sm_scale": self.width**-0.5}
        if scores == "peaked":
            self.q *= 8
        if scores == "sink":
            self.q[..., -32:] = 2
        self.addressing: Any
        self.tables: list[torch.Tensor] = []  # under top-k, the pages of each cache's sequences
        self.cache, self.addressing = self._lay_out(self.format, case.topk, scores == "sink")
        if case.extra_format is not None:
            if case.addressing != "topk":
                raise ValueError("an extra cache needs top-k addressing")
            format_named(case.extra_format, self.width)  # says so if it has another width
            self.keywords["extra"] = ExtraCache(*self._lay_out(case.extra_format, case.extra_topk))
        if case.sink:
            self.keywords["sink"] = self._normal(case.heads)[:, 0].float().contiguous()
        if case.is_task:
            self.keywords["qo_indptr"] = (
                torch.arange(case.batch + 1, device=device).int() * case.q_len
            )

    def _normal(self, *shape: int, width: int | None = None) -> torch.Tensor:
        options = {"dtype": torch.bfloat16, "device": self.device, "generator": self._generator}
        return torch.randn((*shape, width or self.width), **options)  # type: ignore[call-overload]

    def _draw_lengths(self) -> torch.Tensor:
        spread = torch.randn(self.case.batch, generator=torch.Generator().manual_seed(0))
        shares = (spread * 0.7 * self.case.ragged).double().exp()
        lengths = (shares / shares.mean() * self.case.kv_len).round()
        return lengths.clamp(min=1).int().to(self.device)

    def _lay_out(self, kv_format: str, topk: int, with_sink: bool = False) -> tuple[Cache, Any]:
        case, lengths = self.case, self.lengths
        page_size = 1 if case.addressing in ("contiguous", "indices") else case.page_size
        counts = (lengths + page_size - 1) // page_size
        indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        values = self._normal(int(indptr[-1]), page_size)
        pages = torch.arange(len(values), device=self.device).int()
        if case.addressing != "contiguous":
            pages = torch.randperm(len(values), device=self.device, generator=self._generator).int()
        if with_sink:
            sink = values.new_zeros(self.width)
            sink[-32:] = 8 / (64 * self.keywords["sm_scale"])
            values[pages[indptr[:-1]], 0] = sink

        addressing: Addressing = Contiguous(indptr)
        if case.addressing == "indices":
            addressing = TokenIndices(indptr, pages)
        elif case.addressing != "contiguous":
            if (width := case.table_width or int(counts.max())) < counts.max():
                raise ValueError(
                    f"the table's width is {width}, but a sequence has {counts.max()} pages"
                )
            columns = torch.arange(width, device=self.device)
            table = pages[(indptr[:-1, None] + columns).clamp(max=len(pages) - 1)]
            addressing = BlockTable(table.where(columns < counts[:, None], 0), lengths)
            if case.addressing == "topk":
                self.tables.append(table)
                addressing = self._select(table, topk)
        return make_cache(values, kv_format), addressing

    def _select(self, table: torch.Tensor, topk: int) -> TopK:
        """Each query token takes its sequence's first token, and others at random."""
        case, lengths = self.case, self.lengths[:, None, None]
        shape = case.batch, case.q_len, max(int(lengths.max()), topk)
        ranks = torch.rand(shape, device=self.device, generator=self._generator)
        ranks[..., 0] = 2
        positions = (ranks - 3 * (torch.arange(shape[2], device=self.device) >= lengths)).topk(
            topk
        )[1]
        pages = table.gather(1, (positions % lengths).flatten(1) // case.page_size).view_as(
            positions
        )
        return TopK(
            (pages * case.page_size + positions % case.page_size)
            .where(positions < lengths, -1)
            .int()
        )

    @functools.cached_property
    def task_input(self) -> TaskInput:
        case, held = self.case, tuple(vars(self.cache).values())[:2]
        assert isinstance(self.addressing, Contiguous)
        config = task_config(case.batch, case.heads, case.q_len, case.kv_len)
        kv_data = {case.kv_format: held if held[1:] else held[0]}
        return self.q, kv_data, self.keywords["qo_indptr"], self.addressing.kv_indptr, config

    def call(self, **settings: Any) -> Callable[[], torch.Tensor]:
        """The task's own calls go through its entry point. `settings` are `backend` and `table`."""
        if self.case.is_task:
            return functools.partial(custom_kernel, self.task_input, **settings)
        return functools.partial(
            decode, self.q, self.cache, self.addressing, **self.keywords, **settings
        )

    def problem(self, backend: str | None = None) -> Problem:
        arguments = self.q, self.cache, self.addressing
        operands, options, factors = flatten_call(*arguments, backend=backend, **self.keywords)
        if self.case.is_task:
            options = options._replace(equal_length=self.case.kv_len, prefer_aiter=True)
        return describe_call(operands, options, factors)

    @functools.cached_property
    def expected(self) -> torch.Tensor:
        return reference_decode(self.q, self.cache, self.addressing, **self.keywords)[0]

    def error(self, **settings: Any) -> float:
        return relative_error(self.call(**settings)(), self.expected)

    def bytes_read(self) -> int:
        """Of the caches. Under top-k, each query token reads its own selection."""
        size = format_named(self.format, self.width).token_bytes
        if not isinstance(self.addressing, TopK):
            return size * int(self.lengths.sum())
        total = size * int((self.addressing.indices >= 0).sum())
        if (name := self.case.extra_format) is not None:
            chosen = self.keywords["extra"].addressing.indices >= 0
            total += format_named(name, self.width).token_bytes * int(chosen.sum())
        return total


def within_limits(errors: dict[str, float], exact: bool) -> bool:
    if exact:
        return all(error <= EXACT_LIMIT for error in errors.values())
    return errors["flat"] <= INEXACT_LIMIT
