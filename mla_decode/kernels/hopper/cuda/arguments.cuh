// What the host tells a kernel: `V` as it is compiled, and `Arguments` as it is launched.
// ../arguments.py writes both.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum Encoding { NONE, FP32, BF16, FP16, E4M3, E8M0, E2M1 };
enum Addressing { CONTIGUOUS, INDICES, PAGED, TOPK };

// When a line leaves L2, beside others that were used as lately.
enum Eviction { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };

// A token's bytes. A key is its latent part, then its RoPE part; its first 512 columns are the
// value.
struct Format {
  Encoding latent, rope, scale;
  int latent_width;
  int rope_offset;   // bytes into the row
  int row_bytes;     // with the scales, unless they lie apart
  int block;         // columns that share a scale; 0 if there are no such scales
  int scale_offset;  // bytes into the row, or into the scales that lie apart
  int scale_bytes;   // for each token, if they lie apart from its row; else 0
  bool scales_on_4;  // whether those start on a multiple of 4 bytes
  bool operator==(const Format&) const = default;
};

constexpr int bits_of(Encoding encoding) {
  return encoding == FP32                       ? 32
         : encoding == BF16 || encoding == FP16 ? 16
         : encoding == E2M1                     ? 4
                                                : 8;
}

constexpr int count_scales(Format f) { return (f.latent_width + 64 * (f.rope == E2M1)) / f.block; }

// The type of a tensor of indices, or that the call has no such tensor.
enum IndexType { ABSENT, INT32, INT64 };

struct Variant {
  Format kv, extra;  // without a second cache, `extra` repeats `kv`
  bool has_extra;
  int key_width, heads;
  Addressing addressing;
  Encoding q, out;
  IndexType kv_extents, kv_indices, extra_extents, extra_indices, qo_indptr, total_lengths;
  bool causal, has_sink, has_max_scores, batch_invariant;
  bool grid_barrier;  // whether splits are combined in the same launch
  int block_n, block_m, warps, stages;
};

#include "variant.h"  // defines `constexpr Variant V`

constexpr int VALUE_WIDTH = 512;
constexpr int THREADS = 32 * V.warps;

// Division of a number under 2^31, by a multiplication that the host has worked out.
struct Divisor {
  int value;
  u32 multiplier, shift;
  __device__ int divide(int n) const { return u32(u64(2u * n) * multiplier >> 32) >> shift; }
};

// A cache and its addressing. Strides are in bytes, but for those of the indices.
struct Source {
  const u8* data;
  const u8* scales;     // the first token's, or the fp32 scale of the whole cache
  const void* extents;  // kv_indptr, or lengths
  const void* indices;  // token indices, a block table, or top-k indices
  i64 page_stride, token_stride, scale_page_stride, scale_token_stride;
  i64 index_stride;        // between rows of a block table or of top-k indices
  i64 index_token_stride;  // under top-k, between the query tokens of a batch entry
  Divisor page_size;
  Divisor entry_tokens;  // under top-k, the query tokens of a batch entry
  int index_limit;       // an index below this names a page or a slot of the cache
  int capacity;          // the largest extent that stays inside what it indexes
};

// Rows of q or of the output, which are (token, head) pairs. Strides are in bytes.
struct Rows {
  u8* data;
  i64 token_stride, head_stride;
  __device__ u8* at(u32 row) const {
    return data + row / V.heads * token_stride + row % V.heads * head_stride;
  }
};

struct Arguments {
  Source sources[2];  // the cache, and any second one
  Rows q_latent, q_rope, out;
  const float* q_scale;  // may be null
  const void* qo_indptr;
  const void* total_lengths;
  const float* sink;
  float* lse;         // (total_q / lse_tokens, heads, lse_tokens); may be null
  float* max_scores;  // (total_q, heads)
  u8* scratch;        // see output.cuh
  float sm_scale;
  float kv_scale;   // of an fp8 cache, unless `sources[0].scales` points to it
  float empty_lse;  // of a row that sees no key
  Divisor lse_tokens;
  int batch, total_q;
  int q_len;  // without qo_indptr
  Divisor partitions, q_blocks;
  Divisor item_rows;     // block_m * q_blocks
  int upkeep_steps;      // what a split costs beyond its tiles
  int whole_items;       // whether the partition in whose range an item begins takes all of it
  Divisor shard_period;  // a round-robin deal repeats after this many tokens
  int shard_start, shard_block;  // this rank's part of each period
  Eviction eviction;             // of the cache's lines
  int equal_length;              // what the host expects of every sequence; 0 if nothing
  int equal_share;     // if it follows that every partition starts this many slots on; else 0
  int prefetch_slots;  // how many of those to ask for at once
};
