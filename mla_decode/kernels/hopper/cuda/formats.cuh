// From a cache's codes to the 16-bit operands of the products, which serve as both keys and values.
//
// | Cache                  | Operand | An operand is                                             |
// |------------------------|---------|-----------------------------------------------------------|
// | bf16, fp16             | its own | the value                                                 |
// | e4m3 under one scale   | fp16    | the code. The scale goes on the scores and on the output. |
// | e4m3 with block scales | fp16    | the value over its token's *unit*                         |
// | e2m1 with e4m3 scales  | fp16    | the value                                                 |
// | MXFP4                  | bf16    | the value times 2^-62                                     |
//
// A token's unit is the power of two that brings its largest block to the top of fp16's range. It
// is held as a biased exponent, and multiplies the token's scores and weights.
#pragma once
#include "ptx.cuh"

constexpr bool IS_MXFP4 = V.kv.latent == E2M1 && V.kv.scale == E8M0;
constexpr bool HAS_UNITS = V.kv.latent == E4M3 && V.kv.block > 0;
constexpr Encoding OPERAND = V.kv.latent == BF16 || IS_MXFP4 ? BF16 : FP16;
// Columns beyond the value's are only ever scored, so in bf16 they can stay bf16.
constexpr Encoding TAIL_OPERAND = V.key_width > VALUE_WIDTH&& V.kv.rope == BF16 ? BF16 : OPERAND;

constexpr int UNIT_OF_ONE = 127;
constexpr int SMALLEST_UNIT = 127 - 70;  // so that weights, which grow as units shrink, fit fp32

DEVICE float power_of_two(int biased_exponent) { return __uint_as_float(biased_exponent << 23); }
DEVICE u32 bf16_power_of_two(int biased_exponent) { return biased_exponent * 0x00800080; }
DEVICE float first_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float second_bf16(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }
DEVICE u32 bf16_to_fp16(u32 pair) { return pack_pair<FP16>(first_bf16(pair), second_bf16(pair)); }
DEVICE int larger_exponent(u32 bf16_pair) {
  return max(bf16_pair >> 7 & 255, bf16_pair >> 23 & 255);
}

