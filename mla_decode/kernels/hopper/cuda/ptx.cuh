// The instructions that CUDA C++ has no words for. Nothing else in these kernels is assembly.
// Shared memory is named by 32-bit addresses.
#pragma once
#include "arguments.cuh"
#include "sanitizer.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = 0xFFFFFFFF;

// Shared memory

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
DEVICE T& shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// All of the program's shared memory. It begins behind the kilobyte that CUDA reserves, and
// spelling that out turns most addresses into constants.
template <class T>
DEVICE T& dynamic_shared() {
  constexpr u32 BASE = 1024;
  static_assert(sizeof(T) <= 227 * 1024, "a program can have no more");
  extern __shared__ __align__(1024) u8 shared_memory[];
  if (shared_address(shared_memory) != BASE) __trap();
  return shared<T>(BASE);
}

// Hints to the compiler

// The same value, but the compiler can neither hoist what follows from it nor take it apart.
DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE const u8* opaque(const u8* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// `threadIdx.x`, read afresh. What follows from it then holds no registers outside its own block.
DEVICE u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// All of a warp's lanes hold this value, so what follows from it can use uniform registers.
DEVICE int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Keep this value in a register. ptxas would otherwise work it out again in every turn of a loop.
DEVICE u32 keep(u32 value) { return __shfl_sync(ALL_LANES, value, threadIdx.x); }

// A use of the value that changes nothing, but that the compiler cannot drop.
DEVICE void wait_for_value(u32 value) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x9E3779B9; @p nanosleep.u32 0; }" ::"r"(value));
}

// Give each thread of this warpgroup more or fewer registers than it started with.
template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers

// A launch may begin while the stream's last kernel still runs. Until this returns, it must read
// nothing that that kernel might yet write, and must write nothing.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The stream's next kernel may begin in that way once a thread of every program has called this.
DEVICE void let_next_kernel_begin() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Barrier 0 is that of __syncthreads.
DEVICE void sync_named(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void arrive_named(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// As `sync_named`, and returns whether any of the threads votes yes.
DEVICE bool any_at_barrier(u32 barrier, u32 threads, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(u32(vote))
      : "memory");
  return __any_sync(ALL_LANES, any);  // by which ptxas knows that the lanes agree
}

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Before bulk copies may use the barriers that this thread has set up.
DEVICE void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void mbarrier_arrive_if(bool arrives, u32 barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared.b64 _, [%1]; }" ::"r"(
          u32(arrives)),
      "r"(barrier)
      : "memory");
}

// The barrier's phase will not end until bulk copies have brought this many more bytes.
DEVICE void mbarrier_expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra WAIT; }" ::
          "r"(barrier),
      "r"(phase)
      : "memory");
}

// The driver gives a cooperative launch a word for grid barriers. By CUDA's convention the arrivals
// of one barrier add up to 2^31, so its top bit flips at the last one and nothing has to be reset.
DEVICE u32* grid_barrier_word() {
  u32* workspace;
  asm("{ .reg .b32 low, high; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2;"
      "mov.b64 %0, {low, high}; }"
      : "=l"(workspace));
  return workspace + 1;
}

DEVICE u32 load_relaxed(const u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void wait_for_top_bit_to_change(const u32* word, u32 before) {
  u32 now;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(word) : "memory");
  } while (int(now ^ before) >= 0);
}

DEVICE void add_release(u32* word, u32 amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(word), "r"(amount) : "memory");
}

// Asynchronous copies from global to shared memory

DEVICE u64 eviction_policy(Eviction eviction) {
  u64 normal, first, last;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(last));
  return eviction == EVICT_FIRST ? first : eviction == EVICT_LAST ? last : normal;
}

// The same address. ptxas must not form a copy's target from a register and a uniform register,
// because beside an eviction policy it encodes that as an illegal instruction.
DEVICE u32 copy_target(u32 address) {
  asm("and.b32 %0, %0, 0x0FFFFFFF;" : "+r"(address));
  return address;
}

// The address, the target and the size must be multiples of 16.
DEVICE void copy_bulk(u32 target, const void* source, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Copies 16 bytes; or, unless `present`, reads nothing and writes zeros. It is fast only if every
// eight lanes take one line of 128 bytes to one row of 128.
DEVICE void copy_16_if(bool wanted, u32 target, const void* source, bool present, u64 policy) {
  asm volatile(
      "{ .reg .pred p, skip; setp.ne.u32 p, %0, 0; setp.eq.u32 skip, %3, 0;"
      "@p cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, skip, %4; }" ::"r"(u32(wanted)),
      "r"(target), "l"(source), "r"(u32(present)), "l"(policy)
      : "memory");
}

// Writes 4 bytes: the first `read` of them from the source, and then zeros.
DEVICE void copy_4_if(bool wanted, u32 target, const void* source, u32 read) {
  if (SANITIZER == MEMCHECK && wanted && read % 4) {  // it would count all four as read
    for (u32 i = 0; i < 4; i++)
      shared<u8>(target + i) = i < read ? static_cast<const u8*>(source)[i] : 0;
    return;
  }
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4, %3; }" ::
          "r"(u32(wanted)),
      "r"(target), "l"(source), "r"(read)
      : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// This thread arrives once all the copies that it has begun are complete.
DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Prefetches go to L2. One of an unmapped address does no harm, but takes 100 microseconds.
DEVICE void prefetch_line_if(bool wanted, const void* address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(u32(wanted)),
      "l"(address));
}

