// Online softmax in base 2, on scores as a warp's products leave them.
//
// A thread holds two rows, `lane / 4` and the one 8 below it. Of every 8 tokens it holds two, from
// `2 (lane % 4)` on. So its element i is in its row `row_of(i)`, and is its token `token_of(i)`.
// Accumulators have the same layout, with columns in the place of tokens.
#pragma once
#include "addressing.cuh"
#include "formats.cuh"

// A row's max starts finite, so that a tile with no visible token computes no inf - inf.
constexpr float LOWEST = -3.4028234663852886e38f;
// As powers of two: a row's largest weight when its max has just been raised, and at the most.
constexpr float FIRST_WEIGHT = 5, LARGEST_WEIGHT = 15;
constexpr int SCORES = V.block_n / 2;  // that a thread holds of a tile

constexpr int row_of(int element) { return element / 2 % 2; }
constexpr int token_of(int element) { return element / 4 * 2 + element % 2; }

DEVICE float infinity() { return __uint_as_float(0x7F800000); }

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// The largest of a thread's scores in its row r.
DEVICE float own_peak(const float (&scores)[SCORES], int r) {
  float peak = max(scores[2 * r], scores[2 * r + 1]);
  UNROLL
  for (int i = 4 + 2 * r; i < SCORES; i += 4) peak = max(peak, max(scores[i], scores[i + 1]));
  return peak;
}

// `present` has a bit for each of a tile's tokens. `seen_by_all` is `count_visible` of the split's
// first row, which most tiles lie below.
DEVICE bool needs_mask(int position, u64 present, int seen_by_all) {
  constexpr u64 WHOLE_TILE = ~0ull >> (64 - V.block_n);
  return present != WHOLE_TILE || position + V.block_n > seen_by_all;
}

// Gives -inf to absent tokens, and to those that the causal mask hides. `row` is the thread's
// first.
DEVICE void mask_scores(const Arguments& args, const Split& split, int position, u64 present,
                        int row, float (&scores)[SCORES]) {
  u64 visible[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    const int count = max(count_visible(args, split, row + 8 * r), position) - position;
    visible[r] =
        (count < 64 ? present & ~(~0ull << count) : present) >> fresh_thread_index() % 4 * 2;
  }
  UNROLL
  for (int i = 0; i < SCORES; i++) {
    if (!(visible[row_of(i)] >> (i / 4 * 8 + i % 2) & 1)) scores[i] = -infinity();
  }
}

// Softmax is the same whichever score is subtracted, so `row_max` need not be the true maximum,
// only near enough that the weights fit fp16. Most tiles keep it, which spares them a reduction and
// the rescaling of the accumulator.
//
// Where tokens have units, it is a weight times its unit that must fit. So `row_max` then takes in
// a unit's logarithm. Beside a huge score that would be rounded away, and `remainder` keeps it.
struct OnlineSoftmax {
  float row_max[2] = {LOWEST, LOWEST};
  float remainder[2] = {};
  float row_sum[2] = {};                  // over this thread's tokens
  float own_peaks[2] = {LOWEST, LOWEST};  // of the same, if the call asks for the largest scores

  // A quick test, which gives every token the largest unit. Most tiles pass it.
  template <class Units>
  DEVICE bool may_overflow(const float (&scores)[SCORES], const Units& units) const {
    const float room = LARGEST_WEIGHT - (HAS_UNITS ? units.largest_log2() + 0.5f : 0);
    const float limits[2] = {__fadd_rd(row_max[0], remainder[0] + room),
                             __fadd_rd(row_max[1], remainder[1] + room)};
    // A running maximum of many scores would make each step wait for the one before.
    bool exceeds[4] = {};
    UNROLL
    for (int r = 0; r < 2 && SCORES <= 8; r++) exceeds[r] = own_peak(scores, r) > limits[r];
    UNROLL
    for (int i = 0; i < SCORES && SCORES > 8; i++) exceeds[i % 4] |= scores[i] > limits[row_of(i)];
    return __any_sync(ALL_LANES, exceeds[0] | exceeds[1] | exceeds[2] | exceeds[3]);
  }

