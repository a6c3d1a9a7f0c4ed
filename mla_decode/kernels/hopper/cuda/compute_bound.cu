// Decode where the tensor cores set the time: blocks of 64 query rows. See docs/hopper.md.
//
// Three warpgroups share a ring of three stages. The *scorer* holds Q in registers, multiplies it
// by each tile of 64 keys, and leaves the softmax's weights in the tile's stage. Two *summers* each
// hold 256 columns of the accumulator, and multiply those weights by the tile's values. Between
// their products the summers also fill the ring, and widen a narrow cache where it lies. A split's
// rows of Q pass through the ring ahead of its keys, as if they were one more tile.
#include "combine.cuh"
#include "panels.cuh"

static_assert(V.block_n == 64 && V.block_m == 64 && V.warps == 12 && V.stages == 3);

constexpr int SCORER_THREADS = 128, SUMMER_THREADS = 256;
constexpr int SCORER_REGISTERS = 184, SUMMER_REGISTERS = 160;
constexpr int SCORER_BARRIER = FIRST_KERNEL_BARRIER, SUMMER_BARRIER = SCORER_BARRIER + 1;

// A stage's ninth panel holds any key columns beyond the value's, and then, once those have been
// scored, the weights.
constexpr int PANELS = V.key_width / 64, WEIGHT_PANEL = 8;
constexpr int STAGE_BYTES = 9 * PANEL_BYTES;
// Q's last panel stays in shared memory, and the others are held in registers, 16 columns to a
// step. But a product can name only enough of the scorer's registers for 31 steps. So if there are
// 32, the first and the last take turns in the same four, and four others hold the XOR of the two.
constexpr int HELD_STEPS = 4 * (PANELS - 1);
constexpr bool SWAPS_STEPS = HELD_STEPS == 32;
constexpr bool WIDENS = bits_of(V.kv.latent) < 16;

struct alignas(16) StageNotes {
  u8 flags[64];        // a `TokenFlags` for each token
  u8 units[64];        // in the order of `unit_slot`
  float2 rescale[32];  // for each quad's rows, the factors on the accumulator before this tile is
                       // added
  float2 finish[32];   // and those after it, if this is the split's last tile
};

struct Shared {
  u8 stages[V.stages][STAGE_BYTES];
  u8 last_q_panel[PANEL_BYTES];
  StageNotes notes[V.stages];
  float2 score_scales[32];  // from products to scores, for the two rows of each quad of the scorer
  u64 filled[V.stages];     // mbarriers: the summers arrive, and the scorer waits
  u64 scored[V.stages];     // mbarriers: the scorer arrives, and the summers wait
  Plan plan;
};
__device__ u8 size_of_shared[sizeof(Shared)];  // only so that the host can ask its size

// The first of the two rows that this thread has in every product.
DEVICE int own_row() {
  const u32 thread = fresh_thread_index();
  return thread % 128 / 32 * 16 + thread % 32 / 4;
}

DEVICE u32 own_quad() { return fresh_thread_index() % 128 / 4; }

// This order lets a scorer's thread read the units of its 16 tokens in one load.
DEVICE int unit_slot(int token) { return token % 8 / 2 * 16 + token / 8 * 2 + token % 2; }

DEVICE const u8* of_lane(const u8* address, int lane) {
  return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(address), lane));
}

DEVICE bool leads(u32 lanes) { return fresh_thread_index() % lanes == 0; }
DEVICE bool arrives_for_warp() { return arrives_for(32, fresh_thread_index()); }

// The scorer

struct Queries {
  u32 held[HELD_STEPS][4];
  u32 first_offset = 0;  // in a stage, of the keys for the step that `held[0]` holds now

