"""The scoring kernel: `scale[t] * sum over h of weight[r, h] * max(0, q[r, h] . key[t])`.

An *item* is up to `block_tokens` query tokens of one sequence, which share each tile of keys. A row
of the grid serves a group of up to 128 items. Each of its programs reads all their lengths, and
works out which item it helps with: an item gets programs in proportion to its tiles, and they take
those in turn. So there is no schedule, and one long sequence among short ones fills the GPU.

Keys are the rows of the product, so a key's NaN stays in its own scores. On NVIDIA a thread holds
the same two of every eight columns. Each eight therefore span all of an item's tokens, which gives
a thread many heads of few tokens. From four tokens up, it sums their heads with no exchange.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formats.index import INDEX_WIDTH
from ..common.softmax import normalizer
from ..portable.loaders import code_type, opaque, widen_fp8
from ..portable.packed import upper_codes_as_fp16
from ..triton_compat import INTERPRETED

GROUP_ITEMS, MOST_GROUP_PROGRAMS = 128, 0xFFF  # `_find_turn` packs these in 31 bits
_GROUP, _WIDTH = tl.constexpr(GROUP_ITEMS), tl.constexpr(INDEX_WIDTH)
_INTERPRETED = tl.constexpr(INTERPRETED)
_NOWHERE = tl.constexpr(2**30)  # no position is larger
_AWAIT_LAST_KERNEL = tl.constexpr(
    "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
)
_PREFETCH_IF = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
)
_STORE_IF = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; mov.b32 $0, 0; }"
)


class ScoreSpec(NamedTuple):
    """`S`, the one compile-time argument. Nothing here varies with lengths or batch."""

    encoding: str  # of the keys
    scale_encoding: str | None
    tile: int  # as in `Section`
    q_encoding: str
    fp8_products: bool
    page_size: int  # 0 if it is given at run time
    token_stride: int  # in bytes, as are all strides of the keys and scales
    scale_token_stride: int  # 0 if there are no scales
    keys_aligned: bool  # whether every key starts on a multiple of 16 bytes
    q_aligned: bool
    heads: int
    one_block: bool  # whether each sequence is one item, which spares some divisions
    block_n: int
    block_tokens: int
    block_heads: int
    run: int  # heads of one token that lie side by side in a product's columns
    products: int
    stages: int
    early_launch: bool
    arch: str
    nvidia: bool


class ScoreQueries(NamedTuple):
    q: Any
    weights: Any
    token_stride: Any
    head_stride: Any
    weight_stride: Any


class ScoreKeys(NamedTuple):
    data: Any
    scales: Any  # `data` again, if they lie in its pages
    table: Any
    pages: Any
    page_size: Any
    page_stride: Any
    scale_page_stride: Any
    scale_start: Any
    table_stride: Any


class ScoreBounds(NamedTuple):
    """What each query token sees, in the words of `ScoreProblem`."""

    starts: Any
    ends: Any
    sequence_stride: Any
    token_stride: Any
    causal: Any  # 0 or 1
    by_slot: Any  # 0 or 1: whether a key's column is its slot, and not its place in the span
    sequences: Any
    q_len: Any
    capacity: Any
    width: Any


@triton.jit
def _load_position(pointers: tl.tensor, wanted: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointers, wanted, 0), 0), capacity).to(tl.int32)


@triton.jit
def _seen_positions(bounds: ScoreBounds, sequence: tl.tensor, token: tl.tensor) -> tuple:
    """Where each query token's positions start and stop, and the position of its first column."""
    real = (sequence < bounds.sequences) & (token < bounds.q_len)
    ends = bounds.ends + sequence * bounds.sequence_stride + token * bounds.token_stride
    stop = _load_position(ends, real, bounds.capacity) - bounds.causal * (bounds.q_len - 1 - token)
    start = stop * 0
    if bounds.starts is not None:
        start = _load_position(bounds.starts + token, real, bounds.capacity)
    origin = start * (1 - bounds.by_slot)
    stop = origin + tl.minimum(stop - origin, bounds.width)
    empty = ~real | (stop <= start)
    return tl.where(empty, _NOWHERE, start), tl.where(empty, 0, stop), origin


@triton.jit
def _count_blocks(bounds: ScoreBounds, S: tl.constexpr) -> tl.tensor:
    """The items in a sequence."""
    return 1 if S.one_block else tl.cdiv(bounds.q_len, S.block_tokens)


