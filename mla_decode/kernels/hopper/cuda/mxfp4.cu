// Decode of MXFP4 in blocks of 16 query rows, where widening would set the time. See
// docs/hopper.md.
//
// Two teams take tiles of 64 tokens in turn, as teams.cuh describes. Both products are transposed,
// S^T = K Q^T and O^T = V^T P^T, so that `wgmma` has the 64 rows that it needs. Each warp widens a
// quarter of the tile, once. The operands go from its registers into the scores, and through shared
// memory into the values' product.
//
// Columns are never put in order. A thread widens whole blocks of 32, and their pairs fill the
// products' steps as they come. Q is stored in the same order, and the output is sorted at the end.
#include "panels.cuh"
#include "teams.cuh"

static_assert(IS_MXFP4 && V.key_width == 576 && V.block_n == 64 && !V.has_max_scores);

// A *slab* is four steps, to which each thread of a quad gives one piece of 16 columns.
constexpr int VALUE_SLABS = 8, ROPE_SLAB = 8, SLABS = 9;
constexpr int SMALL_PANEL_BYTES = V.block_m * 128;  // with a row for each query row

// Of each product a thread holds four query rows. Its element i is in the `query_of(i)`th of them,
// and in the product's row `lane / 4 + 8 row_of(i)`.
constexpr int OWN_ROWS = 4, OWN_SCORES = 8;
constexpr int query_of(int element) { return element / 4 % 2 * 2 + element % 2; }

// A team's sums on their way to the merge. A row holds the first halves of its 64 runs of 8
// columns, and then the second halves. The odd lengths are for the banks.
constexpr int SECOND_HALVES = 65;
using Handover = float4[V.block_m][SECOND_HALVES + 64];

struct Shared {
  union {
    u8 values[8 * PANEL_BYTES];
    Handover handover;
  } teams[TEAMS];
  u8 weights[TEAMS][SMALL_PANEL_BYTES];
  u8 queries[SLABS][SMALL_PANEL_BYTES];
  Rings rings;
  float peaks[TEAMS][4][V.block_m];   // of each warp's scores
  float2 stats[TEAMS][4][V.block_m];  // each warp's row max and row sum
  Plan plan;
  CombineExchange exchange;
};
__device__ u8 size_of_shared[sizeof(Shared)];  // only so that the host can ask its size

// Where a thread stands.
struct Role {
  u32 thread = fresh_thread_index(), lane = thread % 32, warp = warp_uniform(thread / 32);
  u32 team = warp / 4, quarter = warp % 4;
  // The first of its two tokens in a stage. Neighbouring quads take tokens two apart, for the
  // banks.
  u32 token = (lane / 4 & 4) + (lane / 4 & 1) * 2 + (lane / 8 & 1);

  DEVICE int query_row(int own) const { return own / 2 * 8 + lane % 4 * 2 + own % 2; }
  DEVICE u32 piece_column(int slab) const {
    return slab == ROPE_SLAB ? VALUE_WIDTH + 16 * (lane % 4)
                             : 128 * (slab / 2) + 32 * (lane % 4) + 16 * (slab % 2);
  }
  DEVICE void sync_team() const { sync_named(FIRST_TEAM_BARRIER + team, TEAM_THREADS); }
};

// A slab of a warp's 16 rows, as the left operands of its four steps.
struct Slab {
  u32 steps[4][4];

  // Takes the 8 pairs of a thread's piece, for its row r.
  DEVICE void put(int r, const u32* pairs) {
    UNROLL
    for (int i = 0; i < 8; i++) steps[i / 2][i % 2 * 2 + r] = pairs[i];
  }
};

