"""The second product. Each consumer accumulates half of the output's columns.

For a 16-bit cache its accumulator is one (block_m, 256). For a narrow one it is four of
(64, block_m): each plane of its first 64 words, then each plane of any others.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..pipeline import Columns, Pipeline
from ..planes import is_narrow, planes_of, product_planes
from ..unpack import VALUES, load_packed, widen
from .layouts import warpgroup_layout, zeros_by_row
from .warpgroups import shifted


@gluon.jit
def zero_acc(S: gl.constexpr) -> tuple:
    zeros = zeros_by_row(64 if is_narrow(S) else 256, S)
    return (zeros, zeros, zeros, zeros) if is_narrow(S) else (zeros,)


@gluon.jit
def scale_rows(acc: gl.tuple, factors: gl.tensor) -> tuple:
    scaled = ()
    for part in gl.static_range(len(acc)):
        scaled += (acc[part] * factors,)
    return scaled


@gluon.jit
def _load_values(
    latent: Columns, stage: gl.tensor, AT: gl.constexpr, C: gl.constexpr, S: gl.constexpr
) -> tuple:
    """AT counts tokens through the tile, once for each 64 words."""
    WIDTH: gl.constexpr = 64 * product_planes(C, S)
    return load_packed(
        latent, stage, (AT % 64, AT // 64 * WIDTH), (64 // product_planes(C, S), WIDTH), VALUES,
        warpgroup_layout(S.block_m), C, S,
    )  # fmt: skip


@gluon.jit
def _own_columns(latent: Columns, half: gl.tensor, C: gl.constexpr, S: gl.constexpr) -> Columns:
    """The stages, seen from this consumer's first column."""
    scales = latent.scales
    if C.block > 0:
        scales = shifted(scales, half, 256 // C.block * S.block_n * 2)
    return Columns(latent.q, shifted(latent.words, half, 512 // planes_of(C) * S.block_n), scales)


@gluon.jit
def _with_rope_values(
    planes: gl.tuple,
    words: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    half: gl.tensor,
    TOKEN: gl.constexpr,
) -> tuple:
    """Where the latent values end halfway, each plane's other half takes 32 of RoPE's."""
    is_rope = gl.arange(0, 64, gl.SliceLayout(1, words.type.layout))[:, None] >= 64 - 32 * half
    high = pipeline.rope.words.index(stage).slice(TOKEN, words.shape[1]).permute([1, 0])
    return (
        gl.where(is_rope, words, planes[0]),  # the row runs on into the RoPE values
        gl.where(is_rope, high.load(words.type.layout), planes[1]),
    )


@gluon.jit
def _add_narrow_values(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, weights: gl.shared_memory_descriptor,
    half: gl.tensor, C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Each step is widened while the one before it multiplies, and loaded earlier still."""
    PLANES: gl.constexpr = product_planes(C, S)
    STEP: gl.constexpr = 64 // PLANES
    latent, values = _own_columns(pipeline.latent, half, C, S), ()
    packed = (_load_values(latent, stage, 0, C, S),)
    for at in gl.static_range(0, 4 * STEP, STEP):
        if at < 3 * STEP:
            packed += (_load_values(latent, stage, at + STEP, C, S),)
        earlier, values = values, widen(packed[at // STEP], VALUES, C)
        if C.width < 512 and at >= 64:
            values = _with_rope_values(
                values, packed[at // STEP][0][0], pipeline, stage, half, at % 64
            )
        right, started = weights.slice(at % 64, STEP), ()
        for part in gl.static_range(4):
            if part // PLANES == at // 64:
                started += (
                    hopper.warpgroup_mma(values[part % PLANES], right, acc[part], is_async=True),
                )
            else:
                started += (acc[part],)
        acc = started
        if at > 0:
            hopper.warpgroup_mma_wait(len(values), earlier)  # frees their registers
    return hopper.warpgroup_mma_wait(0, acc + values)[:4]


@gluon.jit
def add_values(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, weights: gl.shared_memory_descriptor,
    half: gl.tensor, F: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    if is_narrow(S):
        acc = _add_narrow_values(acc, pipeline, stage, weights, half, F.latent, S)
    else:
        values = (
            _own_columns(pipeline.latent, half, F.latent, S).words.index(stage).slice(0, 256, 1)
        )
        started = hopper.warpgroup_mma(weights, values, acc[0], is_async=True)
        acc = (hopper.warpgroup_mma_wait(0, (started,)),)
    return acc
