// The outline of a program for 16 query rows, which memory_bound.cu and mxfp4.cu fill in.
//
// Two warpgroups, the *teams*, take a split's tiles in turn and merge their sums at its end. A
// third, the *producer*, plans the schedule and copies the tokens, 16 at a time, into rings of
// stages.
#pragma once
#include "combine.cuh"

static_assert(V.block_m == 16 && V.warps == 12);

constexpr int TEAMS = 2, TEAM_THREADS = 128;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = V.warps - PRODUCER_WARPS;
static_assert(CONSUMER_WARPS == COMBINE_WARPS);
constexpr int CONSUMER_BARRIER = FIRST_KERNEL_BARRIER, FIRST_TEAM_BARRIER = CONSUMER_BARRIER + 1;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// A split's tokens are dealt to the rings in turn. If a tile is one stage, each team has a ring. If
// it is four, each quarter of a tile has one.
constexpr int STAGE_TOKENS = 16, STAGES_PER_TILE = V.block_n / STAGE_TOKENS;
constexpr int RINGS = STAGES_PER_TILE == 1 ? TEAMS : STAGES_PER_TILE;
constexpr int STAGE_READERS = TEAM_THREADS / STAGES_PER_TILE;
constexpr int PRODUCERS_PER_RING = PRODUCER_WARPS / RINGS;
static_assert(PRODUCERS_PER_RING <= V.stages,
              "or a warp could mistake an earlier turn of the ring for its own");

struct alignas(128) Stage {
  u8 rows[STAGE_TOKENS * V.kv.row_bytes];
  u32 present;                                // a bit for each token
  u32 scales[STAGE_TOKENS][SCALE_WORDS | 1];  // an odd count, for the banks
  u8 scale_skews[STAGE_TOKENS];               // how far into its first word a token's scales begin

  DEVICE const u8* scales_of(u32 token) const {
    return reinterpret_cast<const u8*>(scales[token]) + (SCALES_ON_4 ? 0 : scale_skews[token]);
  }
};

struct Rings {
  Stage stages[RINGS][V.stages];
  u64 filled[RINGS][V.stages];   // mbarriers: the producer and its copies arrive, and a team waits
  u64 emptied[RINGS][V.stages];  // mbarriers: the team arrives, and the producer waits
};

// Where a ring stands after it has had this many stages.
DEVICE Ring ring_after(u32 stages) { return {int(stages % V.stages), int(stages / V.stages % 2)}; }

// Each lane finds one token. Tokens that lie side by side in the cache share a copy, as do absent
// ones.
template <Format F>
DEVICE void fill_stage(const Arguments& args, Rings& rings, const Span& span, Entry entry,
                       int which, Ring ring) {
  const Source& source = args.sources[span.source];
  const u32 lane = threadIdx.x % 32, token = lane % STAGE_TOKENS;
  const Location at = locate(args, span, token, entry);
  const u8* row =
      at.present ? row_address(source, at) : reinterpret_cast<u8*>(zeros) + token * F.row_bytes;
  const u64 row_before = __shfl_up_sync(ALL_LANES, reinterpret_cast<u64>(row), 1);
  const bool begins_copy = token == 0 || reinterpret_cast<u64>(row) != row_before + F.row_bytes;
  const u32 later_copies = __ballot_sync(ALL_LANES, begins_copy) >> lane >> 1;
  const u32 tokens = later_copies ? __ffs(later_copies) : STAGE_TOKENS - token;
  const u32 present = __ballot_sync(ALL_LANES, at.present && lane < STAGE_TOKENS);

  Stage& stage = rings.stages[which][ring.stage];
  const u32 filled = shared_address(&rings.filled[which][ring.stage]);
  mbarrier_wait(shared_address(&rings.emptied[which][ring.stage]), ring.phase ^ 1);
  if (lane == 0) mbarrier_expect_bytes(filled, STAGE_TOKENS * F.row_bytes);
  __syncwarp();
  if (lane < STAGE_TOKENS && begins_copy) {
    copy_bulk(shared_address(stage.rows) + token * F.row_bytes, row, tokens * F.row_bytes, filled,
              eviction_policy(args.eviction));
  }
  if constexpr (SCALES_APART) {
    const u8* scales = scale_address(source, at);
    const int skew = SCALES_ON_4 ? 0 : reinterpret_cast<u64>(scales) % 4;
    if (!SCALES_ON_4 && lane < STAGE_TOKENS) stage.scale_skews[token] = skew;
    UNROLL
    for (int pair = 0; pair < SCALE_WORDS; pair += 2) {  // a token's two lanes take a word each
      const int word = pair + lane / STAGE_TOKENS, left = skew + F.scale_bytes - 4 * word;
      copy_4_if(left > 0, shared_address(stage.scales[token]) + 4 * word, scales - skew + 4 * word,
                at.present ? min(left, 4) : 0);
    }
    mbarrier_arrive_after_copies(filled);
  }
  if (lane == 0) stage.present = present;
  __syncwarp();
  mbarrier_arrive_if(arrives_for(32, lane), filled);
}

