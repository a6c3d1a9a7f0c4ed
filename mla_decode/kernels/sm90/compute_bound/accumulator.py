"""The two warpgroups that multiply weights by values, each for half of the output's columns.

Its accumulator is a tuple of (block_m, 128) halves for a 16-bit cache. For a narrow one it is four
of (64 words, block_m): each plane of its first 64 words, then each plane of any others.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common.arguments import Batch, Results
from ...common.combine import lay_out_partials
from ...common.output import out_pointers
from ...common.scheduler import SplitGroup, find_place
from ..combine_ends import combine_ends
from ..pipeline import Pipeline, await_full, q_rows_per_stage, read_fields, release
from ..planes import SHORTFALL, from_planes, is_narrow, planes_of, unpack
from ..ptx import grid_barrier_phase
from .mailbox import (
    FINISH,
    TILE_AFTER_RESCALE,
    Destination,
    Mailbox,
    receive,
    tokens_axis,
    warpgroup_layout,
)

_TOKENS_PER_STEP = gl.constexpr(16)


@gluon.jit
def _zero_acc(S: gl.constexpr) -> tuple:
    if is_narrow(S):
        zeros = gl.zeros([64, S.block_m], gl.float32, warpgroup_layout(64))
        acc = (zeros, zeros, zeros, zeros)
    else:
        zeros = gl.zeros([S.block_m, 128], gl.float32, warpgroup_layout(128))
        acc = (zeros, zeros)
    return acc


@gluon.jit
def _scale_rows(acc: gl.tuple, mailbox: Mailbox, slot: gl.tensor, S: gl.constexpr) -> tuple:
    factors = mailbox.factors.index(slot).load(gl.SliceLayout(tokens_axis(S), acc[0].type.layout))
    scaled = ()
    for part in gl.static_range(len(acc)):
        scaled += (acc[part] * gl.expand_dims(factors, tokens_axis(S)),)
    return scaled


@gluon.jit
def _add_16_bit_values(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, weights: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
) -> tuple:  # fmt: skip
    words, started = pipeline.latent.words.index(stage), ()
    for part in gl.static_range(2):
        values = words.slice(256 * HALF + 128 * part, 128, 1)
        started += (hopper.warpgroup_mma(weights, values, acc[part], is_async=True),)
    return hopper.warpgroup_mma_wait(0, started)


@gluon.jit
def _unpack_values(
    pipeline: Pipeline, stage: gl.tensor, WORD: gl.constexpr, TOKEN: gl.constexpr, S: gl.constexpr
) -> tuple:
    """The planes of 64 words. Where the latent values end halfway, RoPE's take the other half."""
    C: gl.constexpr = S.kv.latent
    operand: gl.constexpr = gl.DotOperandLayout(0, warpgroup_layout(64), 2)
    words = pipeline.latent.words.index(stage).slice(WORD, 64, 1).slice(TOKEN, _TOKENS_PER_STEP)
    scales = pipeline.latent.scales.index(stage)
    if C.block > 0:
        scales = scales.slice(TOKEN, _TOKENS_PER_STEP, 1)
    planes = unpack(words.permute([1, 0]), scales, WORD, 0, warpgroup_layout(64), C, S)
    if (WORD + 64) * planes_of(C) > C.width:
        is_rope = gl.arange(0, 64, gl.SliceLayout(1, operand))[:, None] >= 32
        low = words.permute([1, 0]).load(operand)  # the row runs on into the RoPE values
        high = pipeline.rope.words.index(stage).slice(TOKEN, _TOKENS_PER_STEP).permute([1, 0])
        planes = (
            gl.where(is_rope, low, planes[0]),
            gl.where(is_rope, high.load(operand), planes[1]),
        )
    return planes


