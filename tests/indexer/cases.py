"""Inputs for the indexer's tests, and the comparison with float64."""

import dataclasses

import pytest
import torch

from mla_decode import BlockTable, indexer
from mla_decode.core.device import describe_device
from tests.support.cases import DEVICE, ints, normal

ON_EMULATOR = pytest.param("emulated", marks=[pytest.mark.emulated("gfx950"), pytest.mark.slow])


@dataclasses.dataclass
class ScoreCase:
    q: torch.Tensor
    weights: torch.Tensor
    cache: indexer.IndexCache
    addressing: object

    def __iter__(self):
        return iter(vars(self).values())

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)


def dtype_named(name):
    names = {"fp8": describe_device(DEVICE).fp8_dtype, "bf16": torch.bfloat16}
    return names.get(name, torch.float16)


def _keys(*shape, seed):
    """Of sizes that differ, so that a key under another's scale is far off."""
    return normal(*shape, 128, seed=seed) * (2 * normal(*shape, 1, seed=seed + 1)).exp2()


def _fp8_cache(values):
    """As an engine would write it, under scales that are no powers of two."""
    scales = values.abs().amax(-1) / 224
    codes = (values / scales[..., None]).to(dtype_named("fp8"))
    if values.dim() == 2:
        return indexer.IndexCache(codes, scales)
    pages = torch.cat([part.view(torch.uint8).flatten(1) for part in (codes, scales)], 1)
    return indexer.IndexCache(pages.view(*values.shape[:2], 132), layout="rows")


def _case(values, keys, addressing, total_q, heads, q, seed):
    values = values.to(DEVICE)
    cache = (
        _fp8_cache(values) if keys == "fp8" else indexer.IndexCache(values.to(dtype_named(keys)))
    )
    queries = normal(total_q, heads, 128, seed=seed + 2).to(dtype_named(q or keys)).to(DEVICE)
    return ScoreCase(queries, normal(total_q, heads, seed=seed + 3).to(DEVICE), cache, addressing)


def paged_case(lengths, keys="fp8", *, q=None, q_len=1, heads=16, page_size=64, seed=0):
    """Shuffled pages. Unused slots hold NaN, and unused entries of the table a wild page."""
    counts = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(seed))
    order = order[order > 0]  # the kernel reads page 0 in place of one that is absent
    values = torch.full((sum(counts) + 1, page_size, 128), torch.nan)
    table = torch.full((len(lengths), max(counts) + 1), 2**31 - 1)
    drawn = _keys(sum(lengths), seed=seed).split(lengths)
    for row, sequence, owned in zip(table, drawn, order.split(counts), strict=True):
        positions = torch.arange(len(sequence))
        values[owned[positions // page_size], positions % page_size] = sequence
        row[: len(owned)] = owned
    pages = BlockTable(ints(table), ints(lengths))
    return _case(values, keys, pages, len(lengths) * q_len, heads, q, seed)


def flat_case(spans, keys="fp8", *, q=None, heads=16, page_size=None, seed=0):
    """Slots that no span covers hold NaN. With `page_size` the keys lie in pages."""
    each = page_size or 1
    values = torch.full(((max(end for _, end in spans) // each + 1) * each, 128), torch.nan)
    drawn = _keys(len(values), seed=seed)
    for start, end in spans:
        values[start:end] = drawn[start:end]
    where = indexer.Spans(*map(ints, zip(*spans, strict=True)))
    values = values.view(-1, page_size, 128) if page_size else values
    return _case(values, keys, where, len(spans), heads, q, seed)


def assert_scores_close(found, expected):
    """Each row by itself. Hopper's fp8 products err by about 1e-4."""
    assert found.dtype == torch.float32 and found.shape == expected.shape
    unseen = expected.isneginf()
    assert torch.equal(found.isneginf(), unseen)
    errors, expected = (found - expected).masked_fill(unseen, 0), expected.masked_fill(unseen, 0)
    limit = 1e-3 if DEVICE.type == "cuda" else 2e-5
    assert (errors.norm(dim=1) <= limit * expected.norm(dim=1).clamp(min=expected.std())).all()


def assert_right(case, **options):
    assert_scores_close(indexer.scores(*case, **options), indexer.reference_scores(*case))
