// From a position in a sequence to its bytes in a cache, and which positions each row may see.
//
// A position's *entry* is its element of the indices or the block table.
#pragma once
#include "schedule.cuh"

// A tile's positions in one cache.
struct Span {
  int source;  // 1 for the second cache
  int origin;
  int start, stop;  // the stop is that of the whole split
};

DEVICE Span find_span(const Split& split, int position) {
  if constexpr (V.has_extra) {
    const int boundary = count_tiles(split.first_len) * V.block_n;
    if (position >= boundary) return {1, split.origin, position - boundary, split.stop - boundary};
    return {0, split.origin, position, min(split.stop, split.first_len)};
  }
  return {0, split.origin, position, split.stop};
}

DEVICE IndexType entry_type(int source) { return source ? V.extra_indices : V.kv_indices; }

DEVICE const void* entry_address(const Arguments& args, const Span& span, int position) {
  const Source& source = args.sources[span.source];
  i64 at = span.origin + position;
  if constexpr (V.addressing == PAGED) {
    at = span.origin * source.index_stride + source.page_size.divide(position);
  } else if constexpr (V.addressing == TOPK) {
    const int batch_entry = source.entry_tokens.divide(span.origin);
    const int token = span.origin - batch_entry * source.entry_tokens.value;
    at = batch_entry * source.index_stride + token * source.index_token_stride + position;
  }
  return static_cast<const u8*>(source.indices) + at * (entry_type(span.source) == INT64 ? 8 : 4);
}

// Widening an entry would mean waiting for it, so it has 64 bits only if it must.
template <bool WIDE>
struct EntryType {
  using Type = int;
};
template <>
struct EntryType<true> {
  using Type = i64;
};
using Entry = EntryType<V.kv_indices == INT64 || V.extra_indices == INT64>::Type;

// Past the span's end this loads its last entry again, which spares the warp a branch.
DEVICE Entry load_entry(const Arguments& args, const Span& span, int token) {
  if constexpr (V.addressing == CONTIGUOUS) return span.origin + span.start + token;
  const int position = min(span.start + token, span.stop - 1);
  return load_index(entry_address(args, span, position), 0, entry_type(span.source));
}

// Asks L2 for the first 256 entries of each of the round's splits, in both caches. It takes 256
// threads.
DEVICE void prefetch_entries(const Arguments& args, const Plan& plan, Round round, u32 thread) {
  const int item = round.first + thread / 16;
  if (V.addressing == CONTIGUOUS || item >= round.stop || plan[item].rows == 0) return;
  int position = plan[item].start;
  if (V.has_extra && thread & 8)
    position = max(position, count_tiles(plan[item].first_len) * V.block_n);
  const Span span = find_span(plan[item], position);
  position = span.start + thread % 8 * 32;
  prefetch_line_if(position < span.stop, entry_address(args, span, position));
}

// Where a token lies. An absent one counts as zeros, and its addresses must not be read.
struct Location {
  bool present;
  u32 page, offset;
};

DEVICE Location locate(const Arguments& args, const Span& span, int token, Entry entry) {
  const Source& source = args.sources[span.source];
  const bool in_cache = (entry >= 0) & (entry < source.index_limit);
  const int position = span.start + token, within = V.addressing == PAGED ? position : int(entry);
  const int pages = source.page_size.divide(within);
  return {bool(in_cache & (position < span.stop)), u32(V.addressing == PAGED ? entry : pages),
          u32(within - pages * source.page_size.value)};
}

// A tile of absent tokens, for the copies that cannot write zeros by themselves.
__device__ uint4 zeros[V.block_n * V.kv.row_bytes / 16];

// The first use of each 64 bytes of constants waits for L2. So that the planners need not wait for
// one line after another, eight other warps fetch one each.
DEVICE void fetch_constants(const Arguments& args) {
  static_assert(sizeof(args) > 7 * 64 && sizeof(args) <= 8 * 64);
  const u32* words = reinterpret_cast<const u32*>(&args);
  wait_for_value(words[threadIdx.x / 32 % 8 * 16] ^ reinterpret_cast<u64>(zeros));
  __syncwarp();
}

DEVICE const u8* row_address(const Source& source, const Location& at) {
  return source.data + at.page * u64(source.page_stride) + at.offset * u64(source.token_stride);
}

// Scales that lie apart from their rows are copied as the aligned words that cover them.
constexpr bool SCALES_APART = V.kv.scale_bytes > 0,
               SCALES_ON_4 = V.kv.scales_on_4 && V.extra.scales_on_4;
constexpr int SCALE_WORDS = (V.kv.scale_bytes + (SCALES_ON_4 ? 3 : 6)) / 4;

DEVICE const u8* scale_address(const Source& source, const Location& at) {
  return source.scales + at.page * u64(source.scale_page_stride) +
         at.offset * u64(source.scale_token_stride);
}

// Calls `visit.operator()<F>()` with the format of this source.
template <class Visitor>
DEVICE void with_format(int source, Visitor visit) {
  if constexpr (V.kv != V.extra) {
    if (source == 1) return visit.template operator()<V.extra>();
  }
  visit.template operator()<V.kv>();
}

// How many of the sequence's first positions a row of the split may see.
DEVICE int count_visible(const Arguments& args, const Split& split, int row) {
  if constexpr (!V.causal) return LARGEST_INT;
  const int count = split.diagonal + u32(split.first_row + row) / V.heads + 1;
  if constexpr (V.total_lengths == ABSENT) return count;
  const int periods = args.shard_period.divide(max(count, 0));
  const int last = count - periods * args.shard_period.value - args.shard_start;
  return periods * args.shard_block + min(max(last, 0), args.shard_block);
}
