// Merges the states of a tile's rows across threads and blocks, in a fixed order.
#pragma once

#include "rowwise/reduce.cuh"
#include "softmax/strided/params.h"

namespace jaxsoftmax {

// The rows that a block merges for all blocks: reduce-scatter, then all-gather. If every block
// merged all of many rows, the states would cause more traffic than the data.
struct RowRange {
  int first;
  int row_count;

  __device__ RowRange(const StridedTile& tile, int split_index)
      : first(tile.rows_per_reducer < tile.reduced_row_count
                  ? min(split_index * tile.rows_per_reducer, tile.reduced_row_count)
                  : 0),
        row_count(min(tile.rows_per_reducer, tile.reduced_row_count - first)) {}
};

template <class State>
__device__ void init_cluster_barriers(const LaunchConfig& config, const StridedTile& tile,
                                      int split_index) {
  const int row_count = RowRange(tile, split_index).row_count;
  ClusterAllReduce<State>::init_barriers(
      {config.split_count * row_count, tile.reduced_row_count - row_count});
}

// Sends whole vectors, because a message of any size costs the receiver's mbarrier the same.
template <class State>
__device__ void send_states(const State* from, int count, State* to, int receiver, int round,
                            int lane, int lane_count) {
  using Message = Vector<uint32_t, 4>;
#pragma unroll 1
  for (int i = lane; i < count * sizeof(State) / sizeof(Message); i += lane_count) {
    ClusterAllReduce<State>::send_word(reinterpret_cast<const Message*>(from)[i].values,
                                       &reinterpret_cast<Message*>(to)[i].values, receiver, round);
  }
}

template <class State>
__device__ void merge_tile_in_cluster(const StridedTile& tile, int split_count, int split_index,
                                      State* states, State* receive_buffer) {
  constexpr int kLaneCount = 8;
  const int lane = threadIdx.x % kLaneCount;
  const RowRange own(tile, split_index);
  ClusterAllReduce<State>::wait_for_init();
#pragma unroll 1
  for (int peer = threadIdx.x / kLaneCount; peer < split_count; peer += blockDim.x / kLaneCount) {
    const RowRange range(tile, peer);
    send_states(states + range.first, range.row_count,
                receive_buffer + split_index * tile.rows_per_reducer, peer, 0, lane, kLaneCount);
  }
  __syncthreads();
  ClusterAllReduce<State>::wait_for_states(0);
  merge_partials(receive_buffer, split_count, tile.rows_per_reducer, own.row_count,
                 states + own.first);
  __syncthreads();
  if (tile.rows_per_reducer == tile.reduced_row_count) return;
#pragma unroll 1
  for (int peer = threadIdx.x / kLaneCount; peer < split_count; peer += blockDim.x / kLaneCount) {
    if (peer != split_index)
      send_states(states + own.first, own.row_count, states + own.first, peer, 1, lane, kLaneCount);
  }
  ClusterAllReduce<State>::wait_for_states(1);
}

// The launch must be cooperative. `partials` is [split_count, reduced_row_count].
template <class State>
__device__ void merge_tile_in_grid(const StridedTile& tile, int split_count, int split_index,
                                   State* states, State* partials) {
  const int row_count = tile.reduced_row_count;
#pragma unroll 1
  for (int row = threadIdx.x; row < row_count; row += blockDim.x)
    partials[split_index * row_count + row] = states[row];
  cg::this_grid().sync();
  const RowRange own(tile, split_index);
  if (own.first > 0 || split_index == 0)
    merge_partials(partials + own.first, split_count, row_count, own.row_count,
                   partials + own.first);
  cg::this_grid().sync();
#pragma unroll 1
  for (int row = threadIdx.x; row < row_count; row += blockDim.x) states[row] = partials[row];
  __syncthreads();
}

// Merges `table`, which is [threads_per_row, reduced_row_count], over threads and blocks into its
// first row. A cluster needs init_cluster_barriers() first, and a receive buffer after `table`.
template <class State>
__device__ void merge_tile_states(const KernelParams& params, const LaunchConfig& config,
                                  const StridedTile& tile, int split_index, State* table) {
  const int row_count = tile.reduced_row_count, split_count = config.split_count;
  __syncthreads();
  merge_partials(table, config.threads_per_row, row_count, row_count, table);
  __syncthreads();
  if (config.scope == ReductionScope::kCluster) {
    merge_tile_in_cluster(tile, split_count, split_index, table,
                          table + config.threads_per_row * row_count);
  } else if (config.scope == ReductionScope::kGrid) {
    merge_tile_in_grid(
        tile, split_count, split_index, table,
        static_cast<State*>(params.partials) + (blockIdx.x - split_index) * row_count);
  }
}

}  // namespace jaxsoftmax