  // Moves Q out of its stage.
  DEVICE void take(Shared& s, u32 stage, float score_scale) {
    const u32 offset = matrix_offset();
    const auto load = [&](int step, u32* pairs) {
      load_matrices(stage + step / 4 * PANEL_BYTES + (offset ^ step % 4 * 32), pairs);
    };
    QueryNormalizer normalizers[2];
    if constexpr (QueryNormalizer::NEEDED) {  // a pass of its own, for want of registers
      UNROLL
      for (int step = 0; step < HELD_STEPS + 4; step++) {
        u32 pairs[4];
        load(step, pairs);
        UNROLL
        for (int i = 0; i < 4; i++) normalizers[i % 2].see(pairs[i]);
      }
    }
    UNROLL
    for (int r = 0; r < 2; r++) normalizers[r].settle();
    if (leads(4)) {
      s.score_scales[own_quad()] = {score_scale * normalizers[0].inverse(),
                                    score_scale * normalizers[1].inverse()};
    }
    __syncwarp();
    UNROLL
    for (int step = 0; step < 4; step++) {
      u32 pairs[4];
      load(HELD_STEPS + step, pairs);
      UNROLL
      for (int i = 0; i < 4; i++) pairs[i] = normalizers[i % 2].apply<TAIL_OPERAND>(pairs[i]);
      store_matrices(shared_address(s.last_q_panel) + (offset ^ step * 32), pairs);
    }
    UNROLL
    for (int step = 0; step < HELD_STEPS; step++) {
      load(step, held[step]);
      UNROLL
      for (int i = 0; i < 4; i++) held[step][i] = normalizers[i % 2].apply<OPERAND>(held[step][i]);
    }
    UNROLL
    for (int i = 0; i < 4 && SWAPS_STEPS; i++) held[HELD_STEPS - 1][i] ^= held[0][i];
    fence_async_proxy();
    sync_named(SCORER_BARRIER, SCORER_THREADS);
  }
};

constexpr u32 step_offset(int step) { return step / 4 * PANEL_BYTES + step % 4 * 32; }

// Begins Q K^T. The last panel goes early, so that the weights can take its place with no wait.
DEVICE void begin_scores(Shared& s, Queries& q, u32 stage, float (&scores)[SCORES]) {
  constexpr int LAST = HELD_STEPS - 1;
  constexpr bool WAITS_MIDWAY = SWAPS_STEPS || PANELS > WEIGHT_PANEL;  // for the first five steps
  const auto keys = [&](u32 offset) { return panel_descriptor(stage, offset); };
  wgmma_begin();
  wgmma_start<OPERAND>(scores, q.held[0], keys(q.first_offset));
  UNROLL
  for (int step = 0; step < 4; step++) {
    wgmma_add<TAIL_OPERAND>(scores,
                            panel_descriptor(shared_address(s.last_q_panel), step_offset(step)),
                            keys(step_offset(HELD_STEPS + step)));
  }
  if constexpr (WAITS_MIDWAY) wgmma_commit();
  UNROLL
  for (int step = 1; step < LAST; step++) {
    wgmma_add<OPERAND>(scores, q.held[step], keys(step_offset(step)));
    if (WAITS_MIDWAY && step == 16) {
      wgmma_commit();
      wgmma_wait<1>();
      if constexpr (SWAPS_STEPS) {
        UNROLL
        for (int i = 0; i < 4; i++) q.held[0][i] = opaque(q.held[0][i]) ^ q.held[LAST][i];
        q.first_offset ^= step_offset(LAST);
      }
      sync_named(SCORER_BARRIER, SCORER_THREADS);  // every warp has read the ninth panel
      wgmma_begin();
    }
  }
  wgmma_add<OPERAND>(scores, q.held[SWAPS_STEPS ? 0 : LAST],
                     keys(SWAPS_STEPS ? q.first_offset : step_offset(LAST)));
  wgmma_commit();
}

// The units of a thread's 16 tokens. Each pass over the scores loads them anew, for want of
// registers.
struct TokenUnits {
  u32 address, own = 0;

  DEVICE TokenUnits load() const { return {address, address + fresh_thread_index() % 4 * 16}; }
  DEVICE u32 word(int token) const { return shared<u32>(own + token / 4 * 4); }
  DEVICE float largest_log2() const {
    const u32 two = shared<u16>(address + fresh_thread_index() % 32 * 2);
    return int(__reduce_max_sync(ALL_LANES, max(two % 256, two / 256))) - UNIT_OF_ONE;
  }
  DEVICE float factor(int token) const {
    return __uint_as_float(word(token) >> token % 4 * 8 << 23 & 0x7F800000);
  }
  // By the bits of 2^23 + unit, as converting an integer is slow.
  DEVICE float log2(int token) const {
    const u32 bits = permute_bytes(word(token), 0x4B000000, 0x7440 + token % 4);
    return __uint_as_float(bits) - (0x1p23f + UNIT_OF_ONE);
  }
};

