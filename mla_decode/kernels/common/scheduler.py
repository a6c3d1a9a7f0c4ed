"""Split-KV scheduling: who reads which tokens, worked out by every program for itself.

The batch is laid end to end on a line of *steps*. A *work item* is one pass over a sequence, for
`block_m * q_blocks` of its query rows; it takes a step per tile, then some for its overhead.
Each *partition* takes an equal range of the line, which cuts the items there into *splits*. A
sequence with no keys or no queries takes no steps.

Every index is clamped as it is loaded, so no value can send a program outside its buffers.
Callers pass the index vectors in, so that Gluon kernels can share this code.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Batch, Source

# Sums of steps saturate here, far beyond any real batch, so wild lengths cannot overflow them.
_MOST_STEPS = tl.constexpr(2**30 - 1)
_DIES = tl.constexpr(8)  # of an MI300X or MI355X. Each has an L2 of its own.


class Place(NamedTuple):
    """A program's place in the grid, which is (partitions * q_blocks,)."""

    partition: tl.tensor
    partitions: tl.tensor
    q_block: tl.tensor
    q_blocks: tl.tensor


class Extent(NamedTuple):
    """The keys, queries and steps of one sequence, or of a vector of them."""

    origin: tl.tensor  # its start in the cache or the indices, or its row in the table
    kv_len: tl.tensor  # with a second cache, that one's positions follow from the next whole tile
    first_len: tl.tensor  # in the first cache
    q_start: tl.tensor
    q_stop: tl.tensor
    item_steps: tl.tensor
    steps: tl.tensor


class Cursor(NamedTuple):
    """A partition's place on the line."""

    step: tl.tensor
    stop: tl.tensor  # where its range ends
    steps: tl.tensor  # the whole line's length, with any idle steps at its end
    sequence: tl.tensor
    sequence_step: tl.tensor  # where that sequence begins
    idle_tokens: tl.tensor  # of q, in the whole batch: those that no split will write


class Split(NamedTuple):
    """One program's share of a work item: its query rows, and a range of the keys."""

    first_row: tl.tensor  # token * heads + head
    rows: tl.tensor
    start: tl.tensor  # positions in the sequence
    stop: tl.tensor
    diagonal: tl.tensor  # under a causal mask, query token t sees positions up to diagonal + t
    item_start: tl.tensor  # steps
    item_stop: tl.tensor
    origin: tl.tensor
    first_len: tl.tensor


class Span(NamedTuple):
    """A split's positions in one cache."""

    origin: tl.tensor
    start: tl.tensor
    stop: tl.tensor


class SplitGroup(NamedTuple):
    """The output rows of an item, and the consecutive partitions that share it."""

    first_row: tl.tensor
    rows: tl.tensor
    first_partition: tl.tensor
    splits: tl.tensor


