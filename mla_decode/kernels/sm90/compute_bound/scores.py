"""The scorer's product.

The last tile's weights are posted only once most of this product is under way. Then the tensor
cores multiply them by the values during this tile's softmax, when they would otherwise be idle.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..pipeline import Columns, Pipeline, q_columns_in_registers, restate
from ..planes import load_key_scale, planes_of, scales_scores, unpack
from ..ptx import warp_number
from .mailbox import Mailbox, post, warpgroup_layout

_POST_AT_COLUMN = gl.constexpr(384)
_ROWS_16_BYTES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def take_16_bit_q(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> tuple:
    """From the two stages at `step`, 32 rows each, into buffers. Returns the first columns instead.

    Those stay in registers, 64 at a time. Each pair of warps loads its rows from its own stage.
    """
    in_registers: gl.constexpr = q_columns_in_registers(S.kv.latent, S)
    for half in gl.static_range(2):
        stage = (step + half) % S.stages
        rest = pipeline.latent.words.index(stage).slice(in_registers, 512 - in_registers, 1)
        pipeline.latent.q.index(0).slice(32 * half, 32).store(rest.load(_ROWS_16_BYTES))
        if S.kv.rope is not None:
            rope = pipeline.rope.words.index(stage).load(_ROWS_16_BYTES)
            pipeline.rope.q.index(0).slice(32 * half, 32).store(rope)
    words = pipeline.latent.words.index((step + warp_number() // 2) % S.stages)
    operand: gl.constexpr = gl.DotOperandLayout(0, warpgroup_layout(S.block_n), 2)
    halves, held = gl.zeros([64, 64], words.dtype, operand).reshape([2, 32, 64]), ()
    for first in gl.static_range(0, in_registers, 64):
        part = words.slice(first, 64, 1).load(gl.SliceLayout(0, halves.type.layout))
        part, _ = gl.broadcast(gl.expand_dims(part, 0), halves)
        held += (gl.convert_layout(part.reshape([64, 64]), operand, assert_trivial=True),)
    return held


@gluon.jit
def score_16_bit(
    pipeline: Pipeline, stage: gl.tensor, held: gl.tuple, mailbox: Mailbox, last: gl.tensor,
    has_last: gl.tensor, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Q K^T, as (block_m, block_n)."""
    words = pipeline.latent.words.index(stage)
    scores = gl.zeros([S.block_m, S.block_n], gl.float32, warpgroup_layout(S.block_n))
    hopper.fence_async_shared()
    for at in gl.static_range(len(held)):
        keys = words.slice(64 * at, 64, 1).permute([1, 0])
        scores = hopper.warpgroup_mma(held[at], keys, scores, use_acc=at > 0, is_async=True)
    keys = words.slice(64 * len(held), 512 - 64 * len(held), 1).permute([1, 0])
    scores = hopper.warpgroup_mma(restate(pipeline.latent.q, stage), keys, scores, is_async=True)
    if S.kv.rope is not None:
        keys = pipeline.rope.words.index(stage).permute([1, 0])
        scores = hopper.warpgroup_mma(restate(pipeline.rope.q, stage), keys, scores, is_async=True)
    post(mailbox, last, has_last)
    return hopper.warpgroup_mma_wait(0, (scores,))


@gluon.jit
def _unpack_keys(
    columns: Columns, stage: gl.tensor, FIRST: gl.constexpr, C: gl.constexpr, S: gl.constexpr
) -> tuple:
    """64 columns from column FIRST on."""
    words = columns.words.index(stage).slice(FIRST // planes_of(C), 64 // planes_of(C), 1)
    scales = columns.scales.index(stage)
    return unpack(words, scales, FIRST // planes_of(C), 1, warpgroup_layout(64), C, S)


@gluon.jit
def _multiply_keys(
    keys: gl.tuple, columns: Columns, stage: gl.tensor, scores: gl.tensor, FIRST: gl.constexpr,
    ADDS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    for plane in gl.static_range(len(keys)):
        q = restate(columns.q, stage, plane).slice(FIRST // len(keys), 64 // len(keys), 1)
        scores = hopper.warpgroup_mma(
            keys[plane], q.permute([1, 0]), scores, use_acc=ADDS or plane > 0, is_async=True
        )
    return scores


@gluon.jit
def _settle(PENDING: gl.constexpr, scores: gl.tensor, keys: gl.tuple) -> gl.tensor:
    return hopper.warpgroup_mma_wait(PENDING, (scores,) + keys)[0]


@gluon.jit
def score_narrow(
    pipeline: Pipeline, stage: gl.tensor, mailbox: Mailbox, last: gl.tensor, has_last: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """K Q^T, as (block_n, block_m). Each step is unpacked while the one before it multiplies."""
    C: gl.constexpr = S.kv.latent
    layout: gl.constexpr = warpgroup_layout(64)
    scores = gl.zeros([S.block_n, S.block_m], gl.float32, layout)
    run: gl.constexpr = C.block if scales_scores(C, S) else C.width  # columns to one accumulator
    scaled = scores
    keys = _unpack_keys(pipeline.latent, stage, 0, C, S)
    earlier = keys
    for first in gl.static_range(0, C.width, 64):
        scores = _multiply_keys(keys, pipeline.latent, stage, scores, first, first % run > 0)
        if first == _POST_AT_COLUMN:
            post(mailbox, last, has_last)
        if first % run > 0:
            hopper.warpgroup_mma_wait(len(keys), earlier)  # frees their registers
        earlier = keys
        if first + 64 < C.width:
            keys = _unpack_keys(pipeline.latent, stage, first + 64, C, S)
        if scales_scores(C, S) and (first + 64) % C.block == 0:
            scale = load_key_scale(pipeline.latent.scales.index(stage), first // C.block, layout, C)
            scores = _settle(0, scores, earlier)
            scaled = gl.fma(scores, scale, scaled)
    if scales_scores(C, S):
        scores = scaled
    if S.kv.rope is not None:
        if planes_of(S.kv.rope) == 1:
            hopper.fence_async_shared()
            q = restate(pipeline.rope.q, stage).permute([1, 0])
            scores = hopper.warpgroup_mma(
                pipeline.rope.words.index(stage), q, scores, is_async=True
            )
        else:
            keys = _unpack_keys(pipeline.rope, stage, 0, S.kv.rope, S)
            scores = _multiply_keys(keys, pipeline.rope, stage, scores, 0, True)
            earlier += keys
    if not scales_scores(C, S):
        scores = _settle(0, scores, earlier)
    elif S.kv.rope is not None:
        scores = hopper.warpgroup_mma_wait(0, (scores,))
    return scores
