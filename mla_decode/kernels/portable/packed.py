"""Reading a packed cache: a tile is fetched as 32-bit words, and widened to bf16 a step later.

Triton's pipeliner would wait for the indices and then for the rows, and would pass codes and scales
through shared memory before they are widened. So the loop keeps the next tile in registers.
"""

import triton
import triton.language as tl

from ...formats.base import BITS
from ..common.arguments import Source
from ..common.planes import join_planes
from ..common.slots import code_pointers, scale_pointers, scale_words
from .loaders import (
    code_type,
    decode_scales,
    hide_origin,
    is_nvidia,
    load_rows,
    unpack_plane,
    widen_e2m1,
    widen_fp8,
)
from .panels import count_key_panels, panel
from .products import token_axis


@triton.constexpr_function
def _count_words(count: int, encoding: str) -> int:
    return -(-count * BITS[encoding] // 32)


@triton.jit
def _fetch_panel(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    S: tl.constexpr,
) -> tuple:  # fmt: skip
    """(tile, n) words of codes, then any (tile,) words of scales. They are 0 if not `present`."""
    rows = code_pointers(source.data, slots, F, C, tl.int32)
    fetched = (load_rows(rows, present, _count_words(C.width, C.encoding), S),)
    if C.block > 0 and C.scale_encoding != "fp32":
        for word in tl.static_range(_count_words(C.width // C.block, C.scale_encoding)):
            fetched += (tl.load(scale_words(source, slots, F, C) + word, present, 0),)
    return fetched


@triton.jit
def fetch_tile(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    """What `widen_panel` takes, for each panel."""
    fetched = ()
    for at in tl.static_range(count_key_panels(S)):
        fetched += (_fetch_panel(source, slots, present, F, panel(at, F, S), S),)
    return fetched


@triton.jit
def load_factors(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    """V3.2's scale of each token in each latent panel; for other formats, an empty tuple.

    A code times such a scale does not fit bf16, so these go onto the scores and the weights.
    """
    factors = ()
    for at in tl.static_range(count_key_panels(S)):
        if panel(at, F, S).scale_encoding == "fp32":
            scales = tl.load(scale_pointers(source, slots, F, panel(at, F, S)), present, 0.0)
            factors += (tl.expand_dims(scales, 1 - token_axis(S)),)
    return factors


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """(tile, n) integers as (tile, 2 * n) of half their size."""
    return join_planes((words.to(TYPE), (words >> TYPE.primitive_bitwidth).to(TYPE)))


@triton.jit
def _spread_scales(words: tl.tuple, COLUMNS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """From one or two words of scales to (tile, COLUMNS) fp32, which span the panel."""
    blocks = tl.arange(0, COLUMNS)[None, :] // (COLUMNS * C.block // C.width)
    places = blocks + C.scale_offset % 4
    chosen = tl.where(places < 4, words[0][:, None], words[len(words) - 1][:, None])
    return decode_scales((chosen >> places % 4 * 8).to(tl.uint8), C)


@triton.jit
def upper_codes_as_fp16(words: tl.tensor) -> tl.tensor:
    """Each half of a word becomes the fp16 of its upper e4m3 code, 2^8 too small."""
    fields = words >> 1 & 0x3F803F80
    nan = (fields + 0x00800080) & 0x40004000  # only NaN's code carries into the top of the exponent
    return words.to(tl.uint32) & 0x80008000 | fields | nan


@triton.jit
def _widen_fp8_words(words: tl.tensor, C: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """(tile, n) words as (tile, 4 * n) fp32."""
    TYPE: tl.constexpr = code_type(C.encoding, S.arch)
    if TYPE != tl.uint8:
        values = _halves(_halves(words, tl.uint16), tl.uint8).to(TYPE, bitcast=True)
    elif C.encoding == "e4m3fnuz":
        values = widen_fp8(_halves(_halves(words, tl.uint16), tl.uint8), True)
    else:
        even = _halves(upper_codes_as_fp16(words << 8), tl.uint16).to(tl.float16, bitcast=True)
        odd = _halves(upper_codes_as_fp16(words), tl.uint16).to(tl.float16, bitcast=True)
        values = join_planes((even * 256.0, odd * 256.0))
    return values.to(tl.float32)


@triton.jit
def _widen_fp4_words(
    words: tl.tensor, scales: tl.tuple, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """(tile, n) words as (tile, 8 * n) bf16, times their scales."""
    if is_nvidia(S.arch):
        tile = _halves(words, tl.int16), _spread_scales(scales, C.width // 4, C).to(tl.bfloat16)
        planes = ()
        for plane in tl.static_range(4):
            planes += (unpack_plane(tile, plane, C, S),)
        values = join_planes(planes)
    else:
        values = widen_e2m1(words, _spread_scales(scales, C.width // 8, C), S)
    return values.reshape(S.block_n, C.width)


@triton.jit
def widen_panel(fetched: tl.tuple, C: tl.constexpr, S: tl.constexpr) -> tuple:
    """The (tile, width) values in bf16, as one plane. They are exact, but lack any fp32 scale."""
    if C.encoding == "bf16":
        values = _halves(fetched[0], tl.uint16)
    elif C.encoding == "e2m1":
        values = _widen_fp4_words(fetched[0], fetched[1:], C, S)
    else:
        values = _widen_fp8_words(fetched[0], C, S)
        if len(fetched) > 1:
            values *= _spread_scales(fetched[1:], C.width, C)
        # There is nothing to round, which gfx942 would take five instructions to find out.
        values = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    return (hide_origin(values.to(tl.bfloat16, bitcast=True), C, S),)
