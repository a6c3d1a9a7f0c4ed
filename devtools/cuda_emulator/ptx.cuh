// Takes the place of the kernels' ptx.cuh, with each instruction as PTX's manual describes it.
#pragma once
#include <algorithm>
#include <array>
#include <utility>

#include "builtins.h"

#include "arguments.cuh"
#include "sanitizer.cuh"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL

constexpr u32 ALL_LANES = 0xFFFFFFFF;

// The call's tensors, each as its first address and the one past its last.
inline std::vector<std::array<const u8*, 2>> global_memory;

inline void check_inside(const void* address, u32 bytes) {
  const u8* from = static_cast<const u8*>(address);
  for (auto [start, stop] : global_memory) {
    if (start <= from && from + bytes <= stop) return;
  }
  emulator::fail("an address outside the call's tensors");
}

inline u32 shared_address(const void* pointer) {
  return static_cast<const u8*>(pointer) - emulator::current->block->shared.data();
}

template <class T>
T& shared(u32 address) {
  auto& memory = emulator::current->block->shared;
  if (address < emulator::SHARED_BASE || address + sizeof(T) > memory.size() ||
      address % alignof(T)) {
    emulator::fail("a bad address in shared memory");
  }
  return *reinterpret_cast<T*>(&memory[address]);
}

template <class T>
T& dynamic_shared() {
  return shared<T>(emulator::SHARED_BASE);
}

// Hints, which change no result

template <class T>
T opaque(T value) {
  return value;
}
inline u32 fresh_thread_index() { return threadIdx.x; }
inline u32 keep(u32 value) { return __shfl_sync(ALL_LANES, value, threadIdx.x); }
inline int warp_uniform(int value) {
  if (__shfl_sync(ALL_LANES, value, 0) != value) emulator::fail("a value is not uniform");
  return value;
}
template <int>
void grow_registers() {}
template <int>
void shrink_registers() {}
inline void wait_for_value(u32) {}
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_begin() {}
inline void publish_mbarriers() {}
inline void fence_async_proxy() {}
inline u64 eviction_policy(Eviction) { return 0; }
inline u32 copy_target(u32 address) { return address; }
inline void prefetch_line_if(bool wanted, const void* address) {
  if (wanted) check_inside(address, 1);
}
inline void prefetch_bytes(const void* address, u32 bytes, u64) {
  if ((u64(address) | bytes) % 16) emulator::fail("a misaligned prefetch");
  check_inside(address, bytes);
}
template <class T>
void pin_registers(T&) {}

// Barriers

inline bool any_at_barrier(u32 number, u32 threads, bool vote) {
  emulator::Barrier& barrier = emulator::current->block->named_barriers[number];
  barrier.votes |= vote;
  if (barrier.arrived + 1 == threads) barrier.last_votes = std::exchange(barrier.votes, false);
  sync_named(number, threads);
  return barrier.last_votes;
}

inline emulator::Barrier& mbarrier_at(u32 address) {
  return emulator::current->block->mbarriers[address];
}
inline void mbarrier_init(u32 barrier, u32 arrivals) {
  mbarrier_at(barrier) = {0, int(arrivals), 0};
}
inline void mbarrier_arrive_if(bool arrives, u32 barrier) {
  if (arrives) emulator::arrive(mbarrier_at(barrier));
}
inline void mbarrier_expect_bytes(u32 barrier, u32 bytes) {
  mbarrier_at(barrier).awaited_bytes += bytes;
}
inline void mbarrier_wait(u32 barrier, u32 phase) {
  while (mbarrier_at(barrier).generation % 2 == phase)
    emulator::wait_for_change(&mbarrier_at(barrier).generation);
}

inline u32* grid_barrier_word() {
  static u32 word;
  return &word;
}
inline u32 load_relaxed(const u32* word) { return *word; }
inline void add_release(u32* word, u32 amount) { *word += amount; }
inline void wait_for_top_bit_to_change(const u32* word, u32 before) {
  while (int(*word ^ before) >= 0) emulator::wait_for_change(word);
}

