"""Where a piece's result goes, and how the pieces of a shared item become one output.

Only a worker's first and last pieces can be shared, so it needs two records of scratch. A record
is the softmax's state for `rows` rows: their weighted sums, and each one's maximum and total.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .schedule import Batch, Share
from .softmax import LN_2, LOWEST
from .spec import LATENT


class Results(NamedTuple):
    out: tl.tensor  # (total_q * heads, 512)
    lse: tl.tensor  # (total_q * heads,)
    sums: tl.tensor  # (records * rows, 512)
    stats: tl.tensor  # (records * rows, 2): maximum, total
    notes: tl.tensor  # int32, four per program: the Share that the worker leaves unfinished


@triton.jit
def lay_out_results(
    out: tl.tensor, lse: tl.tensor, scratch: tl.tensor, workers: tl.tensor, S: tl.constexpr
) -> Results:
    rows = workers * (2 * S.lanes * S.rows)
    stats = scratch + rows * LATENT
    notes = (stats + rows * 2).to(tl.pointer_type(tl.int32), bitcast=True)
    return Results(out, lse, scratch, stats, notes)


@triton.jit
def record_row(share: Share, piece: tl.tensor, lane: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The first scratch row of a shared item's piece number `piece`.

    The next shared item starts at this one's last worker or later, so their records never meet.
    """
    return ((2 * share.first_worker + piece) * S.lanes + lane) * S.rows


@triton.jit
def store_stats(
    results: Results,
    record: tl.tensor,
    share: Share,
    rows: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
) -> None:
    tl.store(results.stats + (record + rows) * 2, top, rows < share.rows)
    tl.store(results.stats + (record + rows) * 2 + 1, total, rows < share.rows)


@triton.jit
def _load_stats(results: Results, rows: tl.tensor, present: tl.tensor) -> tuple:
    """Each row's maximum and total, in one load."""
    both = tl.load(results.stats.to(tl.pointer_type(tl.int64), bitcast=True) + rows, present, 0)
    top = both.to(tl.int32).to(tl.float32, bitcast=True)
    total = (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(present, top, LOWEST), total


@triton.jit
def finish_rows(
    results: Results,
    share: Share,
    rows: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Store the LSE, and return what to multiply the sums by: -inf and 0 for an empty row."""
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    if S.with_lse:
        lse = tl.where(empty, float("-inf"), (top + tl.log2(total)) * LN_2)
        tl.store(results.lse + share.first_row + rows, lse, wanted)
    return tl.where(empty, 0.0, 1 / total)


@triton.jit
def clear_padding(
    results: Results,
    batch: Batch,
    program: tl.tensor,
    programs: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Give 0 and -inf to the rows of q that qo_indptr assigns to no sequence."""
    if S.ragged:
        low = tl.minimum(tl.maximum(tl.load(batch.qo_indptr), 0), batch.total_q)
        high = tl.minimum(tl.maximum(tl.load(batch.qo_indptr + batch.size), low), batch.total_q)
        low, high = low.to(tl.int32) * S.heads, high.to(tl.int32) * S.heads
        for spare in range(program, batch.total_q * S.heads - (high - low), programs):
            row = tl.where(spare < low, spare, high - low + spare).to(tl.int64)
            tl.store(results.out + row * LATENT + columns, 0.0)
            if S.with_lse:
                tl.store(results.lse + row, float("-inf"))


@triton.jit
def merge_block(
    results: Results,
    share: Share,
    lane: tl.tensor,
    rounds: tl.tensor,
    pieces: tl.tensor,
    starts: tl.tensor,
    within: tl.tensor,
    S: tl.constexpr,
    WAIT: tl.constexpr,
    phase: tl.tensor,
) -> None:
    """Merge runs of an item's outputs, from P pieces in each of `rounds`.

    `pieces` is (P, 1, 1). The runs begin at elements `starts`, (1, R, 1), and span `within`,
    (1, 1, W), inside one row. If others are still writing records, `WAIT(phase)` waits for them.
    It is called last thing before the loads, so that the wait hides all the work that leads there.
    """
    rows = starts // LATENT
    wanted = rows < share.rows
    total = (starts * 0).to(tl.float32)
    top = total + LOWEST
    merged = ((starts + within) * 0).to(tl.float32)
    pitch: tl.constexpr = S.lanes * S.rows
    for done in range(0, rounds * pieces.shape[0], pieces.shape[0]):
        record = record_row(share, done, lane, S)
        present = wanted & (pieces < share.workers - done)
        sums = results.sums + (record * LATENT + starts) + (pieces * (pitch * LATENT) + within)
        if WAIT is not None:
            WAIT(phase)
        sums = tl.load(sums, present, 0.0)
        tops, totals = _load_stats(results, record + rows + pieces * pitch, present)
        new_top = tl.maximum(top, tl.max(tops, 0)[None, :, :])
        decay, weights = tl.exp2(top - new_top), tl.exp2(tops - new_top)
        total = total * decay + tl.sum(weights * totals, 0)[None, :, :]
        merged = merged * decay + tl.sum(weights * sums, 0)[None, :, :]
        top = new_top
    inverse = finish_rows(results, share, rows, wanted & (starts % LATENT == 0), top, total, S)
    out = results.out + share.first_row.to(tl.int64) * LATENT
    tl.store(out + starts + within, merged * inverse, wanted)


@triton.jit
def leave_note(results: Results, program: tl.tensor, share: Share) -> None:
    for field in tl.static_range(4):
        tl.store(results.notes + program * 4 + field, share[field])


@triton.jit(do_not_specialize=["workers"])
def merge_kernel(
    out: tl.tensor, lse: tl.tensor, scratch: tl.tensor, workers: tl.tensor, S: tl.constexpr
) -> None:
    """The portable kernel's second launch. Grid: (lanes * workers, rows)."""
    program, row = tl.program_id(0), tl.program_id(1)
    results = lay_out_results(out, lse, scratch, workers, S)
    note = results.notes + program * 4
    share = Share(tl.load(note), tl.load(note + 1), tl.load(note + 2), tl.load(note + 3))
    if (share.workers > 1) & (row < share.rows):
        pieces = tl.arange(0, 16)[:, None, None]
        starts = row * LATENT + tl.arange(0, LATENT // 4)[None, :, None] * 4
        within = tl.arange(0, 4)[None, None, :]
        lane, rounds = program % S.lanes, tl.cdiv(share.workers, 16)
        merge_block(results, share, lane, rounds, pieces, starts, within, S, None, 0)
