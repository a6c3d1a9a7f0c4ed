"""The decode kernel for Hopper, in Gluon: one launch that reads, attends and merges.

Four warps copy into a ring in shared memory, running ahead across sequences. The others attend,
with tokens as the rows of each product, and at the end each merges its part of the shared items.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .hopper_ptx import grid_arrive, grid_barrier_phase, grid_wait, warp_uniform
from .hopper_ring import (
    COPY_WARPS,
    Ring,
    Sources,
    allocate_ring,
    await_filled,
    fill_ring,
    prefetch_extents,
    prefetch_guess,
    read_header,
    release,
)
from .hopper_softmax import BOOST, allocate_exchange, scale_rows, weigh_tile
from .hopper_tiles import (
    MXFP4_SHORTFALL,
    Columns,
    add_values,
    from_planes,
    hold_q,
    operand_type,
    planes_of,
    product_layout,
    scale_planes,
    tile_scores,
    to_key_planes,
)
from .merge import (
    Results,
    clear_padding,
    finish_rows,
    lay_out_results,
    merge_block,
    record_row,
    store_stats,
)
from .schedule import Batch, Share, find_share
from .softmax import LOG2_E, LOWEST, hide_unseen, normalizer
from .spec import LATENT, UNSPECIALIZED_POINTERS, UNSPECIALIZED_SIZES

_COPY_REGISTERS = gl.constexpr(72)


@gluon.jit
def _read_q(columns: Columns, stage: gl.tensor, Q_TYPE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    width: gl.constexpr = columns.words.shape[2] * planes_of(S)
    threads: gl.constexpr = 32 * S.warps // S.rows  # to a row of Q
    across: gl.constexpr = threads // planes_of(S)
    run: gl.constexpr = min(8, width // threads)
    layout: gl.constexpr = gl.BlockedLayout([1, run], [32 // across, across], [S.warps, 1], [1, 0])
    parts = columns.words.index(stage).slice(0, S.rows * planes_of(S)).load(layout)
    return parts.to(Q_TYPE, bitcast=True).reshape([S.rows, width])


@gluon.jit
def _stage_q(ring: Ring, stage: gl.tensor, Q_TYPE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Move Q from the ring to its planes. Returns the factor that each row's scores then lack."""
    latent, rope = _read_q(ring.latent, stage, Q_TYPE, S), _read_q(ring.rope, stage, Q_TYPE, S)
    per_row: gl.constexpr = gl.SliceLayout(0, product_layout(S.tile, S))
    lacking = gl.full([S.rows], 1.0, gl.float32, per_row)
    if Q_TYPE != operand_type(S) or S.kv_format == "mxfp4":
        latent, rope = latent.to(gl.float32), rope.to(gl.float32)
        largest = gl.max(gl.abs(latent), 1)
        largest = gl.maximum(
            largest, gl.convert_layout(gl.max(gl.abs(rope), 1), largest.type.layout)
        )
        factor, inverse = normalizer(largest, 14)
        latent *= factor[:, None]
        rope *= gl.convert_layout(factor, gl.SliceLayout(1, rope.type.layout))[:, None]
        lacking = gl.convert_layout(inverse, per_row)
    latent_planes = to_key_planes(latent.to(operand_type(S)), S)
    rope_planes = to_key_planes(rope.to(operand_type(S)), S)
    for plane in gl.static_range(planes_of(S)):
        ring.latent.q.index(plane).store(latent_planes[plane])
        ring.rope.q.index(plane).store(rope_planes[plane])
    if planes_of(S) == 1:
        hopper.fence_async_shared()
    return lacking


