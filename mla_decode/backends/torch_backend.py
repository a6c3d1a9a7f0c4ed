"""Attention in plain PyTorch, for any device. It reads the lengths, so on a GPU it waits."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..formats import VALUE_WIDTH, paged_views
from ..problem import Operands, Problem
from ..widen import widen_rows

_TOKENS_AT_ONCE = 4096  # over a whole group: 9 MiB in fp32
_GROUP_ROWS = 1024
_TASK_ROWS = 256


class _Task(NamedTuple):
    """Some of one sequence's query tokens."""

    q_count: int
    kv_len: int
    q_start: int
    origin: int  # the sequence's start in the cache or the indices, or its row in the table
    diagonal: int  # under a causal mask, query token t sees positions up to diagonal + t


def _spans(indptr: torch.Tensor, limit: int) -> list[tuple[int, int]]:
    bounds = indptr.clamp(0, limit).tolist()
    return [(start, max(stop - start, 0)) for start, stop in itertools.pairwise(bounds)]


def _tasks(problem: Problem, operands: Operands) -> Iterator[_Task]:
    shape = problem.shape
    if problem.options.addressing == "paged":
        keys = list(enumerate(operands.kv_extents.clamp(0, problem.capacity).tolist()))
    else:
        keys = _spans(operands.kv_extents, problem.capacity)
    if operands.qo_indptr is None:
        queries = [(b * shape.q_len, shape.q_len) for b in range(shape.batch)]
    else:
        queries = _spans(operands.qo_indptr, problem.q.shape[0])
    step = max(1, _TASK_ROWS // shape.heads)
    for (origin, kv_len), (q_start, q_len) in zip(keys, queries, strict=True):
        q_stop = q_start + q_len
        for first in range(q_start, q_stop if kv_len else 0, step):
            yield _Task(min(step, q_stop - first), kv_len, first, origin, kv_len - q_stop)


def _groups(problem: Problem, operands: Operands) -> Iterator[list[_Task]]:
    """Tasks of one query count and similar lengths, the longest first, to run as one batch."""
    tasks = sorted(_tasks(problem, operands), reverse=True)
    for q_count, alike in itertools.groupby(tasks, lambda task: task.q_count):
        for longest in alike:
            rows = q_count * problem.shape.heads
            size = min(_TOKENS_AT_ONCE // longest.kv_len, _GROUP_ROWS // rows)
            others = 0 if problem.options.batch_invariant else max(size - 1, 0)
            yield [longest, *itertools.islice(alike, others)]  # noqa: B031


def _gather(
    problem: Problem,
    operands: Operands,
    origins: torch.Tensor,
    positions: torch.Tensor,
    inside: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (tasks, positions, 576) keys in fp32, zero where absent, and which are present."""
    cache, indices = problem.cache, operands.indices
    if indices is None:
        slots = origins + positions
    elif problem.options.addressing == "indices":
        slots = indices[(origins + positions) * inside].long()
    else:
        pages = indices[origins, positions // cache.page_size].long().clamp(-1, cache.pages)
        slots = pages * cache.page_size + positions % cache.page_size
    present = inside & (slots >= 0) & (slots < cache.slots)
    slots = slots * present
    where = (slots // cache.page_size, slots % cache.page_size)
    data, scales = paged_views(cache, operands.kv, operands.kv_scale)
    if scales is not None and cache.kv_format == "mxfp4":
        scales = scales[where]
    keys = widen_rows(cache.kv_format, data[where], scales)
    return keys.masked_fill_(~present[..., None], 0), present


def _attend_group(
    problem: Problem, operands: Operands, group: list[_Task], sm_scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The group's query tokens, with their outputs and LSE."""
    device, heads = problem.q.device, problem.shape.heads
    _, lengths, q_starts, origins, diagonals = torch.tensor(group, device=device).T[..., None]
    tokens = q_starts + torch.arange(group[0].q_count, device=device)  # (tasks, q_count)
    last_seen = (diagonals + tokens).repeat_interleave(heads, 1)[..., None]  # (tasks, rows, 1)
    q = operands.q[tokens].flatten(1, 2).float() * sm_scale

    top = q.new_full(last_seen.shape, torch.finfo(torch.float32).min)
    total, sums = torch.zeros_like(top), torch.zeros_like(q[..., :VALUE_WIDTH])
    for positions in torch.arange(group[0].kv_len, device=device).split(_TOKENS_AT_ONCE):
        keys, present = _gather(problem, operands, origins, positions, positions < lengths)
        visible = present[:, None]
        if problem.options.causal:
            visible = visible & (positions <= last_seen)
        scores = (q @ keys.mT).masked_fill_(~visible, -torch.inf)
        new_top = top.maximum(scores.amax(2, keepdim=True))
        decay, weights = (top - new_top).exp(), scores.sub_(new_top).exp_()
        total = total * decay + weights.sum(2, keepdim=True)
        sums = sums * decay + weights @ keys[..., :VALUE_WIDTH]
        top = new_top
    out = sums / total.masked_fill(total == 0, 1)
    return tokens.flatten(), out.view(-1, heads, VALUE_WIDTH), (top + total.log()).view(-1, heads)


def attend_in_torch(
    problem: Problem,
    operands: Operands,
    sm_scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
        for group in _groups(problem, operands):
            tokens, group_out, group_lse = _attend_group(problem, operands, group, sm_scale)
            out[tokens] = group_out.to(out.dtype)
            if lse is not None:
                lse[tokens] = group_lse