// A slab of Q, with each run's columns paired as widening pairs the keys'.
DEVICE Slab load_queries(const Arguments& args, const Split& split, const Role& role, int slab) {
  Slab loaded;
  UNROLL
  for (int r = 0; r < 2; r++) {
    const int row = split.first_row + min(int(role.lane / 4) + 8 * r, split.rows - 1);
    const u8* from =
        slab == ROPE_SLAB ? args.q_rope.at(row) - 2 * VALUE_WIDTH : args.q_latent.at(row);
    alignas(16) u32 q[8], pairs[8];
    UNROLL
    for (int run = 0; run < 2; run++) {
      reinterpret_cast<uint4*>(q)[run] =
          reinterpret_cast<const uint4*>(from + 2 * role.piece_column(slab))[run];
    }
    UNROLL
    for (int i = 0; i < 8; i++) {
      const int first = i / 4 * 4 + i % 4 / 2;
      pairs[i] = permute_bytes(q[first], q[first + 2], i % 2 ? 0x7632 : 0x5410);
    }
    loaded.put(r, pairs);
  }
  return loaded;
}

// Each of the eight warps stores one slab of Q, and the first also the RoPE part.
DEVICE void stage_queries(const Arguments& args, Shared& s, const Split& split, const Role& role) {
  const Slab own = load_queries(args, split, role, role.warp % VALUE_SLABS);
  const Slab rope = load_queries(args, split, role, ROPE_SLAB);
  const u32 offset = swizzled(role.lane % 16, role.lane / 16);
  UNROLL
  for (int step = 0; step < 4; step++) {
    store_matrices(shared_address(s.queries[role.warp]) + (offset ^ 32 * step), own.steps[step]);
    if (role.warp == 0)
      store_matrices(shared_address(s.queries[ROPE_SLAB]) + (offset ^ 32 * step), rope.steps[step]);
  }
  fence_async_proxy();
}

// A thread's pieces of its two tokens. Once they are in registers, their stage can be filled again.
struct Codes {
  alignas(16) u32 words[2][2 * SLABS + 2];
  u32 scales[2][SLABS / 2 + 1];  // two slabs share one
  u32 present;

  // `tile` counts the program's tiles.
  DEVICE void load(Rings& rings, const Role& role, u32 tile) {
    const Ring ring = ring_after(tile);
    const Stage& stage = rings.stages[role.quarter][ring.stage];
    const u32 emptied = shared_address(&rings.emptied[role.quarter][ring.stage]);
    // The stage last held a tile of the other team's. Until that is gone, the phase of `filled`
    // could still be the one before it, which looks the same as ours.
    mbarrier_wait(emptied, ring.phase ^ 1);
    mbarrier_wait(shared_address(&rings.filled[role.quarter][ring.stage]), ring.phase);
    UNROLL
    for (int r = 0; r < 2; r++) {
      const u32 token = role.token + 8 * r;
      UNROLL
      for (int slab = 0; slab < SLABS; slab += 2) {
        const u32 column = role.piece_column(slab);
        const u8* from = stage.rows + token * V.kv.row_bytes + column / 2;
        if (slab == ROPE_SLAB) {
          *reinterpret_cast<uint2*>(&words[r][2 * slab]) = *reinterpret_cast<const uint2*>(from);
        } else {
          *reinterpret_cast<uint4*>(&words[r][2 * slab]) = *reinterpret_cast<const uint4*>(from);
        }
        scales[r][slab / 2] = load_scale<V.kv>(stage.scales_of(token), column);
      }
    }
    present = stage.present;
  }

  // A fence must come between, so that the loads end before the next copy into the stage begins.
  static DEVICE void release(Rings& rings, const Role& role, u32 tile) {
    __syncwarp();
    mbarrier_arrive_if(arrives_for(STAGE_READERS, role.lane),
                       shared_address(&rings.emptied[role.quarter][ring_after(tile).stage]));
  }

  DEVICE void widen(int slab, int r, Slab& keys) const {
    u32 pairs[8];
    widen_piece<V.kv, E2M1>(words[r] + 2 * slab, scales[r][slab / 2], 0, pairs);
    keys.put(r, pairs);
  }
};

// Slabs are widened and scored in turns. The last tile's values may still be being summed, so the
// RoPE part, which is no value, goes first.
constexpr int slab_of(int turn) { return turn == 0 ? ROPE_SLAB : turn - 1; }

// One slab is widened while the other's products run.
using Widened = Slab[2];

// A quarter of the first two turns' widening, which is done while the last tile's sums are issued.
DEVICE void widen_ahead(const Codes& codes, Widened& widened, int quarter) {
  codes.widen(slab_of(quarter / 2), quarter % 2, widened[quarter / 2]);
}