@triton.jit
def find_place(q_blocks: tl.tensor, S: tl.constexpr) -> Place:
    """The Q blocks of a partition read the same tokens, so they should have the same L2.

    gfx942 and gfx950 run program i on die i mod 8, so there the programs are counted die by die.
    If the partitions are no multiple of 8, up to seven of them lie across the end of a die.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    if not S.many_q_blocks:
        q_blocks = program * 0 + 1
    elif S.arch == "gfx942" or S.arch == "gfx950":
        die = program % _DIES
        on_earlier_dies = die * (programs // _DIES) + tl.minimum(die, programs % _DIES)
        program = on_earlier_dies + program // _DIES
    return Place(program // q_blocks, programs // q_blocks, program % q_blocks, q_blocks)


@triton.jit
def load_clamped(pointer: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointer), low), high).to(tl.int32)


@triton.jit
def _count_selected(source: Source, token: tl.tensor) -> tl.tensor:
    """How many of its top-k indices a query token reads."""
    if source.extents is None:
        count = token * 0 + source.capacity
    else:
        count = load_clamped(source.extents + token // source.entry_tokens, 0, source.capacity)
    return count


@triton.jit
def measure(batch: Batch, sequence: tl.tensor, place: Place, S: tl.constexpr) -> Extent:
    """The extent of a sequence, or of a vector of them. One beyond the batch has no queries.

    Its number is clamped and not masked, as masked loads would wait for each other on AMD.
    """
    kv, at = batch.kv, tl.minimum(sequence, batch.size - 1)
    origin = at
    if S.addressing == "topk":
        first_len = _count_selected(kv, at)
    elif S.addressing == "paged":
        first_len = load_clamped(kv.extents + at, 0, kv.capacity)
    else:
        origin = load_clamped(kv.extents + at, 0, kv.capacity)
        first_len = load_clamped(kv.extents + at + 1, origin, kv.capacity) - origin
    kv_len = first_len
    if S.extra is not None:
        kv_len = (first_len + (S.block_n - 1)) // S.block_n * S.block_n
        kv_len += _count_selected(batch.extra, at)
    if batch.qo_indptr is None:
        q_start, q_stop = at * batch.q_len, (at + 1) * batch.q_len
    else:
        q_start = load_clamped(batch.qo_indptr + at, 0, batch.total_q)
        q_stop = load_clamped(batch.qo_indptr + at + 1, q_start, batch.total_q)
    q_stop = tl.where(sequence < batch.size, q_stop, q_start)
    item_steps = (tl.maximum(kv_len, 0) + (S.block_n - 1)) // S.block_n + S.upkeep_steps
    items = tl.maximum((q_stop - q_start) * S.heads - 1, 0) // (S.block_m * place.q_blocks) + 1
    steps = tl.minimum(items.to(tl.int64) * item_steps, _MOST_STEPS).to(tl.int32)
    steps = tl.where((kv_len > 0) & (q_stop > q_start), steps, 0)
    return Extent(origin, kv_len, first_len, q_start, q_stop, item_steps, steps)


@triton.jit
def _first_fall(batch: Batch, sequences: tl.tensor) -> tl.tensor:
    at = tl.minimum(sequences, batch.size - 1)
    falls = tl.load(batch.qo_indptr + at + 1) < tl.load(batch.qo_indptr + at)
    return tl.min(tl.where(falls, at, batch.size), 0)


@triton.jit
def count_live(batch: Batch, near: tl.tensor, far: tl.tensor) -> tl.tensor:
    """The batch ends where qo_indptr first falls. What follows is stale, and may name real rows.

    `near` and `far` are aranges: a short one for the first sequences, a long one for any others.
    """
    live = batch.size
    if batch.qo_indptr is not None:
        live = _first_fall(batch, near)
        for first in range(near.shape[0], batch.size, far.shape[0]):
            live = tl.minimum(live, _first_fall(batch, first + far))
    return live


@triton.jit
def _add_steps(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a + b, _MOST_STEPS)


@triton.jit
def _count_work(extents: Extent, live: tl.tensor) -> tuple:
    """Each sequence's steps, and the query tokens of all that have any."""
    steps = tl.where(live, extents.steps, 0)
    return steps, tl.sum(tl.where(steps > 0, extents.q_stop - extents.q_start, 0), 0)


@triton.jit
def _skip_finished(
    ends: tl.tensor, step: tl.tensor, sequence: tl.tensor, sequence_step: tl.tensor
) -> tuple:
    """Passes the sequences that end by `step`. Gives the next one, and the step where it begins."""
    finished = ends <= step
    sequence += tl.sum(finished.to(tl.int32), 0)
    return sequence, tl.max(tl.where(finished, ends, sequence_step), 0)


