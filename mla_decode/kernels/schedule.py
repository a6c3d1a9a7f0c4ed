"""Who reads which tokens, worked out on the device by every program for itself.

The batch is laid end to end on a line of *units*. An *item* is one pass over a sequence, for
`rows * lanes` of its query rows; it takes a unit per tile and one more for its own upkeep. Each
*worker* takes an equal stretch of the line, which cuts the items there into *pieces*.

Every index is clamped as it is loaded, so no value can send a program outside its buffers.
Callers pass the index vectors in, so that Gluon kernels can share this code.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Sums of units saturate here, far beyond any real batch, so wild lengths cannot overflow them.
_MOST_UNITS = tl.constexpr(2**30 - 1)


class Batch(NamedTuple):
    qo_indptr: tl.tensor
    kv_extents: tl.tensor  # kv_indptr, or a block table's lengths
    indices: tl.tensor  # token indices, or the block table
    size: tl.tensor
    total_q: tl.tensor
    slots: tl.tensor  # tokens that the cache holds
    capacity: tl.tensor  # largest value in kv_extents that stays inside what it indexes
    table_stride: tl.tensor


class Cursor(NamedTuple):
    """A worker's place on the line."""

    unit: tl.tensor
    stop: tl.tensor  # where its stretch ends
    units: tl.tensor  # the whole line's length, at least one unit per worker
    sequence: tl.tensor
    sequence_unit: tl.tensor  # where that sequence begins


class Piece(NamedTuple):
    first_row: tl.tensor  # token * heads + head
    rows: tl.tensor
    start: tl.tensor  # positions in the sequence
    stop: tl.tensor
    diagonal: tl.tensor  # under a causal mask, query token t sees positions up to diagonal + t
    item_start: tl.tensor  # units
    item_stop: tl.tensor
    origin: tl.tensor  # the sequence's start in the cache or the indices, or its row in the table


class Share(NamedTuple):
    """The output rows of an item, and the consecutive workers that share it."""

    first_row: tl.tensor
    rows: tl.tensor
    first_worker: tl.tensor
    workers: tl.tensor


@triton.jit
def _load_clamped(
    pointer: tl.tensor, inside: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer, inside, 0), low), high).to(tl.int32)


