"""The warps that fill the pipeline. They follow the schedule, and run ahead across sequences."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...common.arguments import Batch, Queries, Results, Source
from ...common.output import clear_idle_rows
from ...common.scheduler import Span, Split, find_place, find_range, first_span, take_split
from ...common.slots import code_pointers, find_slots, load_entries, query_pointers, scale_pointers
from .eviction import set_copy_policy
from .pipeline import PRODUCER_WARPS, Columns, Pipeline, await_empty, release, write_fields
from .ptx import await_previous_kernel, end_role, prefetch_sectors, prefetch_span
from .unpack import PLANES, blocks_of, store_scales, words_of

_NEAR_SEQUENCES = gl.constexpr(64)
# A call that reads less than this is faster if it displaces its own lines in L2, and not older ones
# that may need writing back. A longer one is slower that way. Measured on an H100.
_EVICT_FIRST_BYTES = gl.constexpr(200_000_000)
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes to a thread
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def _by_tokens(block_n: int) -> gl.BlockedLayout:
    """For (blocks, block_n) scales: a thread to a token."""
    return gl.BlockedLayout([4, 1], [1, 32], [128 // block_n, block_n // 32], [0, 1])


@gluon.jit
def prefetch_extents(batch: Batch, S: gl.constexpr) -> None:
    """Spare the schedule's later steps their trips to memory. It loads a small batch in one."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    sequences = 8 * gl.arange(0, 32 * gl.num_warps(), layout)
    wanted = (sequences < batch.size) & (batch.size > _NEAR_SEQUENCES)
    if S.addressing != "topk":
        prefetch_sectors(batch.kv.extents + sequences, wanted)
    if batch.qo_indptr is not None:
        prefetch_sectors(batch.qo_indptr + sequences, wanted)


