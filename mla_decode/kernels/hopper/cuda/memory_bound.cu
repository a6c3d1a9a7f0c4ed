// Decode where reading the cache sets the time: blocks of 16 query rows. See docs/hopper.md.
//
// Two teams take tiles of 16 tokens in turn, as teams.cuh describes, and each has its own ring.
// Each warp of a team has a *slice* of the columns: 128 of the value's, and 16 of any others. So Q
// and the accumulator stay in registers, a code is widened once to serve as both key and value, and
// only the slices' partial scores pass between warps. At the end of a split the teams merge their
// sums.
#include "teams.cuh"

static_assert(V.block_n == STAGE_TOKENS && RINGS == TEAMS && !IS_MXFP4);

constexpr int SLICES = TEAM_THREADS / 32;

// A thread holds two pieces of 16 columns of each of its tokens, and 4 columns of any tail.
constexpr bool HAS_TAIL = V.key_width > VALUE_WIDTH;
constexpr int VALUE_PAIRS = 16, KEY_PAIRS = VALUE_PAIRS + 2 * HAS_TAIL;
constexpr int OWN_TOKENS = V.block_n / 8;  // token `lane / 4` of every 8

// If one scale covers a slice, it serves as the slice's unit, and the codes stay as they are.
constexpr bool SCALE_IS_UNIT = V.kv.block == 128;

// One row of each thread of a team, on its way to the team that finishes that row.
struct Handover {
  float4 sums[2 * VALUE_PAIRS / 4][TEAM_THREADS];
  float2 stats[TEAM_THREADS];
};

struct Shared {
  Rings rings;
  float4 partial_scores[TEAMS][2][SLICES][SCORES / 4][32];
  Handover handovers[TEAMS];  // to each team
  Plan plan;
  CombineExchange exchange;
};
__device__ u8 size_of_shared[sizeof(Shared)];  // only so that the host can ask its size

// Where a thread stands.
struct Role {
  u32 thread = fresh_thread_index(), lane = thread % 32, warp = warp_uniform(thread / 32);
  u32 team = warp / SLICES;
  u32 slice = (warp + team) % SLICES;  // turned, as one slice of a "v4" cache costs more
  int row = lane / 4;                  // the first of its two

  // A quad's 16-byte loads lie side by side.
  DEVICE u32 piece_column(int piece) const {
    return 128 * slice +
           (V.kv.latent == E2M1 ? 32 * (lane % 4) + 16 * piece : 64 * piece + 16 * (lane % 4));
  }
  DEVICE u32 tail_column() const { return VALUE_WIDTH + 16 * slice + 4 * (lane % 4); }
};

// A thread's columns of its two rows of Q, as they are loaded.
struct LoadedQueries {
  alignas(16) u32 pairs[2][20];

  DEVICE LoadedQueries(const Arguments& args, const Split& split, const Role& role) {
    UNROLL
    for (int r = 0; r < 2; r++) {
      const int row = split.first_row + min(role.row + 8 * r, split.rows - 1);
      const u8* latent = args.q_latent.at(row);
      const u8* rope = args.q_rope.at(row) - 2 * V.kv.latent_width;
      UNROLL
      for (int run = 0; run < 4; run++) {
        const u32 column = role.piece_column(run / 2) + run % 2 * 8;
        const u8* from =
            V.kv.latent_width == VALUE_WIDTH || column < V.kv.latent_width ? latent : rope;
        *reinterpret_cast<uint4*>(&pairs[r][4 * run]) =
            *reinterpret_cast<const uint4*>(from + 2 * column);
      }
      if constexpr (HAS_TAIL) {
        *reinterpret_cast<uint2*>(&pairs[r][16]) =
            *reinterpret_cast<const uint2*>(rope + 2 * role.tail_column());
      }
    }
  }
};

// The same as the left operands of products, with their columns in the order of the keys'.
struct Queries {
  u32 operands[KEY_PAIRS / 2][4];
  float scales[2];  // from products to scores

