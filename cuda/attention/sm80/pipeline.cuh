// Double buffering of the streamed tiles with cp.async.
#pragma once

#include "attention/sm80/instructions.cuh"
#include "attention/tile_schedule.cuh"

namespace jaxsoftmax::attention {

constexpr int kDoubleBufferStages = 2;

// Calls compute(tile, stage) for each tile that is not empty, while load(tile, stage) copies the
// next one into the other stage. Earlier copies are complete before the first compute, and on
// return.
__device__ void run_double_buffered(int tile_count, int repetition_count, auto classify, auto load,
                                    auto compute) {
  TileIterator iterator(tile_count, repetition_count, classify);
  typename decltype(iterator)::Tile current;
  for (int stage = 0;; stage ^= 1) {
    const auto next = iterator.get_next(current);
    if (current || !next) wait_for_copies();
    __syncthreads();
    if (next) load(next, stage);
    if (current) compute(current, stage ^ 1);
    if (!next) return;
    current = next;
  }
}

template <class Traits>
class AsyncCopyPipeline {
 public:
  static constexpr int kBarrierBytes = 0;
  struct Descriptors {
    cudaError_t encode(const Params&) { return cudaSuccess; }
  };

  __device__ AsyncCopyPipeline(const Params& params, const Descriptors&) : params_(params) {}

  // Calls compute(tile, stage) for each tile that TileIterator yields, once the stage holds the
  // StreamedRange locate(tile) of the streamed arrays from kFirstArray on.
  template <int kFirstArray>
  __device__ void run(int tile_count, int repetition_count, auto classify, auto locate,
                      auto compute) const {
    constexpr int kRows = Traits::kStreamedRows;
    const auto load = [&](const auto& tile, int stage) {
      const auto [index, first_row, row_bits] = locate(tile);
#pragma unroll
      for (int array = kFirstArray; array < 2; ++array) {
        Traits::get_streamed(stage, array)
            .template load_async<kRows>(Traits::get_streamed_array(params_, array), index,
                                        first_row, row_bits);
      }
      if (const unsigned row = threadIdx.x; Traits::kIsKeyResident && row < kRows) {
        copy_vector_async(Traits::locate_statistics(stage, row),
                          params_.statistics + params_.get_row_index(index, first_row + row),
                          row_bits >> row & 1);
      }
    };
    run_double_buffered(tile_count, repetition_count, classify, load, compute);
  }

 private:
  static_assert(Traits::kStageCount == kDoubleBufferStages &&
                Traits::kThreadCount == kWarpgroupThreads);

  const Params& params_;
};

}  // namespace jaxsoftmax::attention
