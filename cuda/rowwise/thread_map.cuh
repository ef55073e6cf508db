// Maps threads to rows in the register and stream kernels. threadIdx.x is a mixed-radix index;
// innermost first: adjacent_row_count rows, threads_per_row threads, and the remaining rows.
#pragma once

#include "rowwise/online_softmax.cuh"
#include "rowwise/params.h"

namespace jaxsoftmax {

enum class ReduceMode { kReduce, kAllReduce };

struct ThreadMap {
  int row;  // 0 if !has_row; such threads must still call merge_state().
  bool has_row;
  int thread_in_row;

  __device__ ThreadMap(const KernelParams& params, const LaunchConfig& config, uint32_t block) {
    const int thread_index = threadIdx.x >> (__ffs(config.adjacent_row_count) - 1);
    thread_in_row = thread_index & (config.threads_per_row - 1);
    const uint32_t row_index =
        block * config.rows_per_block +
        (thread_index >> (__ffs(config.threads_per_row) - 1)) * config.adjacent_row_count +
        (threadIdx.x & (config.adjacent_row_count - 1));
    has_row = row_index < params.row_count;
    row = has_row ? row_index : 0;
  }

  template <class State>
  static size_t get_shared_bytes(const LaunchConfig& config) {
    return spans_warps(config) ? config.thread_count * sizeof(State) : 0;
  }

  // Only thread_in_row 0 gets the row's state with kReduce. The whole block must call it, once.
  template <ReduceMode kMode = ReduceMode::kAllReduce, class State>
  __device__ static State merge_state(State state, const LaunchConfig& config) {
    if (config.threads_per_row == 1) return state;
    const int group_size = config.threads_per_row * config.adjacent_row_count;
    state.merge_in_warp(group_size, config.adjacent_row_count);
    if (!spans_warps(config)) return state;

    extern __shared__ __align__(kVectorBytes) char states[];
    State* const table = reinterpret_cast<State*>(states);
    table[threadIdx.x] = state;
    __syncthreads();
    // Within each warp, the row's threads divide the warp partials among themselves.
    const int pitch = max(config.adjacent_row_count, kWarpSize), offset = threadIdx.x & (pitch - 1);
    if (kMode == ReduceMode::kReduce && (threadIdx.x & (group_size - 1)) >= pitch) return state;
    const int adjacent_bits = __ffs(config.adjacent_row_count) - 1;
    state = State::make_empty();
#pragma unroll 1
    for (int i = (offset >> adjacent_bits) * pitch; i < group_size;
         i += (pitch >> adjacent_bits) * pitch) {
      state.merge_state(table[(threadIdx.x & -group_size) + i + offset]);
    }
    state.merge_in_warp(kWarpSize, config.adjacent_row_count);
    return state;
  }

 private:
  __host__ __device__ static bool spans_warps(const LaunchConfig& config) {
    return config.threads_per_row > 1 &&
           config.threads_per_row * config.adjacent_row_count > kWarpSize;
  }
};

}  // namespace jaxsoftmax
