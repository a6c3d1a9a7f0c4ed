"""A call for the indexer's scores: its tensors, its checks, and the description that they leave."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core.tensor_meta import (
    INDEX_DTYPES,
    MOST_ITEMS,
    TensorMeta,
    require_meta,
    rows_overlap,
    shape_error,
)
from ..formats.encoding import VALUE_DTYPES
from ..formats.index import INDEX_WIDTH
from ..formats.layout import CacheLayout, describe_cache, without_pages
from ..formats.plain import FP8_NAMES
from .describe import row_strides
from .index_check import check_range, refuse_first

MOST_SCORED_TOKENS = 2**22  # of q. The kernel's grid has a row for every 128.


@dataclass(frozen=True, eq=False)
class Spans:
    """Query token r sees slots `starts[r]` up to `ends[r]`. Both are (total_q,)."""

    starts: torch.Tensor
    ends: torch.Tensor


class ScoreOperands(NamedTuple):
    """The tensors. The same record also carries their metadata, their dtypes or their addresses."""

    q: Any
    weights: Any
    keys: Any
    scales: Any
    table: Any  # with a block table, `ends` are its lengths and there are no `starts`
    starts: Any
    ends: Any
    out: Any


class ScoreProblem(NamedTuple):
    """A query token sees some *positions* of its sequence. Without a table those are slots."""

    device: torch.device
    dtypes: ScoreOperands
    layout: CacheLayout
    pages: int
    sequences: int  # 1 without a table
    q_len: int  # query tokens in each
    heads: int
    q_aligned: bool  # whether every row starts on a multiple of 16 bytes
    q_strides: tuple[int, int]  # from token to token and from head to head
    weight_stride: int
    table_stride: int
    end_strides: tuple[int, int]  # from sequence to sequence and from token to token
    causal: bool  # whether a sequence has one end, which is that of its last query token
    capacity: int  # the most positions that a sequence can have
    width: int  # columns of the output
    out_stride: int


def _check_queries(q: TensorMeta, weights: TensorMeta, layout: CacheLayout) -> None:
    key_dtype = layout.format.dtypes[0]
    any_q = *FP8_NAMES, torch.bfloat16, torch.float16
    require_meta(q, any_q if key_dtype in FP8_NAMES else (key_dtype,), q.device)
    if len(q.shape) != 3 or q.shape[1] == 0 or q.shape[2] != INDEX_WIDTH:
        raise shape_error(q, f"(total_q, heads, {INDEX_WIDTH})")
    if q.shape[0] > MOST_SCORED_TOKENS:
        raise ValueError(f"q has {q.shape[0]} tokens, over the limit of {MOST_SCORED_TOKENS}")
    require_meta(weights, VALUE_DTYPES, q.device)
    if weights.shape != q.shape[:2]:
        raise shape_error(weights, f"{tuple(q.shape[:2])}, one for each of q's tokens and heads")


def _check_table(table: TensorMeta, lengths: TensorMeta, q: TensorMeta) -> tuple[int, int]:
    """The sequences, and the query tokens in each."""
    require_meta(table, INDEX_DTYPES, q.device)
    if len(table.shape) != 2:
        raise shape_error(table, "(batch, pages per sequence)")
    batch, total_q = table.shape[0], q.shape[0]
    if total_q % batch if batch else total_q:
        raise ValueError(
            f"q has {total_q} tokens, which the {batch} rows of {table.name} cannot share equally"
        )
    q_len = total_q // (batch or 1)
    require_meta(lengths._replace(shape=()), INDEX_DTYPES, q.device)  # any strides will do
    if lengths.shape not in ((batch,), (batch, q_len)) and (batch or lengths.shape[:1] != (0,)):
        raise shape_error(lengths, f"({batch},) or ({batch}, {q_len})")
    return batch, q_len


def _check_out(out: TensorMeta, q: TensorMeta) -> None:
    require_meta(out, (torch.float32,), q.device)
    if len(out.shape) != 2 or out.shape[0] != q.shape[0]:
        raise shape_error(out, f"({q.shape[0]}, columns)")
    if rows_overlap((out.shape[0], 1), (out.strides[0], 0), out.shape[1]):
        raise ValueError(f"out has strides {out.strides}, so its rows overlap")


def describe_scoring(kind: str, metas: ScoreOperands) -> ScoreProblem:
    """Without `out`, the output has a column for every position that a sequence can have."""
    q, table, ends, out = metas.q, metas.table, metas.ends, metas.out
    layout, slots = describe_cache(kind, metas.keys, metas.scales, False, q.device)
    _check_queries(q, metas.weights, layout)
    if table is None:
        for bound in metas.starts, ends:
            require_meta(bound, INDEX_DTYPES, q.device)
            if bound.shape != q.shape[:1]:
                raise shape_error(bound, f"({q.shape[0]},), one for each of q's tokens")
        layout, capacity = without_pages(layout), slots
        sequences, q_len, end_strides = 1, q.shape[0], (0, 1)
    else:
        sequences, q_len = _check_table(table, ends, q)
        end_strides = ends.strides[0], ends.strides[1] if len(ends.shape) > 1 else 0
        if (capacity := table.shape[1] * layout.page_size) > MOST_ITEMS:
            raise ValueError(f"{table.name} spans {capacity} tokens; the limit is {MOST_ITEMS}")
    if out is not None:
        _check_out(out, q)
    q_strides, q_aligned = row_strides(q)
    return ScoreProblem(
        device=q.device,
        dtypes=ScoreOperands._make(meta and meta.dtype for meta in metas),
        layout=layout,
        pages=slots // layout.page_size,
        sequences=sequences,
        q_len=q_len,
        heads=q.shape[1],
        q_aligned=q_aligned,
        q_strides=q_strides,
        weight_stride=metas.weights.strides[0],
        table_stride=0 if table is None else table.strides[0],
        end_strides=end_strides,
        causal=table is not None and len(ends.shape) == 1,
        capacity=capacity,
        width=capacity if out is None else min(out.shape[1], MOST_ITEMS),
        out_stride=capacity if out is None else out.strides[0],
    )


def check_scored_indices(problem: ScoreProblem, operands: ScoreOperands, by_slot: bool) -> None:
    """It reads them, so it waits for the GPU. `by_slot` says that a key's column is its slot."""
    table, starts, ends = operands.table, operands.starts, operands.ends
    beyond = f"which takes more than the output's {problem.width} columns"
    if table is None:
        check_range("starts", starts, problem.capacity, "slots of the cache")
        check_range("ends", ends, problem.capacity, "slots of the cache")
        refuse_first("ends", ends, (ends if by_slot else ends - starts) > problem.width, beyond)
    elif ends.numel():
        check_range("lengths", ends, problem.capacity, "tokens that a row of the table spans")
        refuse_first("lengths", ends, ends > problem.width, beyond)
        firsts = torch.arange(0, problem.capacity, problem.layout.page_size, device=table.device)
        read = firsts < ends.reshape(len(table), -1).amax(1, keepdim=True)
        wrong = read & ((table < 0) | (table >= problem.pages))
        refuse_first("block table", table, wrong, f"outside the cache's {problem.pages} pages")
