"""The checks of a decode call, and the description that they leave."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..core.device import Device, describe_device
from ..core.tensor_meta import (
    INDEX_DTYPES,
    MOST_ITEMS,
    TensorMeta,
    require_meta,
    require_tensor,
    rows_overlap,
    shape_error,
)
from ..formats.base import CacheFormat
from ..formats.layout import CacheLayout, describe_cache, without_pages
from .call import Factors, Operands, Options, Shape

_Q_DTYPES = torch.bfloat16, torch.float16
_INDEX_NAMES = {
    "contiguous": ("kv_indptr", ""),
    "indices": ("kv_indptr", "kv_indices"),
    "paged": ("lengths", "block table"),
    "topk": ("top-k lengths", "top-k indices"),
}


@dataclass(frozen=True, eq=False)
class Variant:
    """All that a compiled kernel may depend on. None of it varies with the batch or the lengths."""

    torch_device: torch.device
    device: Device
    dtypes: Operands
    heads: int
    kv: CacheLayout
    extra: CacheLayout | None
    addressing: str
    q_aligned: bool  # whether every row starts on a multiple of 16 bytes
    out_aligned: bool
    causal: bool
    with_lse: bool
    batch_invariant: bool
    shard: tuple[int, int, int] | None


# Equal variants are one object, so that later caches need only its identity.
shared_variant = functools.lru_cache(maxsize=1024)(Variant)


class SourceSizes(NamedTuple):
    """Of a cache and its addressing."""

    slots: int
    capacity: int  # the largest extent that stays inside what it indexes
    index_stride: int = 0  # between rows of a block table or of top-k indices
    token_stride: int = 0  # under top-k, between the query tokens of a batch entry
    entry_tokens: int = 1  # under top-k, how many of them there are


@dataclass(eq=False, slots=True)
class Problem:
    """One object stands for all calls that differ only in the contents of their tensors."""

    variant: Variant
    shape: Shape
    options: Options
    total_q: int
    q_strides: tuple[int, int]  # from token to token and from head to head
    rope_strides: tuple[int, int]
    out_strides: tuple[int, int]
    kv: SourceSizes
    extra: SourceSizes | None


@functools.cache
def operand_names(addressing: str) -> Operands:
    """As errors name them."""
    extents, indices = _INDEX_NAMES[addressing]
    return Operands(*Operands._fields)._replace(
        kv="cache data", kv_scale="cache scale", kv_extents=extents, kv_indices=indices,
        q_rope="q's RoPE part", extra="extra cache data", extra_scale="extra cache scale",
        extra_extents=f"extra {extents}", extra_indices=f"extra {indices}",
    )  # fmt: skip


@functools.cache
def _name_prefixes(addressing: str) -> list[tuple[str]]:
    return [(name,) for name in operand_names(addressing)]


def fingerprint(operands: Operands, addressing: str) -> tuple[Any, ...]:
    """Each operand's `TensorMeta` less its name. This runs on every call, so it is kept bare."""
    try:
        return tuple([
            None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16)
            for t in operands
        ])  # fmt: skip
    except AttributeError:
        for name, operand in zip(operand_names(addressing), operands, strict=True):
            if operand is not None:
                require_tensor(name, operand)
        raise


def _present(meta: TensorMeta | None, name: str) -> TensorMeta:
    if meta is None:
        raise TypeError(f"{name} must be a tensor, not None")
    return meta


def row_strides(meta: TensorMeta) -> tuple[tuple[int, int], bool]:
    """Strides of (tokens, heads, width), 0 if never taken; and whether all rows are aligned."""
    shape, strides = meta.shape, meta.strides
    token, head = strides[0] if shape[0] > 1 else 0, strides[1] if shape[1] > 1 else 0
    return (token, head), (meta.misalignment | (token | head) * meta.dtype.itemsize) % 16 == 0


def _check_queries(q: TensorMeta, rope: TensorMeta | None, cache_format: CacheFormat) -> None:
    width = cache_format.key_width if rope is None else cache_format.sections[0].width
    if len(q.shape) != 3 or q.shape[1] == 0 or q.shape[2] != width:
        raise shape_error(q, f"(total_q, heads, {width}), to match the cache")
    if (rows := q.shape[0] * q.shape[1]) > MOST_ITEMS:
        raise ValueError(f"q has {rows} rows, over the limit of {MOST_ITEMS}")
    if rope is not None:
        require_meta(rope, (q.dtype,), q.device)
        if rope.shape != (wanted := (*q.shape[:2], cache_format.key_width - width)):
            raise shape_error(rope, wanted)