DEVICE void score_split(const Arguments& args, Shared& s, const Split& split, Ring& ring) {
  const int seen_by_all = warp_uniform(count_visible(args, split, 0)),
            stop = warp_uniform(split.stop);
  const Scales given(args);
  Queries q;
  mbarrier_wait(shared_address(&s.filled[ring.stage]), ring.phase);
  q.take(s, shared_address(s.stages[ring.stage]), given.on_scores(args));
  mbarrier_arrive_if(arrives_for_warp(), shared_address(&s.scored[ring.stage]));
  ring.advance();

  // A tile's weights are announced only when the next tile's products have been issued. The
  // summers' products then run under that tile's softmax, when the tensor cores would have nothing
  // to do.
  u32 unannounced = 0;  // the mbarrier, if there is one
  const auto announce = [&] {
    __syncwarp();
    mbarrier_arrive_if((unannounced != 0) & arrives_for_warp(), unannounced);
    unannounced = 0;
  };
  OnlineSoftmax softmax;
  NO_UNROLL
  for (int position = warp_uniform(split.start); position < stop; position += V.block_n) {
    const u32 stage = shared_address(s.stages[ring.stage]);
    StageNotes& notes = s.notes[ring.stage];
    mbarrier_wait(shared_address(&s.filled[ring.stage]), ring.phase);
    fence_async_proxy();  // for this tile's keys, and for the last one's weights
    float scores[SCORES];
    begin_scores(s, q, stage, scores);
    announce();
    const u32 lane = fresh_thread_index() % 32;
    const u64 present = __ballot_sync(ALL_LANES, notes.flags[lane]) |
                        u64(__ballot_sync(ALL_LANES, notes.flags[32 + lane])) << 32;
    if (leads(4)) notes.rescale[own_quad()] = {1, 1};
    const float2 scales = s.score_scales[own_quad()];
    wgmma_wait<0>();
    pin_registers(scores);

    const TokenUnits units = TokenUnits{shared_address(notes.units)}.load();
    UNROLL
    for (int i = 0; i < SCORES; i++) {
      if constexpr (HAS_UNITS) scores[i] *= units.factor(token_of(i));
      scores[i] *= row_of(i) ? scales.y : scales.x;
    }
    if (needs_mask(position, present, seen_by_all))
      mask_scores(args, split, position, present, own_row(), scores);
    softmax.raise_max(scores, units, [&](const float (&factors)[2]) {
      if (leads(4)) notes.rescale[own_quad()] = {factors[0], factors[1]};
    });
    u32 weights[SCORES / 2];
    softmax.weigh(scores, units, weights);
    const u32 offset = matrix_offset();
    UNROLL
    for (int step = 0; step < 4; step++) {
      store_matrices(stage + WEIGHT_PANEL * PANEL_BYTES + (offset ^ step * 32), weights + 4 * step);
    }
    unannounced = shared_address(&s.scored[ring.stage]);
    ring.advance();
  }

  softmax.finish();
  const float value_scale = Scales(args).on_values;
  const int row = own_row();
  float factors[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    const float sink = load_sink(args, split.first_row + row + 8 * r);
    factors[r] = finish_split_row(args, split, row + 8 * r, softmax.row_max[r], softmax.total(r),
                                  sink, leads(4)) *
                 softmax.correction(r) * value_scale;
    __syncwarp();
  }
  if (leads(4)) s.notes[ring.previous()].finish[own_quad()] = {factors[0], factors[1]};
  fence_async_proxy();
  announce();
}