// A *quad* is the four lanes that hold one row of a matrix.
template <class T>
DEVICE T quad_max(T x) {
  x = max(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return max(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// The factors that the call gives, some of them in tensors.
struct Scales {
  float on_values = IS_MXFP4 ? 0x1p62f : 1;  // from sums of operands to sums of values
  float on_q = 1;

  DEVICE Scales(const Arguments& args) {
    if (args.q_scale) on_q = *args.q_scale;
    if constexpr (V.kv.latent == E4M3 && !HAS_UNITS) {
      const float* in_tensor = reinterpret_cast<const float*>(args.sources[0].scales);
      on_values = in_tensor ? *in_tensor : args.kv_scale;
    }
  }

  // From products of q and operands to scores in base 2.
  DEVICE float on_scores(const Arguments& args) const {
    return args.sm_scale * 1.4426950408889634f * on_q * on_values;
  }
};

// Asks L2 for those of `Scales` that lie in tensors.
DEVICE void prefetch_scales(const Arguments& args) {
  const bool leads = threadIdx.x % 256 == 0;
  prefetch_line_if(leads && args.q_scale, args.q_scale);
  if constexpr (V.kv.latent == E4M3 && !HAS_UNITS)
    prefetch_line_if(leads && args.sources[0].scales, args.sources[0].scales);
}

// Against fp16 operands, each bf16 row of Q is first scaled so that its largest value is about
// 2^14. It then fits fp16 exactly, down to 2^-31 of that value.
struct QueryNormalizer {
  static constexpr bool NEEDED = V.q != OPERAND;
  u32 largest = 0;
  int exponent = 127 + 14;

  DEVICE void see(u32 pair) { largest = larger_magnitudes(largest, pair); }
  DEVICE void settle() {
    if constexpr (NEEDED) exponent = max(quad_max(larger_exponent(largest)), 15);
  }
  DEVICE float inverse() const { return power_of_two(exponent - 14); }

  template <Encoding TYPE>
  DEVICE u32 apply(u32 pair) const {
    if constexpr (!NEEDED) return pair;
    pair = multiply_pairs<BF16>(pair, bf16_power_of_two(2 * 127 + 14 - exponent));
    return TYPE == FP16 ? bf16_to_fp16(pair) : pair;
  }
};

// Eight e2m1 codes as four pairs of bf16 that are 2^126 too small. Pair p holds codes p and p + 4.
// A code's sign belongs in bit 15 and its other bits in 8 to 6, so the two first move 6 bits apart.
DEVICE void e2m1_to_bf16(u32 codes, u32* pairs) {
  constexpr u32 KEPT = 0x81C081C0;
  const u32 low = select_bits(0x22002200, codes << 6, codes);
  const u32 high = select_bits(0x88008800, codes, codes >> 6);
  pairs[0] = low << 6 & KEPT;
  pairs[1] = low << 2 & KEPT;
  pairs[2] = high << 4 & KEPT;
  pairs[3] = high & KEPT;
}

// Eight e2m1 codes as four pairs of fp16, in order. A table gives each one's high byte.
DEVICE void e2m1_to_fp16(u32 codes, u32* pairs) {
  const u32 magnitudes = codes & 0x77777777;
  UNROLL
  for (int half = 0; half < 2; half++) {
    const u32 signs = permute_bytes(codes << 4, codes, half ? 0x7362 : 0x5140) & 0x80808080;
    const u32 bytes = permute_bytes(0x3E3C3800, 0x46444240, magnitudes >> 16 * half) | signs;
    pairs[2 * half] = permute_bytes(bytes, 0, 0x1404);
    pairs[2 * half + 1] = permute_bytes(bytes, 0, 0x3424);
  }
}

// From the pairs (0, 4), (1, 5), (2, 6), (3, 7) to (0, 1), (2, 3), (4, 5), (6, 7).
DEVICE void put_in_order(u32* pairs) {
  const u32 a = pairs[0], b = pairs[1], c = pairs[2], d = pairs[3];
  pairs[0] = permute_bytes(a, b, 0x5410);
  pairs[1] = permute_bytes(c, d, 0x5410);
  pairs[2] = permute_bytes(a, b, 0x7632);
  pairs[3] = permute_bytes(c, d, 0x7632);
}

// The bits of the scale on a column. `scales` points to the token's first.
template <Format F>
DEVICE u32 load_scale(const u8* scales, u32 column) {
  if constexpr (F.block == 0)
    return 0;
  else if constexpr (F.scale == FP32)
    return reinterpret_cast<const u32*>(scales)[column / F.block];
  else
    return scales[column / F.block];
}

// The smallest unit under which every code of a block with this scale fits fp16.
template <Format F>
DEVICE int unit_for_scale(u32 scale) {
  if constexpr (F.latent != E4M3) return UNIT_OF_ONE;
  return max(int(F.scale == E8M0 ? scale : scale >> 23 & 255) - 6, SMALLEST_UNIT);
}

// The same for a piece of bf16 values.
DEVICE int unit_for_bf16(const u32* pairs) {
  u32 largest = pairs[0];
  UNROLL
  for (int i = 1; i < 8; i++) largest = larger_magnitudes(largest, pairs[i]);
  return larger_exponent(largest) - 14;
}

template <Encoding TYPE>
DEVICE void multiply_piece(u32* pairs, u32 factor) {
  UNROLL
  for (int i = 0; i < 8; i++) pairs[i] = multiply_pairs<TYPE>(pairs[i], factor);
}

// Widens a *piece*, which is 16 columns of one token in encoding FROM, to 8 pairs of type TO.
// MXFP4 comes out in the order of `e2m1_to_bf16`.
template <Format F, Encoding FROM, Encoding TO = OPERAND>
DEVICE void widen_piece(const u32* codes, u32 scale, int unit, u32* pairs) {
  if constexpr (FROM == E4M3) {
    UNROLL
    for (int i = 0; i < 4; i++) e4m3_to_fp16(codes[i], pairs + 2 * i);
    const float relative =
        __uint_as_float(F.scale == E8M0 ? scale << 23 : scale) * power_of_two(254 - unit);
    if constexpr (F.block > 0 && F.scale == E8M0) {
      multiply_piece<FP16>(pairs, pack_pair<FP16>(relative, relative));
    } else if constexpr (F.block >
                         0) {  // the scale in two terms, so that only the product is rounded
      const float leading = __uint_as_float(__float_as_uint(relative) & 0xFFFFE000);
      const u32 high = pack_pair<FP16>(leading, leading);
      const u32 low = pack_pair<FP16>(relative - leading, relative - leading);
      UNROLL
      for (int i = 0; i < 8; i++) {
        pairs[i] = fma_pairs<FP16>(pairs[i], high, multiply_pairs<FP16>(pairs[i], low));
      }
    }
  } else if constexpr (FROM == E2M1 && TO == BF16) {
    UNROLL
    for (int i = 0; i < 2; i++) e2m1_to_bf16(codes[i], pairs + 4 * i);
    // A scale above 2^63, or NaN, overflows here. An infinite key could pass for a masked one, so
    // adding 0 times the factor makes it NaN.
    const u32 factor = multiply_pairs<BF16>(bf16_power_of_two(scale), bf16_power_of_two(127 + 64));
    multiply_piece<BF16>(pairs, fma_pairs<BF16>(factor, 0, factor));
  } else if constexpr (FROM == E2M1) {
    UNROLL
    for (int i = 0; i < 2; i++) e2m1_to_fp16(codes[i], pairs + 4 * i);
    u32 factors[2];
    e4m3_to_fp16(scale * 0x0101, factors);
    multiply_piece<FP16>(pairs, factors[0]);
  } else {
    UNROLL
    for (int i = 0; i < 8; i++) pairs[i] = codes[i];
    if constexpr (F.block > 0) multiply_piece<BF16>(pairs, bf16_power_of_two(254 - unit));
    UNROLL
    for (int i = 0; i < 8 && FROM != TO; i++) pairs[i] = bf16_to_fp16(pairs[i]);
  }
}