// A ring's producing warps take its stages in turn, so that each has time to look up its tokens.
DEVICE void run_producer(const Arguments& args, Rings& rings, Plan& plan, u32 warp) {
  constexpr int STRIDE = PRODUCER_WARPS * STAGE_TOKENS;  // between one warp's stages
  const u32 which = warp % RINGS, token = threadIdx.x % STAGE_TOKENS;
  u32 stages_before = 0;  // that the ring has had in earlier splits
  bool must_note = warp == PRODUCER_WARPS - 1;
  const auto note_once = [&] {  // it is slow, so it waits until the warp has begun a copy
    if (must_note) note_groups(args, plan);
    must_note = false;
  };
  Round round = {};
  do {
    round = plan_round(args, plan, round);
    NO_UNROLL
    for (int item = round.first; item < round.stop; item++) {
      const Split split = plan[item];
      if (split.rows == 0) continue;
      const int stages = count_tiles(split.stop - split.start) * STAGES_PER_TILE;
      const int stop =
          split.start + stages * STAGE_TOKENS;  // the last tile is filled up with zeros
      const u32 skipped = (warp / RINGS - stages_before) % PRODUCERS_PER_RING;
      u32 stage = stages_before + skipped;
      int position = split.start + (which + skipped * RINGS) * STAGE_TOKENS;
      Entry entry = position < stop ? load_entry(args, find_span(split, position), token) : 0;
      NO_UNROLL
      for (; position < stop; position += STRIDE, stage += PRODUCERS_PER_RING) {
        const int later = position + STRIDE < stop ? position + STRIDE : position;
        const Entry later_entry = load_entry(args, find_span(split, later), token);
        const Span span = find_span(split, position);
        const Ring ring = ring_after(stage);
        with_format(span.source,
                    [&]<Format F>() { fill_stage<F>(args, rings, span, entry, which, ring); });
        entry = later_entry;
        note_once();
      }
      stages_before += (stages + RINGS - 1 - which) / RINGS;
    }
    note_once();
  } while (!round.is_last);
}

// Asks L2 for the rows of Q that a split will need.
DEVICE void prefetch_queries(const Arguments& args, int first_row, int rows) {
  const int row = threadIdx.x / 16, offset = threadIdx.x % 16 * 64;
  if (row >= rows) return;
  prefetch_line_if(offset < 2 * V.kv.latent_width, args.q_latent.at(first_row + row) + offset);
  prefetch_line_if(V.kv.rope != NONE && offset < 128, args.q_rope.at(first_row + row) + offset);
}

// Memory can get to work before the schedule is known, on what equal lengths would need first.
// Other lengths need the same rows of Q, though in other programs.
DEVICE void prefetch_expected_start(const Arguments& args) {
  if (V.qo_indptr != ABSENT && args.equal_length == 0) return;
  const int partition = find_place(args).partition, rows = args.q_len * V.heads;
  prefetch_queries(args, args.partitions.divide(partition * args.batch) * rows,
                   min(rows, V.block_m));
  if (V.addressing != CONTIGUOUS || args.equal_length == 0 || args.prefetch_slots == 0) return;
  const Source& kv = args.sources[0];
  const i64 slot = i64(partition) * args.equal_share;
  if constexpr (V.kv.scale_bytes > 0) {
    const int offset = 128 * (threadIdx.x - 128);
    prefetch_line_if(offset >= 0 && offset < args.prefetch_slots * kv.scale_page_stride,
                     kv.scales + slot * kv.scale_page_stride + offset);
  }
  if (threadIdx.x == 0) {
    prefetch_bytes(kv.data + slot * V.kv.row_bytes, args.prefetch_slots * V.kv.row_bytes,
                   eviction_policy(args.eviction));
  }
}

template <class Attend>
DEVICE void run_consumer(const Arguments& args, const Plan& plan, Attend attend_to_split) {
  Round round = {};
  do {
    round = await_round(plan, round);
    if (round.stop - round.first > 1) prefetch_entries(args, plan, round, threadIdx.x);
    NO_UNROLL
    for (int item = round.first; item < round.stop; item++) {
      if (item + 1 < round.stop)
        prefetch_queries(args, plan[item + 1].first_row, plan[item + 1].rows);
      __syncwarp();
      if (warp_uniform(plan[item].rows) > 0) attend_to_split(plan[item]);
    }
  } while (!round.is_last);
}

// Every thread calls this. Those of the teams call `attend_to_split` for each of the program's
// splits.
template <class Attend>
DEVICE void run_program(const Arguments& args, Rings& rings, Plan& plan, CombineExchange& exchange,
                        Attend attend_to_split) {
  const u32 warp = warp_uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    fetch_constants(args);
    prefetch_scales(args);
    prefetch_expected_start(args);
    __syncwarp();
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    run_consumer(args, plan, attend_to_split);
    combine_after_grid_barrier(args, exchange);
  } else {  // ptxas puts this branch first, so the planners' code is the first to be fetched
    shrink_registers<PRODUCER_REGISTERS>();
    if (const u32 stage = THREADS - 1 - threadIdx.x; stage < RINGS * V.stages) {
      mbarrier_init(shared_address(rings.filled) + 8 * stage, arrivals_of(32) + 32 * SCALES_APART);
      mbarrier_init(shared_address(rings.emptied) + 8 * stage, arrivals_of(STAGE_READERS));
      publish_mbarriers();
    }
    __syncwarp();
    prefetch_lengths(args);
    wait_for_previous_kernel();
    run_producer(args, rings, plan, warp - CONSUMER_WARPS);
    clear_idle_rows(args, plan);
    arrive_at_grid_barrier(args, exchange);
  }
}