DEVICE void run_scorer(const Arguments& args, Shared& s) {
  Ring ring;
  Round round = {};
  do {
    const bool is_first = round.stop == 0;
    round = plan_round(args, s.plan, round);
    if (is_first && warp_uniform(threadIdx.x / 32) == 0) note_groups(args, s.plan);
    NO_UNROLL
    for (int item = round.first; item < round.stop; item++) {
      if (warp_uniform(s.plan[item].rows) > 0) score_split(args, s, s.plan[item], ring);
    }
  } while (!round.is_last);
  clear_idle_rows(args, s.plan);
}

// The summers

enum Contents { NOTHING, QUERIES, KEYS, LAST_KEYS };

// Copies are fast only if they move whole lines of 128 bytes to rows of a panel. So a narrow
// token's lines go as they are to its rows of the stage's last panels, and any scales that lie
// apart go behind them. Widening starts at the first panel, and reads each line before it comes to
// overwrite it.
constexpr int count_lines(Format f) { return (f.row_bytes + 112 + 127) / 128; }

// Neighbours' scales lie in different banks.
DEVICE u32 scales_apart_at(u32 stage, u32 token) {
  return stage + 8 * PANEL_BYTES + 128 * token + 64 + token * (SCALE_WORDS <= 2 ? 8 : 32) % 64;
}

// Nonzero if the token is present. Then it also says how far into their first line its codes begin,
// and how far into their first word its scales do.
struct TokenFlags {
  u32 bits;

  static DEVICE u8 of(bool present, u32 row_skew, u32 scale_skew) {
    return present ? 128 | row_skew | scale_skew : 0;
  }
  DEVICE u32 row_skew() const { return bits & 112; }
  DEVICE u32 scale_skew() const { return SCALES_ON_4 ? 0 : bits & 3; }
};

// Four threads widen a token, each a piece of every panel.
template <Format F>
struct NarrowToken {
  static constexpr int LATENT_PANELS = F.latent_width / 64;
  static constexpr bool HOLDS_SCALES = SCALES_APART && SCALE_WORDS == 2;
  u32 token, part, stage;
  TokenFlags flags;
  uint2 held_scales = {};

  DEVICE NarrowToken(u32 stage, TokenFlags flags, u32 thread)
      : token(thread / 4), part(thread % 4), stage(stage), flags(flags) {
    if constexpr (HOLDS_SCALES) held_scales = shared<uint2>(scales_apart_at(stage, token));
  }

  // The address of byte `offset + more` of the token's row.
  DEVICE u32 row_byte(int offset, u32 more) const {
    const u32 in_lines = flags.row_skew() + offset % 128 + more;
    return stage + 128 * token + in_lines % 128 +
           (9 - count_lines(F) + offset / 128 + in_lines / 128) * PANEL_BYTES;
  }

  // Scale `first + more`. Those of one 16-byte chunk lie together.
  DEVICE u32 read_scale(int first, u32 more) const {
    if constexpr (HOLDS_SCALES)
      return permute_bytes(held_scales.x, held_scales.y, first + more) % 256;
    if constexpr (SCALES_APART)
      return shared<u8>(scales_apart_at(stage, token) + flags.scale_skew() + more + first);
    if constexpr (F.scale == FP32)
      return shared<u32>(row_byte(F.scale_offset, 0) + 4 * (first + more));
    return shared<u8>(row_byte(F.scale_offset + first / 16 * 16, 0) + more + first % 16);
  }

  struct Piece {
    alignas(16) u32 codes[8];
    u32 scale;
  };

  DEVICE Piece read_piece(int panel) const {
    Piece piece = {};
    uint4* chunks = reinterpret_cast<uint4*>(piece.codes);
    if (F.rope == BF16 && panel == LATENT_PANELS) {
      UNROLL
      for (int half = 0; half < 2; half++)
        chunks[half] = shared<uint4>(row_byte(F.rope_offset + 16 * half, 32 * part));
      return piece;
    }
    if constexpr (F.latent == E2M1) {
      *reinterpret_cast<uint2*>(piece.codes) = shared<uint2>(row_byte(32 * panel, 8 * part));
    } else {
      chunks[0] = shared<uint4>(row_byte(64 * panel, 16 * part));
    }
    if constexpr (F.block > 0) piece.scale = read_scale(64 * panel / F.block, 16 * part / F.block);
    return piece;
  }