// Copies. From its start to its completion, a copy's target holds NaN.

inline void begin_copy(u32 target, const void* source, u32 bytes, u32 read, u32 alignment) {
  if (read) check_inside(source, read);
  if (target % alignment || (read && u64(source) % alignment)) emulator::fail("a misaligned copy");
  u8* to = &shared<u8>(target + bytes - 1) - (bytes - 1);
  std::memset(to, 0xFF, bytes);
  emulator::current->copies.work.push_back([=] {
    std::memset(to, 0, bytes);
    if (read) std::memcpy(to, source, read);
  });
}

// Has the scheduler complete this thread's copies some time, and then call `signal`.
inline void after_copies(std::function<void()> signal) {
  emulator::Pending& copies = emulator::current->copies;
  copies.work.push_back(signal);
  emulator::current->awaited_copies = copies.done + copies.work.size();
}

inline void copy_bulk(u32 target, const void* source, u32 bytes, u32 barrier, u64) {
  begin_copy(target, source, bytes, bytes, 16);
  after_copies([=] {
    mbarrier_at(barrier).awaited_bytes -= bytes;
    emulator::arrive(mbarrier_at(barrier), 0);
  });
}
inline void copy_16_if(bool wanted, u32 target, const void* source, bool present, u64) {
  if (wanted) begin_copy(target, source, 16, present ? 16 : 0, 16);
}
inline void copy_4_if(bool wanted, u32 target, const void* source, u32 read) {
  if (wanted) begin_copy(target, source, 4, read, 4);
}
inline void wait_for_copies() {
  emulator::current->copies.commit();
  emulator::current->copies.wait(0);
}
inline void mbarrier_arrive_after_copies(u32 barrier) {
  after_copies([=] { mbarrier_arrive_if(true, barrier); });
}

inline void store_16_if(bool wanted, const void* target, uint4 value) {
  if (wanted) *static_cast<uint4*>(const_cast<void*>(target)) = value;
}

// Arithmetic

inline float flush_to_zero(float x) { return std::fabs(x) < 0x1p-126f ? 0 * x : x; }
inline float fast_exp2(float x) { return flush_to_zero(std::exp2(x)); }
inline float fast_log2(float x) { return std::log2(flush_to_zero(x)); }
inline float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u8 byte = (u64(high) << 32 | low) >> 8 * (selector & 7);
    result |= (selector & 8 ? byte / 128 * 255u : byte) << 8 * i;
  }
  return result;
}

template <Encoding TYPE>
float to_float(u16 bits) {
  if constexpr (TYPE == BF16) return __uint_as_float(u32(bits) << 16);
  const float magnitude = (bits & 0x7C00) == 0x7C00
                              ? (bits & 0x3FF ? NAN : INFINITY)
                              : __uint_as_float((bits & 0x7FFF) << 13) * 0x1p112f;
  return bits >> 15 ? -magnitude : magnitude;
}

template <Encoding TYPE>
u32 from_float(float x) {
  if (x != x) return 0x7FFF;
  if constexpr (TYPE == FP16) return std::bit_cast<u16>(_Float16(x));
  const u32 bits = std::bit_cast<u32>(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <Encoding TYPE>
u32 pack_pair(float first, float second) {
  return from_float<TYPE>(first) | from_float<TYPE>(second) << 16;
}

template <Encoding TYPE>
u32 multiply_pairs(u32 a, u32 b) {
  return pack_pair<TYPE>(to_float<TYPE>(a) * to_float<TYPE>(b),
                         to_float<TYPE>(a >> 16) * to_float<TYPE>(b >> 16));
}

template <Encoding TYPE>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return std::fma(to_float<TYPE>(a >> shift), to_float<TYPE>(b >> shift),
                    to_float<TYPE>(c >> shift));
  };
  return pack_pair<TYPE>(half(0), half(16));
}

