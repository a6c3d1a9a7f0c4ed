"""A call as the kernels see it: `Variant` and `Arguments` of cuda/arguments.cuh."""

import enum
import functools
import struct
from typing import Any, NamedTuple

import torch

from ...formats.base import BITS
from ...formats.layout import CacheLayout
from ...problem.call import Factors, Operands
from ...problem.describe import Problem, SourceSizes, Variant
from ..interface import Tiling
from .choice import COMPUTE_BOUND, has_equal_lengths, rereads_keys, upkeep_steps

_TYPES = {
    None: "ABSENT", torch.int32: "INT32", torch.int64: "INT64", torch.bfloat16: "BF16",
    torch.float16: "FP16", torch.float32: "FP32",
}  # fmt: skip
# A call gains from having its tiles displace each other in L2, and not its partials. But with more
# rows, other programs may come for a tile much later. With more bytes, a dirty L2 makes it a loss.
_EVICT_FIRST_ROWS, _EVICT_FIRST_BYTES = 256, 400e6
_PREFETCH_BYTES = 32 * 1024  # for each program, before it knows its schedule

# `Arguments`: pointers and scales, between which the fields that never change lie as bytes.
_ARGUMENTS = struct.Struct("4Q80s 4Q80s Q16s Q16s Q16s 7Q 2f 112s")


def _initializer(**fields: Any) -> str:
    values = (str(value).lower() if isinstance(value, bool) else value for value in fields.values())
    return "{" + ", ".join(f".{k} = {v}" for k, v in zip(fields, values, strict=True)) + "}"


def _format_initializer(layout: CacheLayout) -> str:
    cache_format = layout.format
    latent, *rope = cache_format.sections
    on_4 = cache_format.scale_place != "tensor" or (
        layout.scales_aligned and all(stride % 4 == 0 for stride in layout.scale_strides)
    )
    return _initializer(
        latent=latent.encoding.upper(),
        rope=rope[0].encoding.upper() if rope else "NONE",
        scale=(latent.scale_encoding or "none").upper(),
        latent_width=latent.width,
        rope_offset=latent.width * BITS[latent.encoding] // 8 if not rope else rope[0].offset,
        row_bytes=cache_format.row_bytes,
        block=latent.block,
        scale_offset=latent.scale_offset,
        scale_bytes=cache_format.scale_bytes,
        scales_on_4=on_4,
    )


