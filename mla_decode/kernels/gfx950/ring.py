"""LDS, where two tiles alternate, and the loads that fill it.

Each wave loads a quarter of a tile's tokens. A team's waves read their quarters one after another,
in as many *turns* as the team has waves.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..common.arguments import Source
from ..common.slots import code_pointers, scale_pointers
from .layouts import (
    WAVES,
    column_range,
    count_teams,
    hide,
    lane_per_token,
    own_quarter,
    pin,
    row_major,
    spread,
    team_range,
)
from .parts import count_parts, part_at, scale_bytes_in_lds

_REINTERPRET = gl.constexpr(
    "reinterpret" if hasattr(gl.shared_memory_descriptor, "reinterpret") else "_reinterpret"
)


class Ring(NamedTuple):
    """A buffer is (two or more tiles, waves, tokens, width)."""

    buffers: tuple  # one for each part, and then one for the scales if they pass through LDS
    zeros: gl.tensor  # (waves, tokens): the address of an absent token's codes and scales


@triton.constexpr_function
def _stored_type(part: gl.constexpr) -> gl.dtype:
    """Our assembly takes its codes in 32-bit words."""
    if part.plain.scales_codes:
        return gl.int32
    return {"bf16": gl.bfloat16, "fp16": gl.float16, "e4m3": gl.float8e4nv}[part.plain.encoding]


@triton.constexpr_function
def _tile_layout(
    bits: int, teams: int, turns: int, tokens: int, width: int
) -> gl.PaddedSharedLayout:
    """Of (teams * turns, tokens, width), where the quarters of one turn lie together.

    One load fills 1,024 bytes in a row, so padding can only go between those.
    """
    bases = [[0, 0, 2**bit] for bit in range(width.bit_length() - 1)]
    bases += [[0, 2**bit, 0] for bit in range(tokens.bit_length() - 1)]
    bases += [[turns << bit, 0, 0] for bit in range(teams.bit_length() - 1)]
    bases += [[2**bit, 0, 0] for bit in range(turns.bit_length() - 1)]
    padding = [[1024 * 8 // bits, 32 * 8 // bits]]
    return gl.PaddedSharedLayout(padding, bases, [], [teams * turns, tokens, width])


@gluon.jit
def _make_buffer(
    reused: gl.shared_memory_descriptor, TYPE: gl.constexpr, TILES: gl.constexpr,
    ROW_BYTES: gl.constexpr, S: gl.constexpr,
) -> gl.shared_memory_descriptor:  # fmt: skip
    """A new buffer, or a view of `reused`."""
    bits: gl.constexpr = TYPE.primitive_bitwidth
    tokens: gl.constexpr = S.block_n // WAVES
    width: gl.constexpr = ROW_BYTES * 8 // bits
    LAYOUT: gl.constexpr = _tile_layout(bits, count_teams(S), S.block_m // 16, tokens, width)
    if reused is None:
        buffer = gl.allocate_shared_memory(TYPE, [TILES, WAVES, tokens, width], LAYOUT)
    else:
        buffer = getattr(reused, _REINTERPRET)(TYPE, [TILES, WAVES, tokens, width], LAYOUT)
    return buffer


@gluon.jit
def _make_part_buffer(
    reused: gl.shared_memory_descriptor, P: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A part of the value gets as many tiles as `share_accumulator` needs room."""
    tiles: gl.constexpr = WAVES * 16 * 32 // (S.block_n * P.bits) if P.column < S.value_width else 2
    return _make_buffer(reused, _stored_type(P), tiles, P.width * P.bits // 8, S)


@gluon.jit
def _make_buffers(reused: gl.tuple, F: gl.constexpr, S: gl.constexpr) -> tuple:
    buffers = ()
    for at in gl.static_range(count_parts(F)):
        buffers += (_make_part_buffer(None if reused is None else reused[at], part_at(F, at), S),)
    if scale_bytes_in_lds(F) > 0:  # one load takes 16 bytes a token at least
        TYPE: gl.constexpr = gl.float32 if F.latent.scale_encoding == "fp32" else gl.uint8
        buffers += (_make_buffer(None, TYPE, 2, max(scale_bytes_in_lds(F), 16), S),)
    return buffers


@gluon.jit
def allocate_ring(spare: gl.tensor, S: gl.constexpr) -> Ring:
    """`spare` points to 32 KiB that hold nothing else. Each wave clears 2 KiB of it for itself.

    The programs of a die spread over the 16 places, to keep out of each other's way.
    """
    zeros = spare + gl.program_id(0) // 8 % 16 * 512
    gl.store(zeros + team_range(WAVES, 512, 0, lane_per_token(WAVES, 256)), 0.0)
    tokens: gl.constexpr = S.block_n // WAVES
    zeros = gl.full([WAVES, tokens], zeros.to(gl.int64), gl.int64, lane_per_token(WAVES, tokens))
    return Ring(_make_buffers(None, S.kv, S), hide(zeros))


@gluon.jit
def view_for_extra(ring: Ring, S: gl.constexpr) -> Ring:
    """The same LDS for the tiles of the second cache, whose parts must be as wide."""
    return Ring(_make_buffers(ring.buffers, S.extra, S), ring.zeros)


@triton.constexpr_function
def _accumulator_layout(teams: int, width: int) -> gl.PaddedSharedLayout:
    """A buffer's padding must stay. It follows every 256 values, so that rows differ in bank.

    Each wave's 16 rows lie together, within the reach of one address and its immediate offsets.
    """
    rows = 64 // teams
    columns = [[0, 0, 2**bit] for bit in range(width.bit_length() - 1)]
    each_row = [[0, 2**bit, 0] for bit in range(rows.bit_length() - 1)]
    bases = columns[:8] + each_row[:4] + columns[8:] + each_row[4:]
    bases += [[2**bit, 0, 0] for bit in range(teams.bit_length() - 1)]
    return gl.PaddedSharedLayout([[256, 8]], bases, [], [teams, rows, width])


@gluon.jit
def share_accumulator(
    buffer: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.shared_memory_descriptor:
    """Stores a part's (teams, rows, width) fp32 in its buffer. No tile may be requested."""
    LAYOUT: gl.constexpr = _accumulator_layout(acc.shape[0], acc.shape[2])
    shared = getattr(buffer, _REINTERPRET)(
        gl.float32, [acc.shape[0], acc.shape[1], acc.shape[2]], LAYOUT
    )
    shared.store(acc)
    return shared


@gluon.jit
def _quarters_of(
    buffer: gl.shared_memory_descriptor, stage: gl.tensor, turn: gl.tensor, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    turns: gl.constexpr = S.block_m // 16
    if turns > 1:
        tokens: gl.constexpr = buffer.shape[2]
        width: gl.constexpr = buffer.shape[3]
        bits: gl.constexpr = buffer.dtype.primitive_bitwidth
        LAYOUT: gl.constexpr = _tile_layout(bits, count_teams(S), 1, tokens, width)
        shape: gl.constexpr = [buffer.shape[0] * turns, count_teams(S), tokens, width]
        buffer = getattr(buffer, _REINTERPRET)(buffer.dtype, shape, LAYOUT)
    return buffer.index(stage * turns + turn)


@gluon.jit
def quarters_at(ring: Ring, stage: gl.tensor, turn: gl.tensor, S: gl.constexpr) -> tuple:
    """For each buffer, the (teams, tokens, width) that a turn reads in stage 0 or 1."""
    quarters = ()
    for at in gl.static_range(len(ring.buffers)):
        quarters += (_quarters_of(ring.buffers[at], stage, turn, S),)
    return quarters


@gluon.jit
def finish_reads() -> None:
    """Waits until every wave has read LDS. Triton's own barrier would also wait for the loads."""
    CODE: gl.constexpr = "s_waitcnt lgkmcnt(0)\ns_barrier"
    gl.inline_asm_elementwise(CODE, "=s,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def addresses_or_zeros(pointers: gl.tensor, slots: gl.tensor, ring: Ring) -> gl.tensor:
    """A tile's flat pointers as (waves, tokens) integers, which point at zeros for absent tokens.

    So no load needs a mask, which could branch around one that `wait_group` then counts on.
    """
    addresses = pointers.to(gl.int64).reshape(slots.shape)
    return gl.where(slots < 0, ring.zeros, gl.convert_layout(addresses, slots.type.layout, True))


@gluon.jit
def _spread_for_loads(
    addresses: gl.tensor, buffer: gl.shared_memory_descriptor, LANE_BYTES: gl.constexpr
) -> gl.tensor:
    """The (waves, tokens) addresses, in all the lanes that load a piece of each token's row."""
    run: gl.constexpr = LANE_BYTES * 8 // buffer.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = row_major(WAVES, 1, run, buffer.shape[3] // run)
    return pin(spread(addresses, gl.SliceLayout(2, LAYOUT)), "")


@gluon.jit
def _request_rows(
    tile: gl.shared_memory_descriptor, addresses: gl.tensor, OFFSET: gl.constexpr,
    ROW_BYTES: gl.constexpr, HINT: gl.constexpr,
) -> None:  # fmt: skip
    """Loads ROW_BYTES from OFFSET past each address. A wider row of the tile repeats them."""
    LAYOUT: gl.constexpr = addresses.type.layout.parent
    run: gl.constexpr = LAYOUT.size_per_thread[2]
    size: gl.constexpr = tile.dtype.primitive_bitwidth // 8
    offsets = column_range(tile.shape[2], LAYOUT) * size % ROW_BYTES + OFFSET
    offsets = hide(offsets.to(gl.int64))  # or LLVM would add its terms to each address one by one
    pointers = (addresses[:, :, None] + offsets).to(gl.pointer_type(tile.dtype))
    pointers = gl.max_contiguous(gl.multiple_of(pointers, [1, 1, run * size]), [1, 1, run])
    async_copy.global_load_to_shared(tile, pointers, cache_modifier=HINT)


@gluon.jit
def request_tile(
    ring: Ring, stage: gl.tensor, source: Source, slots: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Starts to load the tile of these (teams, tokens) slots, and returns them for any later use.

    No `spread` may be under way while a load is issued. Triton 3.7's LLVM takes the load for one
    more request to LDS, and so waits too little for the spread (llvm-project issue 179305).
    """
    PARTS: gl.constexpr = count_parts(F)
    own = own_quarter(slots)
    flat = own.to(gl.uint32).reshape(S.block_n)
    rows = addresses_or_zeros(code_pointers(source.data, flat, F, F.latent, gl.uint8), own, ring)
    addresses = ()
    for at in gl.static_range(PARTS):
        if at > 0 and part_at(F, at).scale_encoding == "fp32":  # its blocks are loaded alike
            addresses += (addresses[at - 1],)
        else:
            addresses += (_spread_for_loads(rows, ring.buffers[at], 16),)
    if scale_bytes_in_lds(F) > 0:
        scales = addresses_or_zeros(scale_pointers(source, flat, F, F.latent), own, ring)
        scales = _spread_for_loads(scales, ring.buffers[PARTS], 4)
    for at in gl.static_range(PARTS):
        _request_rows(
            ring.buffers[at].index(stage), addresses[at], part_at(F, at).offset,
            part_at(F, at).width * part_at(F, at).bits // 8, ".cg" if S.non_temporal else "",
        )  # fmt: skip
    if scale_bytes_in_lds(F) > 0:
        _request_rows(ring.buffers[PARTS].index(stage), scales, 0, scale_bytes_in_lds(F), "")
    async_copy.commit_group()
    return pin(slots, "")