  DEVICE int find_unit() const {
    if constexpr (F.latent != E4M3) return UNIT_OF_ONE;
    int unit = 0;
    UNROLL
    for (int first = 0; first < count_scales(F); first += 4) {
      unit =
          max(unit, unit_for_scale<F>(read_scale(first, min(part, count_scales(F) - 1u - first))));
    }
    if constexpr (F.latent_width < VALUE_WIDTH) {  // any share of the RoPE part will do
      alignas(16) u32 rope[8];
      UNROLL
      for (int half = 0; half < 2; half++)
        reinterpret_cast<uint4*>(rope)[half] =
            shared<uint4>(row_byte(F.rope_offset + 64 * half, 16 * part));
      unit = max(unit, unit_for_bf16(rope));
    }
    return quad_max(unit);
  }

  DEVICE void widen(StageNotes& notes) const {
    int unit = 0;
    if constexpr (HAS_UNITS) {
      unit = find_unit();
      if (part == 0) notes.units[unit_slot(token)] = unit;
    }
    const u32 first = stage + swizzled(token, 2 * part), second = first ^ 16;
    Piece next = read_piece(0);
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      const Piece piece = next;
      if (panel + 1 < PANELS) next = read_piece(panel + 1);
      alignas(16) u32 pairs[8];
      if (F.rope == BF16 && panel == LATENT_PANELS) {
        widen_piece<F, BF16, TAIL_OPERAND>(piece.codes, 0, unit, pairs);
      } else {
        widen_piece<F, F.latent>(piece.codes, piece.scale, unit, pairs);
      }
      if (panel >= 9 - count_lines(F)) __syncwarp();  // the whole quad has read what lay here
      UNROLL
      for (int half = 0; half < 2; half++) {
        if constexpr (IS_MXFP4) put_in_order(pairs + 4 * half);
        shared<uint4>((half ? second : first) + panel * PANEL_BYTES) =
            reinterpret_cast<uint4*>(pairs)[half];
      }
    }
  }
};

// Where a split's tokens are, in uniform registers. The summers have no others to spare.
DEVICE Split uniform_positions(const Split& split) {
  return {warp_uniform(split.start), warp_uniform(split.stop), warp_uniform(split.origin),
          warp_uniform(split.first_len)};
}

// Fills the ring, with each split's Q and then its tiles. Eight threads copy a row, and each takes
// two of its warp's eight rows. `prepare` does all that it can before the stage is free, and `fill`
// does the rest. A tile's entries are loaded one turn before that.
struct Loader {
  struct Filling {
    Contents contents;
    int item;
    Span span;
  };

  const Arguments& args;
  Shared& s;
  const int stop_item;
  int stage;
  Filling next, prepared = {NOTHING};
  int position = 0;  // of `next`
  Entry entry = 0;   // of the token that this lane looks up: one of its warp's eight
  const u8* row;     // of that token in `prepared`; null if it is absent
  const u8* scales;  // if they lie apart

  DEVICE Loader(const Arguments& args, Shared& s, Round round, int stage)
      : args(args), s(s), stop_item(round.stop), stage(stage), next{LAST_KEYS, round.first - 1} {
    advance(0);
  }

  static DEVICE u32 own_row(u32 thread, int own) {
    return thread / 32 * 8 + thread / 8 % 4 + 4 * own;
  }

  static DEVICE u32 looked_up_row(u32 thread) { return thread / 32 * 8 + thread % 8; }

  DEVICE bool holds_narrow_keys() const { return WIDENS && prepared.contents >= KEYS; }

  DEVICE u32 scale_skew() const {
    return SCALES_APART && !SCALES_ON_4 ? reinterpret_cast<u64>(scales) % 4 : 0;
  }