  // Raises the max of each row whose weights would be too large, and calls `rescale` with the
  // factors on all earlier weights. `units.load()` gives each token's `factor` and its `log2`.
  template <class Units, class Rescale>
  DEVICE void raise_max(const float (&scores)[SCORES], const Units& units, Rescale rescale) {
    UNROLL
    for (int r = 0; r < 2 && V.has_max_scores; r++)
      own_peaks[r] = max(own_peaks[r], own_peak(scores, r));
    if (__builtin_expect(!may_overflow(scores, units), 1)) return;
    const float peaks[2] = {quad_max(own_peak(scores, 0)), quad_max(own_peak(scores, 1))};
    // The logarithm of a row's largest weight, times its unit, if its peak were its max.
    float above_peaks[2] = {};
    if constexpr (HAS_UNITS) {
      const auto loaded = units.load();
      above_peaks[0] = above_peaks[1] = -infinity();
      UNROLL
      for (int i = 0; i < SCORES; i++) {
        const int r = row_of(i);
        above_peaks[r] = max(above_peaks[r], scores[i] - peaks[r] + loaded.log2(token_of(i)));
      }
      UNROLL
      for (int r = 0; r < 2; r++) above_peaks[r] = quad_max(above_peaks[r]);
    }
    float factors[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
      // Each row decides for itself, so that its bits do not depend on its neighbours.
      const bool rises = peaks[r] - row_max[r] - remainder[r] > LARGEST_WEIGHT - above_peaks[r];
      const float offset = above_peaks[r] - FIRST_WEIGHT, raised = peaks[r] + offset;
      const float lost = HAS_UNITS ? offset - (raised - peaks[r]) : 0;
      factors[r] = rises ? fast_exp2((row_max[r] - raised) + (remainder[r] - lost)) : 1;
      row_max[r] = rises ? raised : row_max[r];
      remainder[r] = rises ? lost : remainder[r];
      row_sum[r] *= factors[r];
    }
    rescale(factors);
  }

  // After the last tile. If the call asks for the largest scores, `row_max` becomes the true
  // maximum, which every later merge then keeps.
  DEVICE void finish() {
    UNROLL
    for (int r = 0; r < 2 && V.has_max_scores; r++) {
      const float largest = quad_max(own_peaks[r]);
      remainder[r] += row_max[r] - largest;
      row_max[r] = largest;
    }
  }

  // A finished row's sum over all tokens, as if `row_max` alone had been subtracted. The
  // accumulator must be multiplied by `correction` to match.
  static constexpr bool HAS_REMAINDER = HAS_UNITS || V.has_max_scores;
  DEVICE float correction(int r) const { return HAS_REMAINDER ? fast_exp2(remainder[r]) : 1; }
  DEVICE float total(int r) const { return quad_sum(row_sum[r]) * correction(r); }

  // The weights, as the left operands of products that each take 16 tokens.
  template <class Units>
  DEVICE void weigh(const float (&scores)[SCORES], const Units& units, u32 (&weights)[SCORES / 2]) {
    const auto loaded = units.load();
    UNROLL
    for (int i = 0; i < SCORES; i += 2) {
      float pair[2];
      UNROLL
      for (int e = 0; e < 2; e++)
        pair[e] = fast_exp2(scores[i + e] - row_max[row_of(i)] - remainder[row_of(i)]);
      row_sum[row_of(i)] += pair[0] + pair[1];
      if constexpr (HAS_UNITS) {
        UNROLL
        for (int e = 0; e < 2; e++) pair[e] *= loaded.factor(token_of(i + e));
      }
      weights[i / 2] = pack_pair<OPERAND>(pair[0], pair[1]);
    }
  }
};

// A thread's weighted sums of values, for its ROWS query rows.
//
// Tensor cores truncate as they accumulate, which adds up over a long sequence that batch
// invariance keeps whole. There the sums are set aside in scratch after every 2^15 tokens, and
// start afresh.
template <int COUNT, int ROWS = 2, auto ROW_OF = row_of>
struct Accumulator {
  static constexpr int TILES_BEFORE_ASIDE = (1 << 15) / V.block_n;
  float sums[COUNT] = {};
  float aside_factors[ROWS];
  int tiles = 0;

  DEVICE Accumulator() { reset_aside_factors(); }

  DEVICE void reset_aside_factors() {
    UNROLL
    for (int r = 0; r < ROWS; r++) aside_factors[r] = 1;
  }

  DEVICE void rescale(const float (&factors)[ROWS]) {
    UNROLL
    for (int i = 0; i < COUNT; i++) sums[i] *= factors[ROW_OF(i)];
    UNROLL
    for (int r = 0; r < ROWS; r++) aside_factors[r] *= factors[r];
  }

  DEVICE void begin_tile(const Arguments& args) {
    if (V.batch_invariant && tiles > 0 && tiles % TILES_BEFORE_ASIDE == 0) {
      finish(args);
      UNROLL
      for (int i = 0; i < COUNT; i++) {
        aside(args)[i * THREADS] = sums[i];
        sums[i] = 0;
      }
      reset_aside_factors();
    }
    tiles++;
  }

  DEVICE void finish(const Arguments& args) {
    if (V.batch_invariant && tiles > TILES_BEFORE_ASIDE) {
      UNROLL
      for (int i = 0; i < COUNT; i++) {
        sums[i] = fmaf(aside(args)[i * THREADS], aside_factors[ROW_OF(i)], sums[i]);
      }
    }
  }

  static DEVICE volatile float* aside(const Arguments& args) {
    return reinterpret_cast<float*>(args.scratch) + blockIdx.x * (COUNT * THREADS) + threadIdx.x;
  }
};
