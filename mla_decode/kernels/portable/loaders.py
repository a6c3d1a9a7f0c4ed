"""The portable kernel's loaders: from a dense cache's panels to the operands of a product."""

import triton
import triton.language as tl

from ..common.arguments import Source
from ..common.assembly import GFX950_WIDEN_FP4
from ..common.slots import code_pointers, scale_pointers
from .panels import count_key_panels, panel
from .products import WITHOUT_ASSEMBLY, count_planes, operand_type


@triton.constexpr_function
def is_nvidia(arch: str) -> bool:
    return arch.startswith("sm_")


@triton.constexpr_function
def code_type(encoding: str, arch: str) -> tl.dtype:
    """The type to load codes as. It is uint8 where the target cannot convert the encoding."""
    e4m3 = arch == "gfx950" or (is_nvidia(arch) and int(arch[3:]) >= 89)
    types = {"bf16": tl.bfloat16, "fp16": tl.float16}
    types["e4m3"] = tl.float8e4nv if e4m3 else tl.uint8
    types["e4m3fnuz"] = tl.float8e4b8 if arch == "gfx942" else tl.uint8
    return types[encoding]


@triton.jit
def widen_fp8(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """For targets that cannot convert this encoding: move its fields into an fp16's."""
    codes = codes.to(tl.uint16)
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    bits = tl.where(codes == 0x80 if FNUZ else codes & 0x7F == 0x7F, 0x7E00, bits)  # NaN
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * (128.0 if FNUZ else 256.0)


@triton.jit
def _scaled_code(words: tl.tensor, scales: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The fp32 bits of one of each word's eight values. Their lower half is zero."""
    codes = words >> 4 * (CODE % 4)
    pair = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12  # two fp16, 2^14 too small
    half = (pair >> 16 * (CODE // 4)).to(tl.int16).to(tl.float16, bitcast=True)
    return (half.to(tl.float32) * 16384.0 * scales).to(tl.uint32, bitcast=True)


@triton.jit
def widen_e2m1(words: tl.tensor, scales: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """(tile, blocks, n) int32 and (tile, blocks, 1) scales, as (tile, blocks, n, ...) bf16."""
    if S.arithmetic == "hardware-mxfp4":
        words, scales = tl.broadcast(words, scales)
        pairs = tl.inline_asm_elementwise(
            GFX950_WIDEN_FP4, "=&v,=&v,=&v,=&v,v,v", [words, scales],
            (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=True, pack=1,
        )  # fmt: skip
    else:
        pairs = ()
        for code in tl.static_range(0, 8, 2):
            even, odd = _scaled_code(words, scales, code), _scaled_code(words, scales, code + 1)
            pairs += (even >> 16 | odd & 0xFFFF0000,)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def load_rows(
    rows: tl.tensor, present: tl.tensor, COUNT: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """(tile, COUNT), with zeros for the tokens that are absent."""
    modifier: tl.constexpr = ".cg" if S.non_temporal else ""
    columns = tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + columns, present[:, None], 0.0, cache_modifier=modifier)


@triton.jit
def decode_scales(codes: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """From bytes to fp32."""
    if C.scale_encoding == "e8m0":
        bits = codes.to(tl.int32) << 23
        scales = tl.where(codes == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(C.scale_encoding == "e4m3")
        scales = widen_fp8(codes, False).to(tl.float32)
    return scales


@triton.jit
def _load_scales(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The block scales of panel C, as (tile, blocks, 1) fp32."""
    codes = load_rows(scale_pointers(source, slots, F, C), present, C.width // C.block, S)
    return decode_scales(codes, C)[:, :, None]


@triton.jit
def _load_values(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The (tile, width) values."""
    if C.encoding == "e2m1":
        words = load_rows(
            code_pointers(source.data, slots, F, C, tl.int32), present, C.width // 8, S
        )
        words = words.reshape(S.block_n, C.width // C.block, C.block // 8)
        values = widen_e2m1(words, _load_scales(source, slots, present, F, C, S), S)
        values = values.reshape(S.block_n, C.width)
    else:
        rows = code_pointers(source.data, slots, F, C, code_type(C.encoding, S.arch))
        values = load_rows(rows, present, C.width, S)
        if values.dtype == tl.uint8:
            values = widen_fp8(values, C.encoding == "e4m3fnuz")
        elif C.encoding == "e4m3fnuz":
            values = values.to(tl.float32)  # gfx942 has no instruction that goes straight to fp16
    return hide_origin(values.to(operand_type(C, S.arithmetic)), C, S)


@triton.jit
def opaque(values: tl.tensor) -> tl.tensor:
    """The same 16-bit values, through a line of PTX that Triton cannot see into."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)


@triton.jit
def hide_origin(values: tl.tensor, C: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Hides how values were widened, or on NVIDIA Triton would do that behind shared memory."""
    if (C.block > 0 or C.is_packed) and is_nvidia(S.arch) and not WITHOUT_ASSEMBLY:
        values = opaque(values)
    return values


@triton.jit
def _load_panel(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, C: tl.constexpr,
    S: tl.constexpr,
) -> tuple:  # fmt: skip
    """Panel C of a tile, for `unpack`; zero where not `present`."""
    PLANES: tl.constexpr = count_planes(C, S)
    if PLANES == 1:
        tile = (_load_values(source, slots, present, F, C, S),)
    else:
        rows = code_pointers(source.data, slots, F, C, tl.int16)
        tile = (load_rows(rows, present, C.width // PLANES, S),)
        if C.block > 0:
            scales = _load_scales(source, slots, present, F, C, S).to(tl.bfloat16)
            scales = scales.broadcast_to(S.block_n, C.width // C.block, C.block // PLANES)
            tile += (scales.reshape(tile[0].shape),)
    return tile


@triton.jit
def load_tile(
    source: Source, slots: tl.tensor, present: tl.tensor, F: tl.constexpr, S: tl.constexpr
) -> tuple:
    tile = ()
    for at in tl.static_range(count_key_panels(S)):
        tile += (_load_panel(source, slots, present, F, panel(at, F, S), S),)
    return tile


@triton.constexpr_function
def _unpacking_ptx(encoding: str, plane: int, arch: str) -> str:
    """One plane of two words. For e2m1, $2 holds their scales."""
    if encoding == "e4m3" and code_type(encoding, arch) != tl.uint8:
        pair = f"prmt.b32 both, $1, 0, {0x20 + 0x11 * plane}; cvt.u16.u32 pair, both;"
        return "{ .reg .b32 both; .reg .b16 pair; " + pair + " cvt.rn.f16x2.e4m3x2 $0, pair; }"
    if encoding == "e4m3":  # times 137, only the code of NaN overflows, and then 0 * inf is NaN
        return (
            "{ .reg .b32 high, bits, factor, probe;"
            f" shl.b32 high, $1, {8 - 8 * plane}; shr.b32 bits, high, 1;"
            " and.b32 bits, bits, 0x3F803F80; lop3.b32 bits, high, 0x80008000, bits, 0xEA;"
            " mov.b32 factor, 0x5C005C00; mul.f16x2 bits, bits, factor;"
            " mov.b32 factor, 0x58485848; mul.rn.f16x2 probe, bits, factor;"
            " mov.b32 factor, 0; fma.rn.f16x2 $0, probe, factor, bits; }"
        )
    # The sign goes to bit 15 and the rest to bits 8 to 6, which is a bf16 2^126 too small.
    return (
        "{ .reg .b32 sign, rest, bits, restore;"
        f" shl.b32 sign, $1, {12 - 4 * plane};"
        f" {'shl' if plane < 2 else 'shr'}.b32 rest, $1, {abs(6 - 4 * plane)};"
        " and.b32 rest, rest, 0x01C001C0; lop3.b32 bits, sign, 0x80008000, rest, 0xEA;"
        " mov.b32 restore, 0x7E807E80; mov.b32 sign, 0x80008000;"
        " fma.rn.bf16x2 bits, bits, restore, sign; fma.rn.bf16x2 $0, bits, $2, sign; }"
    )


@triton.jit
def unpack_plane(
    tile: tl.tuple, PLANE: tl.constexpr, C: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    ptx: tl.constexpr = _unpacking_ptx(C.encoding, PLANE, S.arch)
    if C.encoding == "e2m1" and WITHOUT_ASSEMBLY:
        bits = _scaled_code(tile[0].to(tl.int32), tile[1].to(tl.float32), PLANE)
        plane = bits.to(tl.float32, bitcast=True).to(tl.bfloat16)
    elif C.encoding == "e2m1":
        plane = tl.inline_asm_elementwise(ptx, "=r,r,r", [tile[0], tile[1]], tl.bfloat16, True, 2)
    elif C.encoding == "e4m3fnuz" or WITHOUT_ASSEMBLY:
        plane = widen_fp8(tile[0] >> 8 * PLANE & 0xFF, C.encoding == "e4m3fnuz")
    else:
        plane = tl.inline_asm_elementwise(ptx, "=r,r", [tile[0]], tl.float16, True, 2)
    return plane


@triton.jit
def unpack(tile: tl.tuple, TRANSPOSE: tl.constexpr, C: tl.constexpr, S: tl.constexpr) -> tuple:
    """The planes of what `load_tile` or `widen_panel` gave."""
    operands = ()
    for at in tl.static_range(len(tile)):
        operands += (tile[at].T if TRANSPOSE else tile[at],)
    if count_planes(C, S) > 1:
        planes = ()
        for plane in tl.static_range(count_planes(C, S)):
            planes += (unpack_plane(operands, plane, C, S),)
        operands = planes
    return operands
