// A ring of stages that TMA fills with the streamed tiles.
//
// One thread starts the copy of the next tile before it computes the current one. Each stage has
// an mbarrier that the copy completes ("full"), and one at which every warp arrives when it has
// finished with the stage ("empty"). So the warpgroups of a block need not run in lockstep.
#pragma once

#include <cuda/ptx>

#include "attention/sm90/instructions.cuh"
#include "attention/sm90/tensor_map.h"
#include "attention/tile_schedule.cuh"

namespace jaxsoftmax::attention {

// Has the interface of AsyncCopyPipeline.
template <class Traits>
class TmaPipeline {
  using Shared = Traits::Shared;
  using Range = Traits::Range;
  static constexpr int kRows = Traits::kStreamedRows, kStageCount = Traits::kStageCount;

 public:
  static constexpr int kBarrierBytes = 2 * kStageCount * sizeof(uint64_t);
  static constexpr int kSharedBytesPerSm = 228 * 1024, kReservedBytesPerBlock = 1024;
  static_assert(Traits::kTileBytes + kBarrierBytes + kReservedBytesPerBlock <=
                kSharedBytesPerSm / Traits::kBlocksPerSm);

  struct Descriptors {
    CUtensorMap arrays[2], statistics;
    bool is_aligned;  // Otherwise TMA copies only the statistics.

    cudaError_t encode(const Params& params) {
      is_aligned = Traits::get_streamed_array(params, 0).is_aligned &&
                   Traits::get_streamed_array(params, 1).is_aligned;
      for (int array = 0; array < 2 && is_aligned; ++array) {
        RETURN_IF_CUDA_FAILED(encode_tensor_map(arrays[array], params,
                                                Traits::get_streamed_array(params, array), kRows,
                                                Shared::kPanelBytes));
      }
      if (!Traits::kIsKeyResident) return cudaSuccess;
      constexpr int kWidth = sizeof(RowStatistics) / sizeof(typename Traits::Element);
      const SequenceArray rows{.data = const_cast<RowStatistics*>(params.statistics),
                               .length = unsigned(params.query_count),
                               .row_stride = unsigned(params.head_count) * kWidth,
                               .feature_count = kWidth};
      return encode_tensor_map(statistics, params, rows, kRows, sizeof(RowStatistics));
    }
  };

