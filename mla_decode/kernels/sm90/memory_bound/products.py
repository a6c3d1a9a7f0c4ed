"""The two products of a tile, with tokens as their rows: K Q^T, then V^T P."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..pipeline import Columns, restate
from ..planes import is_narrow, load_key_scale, plane_width, product_planes, scales_scores
from ..unpack import KEYS, VALUES, load_packed, widen

_VALUE_STEP = gl.constexpr(32)  # tokens that are unpacked at a time


@gluon.constexpr_function
def product_layout(height: int, spec: gl.constexpr) -> gl.NVMMADistributedLayout:
    """For a (height, block_m) product: warps divide the height, and the rows if any are left over.

    16-bit caches feed warpgroup products straight from shared memory. Unpacked operands are in
    registers, where the older warp-level product is the faster.
    """
    down = min(spec.plain.warps, height // 16)
    across = spec.plain.warps // down
    if is_narrow(spec):
        return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [down, across], [16, spec.plain.block_m // across, 16])


@gluon.constexpr_function
def _q_fits_registers(spec: gl.constexpr) -> bool:
    rows_per_warp = spec.plain.block_m * spec.plain.block_n // (16 * spec.plain.warps)
    return is_narrow(spec) and rows_per_warp <= 8


@gluon.constexpr_function
def _key_step(section: gl.constexpr, spec: gl.constexpr) -> int:
    """Of each plane, the columns that are unpacked at a time."""
    whole = section.plain.block // 2 if scales_scores(section, spec) else plane_width(section, spec)
    return min(32, whole)


@gluon.jit
def _load_q_step(columns: Columns, FIRST: gl.constexpr, C: gl.constexpr, S: gl.constexpr) -> tuple:
    layout: gl.constexpr = gl.DotOperandLayout(1, product_layout(S.block_n, S), 2)
    planes = ()
    for plane in gl.static_range(product_planes(C, S)):
        part = columns.q.index(plane).slice(FIRST, _key_step(C, S), 1)
        planes += (part.permute([1, 0]).load(layout),)
    return planes


@gluon.jit
def hold_q(columns: Columns, C: gl.constexpr, S: gl.constexpr) -> tuple:
    """Q as the right operand of every step of `_add_scores`, if registers have room for it."""
    held = ()
    if C is not None and _q_fits_registers(S):
        for first in gl.static_range(0, C.width // product_planes(C, S), _key_step(C, S)):
            held += (_load_q_step(columns, first, C, S),)
    return held


@gluon.jit
def _add_scores(
    columns: Columns, held_q: gl.tuple, stage: gl.tensor, scores: gl.tuple, C: gl.constexpr,
    S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Add K Q^T to `scores`: two halves of a sum, so that products need not wait for each other."""
    planes: gl.constexpr = product_planes(C, S)
    layout: gl.constexpr = product_layout(S.block_n, S)
    step: gl.constexpr = _key_step(C, S)
    unscaled = gl.zeros([S.block_n, S.block_m], gl.float32, layout)
    for first in gl.static_range(0, C.width // planes, step):
        packed = load_packed(
            columns, stage, (0, first * planes), (S.block_n, step * planes), KEYS, layout, C, S
        )
        keys = widen(packed, KEYS, C)
        q = held_q[first // step] if _q_fits_registers(S) else _load_q_step(columns, first, C, S)
        if scales_scores(C, S):
            unscaled = hopper.mma_v2(keys[1], q[1], hopper.mma_v2(keys[0], q[0], unscaled))
            if (first + step) * 2 % C.block == 0:
                scale = load_key_scale(columns.scales.index(stage), first * 2 // C.block, layout, C)
                scores = (scores[0], gl.fma(unscaled, scale, scores[1]))
                unscaled = gl.zeros([S.block_n, S.block_m], gl.float32, layout)
        else:
            for plane in gl.static_range(product_planes(C, S)):
                scores = (scores[1], hopper.mma_v2(keys[plane], q[plane], scores[0]))
    return scores


@gluon.jit
def tile_scores(
    latent: Columns, rope: Columns, held_latent: gl.tuple, held_rope: gl.tuple, stage: gl.tensor,
    F: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """K Q^T, as (block_n, block_m)."""
    scores = gl.zeros([S.block_n, S.block_m], gl.float32, product_layout(S.block_n, S))
    if is_narrow(S):
        halves = _add_scores(latent, held_latent, stage, (scores, scores), F.latent, S)
        if F.rope is not None:
            halves = _add_scores(rope, held_rope, stage, halves, F.rope, S)
        scores = halves[0] + halves[1]
    else:
        hopper.fence_async_shared()
        q = restate(latent.q, stage).permute([1, 0])
        started = hopper.warpgroup_mma(latent.words.index(stage), q, scores, is_async=True)
        if F.rope is not None:
            q = restate(rope.q, stage).permute([1, 0])
            started = hopper.warpgroup_mma(rope.words.index(stage), q, started, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, (started,))
    return scores


@gluon.jit
def add_values(
    columns: Columns, stage: gl.tensor, weights: gl.shared_memory_descriptor, acc: gl.tuple,
    C: gl.constexpr, S: gl.constexpr,
) -> tuple:  # fmt: skip
    """Add V^T P to `acc`, planes of (words, block_m). `weights` is (1, block_m, block_n)."""
    if is_narrow(S):
        layout: gl.constexpr = product_layout(plane_width(C, S), S)
        width: gl.constexpr = plane_width(C, S) * product_planes(C, S)
        for first in gl.static_range(0, S.block_n, _VALUE_STEP):
            packed = load_packed(
                columns, stage, (first, 0), (_VALUE_STEP, width), VALUES, layout, C, S
            )
            values = widen(packed, VALUES, C)
            right = weights.index(0).slice(first, _VALUE_STEP, 1).permute([1, 0])
            right = right.load(gl.DotOperandLayout(1, layout, 2))
            added = ()
            for plane in gl.static_range(product_planes(C, S)):
                added += (hopper.mma_v2(values[plane], right, acc[plane]),)
            acc = added
    else:
        right = restate(weights, stage).permute([1, 0])
        acc = (hopper.warpgroup_mma(columns.words.index(stage).permute([1, 0]), right, acc[0]),)
    return acc