  DEVICE void advance(u32 thread) {
    if (next.contents == LAST_KEYS) {
      do next.item++;
      while (next.item < stop_item && warp_uniform(s.plan[next.item].rows) == 0);
      next.contents = next.item < stop_item ? QUERIES : NOTHING;
    } else if (next.contents != NOTHING) {
      if (!V.has_extra && next.contents == KEYS) {  // the common case needs no look at the plan
        next.span.start += V.block_n;
        next.contents = next.span.start + V.block_n < next.span.stop ? KEYS : LAST_KEYS;
      } else {
        const Split split = uniform_positions(s.plan[next.item]);
        position = next.contents == QUERIES ? split.start : position + V.block_n;
        next.contents = position + V.block_n < split.stop ? KEYS : LAST_KEYS;
        next.span = find_span(split, position);
      }
      entry = load_entry(args, next.span, looked_up_row(thread));
    }
  }

  // Widens the last stage that was filled, if it needs that, and hands it to the scorer.
  DEVICE void widen() {
    if constexpr (WIDENS) {
      if (!holds_narrow_keys()) return;
      const u32 thread = fresh_thread_index() - SCORER_THREADS;
      const int filled = stage == 0 ? V.stages - 1 : stage - 1;
      const TokenFlags flags = {s.notes[filled].flags[thread / 4]};
      wait_for_copies();
      __syncwarp();
      with_format(prepared.span.source, [&]<Format F>() {
        NarrowToken<F>(shared_address(s.stages[filled]), flags, thread).widen(s.notes[filled]);
      });
      __syncwarp();
      mbarrier_arrive_if(arrives_for_warp(), shared_address(&s.filled[filled]));
    }
  }

  DEVICE void prepare() {
    widen();
    prepared = next;
    const u32 thread = fresh_thread_index() - SCORER_THREADS;
    const Source& source = args.sources[next.span.source];
    const Location at = locate(args, next.span, looked_up_row(thread), entry);
    // With no branch: ptxas gives up uniform registers around any that could divide a warp.
    row = opaque(row_address(source, at));
    row = opaque(at.present ? row : nullptr);
    if constexpr (SCALES_APART) scales = opaque(scale_address(source, at));
    // The scorer is done with this stage's flags, though the summers still need its values.
    s.notes[stage].flags[looked_up_row(thread)] =
        TokenFlags::of(at.present, reinterpret_cast<u64>(row) % 128, scale_skew());
  }

