"""The ring in shared memory that feeds Hopper's kernel, and the warps that fill it.

For each piece the ring carries one stage with Q and the piece's description, then its tiles.
Global loads return in order, so any that the attending warps made would wait behind all the tiles
in flight. They make none: everything they need comes through here.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from .hopper_eviction import set_copy_policy
from .hopper_ptx import prefetch_sectors, prefetch_span
from .hopper_tiles import MXFP4_SCALE_BIAS, Columns, allocate_columns, by_rows, planes_of
from .schedule import Batch, Piece, find_slots, find_stretch, load_entries, slot_offsets, take_piece
from .softmax import query_pointers
from .spec import LATENT, ROPE

COPY_WARPS = gl.constexpr(4)
_HEADER_FIELDS = gl.constexpr(16)
_SCAN_WIDTH = gl.constexpr(64)  # sequences that the schedule measures at a time
# A call that reads less than this is faster if it displaces its own lines in L2, and not older ones
# that may need writing back. A longer one is slower that way.
_EVICT_FIRST_BYTES = gl.constexpr(200_000_000)
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Sources(NamedTuple):
    q: gl.tensor  # both as 16-bit words
    kv: gl.tensor
    kv_scale: gl.tensor
    q_token_stride: gl.tensor
    q_head_stride: gl.tensor


class Ring(NamedTuple):
    latent: Columns
    rope: Columns
    header: gl.shared_memory_descriptor  # (stages, fields): a Piece, the line's units, more to come
    present: gl.shared_memory_descriptor  # (stages, tile)
    filled: gl.shared_memory_descriptor  # one mbarrier per stage
    drained: gl.shared_memory_descriptor


@gluon.jit
def allocate_ring(S: gl.constexpr) -> Ring:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        allocate_columns(LATENT, S),
        allocate_columns(ROPE, S),
        gl.allocate_shared_memory(gl.int32, [S.stages, _HEADER_FIELDS], plain),
        gl.allocate_shared_memory(gl.int8, [S.stages, S.tile], plain),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(S.stages):
        mbarrier.init(ring.filled.index(stage), 1)
        mbarrier.init(ring.drained.index(stage), 1)
    return ring


@gluon.jit
def await_filled(ring: Ring, step: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.wait(ring.filled.index(step % S.stages), (step // S.stages) & 1)


@gluon.jit
def release(barriers: gl.shared_memory_descriptor, step: gl.tensor, S: gl.constexpr) -> None:
    tl.debug_barrier()
    mbarrier.arrive(barriers.index(step % S.stages))


@gluon.jit
def _header_fields(WARPS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, _HEADER_FIELDS, gl.BlockedLayout([_HEADER_FIELDS], [32], [WARPS], [0]))


@gluon.jit
def read_header(ring: Ring, stage: gl.tensor, S: gl.constexpr) -> tuple:
    fields = _header_fields(S.warps)
    header = ring.header.index(stage).load(fields.type.layout)
    values = ()
    for field in gl.static_range(10):
        values += (gl.sum(gl.where(fields == field, header, 0), 0),)
    first_row, rows, start, stop, diagonal, item_start, item_stop, origin, units, more = values
    return Piece(first_row, rows, start, stop, diagonal, item_start, item_stop, origin), units, more


@gluon.jit
def _write_header(
    ring: Ring, stage: gl.tensor, piece: Piece, units: gl.tensor, more: gl.tensor
) -> None:
    fields = _header_fields(COPY_WARPS)
    header = gl.where(fields == 8, units, more)
    for field in gl.static_range(8):
        header = gl.where(fields == field, piece[field], header)
    ring.header.index(stage).store(header)


@gluon.jit
def prefetch_extents(batch: Batch, S: gl.constexpr) -> None:
    """Spare the schedule's later steps their trips to memory. It loads a small batch in one."""
    sequences = 8 * gl.arange(0, 32 * S.warps, gl.BlockedLayout([1], [32], [S.warps], [0]))
    wanted = (sequences < batch.size) & (batch.size > _SCAN_WIDTH)
    prefetch_sectors(batch.kv_extents + sequences, wanted)
    if S.ragged:
        prefetch_sectors(batch.qo_indptr + sequences, wanted)


@gluon.jit
def prefetch_guess(sources: Sources, batch: Batch, S: gl.constexpr) -> None:
    """Fetch what this worker would read first if all lengths were equal, while they are unknown."""
    worker, workers = gl.program_id(0) // S.lanes, gl.num_programs(0) // S.lanes
    fraction = (worker + 0.5) / workers
    token = gl.minimum((fraction * batch.total_q).to(gl.int32), batch.total_q - 1)
    size = gl.where(sources.q_head_stride == LATENT + ROPE, min(S.heads, 16) * (LATENT + ROPE), 0)
    prefetch_span(sources.q + token.to(gl.int64) * sources.q_token_stride, size * 2)
    if S.addressing == "contiguous" and S.page_stride == S.token_stride * S.page_size:
        each = batch.slots // workers
        count = gl.minimum(each, S.tile // 2)  # more would delay Q and the lengths
        size = (count - 1) * S.token_stride + (LATENT + ROPE) // planes_of(S)
        first = sources.kv + (worker * each).to(gl.int64) * S.token_stride
        prefetch_span(first, gl.where(count > 0, size * 2, 0))


@gluon.jit
def _copy_words(rows: gl.tensor, present: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    words = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, by_rows(COPY_WARPS)))
    _copy_async(buffer, rows[:, None] + words[None, :], present[:, None], cache_modifier=".cg")


