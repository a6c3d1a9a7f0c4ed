"""`scores`, and the way from its arguments to a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..api.writing import runs_in_triton
from ..core.device import describe_device
from ..core.graph_op import graph_op
from ..core.tensor_meta import meta_of, require_tensor
from ..formats.index import IndexCache
from ..kernels.indexer.pytorch import score_in_torch
from ..problem.addressing import BlockTable
from ..problem.overlap import may_share_memory, share_memory
from ..problem.scoring import (
    ScoreOperands,
    ScoreProblem,
    Spans,
    check_scored_indices,
    describe_scoring,
)
from .caches import index_parts, require_index_cache

_SPAN_NAMES = ScoreOperands(*ScoreOperands._fields)._replace(
    keys="cache data", scales="cache scales"
)
_TABLE_NAMES = _SPAN_NAMES._replace(table="block table", ends="lengths")


def gather_operands(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    addressing: BlockTable | Spans,
    out: torch.Tensor | None = None,
) -> ScoreOperands:
    table = starts = None
    if isinstance(addressing, BlockTable):
        table = require_tensor("block table", addressing.table)
        ends = require_tensor("lengths", addressing.lengths)
    elif isinstance(addressing, Spans):
        starts = require_tensor("starts", addressing.starts)
        ends = require_tensor("ends", addressing.ends)
    else:
        raise TypeError(
            f"addressing must be a BlockTable or Spans, not {type(addressing).__name__}"
        )
    q, weights = require_tensor("q", q), require_tensor("weights", weights)
    keys, out = require_index_cache(cache).data, None if out is None else require_tensor("out", out)
    return ScoreOperands(q, weights, keys, cache.scales, table, starts, ends, out)


def _names_of(operands: ScoreOperands) -> ScoreOperands:
    return _SPAN_NAMES if operands.table is None else _TABLE_NAMES


_describe = functools.lru_cache(maxsize=128)(describe_scoring)


def describe_operands(
    operands: ScoreOperands, layout: str | None, names: Sequence[str] = ()
) -> tuple[ScoreProblem, ScoreOperands]:
    """The problem, and the operands as kernels take them. `layout` is the `IndexCache`'s."""
    named = ScoreOperands._make(names) if names else _names_of(operands)
    kind, _, scale_rows, _ = index_parts(
        operands.keys, operands.scales, layout, named.keys, named.scales
    )
    operands = operands._replace(scales=scale_rows)
    metas = ScoreOperands._make(
        None if tensor is None else meta_of(name, tensor)
        for name, tensor in zip(named, operands, strict=True)
    )
    return _describe(kind, metas), operands


def scores_in_triton(device: torch.device, backend: str | None) -> bool:
    if 0 < describe_device(device).capability < 80:
        if backend == "triton":
            raise ValueError("backend 'triton' cannot run this call: it needs sm_80 or later")
        backend = "torch" if backend is None else backend
    return runs_in_triton(device, backend)


@functools.lru_cache(maxsize=128)
def _prepare(problem: ScoreProblem, by_slot: bool, in_triton: bool) -> Callable[..., None]:
    if not in_triton:
        return functools.partial(score_in_torch, problem, by_slot)
    from ..kernels.indexer.launch import ScoreLaunch

    return ScoreLaunch(problem, by_slot)


def _refuse_overlap(operands: ScoreOperands) -> None:
    for name, tensor in zip(_names_of(operands)[:-1], operands, strict=False):
        near = tensor is not None and may_share_memory(operands.out, tensor)
        if near and share_memory(operands.out, tensor):
            raise ValueError(f"out must not share memory with {name}")


def _score(
    given: ScoreOperands,
    layout: str | None,
    clean: bool,
    by_slot: bool,
    check_indices: bool,
    backend: str | None,
    *names: str,
) -> torch.Tensor:
    problem, operands = describe_operands(given, layout, names)
    in_triton = scores_in_triton(problem.device, backend)
    if (out := operands.out) is None:
        out = operands.weights.new_empty((len(operands.q), problem.width), dtype=torch.float32)
    else:
        _refuse_overlap(operands)
    if check_indices:
        check_scored_indices(problem, operands, by_slot)
    if clean or not problem.pages:
        out.detach().fill_(-torch.inf)
    if problem.q_len and problem.pages and problem.capacity and problem.width:
        with torch.cuda.device(out.get_device()):
            _prepare(problem, by_slot, in_triton)(operands._replace(out=out))
    return out


def _score_into(written: list[torch.Tensor], *values: Any) -> None:
    inputs = len(ScoreOperands._fields) - 1
    _score(ScoreOperands._make([*values[:inputs], written[0]]), *values[inputs:])


_score_op = graph_op("index_scores", _score_into)


def empty_scores(operands: ScoreOperands, dtype: torch.dtype) -> torch.Tensor:
    """An output of the default width. If a shape is wrong, the op will say so when it runs."""
    keys, table = operands.keys, operands.table
    page_size = keys.shape[1] if keys.dim() > 2 else 1
    pages = sum(keys.shape[:1] if table is None else table.shape[1:2])
    return operands.weights.new_empty((sum(operands.q.shape[:1]), pages * page_size), dtype=dtype)


def submit_scores(
    operands: ScoreOperands,
    layout: str | None,
    clean: bool,
    by_slot: bool = False,
    check_indices: bool = False,
    backend: str | None = None,
    names: Sequence[str] = (),
) -> torch.Tensor:
    """With `by_slot`, a key's column is its slot, and not its place in a span.

    `names` are what errors call the operands, if the caller's differ from those of `scores`.
    """
    options = layout, bool(clean), by_slot, bool(check_indices), backend
    if not torch.compiler.is_compiling():
        return _score(operands, *options, *names)
    out = empty_scores(operands, torch.float32) if operands.out is None else operands.out
    _score_op([out], *operands[:-1], *options, *names)
    return out


def scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    addressing: BlockTable | Spans,
    *,
    out: torch.Tensor | None = None,
    clean: bool = True,
    check_indices: bool = False,
    backend: str | None = None,
) -> torch.Tensor:
    """`scale[t] * sum over h of weights[r, h] * max(0, q[r, h] . key[t])`, for query token r.

    Args:
        q: (total_q, heads, 128) in the keys' dtype. Fp8 keys take either fp8, bf16 or fp16.
        weights: (total_q, heads) fp32, bf16 or fp16, which hold any scale of q and of the model.
        cache: the keys.
        addressing: a `BlockTable`, whose sequences share `q` equally, or `Spans`. Under (batch,)
            lengths, query token i of n sees the first `length - n + i + 1` keys. Lengths of
            (batch, n) give each token's own count.
        out: a (total_q, columns) fp32 tensor to hold the result, apart from the inputs in memory.
            Keys beyond its columns are not scored.
        clean: whether the columns that a token does not see are set to -inf, which takes one more
            launch. Otherwise they may hold anything.
        check_indices: wait for the GPU, and report a length, span or page that is out of range.
            Otherwise extents are clamped, and the keys of a page outside the cache score -inf.
        backend: "triton", the default on a GPU, or "torch".

    Returns:
        (total_q, columns) fp32 scores. Column c is key c of the token's sequence or span. By
        default there is a column for each token that a row of the table spans, or for each slot.
    """
    operands = gather_operands(q, weights, cache, addressing, out)
    return submit_scores(
        operands, cache.layout, clean, check_indices=check_indices, backend=backend
    )
