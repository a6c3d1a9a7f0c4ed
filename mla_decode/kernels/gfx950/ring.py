"""LDS, where two tiles of (waves, tokens, width) take turns, and the loads that fill it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from ..common.arguments import Source
from ..common.slots import code_pointers
from .layouts import LANE_PER_TOKEN, WAVES, as_rows, column_range, row_major, spread, wave_range

_HALF_ROWS = [[0, 0, 2**bit] for bit in range(8)] + [[0, 2**bit, 0] for bit in range(4)]
_ACCUMULATORS = gl.constexpr(
    gl.PaddedSharedLayout(
        [[256, 8]], [*_HALF_ROWS, [0, 0, 256], [1, 0, 0], [2, 0, 0]], [], [4, 16, 512]
    )
)
_REINTERPRET = gl.constexpr(
    "reinterpret" if hasattr(gl.shared_memory_descriptor, "reinterpret") else "_reinterpret"
)


class Ring(NamedTuple):
    latent: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    zeros: gl.tensor  # 16 bytes of global memory, which absent tokens read


@gluon.jit
def _allocate_section(
    TILES: gl.constexpr, C: gl.constexpr, S: gl.constexpr
) -> gl.shared_memory_descriptor:
    """One load fills 1,024 bytes in a row, so padding can only go between those."""
    TYPE: gl.constexpr = (
        gl.int32 if C.encoding == "e2m1" else gl.bfloat16 if C.encoding == "bf16" else gl.float8e4nv
    )
    size: gl.constexpr = TYPE.primitive_bitwidth // 8
    shape: gl.constexpr = [WAVES, S.block_n // WAVES, C.width // 8 if size == 4 else C.width]
    padding: gl.constexpr = [[1024 // size, 32 // size]]
    layout: gl.constexpr = gl.PaddedSharedLayout.with_identity_for(padding, shape, [2, 1, 0])
    return gl.allocate_shared_memory(TYPE, [TILES, shape[0], shape[1], shape[2]], layout)


@gluon.jit
def allocate_ring(spare: gl.tensor, S: gl.constexpr) -> Ring:
    """`spare` points to four int32 that this program may use. Each wave clears them itself."""
    gl.store(spare + wave_range(4, 0, LANE_PER_TOKEN), 0)
    TILES: gl.constexpr = 4 if S.kv.latent.encoding == "e2m1" else 2  # for `as_accumulators`
    return Ring(_allocate_section(TILES, S.kv.latent, S), _allocate_section(2, S.kv.rope, S), spare)


@gluon.jit
def as_accumulators(ring: Ring) -> gl.shared_memory_descriptor:
    """The latent tiles' 128 KiB as (waves, rows, value width) fp32, while none is requested.

    Their padding must stay. It falls between half rows, which then differ in bank.
    """
    return getattr(ring.latent, _REINTERPRET)(gl.float32, [WAVES, 16, 512], _ACCUMULATORS)


@gluon.jit
def _pin(values: gl.tensor) -> gl.tensor:
    """No instruction, but the compiler must have `values` by here, and cannot use them before."""
    return gl.inline_asm_elementwise("", "=v,0", [values], values.dtype, is_pure=False, pack=1)


@gluon.jit
def _slots_for(place: gl.shared_memory_descriptor, slots: gl.tensor) -> gl.tensor:
    """The (waves, tokens) slots, in the lanes that load each token's 16-byte runs to `place`."""
    run: gl.constexpr = 128 // place.dtype.primitive_bitwidth
    return _pin(spread(slots, gl.SliceLayout(2, row_major(1, run, place.shape[2] // run))))


@gluon.jit
def _request_section(
    place: gl.shared_memory_descriptor, source: Source, slots: gl.tensor, zeros: gl.tensor,
    C: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """With no mask: that could branch around a load which `wait_group` then counts on."""
    run: gl.constexpr = 128 // place.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = slots.type.layout.parent
    columns = column_range(place.shape[2], LAYOUT)
    rows = code_pointers(source.data, slots.reshape(S.block_n), S.kv, C, place.dtype)
    zeros = zeros.to(gl.pointer_type(place.dtype), bitcast=True) + columns % run
    codes = gl.where(slots[:, :, None] < 0, zeros, as_rows(rows, LAYOUT) + columns)
    codes = gl.multiple_of(codes, [1, 1, 16])
    async_copy.global_load_to_shared(place, codes, cache_modifier=".cg" if S.non_temporal else "")


@gluon.jit
def request_tile(
    ring: Ring, stage: gl.tensor, source: Source, slots: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    """Starts to load the tile of these slots, and returns them for any later use.

    No `spread` may be under way while a load is issued. Triton 3.7's LLVM takes the load for one
    more request to LDS, and so waits too little for the spread (llvm-project issue 179305).
    """
    latent, rope = ring.latent.index(stage), ring.rope.index(stage)
    latent_slots, rope_slots = _slots_for(latent, slots), _slots_for(rope, slots)
    _request_section(latent, source, latent_slots, ring.zeros, S.kv.latent, S)
    _request_section(rope, source, rope_slots, ring.zeros, S.kv.rope, S)
    async_copy.commit_group()
    return _pin(slots)
