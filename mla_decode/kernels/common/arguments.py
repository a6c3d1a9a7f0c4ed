"""A decode kernel's arguments: `(queries, batch, results, S)`. Host and device share these records.

An operand that a call lacks is None, which the kernel knows as it compiles.
"""

from typing import Any, NamedTuple

from ...formats.base import Section


class Queries(NamedTuple):
    latent: Any  # whole rows, if there is no `rope`
    rope: Any
    scale: Any
    sm_scale: Any
    token_stride: Any
    head_stride: Any
    rope_token_stride: Any
    rope_head_stride: Any


class Source(NamedTuple):
    """A cache and its addressing. The last five are its `SourceSizes`."""

    data: Any
    scales: Any
    factor: Any  # a scale that was given as a number
    extents: Any  # kv_indptr, or lengths
    indices: Any
    slots: Any
    capacity: Any
    index_stride: Any
    token_stride: Any
    entry_tokens: Any


class Batch(NamedTuple):
    kv: Any  # a Source
    extra: Any
    qo_indptr: Any
    total_lengths: Any
    size: Any
    total_q: Any
    q_len: Any  # without qo_indptr
    q_blocks: Any


class Results(NamedTuple):
    out: Any  # (total_q, heads, value width)
    lse: Any  # (total_q * heads,)
    max_scores: Any  # the same
    sink: Any
    scratch: Any  # see `lay_out_partials`
    token_stride: Any
    head_stride: Any


class CacheSpec(NamedTuple):
    """`F` in the kernels. Strides are in bytes."""

    latent: Section
    rope: Section | None
    scale_place: str | None
    page_size: int
    page_stride: int
    token_stride: int
    scale_page_stride: int
    scale_token_stride: int
    scale_start: int


class Spec(NamedTuple):
    """`S`, the kernels' one compile-time argument. Nothing here varies with lengths or batch."""

    kv: CacheSpec
    extra: CacheSpec | None
    value_width: int
    addressing: str
    heads: int
    cache_aligned: bool  # whether every row of every cache starts on a multiple of 16 bytes
    q_alignment: int  # elements that divide the offset of every row
    out_alignment: int
    causal: bool
    shard: Any  # a Shard, or None
    split: bool  # whether several partitions may share a sequence
    many_q_blocks: bool  # if not, there is one
    block_n: int
    block_m: int
    warps: int
    stages: int
    arithmetic: str
    non_temporal: bool
    arch: str
    upkeep_steps: int = 1


class Shard(NamedTuple):
    rank: int
    ranks: int
    block: int