@triton.jit
def _measure(batch: Batch, sequence: tl.tensor, S: tl.constexpr) -> tuple:
    """Extents of one sequence, or of a vector of them."""
    inside = sequence < batch.size
    if S.addressing == "paged":
        origin = sequence
        kv_len = _load_clamped(batch.kv_extents + sequence, inside, 0, batch.capacity)
    else:
        origin = _load_clamped(batch.kv_extents + sequence, inside, 0, batch.capacity)
        kv_len = _load_clamped(batch.kv_extents + sequence + 1, inside, origin, batch.capacity)
        kv_len -= origin
    if S.ragged:
        q_start = _load_clamped(batch.qo_indptr + sequence, inside, 0, batch.total_q)
        q_stop = _load_clamped(batch.qo_indptr + sequence + 1, inside, q_start, batch.total_q)
        kv_len = tl.where(q_stop > q_start, kv_len, 0)
    else:
        q_len = tl.where(inside, batch.total_q // batch.size, 0)
        q_start, q_stop = sequence * q_len, (sequence + 1) * q_len
    item_units = (tl.maximum(kv_len, 0) + (S.tile - 1)) // S.tile + 1
    items = tl.maximum((q_stop - q_start) * S.heads - 1, 0) // (S.rows * S.lanes) + 1
    units = tl.minimum(items.to(tl.int64) * item_units, _MOST_UNITS).to(tl.int32)
    return origin, kv_len, q_start, q_stop, item_units, tl.where(inside, units, 0)


@triton.jit
def _add_units(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a + b, _MOST_UNITS)


@triton.jit
def _skip_finished(
    ends: tl.tensor, unit: tl.tensor, sequence: tl.tensor, sequence_unit: tl.tensor
) -> tuple:
    finished = ends <= unit
    sequence += tl.sum(finished.to(tl.int32), 0)
    return sequence, tl.max(tl.where(finished, ends, sequence_unit), 0)


@triton.jit
def find_stretch(
    batch: Batch, worker: tl.tensor, workers: tl.tensor, vector: tl.tensor, S: tl.constexpr
) -> Cursor:
    """A cursor at the start of this worker's stretch. `vector` is an arange of any length."""
    ends = tl.associative_scan(_measure(batch, vector, S)[5], 0, _add_units)
    used = tl.max(ends, 0)
    for first in range(vector.shape[0], batch.size, vector.shape[0]):
        used = _add_units(used, tl.reduce(_measure(batch, first + vector, S)[5], 0, _add_units))
    units = tl.maximum(used, workers)
    each, spare = units // workers, units % workers  # so that worker * units cannot overflow
    start = tl.minimum(worker * each + worker * spare // workers, used)
    stop = tl.minimum((worker + 1) * each + (worker + 1) * spare // workers, used)

    sequence, sequence_unit = _skip_finished(ends, start, 0, 0)
    scanned = worker * 0 + vector.shape[0]
    while (sequence == scanned) & (scanned < batch.size):
        ends = tl.associative_scan(_measure(batch, scanned + vector, S)[5], 0, _add_units)
        sequence, sequence_unit = _skip_finished(
            ends + sequence_unit, start, sequence, sequence_unit
        )
        scanned += vector.shape[0]
    return Cursor(start, stop, units, sequence, sequence_unit)


@triton.jit
def take_piece(batch: Batch, cursor: Cursor, lane: tl.tensor, S: tl.constexpr) -> tuple:
    """The piece at the cursor, and the cursor behind it. Past the line's end it has no rows."""
    origin, kv_len, q_start, q_stop, item_units, units = _measure(batch, cursor.sequence, S)
    item = 0
    if units > item_units:  # seldom, and the division is on the way to the first tile
        item = (cursor.unit - cursor.sequence_unit) // item_units
    item_start = cursor.sequence_unit + item * item_units
    item_stop = item_start + item_units
    unit = tl.minimum(item_stop, cursor.stop)

    first_row = q_start * S.heads + (item * S.lanes + lane) * S.rows
    rows = tl.minimum(q_stop * S.heads - first_row, S.rows)
    start = (cursor.unit - item_start) * S.tile
    if S.split:
        stop = tl.minimum((unit - item_start) * S.tile, kv_len)
    else:  # the worker in whose stretch an item begins takes all of it
        stop, rows = kv_len, tl.where(start == 0, rows, 0)
    stop = tl.where(rows > 0, stop, 0)
    piece = Piece(first_row, rows, start, stop, kv_len - q_stop, item_start, item_stop, origin)

    finished = unit == cursor.sequence_unit + units
    sequence = cursor.sequence + finished.to(tl.int32)
    sequence_unit = tl.where(finished, unit, cursor.sequence_unit)
    return piece, Cursor(unit, cursor.stop, cursor.units, sequence, sequence_unit)


@triton.jit
def _worker_at(unit: tl.tensor, units: tl.tensor, workers: tl.tensor) -> tl.tensor:
    return ((tl.minimum(unit + 1, units).to(tl.int64) * workers - 1) // units).to(tl.int32)


@triton.jit
def find_share(piece: Piece, units: tl.tensor, workers: tl.tensor, S: tl.constexpr) -> Share:
    first = _worker_at(piece.item_start, units, workers)
    count = _worker_at(piece.item_stop - 1, units, workers) - first + 1
    return Share(piece.first_row, piece.rows, first, tl.where((piece.rows > 0) & S.split, count, 1))


@triton.jit
def load_entries(batch: Batch, piece: Piece, positions: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each position's entry in the indices or the block table; its slot, if there is neither."""
    inside = positions < piece.stop
    if S.addressing == "contiguous":
        entries = piece.origin + positions
    elif S.addressing == "indices":
        entries = tl.load(batch.indices + piece.origin + positions, inside, -1)
    else:
        row = batch.indices + piece.origin.to(tl.int64) * batch.table_stride
        entries = tl.load(row + positions // S.page_size, inside, -1)
    return entries


@triton.jit
def find_slots(
    batch: Batch, piece: Piece, entries: tl.tensor, positions: tl.tensor, S: tl.constexpr
) -> tuple:
    """The cache slots that the entries name, and which of them hold a token of this piece."""
    per_entry: tl.constexpr = S.page_size if S.addressing == "paged" else 1
    if S.addressing == "contiguous":
        present = positions < piece.stop
    else:
        present = (entries >= 0) & (entries < batch.slots // per_entry)
    return entries.to(tl.int32) * per_entry + positions % per_entry, present


@triton.jit
def slot_offsets(
    slots: tl.tensor, page_size: tl.constexpr, page_stride: tl.constexpr, stride: tl.constexpr
) -> tl.tensor:
    if page_stride == page_size * stride:
        offsets = slots.to(tl.int64) * stride
    else:
        offsets = (slots // page_size).to(tl.int64) * page_stride
        offsets += (slots % page_size).to(tl.int64) * stride
    return offsets