  // The other warps first use the barriers after the first __syncthreads() in run().
  __device__ TmaPipeline(const Params& params, const Descriptors& descriptors)
      : params_(params), descriptors_(descriptors), is_producer_warp_(get_warp() == 0) {
    if (is_producer_warp_ && elect_lane()) {
      for (int stage = 0; stage < kStageCount; ++stage) {
        cuda::ptx::mbarrier_init(get_full_barrier(stage), 1);
        cuda::ptx::mbarrier_init(get_empty_barrier(stage), Traits::kThreadCount / kWarpSize);
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    }
    __syncwarp();
  }

  template <int kFirstArray>
  __device__ void run(int tile_count, int repetition_count, auto classify, auto locate,
                      auto compute) {
    TileIterator iterator(tile_count, repetition_count, classify);
    for (typename decltype(iterator)::Tile current;;) {
      const auto next = iterator.get_next(current);
      const Position next_position = current ? position_.get_next() : position_;
      if (next && is_producer_warp_) {
        // A new barrier counts as having completed a phase of parity 1, so the first round passes.
        wait(get_empty_barrier(next_position.stage), next_position.parity ^ 1);
        if (elect_lane()) start_copy<kFirstArray>(locate(next), next_position.stage);
      }
      if (current) {
        wait(get_full_barrier(position_.stage), position_.parity);
        complete_stage<kFirstArray>(locate(current));
        compute(current, position_.stage);
        __syncwarp();
        if (get_lane() == 0) cuda::ptx::mbarrier_arrive(get_empty_barrier(position_.stage));
      } else {
        wait_for_copies();  // Of the resident tile.
        publish_writes();
      }
      position_ = next_position;
      if (!next) break;
      current = next;
    }
    __syncthreads();  // The caller may overwrite the resident tile, which a warpgroup shares.
  }

 private:
  struct Position {
    int stage = 0;
    uint32_t parity = 0;  // Of the number of times that the ring has wrapped around.

    __device__ Position get_next() const {
      return stage + 1 < kStageCount ? Position{stage + 1, parity} : Position{0, parity ^ 1};
    }
  };

  __device__ static uint64_t* get_full_barrier(int stage) {
    return &access_shared<uint64_t>(get_shared_memory() + Traits::kTileBytes +
                                    stage * sizeof(uint64_t));
  }
  __device__ static uint64_t* get_empty_barrier(int stage) {
    return get_full_barrier(kStageCount + stage);
  }

  // The whole warp waits. If one lane did, the compiler would treat all later code as divergent.
  __device__ static void wait(uint64_t* barrier, uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
    __syncwarp();
  }

  // Orders the block's ordinary writes to shared memory before wgmma and TMA, the async proxy.
  __device__ static void publish_writes() {
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
  }

  template <int kFirstArray>
  __device__ void start_copy(const Range& range, int stage) const {
    namespace ptx = cuda::ptx;
    constexpr int kStatisticsBytes = Traits::kIsKeyResident ? sizeof(RowStatistics) : 0;
    const int array_count = descriptors_.is_aligned ? 2 - kFirstArray : 0;
    uint64_t* const barrier = get_full_barrier(stage);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                   kRows * (array_count * Shared::kRowBytes + kStatisticsBytes));
    const auto copy_box = [&](SharedAddress destination, const CUtensorMap& map, int feature) {
      const int coordinates[] = {feature, int(range.index.head), range.first_row,
                                 int(range.index.batch)};
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                &access_shared<char>(destination), &map, coordinates, barrier);
    };
#pragma unroll
    for (int array = kFirstArray; array < 2; ++array) {
      if (!descriptors_.is_aligned) break;
#pragma unroll
      for (int vector = 0; vector < Shared::kRowVectors; vector += Shared::kPanelVectors) {
        copy_box(Traits::get_streamed(stage, array).base + Shared::get_offset(0, vector),
                 descriptors_.arrays[array], vector * Shared::kVectorWidth);
      }
    }
    if (Traits::kIsKeyResident) {
      copy_box(Traits::locate_statistics(stage, 0), descriptors_.statistics, 0);
    }
  }

  // Writes what TMA cannot: unaligned arrays, and zeros for dropped rows within an array. The
  // statistics need none, as a query past its length has those of a query with no key.
  template <int kFirstArray>
  __device__ void complete_stage(const Range& range) const {
    using RowBits = Traits::RowBits;
    const RowBits dropped = ~range.row_bits & make_bit_range<RowBits>(0, kRows);
    if (descriptors_.is_aligned) {
      if (dropped == 0) return;
      const int row_count = Traits::get_streamed_array(params_, 0).length - range.first_row;
      if ((dropped & make_bit_range<RowBits>(0, row_count)) == 0) return;
    }
#pragma unroll 1
    for (int array = kFirstArray; array < 2; ++array) {
      constexpr int kRowCount = kRows * kWarpgroupThreads / Traits::kThreadCount;
      const int row = threadIdx.x / kWarpgroupThreads * kRowCount;
      const Shared rows = Traits::get_streamed(position_.stage, array).skip_rows(row);
      if (descriptors_.is_aligned) {
        rows.template zero_rows<kRowCount>(dropped >> row);
      } else {
        rows.template load_elements<kRowCount>(Traits::get_streamed_array(params_, array),
                                               range.index, range.first_row + row,
                                               range.row_bits >> row);
      }
    }
    publish_writes();
  }

  const Params& params_;
  const Descriptors& descriptors_;
  bool is_producer_warp_;
  Position position_;  // Of the next tile to compute.
};

}  // namespace jaxsoftmax::attention
