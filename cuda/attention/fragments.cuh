// The layout of a warp's accumulators, which mma.sync and wgmma have in common.
#pragma once

#include "attention/tile_mask.cuh"

namespace jaxsoftmax::attention {

// Each quad of lanes holds every eighth row, and each of its lanes two of every eight columns.
__device__ inline int get_quad() { return get_lane() / 4; }
__device__ inline int get_quad_lane() { return threadIdx.x % 4; }

// Makes the compiler have the value in its register at this point, and not before the preceding
// volatile statement. It emits no instruction.
__device__ inline void fence_register(float& value) { asm volatile("" : "+f"(value)); }
__device__ inline void fence_register(uint32_t& value) { asm volatile("" : "+r"(value)); }

// One thread's part of a kRowCount x kColumnCount matrix, indexed by its own rows and columns.
template <int kRowCount, int kColumnCount>
struct Fragment {
  static constexpr int kRows = kRowCount / 8, kColumns = kColumnCount / 4;
  float values[kRows][kColumns];

  __device__ static int get_matrix_row(int row) { return 8 * row + get_quad(); }
  __device__ static int get_matrix_column(int column) {
    return column / 2 * 8 + column % 2 + 2 * get_quad_lane();
  }

  // Calls visit(value, row, column).
  __device__ void for_each(auto visit) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(values[row][column], row, column);
    }
  }

  __device__ void fence_registers() {
    for_each([](float& value, int, int) { fence_register(value); });
  }
};

__device__ inline float reduce_quad(float value, auto combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

}  // namespace jaxsoftmax::attention