@gluon.jit
def prefetch_guess(queries: Queries, batch: Batch, S: gl.constexpr) -> None:
    """Fetch what this partition would read first if lengths were equal, while they are unknown."""
    place = find_place(batch.q_blocks, S)
    fraction = (place.partition + 0.5) / place.partitions
    token = gl.minimum((fraction * batch.total_q).to(gl.int32), batch.total_q - 1)
    width: gl.constexpr = S.kv.latent.width + S.kv.rope.width
    if queries.rope is None:
        size = gl.where(queries.head_stride == width, min(S.heads, 16) * width * 2, 0)
        prefetch_span(queries.latent + token * queries.token_stride, size)
    if S.addressing == "contiguous" and S.kv.page_size == 1:
        each = batch.kv.slots // place.partitions
        count = gl.minimum(each, S.block_n // 2)  # more would delay Q and the lengths
        size = (count - 1) * S.kv.token_stride + 2 * width // PLANES // 16 * 16
        first = code_pointers(batch.kv.data, place.partition * each, S.kv, S.kv.latent, gl.int16)
        prefetch_span(first, gl.where(count > 0, size, 0))


@gluon.jit
def _copy_words(
    rows: gl.tensor, present: gl.tensor, columns: Columns, stage: gl.tensor, C: gl.constexpr
) -> None:
    buffer = columns.words.index(stage).slice(0, rows.shape[0])
    words = gl.arange(0, words_of(C), gl.SliceLayout(0, _BY_ROWS))[None, :]
    rows = rows.to(gl.pointer_type(buffer.dtype), bitcast=True)
    _copy_async(buffer, rows[:, None] + words, present[:, None], cache_modifier=".cg")


@gluon.jit
def _copy_q(
    queries: Queries, split: Split, columns: Columns, stage: gl.tensor, PART: gl.constexpr,
    C: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """Each row of Q takes PLANES rows of the stage."""
    parts = gl.arange(0, S.block_m * PLANES, gl.SliceLayout(1, _BY_ROWS))
    rows, first = parts // PLANES, parts % PLANES * words_of(C)
    present = rows < split.rows
    starts = query_pointers(queries, split.first_row + rows, S)[PART] + first
    _copy_words(starts, present, columns, stage, C)


@gluon.jit
def _load_both_entries(source: Source, span: Span, first: gl.tensor, S: gl.constexpr) -> tuple:
    """A tile's entries, as the copies lay out its tokens and as the scales do."""
    copied = gl.arange(0, S.block_n, gl.SliceLayout(1, _BY_ROWS))
    scaled = gl.arange(0, S.block_n, gl.SliceLayout(0, _by_tokens(S.block_n)))
    return load_entries(source, span, first + copied, S), load_entries(
        source, span, first + scaled, S
    )


@gluon.jit
def _load_scales(
    source: Source, slots: gl.tensor, present: gl.tensor, F: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    blocks = gl.arange(0, blocks_of(C), gl.SliceLayout(1, slots.type.layout.parent))
    return gl.load(scale_pointers(source, slots, F, C)[None, :] + blocks[:, None], present[None, :])


@gluon.jit
def _copy_tiles(
    pipeline: Pipeline, step: gl.tensor, source: Source, span: Span, entries: gl.tuple,
    F: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Entries are loaded a tile early, ahead of the copies that they would wait behind."""
    tokens = gl.arange(0, S.block_n, entries[0].type.layout)
    owners = gl.arange(0, S.block_n, entries[1].type.layout)
    for first in range(span.start, span.stop, S.block_n):
        slots, present = find_slots(source, span, entries[0], first + tokens, S)
        owned_slots, owned = find_slots(source, span, entries[1], first + owners, S)
        entries = _load_both_entries(source, span, first + S.block_n, S)
        latent_scales = _load_scales(source, owned_slots, owned, F, F.latent)
        rope_scales = _load_scales(source, owned_slots, owned, F, F.rope)
        rows = code_pointers(source.data, slots, F, F.latent, gl.int16)
        stage = await_empty(pipeline, step, S)
        _copy_words(rows, present, pipeline.latent, stage, F.latent)
        _copy_words(rows + F.rope.offset // 2, present, pipeline.rope, stage, F.rope)
        async_copy.mbarrier_arrive(pipeline.full.index(stage))  # once the copies have landed
        if S.addressing != "contiguous":
            pipeline.present.index(stage).store(present.to(gl.int8))
        store_scales(latent_scales, owned, pipeline.latent.scales.index(stage))
        store_scales(rope_scales, owned, pipeline.rope.scales.index(stage))
        release(pipeline.full, step)
        step += 1
    return step


@gluon.jit
def produce(
    queries: Queries, batch: Batch, results: Results, pipeline: Pipeline, S: gl.constexpr
) -> None:
    gl.static_assert(gl.num_warps() == PRODUCER_WARPS)
    place = find_place(batch.q_blocks, S)
    # Every warp measures all of the first sequences, which spares them barriers.
    near = gl.arange(0, _NEAR_SEQUENCES, gl.BlockedLayout([2], [32], [PRODUCER_WARPS], [0]))
    far = gl.arange(0, 512, gl.BlockedLayout([1], [32], [PRODUCER_WARPS], [0]))
    await_previous_kernel(S)
    cursor = find_range(batch, place, near, far, S)
    if S.evict_first:
        tile_bytes: gl.constexpr = S.block_n * 2 * 576 // PLANES
        # Blocks of query rows count on finding each other's tokens in L2.
        set_copy_policy((cursor.steps < _EVICT_FIRST_BYTES // tile_bytes) & (place.q_blocks == 1))

    step, more = 0, 1
    while more != 0:
        split, cursor = take_split(batch, cursor, place, near, S)
        more = (cursor.step < cursor.stop).to(gl.int32)
        span = first_span(split, S)
        entries = _load_both_entries(batch.kv, span, span.start, S)

        stage = await_empty(pipeline, step, S)
        _copy_q(queries, split, pipeline.latent, stage, 0, S.kv.latent, S)
        _copy_q(queries, split, pipeline.rope, stage, 1, S.kv.rope, S)
        async_copy.mbarrier_arrive(pipeline.full.index(stage))
        write_fields(pipeline.header.index(stage), (cursor.steps, more) + split[:])
        release(pipeline.full, step)
        step = _copy_tiles(pipeline, step + 1, batch.kv, span, entries, S.kv, S)

    whole_lines: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [PRODUCER_WARPS, 1], [1, 0])
    rows = gl.arange(0, PRODUCER_WARPS, gl.SliceLayout(1, whole_lines))[:, None]
    columns = gl.arange(0, S.value_width, gl.SliceLayout(0, whole_lines))[None, :]
    if cursor.idle_tokens > 0:  # meanwhile the consumer works on
        clear_idle_rows(results, batch, place, near, far, rows, columns, S)
    async_copy.commit_group()
    async_copy.wait_group(0)
    end_role()