  // Copies this thread's chunk of each panel of a 16-bit row, whose parts may lie apart.
  DEVICE void copy_row(u32 row, u32 chunk, const u8* latent, const u8* rope, bool present,
                       u64 policy) {
    const u32 target = copy_target(shared_address(s.stages[stage]) + swizzled(row, chunk));
    latent = opaque(latent + 16 * chunk);
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      const u8* source = 64 * panel < V.kv.latent_width ? latent + 128 * panel : rope + 16 * chunk;
      copy_16_if(true, target + panel * PANEL_BYTES, source, present, policy);
    }
  }

  template <Format F>
  DEVICE void copy_token(u32 token, u32 chunk, const u8* row) {
    const u64 policy = eviction_policy(args.eviction);
    const bool present = row != nullptr;
    if constexpr (WIDENS) {
      const u32 rows_at = shared_address(s.stages[stage]) + 128 * token;
      // Where in the row this thread's chunk of the first line begins.
      const int offset = 16 * chunk - reinterpret_cast<u64>(row) % 128;
      const u8* source = opaque(row + offset);
      const u32 target = copy_target(rows_at + 16 * chunk);
      UNROLL
      for (int turn = 0; turn < count_lines(F); turn++) {
        // The last two go first. At the end, ptxas would branch around them.
        const int line = (turn + count_lines(F) - 2) % count_lines(F);
        const bool in_row =
            line == 0 ? offset >= 0
                      : 128 * line + 112 < F.row_bytes || offset < F.row_bytes - 128 * line;
        copy_16_if(in_row, target + (9 - count_lines(F) + line) * PANEL_BYTES, source + 128 * line,
                   present, policy);
      }
    } else {
      copy_row(token, chunk, row, row + F.rope_offset, present, policy);
    }
  }

  // Four lanes copy the scales of the token that they looked up.
  DEVICE void copy_scales(u32 thread) {
    const u32 token = looked_up_row(thread);
    const u32 target = scales_apart_at(shared_address(s.stages[stage]), token);
    UNROLL
    for (int first = 0; first < SCALE_WORDS; first += 4) {
      const int offset = 4 * (first + thread / 8 % 4);
      const int left = scale_skew() + V.kv.scale_bytes - offset;
      copy_4_if(left > 0, target + offset, scales - scale_skew() + offset, row ? min(left, 4) : 0);
    }
  }

  // Begins the copies into the next stage, once both summers are done with it.
  DEVICE void fill() {
    if (prepared.contents == NOTHING) return;
    const u32 thread = fresh_thread_index() - SCORER_THREADS, chunk = thread % 8;
    if (prepared.contents == QUERIES) {
      const Split& split = s.plan[prepared.item];
      // If the keys should stay in L2, Q makes room for them.
      const Eviction eviction = args.eviction == EVICT_LAST ? EVICT_FIRST : EVICT_NORMAL;
      sync_named(SUMMER_BARRIER, SUMMER_THREADS);
      NO_UNROLL
      for (int own = 0; own < 2; own++) {
        const int row = own_row(thread, own), from = split.first_row + row;
        copy_row(row, chunk, args.q_latent.at(from), args.q_rope.at(from), row < split.rows,
                 eviction_policy(eviction));
      }
    } else {
      const u8* rows[2] = {of_lane(row, own_row(thread, 0) % 8),
                           of_lane(row, own_row(thread, 1) % 8)};
      sync_named(SUMMER_BARRIER, SUMMER_THREADS);
      if constexpr (SCALES_APART) copy_scales(thread);
      with_format(prepared.span.source, [&]<Format F>() {
        UNROLL
        for (int own = 0; own < 2; own++) copy_token<F>(own_row(thread, own), chunk, rows[own]);
      });
    }
    __syncwarp();
    const u32 filled = shared_address(&s.filled[stage]);
    mbarrier_arrive_after_copies(filled);
    mbarrier_arrive_if(!holds_narrow_keys() && arrives_for(32, thread), filled);
    stage = stage + 1 == V.stages ? 0 : stage + 1;
    advance(thread);
  }
};

using Sums = Accumulator<128>;

// Stores a summer's 256 columns. 16-bit results pass through its half of the split's last stage,
// which turns each thread's pairs into whole rows.
DEVICE void store_split(const Arguments& args, const Split& split, const StageNotes& notes,
                        u32 values, int first_column, const Sums& acc) {
  const u32 lane = fresh_thread_index() % 32;
  const int row = own_row();
  const float2 factors = notes.finish[own_quad()];
  const auto result = [&](int i) { return acc.sums[i] * (row_of(i) ? factors.y : factors.x); };
  if (V.out != BF16 && warp_uniform(result_type(split)) == FP32) {
    UNROLL
    for (int r = 0; r < 2; r++) {
      if (row + 8 * r >= split.rows) continue;
      float2* target =
          reinterpret_cast<float2*>(result_address(args, split, row + 8 * r) + 4 * first_column);
      UNROLL
      for (int i = 2 * r; i < 128; i += 4)
        target[i / 4 * 4 + lane % 4] = {result(i), result(i + 1)};
    }
    return __syncwarp();
  }
  sync_named(SUMMER_BARRIER, SUMMER_THREADS);  // every warp's products have read the values
  const u32 offset = matrix_offset();
  UNROLL
  for (int step = 0; step < 16; step++) {
    u32 pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      pairs[i] = pack_pair<V.out>(result(8 * step + 2 * i), result(8 * step + 2 * i + 1));
    store_matrices(values + step / 4 * PANEL_BYTES + (offset ^ step % 4 * 32), pairs);
  }
  __syncwarp();
  const int first_row = row - lane / 4;
  const u8* own_target = result_address(args, split, first_row + lane % 16) + 2 * first_column;
  const int rows = warp_uniform(split.rows - first_row);
  UNROLL
  for (int i = 0; i < 16; i++) {
    const uint4 run =
        shared<uint4>(values + lane / 8 * PANEL_BYTES + swizzled(first_row + i, lane % 8));
    store_16_if(i < rows, of_lane(own_target, i) + 16 * lane, run);
  }
}

