"""Block scales, and their two ways to the lanes that apply them.

A packed cache's scales come into LDS with its tiles. MXFP4's may start at any byte, where such a
load cannot. So there each lane loads the ones that it needs into registers, a tile ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..common.arguments import Source
from ..common.assembly import GFX950_WIDEN_SCALES
from ..common.slots import scale_pointers
from .layouts import WAVES, column_range, mfma_layout, pin, row_major, spread, token_major
from .parts import count_parts, part_at
from .ring import Ring, addresses_or_zeros


@gluon.jit
def _load_run_scales(
    addresses: gl.tensor, RUN: gl.constexpr, LAYOUT: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    rows = spread(addresses, gl.SliceLayout(2, LAYOUT)).to(gl.pointer_type(gl.uint8))
    blocks = column_range(P.width // RUN, LAYOUT) * RUN // P.block
    return gl.load(rows[:, :, None] + blocks + P.first_scale).to(gl.int32)


@gluon.jit
def load_scales_ahead(
    ring: Ring, source: Source, slots: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> tuple:
    """MXFP4's E8M0 bytes for the latent keys, the RoPE keys and the values of a tile.

    Each is (waves, tokens, runs), with one for each run of columns that a lane widens. The other
    formats get stand-ins, which are never read.
    """
    latent, rope, values = slots, slots, slots
    if F.scale_place == "tensor":
        LATENT: gl.constexpr = part_at(F, 0)
        ROPE: gl.constexpr = part_at(F, 1)
        rows = scale_pointers(source, slots.to(gl.uint32).reshape(S.block_n), F, F.latent)
        rows = addresses_or_zeros(rows, slots, ring)
        latent = _load_run_scales(rows, LATENT.key_run, token_major(WAVES, 1), LATENT)
        rope = _load_run_scales(rows, ROPE.key_run, token_major(WAVES, 1), ROPE)
        BY_COLUMNS: gl.constexpr = row_major(WAVES, slots.shape[1] // 4, 1, 16)
        values = _load_run_scales(rows, LATENT.value_run, BY_COLUMNS, LATENT)
    return latent, rope, values


@gluon.jit
def await_scales(loaded: gl.tuple, F: gl.constexpr) -> tuple:
    """What `load_scales_ahead` gave, as the bits of fp32. The wait for its loads is pinned here."""
    if F.scale_place == "tensor":
        SHIFT: gl.constexpr = "v_lshlrev_b32 $0, 23, $1"
        latent, rope, values = loaded
        loaded = pin(latent, SHIFT), pin(rope, SHIFT), pin(values, SHIFT)
    return loaded


@gluon.jit
def find_scales(quarters: gl.tuple, awaited: gl.tuple, F: gl.constexpr) -> tuple:
    """Where each part's keys have their scales, and where the values do: in LDS or in registers."""
    if F.scale_place == "tensor":
        latent, rope, of_values = awaited
        of_keys = latent, rope
    else:
        of_keys, of_values = (), quarters[len(quarters) - 1]  # if it holds no scales, none is read
        for _ in gl.static_range(count_parts(F)):
            of_keys += (of_values,)
    return of_keys, of_values


@gluon.jit
def read_scales(
    scales: gl.shared_memory_descriptor, LAYOUT: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    """A part's (teams, tokens, blocks) narrow scales from LDS, as the bits of fp32.

    An e4m3 scale becomes the first fp32 of a pair, which is how a packed multiplication takes it.
    """
    scales = scales.slice(P.first_scale, P.width // P.block, 2)
    codes = async_copy.load_shared_relaxed(scales, LAYOUT).to(gl.int32)
    if P.scale_encoding == "e8m0":
        bits = codes << 23
    else:
        operands: gl.constexpr = "=&v," * 8 + "v," * 7 + "v"
        bits = gl.inline_asm_elementwise(GFX950_WIDEN_SCALES, operands, [codes], gl.int64, True, 8)
    return bits


@gluon.jit
def read_token_scales(scales: gl.shared_memory_descriptor, P: gl.constexpr) -> gl.tensor:
    """The (teams, 1, tokens) fp32 scales from LDS, of a part that is one block."""
    scales = scales.slice(P.first_scale, 1, 2).permute([0, 2, 1])
    return async_copy.load_shared_relaxed(scales, mfma_layout(scales.shape[0]))
