"""Moving Q from the stages in which it arrives. Each consumer moves half of its rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..pipeline import Columns, Pipeline, await_full, q_rows_per_stage, release
from ..planes import is_narrow, planes_of
from ..ptx import warp_number
from ..stage_q import stage_q
from .layouts import ONE_EACH, warpgroup_layout
from .warpgroups import meet, shifted

_ROWS_16_BYTES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BATCH = gl.constexpr(16)  # rows that become planes at a time


@gluon.jit
def _hold(
    words: gl.shared_memory_descriptor, FIRST: gl.constexpr, WIDTH: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """32 rows, as the left operand's upper half in two warps and its lower half in the others."""
    operand: gl.constexpr = gl.DotOperandLayout(0, warpgroup_layout(S.block_n), 2)
    halves = gl.zeros([64, WIDTH], words.dtype, operand).reshape([2, 32, WIDTH])
    part = words.slice(FIRST, WIDTH, 1).load(gl.SliceLayout(0, halves.type.layout))
    part, _ = gl.broadcast(gl.expand_dims(part, 0), halves)
    return gl.convert_layout(part.reshape([64, WIDTH]), operand, assert_trivial=True)


@gluon.jit
def _take_16_bit(pipeline: Pipeline, step: gl.tensor, half: gl.tensor, S: gl.constexpr) -> tuple:
    """From the two stages at `step`, 32 rows each. Returns the first 192 columns."""
    stage, blocks = (step + half) % S.stages, ()
    for first in gl.static_range(192, 512, 64):
        blocks += (pipeline.latent.words.index(stage).slice(first, 64, 1).load(_ROWS_16_BYTES),)
    if S.kv.rope is not None:
        rope = pipeline.rope.words.index(stage).load(_ROWS_16_BYTES)
        shifted(pipeline.rope.q.index(0), half, 32 * 128).slice(0, 32).store(rope)
    for at in gl.static_range(len(blocks)):
        shifted(pipeline.latent.q.index(at), half, 32 * 128).slice(0, 32).store(blocks[at])
    words = pipeline.latent.words.index((step + warp_number() // 2) % S.stages)
    return _hold(words, 0, 128, S), _hold(words, 128, 64, S)


@gluon.jit
def _in_place(columns: Columns, stage: gl.tensor) -> Columns:
    """With that stage standing in for Q's one plane."""
    words = columns.words.index(stage)
    plane = words._reinterpret(words.dtype, [1, words.shape[0], words.shape[1]], words.layout)
    return Columns(plane, columns.words, columns.scales)


@gluon.jit
def _at_batch(columns: Columns, source: gl.tensor, target: gl.tensor, C: gl.constexpr) -> Columns:
    """With the stages seen from batch `source` of their rows on, and Q's planes from `target`."""
    arrives: gl.constexpr = _BATCH * planes_of(C) * columns.words.layout.swizzle_byte_width
    stays: gl.constexpr = _BATCH * columns.q.layout.swizzle_byte_width
    words = shifted(columns.words, source, arrives)
    return Columns(shifted(columns.q, target, stays), words, columns.scales)


@gluon.jit
def take_q(
    pipeline: Pipeline, step: gl.tensor, row_scales: gl.shared_memory_descriptor, scale: gl.tensor,
    half: gl.tensor, Q_TYPE: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Returns the next step, and the columns that stay in registers."""
    if is_narrow(S):
        held = ()
        batches: gl.constexpr = q_rows_per_stage(S) // _BATCH
        for first in range(0, S.block_m // _BATCH, batches):
            await_full(pipeline, step, S)
            for some in range((first + half) % 2, batches, 2):
                latent = _at_batch(pipeline.latent, some, first + some, S.kv.latent)
                rope = latent
                if S.kv.rope is not None:
                    rope = _at_batch(pipeline.rope, some, first + some, S.kv.rope)
                scales = stage_q(latent, rope, step % S.stages, _BATCH, Q_TYPE, None, S) * scale
                shifted(row_scales, first + some, 4 * _BATCH).slice(0, _BATCH).store(scales)
            release(pipeline.empty, step)
            step += 1
    else:
        scales = gl.zeros([32], gl.float32, ONE_EACH) + scale
        if Q_TYPE != pipeline.latent.words.dtype:  # first convert it where it lies
            stage = (step + half) % S.stages
            await_full(pipeline, step + half, S)
            latent, rope = _in_place(pipeline.latent, stage), _in_place(pipeline.rope, stage)
            scales = stage_q(latent, rope, stage, 32, Q_TYPE, None, S) * scale
            meet()
        shifted(row_scales, half, 4 * 32).slice(0, 32).store(scales)
        await_full(pipeline, step + 1, S)
        held = _take_16_bit(pipeline, step, half, S)
        release(pipeline.empty, step)
        release(pipeline.empty, step + 1)
        step += 2
    hopper.fence_async_shared()
    return step, held
