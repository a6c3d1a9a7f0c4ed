// The types and functions of CUDA C++ that the kernels use.
#pragma once
#include <bit>
#include <cmath>
#include <cstring>

#include "threads.h"

#define __device__
#define __global__
#define __shared__ static  // only the combine has any, and its programs run one at a time
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <class A, class B>
auto min(A a, B b) {
  using T = decltype(a + b);
  return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B>
auto max(A a, B b) {
  using T = decltype(a + b);
  return T(b) > T(a) || a != a ? T(b) : T(a);
}

inline float __fadd_rd(float a, float b) {
  const float sum = a + b, from_b = sum - a;
  const float lost = (a - (sum - from_b)) + (b - from_b);
  return lost < 0 ? std::nextafter(sum, -INFINITY) : sum;
}
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __clz(int x) { return std::countl_zero(unsigned(x)); }
inline int __ffs(unsigned x) { return x ? std::countr_zero(x) + 1 : 0; }
inline void __threadfence() {}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

template <class T>
T __shfl_sync(unsigned, T value, int from) {
  struct Lane {
    T given, taken;
    int from;
  } own = {value, value, from & 31};
  emulator::collective("a shuffle", own, [](Lane** lanes) {
    for (int i = 0; i < 32; i++) lanes[i]->taken = lanes[lanes[i]->from]->given;
  });
  return own.taken;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

template <class T, class Fold>
T reduce_warp(T value, Fold fold) {
  emulator::collective("a reduction", value, [&](T** lanes) {
    T result = *lanes[0];
    for (int i = 1; i < 32; i++) result = fold(result, *lanes[i]);
    for (int i = 0; i < 32; i++) *lanes[i] = result;
  });
  return value;
}

inline int __reduce_min_sync(unsigned, int value) { return reduce_warp(value, min<int, int>); }
inline int __reduce_max_sync(unsigned, int value) { return reduce_warp(value, max<int, int>); }
inline int __reduce_add_sync(unsigned, int value) {
  return reduce_warp<unsigned>(value, std::plus());
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  return reduce_warp(unsigned(vote) << threadIdx.x % 32, std::bit_or());
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }

inline void __syncwarp() {
  int nothing;
  emulator::collective("__syncwarp", nothing, [](int**) {});
}

inline void sync_named(unsigned number, unsigned threads) {
  emulator::Barrier& barrier = emulator::current->block->named_barriers[number];
  barrier.expected = threads;
  if (!emulator::arrive(barrier)) emulator::wait_for_change(&barrier.generation);
}

inline void __syncthreads() { sync_named(0, emulator::current->block->threads); }

inline void arrive_named(unsigned number, unsigned threads) {
  emulator::Barrier& barrier = emulator::current->block->named_barriers[number];
  barrier.expected = threads;
  emulator::arrive(barrier);
}