@gluon.jit
def _store_rows(pointer: gl.tensor, values: gl.tensor, count: gl.tensor) -> None:
    rows = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    columns = gl.arange(0, LATENT, gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(gl.multiple_of(pointer, 16) + rows * LATENT + columns, values, rows < count)


@gluon.jit
def _store_record(pointer: gl.tensor, sums: gl.tuple, count: gl.tensor, S: gl.constexpr) -> None:
    planes = ()
    for plane in gl.static_range(planes_of(S)):
        planes += (sums[plane].permute([1, 0]),)
    _store_rows(pointer, from_planes(planes, S), count)


@gluon.jit
def _store_output(
    pointer: gl.tensor,
    sums: gl.tuple,
    count: gl.tensor,
    staging: gl.shared_memory_descriptor,
    S: gl.constexpr,
) -> None:
    """16-bit values go through shared memory, where Q was, to fill 16-byte stores."""
    out_type: gl.constexpr = pointer.dtype.element_ty
    layout: gl.constexpr = gl.BlockedLayout([1, 8 // planes_of(S)], [1, 32], [S.warps, 1], [1, 0])
    for plane in gl.static_range(planes_of(S)):
        values = sums[plane].permute([1, 0]).to(out_type)
        staging.index(plane).store(values.to(staging.dtype, bitcast=True))
    planes = ()
    for plane in gl.static_range(planes_of(S)):
        planes += (staging.index(plane).load(layout).to(out_type, bitcast=True),)
    _store_rows(pointer, from_planes(planes, S), count)


@gluon.jit
def _merge_part(
    results: Results, share: Share, phase: gl.tensor, PIECES: gl.constexpr, S: gl.constexpr
) -> None:
    """Merge this worker's part of an item, in blocks that each take one trip to L2."""
    worker, lane = gl.program_id(0) // S.lanes, gl.program_id(0) % S.lanes
    block: gl.constexpr = 16 * LATENT // PIECES  # outputs
    width: gl.constexpr = min(block // S.warps, LATENT)  # of each of a block's runs
    deep: gl.constexpr = min(max(PIECES // S.warps, 1), 32)  # threads that divide the pieces
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 4], [deep, 1, 32 // deep], [1, S.warps, 1], [2, 0, 1]
    )
    pieces = gl.arange(0, PIECES, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    runs = gl.arange(0, block // width, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    within = gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    first = (worker - share.first_worker) * block
    while first < share.rows * LATENT:
        starts = gl.multiple_of(first, 4) + runs[None, :][:, :, None] * width
        merge_block(results, share, lane, 1, pieces, starts, within, S, grid_wait, phase)
        first += share.workers * block


@gluon.jit
def _merge_ends(
    results: Results, continued: Share, opened: Share, phase: gl.tensor, S: gl.constexpr
) -> None:
    """Merge the items at this stretch's two ends. One that is not shared has no workers."""
    ends = (continued.workers > 0).to(gl.int32) + (opened.workers > 0).to(gl.int32)
    grid_arrive(ends > 0)
    share = continued
    if continued.workers == 0:
        share = opened
    for _end in range(ends):
        # A float's exponent, so that one jump replaces a chain of tests in cold code.
        bit_length = ((share.workers - 1).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 126
        for level in gl.static_range(1, 9):  # blocks that suit 2, 4, ... 256 pieces
            if bit_length == level:
                _merge_part(results, share, phase, 1 << level, S)
        share = opened


@gluon.jit
def _attend(
    sources: Sources,
    batch: Batch,
    ring: Ring,
    results: Results,
    sm_scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    worker, lane = gl.program_id(0) // S.lanes, gl.program_id(0) % S.lanes
    layout: gl.constexpr = product_layout(S.tile, S)
    sums_layout: gl.constexpr = product_layout(LATENT // planes_of(S), S)
    tokens = gl.arange(0, S.tile, gl.SliceLayout(1, layout))
    rows = gl.arange(0, S.rows, gl.SliceLayout(0, layout))
    exchange = allocate_exchange(S)
    if S.kv_format == "fp8":
        kv_scale = gl.load(sources.kv_scale)
    else:
        kv_scale = gl.to_tensor(MXFP4_SHORTFALL if S.kv_format == "mxfp4" else 1.0)
    phase = grid_barrier_phase() if S.split else worker
    prefetch_guess(sources, batch, S)
    columns = gl.arange(0, LATENT, gl.BlockedLayout([4], [32], [S.warps], [0]))
    clear_padding(results, batch, gl.program_id(0), gl.num_programs(0), columns, S)

    step, more = 0, 1
    continued = Share(step, step, step, step)  # the items at this stretch's two ends
    opened = continued
    while more != 0:
        await_filled(ring, step, S)
        piece, units, more = read_header(ring, step % S.stages, S)
        scale = _stage_q(ring, step % S.stages, results.out.dtype.element_ty, S)
        scale = scale * (sm_scale * LOG2_E) * kv_scale
        release(ring.drained, step, S)
        step += 1
        held_latent, held_rope = hold_q(ring.latent, S), hold_q(ring.rope, S)
        share = find_share(piece, units, gl.num_programs(0) // S.lanes, S)
        seen_by_all = gl.minimum(piece.stop, piece.diagonal + piece.first_row // S.heads + 1)

        top = gl.full([S.rows], LOWEST, gl.float32, rows.type.layout)
        totals = gl.zeros([S.tile, S.rows], gl.float32, layout)
        sums = ()
        for _ in gl.static_range(planes_of(S)):
            sums += (gl.zeros([LATENT // planes_of(S), S.rows], gl.float32, sums_layout),)
        for first in range(piece.start, piece.stop, S.tile):
            stage = warp_uniform(step % S.stages)
            await_filled(ring, step, S)
            if S.addressing == "contiguous":
                present = first + tokens < piece.stop
            else:
                present = ring.present.index(stage).load(tokens.type.layout) != 0
            scores = tile_scores(ring.latent, ring.rope, held_latent, held_rope, stage, S)
            scores *= scale[None, :]
            if S.addressing != "contiguous" or first + S.tile > seen_by_all:
                scores = hide_unseen(scores, piece, first + tokens, present, rows, S)
            is_first = first == piece.start
            top, totals, sums = weigh_tile(scores, top, totals, sums, is_first, exchange, S)
            sums = add_values(ring.latent, stage, exchange.weights, sums, S)
            release(ring.drained, step, S)
            step += 1

        if S.split and share.workers > 1:  # Triton 3.6 crashes on a branch that it finds dead later
            record = record_row(share, worker - share.first_worker, lane, S)
            sums = scale_planes(sums, kv_scale / BOOST, S)
            _store_record(results.sums + record * LATENT, sums, share.rows, S)
            store_stats(results, record, share, rows, top, gl.sum(totals, 0))
            if share.first_worker < worker:
                continued = share
            else:
                opened = share
        else:
            inverse = finish_rows(
                results, share, rows, rows < share.rows, top, gl.sum(totals, 0), S
            )
            exchange.factors.store(inverse * (kv_scale / BOOST))
            sums = scale_rows(sums, exchange, S)
            out = results.out + share.first_row.to(gl.int64) * LATENT
            _store_output(out, sums, share.rows, ring.latent.q, S)

    if S.split:
        _merge_ends(results, continued, opened, phase, S)


@gluon.jit(
    do_not_specialize=UNSPECIALIZED_SIZES, do_not_specialize_on_alignment=UNSPECIALIZED_POINTERS
)
def hopper_kernel(
    q: gl.tensor, q_token_stride: gl.tensor, q_head_stride: gl.tensor,
    kv: gl.tensor, kv_scale: gl.tensor, sm_scale: gl.tensor,
    qo_indptr: gl.tensor, kv_extents: gl.tensor, indices: gl.tensor,
    size: gl.tensor, total_q: gl.tensor, slots: gl.tensor, capacity: gl.tensor,
    table_stride: gl.tensor, out: gl.tensor, lse: gl.tensor, scratch: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    """Grid: (lanes * workers,), launched cooperatively if `S.split`."""
    batch = Batch(qo_indptr, kv_extents, indices, size, total_q, slots, capacity, table_stride)
    prefetch_extents(batch, S)
    word: gl.constexpr = gl.pointer_type(operand_type(S))
    q, kv = q.to(word, bitcast=True), kv.to(word, bitcast=True)
    sources = Sources(q, kv, kv_scale, q_token_stride, q_head_stride)
    ring = allocate_ring(S)

    results = lay_out_results(out, lse, scratch, gl.num_programs(0) // S.lanes, S)
    gl.warp_specialize(
        [
            (_attend, (sources, batch, ring, results, sm_scale, S)),
            (fill_ring, (sources, batch, ring, S)),
        ],
        [COPY_WARPS],
        [_COPY_REGISTERS],
    )
