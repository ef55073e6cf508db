// Communication primitives for reductions within a warp and within a thread block cluster.
#pragma once

#include <cooperative_groups.h>

#include <cuda/ptx>

#include "common/constants.h"

namespace jaxsoftmax {

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

// Butterfly all-reduce within each group of `lane_count` consecutive lanes, over the lanes that are
// `step` apart. Both are powers of two, and the whole warp must call it. cg::reduce fixes the width
// at compile time, which would need one kernel per width.
template <class Value, class Combine>
__device__ Value reduce_in_warp(Value value, int lane_count, Combine combine, int step = 1) {
  const auto warp = cg::tiled_partition<kWarpSize>(cg::this_thread_block());
#pragma unroll
  for (int distance = step; distance < kWarpSize; distance *= 2) {
    if (distance >= lane_count) break;
    value = combine(value, warp.shfl_xor(value, distance));
  }
  return value;
}

// Transport for an all-reduce over distributed shared memory. In each of one or two rounds, a block
// writes to the other blocks' receive buffers with st.async, and waits on an mbarrier until its own
// is full. The memory fence of cluster.sync() would cost about 5% of the bandwidth.
template <class State>
class ClusterAllReduce {
 public:
#if __CUDA_ARCH__ >= 900
  // Call it early: wait_for_init() blocks until every block of the cluster has called it.
  template <size_t kRoundCount>
  __device__ static void init_barriers(const int (&expected_states)[kRoundCount]) {
    if (threadIdx.x == 0) {
      for (int round = 0; round < kRoundCount; ++round) ptx::mbarrier_init(get_barrier(round), 1);
    }
    // mbarrier_init compiles to a warp-wide instruction, which racecheck attributes to all lanes.
    __syncwarp();
    if (threadIdx.x == 0) {
      for (int round = 0; round < kRoundCount; ++round) {
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                       get_barrier(round), expected_states[round] * sizeof(State));
      }
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  }

  __device__ static void wait_for_init() { ptx::barrier_cluster_wait(); }

  // `address` is an address in this block's shared memory, mapped to block `receiver`.
  template <class Word>
  __device__ static void send_word(const Word& word, Word* address, int receiver, int round = 0) {
    using Cluster = cg::cluster_group;
    ptx::st_async(reinterpret_cast<cuda::std::remove_extent_t<Word>*>(
                      Cluster::map_shared_rank(address, receiver)),
                  word, Cluster::map_shared_rank(get_barrier(round), receiver));
  }

  __device__ static void wait_for_states(int round = 0) {
    uint64_t* const barrier = get_barrier(round);
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier, 0)) {
    }
  }

 private:
  __device__ static uint64_t* get_barrier(int round) {
    __shared__ uint64_t barriers[2];
    return barriers + round;
  }
#else
  // Code built for an architecture without clusters never runs with ReductionScope::kCluster.
  __device__ static void init_barriers(const int (&)[2]) { __trap(); }
  __device__ static void wait_for_init() { __trap(); }
  __device__ static void send_word(const auto&, auto*, int, int = 0) {}
  __device__ static void wait_for_states(int = 0) {}
#endif
};

}  // namespace jaxsoftmax