@gluon.jit
def _start_stage(
    ring: Ring,
    step: gl.tensor,
    latent: gl.tensor,
    rope: gl.tensor,
    present: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:
    """Once the stage is free, copy rows to it. It counts as filled only after they have landed."""
    stage = step % S.stages
    mbarrier.wait(ring.drained.index(stage), (step // S.stages + 1) & 1)
    _copy_words(latent, present, ring.latent.words.index(stage).slice(0, latent.shape[0]))
    _copy_words(rope, present, ring.rope.words.index(stage).slice(0, latent.shape[0]))
    async_copy.mbarrier_arrive(ring.filled.index(stage))
    return stage


@gluon.jit
def _start_q(
    sources: Sources, piece: Piece, ring: Ring, step: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """A row of Q is as long as `planes` rows of the cache, and takes that many in the stage."""
    parts = gl.arange(0, S.rows * planes_of(S), gl.SliceLayout(1, by_rows(COPY_WARPS)))
    rows, part = parts // planes_of(S), parts % planes_of(S)
    q = query_pointers(sources.q, piece, rows, sources.q_token_stride, sources.q_head_stride, S)
    latent, rope = q + part * (LATENT // planes_of(S)), q + LATENT + part * (ROPE // planes_of(S))
    return _start_stage(ring, step, latent, rope, rows < piece.rows, S)


@gluon.jit
def _load_scales(
    rows: gl.tensor, present: gl.tensor, BLOCKS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    blocks = gl.arange(0, BLOCKS, gl.SliceLayout(1, LAYOUT))
    return gl.load(rows[None, :] + blocks[:, None], present[None, :])


@gluon.jit
def _store_scales(
    exponents: gl.tensor, present: gl.tensor, buffer: gl.shared_memory_descriptor
) -> None:
    # Too large a scale becomes infinite, so the rows that it touches turn to NaN.
    biased = gl.minimum(
        exponents.to(gl.int32), gl.where(present, 255 - MXFP4_SCALE_BIAS, 0)[None, :]
    )
    buffer.store(((biased + MXFP4_SCALE_BIAS) << 7).to(gl.int16).to(gl.bfloat16, bitcast=True))


@gluon.jit
def fill_ring(sources: Sources, batch: Batch, ring: Ring, S: gl.constexpr) -> None:
    worker, lane = gl.program_id(0) // S.lanes, gl.program_id(0) % S.lanes
    # Every warp scans the whole batch, which spares them all barriers.
    vector = gl.arange(0, _SCAN_WIDTH, gl.BlockedLayout([2], [32], [COPY_WARPS], [0]))
    cursor = find_stretch(batch, worker, gl.num_programs(0) // S.lanes, vector, S)
    if S.lanes == 1:  # lanes count on finding each other's tokens in L2
        tile_bytes: gl.constexpr = S.tile * 2 * (LATENT + ROPE) // planes_of(S)
        set_copy_policy(cursor.units < _EVICT_FIRST_BYTES // tile_bytes)

    tokens = gl.arange(0, S.tile, gl.SliceLayout(1, by_rows(COPY_WARPS)))
    by_token: gl.constexpr = gl.BlockedLayout(
        [1, 1], [1, 32], [128 // S.tile, S.tile // 32], [1, 0]
    )
    scale_tokens = gl.arange(0, S.tile, gl.SliceLayout(0, by_token))
    step, more = 0, 1
    while more != 0:
        piece, cursor = take_piece(batch, cursor, lane, S)
        more = (cursor.unit < cursor.stop).to(gl.int32)
        # Entries are loaded a step early, ahead of the copies that they would wait behind.
        entries = load_entries(batch, piece, piece.start + tokens, S)
        scale_entries = load_entries(batch, piece, piece.start + scale_tokens, S)
        _write_header(ring, _start_q(sources, piece, ring, step, S), piece, cursor.units, more)
        release(ring.filled, step, S)
        step += 1

        for first in range(piece.start, piece.stop, S.tile):
            slots, present = find_slots(batch, piece, entries, first + tokens, S)
            entries = load_entries(batch, piece, first + S.tile + tokens, S)
            if S.kv_format == "mxfp4":
                owners, owned = find_slots(batch, piece, scale_entries, first + scale_tokens, S)
                scale_entries = load_entries(batch, piece, first + S.tile + scale_tokens, S)
                scales = sources.kv_scale + slot_offsets(
                    owners, S.page_size, S.scale_page_stride, S.scale_token_stride
                )
                latent_scales = _load_scales(scales, owned, LATENT // 32, by_token)
                rope_scales = _load_scales(scales + LATENT // 32, owned, ROPE // 32, by_token)
            rows = sources.kv + slot_offsets(slots, S.page_size, S.page_stride, S.token_stride)
            stage = _start_stage(ring, step, rows, rows + LATENT // planes_of(S), present, S)
            if S.addressing != "contiguous":
                ring.present.index(stage).store(present.to(gl.int8))
            if S.kv_format == "mxfp4":
                _store_scales(latent_scales, owned, ring.latent.scales.index(stage))
                _store_scales(rope_scales, owned, ring.rope.scales.index(stage))
            release(ring.filled, step, S)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