// Both the address and the size must be multiples of 16.
DEVICE void prefetch_bytes(const void* address, u32 bytes, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(address),
               "r"(bytes), "l"(policy));
}

DEVICE void store_16_if(bool wanted, const void* target, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          u32(wanted)),
      "l"(target), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

// Arithmetic. A *pair* is two 16-bit numbers in a register, the first in its low half.

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Byte i of the result is the byte of (low, high) that nibble i of `selector` names.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The bits of `ones` where `mask` is set, and those of `zeros` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(ones) : "r"(zeros), "r"(mask));
  return ones;
}

template <Encoding TYPE>
DEVICE u32 pack_pair(float first, float second) {
  u32 pair;
  if constexpr (TYPE == FP16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <Encoding TYPE>
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (TYPE == FP16) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <Encoding TYPE>
DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (TYPE == FP16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// For each half, the bf16 of greater magnitude. Its sign means nothing.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four e4m3 codes as two pairs of fp16.
DEVICE void e4m3_to_fp16(u32 codes, u32* pairs) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(codes));
}

// A warp's matrices. Of an 8 x 8 matrix, lane l holds columns 2 (l % 4) and the next in row l / 4.

// d += a b, where d is 16 x 8, `a` is 16 x 16, and b's columns are the rows of b0 and b1.
template <Encoding TYPE>
DEVICE void mma(float* d, const u32* a, u32 b0, u32 b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (TYPE == FP16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 row, u32* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

DEVICE void store_matrices(u32 row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

DEVICE void store_matrices_transposed(u32 row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// A warpgroup's products. Each sums over 16 columns, and reads shared memory as panels.cuh says.

// Between ordinary accesses to shared memory and a product's.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For the operand that begins `offset` bytes into the panel at `address`.
DEVICE u64 panel_descriptor(u32 address, u32 offset) {
  constexpr u32 NEXT_PANEL = 8192 / 16, NEXT_8_ROWS = 1024 / 16, SWIZZLE_128 = 1;
  const u32 low = address / 16 + (NEXT_PANEL << 16);
  // Added to the low word instead, each offset would get a register of its own outside the loop.
  return (low | u64(NEXT_8_ROWS | SWIZZLE_128 << 30) << 32) + offset / 16;
}

// Keeps the compiler from moving any use of `d` past this point.
template <int COUNT>
DEVICE void pin_registers(float (&d)[COUNT]) {
  UNROLL
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int GROUPS_LEFT>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(GROUPS_LEFT) : "memory");
}

// clang-format off
#define D8(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3]), \
                  as(d[i + 4]), as(d[i + 5]), as(d[i + 6]), as(d[i + 7])
#define D32(as, i) D8(as, i), D8(as, i + 8), D8(as, i + 16), D8(as, i + 24)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, " \
               "%" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define LIST8 "{%0, %1, %2, %3, %4, %5, %6, %7}"
#define LIST32 "{" TEN() TEN(1) TEN(2) "%30, %31}"
#define LIST128 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) \
                TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}"
#define WGMMA(shape, ...)                                                                 \
  if constexpr (TYPE == FP16) {                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape "k16.f32.f16.f16 " __VA_ARGS__);   \
  } else {                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned." shape "k16.f32.bf16.bf16 " __VA_ARGS__); \
  }

// d = a b^T, for a 64 x 64 d, with `a` in registers.
template <Encoding TYPE>
DEVICE void wgmma_start(float (&d)[32], const u32* a, u64 b) {
  WGMMA("m64n64", LIST32 ", {%32, %33, %34, %35}, %36, 0, 1, 1, 0;"
        : D32("=f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// d += a b^T, with `a` in registers.
template <Encoding TYPE>
DEVICE void wgmma_add(float (&d)[32], const u32* a, u64 b) {
  WGMMA("m64n64", LIST32 ", {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
        : D32("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// d += a b^T, with `a` in shared memory.
template <Encoding TYPE>
DEVICE void wgmma_add(float (&d)[32], u64 a, u64 b) {
  WGMMA("m64n64", LIST32 ", %32, %33, 1, 1, 1, 0, 0;" : D32("+f", 0) : "l"(a), "l"(b))
}

// d += a b, for a 64 x 256 d. The columns of b span four panels.
template <Encoding TYPE>
DEVICE void wgmma_add_wide(float (&d)[128], u64 a, u64 b) {
  WGMMA("m64n256", LIST128 ", %128, %129, 1, 1, 1, 0, 1;"
        : D32("+f", 0), D32("+f", 32), D32("+f", 64), D32("+f", 96) : "l"(a), "l"(b))
}

// d = a b^T, for a 64 x 16 d, with `a` in registers.
template <Encoding TYPE>
DEVICE void wgmma_start_narrow(float* d, const u32* a, u64 b) {
  WGMMA("m64n16", LIST8 ", {%8, %9, %10, %11}, %12, 0, 1, 1, 0;"
        : D8("=f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// d += a b^T, with `a` in registers.
template <Encoding TYPE>
DEVICE void wgmma_add_narrow(float* d, const u32* a, u64 b) {
  WGMMA("m64n16", LIST8 ", {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
        : D8("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// d += a^T b^T, with `a` as 16 rows of a panel.
template <Encoding TYPE>
DEVICE void wgmma_add_narrow(float* d, u64 a, u64 b) {
  WGMMA("m64n16", LIST8 ", %8, %9, 1, 1, 1, 1, 0;" : D8("+f", 0) : "l"(a), "l"(b))
}
// clang-format on