@functools.cache
def variant_header(variant: Variant, tiling: Tiling, grid_barrier: bool) -> str:
    """The text of variant.h. No size, stride or page size is in it."""
    dtypes = variant.dtypes
    indices = "kv_extents", "kv_indices", "extra_extents", "extra_indices", "qo_indptr"
    fields = _initializer(
        kv=_format_initializer(variant.kv),
        extra=_format_initializer(variant.extra or variant.kv),
        has_extra=variant.extra is not None,
        key_width=variant.kv.format.key_width,
        heads=variant.heads,
        addressing=variant.addressing.upper(),
        q=_TYPES[dtypes.q],
        out=_TYPES[dtypes.out],
        **{name: _TYPES[getattr(dtypes, name)] for name in indices},
        total_lengths=_TYPES[variant.shard and dtypes.total_lengths],
        causal=variant.causal,
        has_sink=dtypes.sink is not None,
        has_max_scores=dtypes.max_scores is not None,
        batch_invariant=variant.batch_invariant,
        grid_barrier=grid_barrier,
        block_n=tiling.block_n,
        block_m=tiling.block_m,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return f"constexpr Variant V = {fields};\n"


@functools.lru_cache(maxsize=1024)
def _divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, -(-(2 ** (31 + shift)) // value), shift


def _pack_source(layout: CacheLayout, sizes: SourceSizes, paged: bool) -> bytes:
    limit = sizes.slots // layout.page_size if paged else sizes.slots
    return struct.pack(
        "6q iII iII 2i",
        *layout.strides, *layout.scale_strides, sizes.index_stride, sizes.token_stride,
        *_divisor(layout.page_size), *_divisor(sizes.entry_tokens or 1), limit, sizes.capacity,
    )  # fmt: skip


def _pack_strides(token: int, head: int, element_bytes: int) -> bytes:
    return struct.pack("2q", token * element_bytes, head * element_bytes)


class Grid(NamedTuple):
    partitions: int
    q_blocks: int
    whole_items: bool  # if so, no item is shared and nothing needs combining

    @property
    def programs(self) -> int:
        return self.partitions * self.q_blocks


class Eviction(enum.IntEnum):
    NORMAL, FIRST, LAST = range(3)


def choose_eviction(problem: Problem, tiling: Tiling) -> Eviction:
    shape = problem.shape
    if rereads_keys(problem):
        return Eviction.LAST
    if shape.rows > (_EVICT_FIRST_ROWS if tiling == COMPUTE_BOUND else tiling.block_m):
        return Eviction.NORMAL
    tokens, slots = shape.batch * shape.kv_len, problem.kv.slots
    # An engine's table is far wider than its lengths. One that about covers its cache is not.
    is_known = shape.addressing in ("contiguous", "topk") or slots <= 2 * tokens <= 2 * slots
    is_large = is_known and tokens * problem.variant.kv.format.token_bytes > _EVICT_FIRST_BYTES
    return Eviction.NORMAL if is_large else Eviction.FIRST


def _pack_sizes(problem: Problem, tiling: Tiling, grid: Grid) -> bytes:
    """The fields from `empty_lse` on."""
    shape, variant = problem.shape, problem.variant
    kv, tokens = variant.kv, shape.batch * shape.kv_len
    # Equal sequences that the cuts divide evenly cost every partition the same upkeep.
    even = has_equal_lengths(problem) and (grid.whole_items or grid.partitions % shape.batch == 0)
    # The kernel's short way to a schedule is for a few sequences to a partition, and small sums.
    is_small = shape.batch <= 12 * grid.partitions and tokens * shape.rows < 2**32
    is_equal = has_equal_lengths(problem) and shape.batch * shape.q_len == problem.total_q
    equal_length = shape.kv_len if is_small and is_equal else 0
    is_flat = kv.page_size == 1 and kv.strides[0] == kv.format.row_bytes
    equal_share = tokens // grid.partitions if even and is_flat else 0
    prefetch_slots = min(equal_share, _PREFETCH_BYTES // kv.format.row_bytes)
    flash_tokens = problem.options.flash_lse_tokens
    rank, ranks, block = variant.shard or (0, 1, 1)
    return struct.pack(
        "f iII 3i iII iII iII 2i iII 2i 4i",
        torch.inf if flash_tokens else -torch.inf, *_divisor(flash_tokens or 1),
        shape.batch, problem.total_q, shape.q_len,
        *_divisor(grid.partitions), *_divisor(grid.q_blocks),
        *_divisor(grid.q_blocks * tiling.block_m), 0 if even else upkeep_steps(tiling, shape.batch),
        grid.whole_items, *_divisor(ranks * block), rank * block, block,
        choose_eviction(problem, tiling), equal_length, equal_share, prefetch_slots,
    )  # fmt: skip


@functools.cache
def _present_operands(variant: Variant) -> list[int]:
    return [at for at, dtype in enumerate(variant.dtypes[:-1]) if dtype is not None]


class ArgumentPacker:
    """Packs all that follows from a problem once, and the pointers for each call."""

    def __init__(self, problem: Problem, tiling: Tiling, grid: Grid) -> None:
        variant = problem.variant
        self._kv = _pack_source(variant.kv, problem.kv, variant.addressing == "paged")
        self._extra = b""
        if variant.extra is not None and problem.extra is not None:
            self._extra = _pack_source(variant.extra, problem.extra, False)
        self._scale_starts = variant.kv.scale_start, (variant.extra or variant.kv).scale_start
        self._rope_start = 2 * variant.kv.format.sections[0].width
        self._q = _pack_strides(*problem.q_strides, 2)
        self._rope = _pack_strides(*problem.rope_strides, 2)
        self._out = _pack_strides(*problem.out_strides, variant.dtypes.out.itemsize)
        self._sizes = _pack_sizes(problem, tiling, grid)
        self._present = _present_operands(variant)

    def __call__(
        self, operands: Operands, factors: Factors, out: int, lse: int, scratch: int
    ) -> bytes:
        addresses = [0] * (len(operands) - 1)  # of all but `out`. Most are absent.
        for at in self._present:
            addresses[at] = operands[at].data_ptr()
        (
            q, kv, kv_scale, kv_extents, kv_indices, qo_indptr, q_rope, q_scale,
            extra, extra_scale, extra_extents, extra_indices, total_lengths, sink, max_scores,
        ) = addresses  # fmt: skip
        kv_start, extra_start = self._scale_starts  # of scales that lie behind a page's rows
        return _ARGUMENTS.pack(
            kv, kv + kv_start if kv_start else kv_scale, kv_extents, kv_indices, self._kv,
            extra, extra + extra_start if extra_start else extra_scale, extra_extents,
            extra_indices, self._extra,
            q, self._q, q_rope or q + self._rope_start, self._rope, out, self._out,
            q_scale, qo_indptr, total_lengths, sink, lse, max_scores, scratch,
            factors.sm_scale, factors.kv or 0.0, self._sizes,
        )  # fmt: skip
