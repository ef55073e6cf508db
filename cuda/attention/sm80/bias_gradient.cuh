// The gradient of the bias. A block owns one cell of the result, and recomputes and sums every
// cell of the logits' gradient that broadcasts from it. The features are streamed in chunks, so
// that one kernel serves every head_dim.
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/sm80/pipeline.cuh"
#include "attention/sm80/warp_products.cuh"
#include "common/launch.cuh"

namespace jaxsoftmax::attention {

// Enumerates the cells of the logits that each block sums.
class BiasReduction {
 public:
  struct Cell {
    HeadIndex index;
    int query_begin, key_begin;
    bool is_in_range;
  };

  BiasReduction(const Params& params, const BiasGradient& gradient) {
    const int shape[] = {params.outer_count, params.inner_count, params.head_count,
                         params.query_count, params.key_count};
    for (int dim = 0; dim < kRank; ++dim) {
      const int unit = dim < kRank - 2 ? 1 : kCellSize;
      sizes_[dim] = ceil_div(shape[dim], unit);
      block_counts_[dim] = FastDivmod(ceil_div(gradient.shape[dim], unit));
      term_counts_[dim] = FastDivmod(ceil_div(sizes_[dim], block_counts_[dim].get_value()));
      block_count *= block_counts_[dim].get_value();
      term_count *= term_counts_[dim].get_value();
    }
  }

  // Term 0 has the indices of the block's own cell in the result.
  __device__ Cell locate(int term) const {
    int block = blockIdx.x, indices[kRank];
    bool is_in_range = true;
#pragma unroll
    for (int dim = kRank - 1; dim >= 0; --dim) {
      indices[dim] = block_counts_[dim].divmod(block) +
                     term_counts_[dim].divmod(term) * block_counts_[dim].get_value();
      is_in_range &= indices[dim] < sizes_[dim];
    }
    const auto [outer, inner, head, query, key] = indices;
    const HeadIndex index{unsigned(outer * sizes_[1] + inner), unsigned(outer), unsigned(inner),
                          unsigned(head)};
    return {index, query * kCellSize, key * kCellSize, is_in_range};
  }

  int block_count = 1, term_count = 1;

 private:
  static constexpr int kRank = BiasGradient::kRank;
  int sizes_[kRank];
  FastDivmod block_counts_[kRank], term_counts_[kRank];
};

constexpr int kChunkFeatures = 32;
constexpr int kBiasArrayCount = 4;  // The query, the key, the cotangent and the value.

template <Arithmetic kArithmetic>
__global__ void __launch_bounds__(kWarpgroupThreads, 3)
    compute_bias_gradient(const __grid_constant__ Params params, const BiasGradient result,
                          const BiasReduction reduction) {
  constexpr int kWarpRows = kCellSize / kWarpgroupWarps;
  using Products = WarpProducts<kArithmetic, kWarpRows, kChunkFeatures>;
  using Element = Products::Element;
  using WarpTile = ScoreTile<Element, kWarpRows, kCellSize, false>;
  using Scores = WarpTile::Scores;
  const int warp_row = get_warp() * kWarpRows;
  const int feature_count = max(params.key.feature_count, params.value.feature_count);
  const int chunk_count = (feature_count + kChunkFeatures - 1) / kChunkFeatures;
  const auto get_shared = [](int stage, int array) {
    return typename Products::Shared{get_shared_memory()}.skip_rows(
        (stage * kBiasArrayCount + array) * kCellSize);
  };

  const auto classify = [&](int term) {
    const auto cell = reduction.locate(term);
    if (!cell.is_in_range) return TileClass<>{};
    const TileMask mask(params, cell.index);
    return mask.classify<kCellSize, kCellSize>(cell.index, cell.query_begin, cell.key_begin);
  };
  // What the lengths or masks drop is loaded too, since backpropagate_softmax discards it.
  const auto load = [&](const auto& tile, int stage) {
    const auto cell = reduction.locate(tile.index);
    const auto load_array = [&](int array, const SequenceArray& source) {
      const bool is_key = array % 2;
      get_shared(stage, array)
          .template load_prefix_async<kCellSize>(
              source, is_key ? params.get_key_head(cell.index) : cell.index,
              is_key ? cell.key_begin : cell.query_begin,
              is_key ? params.key_count : params.query_count, tile.repetition * kChunkFeatures);
    };
    load_array(0, params.query), load_array(1, params.key);
    load_array(2, params.output), load_array(3, params.value);
  };
  Scores sums{}, scores{}, score_gradients{};
  const auto compute = [&](const auto& tile, int stage) {
    Products::template multiply_scores<true>(scores, get_shared(stage, 0).skip_rows(warp_row),
                                             get_shared(stage, 1));
    Products::template multiply_scores<true>(
        score_gradients, get_shared(stage, 2).skip_rows(warp_row), get_shared(stage, 3));
    if (tile.repetition + 1 < chunk_count) return;
    const auto cell = reduction.locate(tile.index);
    const TileMask mask(params, cell.index);
    if (const int query = cell.query_begin + warp_row; query < mask.query_length) {
      const WarpTile warp_tile(params, mask, cell.index, query, cell.key_begin,
                               tile.mask.is_partial);
      const FragmentStatistics<Scores> statistics(params, cell.index, query);
      score_gradients.for_each(
          [&](float& value, int row, int column) { value += statistics(row, column).minus_delta; });
      backpropagate_softmax<true>(warp_tile, params.operands[kScale].load<float>(cell.index),
                                  statistics, scores, score_gradients);
      sums.for_each(
          [&](float& sum, int row, int column) { sum += score_gradients.values[row][column]; });
    }
    scores = score_gradients = {};
  };
  run_double_buffered(reduction.term_count, chunk_count, classify, load, compute);

  const auto cell = reduction.locate(0);
  const auto [outer_count, inner_count, head_count, row_count, column_count] = result.shape;
  const int64_t head =
      (int64_t{cell.index.outer} * inner_count + cell.index.inner) * head_count + cell.index.head;
#pragma unroll
  for (int row = 0; row < Scores::kRows; ++row) {
    const int query = cell.query_begin + warp_row + Scores::get_matrix_row(row);
    const int64_t offset = (head * row_count + query) * column_count + cell.key_begin;
    const int key_count = query < row_count ? column_count - cell.key_begin : 0;
#pragma unroll
    for (int column = 0; column < Scores::kColumns; ++column) {
      const int key = Scores::get_matrix_column(column);
      const float value = sums.values[row][column] * params.dropout_factor;
      if (key >= key_count) continue;
      if (result.is_float32) {
        static_cast<float*>(result.data)[offset + key] = value;
      } else {
        static_cast<Element*>(result.data)[offset + key] = Element(value);
      }
    }
  }
}

template <Arithmetic kArithmetic>
cudaError_t launch_bias_gradient(const Params& params, const BiasGradient& gradient,
                                 cudaStream_t stream) {
  constexpr size_t kTileBytes = kCellSize * kChunkFeatures * sizeof(ElementOf<kArithmetic>);
  const BiasReduction reduction(params, gradient);
  const LaunchShape shape{reduction.block_count, kWarpgroupThreads,
                          kDoubleBufferStages * kBiasArrayCount * kTileBytes};
  return launch_kernel(compute_bias_gradient<kArithmetic>, shape, stream, params, gradient,
                       reduction);
}

}  // namespace jaxsoftmax::attention