inline u32 larger_magnitudes(u32 a, u32 b) {
  const auto larger = [](u16 a, u16 b) {
    return max(std::fabs(to_float<BF16>(a)), std::fabs(to_float<BF16>(b)));
  };
  return pack_pair<BF16>(larger(a, b), larger(a >> 16, b >> 16)) ^ ((a ^ b) & 0x80008000);
}

inline void e4m3_to_fp16(u32 codes, u32* pairs) {
  float x[4];
  for (int i = 0; i < 4; i++, codes >>= 8) {
    x[i] =
        (codes & 127) == 127 ? NAN : 256 * to_float<FP16>((codes & 128) << 8 | (codes & 127) << 7);
  }
  for (int i = 0; i < 2; i++) pairs[i] = pack_pair<FP16>(x[2 * i], x[2 * i + 1]);
}

// A warp's matrices

// Of the 16 x 16 left operand that `registers_of(lane)` hold.
template <Encoding TYPE, class Registers>
void unpack_left_operand(float (&left)[16][16], Registers registers_of) {
  for (int row = 0; row < 16; row++) {
    for (int k = 0; k < 16; k++) {
      left[row][k] =
          to_float<TYPE>(registers_of(row % 8 * 4 + k % 8 / 2)[k / 8 * 2 + row / 8] >> k % 2 * 16);
    }
  }
}

// Adds `left` times column `column` of the right operand to the accumulators that `sums_of(lane)`
// hold.
template <class Sums>
void add_column(const float (&left)[16][16], const float (&right)[16], int column, bool adds,
                Sums sums_of) {
  for (int row = 0; row < 16; row++) {
    float& sum = sums_of(row % 8 * 4 + column % 8 / 2)[column / 8 * 4 + row / 8 * 2 + column % 2];
    double total = adds ? sum : 0;
    for (int k = 0; k < 16; k++) total += double(left[row][k]) * right[k];
    sum = total;
  }
}

template <Encoding TYPE>
void mma(float* d, const u32* a, u32 b0, u32 b1) {
  struct Lane {
    float* d;
    const u32* a;
    u32 b[2];
  } own = {d, a, {b0, b1}};
  emulator::collective("mma", own, [](Lane** lanes) {
    float left[16][16], right[16];
    unpack_left_operand<TYPE>(left, [&](int lane) { return lanes[lane]->a; });
    for (int column = 0; column < 8; column++) {
      for (int k = 0; k < 16; k++)
        right[k] = to_float<TYPE>(lanes[4 * column + k % 8 / 2]->b[k / 8] >> k % 2 * 16);
      add_column(left, right, column, true, [&](int lane) { return lanes[lane]->d; });
    }
  });
}

inline u32 transpose_matrix(u32 pair) {
  emulator::collective("movmatrix", pair, [](u32** lanes) {
    u16 matrix[8][8];
    for (int i = 0; i < 64; i++) matrix[i % 8][i / 8] = *lanes[i / 2] >> i % 2 * 16;
    for (int lane = 0; lane < 32; lane++)
      std::memcpy(lanes[lane], &matrix[lane / 4][lane % 4 * 2], 4);
  });
  return pair;
}

// Calls `move` with each register of the four matrices, and its place in shared memory.
template <class Pair, class Move>
void move_matrices(u32 row, Pair* pairs, Move move) {
  std::pair own = {row, pairs};
  emulator::collective("ldmatrix or stmatrix", own, [&](decltype(own)** lanes) {
    for (int i = 0; i < 128; i++) {
      move(lanes[i % 32]->second[i / 32], (&shared<uint4>(lanes[i / 4]->first).x)[i % 4]);
    }
  });
}

inline void load_matrices(u32 row, u32* pairs) {
  move_matrices(row, pairs, [](u32& pair, u32& stored) { pair = stored; });
}
inline void store_matrices(u32 row, const u32* pairs) {
  move_matrices(row, pairs, [](const u32& pair, u32& stored) { stored = pair; });
}

