// The types, shared-memory layout and launch that the forward and backward kernels share.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/sm80/instructions.cuh"
#include "attention/tile_config.h"
#include "attention/tile_schedule.cuh"
#include "common/launch.cuh"

namespace jaxsoftmax::attention {

// Gives a family's get_tile_config(), Products and Pipeline. See sm80/family.cuh.
template <KernelFamily>
struct FamilyPolicy;

// What a stage holds of the streamed arrays. A row whose bit is 0 may be NaN, and becomes zeros.
template <class RowBits>
struct StreamedRange {
  HeadIndex index;
  int first_row;
  RowBits row_bits;
};

template <KernelFamily kFamily, Pass kPass_, Arithmetic kArithmetic, int kHeadDim>
struct KernelTraits {
  using Policy = FamilyPolicy<kFamily>;
  static constexpr Pass kPass = kPass_;
  static constexpr TileConfig kConfig = Policy::get_tile_config(kPass, kArithmetic, kHeadDim);
  static constexpr int kWarpRows = kConfig.warp_rows, kBlockRows = kConfig.count_block_rows();
  static constexpr int kStreamedRows = kConfig.streamed_rows, kStageCount = kConfig.stage_count;
  static constexpr int kSharedRows = kConfig.count_shared_rows(kPass);
  static constexpr int kThreadCount = kConfig.warpgroup_count * kWarpgroupThreads;
  static constexpr int kBlocksPerSm = kConfig.blocks_per_sm;
  static constexpr bool kIsKeyResident = is_key_resident(kPass);
  static constexpr bool kSplitsKeys = kPass == Pass::kSplitForward;

  using Products = Policy::template Products<kArithmetic, kWarpRows, kHeadDim, kSharedRows>;
  using Pipeline = Policy::template Pipeline<KernelTraits>;
  using Element = Products::Element;
  using Shared = Products::Shared;
  using Output = Products::Output;
  using WarpTile = ScoreTile<Element, kWarpRows, kStreamedRows, kIsKeyResident>;
  using Scores = WarpTile::Scores;
  using RowBits = std::conditional_t<kStreamedRows <= 64, uint64_t, __uint128_t>;
  using Range = StreamedRange<RowBits>;

  static constexpr int kTileBytes = kConfig.get_shared_bytes(kPass, Shared::kRowBytes);

  // Array 0 is the query or the key, and array 1 the cotangent or the value.
  __host__ __device__ static const SequenceArray& get_streamed_array(const Params& params,
                                                                     int array) {
    if (kIsKeyResident) return array == 0 ? params.query : params.output;
    return array == 0 ? params.key : params.value;
  }
  __device__ static Shared get_streamed(int stage, int array) {
    return Shared{get_shared_memory()}.skip_rows((2 * stage + array) * kStreamedRows);
  }
  __device__ static Shared get_resident(int array, int row) {
    return get_streamed(kStageCount, 0).skip_rows(array * kBlockRows + row);
  }
  __device__ static SharedAddress locate_statistics(int stage, int row) {
    return get_shared_memory() + kSharedRows * Shared::kRowBytes +
           (stage * kStreamedRows + row) * sizeof(RowStatistics);
  }

  // The first resident row of the warps that run a matrix product together with this one.
  __device__ static int get_product_row(int warp_row) {
    if (Products::kProductRows == kBlockRows) return 0;
    return unsigned(warp_row) / Products::kProductRows * Products::kProductRows;
  }

  // Each warpgroup starts to copy its own rows. The next Pipeline::run() completes the copy.
  __device__ static void load_resident(int array, const SequenceArray& source, HeadIndex index,
                                       int first_row, int length) {
    constexpr int kRowCount = kWarpgroupWarps * kWarpRows;
    const int row = kRowCount == kBlockRows ? 0 : threadIdx.x / kWarpgroupThreads * kRowCount;
    get_resident(array, row)
        .template load_prefix_async<kRowCount>(source, index, first_row + row, length);
  }

  __device__ static int count_streamed_tiles(int length) {
    return unsigned(length + kStreamedRows - 1) / kStreamedRows;
  }

  static cudaError_t launch(auto kernel, const Params& params, cudaStream_t stream) {
    const int group_size = params.group_size.get_value(),
              split_count = params.split_count.get_value();
    const int64_t row_bytes = 2 * Shared::kRowBytes;
    const BlockOrder order =
        kIsKeyResident
            ? BlockOrder(params, params.key_head_count * split_count,
                         ceil_div(params.key_count, kBlockRows),
                         ceil_div(row_bytes * params.query_count * group_size, split_count))
            : BlockOrder(params, params.head_count * (kSplitsKeys ? split_count : 1),
                         ceil_div(params.query_count, kBlockRows),
                         ceil_div(row_bytes * params.key_count, group_size));
    const LaunchShape shape{.block_count = order.count_blocks(),
                            .thread_count = kThreadCount,
                            .shared_bytes = kTileBytes + Pipeline::kBarrierBytes,
                            .static_shared_bytes = 0};
    typename Pipeline::Descriptors descriptors;
    RETURN_IF_CUDA_FAILED(descriptors.encode(params));
    return launch_kernel(kernel, shape, stream, params, order, descriptors);
  }
};

// Returns visit.operator()<kHeadDim>() for the smallest instantiation that holds the features.
template <int kHeadDim = kMinHeadDim>
cudaError_t dispatch_head_dim(const Params& params, auto visit) {
  if constexpr (kHeadDim < kMaxHeadDim) {
    const int head_dim = std::max(params.key.feature_count, params.value.feature_count);
    if (get_padded_head_dim(head_dim) > kHeadDim)
      return dispatch_head_dim<2 * kHeadDim>(params, visit);
  }
  return visit.template operator()<kHeadDim>();
}

}  // namespace jaxsoftmax::attention
