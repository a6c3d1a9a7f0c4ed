"""The pipeline in shared memory between Hopper's producer and its consumers.

For each split it carries Q and the split's description, then its tiles. Global
loads return in order, so any that the consumers waited for would wait behind all the tiles in
flight. Everything that they need comes through here.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.scheduler import Split
from .planes import (
    blocks_of,
    key_type,
    mixes_formats,
    plane_width,
    product_planes,
    scale_terms,
    swizzled,
    words_of,
)
from .ptx import sync_role

PRODUCER_WARPS = gl.constexpr(4)
_HEADER_FIELDS = gl.constexpr(16)


class Columns(NamedTuple):
    """Shared memory for one section of the keys."""

    q: gl.shared_memory_descriptor  # (planes, block_m, words)
    words: gl.shared_memory_descriptor  # (stages, block_n, words)
    scales: gl.shared_memory_descriptor  # (stages, terms * blocks, block_n)


class Pipeline(NamedTuple):
    latent: Columns
    rope: Columns  # unused if the keys have no such section
    header: gl.shared_memory_descriptor  # (stages, fields): a Split, the line's steps, more to come
    present: gl.shared_memory_descriptor  # (stages, block_n)
    full: gl.shared_memory_descriptor  # one mbarrier per stage
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def q_columns_in_registers(section: gl.constexpr, spec: gl.constexpr) -> int:
    """Under short tiles of a 16-bit cache. Q's buffer holds the others, in blocks of 64."""
    short = spec.plain.block_n < spec.plain.block_m
    return 192 if short and section.plain.width == 512 else 0


@gluon.constexpr_function
def q_rows_per_stage(spec: gl.constexpr) -> int:
    """A row of Q is as long as `planes` rows of the cache."""
    planes = {"e4m3": 2, "e2m1": 4}.get(spec.plain.kv.latent.encoding, 1)
    return min(spec.plain.block_m, spec.plain.block_n // planes)


@gluon.jit
def restate(
    buffer: gl.shared_memory_descriptor, stage: gl.tensor, AT: gl.constexpr = 0
) -> gl.shared_memory_descriptor:
    """`buffer.index(AT)`, made to look as if it changed with the stage.

    Otherwise LLVM hoists dozens of product descriptors out of the loop and spills them.
    """
    return buffer.index((stage >> 8) + AT)


@gluon.jit
def _allocate_columns(C: gl.constexpr, SCALED: gl.constexpr, S: gl.constexpr) -> Columns:
    """SCALED is the section with the most scales that will pass through."""
    width: gl.constexpr = plane_width(C, S) - q_columns_in_registers(C, S)
    q: gl.constexpr = (
        [width // 64, 64, 64]
        if q_columns_in_registers(C, S)
        else [product_planes(C, S), S.block_m, width]
    )
    words: gl.constexpr = [S.stages, S.block_n, words_of(C)]
    rows: gl.constexpr = scale_terms(SCALED) * blocks_of(SCALED)
    scales: gl.constexpr = [S.stages, rows, S.block_n] if rows > 0 else [S.stages, 1, 8]
    return Columns(
        gl.allocate_shared_memory(key_type(C, S), q, swizzled(width)),
        gl.allocate_shared_memory(key_type(C, S), words, swizzled(words_of(C))),
        gl.allocate_shared_memory(gl.bfloat16, scales, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def allocate_fields(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """COUNT buffers for `write_fields`."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [COUNT, _HEADER_FIELDS], plain)


@gluon.jit
def allocate_pipeline(CONSUMERS: gl.constexpr, S: gl.constexpr) -> Pipeline:
    """CONSUMERS is how many groups of warps must release a stage."""
    latent = _allocate_columns(S.kv.latent, S.extra.latent if mixes_formats(S) else S.kv.latent, S)
    rope = latent if S.kv.rope is None else _allocate_columns(S.kv.rope, S.kv.rope, S)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    header = allocate_fields(S.stages)
    present = gl.allocate_shared_memory(gl.int8, [S.stages, S.block_n], plain)
    full, empty = allocate_barriers(S.stages, 1), allocate_barriers(S.stages, CONSUMERS)
    return Pipeline(latent, rope, header, present, full, empty)


@gluon.jit
def await_full(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.wait(pipeline.full.index(step % S.stages), (step // S.stages) & 1)


@gluon.jit
def await_empty(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Until the consumers have released what this step's stage last held. Returns the stage."""
    mbarrier.wait(pipeline.empty.index(step % S.stages), (step // S.stages + 1) & 1)
    return step % S.stages


@gluon.jit
def release(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    sync_role()
    mbarrier.arrive(barriers.index(step % barriers.shape[0]))


@gluon.jit
def _field_numbers() -> gl.tensor:
    layout: gl.constexpr = gl.BlockedLayout([_HEADER_FIELDS], [32], [gl.num_warps()], [0])
    return gl.arange(0, _HEADER_FIELDS, layout)


@gluon.jit
def write_fields(buffer: gl.shared_memory_descriptor, values: gl.tuple) -> None:
    """Up to 16 scalars, for other warps."""
    fields = _field_numbers()
    header = fields * 0
    for field in gl.static_range(len(values)):
        header = gl.where(fields == field, values[field], header)
    buffer.store(header)


@gluon.jit
def read_fields(buffer: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> tuple:
    fields = _field_numbers()
    header, values = buffer.load(fields.type.layout), ()
    for field in gl.static_range(COUNT):
        values += (gl.sum(gl.where(fields == field, header, 0), 0),)
    return values


@gluon.jit
def read_header(pipeline: Pipeline, stage: gl.tensor) -> tuple:
    """The split, the line's steps, and whether more splits follow."""
    values = read_fields(pipeline.header.index(stage), len(Split._fields) + 2)
    return Split(*values[2:]), values[0], values[1]
