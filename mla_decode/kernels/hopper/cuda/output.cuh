// Where a split's result goes: to the output, or to a *partial* in scratch if its item is shared.
//
// Each program has two partials, one for each end. A partial is `block_m` rows of finished output,
// with each row's max and sum. Scratch holds all the values, then all the stats, then all the
// groups.
#pragma once
#include "softmax.cuh"

// Partials are rounded only where the output will be rounded as coarsely.
constexpr Encoding PARTIAL = V.out == BF16 ? BF16 : FP32;
constexpr int PARTIAL_ROW_BYTES = VALUE_WIDTH * bits_of(PARTIAL) / 8;

// The output rows of a shared item, and the consecutive partitions that share it.
struct alignas(16) SplitGroup {
  int first_row, rows;
  int first_partition, splits;
};

DEVICE u32 partial_row(u32 program, End end, int row) {
  return (2 * program + end) * V.block_m + row;
}

DEVICE u8* partial_values(const Arguments& args, u32 row) {
  return args.scratch + row * PARTIAL_ROW_BYTES;
}

DEVICE float2* partial_stats(const Arguments& args, u32 row) {
  return reinterpret_cast<float2*>(partial_values(args, 2 * V.block_m * gridDim.x)) + row;
}

DEVICE SplitGroup* noted_group(const Arguments& args, int end) {
  SplitGroup* groups =
      reinterpret_cast<SplitGroup*>(partial_stats(args, 2 * V.block_m * gridDim.x));
  return groups + 2 * blockIdx.x + end;
}

DEVICE SplitGroup find_group(const Arguments& args, const Plan& plan, int end) {
  const SharedItem& item = plan.ends[end];
  if (item.rows == 0) return {};
  const int first = partition_at(args, plan.steps, item.first_step);
  return {item.first_row, item.rows, first,
          partition_at(args, plan.steps, item.last_step) - first + 1};
}

// Tells the combine of this program's shared items. One warp calls this, after the first round's
// plan. The combine reads these notes as soon as it begins, so it may not begin before they have
// reached L2.
DEVICE void note_groups(const Arguments& args, const Plan& plan) {
  const u32 lane = fresh_thread_index() % 32;
  if (!args.whole_items) {
    if (lane < 2) *noted_group(args, lane) = find_group(args, plan, lane);
    if constexpr (!V.grid_barrier) __threadfence();
    __syncwarp();
  }
  let_next_kernel_begin();
}

DEVICE float load_sink(const Arguments& args, u32 row) {
  return V.has_sink ? args.sink[row % V.heads] : 0;
}

DEVICE void store_statistics(const Arguments& args, u32 row, float lse, float max_score) {
  if constexpr (V.has_max_scores) args.max_scores[row] = max_score;
  const int token = row / V.heads, entry = args.lse_tokens.divide(token);
  const int count = args.lse_tokens.value;
  if (args.lse) args.lse[(entry * V.heads + row % V.heads) * count + (token - entry * count)] = lse;
}

// Returns the factor on a whole row's weighted sums, and stores its LSE if this thread `reports`.
DEVICE float finish_row(const Arguments& args, int row, float row_max, float row_sum, float sink,
                        bool reports) {
  const bool empty = row_sum == 0;
  if (reports) {
    constexpr float LN_2 = 0.69314718056f;
    store_statistics(args, row, empty ? args.empty_lse : (row_max + fast_log2(row_sum)) * LN_2,
                     empty ? -infinity() : row_max * LN_2);
  }
  if constexpr (V.has_sink) row_sum += fast_exp2(fmaf(sink, 1.4426950408889634f, -row_max));
  return empty ? 0 : fast_reciprocal(row_sum);
}

// The same for a row of any split. That of a shared one leaves its stats, and its sink for later.
DEVICE float finish_split_row(const Arguments& args, const Split& split, int row, float row_max,
                              float row_sum, float sink, bool reports) {
  reports = reports && row < split.rows;
  if (split.end == UNSHARED) {
    return finish_row(args, split.first_row + row, row_max, row_sum, sink, reports);
  }
  if (reports) *partial_stats(args, partial_row(blockIdx.x, split.end, row)) = {row_max, row_sum};
  return row_sum == 0 ? 0 : fast_reciprocal(row_sum);
}

DEVICE Encoding result_type(const Split& split) { return split.end == UNSHARED ? V.out : PARTIAL; }

DEVICE u8* result_address(const Arguments& args, const Split& split, int row) {
  if (split.end == UNSHARED) return args.out.at(split.first_row + row);
  return partial_values(args, partial_row(blockIdx.x, split.end, row));
}

// Stores 8 consecutive columns of a row.
DEVICE void store_run(u8* row, Encoding type, int column, const float (&x)[8]) {
  if (type == FP32) {
    float4* target = reinterpret_cast<float4*>(row + 4 * column);
    target[0] = {x[0], x[1], x[2], x[3]};
    target[1] = {x[4], x[5], x[6], x[7]};
  } else {
    *reinterpret_cast<uint4*>(row + 2 * column) = {
        pack_pair<V.out>(x[0], x[1]), pack_pair<V.out>(x[2], x[3]), pack_pair<V.out>(x[4], x[5]),
        pack_pair<V.out>(x[6], x[7])};
  }
}

DEVICE void clear_rows(const Arguments& args, int start, int stop, int stride) {
  const int lane = threadIdx.x % 32;
  NO_UNROLL
  for (int row = start; row < stop; row += stride) {
    UNROLL
    for (int half = 0; half < 2; half++) {
      store_run(args.out.at(row), V.out, 256 * half + 8 * lane, {});
    }
    if (lane == 0) store_statistics(args, row, args.empty_lse, -infinity());
  }
}

// Gives zeros to the rows that no split writes: those of an empty sequence, or of none. The
// planners of every program call this.
DEVICE void clear_idle_rows(const Arguments& args, const Plan& plan) {
  if (!plan.has_idle_rows) return;
  const int warp = threadIdx.x % PLANNERS / 32 * gridDim.x + blockIdx.x;
  const int warps = PLANNERS / 32 * gridDim.x;
  NO_UNROLL
  for (int sequence = warp; sequence < plan.live; sequence += warps) {
    const Extent e = measure(args, sequence, load_bounds(args, sequence));
    if (e.items == 0) clear_rows(args, e.q_start * V.heads, e.q_stop * V.heads, 1);
  }
  if constexpr (V.qo_indptr != ABSENT) {
    const int low =
        clamp_index(load_index(args.qo_indptr, 0, V.qo_indptr), V.qo_indptr, 0, args.total_q);
    const int high = clamp_index(load_index(args.qo_indptr, plan.live, V.qo_indptr), V.qo_indptr,
                                 low, args.total_q);
    clear_rows(args, warp, low * V.heads, warps);
    clear_rows(args, high * V.heads + warp, args.total_q * V.heads, warps);
  }
}