@triton.jit
def _seen_tiles(bounds: ScoreBounds, items: tl.tensor, S: tl.constexpr) -> tuple:
    """The first tile that any of each item's query tokens sees, and the tile after the last."""
    blocks = _count_blocks(bounds, S)
    first_tile, stop_tile = items * 0 + _NOWHERE // S.block_n, items * 0
    for token in tl.static_range(S.block_tokens):
        tokens = items % blocks * S.block_tokens + token
        start, stop, _ = _seen_positions(bounds, items // blocks, tokens)
        first_tile = tl.minimum(first_tile, start // S.block_n)
        stop_tile = tl.maximum(stop_tile, (stop + (S.block_n - 1)) // S.block_n)
    return first_tile, stop_tile


@triton.jit
def _find_turn(bounds: ScoreBounds, all_items: tl.tensor, S: tl.constexpr) -> tuple:
    """This program's item, its place among that item's programs, and their number.

    Each item has one program, and the spare ones are dealt out by the running sum of tiles. A
    program that is left over finds the number to be 0.
    """
    group, groups, places = tl.program_id(1), tl.num_programs(1), tl.arange(0, _GROUP)
    items = places * groups + group
    first_tile, stop_tile = _seen_tiles(bounds, items, S)
    tiles = tl.minimum(tl.maximum(stop_tile - first_tile, 0), 2**23)  # so that their sum fits
    spare = tl.num_programs(0) - tl.cdiv(all_items - group, groups)
    spare_per_tile = spare / tl.maximum(tl.sum(tiles, 0), 1).to(tl.float32)
    running = tl.cumsum(tiles, 0)
    first_program = places + ((running - tiles) * spare_per_tile).to(tl.int32)
    turns = places + 1 + (running * spare_per_tile).to(tl.int32) - first_program
    turn = tl.program_id(0) - first_program
    mine = (turn >= 0) & (turn < turns)
    # The three numbers go through one reduction, as each would take two barriers.
    found = tl.sum(tl.where(mine, places << 24 | turn << 12 | turns, 0), 0)
    return (found >> 24) * groups + group, found >> 12 & 0xFFF, found & 0xFFF


@triton.jit
def _pointers_to(base: tl.tensor, ENCODING: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return base.to(tl.pointer_type(code_type(ENCODING, S.arch)), bitcast=True)


@triton.jit
def _pinned(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Opaque, or on NVIDIA Triton would widen fp8 behind shared memory, again in each warp."""
    return opaque(values) if S.nvidia else values


@triton.jit
def _widen_words(words: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """(block_n, 32) words of four e4m3 codes as (block_n, 128) fp16, two codes at a time."""
    pairs = tl.join(upper_codes_as_fp16(words << 8), upper_codes_as_fp16(words))
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).permute(0, 1, 3, 2)
    return _pinned(halves.reshape(S.block_n, _WIDTH).to(tl.float16, bitcast=True) * 256.0, S)


@triton.jit
def _as_operand(codes: tl.tensor, ENCODING: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """fp16 holds every fp8 value, for targets or queries that allow no fp8 product."""
    if codes.dtype == tl.uint8:
        codes = _pinned(widen_fp8(codes, ENCODING == "e4m3fnuz"), S)
    elif codes.dtype.is_fp8() and not S.fp8_products:
        if ENCODING == "e4m3fnuz":
            codes = codes.to(tl.float32)  # gfx942 has no instruction that goes straight to fp16
        codes = codes.to(tl.float16)
    return codes


@triton.jit
def _load_queries(
    queries: ScoreQueries, first_row: tl.tensor, rows: tl.tensor, first_head: tl.tensor,
    S: tl.constexpr,
) -> tuple:  # fmt: skip
    """(128, columns) queries and their (columns,) weights. A column is a token's head, or zero.

    They are for one product. Its columns go through the tokens again and again, a run at a time.
    """
    columns = tl.arange(0, S.block_tokens * S.block_heads // S.products)
    token = columns // S.run % S.block_tokens
    head = first_head + columns // (S.run * S.block_tokens) * S.run + columns % S.run
    wanted, row = (token < rows) & (head < S.heads), (first_row + token).to(tl.int64)
    weights = tl.load(queries.weights + row * queries.weight_stride + head, wanted, 0.0)
    q = _pointers_to(queries.q, S.q_encoding, S)
    UNIT: tl.constexpr = 128 // q.dtype.element_ty.primitive_bitwidth if S.q_aligned else 1
    offsets = (row * (queries.token_stride // UNIT) + head * (queries.head_stride // UNIT)) * UNIT
    q = tl.load(q + offsets[None, :] + tl.arange(0, _WIDTH)[:, None], wanted[None, :], 0.0)
    q, weights = _as_operand(q, S.q_encoding, S), weights.to(tl.float32)
    if S.q_encoding == "bf16" and S.encoding != "bf16":
        # It meets keys in fp16, which holds it once it is scaled. ReLU lets the weight undo that.
        factor, inverse = normalizer(tl.max(tl.abs(q.to(tl.float32)), 0), 14)
        q, weights = (q.to(tl.float32) * factor[None, :]).to(tl.float16), weights * inverse
    return q, weights


@triton.jit
def _load_all_queries(
    queries: ScoreQueries, first_row: tl.tensor, rows: tl.tensor, first_head: tl.tensor,
    S: tl.constexpr,
) -> tuple:  # fmt: skip
    loaded = ()
    for product in tl.static_range(S.products):
        own_first = first_head + product * (S.block_heads // S.products)
        loaded += (_load_queries(queries, first_row, rows, own_first, S),)
    return loaded


@triton.jit
def _find_keys(
    keys: ScoreKeys, sequence: tl.tensor, first: tl.tensor, capacity: tl.tensor, S: tl.constexpr
) -> tuple:
    """The page of each of a tile's keys, its offset there, and whether it lies in the cache."""
    page_size = S.page_size if S.page_size > 0 else keys.page_size
    if S.page_size >= S.block_n:  # one page holds the tile
        page, offsets = first // page_size, tl.arange(0, S.block_n)
        if S.page_size > S.block_n:
            offsets += first % page_size
    else:
        positions = first + tl.arange(0, S.block_n)
        page, offsets = positions // page_size, positions % page_size
    if keys.table is not None:
        row = keys.table + sequence.to(tl.int64) * keys.table_stride
        page = tl.load(row + page, page * page_size < capacity, -1)
    present = (page >= 0) & (page < keys.pages)
    # An absent key reads the first page instead, so that no load needs a mask.
    return tl.where(present, page, 0).to(tl.int64), offsets.to(tl.int64), present


@triton.jit
def _scale_pointers(
    keys: ScoreKeys, page: tl.tensor, offsets: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    page_stride = S.scale_token_stride if S.page_size == 1 else keys.scale_page_stride
    first_scale = keys.scales.to(tl.pointer_type(tl.float32), bitcast=True) + keys.scale_start // 4
    return first_scale + page * (page_stride // 4) + offsets * (S.scale_token_stride // 4)


@triton.jit
def _prefetch_keys(
    keys: ScoreKeys, page: tl.tensor, offsets: tl.tensor, present: tl.tensor, S: tl.constexpr
) -> None:
    """Asks L2 for the start of each key, and for its scale."""
    page_stride = S.token_stride if S.page_size == 1 else keys.page_stride
    lines = (keys.data.to(tl.int64) + page * page_stride + offsets * S.token_stride,)
    if S.scale_token_stride > 0:
        lines += (_scale_pointers(keys, page, offsets, S).to(tl.int64),)
    for at in tl.static_range(len(lines)):
        operands = lines[at], present.to(tl.int32)
        tl.inline_asm_elementwise(_PREFETCH_IF, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_keys(keys: ScoreKeys, page: tl.tensor, offsets: tl.tensor, S: tl.constexpr) -> tuple:
    """A tile's (block_n, 128) keys, and their scales."""
    data = _pointers_to(keys.data, S.encoding, S)
    if S.encoding == "e4m3" and data.dtype.element_ty == tl.uint8:  # the target has no conversion
        data = data.to(tl.pointer_type(tl.uint32), bitcast=True)
    SIZE: tl.constexpr = data.dtype.element_ty.primitive_bitwidth // 8
    UNIT: tl.constexpr = 16 if S.keys_aligned else SIZE
    page_stride = S.token_stride if S.page_size == 1 else keys.page_stride
    rows = page * (page_stride // UNIT * (UNIT // SIZE)) + offsets * (S.token_stride // SIZE)
    columns = tl.arange(0, _WIDTH // 4 if SIZE == 4 else _WIDTH)
    if S.tile > 0:
        RUN: tl.constexpr = S.tile // SIZE
        rows -= offsets % S.tile * (_WIDTH // SIZE - RUN)
        columns = columns // RUN * (S.tile * RUN) + columns % RUN
    rows = tl.multiple_of(rows, UNIT // SIZE)
    codes = tl.load(data + rows[:, None] + columns[None, :])
    if SIZE == 4:
        codes = _widen_words(codes, S)
    scales = tl.full([S.block_n], 1.0, tl.float32)
    if S.scale_token_stride > 0:
        scales = tl.load(_scale_pointers(keys, page, offsets, S))
        if S.scale_encoding == "e8m0":
            exponents = scales.to(tl.int32, bitcast=True) & 0xFF
            bits = tl.where(exponents == 255, 0x7FC00000, tl.maximum(exponents << 23, 1 << 22))
            scales = bits.to(tl.float32, bitcast=True)
    return _as_operand(codes, S.encoding, S), scales


@triton.jit
def _halve_columns(values: tl.tensor) -> tuple:
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _add_terms(total: tl.tensor, dots: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Adds each part that is as wide as `total`. `tl.sum` would take more instructions."""
    if dots.shape[1] == total.shape[1]:
        total = tl.fma(tl.maximum(dots, 0.0, tl.PropagateNan.ALL), weights, total)
    else:
        halves, their_weights = _halve_columns(dots), _halve_columns(weights)
        for half in tl.static_range(2):
            total = _add_terms(total, halves[half], their_weights[half])
    return total


@triton.jit
def _score_tile(keys: tl.tensor, loaded: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """(block_n, block_tokens)."""
    total = tl.zeros([S.block_n, S.block_tokens * S.run], tl.float32)
    for product in tl.static_range(S.products):
        q, weights = loaded[product]
        if _INTERPRETED:  # the interpreter would multiply the bit patterns of bf16
            keys, q = keys.to(tl.float32), q.to(tl.float32)
        dots = tl.dot(keys, q)
        total = _add_terms(total, dots, weights[None, :].broadcast_to(dots.shape))
    return tl.sum(total.reshape(S.block_n, S.block_tokens, S.run), 2)


@triton.jit
def _store_scores(targets: tl.tensor, scores: tl.tensor, seen: tl.tensor, S: tl.constexpr) -> None:
    """On NVIDIA, `tl.store` would first pass them through shared memory."""
    if S.nvidia:
        operands = targets.to(tl.int64), scores, seen.to(tl.int32)
        tl.inline_asm_elementwise(_STORE_IF, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(targets, scores, seen)


@triton.jit
def scoring_kernel(
    queries: ScoreQueries, keys: ScoreKeys, bounds: ScoreBounds, out: tl.tensor,
    out_stride: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (at least a group's items, groups). It writes only the columns that a token sees."""
    if S.early_launch:  # the kernel before this one may have written any operand
        tl.inline_asm_elementwise(_AWAIT_LAST_KERNEL, "=r", [], tl.int32, is_pure=False, pack=1)
    blocks = _count_blocks(bounds, S)
    item, turn, turns = tl.program_id(1), tl.program_id(0), tl.num_programs(0)
    if bounds.sequences * blocks > 1:  # or else Q need not wait for the lengths
        item, turn, turns = _find_turn(bounds, bounds.sequences * blocks, S)
    sequence, first_token = item // blocks, item % blocks * S.block_tokens
    first_row = sequence * bounds.q_len + first_token
    rows = tl.where(sequence < bounds.sequences, bounds.q_len - first_token, 0)
    first_tile, stop_tile = _seen_tiles(bounds, item, S)
    tokens = tl.arange(0, S.block_tokens)[None, :]
    start, stop, origin = _seen_positions(bounds, sequence, first_token + tokens)
    out_rows = out + (first_row + tokens).to(tl.int64) * out_stride - origin
    # Triton would wait for Q, then for the first page's number, and only then ask for its keys.
    PREFETCHES: tl.constexpr = S.nvidia and keys.table is not None
    if PREFETCHES:
        searched = tl.where(rows > 0, bounds.capacity, 0)
        first_keys = _find_keys(keys, sequence, turn * S.block_n, searched, S)
    loaded = _load_all_queries(queries, first_row, rows, 0, S)
    if PREFETCHES:
        _prefetch_keys(keys, *first_keys, S)
    stop_tile = tl.where(turns > 0, stop_tile, 0)
    for tile in tl.range(first_tile + turn, stop_tile, tl.maximum(turns, 1), num_stages=S.stages):
        first = tile * S.block_n
        page, offsets, present = _find_keys(keys, sequence, first, bounds.capacity, S)
        codes, scales = _load_keys(keys, page, offsets, S)
        scores = _score_tile(codes, loaded, S)
        if S.heads > S.block_heads:  # more than any model has, so these are loaded each time
            for first_head in range(S.block_heads, S.heads, S.block_heads):
                more = _load_all_queries(queries, first_row, rows, first_head, S)
                scores += _score_tile(codes, more, S)
        present = present.broadcast_to(S.block_n)
        scores = tl.where(present[:, None], scores * scales[:, None], float("-inf"))
        positions = first + tl.arange(0, S.block_n)[:, None]
        seen = positions < stop
        if bounds.starts is not None:
            seen &= positions >= start
        _store_scores(out_rows + positions, scores, seen, S)
