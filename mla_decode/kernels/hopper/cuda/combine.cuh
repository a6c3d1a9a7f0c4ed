// How the partials of a shared item become its output. All the programs that shared it take a part,
// and the order of every sum is fixed, so each run gives the same bits.
#pragma once
#include "output.cuh"

constexpr int COMBINE_WARPS = 8;
constexpr int RUNS_PER_ROW = VALUE_WIDTH / 8;

// Eight consecutive columns of a partial, as they are stored.
struct PartialRun {
  uint4 words[bits_of(PARTIAL) / 16];

  DEVICE void load(bool present, const u8* row, int run) {
    UNROLL
    for (int i = 0; i < bits_of(PARTIAL) / 16; i++) {
      words[i] =
          present ? __ldcg(reinterpret_cast<const uint4*>(row + run * sizeof(words)) + i) : uint4{};
    }
  }

  DEVICE float operator[](int column) const {
    const u32* word = &words[0].x;
    if constexpr (PARTIAL == FP32) return __uint_as_float(word[column]);
    return column % 2 ? second_bf16(word[column / 2]) : first_bf16(word[column / 2]);
  }
};

// A thread's RUNS runs of one row, combined over some of the splits.
template <int RUNS>
struct Combined {
  float row_max = LOWEST, row_sum = 0, sums[RUNS][8] = {};

  // Adds DEPTH splits from `first_split` on, all loaded in one trip to L2. Its runs lie 32 apart.
  // `wait` returns when the partials are complete. It comes as late as it can, to hide all before
  // it.
  template <int DEPTH, class Wait>
  DEVICE void load(const Arguments& args, const SplitGroup& group, int first_split, int row,
                   int run, Wait& wait) {
    const int program =
        (group.first_partition + first_split) * args.q_blocks.value + find_place(args).q_block;
    const u32 first = partial_row(program, CONTINUED, row),
              step = partial_row(args.q_blocks.value, CONTINUED, 0);
    float2 stats[DEPTH];
    PartialRun runs[DEPTH][RUNS];
    wait();
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
      const u32 from = first + i * step + (first_split + i == 0 ? partial_row(0, OPENED, 0) : 0);
      const bool present = first_split + i < group.splits && row < group.rows;
      stats[i] = present ? __ldcg(partial_stats(args, from)) : float2{LOWEST, 0};
      UNROLL
      for (int r = 0; r < RUNS; r++)
        runs[i][r].load(present, partial_values(args, from), run + 32 * r);
    }
    UNROLL
    for (int i = 0; i < DEPTH; i++) row_max = max(row_max, stats[i].x);
    UNROLL
    for (int i = 0; i < DEPTH; i++) {
      const float weight = stats[i].y * fast_exp2(stats[i].x - row_max);
      row_sum += weight;
      UNROLL
      for (int c = 0; c < 8 * RUNS; c++)
        sums[c / 8][c % 8] = fmaf(weight, runs[i][c / 8][c % 8], sums[c / 8][c % 8]);
    }
  }

  // Adds up the lanes that lie a multiple of `apart` from each other.
  DEVICE void reduce_lanes(int apart) {
    float largest = row_max;
    NO_UNROLL
    for (int other = apart; other < 32; other *= 2)
      largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, other));
    const float factor = fast_exp2(row_max - largest);
    row_max = largest;
    row_sum *= factor;
    UNROLL
    for (int c = 0; c < 8; c++) sums[0][c] *= factor;
    NO_UNROLL
    for (int other = apart; other < 32; other *= 2) {
      row_sum += __shfl_xor_sync(ALL_LANES, row_sum, other);
      UNROLL
      for (int c = 0; c < 8; c++) sums[0][c] += __shfl_xor_sync(ALL_LANES, sums[0][c], other);
    }
  }

  DEVICE void store(const Arguments& args, int row, int run) {
    const float factor = finish_row(args, row, row_max, row_sum, load_sink(args, row), run == 0);
    UNROLL
    for (int r = 0; r < RUNS; r++) {
      UNROLL
      for (int c = 0; c < 8; c++) sums[r][c] *= factor;
      store_run(args.out.at(row), V.out, 8 * (run + 32 * r), sums[r]);
    }
  }
};

// The combine's shared memory.
struct CombineExchange {
  Combined<1> of[COMBINE_WARPS][8];  // for warps that divide an item's splits among them
  u32 barrier_word;                  // that of the grid barrier, before this program arrived
};

// Up to four splits: a warp takes a row. This is helper `helper` of the item's `helpers`.
template <class Wait>
DEVICE void combine_few(const Arguments& args, const SplitGroup& group, int helper, int helpers,
                        Wait& wait) {
  NO_UNROLL
  for (int row = threadIdx.x / 32 * helpers + helper; row < group.rows;
       row += COMBINE_WARPS * helpers) {
    Combined<2> combined;
    combined.load<4>(args, group, 0, row, threadIdx.x % 32, wait);
    combined.store(args, group.first_row + row, threadIdx.x % 32);
  }
}

