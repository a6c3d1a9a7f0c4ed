"""Online softmax over groups of similar sequences, a bounded number of tokens at a time."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...formats.decoding import decode_rows
from ...formats.layout import CacheLayout, byte_views
from ...problem.call import Factors, Operands
from ...problem.describe import Problem, SourceSizes
from ...problem.index_check import count_dealt

_TOKENS_AT_ONCE = 4096  # over a whole group: 9 MiB in fp32
_GROUP_ROWS = 1024
_TASK_ROWS = 256


class _Task(NamedTuple):
    """Some of one sequence's query tokens."""

    q_count: int
    kv_len: int
    q_start: int
    sequence: int


class _Keys:
    """A cache and its addressing."""

    def __init__(self, addressing: str, layout: CacheLayout, sizes: SourceSizes, *parts: Any):
        data, scale, factor, extents, self._indices = parts
        self._addressing, self._layout, self._slots = addressing, layout, sizes.slots
        self._views = byte_views(layout, data, scale)
        self._scale = factor if scale is None else scale
        if addressing == "topk":
            if extents is None:
                extents = self._indices.new_full(self._indices.shape[:1], sizes.capacity)
            self._indices = self._indices.flatten(0, -2)
            extents = extents.repeat_interleave(sizes.entry_tokens)
        self.lengths = self._origins = extents.clamp(0, sizes.capacity).long()
        if addressing in ("contiguous", "indices"):
            self.lengths = self._origins.diff().clamp_(min=0)

    def gather(self, sequences: torch.Tensor, positions: torch.Tensor) -> tuple[Any, Any]:
        """The (tasks, positions, width) keys in fp32, zero where absent, and which are present."""
        page_size, inside = self._layout.page_size, positions < self.lengths[sequences]
        if self._addressing == "contiguous":
            slots = self._origins[sequences] + positions
        elif self._addressing == "indices":
            slots = self._indices[(self._origins[sequences] + positions) * inside].long()
        else:
            each = page_size if self._addressing == "paged" else 1
            entries = self._indices[sequences, positions // each].long().clamp(-1, self._slots)
            slots = entries * each + positions % each
        present = inside & (slots >= 0) & (slots < self._slots)
        where = slots * present // page_size, slots * present % page_size
        rows, scale_rows = (None if view is None else view[where] for view in self._views)
        assert rows is not None
        keys = decode_rows(self._layout.format, rows, scale_rows, self._scale)
        return keys.masked_fill_(~present[..., None], 0), present


class TorchLaunch:
    binaries = ()

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def _query_bounds(self, qo_indptr: torch.Tensor | None) -> list[int]:
        shape = self._problem.shape
        if qo_indptr is None:
            return [sequence * shape.q_len for sequence in range(shape.batch + 1)]
        live = int((qo_indptr[1:] >= qo_indptr[:-1]).cumprod(0).sum())  # up to where it first falls
        return qo_indptr[: live + 1].clamp(0, self._problem.total_q).tolist()

    def _count_visible(self, operands: Operands, bounds: list[int], lengths: Any) -> torch.Tensor:
        """For each query token, how many of its sequence's first positions it sees."""
        variant = self._problem.variant
        stops = torch.tensor(bounds[1:], device=lengths.device)
        tokens = torch.arange(self._problem.total_q, device=lengths.device)
        sequences = torch.searchsorted(stops, tokens, right=True).clamp_(max=len(stops) - 1)
        later = (stops[sequences] - 1 - tokens) * variant.causal
        if variant.shard is not None:
            dealt = count_dealt(operands.total_lengths[sequences].long() - later, *variant.shard)
            return dealt.minimum(lengths[sequences])
        return lengths[sequences] - later

    def _groups(self, bounds: list[int], visible: list[int]) -> Iterator[list[_Task]]:
        """Tasks of one query count and similar lengths, the longest first, to run as one batch.

        For batch invariance each query token runs alone, on exactly the keys that it sees.
        """
        heads, alone = self._problem.shape.heads, self._problem.variant.batch_invariant
        step, tasks = 1 if alone else max(1, _TASK_ROWS // heads), []
        for sequence, (start, stop) in enumerate(itertools.pairwise(bounds)):
            for first in range(start, stop, step):
                count = min(step, stop - first)
                if (kv_len := visible[first + count - 1]) > 0:
                    tasks.append(_Task(count, kv_len, first, sequence))
        for count, alike in itertools.groupby(sorted(tasks, reverse=True), lambda t: t.q_count):
            for longest in alike:
                size = min(_TOKENS_AT_ONCE // longest.kv_len, _GROUP_ROWS // (count * heads))
                yield [longest, *itertools.islice(alike, 0 if alone else max(size - 1, 0))]  # noqa: B031

    def _attend(
        self, q: torch.Tensor, caches: list[_Keys], sequences: Any, visible: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The output, LSE and largest score of each row of `q`, which is (tasks, rows, width).

        `visible` is (tasks, rows, 1).
        """
        width = self._problem.variant.kv.format.value_width
        row_max = q.new_full(visible.shape, torch.finfo(torch.float32).min)
        row_sum, acc = torch.zeros_like(row_max), torch.zeros_like(q[..., :width])
        for cache in caches:
            longest = int(cache.lengths[sequences].max().minimum(visible.max()))
            for first in range(0, longest, _TOKENS_AT_ONCE):
                positions = torch.arange(
                    first, min(first + _TOKENS_AT_ONCE, longest), device=q.device
                )
                keys, present = cache.gather(sequences, positions)
                seen = present[:, None] & (positions < visible)
                scores = (q @ keys.mT).masked_fill_(~seen, -torch.inf)
                new_max = row_max.maximum(scores.amax(2, keepdim=True))
                rescale, weights = (row_max - new_max).exp(), scores.sub_(new_max).exp_()
                row_sum = row_sum * rescale + weights.sum(2, keepdim=True)
                acc, row_max = acc * rescale + weights @ keys[..., :width], new_max
        empty = row_sum == 0
        values = acc / row_sum.masked_fill(empty, 1)
        return values, row_max + row_sum.log(), row_max.masked_fill(empty, -torch.inf)

    def __call__(self, operands: Operands, factors: Factors, out: torch.Tensor, lse: Any) -> None:
        problem, variant = self._problem, self._problem.variant
        parts = operands.kv, operands.kv_scale, factors.kv, operands.kv_extents, operands.kv_indices
        caches = (
            [_Keys(variant.addressing, variant.kv, problem.kv, *parts)] if problem.kv.slots else []
        )
        if problem.extra is not None and problem.extra.slots:
            assert variant.extra is not None
            parts = operands.extra, operands.extra_scale, factors.extra
            where = operands.extra_extents, operands.extra_indices
            caches.append(_Keys("topk", variant.extra, problem.extra, *parts, *where))
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            out.zero_()
            for statistic in lse, operands.max_scores:
                if statistic is not None:
                    statistic.fill_(-torch.inf)
            if len(bounds := self._query_bounds(operands.qo_indptr)) == 1:
                return
            visible = self._count_visible(operands, bounds, sum(c.lengths for c in caches))
            for group in self._groups(bounds, visible.tolist()):
                _, _, starts, sequences = torch.tensor(group, device=out.device).T[..., None]
                tokens = starts + torch.arange(group[0].q_count, device=out.device)
                q = operands.q[tokens]  # (tasks, q_count, heads, width)
                if operands.q_rope is not None:
                    q = torch.cat([q, operands.q_rope[tokens]], 3)
                q = q.flatten(1, 2).float() * factors.sm_scale
                if operands.q_scale is not None:
                    q *= operands.q_scale
                counts = visible[tokens].repeat_interleave(variant.heads, 1)[..., None]
                values, logs, largest = (
                    part.view(tokens.numel(), variant.heads, -1)
                    for part in self._attend(q, caches, sequences, counts)
                )
                if operands.sink is not None:
                    values *= (logs - operands.sink[:, None]).sigmoid().where(logs > -torch.inf, 0)
                out[tokens.flatten()] = values.to(out.dtype)
                for statistic, found in (lse, logs), (operands.max_scores, largest):
                    if statistic is not None:
                        statistic[tokens.flatten()] = found[..., 0]