inline void store_matrices_transposed(u32 row, const u32* pairs) {
  u32 transposed[4];
  for (int i = 0; i < 4; i++) transposed[i] = transpose_matrix(pairs[i]);
  store_matrices(row, transposed);
}

// A warpgroup's products. Each warp reads its operands only when it waits for them.

inline u64 panel_descriptor(u32 address, u32 offset) { return address + offset; }

// Value `column` of row `row`, counted from the descriptor's address. The swizzle is of address
// bits.
template <Encoding TYPE>
float panel_value(u64 descriptor, int row, int column) {
  const u32 address = descriptor + column / 64 * 8192 + row * 128 + column % 64 * 2;
  return to_float<TYPE>(shared<u16>(address ^ (address >> 7 & 7) << 4));
}

template <Encoding TYPE>
void begin_product(float* d, int columns, bool adds, const u32* a_registers, u64 a, u64 b) {
  struct Lane {
    float* d;
    const u32* a;
  } own = {d, a_registers};
  const int first_row = threadIdx.x % 128 / 32 * 16;
  emulator::Pending& products = (emulator::current - threadIdx.x % 32)->products;
  emulator::collective("wgmma", own, [&](Lane** arrived) {
    std::array<Lane, 32> lanes;
    for (int i = 0; i < 32; i++) lanes[i] = *arrived[i];
    products.work.push_back([=] {
      float left[16][16], right[16];
      if (a_registers) {
        unpack_left_operand<TYPE>(left, [&](int lane) { return lanes[lane].a; });
      } else {
        for (int i = 0; i < 256; i++) {  // only the narrow product transposes `a`
          const int row = first_row + i / 16, k = i % 16;
          left[i / 16][k] =
              columns == 16 ? panel_value<TYPE>(a, k, row) : panel_value<TYPE>(a, row, k);
        }
      }
      for (int column = 0; column < columns; column++) {
        for (int k = 0; k < 16; k++) {
          right[k] =
              columns <= 64 ? panel_value<TYPE>(b, column, k) : panel_value<TYPE>(b, k, column);
        }
        add_column(left, right, column, adds, [&](int lane) { return lanes[lane].d; });
      }
    });
  });
}

// A warp's products are kept with its first lane.
template <class Action>
void with_products(const char* name, Action action) {
  emulator::Pending& products = (emulator::current - threadIdx.x % 32)->products;
  emulator::collective(name, products, [&](auto) { action(products); });
}

inline void wgmma_begin() {}
inline void wgmma_commit() {
  with_products("wgmma's commit", [](emulator::Pending& products) { products.commit(); });
}
template <int GROUPS_LEFT>
void wgmma_wait() {
  with_products("wgmma's wait", [](emulator::Pending& products) { products.wait(GROUPS_LEFT); });
}
template <Encoding TYPE>
void wgmma_start(float (&d)[32], const u32* a, u64 b) {
  begin_product<TYPE>(d, 64, false, a, 0, b);
}
template <Encoding TYPE>
void wgmma_add(float (&d)[32], const u32* a, u64 b) {
  begin_product<TYPE>(d, 64, true, a, 0, b);
}
template <Encoding TYPE>
void wgmma_add(float (&d)[32], u64 a, u64 b) {
  begin_product<TYPE>(d, 64, true, nullptr, a, b);
}
template <Encoding TYPE>
void wgmma_add_wide(float (&d)[128], u64 a, u64 b) {
  begin_product<TYPE>(d, 256, true, nullptr, a, b);
}
template <Encoding TYPE>
void wgmma_start_narrow(float* d, const u32* a, u64 b) {
  begin_product<TYPE>(d, 16, false, a, 0, b);
}
template <Encoding TYPE>
void wgmma_add_narrow(float* d, const u32* a, u64 b) {
  begin_product<TYPE>(d, 16, true, a, 0, b);
}
template <Encoding TYPE>
void wgmma_add_narrow(float* d, u64 a, u64 b) {
  begin_product<TYPE>(d, 16, true, nullptr, a, b);
}
