// Merges a row's states across warps and blocks, in a fixed order for bitwise reproducibility.
#pragma once

#include "rowwise/online_softmax.cuh"
#include "rowwise/params.h"

namespace jaxsoftmax {

// Merges the warps' states into the block's state. A barrier must separate two calls.
template <class State>
__device__ State merge_in_block(State state) {
  __shared__ State warp_partials[kMaxThreads / kWarpSize];
  if (threadIdx.x % kWarpSize == 0) warp_partials[threadIdx.x / kWarpSize] = state;
  __syncthreads();
  const int warp_count = blockDim.x / kWarpSize;
  state = warp_partials[threadIdx.x & (warp_count - 1)];
  state.merge_in_warp(warp_count);
  return state;
}

// Merges table[partial * pitch + row] over all partials into merged[row]. `merged` may be `table`.
template <class State>
__device__ void merge_partials(const State* table, int count, int pitch, int row_count,
                               State* merged) {
  // Assigns each row as many lanes as the block size allows.
  const int shift = min(max(__clz(row_count - 1) - __clz(blockDim.x) - 1, 0), 5);
  const int lane_count = 1 << shift, lane = threadIdx.x & (lane_count - 1);
#pragma unroll 1
  for (int first = 0; first < row_count; first += blockDim.x >> shift) {
    const int row = first + (threadIdx.x >> shift);
    State state = State::make_empty();
    const State* const column = table + row;
    const int first_partial = row < row_count ? lane : count;
    // Finding row_max first means that no load waits for an exponential.
    if constexpr (State::Op::kReadsLogits) {
#pragma unroll 2
      for (int partial = first_partial; partial < count; partial += lane_count)
        state.row_max = fmax(state.row_max, column[partial * pitch].row_max);
      state.row_max = state.reduce_max(lane_count);
    }
#pragma unroll 2
    for (int partial = first_partial; partial < count; partial += lane_count)
      state.accumulate_state(column[partial * pitch]);
    state.reduce_sums(lane_count);
    __syncwarp();
    if (row < row_count && lane == 0) merged[row] = state;
  }
}

// Merges the blocks' states through global memory. The launch must be cooperative.
template <class State>
__device__ State merge_in_grid(State state, State* partials, int split_count) {
  const int64_t row = blockIdx.x / split_count;
  if (threadIdx.x == 0) partials[blockIdx.x] = state;
  cg::this_grid().sync();
  state = State::make_empty();
#pragma unroll 1
  for (int i = threadIdx.x; i < split_count; i += blockDim.x) {
    state.merge_state(partials[row * split_count + i]);
  }
  state.merge_in_warp(kWarpSize);
  return merge_in_block(state);
}

// Merges the blocks' states. Requires an earlier ClusterAllReduce::init_barriers().
template <class State>
__device__ State merge_in_cluster(State state, int cluster_size) {
  __shared__ State receive_buffer[kMaxClusterSize];
  ClusterAllReduce<State>::wait_for_init();
  if (threadIdx.x < cluster_size) {
    State& destination = receive_buffer[blockIdx.x % cluster_size];
    if constexpr (State::Op::kReadsLogits)
      ClusterAllReduce<State>::send_word(state.row_max, &destination.row_max, threadIdx.x);
    for (int i = 0; i < State::Op::kSumCount; ++i)
      ClusterAllReduce<State>::send_word(state.sums[i], &destination.sums[i], threadIdx.x);
  }
  ClusterAllReduce<State>::wait_for_states();
  const int sender = threadIdx.x % kMaxClusterSize;
  state = sender < cluster_size ? receive_buffer[sender] : State::make_empty();
  state.merge_in_warp(kMaxClusterSize);
  return state;
}

// Merges the warps' states into the state of the whole row.
template <class State>
__device__ State merge_row_states(State state, const KernelParams& params,
                                  const LaunchConfig& config) {
  state = merge_in_block(state);
  if (config.scope == ReductionScope::kCluster) {
    state = merge_in_cluster(state, config.split_count);
  } else if (config.scope == ReductionScope::kGrid) {
    state = merge_in_grid(state, static_cast<State*>(params.partials), config.split_count);
  }
  return state;
}

}  // namespace jaxsoftmax