// Widens the rest of a tile, scores it, and leaves its values in shared memory.
//
// Step n of the values lies in panel n % 8, as its step n / 8. That gives each warp 128 consecutive
// columns of the output.
DEVICE void score_tile(Shared& s, const Role& role, const Codes& codes, Widened& widened,
                       u32 own_values, float (&scores)[OWN_SCORES]) {
  UNROLL
  for (int turn = 0; turn < SLABS; turn++) {
    const int slab = slab_of(turn);
    Slab& keys = widened[turn % 2];
    UNROLL
    for (int r = 0; r < 2 && turn >= 2; r++) codes.widen(slab, r, keys);
    if (turn == 1) {  // every warp must have summed the last tile
      wgmma_wait<0>();
      role.sync_team();
    }
    UNROLL
    for (int step = 0; step < 4 && slab != ROPE_SLAB; step++) {
      const int n = 4 * slab + step;
      store_matrices((own_values ^ n / 8 * 32) + n % 8 * PANEL_BYTES, keys.steps[step]);
    }
    wgmma_begin();
    UNROLL
    for (int step = 0; step < 4; step++) {
      const u64 queries = panel_descriptor(shared_address(s.queries[slab]), 32 * step);
      if (turn + step == 0) {
        wgmma_start_narrow<OPERAND>(scores, keys.steps[step], queries);
      } else {
        wgmma_add_narrow<OPERAND>(scores, keys.steps[step], queries);
      }
    }
    wgmma_commit();
    if (turn > 0) wgmma_wait<1>();
  }
  wgmma_wait<0>();
  pin_registers(scores);
}

// Gives -inf to absent tokens, and to those that the causal mask hides. `position` is the stage's.
DEVICE void mask_stage(const Arguments& args, const Split& split, const Role& role, int position,
                       u32 present, float (&scores)[OWN_SCORES]) {
  UNROLL
  for (int i = 0; i < OWN_SCORES; i++) {
    const int token = role.token + 8 * row_of(i);
    const bool is_seen = position + token < count_visible(args, split, role.query_row(query_of(i)));
    if (!(is_seen & present >> token)) scores[i] = -infinity();
  }
}

using Sums = Accumulator<8 * 8, OWN_ROWS, query_of>;

// As `OnlineSoftmax`, but here a row's tokens are spread over the team, whose warps share its max.
struct TeamSoftmax {
  float row_max[OWN_ROWS] = {LOWEST, LOWEST, LOWEST, LOWEST};
  float row_sum[OWN_ROWS] = {};  // over this thread's tokens

  // Leaves the weights in shared memory, and returns when the whole team has. Most tiles keep every
  // row's max, so the weights are made before that is known.
  DEVICE void weigh(Shared& s, const Role& role, const float (&scores)[OWN_SCORES], u32 own_weights,
                    Sums& acc) {
    float weights[OWN_SCORES];
    const auto store_weights = [&] {
      u32 pairs[4];
      UNROLL
      for (int i = 0; i < OWN_SCORES; i++) weights[i] = fast_exp2(scores[i] - row_max[query_of(i)]);
      UNROLL
      for (int i = 0; i < 4; i++) pairs[i] = pack_pair<OPERAND>(weights[2 * i], weights[2 * i + 1]);
      store_matrices_transposed(own_weights, pairs);
      fence_async_proxy();
    };
    bool overflows = false;
    UNROLL
    for (int i = 0; i < OWN_SCORES; i++)
      overflows |= scores[i] - row_max[query_of(i)] > LARGEST_WEIGHT;
    store_weights();
    if (__builtin_expect(any_at_barrier(FIRST_TEAM_BARRIER + role.team, TEAM_THREADS, overflows),
                         0)) {
      raise_max(s, scores, acc);
      store_weights();
      role.sync_team();
    }
    UNROLL
    for (int i = 0; i < OWN_SCORES; i++) row_sum[query_of(i)] += weights[i];
  }

