"""The pipeline in shared memory between the producer and the consumer.

For each split it carries Q and the split's description, then its tiles. Global
loads return in order, so any that the consumer waited for would wait behind all the tiles in
flight. Everything that it needs comes through here.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.scheduler import Split
from .ptx import sync_role
from .unpack import PLANES, blocks_of, swizzled, words_of

PRODUCER_WARPS = gl.constexpr(4)
_HEADER_FIELDS = gl.constexpr(16)


class Columns(NamedTuple):
    """Shared memory for one section of the keys."""

    q: gl.shared_memory_descriptor  # (planes, block_m, words)
    words: gl.shared_memory_descriptor  # (stages, block_n, words)
    scales: gl.shared_memory_descriptor  # (stages, blocks, block_n)


class Pipeline(NamedTuple):
    latent: Columns
    rope: Columns
    header: gl.shared_memory_descriptor  # (stages, fields): a Split, the line's steps, more to come
    present: gl.shared_memory_descriptor  # (stages, block_n)
    full: gl.shared_memory_descriptor  # one mbarrier per stage
    empty: gl.shared_memory_descriptor


@gluon.jit
def _allocate_columns(C: gl.constexpr, S: gl.constexpr) -> Columns:
    words: gl.constexpr = words_of(C)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return Columns(
        gl.allocate_shared_memory(gl.bfloat16, [PLANES, S.block_m, words], swizzled(words)),
        gl.allocate_shared_memory(gl.bfloat16, [S.stages, S.block_n, words], swizzled(words)),
        gl.allocate_shared_memory(gl.bfloat16, [S.stages, blocks_of(C), S.block_n], plain),
    )


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), 1)
    return barriers


@gluon.jit
def allocate_pipeline(S: gl.constexpr) -> Pipeline:
    latent, rope = _allocate_columns(S.kv.latent, S), _allocate_columns(S.kv.rope, S)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    header = gl.allocate_shared_memory(gl.int32, [S.stages, _HEADER_FIELDS], plain)
    present = gl.allocate_shared_memory(gl.int8, [S.stages, S.block_n], plain)
    full, empty = _allocate_barriers(S.stages), _allocate_barriers(S.stages)
    return Pipeline(latent, rope, header, present, full, empty)


@gluon.jit
def await_full(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> None:
    mbarrier.wait(pipeline.full.index(step % S.stages), (step // S.stages) & 1)


@gluon.jit
def await_empty(pipeline: Pipeline, step: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Until the consumer has released what this step's stage last held. Returns the stage."""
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
def _read_fields(buffer: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> tuple:
    fields = _field_numbers()
    header, values = buffer.load(fields.type.layout), ()
    for field in gl.static_range(COUNT):
        values += (gl.sum(gl.where(fields == field, header, 0), 0),)
    return values


@gluon.jit
def read_header(pipeline: Pipeline, stage: gl.tensor) -> tuple:
    """The split, the line's steps, and whether more splits follow."""
    values = _read_fields(pipeline.header.index(stage), len(Split._fields) + 2)
    return Split(*values[2:]), values[0], values[1]