@triton.jit
def find_range(
    batch: Batch, place: Place, near: tl.tensor, far: tl.tensor, S: tl.constexpr
) -> Cursor:
    """A cursor at the start of this partition's range. The aranges are as for `count_live`."""
    extents = measure(batch, near, place, S)
    live = count_live(batch, near, far)
    counts, busy = _count_work(extents, near < live)
    ends = tl.associative_scan(counts, 0, _add_steps)
    used = tl.max(ends, 0)
    for first in range(near.shape[0], live, far.shape[0]):
        more, tokens = _count_work(measure(batch, first + far, place, S), first + far < live)
        used, busy = _add_steps(used, tl.reduce(more, 0, _add_steps)), busy + tokens
    partition, partitions = place.partition, place.partitions
    steps = tl.maximum(used, partitions * S.upkeep_steps)  # a shorter range would not pay its way
    each, spare = steps // partitions, steps % partitions  # so that no product can overflow
    start = partition * each + partition * spare // partitions
    stop = (partition + 1) * each + (partition + 1) * spare // partitions
    if S.upkeep_steps > 1:  # an item's first and last splits then pay for its upkeep alike
        start, stop = tl.maximum(start - S.upkeep_steps // 2, 0), stop - S.upkeep_steps // 2
    start, stop = tl.minimum(start, used), tl.minimum(stop, used)

    sequence, sequence_step = _skip_finished(ends, start, 0, 0)
    scanned = partition * 0 + near.shape[0]
    while (sequence == scanned) & (start < stop):
        ends = tl.associative_scan(measure(batch, scanned + near, place, S).steps, 0, _add_steps)
        sequence, sequence_step = _skip_finished(
            ends + sequence_step, start, sequence, sequence_step
        )
        scanned += near.shape[0]
    sequence = tl.where(start < stop, sequence, batch.size)
    sequence_step = tl.where(start < stop, sequence_step, start)  # or a split would step back
    return Cursor(start, stop, steps, sequence, sequence_step, batch.total_q - busy)


@triton.jit
def take_split(
    batch: Batch, cursor: Cursor, place: Place, near: tl.tensor, S: tl.constexpr
) -> tuple:
    """The split at the cursor, and the cursor behind it. An empty range gives one with no rows."""
    sequence = cursor.sequence
    extent = measure(batch, sequence, place, S)
    while (extent.steps == 0) & (sequence < batch.size):
        busy = measure(batch, sequence + near, place, S).steps > 0
        sequence += tl.min(tl.where(busy, near, near.shape[0]), 0)
        extent = measure(batch, sequence, place, S)
    item = 0
    if extent.steps > extent.item_steps:  # seldom, and the division is on the way to the first tile
        item = (cursor.step - cursor.sequence_step) // extent.item_steps
    item_start = cursor.sequence_step + item * extent.item_steps
    item_stop = item_start + extent.item_steps
    step = tl.minimum(item_stop, cursor.stop)

    first_row = extent.q_start * S.heads + (item * place.q_blocks + place.q_block) * S.block_m
    rows = tl.minimum(extent.q_stop * S.heads - first_row, S.block_m)
    start = (cursor.step - item_start) * S.block_n
    if S.split:
        stop = tl.minimum((step - item_start) * S.block_n, extent.kv_len)
    else:  # the partition in whose range an item begins takes all of it
        stop, rows = extent.kv_len, tl.where(start == 0, rows, 0)
    total_len = extent.kv_len
    if S.shard is not None:
        total_len = load_clamped(
            batch.total_lengths + tl.minimum(sequence, batch.size - 1), 0, _MOST_STEPS
        )
    split = Split(
        first_row, rows, start, tl.where(rows > 0, stop, 0), total_len - extent.q_stop,
        item_start, item_stop, extent.origin, extent.first_len,
    )  # fmt: skip

    finished = step == cursor.sequence_step + extent.steps
    sequence_step = tl.where(finished, step, cursor.sequence_step)
    sequence += finished.to(tl.int32)
    return split, Cursor(
        step, cursor.stop, cursor.steps, sequence, sequence_step, cursor.idle_tokens
    )


@triton.jit
def first_span(split: Split, S: tl.constexpr) -> Span:
    """The split's positions in the first cache."""
    stop = split.stop
    if S.extra is not None:
        stop = tl.minimum(stop, split.first_len)
    return Span(split.origin, split.start, stop)


@triton.jit
def extra_span(split: Split, S: tl.constexpr) -> Span:
    """The split's positions in the second cache. It is empty if the split ends in the first."""
    before = (split.first_len + (S.block_n - 1)) // S.block_n * S.block_n
    return Span(split.origin, tl.maximum(split.start - before, 0), split.stop - before)


@triton.jit
def _partition_at(step: tl.tensor, steps: tl.tensor, place: Place) -> tl.tensor:
    return ((tl.minimum(step + 1, steps).to(tl.int64) * place.partitions - 1) // steps).to(tl.int32)


@triton.jit
def find_group(split: Split, steps: tl.tensor, place: Place, S: tl.constexpr) -> SplitGroup:
    """The partitions that share this split's item, on a line of so many steps."""
    first = _partition_at(split.item_start + S.upkeep_steps // 2, steps, place)
    count = _partition_at(split.item_stop - 1 + S.upkeep_steps // 2, steps, place) - first + 1
    count = tl.where((split.rows > 0) & S.split, count, 1)
    return SplitGroup(split.first_row, split.rows, first, count)
