"""A random step of a sparse model: score every key, select the best, and attend to those."""

from typing import Any

import torch

from .. import indexer
from ..api.decoding import decode
from ..formats.index import INDEX_WIDTH
from ..problem.addressing import BlockTable, ExtraCache, TopK
from ..reference import relative_error
from .models import Indexer
from .workload import Case, Workload

INDEX_FORMATS = {"fp8": INDEX_WIDTH + 4, "bf16": 2 * INDEX_WIDTH}  # with the bytes of a key
SCORE_LIMIT = 1e-3  # also for the scores of the picks. Hopper's fp8 products err by 1e-4.


class StepWorkload(Workload):
    """Its indexer selects from the last of its caches, and shares that cache's block table."""

    def __init__(
        self, case: Case, device: torch.device, spec: Indexer, backend: str | None = None
    ) -> None:
        super().__init__(case, device)
        self.spec, self._backend = spec, backend if backend in ("torch", "triton") else None
        self._table, self._topk = self.tables[-1], case.topk
        if case.extra_format is not None:
            self._topk = case.extra_topk
        # (batch, q_len): the entries of the cache that each query token may attend to.
        later_tokens = torch.arange(case.q_len - 1, -1, -1, device=device).int()
        self._entries = (self.lengths[:, None] - later_tokens).clamp(min=0) // spec.compression
        self._keys = self._entries // spec.pool

        pages = int(self._table.max()) + 1
        keys = self._normal(pages, case.page_size, width=INDEX_WIDTH)
        q = self._normal(len(self.q), spec.heads, width=INDEX_WIDTH)
        weights, cache = self._normal(len(q), width=spec.heads).float(), indexer.IndexCache(keys)
        if spec.key_format == "fp8":  # the engines round q too, and move its scales to the weights
            cache, rounded = (
                indexer.quantize(keys, layout="rows"),
                indexer.quantize(q.flatten(0, 1)),
            )
            assert rounded.scales is not None
            q, weights = rounded.data.view(q.shape), weights * rounded.scales.view_as(weights)
        table = self._table[:, : max(-(-int(self._keys.max()) // case.page_size), 1)].contiguous()
        self._scoring: Any = q, weights, cache, BlockTable(table, self._keys)
        columns = max(table.shape[1] * case.page_size, self._topk // spec.pool)
        self._scores = weights.new_empty(len(q), columns)

        self.picks = self.select(self.score())
        self.addressing, self.keywords = self._attending_to(self.picks)

    def score(self) -> torch.Tensor:
        return indexer.scores(*self._scoring, out=self._scores, backend=self._backend)

    def select(self, scores: torch.Tensor) -> torch.Tensor:
        """(batch, q_len, picks) slots, or -1. A key's pool is picked whole."""
        case, pool = self.case, self.spec.pool
        best = scores.unflatten(0, self._keys.shape).topk(self._topk // pool, sorted=False)
        positions, valid = best.indices, best.values > -torch.inf
        if pool > 1:  # the unfinished pool has no key yet, and is always attended to
            firsts = torch.cat([positions, self._keys[:, :, None]], 2) * pool
            positions = (firsts[..., None] + torch.arange(pool, device=self.device)).flatten(2)
            positions = positions[:, :, :-1]
            valid = positions < self._entries[:, :, None]
            valid[:, :, : self._topk] &= (best.values > -torch.inf).repeat_interleave(pool, 2)
        pages = self._table.gather(1, (positions * valid).flatten(1) // case.page_size)
        slots = pages.view_as(positions) * case.page_size + positions % case.page_size
        return slots.where(valid, -1).int()

    def _attending_to(self, picks: torch.Tensor) -> tuple[TopK, dict[str, Any]]:
        """The addressing and the keywords of `decode`."""
        if (extra := self.keywords.get("extra")) is None:
            return TopK(picks), self.keywords
        return self.addressing, self.keywords | {"extra": ExtraCache(extra.cache, TopK(picks))}

    def step(self, **settings: Any) -> torch.Tensor:
        addressing, keywords = self._attending_to(self.select(self.score()))
        return decode(self.q, self.cache, addressing, **keywords, **settings)

    def index_bytes_read(self) -> int:
        """A sequence's query tokens share one read of its keys."""
        return INDEX_FORMATS[self.spec.key_format] * int(self._keys[:, -1].sum())

    def index_errors(self) -> dict[str, float]:
        """Of the scores and of the selection. Near ties may fall either way, so picks are judged
        by their float64 scores."""
        expected = indexer.reference_scores(*self._scoring)
        scores, seen = self.score()[:, : expected.shape[1]], expected > -torch.inf
        errors = {"scores": relative_error(scores[seen], expected[seen])}
        picked, best = [], []
        offsets = torch.arange(self.case.page_size, device=self.device)
        rows = zip(
            expected, self.picks.flatten(0, 1), self._entries.flatten().tolist(), strict=True
        )
        for row, (key_scores, picks, entries) in enumerate(rows):
            pages = self._table[row // self.case.q_len]
            slots = (pages[:, None] * self.case.page_size + offsets).flatten()[:entries]
            candidates = key_scores[: entries // self.spec.pool].repeat_interleave(self.spec.pool)
            is_picked, in_unfinished_pool = torch.isin(slots, picks).tensor_split([len(candidates)])
            count = min(self._topk, len(candidates))
            counts = is_picked.sum(), (picks != -1).sum() - len(in_unfinished_pool)
            if counts != (count, count) or not in_unfinished_pool.all():
                return errors | {"selection": torch.inf}  # a pick is missing, repeated or foreign
            picked.append(candidates[is_picked].sort(descending=True).values)
            best.append(candidates.topk(count).values)
        return errors | {"selection": relative_error(torch.cat(picked), torch.cat(best))}