  DEVICE Queries(const LoadedQueries& loaded, float score_scale) {
    UNROLL
    for (int r = 0; r < 2; r++) {
      const u32* q = loaded.pairs[r];
      QueryNormalizer normalizer;
      UNROLL
      for (int i = 0; i < KEY_PAIRS; i++) normalizer.see(q[i]);
      normalizer.settle();
      scales[r] = score_scale * normalizer.inverse();
      UNROLL
      for (int i = 0; i < KEY_PAIRS; i++) {
        u32 pair = i < VALUE_PAIRS ? normalizer.apply<OPERAND>(q[i])
                                   : normalizer.apply<TAIL_OPERAND>(q[i]);
        if constexpr (!QueryNormalizer::NEEDED) {
          pair = keep(pair);  // or each product would first gather its four registers
        }
        operands[i / 2][i % 2 * 2 + r] = pair;
      }
    }
  }
};

template <int BYTES>
DEVICE void load_codes(const u8* from, u32* codes) {
  if constexpr (BYTES == 2) codes[0] = *reinterpret_cast<const u16*>(from);
  if constexpr (BYTES == 4) codes[0] = *reinterpret_cast<const u32*>(from);
  if constexpr (BYTES == 8)
    *reinterpret_cast<uint2*>(codes) = *reinterpret_cast<const uint2*>(from);
  UNROLL
  for (int i = 0; i < BYTES / 16; i++) {
    reinterpret_cast<uint4*>(codes)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

// Widens this thread's columns of one token, and returns the unit of the token's slice.
template <Format F, bool ENDS_IN_ROPE>
DEVICE int load_key(const Stage& stage, const Role& role, u32 token, u32 (&key)[KEY_PAIRS]) {
  constexpr int BITS = bits_of(F.latent);
  const u8* row = stage.rows + token * F.row_bytes;
  const u8* scales = SCALES_APART ? stage.scales_of(token) : row + F.scale_offset;

  alignas(16) u32 codes[2][8];
  u32 piece_scales[2];
  int unit = 0;
  if constexpr (V.kv.latent == E2M1) {  // both pieces in one load
    load_codes<16>(row + role.piece_column(0) / 2, codes[0]);
    codes[1][0] = codes[0][2];
    codes[1][1] = codes[0][3];
  }
  UNROLL
  for (int piece = 0; piece < 2; piece++) {
    const u32 column = role.piece_column(piece);
    if (piece == 1 && ENDS_IN_ROPE) {
      load_codes<32>(row + F.rope_offset + 2 * (column - F.latent_width), codes[piece]);
      unit = max(unit, unit_for_bf16(codes[piece]));
    } else {
      if constexpr (V.kv.latent != E2M1)
        load_codes<2 * BITS>(row + column * BITS / 8, codes[piece]);
      const bool same_block = F.block >= (V.kv.latent == E2M1 ? 32 : 128);
      piece_scales[piece] = load_scale<F>(scales, same_block ? role.piece_column(0) : column);
      unit = max(unit, unit_for_scale<F>(piece_scales[piece]));
    }
  }
  if constexpr (F.latent == E4M3 && F.block > 0) unit = quad_max(unit);

  widen_piece<F, F.latent>(codes[0], piece_scales[0], unit, key);
  if constexpr (ENDS_IN_ROPE) {
    widen_piece<F, F.rope>(codes[1], 0, unit, key + 8);
  } else {
    widen_piece<F, F.latent>(codes[1], piece_scales[1], unit, key + 8);
  }
  if constexpr (HAS_TAIL) {  // a quarter of a piece; the compiler drops the rest
    constexpr int TAIL_BITS = bits_of(F.rope);
    alignas(16) u32 tail[8] = {}, pairs[8];
    load_codes<TAIL_BITS / 2>(
        row + F.rope_offset + (role.tail_column() - VALUE_WIDTH) * TAIL_BITS / 8, tail);
    widen_piece<F, F.rope, TAIL_OPERAND>(tail, 0, unit, pairs);
    key[VALUE_PAIRS] = pairs[0];
    key[VALUE_PAIRS + 1] = pairs[1];
  }
  return unit;
}

// The units of the tokens whose scores this thread holds.
struct TokenUnits {
  float factors[2 * OWN_TOKENS];

  TokenUnits() = default;
  DEVICE TokenUnits(const Stage& stage, const Role& role, const int (&key_units)[OWN_TOKENS]) {
    UNROLL
    for (int i = 0; i < 2 * OWN_TOKENS && HAS_UNITS; i++) {
      const u32 within_8 = role.lane % 4 * 2 + i % 2;
      if constexpr (SCALE_IS_UNIT) {
        const u8* scales = stage.rows + (i / 2 * 8 + within_8) * V.kv.row_bytes + V.kv.scale_offset;
        factors[i] = reinterpret_cast<const float*>(scales)[role.slice];
      } else {  // from the lanes that hold the token's key
        factors[i] = __shfl_sync(ALL_LANES, power_of_two(key_units[i / 2]), 4 * within_8);
      }
    }
  }
  DEVICE TokenUnits load() const { return *this; }
  DEVICE float factor(int token) const { return factors[token]; }
  DEVICE float largest_log2() const {
    float largest = power_of_two(SMALLEST_UNIT);
    UNROLL
    for (int i = 0; i < 2 * OWN_TOKENS; i++) largest = max(largest, fabsf(factors[i]));
    return fast_log2(largest);
  }
  DEVICE float log2(int token) const {
    return fast_log2(max(fabsf(factors[token]), power_of_two(SMALLEST_UNIT)));
  }
};

constexpr Format without_scales(Format format) {
  format.block = 0;
  return format;
}

// This slice's part of the scores.
DEVICE void score_slice(const Queries& q, const u32 (&keys)[OWN_TOKENS][KEY_PAIRS],
                        const TokenUnits& units, float (&scores)[SCORES]) {
  const auto multiply = [&]<Encoding TYPE>(int pair) {
    UNROLL
    for (int j = 0; j < OWN_TOKENS; j++) {
      mma<TYPE>(scores + 4 * j, q.operands[pair / 2], keys[j][pair], keys[j][pair + 1]);
    }
  };
  UNROLL
  for (int pair = 0; pair < VALUE_PAIRS; pair += 2) multiply.template operator()<OPERAND>(pair);
  UNROLL
  for (int i = 0; i < SCORES && HAS_UNITS; i++) scores[i] *= units.factor(token_of(i));
  // No tail has a unit.
  static_assert(!HAS_TAIL || !HAS_UNITS || SCALE_IS_UNIT);
  if constexpr (HAS_TAIL) multiply.template operator()<TAIL_OPERAND>(VALUE_PAIRS);
  UNROLL
  for (int i = 0; i < SCORES; i++) scores[i] *= q.scales[row_of(i)];
}

using Sums = Accumulator<4 * VALUE_PAIRS>;

// A tile that this warp has scored over its own slice.
struct ScoredTile {
  u32 keys[OWN_TOKENS][KEY_PAIRS];
  float scores[SCORES];
  TokenUnits units;
  u32 present;
};

// Where a team's slices leave their partial scores. Tiles take the two sides in turn.
DEVICE auto posted_scores(Shared& s, const Role& role, u32 tile) {
  return s.partial_scores[role.team][tile % 2];
}

// Waits for the team's tile number `tile`, widens and scores it, and posts the scores. `beside` is
// called for work that the compiler should interleave with all that.
template <class Beside>
DEVICE ScoredTile score_tile(Shared& s, const Role& role, const Queries& q, u32 tile, Ring ring,
                             int source, Beside beside) {
  const Stage& stage = s.rings.stages[role.team][ring.stage];
  mbarrier_wait(shared_address(&s.rings.filled[role.team][ring.stage]), ring.phase);
  ScoredTile scored = {};
  const auto score = [&]<Format F, bool ENDS_IN_ROPE>() {
    int key_units[OWN_TOKENS];
    UNROLL
    for (int j = 0; j < OWN_TOKENS; j++) {
      key_units[j] = load_key<SCALE_IS_UNIT ? without_scales(F) : F, ENDS_IN_ROPE>(
          stage, role, 8 * j + role.lane / 4, scored.keys[j]);
    }
    scored.present = stage.present;
    scored.units = TokenUnits(stage, role, key_units);
    beside();
    score_slice(q, scored.keys, scored.units, scored.scores);
  };
  with_format(source, [&]<Format F>() {
    if constexpr (F.latent_width <
                  VALUE_WIDTH) {  // the last piece of a "v4" cache is its bf16 RoPE part
      if (role.slice == SLICES - 1) return score.template operator()<F, true>();
    }
    score.template operator()<F, false>();
  });
  const float* x = scored.scores;
  UNROLL
  for (int i = 0; i < SCORES; i += 4) {
    posted_scores(s, role, tile)[role.slice][i / 4][role.lane] = {x[i], x[i + 1], x[i + 2],
                                                                  x[i + 3]};
  }
  return scored;
}

// Adds the other slices' scores, in an order that gives every slice the same bits.
DEVICE void gather_scores(Shared& s, const Role& role, u32 tile, float (&scores)[SCORES]) {
  const auto posted = posted_scores(s, role, tile);
  UNROLL
  for (int i = 0; i < SCORES; i += 4) {
    const float4 a = posted[role.slice ^ 1][i / 4][role.lane];
    const float4 b = posted[role.slice ^ 2][i / 4][role.lane];
    const float4 c = posted[role.slice ^ 3][i / 4][role.lane];
    scores[i] = (scores[i] + a.x) + (b.x + c.x);
    scores[i + 1] = (scores[i + 1] + a.y) + (b.y + c.y);
    scores[i + 2] = (scores[i + 2] + a.z) + (b.z + c.z);
    scores[i + 3] = (scores[i + 3] + a.w) + (b.w + c.w);
  }
}

// A team's place in its ring, and how many tiles it has taken.
struct Progress {
  Ring ring;
  u32 tile = 0;
};

// Takes the team's tiles of a split into `softmax` and `acc`. Each tile's values are summed while
// the next tile is widened and scored, since those use different parts of the SM.
DEVICE void attend_to_tiles(const Arguments& args, Shared& s, const Role& role, const Split& split,
                            const Queries& q, Progress& at, OnlineSoftmax& softmax, Sums& acc) {
  const int seen_by_all = count_visible(args, split, 0), stop = warp_uniform(split.stop);
  int position = warp_uniform(split.start) + role.team * V.block_n;
  if (position >= stop) return;
  ScoredTile tile =
      score_tile(s, role, q, at.tile, at.ring, find_span(split, position).source, [] {});
  while (true) {
    sync_named(FIRST_TEAM_BARRIER + role.team, TEAM_THREADS);
    mbarrier_arrive_if(arrives_for(STAGE_READERS, role.thread),
                       shared_address(&s.rings.emptied[role.team][at.ring.stage]));
    gather_scores(s, role, at.tile++, tile.scores);
    at.ring.advance();
    if (needs_mask(position, tile.present, seen_by_all))
      mask_scores(args, split, position, tile.present, role.row, tile.scores);
    acc.begin_tile(args);
    softmax.raise_max(tile.scores, tile.units,
                      [&](const float (&factors)[2]) { acc.rescale(factors); });
    const auto sum_values = [&] {
      u32 weights[SCORES / 2];
      softmax.weigh(tile.scores, tile.units, weights);
      UNROLL
      for (int i = 0; i < VALUE_PAIRS; i++) {
        mma<OPERAND>(acc.sums + 4 * i, weights, transpose_matrix(tile.keys[0][i]),
                     transpose_matrix(tile.keys[1][i]));
      }
    };
    position += TEAMS * V.block_n;
    if (position >= stop) return sum_values();
    tile = score_tile(s, role, q, at.tile, at.ring, find_span(split, position).source, sum_values);
  }
}

// A thread's sum for one row. Its columns count along its two pieces.
DEVICE float sum_at(const Sums& acc, int r, int column) {
  return acc.sums[column / 2 * 4 + 2 * r + column % 2];
}

// Merges the two teams' results and stores them. Team r finishes every thread's row r.
DEVICE void store_split(const Arguments& args, Shared& s, const Split& split,
                        const OnlineSoftmax& softmax, const Sums& acc) {
  static_assert(TEAMS == 2);
  const Role role;
  const int row = role.row + 8 * role.team, thread = 32 * role.slice + role.lane;
  const float value_scale = Scales(args).on_values, sink = load_sink(args, split.first_row + row);
  const float2 stats[2] = {{softmax.row_max[0], softmax.total(0)},
                           {softmax.row_max[1], softmax.total(1)}};
  const auto kept = [&](int column) {
    return role.team ? sum_at(acc, 1, column) : sum_at(acc, 0, column);
  };
  const auto given = [&](int column) {
    return role.team ? sum_at(acc, 0, column) : sum_at(acc, 1, column);
  };
  Handover &to = s.handovers[1 - role.team], &from = s.handovers[role.team];
  to.stats[thread] = role.team ? stats[0] : stats[1];
  UNROLL
  for (int c = 0; c < 2 * VALUE_PAIRS; c += 4) {
    to.sums[c / 4][thread] = {given(c), given(c + 1), given(c + 2), given(c + 3)};
  }
  sync_named(CONSUMER_BARRIER, 32 * CONSUMER_WARPS);
  if (row >= split.rows) return;

  // No product here is fused, so a row has the same bits whichever team finishes it.
  const float2 ours = role.team ? stats[1] : stats[0], theirs = from.stats[thread];
  const float row_max = max(ours.x, theirs.x);
  const float our_weight = fast_exp2(ours.x - row_max),
              their_weight = fast_exp2(theirs.x - row_max);
  const float row_sum = our_weight * ours.y + their_weight * theirs.y;
  const bool reports = role.slice == 0 && role.lane % 4 == 0;
  const float factor =
      finish_split_row(args, split, row, row_max, row_sum, sink, reports) * value_scale;
  u8* target = result_address(args, split, row);
  UNROLL
  for (int run = 0; run < 4; run++) {
    alignas(16) float merged[8];
    UNROLL
    for (int half = 0; half < 2; half++)
      reinterpret_cast<float4*>(merged)[half] = from.sums[2 * run + half][thread];
    UNROLL
    for (int c = 0; c < 8; c++)
      merged[c] = our_weight * factor * kept(8 * run + c) + their_weight * factor * merged[c];
    store_run(target, result_type(split), role.piece_column(run / 2) + run % 2 * 8, merged);
  }
}

DEVICE void attend_to_split(const Arguments& args, Shared& s, const Split& split, Progress& at) {
  const Role role;
  const LoadedQueries loaded(args, split, role);
  const Scales scales(args);
  if constexpr (V.has_sink)
    prefetch_line_if(true, args.sink + u32(split.first_row + role.row) % V.heads);
  sync_named(CONSUMER_BARRIER, 32 * CONSUMER_WARPS);  // the handovers are free again
  const Queries q(loaded, scales.on_scores(args));
  OnlineSoftmax softmax;
  Sums acc;
  attend_to_tiles(args, s, role, split, q, at, softmax, acc);
  acc.finish(args);
  softmax.finish();
  if constexpr (OnlineSoftmax::HAS_REMAINDER)
    acc.rescale({softmax.correction(0), softmax.correction(1)});
  store_split(args, s, split, softmax, acc);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    memory_bound_kernel(const __grid_constant__ Arguments args) {
  Shared& s = dynamic_shared<Shared>();
  Progress at;
  run_program(args, s.rings, s.plan, s.exchange,
              [&](const Split& split) { attend_to_split(args, s, split, at); });
}
