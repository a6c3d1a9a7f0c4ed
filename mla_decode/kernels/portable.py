"""The decode kernel for every target, in plain Triton. `merge_kernel` finishes what it splits.

Tokens are the rows of both products. With heads as rows, AMD's waves would each repeat all of QK.
"""

import triton
import triton.language as tl

from .merge import (
    Results,
    clear_padding,
    finish_rows,
    lay_out_results,
    leave_note,
    record_row,
    store_stats,
)
from .portable_tiles import as_operand, load_q, load_tile, product
from .schedule import (
    Batch,
    Share,
    find_share,
    find_slots,
    find_stretch,
    load_entries,
    take_piece,
)
from .softmax import LOG2_E, LOWEST, hide_unseen, softmax_step
from .spec import LATENT, UNSPECIALIZED_POINTERS, UNSPECIALIZED_SIZES


@triton.jit
def _store_piece(
    results: Results,
    share: Share,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    S: tl.constexpr,
) -> None:
    rows = tl.arange(0, S.rows)
    offsets = rows[None, :] * LATENT + tl.arange(0, LATENT)[:, None]
    wanted = rows < share.rows
    if S.split and share.workers > 1:
        worker, lane = tl.program_id(0) // S.lanes, tl.program_id(0) % S.lanes
        record = record_row(share, worker - share.first_worker, lane, S)
        tl.store(results.sums + record * LATENT + offsets, sums, wanted[None, :])
        store_stats(results, record, share, rows, top, total)
    else:
        sums *= finish_rows(results, share, rows, wanted, top, total, S)[None, :]
        out = results.out + share.first_row.to(tl.int64) * LATENT
        tl.store(out + offsets, sums, wanted[None, :])


@triton.jit(
    do_not_specialize=UNSPECIALIZED_SIZES, do_not_specialize_on_alignment=UNSPECIALIZED_POINTERS
)
def portable_kernel(
    q: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    kv: tl.tensor, kv_scale: tl.tensor, sm_scale: tl.tensor,
    qo_indptr: tl.tensor, kv_extents: tl.tensor, indices: tl.tensor,
    size: tl.tensor, total_q: tl.tensor, slots: tl.tensor, capacity: tl.tensor,
    table_stride: tl.tensor, out: tl.tensor, lse: tl.tensor, scratch: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (lanes * workers,)."""
    BOOST: tl.constexpr = 2.0**8 if S.arithmetic == "native-fp8" else 2.0**14
    program, programs = tl.program_id(0), tl.num_programs(0)
    worker, lane, workers = program // S.lanes, program % S.lanes, programs // S.lanes
    batch = Batch(qo_indptr, kv_extents, indices, size, total_q, slots, capacity, table_stride)
    results = lay_out_results(out, lse, scratch, workers, S)
    value_scale = tl.load(kv_scale) if S.kv_format == "fp8" or S.kv_format == "fp8_fnuz" else 1.0
    if S.kv_format == "mxfp4":
        kv = kv.to(tl.pointer_type(tl.int32), bitcast=True)
    clear_padding(results, batch, program, programs, tl.arange(0, LATENT), S)

    cursor = find_stretch(batch, worker, workers, tl.arange(0, 256), S)
    unfinished = Share(program * 0, program * 0, program * 0, program * 0)
    while cursor.unit < cursor.stop:
        piece, cursor = take_piece(batch, cursor, lane, S)
        limbs, scale = load_q(q, q_token_stride, q_head_stride, piece, S)
        scale = scale * (sm_scale * LOG2_E) * value_scale
        top = tl.full([S.rows], LOWEST, tl.float32)
        totals = tl.zeros([S.tile, S.rows], tl.float32)
        sums = tl.zeros([LATENT, S.rows], tl.float32)
        # Counted from zero, or Triton 3.9 loses track of alignment and loads single elements.
        for step in range(tl.cdiv(piece.stop - piece.start, S.tile)):
            positions = piece.start + step * S.tile + tl.arange(0, S.tile)
            entries = load_entries(batch, piece, positions, S)
            tile_slots, present = find_slots(batch, piece, entries, positions, S)
            latent, rope = load_tile(kv, kv_scale, tile_slots, present, S)
            scores = tl.zeros([S.tile, S.rows], tl.float32)
            for limb in tl.static_range(len(limbs)):
                scores = product(latent, limbs[limb][0], product(rope, limbs[limb][1], scores))
            scores *= scale[None, :]
            scores = hide_unseen(scores, piece, positions, present, tl.arange(0, S.rows), S)
            weights, decay, top, totals = softmax_step(scores, top, totals, BOOST)
            sums = product(latent.T, as_operand(weights, S), sums * decay[None, :])

        share = find_share(piece, cursor.units, workers, S)
        _store_piece(results, share, top, tl.sum(totals, 0), sums * (value_scale / BOOST), S)
        if (share.workers > 1) & (share.first_worker == worker):
            unfinished = share
    if S.split:
        leave_note(results, program, unfinished)