// Adds a tile's weighted values to `acc`. The next tile but one is widened while the products run.
DEVICE void sum_tile(const Arguments& args, const StageNotes& notes, u32 weights, u32 values,
                     Sums& acc, Loader& loader) {
  const float2 factors = notes.rescale[own_quad()];
  acc.begin_tile(args);
  if (__any_sync(ALL_LANES, factors.x != 1 || factors.y != 1)) acc.rescale({factors.x, factors.y});
  pin_registers(acc.sums);
  wgmma_begin();
  UNROLL
  for (int step = 0; step < 4; step++) {  // of 16 tokens
    wgmma_add_wide<OPERAND>(acc.sums, panel_descriptor(weights, step * 32),
                            panel_descriptor(values, step * 16 * 128));
  }
  wgmma_commit();
  loader.prepare();
  wgmma_wait<0>();
  pin_registers(acc.sums);
}

DEVICE void sum_split(const Arguments& args, Shared& s, const Split& split, int half, Ring& ring,
                      Loader& loader, bool is_first) {
  // Fill the stages that are free: at first all, and later that of the last split's last tile. Then
  // fill the one that the scorer takes Q from.
  NO_UNROLL
  for (int left = is_first ? V.stages : 1; left >= 0; left--) {
    if (is_first || left == 0) loader.prepare();
    if (left == 0) {
      mbarrier_wait(shared_address(&s.scored[ring.stage]), ring.phase);
      ring.advance();
    }
    loader.fill();
  }
  Sums acc;
  int tiles = count_tiles(warp_uniform(split.stop - split.start));
  while (true) {
    const u32 stage = shared_address(s.stages[ring.stage]);
    mbarrier_wait(shared_address(&s.scored[ring.stage]), ring.phase);
    sum_tile(args, s.notes[ring.stage], stage + WEIGHT_PANEL * PANEL_BYTES,
             stage + half * 4 * PANEL_BYTES, acc, loader);
    ring.advance();
    if (--tiles == 0) break;
    loader.fill();
  }
  acc.finish(args);
  const u32 values = shared_address(s.stages[ring.previous()]) + half * 4 * PANEL_BYTES;
  store_split(args, split, s.notes[ring.previous()], values, 256 * half, acc);
}

DEVICE void run_summer(const Arguments& args, Shared& s, int half) {
  Ring ring;
  Round round = {};
  do {
    round = await_round(s.plan, round);
    prefetch_entries(args, s.plan, round, fresh_thread_index() - SCORER_THREADS);
    __syncwarp();
    Loader loader(args, s, round, ring.stage);
    bool is_first = true;
    NO_UNROLL
    for (int item = round.first; item < round.stop; item++) {
      if (warp_uniform(s.plan[item].rows) == 0) continue;
      sum_split(args, s, s.plan[item], half, ring, loader, is_first);
      is_first = false;
    }
  } while (!warp_uniform(s.plan.round.is_last));  // read again, which spares a register
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    compute_bound_kernel(const __grid_constant__ Arguments args) {
  Shared& s = dynamic_shared<Shared>();
  const int warpgroup = warp_uniform(threadIdx.x / 128);
  if (warpgroup > 0) {
    shrink_registers<SUMMER_REGISTERS>();
    fetch_constants(args);
    prefetch_scales(args);
    wait_for_previous_kernel();
    run_summer(args, s, warpgroup - 1);
  } else {  // ptxas puts this branch first, so the planners' code is the first to be fetched
    if (const u32 stage = SCORER_THREADS - 1 - threadIdx.x; stage < V.stages) {
      // Each summing thread arrives when its copies have, and each summing warp when it has widened
      // them.
      mbarrier_init(shared_address(&s.filled[stage]),
                    SUMMER_THREADS + SUMMER_THREADS / 32 * arrivals_of(32));
      mbarrier_init(shared_address(&s.scored[stage]), SCORER_THREADS / 32 * arrivals_of(32));
    }
    __syncwarp();
    prefetch_lengths(args);
    grow_registers<SCORER_REGISTERS>();
    wait_for_previous_kernel();
    run_scorer(args, s);
  }
}
