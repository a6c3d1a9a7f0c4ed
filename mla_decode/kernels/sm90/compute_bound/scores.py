"""The first product."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..pipeline import Columns, Pipeline, await_empty
from ..planes import is_narrow, load_key_scale, planes_of, product_planes, scales_scores
from ..unpack import KEYS, load_packed, widen
from .layouts import warpgroup_layout, zeros_by_row

_Q_CUTS = gl.constexpr((0, 128, 192, 256, 512))  # a 16-bit Q's columns, in powers of two
_KEYS_AHEAD = gl.constexpr(64)  # columns that are loaded before they are needed
_SMALLEST_SCALE = gl.constexpr(2.0**-60)  # stands in for zero as a divisor


@gluon.jit
def _start_16_bit(
    pipeline: Pipeline, stage: gl.tensor, held: gl.tuple, S: gl.constexpr
) -> gl.tensor:
    scores, q = zeros_by_row(S.block_n, S), pipeline.latent.q
    parts = held + (q.index(0), q.index(1)._reinterpret(q.dtype, [64, 256], q.layout))
    hopper.fence_async_shared()
    for at in gl.static_range(4):
        keys = pipeline.latent.words.index(stage)
        keys = keys.slice(_Q_CUTS[at], _Q_CUTS[at + 1] - _Q_CUTS[at], 1).permute([1, 0])
        scores = hopper.warpgroup_mma(parts[at], keys, scores, use_acc=at > 0, is_async=True)
    if S.kv.rope is not None:
        keys = pipeline.rope.words.index(stage).permute([1, 0])
        scores = hopper.warpgroup_mma(pipeline.rope.q.index(0), keys, scores, is_async=True)
    return scores


@gluon.jit
def _multiply_keys(
    keys: gl.tuple, columns: Columns, scores: gl.tensor, FIRST: gl.constexpr,
    ADDS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    for plane in gl.static_range(len(keys)):
        q = columns.q.index(plane).slice(FIRST // len(keys), keys[0].shape[1], 1)
        scores = hopper.warpgroup_mma(
            keys[plane], q.permute([1, 0]), scores, use_acc=ADDS or plane > 0, is_async=True
        )
    return scores


@gluon.jit
def _block_scale(
    columns: Columns, stage: gl.tensor, BLOCK: gl.constexpr, C: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    scale = load_key_scale(columns.scales.index(stage), BLOCK, warpgroup_layout(S.block_m), C)
    return gl.where(gl.abs(scale) < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


@gluon.jit
def _load_keys(
    pipeline: Pipeline, stage: gl.tensor, FIRST: gl.constexpr, F: gl.constexpr, S: gl.constexpr
) -> tuple:
    IS_ROPE: gl.constexpr = FIRST >= F.latent.width
    return load_packed(
        pipeline.rope if IS_ROPE else pipeline.latent, stage, (0, FIRST % F.latent.width),
        (S.block_n, 16 * product_planes(F.latent, S)), KEYS, warpgroup_layout(S.block_m),
        F.rope if IS_ROPE else F.latent, S,
    )  # fmt: skip


@gluon.jit
def _start_narrow(pipeline: Pipeline, stage: gl.tensor, F: gl.constexpr, S: gl.constexpr) -> tuple:
    """Each step is widened while the one before it multiplies, and loaded earlier still.

    Where scales multiply scores, the sum so far is kept in units of the next block's scale.
    """
    C: gl.constexpr = F.latent
    STEP: gl.constexpr = 16 * product_planes(F.latent, S)
    WIDTH: gl.constexpr = C.width + (
        F.rope.width if F.rope is not None and planes_of(F.rope) > 1 else 0
    )
    scores, packed, keys = zeros_by_row(S.block_n, S), (), ()
    for first in gl.static_range(0, _KEYS_AHEAD, STEP):
        packed += (_load_keys(pipeline, stage, first, F, S),)
    for first in gl.static_range(0, WIDTH, STEP):
        if first + _KEYS_AHEAD < WIDTH:
            packed += (_load_keys(pipeline, stage, first + _KEYS_AHEAD, F, S),)
        earlier, keys = keys, widen(packed[first // STEP], KEYS, C)
        if scales_scores(C, S) and first > 0 and first % C.block == 0:
            ratio = _block_scale(pipeline.latent, stage, first // C.block - 1, C, S)
            ratio /= _block_scale(pipeline.latent, stage, first // C.block, C, S)
            scores = hopper.warpgroup_mma_wait(0, (scores,) + earlier)[0] * ratio
        columns = pipeline.latent if first < C.width else pipeline.rope
        scores = _multiply_keys(keys, columns, scores, first % C.width, first > 0)
        if first > 0:
            hopper.warpgroup_mma_wait(len(keys), earlier)  # frees their registers
    if scales_scores(C, S):
        scale = _block_scale(pipeline.latent, stage, C.width // C.block - 1, C, S)
        scores = hopper.warpgroup_mma_wait(0, (scores,) + keys)[0] * scale
    if F.rope is not None and planes_of(F.rope) == 1:
        hopper.fence_async_shared()
        q = pipeline.rope.q.index(0).permute([1, 0])
        scores = hopper.warpgroup_mma(pipeline.rope.words.index(stage), q, scores, is_async=True)
    return (scores,) + keys


@gluon.jit
def score_tile(
    pipeline: Pipeline, step: gl.tensor, held: gl.tuple, F: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Also waits until the weights of two tiles ago are spent, whose slot this tile's will take."""
    if is_narrow(S):
        started = _start_narrow(pipeline, step % S.stages, F, S)
    else:
        started = (_start_16_bit(pipeline, step % S.stages, held, S),) + held
    await_empty(pipeline, step - 2 + S.stages, S)
    return hopper.warpgroup_mma_wait(0, started)[0]
