"""A decode call, split into its tensors and a checked description that holds none of their data."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .formats import KEY_WIDTH, CacheLayout, describe_cache
from .forms import INDEX_DTYPES, MOST_ITEMS, Form, form_of, require_form, require_shape


class Operands(NamedTuple):
    q: torch.Tensor
    kv: torch.Tensor
    kv_scale: torch.Tensor | None
    qo_indptr: torch.Tensor | None
    kv_extents: torch.Tensor  # kv_indptr, or a block table's lengths
    indices: torch.Tensor | None  # token indices, or the block table


class Options(NamedTuple):
    cache_kind: str
    addressing: str
    equal_length: int | None
    causal: bool
    with_lse: bool
    batch_invariant: bool


class Shape(NamedTuple):
    """What launch configurations are chosen by, and tuning tables are keyed by."""

    kv_format: str
    heads: int
    q_len: int  # the mean, rounded up
    batch: int
    kv_len: int  # the most that the mean length can be, given the sizes of the tensors


@dataclass(frozen=True, eq=False)
class Problem:
    """One object stands for all calls that differ only in the contents of their tensors."""

    shape: Shape
    options: Options
    cache: CacheLayout
    q: Form
    ragged: bool  # whether qo_indptr is given
    capacity: int  # the largest extent that stays inside what it indexes
    table_stride: int
    aligned: bool  # whether every row of q and of the cache starts on a multiple of 16 bytes


def describe(operands: Operands, options: Options) -> Problem:
    q, kv, kv_scale, qo_indptr, kv_extents, indices = operands
    paged = options.addressing == "paged"
    return _describe_forms(
        form_of("q", q),
        form_of("cache data", kv),
        None if kv_scale is None else form_of("cache scale", kv_scale),
        None if qo_indptr is None else form_of("qo_indptr", qo_indptr),
        form_of("lengths" if paged else "kv_indptr", kv_extents),
        None
        if options.addressing == "contiguous"
        else form_of("block table" if paged else "kv_indices", indices),
        options,
    )


@functools.lru_cache(maxsize=4096)
def _describe_forms(
    q: Form,
    kv: Form,
    kv_scale: Form | None,
    qo_indptr: Form | None,
    extents: Form,
    indices: Form | None,
    options: Options,
) -> Problem:
    require_form(q, (torch.bfloat16, torch.float16), q.device)
    fits = len(q.shape) == 3 and q.shape[1] > 0 and q.shape[2] == KEY_WIDTH
    require_shape(q, fits, f"(total_q, heads, {KEY_WIDTH})")
    total_q, heads, _ = q.shape
    if total_q * heads > MOST_ITEMS:
        raise ValueError(f"q has {total_q * heads} rows, over the limit of {MOST_ITEMS}")
    cache = describe_cache(options.cache_kind, kv, kv_scale, q.device)

    paged = options.addressing == "paged"
    require_form(extents, INDEX_DTYPES, q.device)
    fits = len(extents.shape) == 1 and (paged or extents.shape[0] > 0)
    require_shape(extents, fits, "(batch,)" if paged else "(batch + 1,)")
    batch = extents.shape[0] - (not paged)
    if qo_indptr is not None:
        require_form(qo_indptr, INDEX_DTYPES, q.device)
        require_shape(qo_indptr, qo_indptr.shape == (batch + 1,), f"({batch + 1},), batch + 1")
    elif total_q % batch if batch else total_q:
        raise ValueError(
            f"q has {total_q} tokens, which {batch} sequences cannot share equally: pass qo_indptr"
        )

    capacity, table_stride = cache.slots, 0
    if indices is not None:
        require_form(indices, INDEX_DTYPES, q.device)
        if paged:
            fits = len(indices.shape) == 2 and indices.shape[0] == batch
            require_shape(indices, fits, f"({batch}, pages per sequence)")
            capacity, table_stride = indices.shape[1] * cache.page_size, indices.strides[0]
        else:
            require_shape(indices, len(indices.shape) == 1, "(total indices,)")
            capacity = indices.shape[0]
        if capacity > MOST_ITEMS:
            raise ValueError(f"{indices.name} spans {capacity} tokens; the limit is {MOST_ITEMS}")

    kv_len = capacity if paged else -(-capacity // max(batch, 1))
    if options.equal_length is not None:
        kv_len = options.equal_length
        if not 0 <= kv_len * batch <= cache.slots:
            raise ValueError(
                f"equal_length is {kv_len}, but {batch} such sequences "
                f"do not fit a cache of {cache.slots} slots"
            )
    shape = Shape(cache.kv_format, heads, -(-total_q // max(batch, 1)), batch, kv_len)
    byte_strides = [2 * s for s in q.strides[:2]] + [kv.dtype.itemsize * s for s in cache.strides]
    aligned = q.aligned and kv.aligned and all(stride % 16 == 0 for stride in byte_strides)
    return Problem(shape, options, cache, q, qo_indptr is not None, capacity, table_stride, aligned)
