"""How each section of a cache sits in shared memory, and the form in which it is multiplied.

Hopper transposes only 16-bit elements on the way out of shared memory, so every cache is read as
16-bit words. Their planes are unpacked in registers, right before each product, and Q and the
output are kept in planes to match.

Codes under block scales become bf16 by moving their bits, which leaves them far too small. Their
scales are stored too large, so that every scaled value comes out `SHORTFALL` times too small. As
keys, scaled e4m3 codes may become fp16 instead: then the scale multiplies the block's score.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.planes import split_planes

SHORTFALL = gl.constexpr(2.0**62)


@gluon.constexpr_function
def planes_of(section: gl.constexpr) -> int:
    return {"bf16": 1, "fp16": 1, "e4m3": 2, "e2m1": 4}[section.plain.encoding]


@gluon.constexpr_function
def words_of(section: gl.constexpr) -> int:
    """For each token, padded to a power of two."""
    return (1 << (section.plain.width - 1).bit_length()) // planes_of(section)


@gluon.constexpr_function
def blocks_of(section: gl.constexpr) -> int:
    """Likewise."""
    return (
        words_of(section) * planes_of(section) // section.plain.block if section.plain.block else 0
    )


@gluon.constexpr_function
def mixes_formats(spec: gl.constexpr) -> bool:
    extra = spec.plain.extra
    return extra is not None and extra.latent != spec.plain.kv.latent


@gluon.constexpr_function
def product_planes(section: gl.constexpr, spec: gl.constexpr) -> int:
    """Of Q and the accumulator. Beside a 4-bit cache, an fp8 one is read in pairs of words."""
    return 4 if mixes_formats(spec) else planes_of(section)


@gluon.constexpr_function
def plane_width(section: gl.constexpr, spec: gl.constexpr) -> int:
    return words_of(section) * planes_of(section) // product_planes(section, spec)


@gluon.constexpr_function
def scale_terms(section: gl.constexpr) -> int:
    return {None: 0, "e8m0": 1, "e4m3": 1, "fp32": 2}[section.plain.scale_encoding]


@gluon.constexpr_function
def scale_bias(section: gl.constexpr) -> int:
    """The power of two by which its scales are stored too large."""
    return {"e4m3": 120, "e2m1": 126}[section.plain.encoding] - 62


@gluon.constexpr_function
def scales_scores(section: gl.constexpr, spec: gl.constexpr) -> bool:
    """A lone warpgroup's products must stop for that, so it does it only for an fp32 scale."""
    cheaper = spec.plain.warps > 4 and not mixes_formats(spec)
    wanted = cheaper or section.plain.scale_encoding == "fp32"
    return section.plain.encoding == "e4m3" and section.plain.block > 0 and wanted


@gluon.constexpr_function
def value_type(section: gl.constexpr) -> gl.dtype:
    return gl.bfloat16 if section.plain.block or section.plain.encoding == "bf16" else gl.float16


@gluon.constexpr_function
def key_type(section: gl.constexpr, spec: gl.constexpr) -> gl.dtype:
    return gl.float16 if scales_scores(section, spec) else value_type(section)


@gluon.constexpr_function
def keys_fall_short(section: gl.constexpr, spec: gl.constexpr) -> bool:
    return section.plain.block > 0 and not scales_scores(section, spec)


@gluon.constexpr_function
def is_narrow(spec: gl.constexpr) -> bool:
    return spec.plain.kv.latent.encoding not in ("bf16", "fp16")


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), element_bitwidth=16, rank=2)


@gluon.jit
def to_key_planes(values: gl.tensor, PLANES: gl.constexpr) -> tuple:
    """(rows, words * planes) into a tuple of (rows, words), in the order that keys unpack to."""
    rows: gl.constexpr = values.shape[0]
    words: gl.constexpr = values.shape[1] // PLANES
    if PLANES == 2 and values.dtype == gl.float16:
        pairs = values.reshape([rows, words // 2, 2, 2]).permute([0, 1, 3, 2])
        planes = gl.split(pairs.reshape([rows, words, 2]))
    else:
        planes = split_planes(values, PLANES)
    return planes


@gluon.jit
def load_key_scale(
    scales: gl.shared_memory_descriptor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """(tokens, 1): the factor on the scores of one block of e4m3 keys."""
    scale = scales.slice(BLOCK, 1).permute([1, 0]).load(LAYOUT).to(gl.float32)
    if scale_terms(C) == 2:
        scale += scales.slice(blocks_of(C) + BLOCK, 1).permute([1, 0]).load(LAYOUT).to(gl.float32)
    return scale * 2.0 ** -scale_bias(C)


@gluon.jit
def store_scales(
    stored: gl.tensor, present: gl.tensor, buffer: gl.shared_memory_descriptor, C: gl.constexpr
) -> None:
    """From (blocks, tokens) scales as the cache holds them. One that is too large turns to NaN."""
    stored = gl.where(present[None, :], stored, 0).to(stored.dtype)
    if C.scale_encoding == "e8m0":
        bits = (stored.to(gl.int32) + scale_bias(C)) << 7
        high = gl.where(bits < 0x7F80, bits, 0x7FC0).to(gl.int16).to(gl.bfloat16, bitcast=True)
    else:
        if C.scale_encoding == "e4m3":
            stored = stored.to(gl.float8e4nv, bitcast=True).to(gl.float16)
        scales = stored.to(gl.float32) * 2.0 ** scale_bias(C)
        high = scales.to(gl.bfloat16)
        if scale_terms(C) == 2:
            low = (scales - high.to(gl.float32)).to(gl.bfloat16)
            buffer.slice(blocks_of(C), blocks_of(C)).store(low)
    buffer.slice(0, blocks_of(C)).store(high)