def _check_out(out: TensorMeta, q: TensorMeta, value_width: int) -> None:
    require_meta(out, (q.dtype, torch.float32), q.device)
    if out.shape != (wanted := (*q.shape[:2], value_width)):
        raise shape_error(out, wanted)
    if rows_overlap((wanted[0], wanted[1]), (out.strides[0], out.strides[1]), value_width):
        raise ValueError(f"out has strides {out.strides}, so its rows overlap")


def _check_vector(meta: TensorMeta, dtypes: tuple[Any, ...], size: int, q: TensorMeta) -> None:
    require_meta(meta, dtypes, q.device)
    if meta.shape != (size,):
        raise shape_error(meta, (size,))


def _describe_topk(
    lengths: TensorMeta | None, indices: TensorMeta, slots: int, q: TensorMeta
) -> SourceSizes:
    require_meta(indices, INDEX_DTYPES, q.device)
    shape = indices.shape
    entry_tokens = shape[1] if len(shape) == 3 else 1
    if len(shape) not in (2, 3) or shape[0] * entry_tokens != q.shape[0]:
        raise shape_error(indices, f"({q.shape[0]}, k) or (batch, q_len, k), a row for each of q's")
    if shape[-1] > MOST_ITEMS // 4:
        raise ValueError(f"{indices.name} has k = {shape[-1]}; the limit is {MOST_ITEMS // 4}")
    if lengths is not None:
        _check_vector(lengths, INDEX_DTYPES, shape[0], q)
    return SourceSizes(slots, shape[-1], indices.strides[0], indices.strides[-2], entry_tokens)


def _describe_sequences(
    metas: Operands, addressing: str, page_size: int, slots: int
) -> tuple[SourceSizes, int]:
    """The sizes, and the batch."""
    names, device, paged = _INDEX_NAMES[addressing], metas.q.device, addressing == "paged"
    extents = _present(metas.kv_extents, names[0])
    require_meta(extents, INDEX_DTYPES, device)
    if len(extents.shape) != 1 or (batch := extents.shape[0] - (not paged)) < 0:
        raise shape_error(extents, "(batch,)" if paged else "(batch + 1,)")
    if metas.qo_indptr is not None:
        _check_vector(metas.qo_indptr, INDEX_DTYPES, batch + 1, metas.q)
    elif metas.q.shape[0] % batch if batch else metas.q.shape[0]:
        raise ValueError(
            f"q has {metas.q.shape[0]} tokens, which {batch} sequences cannot share equally: "
            "pass qo_indptr"
        )
    if addressing != "contiguous":
        indices = _present(metas.kv_indices, names[1])
        require_meta(indices, INDEX_DTYPES, device)
        if len(indices.shape) != 1 + paged or (paged and indices.shape[0] != batch):
            raise shape_error(indices, f"({batch}, pages per sequence)" if paged else "(indices,)")
        if (capacity := indices.shape[-1] * (page_size if paged else 1)) > MOST_ITEMS:
            raise ValueError(f"{indices.name} spans {capacity} tokens; the limit is {MOST_ITEMS}")
        return SourceSizes(slots, capacity, indices.strides[0]), batch
    return SourceSizes(slots, slots), batch


def _describe_extra(
    metas: Operands, options: Options, has_factor: bool, first: CacheFormat
) -> tuple[CacheLayout, SourceSizes]:
    if options.addressing != "topk":
        raise ValueError("extra needs the first cache to be addressed by TopK")
    data = _present(metas.extra, "extra cache data")
    layout, slots = describe_cache(
        options.extra_kind, data, metas.extra_scale, has_factor, metas.q.device
    )
    ours, theirs = ([section.width for section in f.sections] for f in (first, layout.format))
    if ours != theirs:
        raise ValueError(
            f"extra holds {layout.format.name} keys in parts of {theirs}, "
            f"but the first cache holds {first.name} keys in parts of {ours}"
        )
    indices = _present(metas.extra_indices, "extra top-k indices")
    return without_pages(layout), _describe_topk(metas.extra_extents, indices, slots, metas.q)