  DEVICE void raise_max(Shared& s, const float (&scores)[OWN_SCORES], Sums& acc) {
    const Role role;  // afresh, so that this rare path holds no registers in the loop
    const auto peaks = s.peaks[role.team];
    UNROLL
    for (int r = 0; r < OWN_ROWS; r++) {
      const int first = r / 2 * 4 + r % 2;
      float peak = max(scores[first], scores[first + 2]);
      UNROLL
      for (int other = 4; other < 32; other *= 2)
        peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, other));
      if (role.lane < 4) peaks[role.quarter][role.query_row(r)] = peak;
    }
    role.sync_team();
    float factors[OWN_ROWS];
    UNROLL
    for (int r = 0; r < OWN_ROWS; r++) {
      const int row = role.query_row(r);
      const float peak = max(max(peaks[0][row], peaks[1][row]), max(peaks[2][row], peaks[3][row]));
      // Each row decides for itself, so that its bits do not depend on its neighbours.
      const float raised = peak - row_max[r] > LARGEST_WEIGHT ? peak - FIRST_WEIGHT : row_max[r];
      factors[r] = fast_exp2(row_max[r] - raised);
      row_max[r] = raised;
      row_sum[r] *= factors[r];
    }
    acc.rescale(factors);
  }
};

// Begins to add a tile's weighted values to `acc`. That holds the warp up, so it calls `beside`
// with the number of each of its four steps.
template <class Beside>
DEVICE void begin_sums(u32 values, u32 weights, Sums& acc, Beside beside) {
  pin_registers(acc.sums);
  UNROLL
  for (int step = 0; step < 4; step++) {  // of 16 tokens
    wgmma_begin();
    UNROLL
    for (int panel = 0; panel < 8; panel++) {
      wgmma_add_narrow<OPERAND>(acc.sums + 8 * panel,
                                panel_descriptor(values, panel * PANEL_BYTES + step * 16 * 128),
                                panel_descriptor(weights, 32 * step));
    }
    wgmma_commit();
    beside(step);
  }
}

// Takes the team's tiles of a split into `softmax` and `acc`.
DEVICE void attend_to_tiles(const Arguments& args, Shared& s, const Role& role, const Split& split,
                            float score_scale, u32 tiles_before, TeamSoftmax& softmax, Sums& acc) {
  const int seen_by_all = warp_uniform(count_visible(args, split, 0));
  const int start = warp_uniform(split.start),
            tiles = count_tiles(warp_uniform(split.stop) - start);
  const u32 values = shared_address(s.teams[role.team].values);
  const u32 weights = shared_address(s.weights[role.team]);
  const u32 own_values = values + matrix_offset();
  const u32 own_weights =
      weights + swizzled(role.lane / 16 * 8 + role.lane % 8, 2 * role.quarter + role.lane / 8 % 2);
  if (role.team >= tiles) return;
  Codes codes;
  Widened widened;
  codes.load(s.rings, role, tiles_before + role.team);
  UNROLL
  for (int quarter = 0; quarter < 4; quarter++) widen_ahead(codes, widened, quarter);
  fence_async_proxy();
  Codes::release(s.rings, role, tiles_before + role.team);
  float scores[OWN_SCORES];
  NO_UNROLL
  for (int tile = role.team;; tile += TEAMS) {
    score_tile(s, role, codes, widened, own_values, scores);
    pin_registers(acc.sums);
    UNROLL
    for (int i = 0; i < OWN_SCORES; i++) scores[i] *= score_scale;
    const int position = start + tile * V.block_n + role.quarter * STAGE_TOKENS;
    if (__any_sync(ALL_LANES, codes.present != 0xFFFF) || position + STAGE_TOKENS > seen_by_all)
      mask_stage(args, split, role, position, codes.present, scores);
    acc.begin_tile(args);
    if (tile + TEAMS >= tiles) break;
    // Once the sums have begun, these loads would have to wait behind them.
    codes.load(s.rings, role, tiles_before + tile + TEAMS);
    softmax.weigh(s, role, scores, own_weights, acc);  // which has a fence
    Codes::release(s.rings, role, tiles_before + tile + TEAMS);
    begin_sums(values, weights, acc, [&](int step) { widen_ahead(codes, widened, step); });
  }
  softmax.weigh(s, role, scores, own_weights, acc);
  begin_sums(values, weights, acc, [](int) {});
  wgmma_wait<0>();
  pin_registers(acc.sums);
}

