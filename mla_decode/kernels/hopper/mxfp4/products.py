"""The two products of a tile, with tokens as their rows: K Q^T, then V^T P."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...common.planes import split_planes
from ...common.softmax import normalizer
from .pipeline import Columns, Pipeline
from .unpack import KEYS, PLANES, VALUES, unpack, words_of

_VALUE_STEP = gl.constexpr(32)  # tokens that are unpacked at a time


@gluon.constexpr_function
def product_layout(spec: gl.constexpr) -> gl.NVMMADistributedLayout:
    """The warps divide a product's 128 tokens, or the 128 words of each plane of its values."""
    return gl.NVMMADistributedLayout([2, 0], [spec.plain.warps, 1], [16, 8])


@gluon.jit
def _read_q(columns: Columns, stage: gl.tensor, C: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    threads: gl.constexpr = 32 * S.warps // S.block_m  # to a row of Q
    across: gl.constexpr = threads // PLANES
    layout: gl.constexpr = gl.BlockedLayout(
        [1, min(8, C.width // threads)], [32 // across, across], [S.warps, 1], [1, 0]
    )
    parts = columns.words.index(stage).slice(0, S.block_m * PLANES).load(layout)
    return parts.reshape([S.block_m, C.width])


@gluon.jit
def _write_q(q: gl.tensor, columns: Columns) -> None:
    planes = split_planes(q.to(gl.bfloat16), PLANES)
    for plane in gl.static_range(PLANES):
        columns.q.index(plane).store(planes[plane])


@gluon.jit
def stage_q(
    pipeline: Pipeline, stage: gl.tensor, PER_ROW: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Move Q from the stage in which it arrives to its planes. Returns what its scores lack."""
    latent = _read_q(pipeline.latent, stage, S.kv.latent, S)
    rope = _read_q(pipeline.rope, stage, S.kv.rope, S)
    latent = latent.to(gl.float32)
    largest = gl.max(gl.abs(latent), 1)
    rope = rope.to(gl.float32)
    largest = gl.maximum(largest, gl.convert_layout(gl.max(gl.abs(rope), 1), largest.type.layout))
    factor, inverse = normalizer(largest, 14)
    latent *= factor[:, None]
    rope *= gl.convert_layout(factor, gl.SliceLayout(1, rope.type.layout))[:, None]
    descale = gl.convert_layout(inverse, PER_ROW)
    _write_q(latent, pipeline.latent)
    _write_q(rope, pipeline.rope)
    return descale


@gluon.jit
def add_scores(
    columns: Columns, stage: gl.tensor, scores: gl.tuple, C: gl.constexpr, S: gl.constexpr
) -> tuple:
    """Add K Q^T to `scores`: two halves of a sum, so that products need not wait for each other."""
    layout: gl.constexpr = product_layout(S)
    step: gl.constexpr = min(32, words_of(C))  # words that are unpacked at a time
    for first in gl.static_range(0, words_of(C), step):
        keys = unpack(
            columns, stage, (0, first * PLANES), (S.block_n, step * PLANES), KEYS, layout, C
        )
        q = ()
        for plane in gl.static_range(PLANES):
            part = columns.q.index(plane).slice(first, step, 1).permute([1, 0])
            q += (part.load(gl.DotOperandLayout(1, layout, 2)),)
        for plane in gl.static_range(PLANES):
            scores = (scores[1], hopper.mma_v2(keys[plane], q[plane], scores[0]))
    return scores


@gluon.jit
def add_values(
    columns: Columns, stage: gl.tensor, weights: gl.shared_memory_descriptor, acc: gl.tuple,
    C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Add V^T P to `acc`, planes of (words, block_m). `weights` is (1, block_m, block_n)."""
    layout: gl.constexpr = product_layout(S)
    for first in gl.static_range(0, S.block_n, _VALUE_STEP):
        values = unpack(columns, stage, (first, 0), (_VALUE_STEP, C.width), VALUES, layout, C)
        right = weights.index(0).slice(first, _VALUE_STEP, 1).permute([1, 0])
        right = right.load(gl.DotOperandLayout(1, layout, 2))
        added = ()
        for plane in gl.static_range(PLANES):
            added += (hopper.mma_v2(values[plane], right, acc[plane]),)
        acc = added
    return acc
