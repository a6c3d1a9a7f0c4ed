"""Hopper's tiles: how each cache format sits in shared memory and reaches the tensor cores.

Hopper transposes only 16-bit elements on the way out of shared memory, so every cache is read as
16-bit *words*. A word holds 1, 2 or 4 values; value p of every word makes *plane* p. Planes are
unpacked in registers, right before each product, and Q and the output are kept in planes to match.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .spec import Spec

# MXFP4 codes become bf16 numbers 2^126 too small, and their scales are stored 2^64 too large.
MXFP4_SCALE_BIAS = gl.constexpr(64)
MXFP4_SHORTFALL = gl.constexpr(2.0**62)

_KEY_STEP = gl.constexpr(32)  # words of each token that are unpacked at a time
_VALUE_STEP = gl.constexpr(32)  # tokens, likewise

# Two words of one token. Any order of dimensions suits K Q^T, so each word widens as it lies.
_UNPACK_FP8_KEYS = gl.constexpr("""{
    .reg .b16 first, second;
    mov.b32 {first, second}, $2;
    cvt.rn.f16x2.e4m3x2 $0, first;
    cvt.rn.f16x2.e4m3x2 $1, second;
}""")

# A word from each of two tokens: pair bytes 0 and 2, and bytes 1 and 3, then widen each pair.
_UNPACK_FP8_VALUES = gl.constexpr("""{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120;
    mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even;
    cvt.rn.f16x2.e4m3x2 $1, odd;
}""")

# Two words and their scales. A code's sign belongs in bit 15 of a bf16 and its other three bits in
# bits 8 to 6, so the sign must first move 6 bits away: `low` does that for nibbles 0 and 1 of each
# word, `high` for nibbles 2 and 3. Then a shift and a mask make each plane.
_UNPACK_MXFP4 = gl.constexpr("""{
    .reg .b32 low, high, a, b, c, d;
    shl.b32 low, $4, 6;   lop3.b32 low, low, $4, 0x22002200, 0xE4;
    shr.u32 high, $4, 6;  lop3.b32 high, $4, high, 0x88008800, 0xE4;
    shl.b32 a, low, 6;    and.b32 a, a, 0x81C081C0;
    shl.b32 b, low, 2;    and.b32 b, b, 0x81C081C0;
    shl.b32 c, high, 4;   and.b32 c, c, 0x81C081C0;
    and.b32 d, high, 0x81C081C0;
    mul.rn.bf16x2 a, a, $5;  mul.rn.bf16x2 b, b, $5;
    mul.rn.bf16x2 c, c, $5;  mul.rn.bf16x2 d, d, $5;
    mov.b32 $0, a;  mov.b32 $1, b;  mov.b32 $2, c;  mov.b32 $3, d;
}""")


class Columns(NamedTuple):
    """Shared memory for one group of columns: the latent ones or the RoPE ones."""

    q: gl.shared_memory_descriptor  # (planes, rows, words)
    words: gl.shared_memory_descriptor  # (stages, tile, words)
    scales: gl.shared_memory_descriptor  # (stages, blocks, tile); MXFP4 alone uses it


@gluon.constexpr_function
def planes_of(spec: Spec) -> int:
    return {"fp8": 2, "mxfp4": 4}.get(spec.kv_format.value, 1)


@gluon.constexpr_function
def operand_type(spec: Spec) -> gl.dtype:
    return gl.float16 if spec.kv_format.value in ("fp8", "fp16") else gl.bfloat16


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), element_bitwidth=16, rank=2)


@gluon.constexpr_function
def by_rows(warps: int) -> gl.BlockedLayout:
    """Eight threads to a row, 16 bytes each."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def product_layout(height: int, spec: Spec) -> gl.NVMMADistributedLayout:
    """For a (height, rows) product: warps divide the height, and the rows if any are left over.

    16-bit caches feed warpgroup products straight from shared memory. Unpacked operands are in
    registers, where the older warp-level product is the faster.
    """
    down = min(spec.warps.value, height // 16)
    across = spec.warps.value // down
    if spec.kv_format.value in ("fp8", "mxfp4"):
        return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [down, across], [16, spec.rows.value // across, 16])


@gluon.constexpr_function
def q_fits_registers(spec: Spec) -> bool:
    rows_per_warp = spec.rows.value * spec.tile.value // (16 * spec.warps.value)
    return spec.kv_format.value in ("fp8", "mxfp4") and rows_per_warp <= 8


@gluon.jit
def allocate_columns(VALUES: gl.constexpr, S: gl.constexpr) -> Columns:
    width: gl.constexpr = VALUES // planes_of(S)
    scales: gl.constexpr = [S.stages, VALUES // 32, S.tile] if S.kv_format == "mxfp4" else [1, 1, 8]
    return Columns(
        gl.allocate_shared_memory(operand_type(S), [planes_of(S), S.rows, width], swizzled(width)),
        gl.allocate_shared_memory(operand_type(S), [S.stages, S.tile, width], swizzled(width)),
        gl.allocate_shared_memory(gl.bfloat16, scales, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )


@gluon.jit
def to_key_planes(values: gl.tensor, S: gl.constexpr) -> tuple:
    """(rows, words * planes) into a tuple of (rows, words), in the order that keys unpack to."""
    rows: gl.constexpr = values.shape[0]
    words: gl.constexpr = values.shape[1] // planes_of(S)
    if planes_of(S) == 1:
        planes = (values,)
    elif planes_of(S) == 2:
        pairs = values.reshape([rows, words // 2, 2, 2]).permute([0, 1, 3, 2])
        planes = gl.split(pairs.reshape([rows, words, 2]))
    else:
        even, odd = gl.split(values.reshape([rows, words, 2, 2]))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        planes = (first, second, third, fourth)
    return planes


@gluon.jit
def from_planes(planes: gl.tuple, S: gl.constexpr) -> gl.tensor:
    if planes_of(S) == 1:
        values = planes[0]
    elif planes_of(S) == 2:
        values = gl.join(planes[0], planes[1])
    else:
        values = gl.join(gl.join(planes[0], planes[2]), gl.join(planes[1], planes[3]))
    return values.reshape([planes[0].shape[0], planes[0].shape[1] * planes_of(S)])


@gluon.jit
def scale_planes(sums: gl.tuple, factor: gl.tensor, S: gl.constexpr) -> tuple:
    scaled = ()
    for plane in gl.static_range(planes_of(S)):
        scaled += (sums[plane] * factor,)
    return scaled


@gluon.jit
def _spread_scales(
    scales: gl.shared_memory_descriptor, words: gl.tensor, WORD_AXIS: gl.constexpr
) -> gl.tensor:
    """Load each block's scale into the registers that hold its eight words."""
    if WORD_AXIS == 0:
        blocks = words.reshape([words.shape[0] // 8, 8, words.shape[1]])
    else:
        blocks = words.reshape([words.shape[0], words.shape[1] // 8, 8])
        scales = scales.permute([1, 0])
    spread = scales.load(gl.SliceLayout(WORD_AXIS + 1, blocks.type.layout))
    spread, _ = gl.broadcast(gl.expand_dims(spread, WORD_AXIS + 1), blocks)
    return gl.convert_layout(spread.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.jit
def _unpack(
    words: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    WORD_AXIS: gl.constexpr,
    PRODUCT: gl.constexpr,
    S: gl.constexpr,
) -> tuple:
    """From shared memory into a tuple of planes, each the left operand of a product."""
    packed = words.load(gl.DotOperandLayout(0, PRODUCT, 2))
    if S.kv_format == "fp8":
        asm: gl.constexpr = _UNPACK_FP8_KEYS if WORD_AXIS == 1 else _UNPACK_FP8_VALUES
        planes = gl.inline_asm_elementwise(
            asm, "=r,=r,r", [packed], (gl.float16, gl.float16), is_pure=True, pack=2
        )
    else:
        planes = gl.inline_asm_elementwise(
            _UNPACK_MXFP4,
            "=r,=r,=r,=r,r,r",
            [packed, _spread_scales(scales, packed, WORD_AXIS)],
            (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
            is_pure=True,
            pack=2,
        )
    return planes


@gluon.jit
def _restate(buffer: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.shared_memory_descriptor:
    """`buffer.index(0)`, made to look as if it changed with the stage.

    Otherwise LLVM hoists dozens of product descriptors out of the loop and spills them.
    """
    return buffer.index(stage >> 8)


@gluon.jit
def _load_q_step(q: gl.shared_memory_descriptor, FIRST: gl.constexpr, S: gl.constexpr) -> tuple:
    layout: gl.constexpr = gl.DotOperandLayout(1, product_layout(S.tile, S), 2)
    planes = ()
    for plane in gl.static_range(planes_of(S)):
        planes += (
            q.index(plane).slice(FIRST, min(_KEY_STEP, q.shape[2]), 1).permute([1, 0]).load(layout),
        )
    return planes


@gluon.jit
def hold_q(columns: Columns, S: gl.constexpr) -> tuple:
    """Q as the right operand of every step of `_add_scores`, if registers have room for it."""
    held = ()
    if q_fits_registers(S):
        width: gl.constexpr = columns.q.shape[2]
        for first in gl.static_range(0, width, _KEY_STEP):
            held += (_load_q_step(columns.q, first, S),)
    return held


@gluon.jit
def _add_scores(
    columns: Columns, held_q: gl.tuple, stage: gl.tensor, scores: gl.tuple, S: gl.constexpr
) -> tuple:
    """Add K Q^T to `scores`: two halves of a sum, so that products need not wait for each other."""
    words, scales = columns.words.index(stage), columns.scales
    width: gl.constexpr = words.shape[1]
    step: gl.constexpr = min(_KEY_STEP, width)
    for first in gl.static_range(0, width, step):
        if S.kv_format == "mxfp4":
            scales = columns.scales.index(stage).slice(first // 8, step // 8)
        keys = _unpack(words.slice(first, step, 1), scales, 1, product_layout(S.tile, S), S)
        q = held_q[first // step] if q_fits_registers(S) else _load_q_step(columns.q, first, S)
        for plane in gl.static_range(planes_of(S)):
            scores = (scores[1], hopper.mma_v2(keys[plane], q[plane], scores[0]))
    return scores


@gluon.jit
def tile_scores(
    latent: Columns,
    rope: Columns,
    held_latent: gl.tuple,
    held_rope: gl.tuple,
    stage: gl.tensor,
    S: gl.constexpr,
) -> gl.tensor:
    """K Q^T, as (tile, rows)."""
    scores = gl.zeros([S.tile, S.rows], gl.float32, product_layout(S.tile, S))
    if planes_of(S) == 1:
        hopper.fence_async_shared()
        q = _restate(latent.q, stage).permute([1, 0])
        started = hopper.warpgroup_mma(latent.words.index(stage), q, scores, is_async=True)
        q = _restate(rope.q, stage).permute([1, 0])
        started = hopper.warpgroup_mma(rope.words.index(stage), q, started, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, (started,))
    else:
        halves = _add_scores(latent, held_latent, stage, (scores, scores), S)
        halves = _add_scores(rope, held_rope, stage, halves, S)
        scores = halves[0] + halves[1]
    return scores


@gluon.jit
def add_values(
    latent: Columns,
    stage: gl.tensor,
    weights: gl.shared_memory_descriptor,
    sums: gl.tuple,
    S: gl.constexpr,
) -> tuple:
    """Add V^T P to `sums`, a tuple of (words, rows) planes. `weights` is (1, rows, tile)."""
    words, scales = latent.words.index(stage), latent.scales
    if planes_of(S) == 1:
        right = _restate(weights, stage).permute([1, 0])
        sums = (hopper.warpgroup_mma(words.permute([1, 0]), right, sums[0]),)
    else:
        layout: gl.constexpr = product_layout(words.shape[1], S)
        for first in gl.static_range(0, S.tile, _VALUE_STEP):
            if S.kv_format == "mxfp4":
                scales = latent.scales.index(stage).slice(first, _VALUE_STEP, 1)
            values = _unpack(words.slice(first, _VALUE_STEP).permute([1, 0]), scales, 0, layout, S)
            part = weights.index(0).slice(first, _VALUE_STEP, 1).permute([1, 0])
            right = part.load(gl.DotOperandLayout(1, layout, 2))
            added = ()
            for plane in gl.static_range(planes_of(S)):
                added += (hopper.mma_v2(values[plane], right, sums[plane]),)
            sums = added
    return sums