// More splits: a thread takes a run of DEPTH splits. Up to four lanes share a run, which leaves
// each load whole lines to read. Beyond that, a *crew* of 2, 4 or 8 warps shares it. That covers
// 256 splits, and no Hopper GPU has so many SMs.
template <class Wait>
DEVICE void combine_many(const Arguments& args, const SplitGroup& group, int helper, int helpers,
                         CombineExchange& exchange, Wait& wait) {
  constexpr int DEPTH = 8;
  const int sharer_bits = 32 - __clz((group.splits - 1) / DEPTH), lane_bits = min(sharer_bits, 2);
  const int crew_bits = sharer_bits - lane_bits, crew = 1 << crew_bits;
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, in_crew = warp & (crew - 1);
  const int runs_in_warp = 32 >> lane_bits, runs_at_once = 32 * COMBINE_WARPS >> sharer_bits;
  NO_UNROLL
  for (int first = helper * runs_at_once; first < group.rows * RUNS_PER_ROW;
       first += helpers * runs_at_once) {
    const u32 own = first + runs_in_warp * (warp >> crew_bits) + (lane & (runs_in_warp - 1));
    const int row = own / RUNS_PER_ROW, run = own % RUNS_PER_ROW;
    Combined<1> combined;
    combined.load<DEPTH>(args, group, (4 * in_crew + (lane >> (5 - lane_bits))) * DEPTH, row, run,
                         wait);
    combined.reduce_lanes(runs_in_warp);
    int stored_run = run;
    bool stores = lane < runs_in_warp && row < group.rows;
    if (crew > 1) {  // each warp of the crew gathers `8 / crew` of its runs
      sync_named(COMBINE_BARRIER, 32 * COMBINE_WARPS);
      if (lane < 8) exchange.of[warp][lane] = combined;
      sync_named(COMBINE_BARRIER, 32 * COMBINE_WARPS);
      const u32 apart = 32 >> crew_bits,
                own_run = in_crew * (8 >> crew_bits) + (lane & (7 >> crew_bits));
      combined = exchange.of[warp - in_crew + (lane >> (5 - crew_bits))][own_run];
      combined.reduce_lanes(apart);
      stored_run = run - lane % 8 + own_run;
      stores = lane < 8 >> crew_bits;
    }
    if (stores) combined.store(args, group.first_row + row, stored_run);
    __syncwarp();
  }
}

// This program's parts of its shared items: of the `first`, if there are so many, and of every
// `stride`th after it. It takes COMBINE_WARPS warps.
template <class Wait>
DEVICE void combine_ends(const Arguments& args, int first, int stride, CombineExchange& exchange,
                         Wait wait) {
  const uint4 notes[2] = {__ldcg(reinterpret_cast<const uint4*>(noted_group(args, CONTINUED))),
                          __ldcg(reinterpret_cast<const uint4*>(noted_group(args, OPENED)))};
  const int count = (notes[0].w > 0) + (notes[1].w > 0);
  NO_UNROLL
  for (int shared_item = first; shared_item < count; shared_item += stride) {
    const uint4 note = shared_item == 0 && notes[0].w > 0 ? notes[0] : notes[1];
    const SplitGroup group = {int(note.x), int(note.y), int(note.z), int(note.w)};
    const int split = find_place(args).partition - group.first_partition;
    const int helper = blockIdx.z * group.splits + split, helpers = gridDim.z * group.splits;
    if (group.splits <= 4) {
      combine_few(args, group, helper, helpers, wait);
    } else {
      combine_many(args, group, helper, helpers, exchange, wait);
    }
  }
}

// The second launch, with a grid of (programs, 1 or 2, any). It begins while the first still runs,
// and then waits for its end. So no program ever waits for another that may not have an SM yet.
extern "C" __global__ void __launch_bounds__(32 * COMBINE_WARPS, PARTIAL == BF16 ? 3 : 2)
    combine_kernel(const __grid_constant__ Arguments args) {
  let_next_kernel_begin();
  __shared__ u32 exchange[sizeof(CombineExchange) / 4];
  combine_ends(args, blockIdx.y, gridDim.y, reinterpret_cast<CombineExchange&>(exchange),
               [] { wait_for_previous_kernel(); });
  // Even if nothing is shared, this launch must not end before the first.
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
}

// A call that has the GPU to itself can combine in its one launch, which must be cooperative. When
// its work is done, every thread of every program calls one of these two. The last warpgroup only
// arrives, since the release holds it up.
DEVICE void arrive_at_grid_barrier(const Arguments& args, CombineExchange& exchange) {
  if (!V.grid_barrier || args.whole_items) return;
  const bool leads = threadIdx.x == THREADS - 1;
  if (leads) exchange.barrier_word = load_relaxed(grid_barrier_word());
  __syncthreads();
  if (leads) add_release(grid_barrier_word(), blockIdx.x == 0 ? (1u << 31) - (gridDim.x - 1) : 1);
}

DEVICE void combine_after_grid_barrier(const Arguments& args, CombineExchange& exchange) {
  if (!V.grid_barrier || args.whole_items) return;
  __syncthreads();
  const u32 before = exchange.barrier_word;
  combine_ends(args, 0, 1, exchange,
               [&] { wait_for_top_bit_to_change(grid_barrier_word(), before); });
}