def _check_shard(metas: Operands, options: Options, batch: int) -> None:
    assert options.shard is not None
    rank, ranks, block = options.shard
    if not (0 <= rank < ranks and 0 < block <= MOST_ITEMS // ranks):
        raise ValueError(f"shard cannot be rank {rank} of {ranks} with blocks of {block}")
    if options.addressing == "topk":
        raise ValueError("shard places a causal mask, which TopK has none of: leave it out")
    if metas.sink is not None:
        raise ValueError("sink would count once in every shard: pass it to merge_shards instead")
    _check_vector(_present(metas.total_lengths, "total_lengths"), INDEX_DTYPES, batch, metas.q)


def describe(prints: tuple[Any, ...], options: Options, has_factors: tuple[bool, bool]) -> Problem:
    """`prints` is the operands' `fingerprint`."""
    new, names = tuple.__new__, _name_prefixes(options.addressing)  # far quicker than the classes
    metas = new(Operands, [p and new(TensorMeta, name + p) for name, p in zip(names, prints)])  # noqa: B905
    q = _present(metas.q, "q")
    require_meta(q, _Q_DTYPES, q.device)
    data = _present(metas.kv, "cache data")
    kv, slots = describe_cache(options.cache_kind, data, metas.kv_scale, has_factors[0], q.device)
    if options.addressing != "paged":
        kv = without_pages(kv)
    _check_queries(q, metas.q_rope, kv.format)
    total_q, heads, _ = q.shape

    extra = extra_sizes = None
    if options.addressing == "topk":
        if metas.qo_indptr is not None:
            raise ValueError("qo_indptr has no use with TopK, whose rows follow q's: leave it out")
        indices = _present(metas.kv_indices, "top-k indices")
        sizes, batch = _describe_topk(metas.kv_extents, indices, slots, q), total_q
        kv_len = sizes.capacity
    else:
        sizes, batch = _describe_sequences(metas, options.addressing, kv.page_size, slots)
        kv_len = -(-sizes.capacity // (1 if options.addressing == "paged" else batch or 1))
    if options.equal_length is not None:
        kv_len = options.equal_length
        if not 0 <= kv_len * batch <= slots:
            raise ValueError(
                f"equal_length is {kv_len}, but {batch} such sequences "
                f"do not fit a cache of {slots} slots"
            )
    if options.extra_kind is not None:
        extra, extra_sizes = _describe_extra(metas, options, has_factors[1], kv.format)
        kv_len += extra_sizes.capacity
    if options.shard is not None:
        _check_shard(metas, options, batch)
    if metas.sink is not None:
        _check_vector(metas.sink, (torch.float32,), heads, q)
    if metas.q_scale is not None:
        _check_vector(metas.q_scale, (torch.float32,), 1, q)

    q_strides, q_aligned = row_strides(q)
    rope_strides = q_strides
    if metas.q_rope is not None:
        rope_strides, rope_aligned = row_strides(metas.q_rope)
        q_aligned &= rope_aligned
    out_strides, out_aligned = (heads * kv.format.value_width, kv.format.value_width), True
    if metas.out is not None:
        _check_out(metas.out, q, kv.format.value_width)
        out_strides, out_aligned = row_strides(metas.out)

    causal = options.causal and options.addressing != "topk"
    dtypes = [fields and fields[2] for fields in prints]
    dtypes[-1] = (metas.out or q).dtype
    variant = shared_variant(
        q.device, describe_device(q.device), new(Operands, dtypes), heads, kv, extra,
        options.addressing, q_aligned, out_aligned, causal, options.with_lse,
        options.batch_invariant, options.shard if causal else None,
    )  # fmt: skip
    shape = new(Shape, (
        kv.format.name, heads, -(-total_q // (batch or 1)), batch, kv_len,
        kv.format.key_width, options.addressing, extra and extra.format.name,
    ))  # fmt: skip
    strides = q_strides, rope_strides, out_strides
    return Problem(variant, shape, options, total_q, *strides, sizes, extra_sizes)


def describe_call(operands: Operands, options: Options, factors: Factors) -> Problem:
    has_factors = factors.kv is not None, factors.extra is not None
    return describe(fingerprint(operands, options.addressing), options, has_factors)