@gluon.jit
def _add_narrow_values(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, weights: gl.shared_memory_descriptor,
    HALF: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    PLANES: gl.constexpr = planes_of(S.kv.latent)
    added = ()
    for part in gl.static_range(0, 4, PLANES):
        some = acc[part : part + PLANES]
        for token in gl.static_range(0, S.block_n, _TOKENS_PER_STEP):
            values = _unpack_values(pipeline, stage, (4 * HALF + part) * 64 // PLANES, token, S)
            right, started = weights.slice(token, _TOKENS_PER_STEP), ()
            for plane in gl.static_range(PLANES):
                started += (hopper.warpgroup_mma(values[plane], right, some[plane], is_async=True),)
            some = hopper.warpgroup_mma_wait(0, started + values)[:PLANES]
        added += some
    return added


@gluon.jit
def _store_columns(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor,
    values: gl.tensor, FIRST: gl.constexpr, LOW: gl.constexpr, HIGH: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """(block_m, any) values go to the columns from FIRST on that lie from LOW up to HIGH."""
    rows = gl.arange(0, S.block_m, gl.SliceLayout(1, values.type.layout))[:, None]
    columns = FIRST + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    if partials is None:
        starts = out_pointers(results, first_row + rows, S)
    else:
        starts = gl.multiple_of(partials + first_row * S.value_width, 16) + rows * S.value_width
    gl.store(starts + columns, values, (rows < count) & (columns >= LOW) & (columns < HIGH))


@gluon.jit
def _store_acc(
    results: Results, partials: gl.tensor, first_row: gl.tensor, count: gl.tensor, acc: gl.tuple,
    HALF: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """To `partials`, or if that is None to the output."""
    C: gl.constexpr = S.kv.latent
    TYPE: gl.constexpr = (results.out if partials is None else partials).dtype.element_ty
    if is_narrow(S):
        for part in gl.static_range(0, 4, planes_of(C)):
            planes = ()
            for plane in gl.static_range(planes_of(C)):
                values = acc[part + plane] * (SHORTFALL if C.block > 0 else 1.0)
                planes += (values.to(TYPE).permute([1, 0]),)
            values = from_planes(planes)
            _store_columns(
                results, partials, first_row, count, values, 256 * HALF + 64 * part, 0, C.width, S
            )
        if 256 * (HALF + 1) > C.width:
            for plane in gl.static_range(2):
                rope = acc[2 + plane].to(TYPE).permute([1, 0])
                _store_columns(
                    results, partials, first_row, count, rope, C.width + 32 * plane - 32,
                    C.width + 32 * plane, 512, S,
                )  # fmt: skip
    else:
        for part in gl.static_range(2):
            values = acc[part].to(TYPE)
            if TYPE != gl.float32:
                values = _trade(values)
            _store_columns(
                results, partials, first_row, count, values, 256 * HALF + 128 * part, 0, 512, S
            )


@gluon.jit
def _trade(values: gl.tensor) -> gl.tensor:
    """Each four threads of a product's result trade values, so that each can store 16 bytes."""
    traded: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32], [0, 64]],
        [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 128],
    )  # fmt: skip
    return gl.convert_layout(values, traded)


@gluon.jit
def accumulate(
    batch: Batch, results: Results, pipeline: Pipeline, mailbox: Mailbox, HALF: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    step, message, more, phase = 0, 0, 1, grid_barrier_phase()
    while more != 0:
        for _ in range(S.block_m // q_rows_per_stage(S)):
            await_full(pipeline, step, S)
            release(pipeline.empty, step)
            step += 1

        acc, kind = _zero_acc(S), receive(mailbox, message)
        while kind != FINISH:
            stage, slot = step % S.stages, message & 1
            if kind == TILE_AFTER_RESCALE:
                acc = _scale_rows(acc, mailbox, slot, S)
            if is_narrow(S):
                acc = _add_narrow_values(acc, pipeline, stage, mailbox.weights.index(slot), HALF, S)
            else:
                acc = _add_16_bit_values(acc, pipeline, stage, mailbox.weights.index(slot), HALF)
            release(pipeline.empty, step)
            step, message = step + 1, message + 1
            kind = receive(mailbox, message)

        acc = _scale_rows(acc, mailbox, message & 1, S)
        to = Destination(*read_fields(mailbox.notes.index(message & 1), 4))
        if to.is_partial != 0:
            _store_acc(
                results, lay_out_partials(results, S).acc, to.first_row, to.rows, acc, HALF, S
            )
        else:
            _store_acc(results, None, to.first_row, to.rows, acc, HALF, S)
        message, more = message + 1, to.more

    notes = read_fields(mailbox.notes.index((message - 1) & 1), 12)
    ends = (SplitGroup(*notes[4:8]), SplitGroup(*notes[8:]))
    combine_ends(results, ends, find_place(batch.q_blocks, S), phase, HALF, 2, S)