// Leaves a team's stats and sums in shared memory, with the columns in order.
DEVICE void hand_over(Shared& s, const TeamSoftmax& softmax, const Sums& acc) {
  const Role role;
  UNROLL
  for (int r = 0; r < OWN_ROWS; r++) {
    float sum = softmax.row_sum[r];
    UNROLL
    for (int other = 4; other < 32; other *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, other);
    if (role.lane < 4)
      s.stats[role.team][role.quarter][role.query_row(r)] = {softmax.row_max[r], sum};
  }
  role.sync_team();  // every warp's products have read the values, whose place the sums take
  // Each two panels give a thread half of a run: it has the same half of four runs in a row.
  const u32 first = role.lane / 4 % 2 * SECOND_HALVES + 16 * role.quarter + role.lane / 8 * 4;
  UNROLL
  for (int r = 0; r < OWN_ROWS; r++) {
    UNROLL
    for (int run = 0; run < 4; run++) {
      const float* x = acc.sums + 16 * run + r / 2 * 4 + r % 2;
      s.teams[role.team].handover[role.query_row(r)][first + run] = {x[0], x[2], x[8], x[10]};
    }
  }
}

// Merges the two teams' results and stores them. Sixteen threads finish a row.
DEVICE void store_split(const Arguments& args, Shared& s, const Split& split, float sink) {
  const u32 thread = fresh_thread_index(), row = thread / 16;
  if (row >= split.rows) return;
  const float row_max = max(s.stats[0][0][row].x, s.stats[1][0][row].x);
  float weights[TEAMS], row_sum = 0;
  UNROLL
  for (int team = 0; team < TEAMS; team++) {
    const auto stats = s.stats[team];
    weights[team] = fast_exp2(stats[0][row].x - row_max);
    row_sum +=
        weights[team] * (stats[0][row].y + stats[1][row].y + stats[2][row].y + stats[3][row].y);
  }
  const float factor =
      finish_split_row(args, split, row, row_max, row_sum, sink, thread % 16 == 0) *
      Scales(args).on_values;
  u8* target = result_address(args, split, row);
  UNROLL
  for (int i = 0; i < 4; i++) {
    const u32 run = thread % 16 + 16 * i;
    alignas(16) float sums[TEAMS][8], merged[8];
    UNROLL
    for (int team = 0; team < TEAMS; team++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        reinterpret_cast<float4*>(sums[team])[half] =
            s.teams[team].handover[row][half * SECOND_HALVES + run];
      }
    }
    UNROLL
    for (int c = 0; c < 8; c++)
      merged[c] = fmaf(weights[0] * factor, sums[0][c], weights[1] * factor * sums[1][c]);
    store_run(target, result_type(split), 8 * run, merged);
  }
}

DEVICE void attend_to_split(const Arguments& args, Shared& s, const Split& split,
                            u32& tiles_before) {
  const Role role;
  const float score_scale = Scales(args).on_scores(args);
  const float sink = load_sink(args, split.first_row + role.thread / 16);
  stage_queries(args, s, split, role);
  sync_named(CONSUMER_BARRIER, 32 * CONSUMER_WARPS);  // Q is there, and the handovers are read
  TeamSoftmax softmax;
  Sums acc;
  attend_to_tiles(args, s, role, split, score_scale, tiles_before, softmax, acc);
  tiles_before += count_tiles(warp_uniform(split.stop - split.start));
  acc.finish(args);
  hand_over(s, softmax, acc);
  sync_named(CONSUMER_BARRIER, 32 * CONSUMER_WARPS);  // the handovers are full, and Q is done with
  store_split(args, s, split, sink);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mxfp4_kernel(const __grid_constant__ Arguments args) {
  Shared& s = dynamic_shared<Shared>();
  u32 tiles_before = 0;
  run_program(args, s.rings, s.plan, s.exchange,
              [&](const Split& split) { attend_to_split(args, s, split, tiles_before); });
}
