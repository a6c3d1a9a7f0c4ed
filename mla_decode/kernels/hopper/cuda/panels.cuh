// How a warpgroup's products find their operands in shared memory.
//
// A *panel* is up to 64 rows of 64 operands. Its rows of 128 bytes are swizzled, so that eight
// rows' chunks of the same columns lie in different banks. A *step* is the 16 columns, or 32 bytes,
// that one product sums over.
#pragma once
#include "ptx.cuh"

constexpr int PANEL_BYTES = 64 * 128;

// The offset in a panel of a row's 16-byte chunk.
DEVICE u32 swizzled(u32 row, u32 chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

// For `load_matrices` and `store_matrices`: this lane's offset in a warp's 16 rows of a panel, for
// their first 16 columns. XOR with 32 * n gives the nth.
DEVICE u32 matrix_offset() {
  const u32 thread = fresh_thread_index();
  return swizzled(thread % 128 / 32 * 16 + thread % 16, thread / 16 % 2);
}
