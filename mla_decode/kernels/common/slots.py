"""From positions in a sequence to addresses in its cache, and from query rows to theirs."""

import triton
import triton.language as tl

from .arguments import Queries, Source
from .scheduler import Span


@triton.jit
def load_entries(source: Source, span: Span, positions: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each position's entry in the indices or the block table; its slot, if there is neither."""
    if S.addressing == "contiguous":
        entries = span.origin + positions
    elif S.addressing == "indices":
        entries = tl.load(source.indices + span.origin + positions, positions < span.stop, -1)
    elif S.addressing == "paged":
        row = source.indices + span.origin.to(tl.int64) * source.index_stride
        entries = tl.load(row + positions // S.kv.page_size, positions < span.stop, -1)
    else:
        row = (
            source.indices + (span.origin // source.entry_tokens).to(tl.int64) * source.index_stride
        )
        row += (span.origin % source.entry_tokens).to(tl.int64) * source.token_stride
        entries = tl.load(row + positions, positions < span.stop, -1)
    return entries


@triton.jit
def find_slots(
    source: Source, span: Span, entries: tl.tensor, positions: tl.tensor, S: tl.constexpr
) -> tuple:
    """The cache slots that the entries name, and which of them hold a token of this span."""
    if S.addressing == "contiguous":
        slots, present = entries, positions < span.stop
    else:
        per_entry: tl.constexpr = S.kv.page_size if S.addressing == "paged" else 1
        present = (entries >= 0) & (entries < source.slots // per_entry)
        slots = entries.to(tl.int32) * per_entry + positions % per_entry
    return slots, present


@triton.jit
def _slot_pointers(
    base: tl.tensor, slots: tl.tensor, page_size: tl.constexpr, page_stride: tl.constexpr,
    token_stride: tl.constexpr, TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    size: tl.constexpr = TYPE.primitive_bitwidth // 8
    if page_stride == page_size * token_stride:
        offsets = slots.to(tl.int64) * (token_stride // size)
    else:
        offsets = (slots // page_size).to(tl.int64) * (page_stride // size)
        offsets += (slots % page_size).to(tl.int64) * (token_stride // size)
    # Triton 3.6 can take every slot of a page for a multiple of the page size, and load too widely.
    strides: tl.constexpr = (page_stride | token_stride) // size | 16
    offsets = tl.multiple_of(offsets, strides & (0 - strides))
    return base.to(tl.pointer_type(TYPE), bitcast=True) + offsets


@triton.jit
def code_pointers(
    data: tl.tensor, slots: tl.tensor, F: tl.constexpr, C: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Pointers to TYPE, at the start of section C of each slot."""
    rows = _slot_pointers(data, slots, F.page_size, F.page_stride, F.token_stride, TYPE)
    return rows + C.offset * 8 // TYPE.primitive_bitwidth


@triton.jit
def scale_pointers(source: Source, slots: tl.tensor, F: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Pointers to the first scale of section C of each slot: to fp32, or else to bytes."""
    TYPE: tl.constexpr = tl.float32 if C.scale_encoding == "fp32" else tl.uint8
    base = source.scales if F.scale_place == "tensor" else source.data
    rows = _slot_pointers(base, slots, F.page_size, F.scale_page_stride, F.scale_token_stride, TYPE)
    return rows + (F.scale_start + C.scale_offset) * 8 // TYPE.primitive_bitwidth


@triton.jit
def scale_words(source: Source, slots: tl.tensor, F: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """In a packed cache, pointers to the 32-bit word that has the first scale of C."""
    rows = _slot_pointers(
        source.data, slots, F.page_size, F.scale_page_stride, F.scale_token_stride, tl.int32
    )
    return rows + (F.scale_start + C.scale_offset) // 4


@triton.jit
def load_cache_scale(source: Source, F: tl.constexpr) -> tl.tensor:
    """The factor on all of a cache's values."""
    scale = 1.0
    if F.scale_place == "cache":
        scale = source.factor if source.scales is None else tl.load(source.scales)
    return scale


@triton.jit
def row_offsets(
    rows: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, ALIGNMENT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The offsets in elements of rows of q or of the output, as multiples of ALIGNMENT."""
    tokens, heads = (rows // S.heads).to(tl.int64), (rows % S.heads).to(tl.int64)
    return (tokens * (token_stride // ALIGNMENT) + heads * (head_stride // ALIGNMENT)) * ALIGNMENT


@triton.jit
def query_pointers(queries: Queries, rows: tl.tensor, S: tl.constexpr) -> tuple:
    """Pointers to the latent part and to the RoPE part of each query row."""
    latent = queries.latent + row_offsets(
        rows, queries.token_stride, queries.head_stride, S.q_alignment, S
    )
    rope = latent + S.kv.latent.width
    if queries.rope is not None:
        rope = queries.rope + row_offsets(
            rows, queries.rope_token_stride, queries.rope_head_stride, S.q_alignment, S
        )
    return latent, rope
