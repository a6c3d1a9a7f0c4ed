"""Moving Q from the stage in which it arrives to the planes that the products read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..common.softmax import normalizer
from .pipeline import Columns
from .planes import (
    SHORTFALL,
    key_type,
    keys_fall_short,
    planes_of,
    product_planes,
    to_key_planes,
    words_of,
)


@gluon.jit
def _read_q(
    columns: Columns, stage: gl.tensor, ROWS: gl.constexpr,
    Q_TYPE: gl.constexpr, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    width: gl.constexpr = words_of(C) * planes_of(C)
    threads: gl.constexpr = 32 * gl.num_warps() // ROWS  # to a row of Q
    across: gl.constexpr = threads // planes_of(C)
    run: gl.constexpr = min(8, width // threads)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, run], [32 // across, across], [gl.num_warps(), 1], [1, 0]
    )
    parts = columns.words.index(stage).slice(0, ROWS * planes_of(C)).load(layout)
    return parts.to(Q_TYPE, bitcast=True).reshape([ROWS, width])


@gluon.jit
def _write_q(q: gl.tensor, columns: Columns, C: gl.constexpr, S: gl.constexpr) -> None:
    planes = to_key_planes(q.to(key_type(C, S)), product_planes(C, S))
    for plane in gl.static_range(len(planes)):
        columns.q.index(plane).slice(0, q.shape[0]).store(planes[plane])


@gluon.jit
def stage_q(
    latents: Columns, ropes: Columns, stage: gl.tensor,
    ROWS: gl.constexpr, Q_TYPE: gl.constexpr, PER_ROW: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Move the stage's first rows. Returns what their scores lack."""
    latent = _read_q(latents, stage, ROWS, Q_TYPE, S.kv.latent)
    if S.kv.rope is not None:
        rope = _read_q(ropes, stage, ROWS, Q_TYPE, S.kv.rope)
    per_row: gl.constexpr = gl.SliceLayout(1, latent.type.layout) if PER_ROW is None else PER_ROW
    descale = gl.full([ROWS], 1.0, gl.float32, per_row)
    if Q_TYPE != key_type(S.kv.latent, S) or S.kv.latent.block > 0:
        latent = latent.to(gl.float32)
        largest = gl.max(gl.abs(latent), 1)
        if S.kv.rope is not None:
            rope = rope.to(gl.float32)
            others = gl.convert_layout(gl.max(gl.abs(rope), 1), largest.type.layout)
            largest = gl.maximum(largest, others)
        factor, inverse = normalizer(largest, 14)
        latent *= factor[:, None]
        if S.kv.rope is not None:
            rope *= gl.convert_layout(factor, gl.SliceLayout(1, rope.type.layout))[:, None]
            if keys_fall_short(S.kv.latent, S) and not keys_fall_short(S.kv.rope, S):
                rope *= 1 / SHORTFALL
        descale = gl.convert_layout(inverse, per_row)
    _write_q(latent, latents, S.kv.latent, S)
    if S.kv.rope is not None:
        _write_q(rope, ropes, S.kv.rope, S)
    if planes_of(S.kv.latent) == 1:  # warpgroup products read it
        hopper.fence_async_shared()
    return descale
