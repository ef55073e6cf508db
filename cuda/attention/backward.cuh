// The backward pass of flash attention, for both kernel families. Each gradient element has one
// block that writes it, so the result is deterministic without atomics.
#pragma once

#include "attention/tile_streams.cuh"

namespace jaxsoftmax::attention {

// Computes the two products that backpropagate_softmax() takes, from the resident rows and a stage.
template <class Traits>
__device__ void multiply_tiles(int product_row, int stage, const auto& get_statistics, auto& scores,
                               auto& score_gradients) {
  using Products = Traits::Products;
  initialize_score_gradients(get_statistics, score_gradients);
  constexpr bool kNeedsGradients = Traits::kPass != Pass::kValue;
  // First, so that its accumulators are not initialized while a wgmma is in flight.
  if (kNeedsGradients) {
    Products::template multiply_scores<true>(score_gradients, Traits::get_resident(1, product_row),
                                             Traits::get_streamed(stage, 1));
  }
  Products::template multiply_scores<false>(scores, Traits::get_resident(0, product_row),
                                            Traits::get_streamed(stage, 0));
  kNeedsGradients ? Products::wait(scores, score_gradients) : Products::wait(scores);
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreadCount, Traits::kBlocksPerSm)
    compute_query_gradient(const __grid_constant__ Params params, const BlockOrder order,
                           const __grid_constant__
                           typename Traits::Pipeline::Descriptors descriptors) {
  using Products = Traits::Products;
  using Scores = Traits::Scores;
  constexpr int kBlockRows = Traits::kBlockRows;
  const int warp_row = get_warp() * Traits::kWarpRows;
  const int product_row = Traits::get_product_row(warp_row);
  HeadIndex index;
  const int query_begin = order.locate(/*is_reversed=*/true, index) * kBlockRows;
  const int warp_query = query_begin + warp_row;
  const TileMask mask(params, index);
  KeyStream<Traits> stream(params, descriptors, mask, index);
  Traits::load_resident(0, params.query, index, query_begin, mask.query_length);
  Traits::load_resident(1, params.output, index, query_begin, mask.query_length);
  const float scale = params.operands[kScale].load<float>(index);
  const FragmentStatistics<Scores> statistics(params, index, warp_query);

  typename Traits::Output gradient{};
  stream.run_kept_tiles(query_begin, [&](int key_begin, bool is_partial, int stage) {
    if (query_begin + product_row >= mask.query_length) return;
    const typename Traits::WarpTile warp_tile(params, mask, index, warp_query, key_begin,
                                              is_partial);
    Scores scores, score_gradients;
    multiply_tiles<Traits>(product_row, stage, statistics, scores, score_gradients);
    backpropagate_softmax<false>(warp_tile, scale, statistics, scores, score_gradients);
    Products::add_weighted_rows(gradient, score_gradients, Traits::get_streamed(stage, 0));
    Products::wait(gradient);
  });
  const float factor = params.dropout_factor * (params.omits_query_scale ? 1 : scale);
  Products::store(gradient, factor, Traits::get_resident(0, warp_row), params.query_gradient, index,
                  warp_query, mask.query_length);
}

// The scores are transposed here: the rows are keys, and the columns queries.
template <class Traits>
__global__ void __launch_bounds__(Traits::kThreadCount, Traits::kBlocksPerSm)
    compute_key_value_gradients(const __grid_constant__ Params params, const BlockOrder order,
                                const __grid_constant__
                                typename Traits::Pipeline::Descriptors descriptors) {
  using Products = Traits::Products;
  using Scores = Traits::Scores;
  using WarpTile = Traits::WarpTile;
  constexpr int kBlockRows = Traits::kBlockRows;
  constexpr bool kHasKey = Traits::kPass != Pass::kValue, kHasValue = Traits::kPass != Pass::kKey;
  const int warp_row = get_warp() * Traits::kWarpRows;
  const int product_row = Traits::get_product_row(warp_row);
  HeadIndex index;
  const int key_begin = order.locate(/*is_reversed=*/false, index) * kBlockRows;
  const int warp_key = key_begin + warp_row;
  int key_head = index.head;
  const int split = params.split_count.divmod(key_head);
  index.head = key_head;
  const TileMask mask(params, index);
  QueryStream<Traits> stream(params, descriptors, mask, index, split);
  Traits::load_resident(0, params.key, index, key_begin, mask.key_length);
  if (kHasKey) Traits::load_resident(1, params.value, index, key_begin, mask.key_length);
  const float scale = params.operands[kScale].load<float>(index);
  const int group_size = params.group_size.get_value();
  const auto access_statistics = [](int stage) {
    return [=](int, int column) -> const RowStatistics& {
      return access_shared<RowStatistics>(
          Traits::locate_statistics(stage, Scores::get_matrix_column(column)));
    };
  };
  const auto apply_dropout = [](const WarpTile& tile, Scores& weights) {
    tile.for_each_dropped([&](int row, int column) { weights.values[row][column] = 0; });
  };

  typename Traits::Output key_gradient{}, value_gradient{};
  if (kHasValue && params.has_uniform_rows && key_begin < mask.key_length) {
    // Their weight is applied afterwards, as float16 could not represent it accurately.
    stream.template run<false>(
        group_size,
        [&](HeadIndex head, int query) {
          return TileClass<>{
              params.operands[kHasUniformRow].load<unsigned>(head, query / kCellSize)};
        },
        [&](HeadIndex head, int query, bool, int stage) {
          if (key_begin + product_row >= mask.key_length) return;
          const WarpTile warp_tile(params, mask, head, query, warp_key, false);
          Scores weights;
          weights.for_each([&](float& weight, int row, int column) {
            weight = access_statistics(stage)(row, column).is_uniform;
          });
          apply_dropout(warp_tile, weights);
          Products::add_weighted_rows(value_gradient, weights, Traits::get_streamed(stage, 1));
          Products::wait(value_gradient);
        });
    const float weight = compute_reciprocal(float(mask.key_length));
    value_gradient.for_each([&](float& value, int, int) { value *= weight; });
  }

  const bool is_mask_per_head =
      params.operands[kMaskBits].head_stride || params.operands[kKeyBits].head_stride;
  stream.template run<true>(
      is_mask_per_head ? group_size : 1,
      [&](HeadIndex head, int query) {
        return mask.classify<Traits::kStreamedRows, kBlockRows>(head, query, key_begin);
      },
      [&](HeadIndex head, int query, bool is_partial, int stage) {
        if (key_begin + product_row >= mask.key_length) return;
        const WarpTile warp_tile(params, mask, head, query, warp_key, is_partial);
        Scores scores, score_gradients;
        multiply_tiles<Traits>(product_row, stage, access_statistics(stage), scores,
                               score_gradients);
        backpropagate_softmax<false>(warp_tile, scale, access_statistics(stage), scores,
                                     score_gradients);
        // Delayed past the branch on dropout, the gradients would need a copy of each score.
        if (kHasKey && kHasValue) score_gradients.fence_registers();
        if (kHasValue) apply_dropout(warp_tile, scores);
        if (kHasKey) {
          Products::add_weighted_rows(key_gradient, score_gradients,
                                      Traits::get_streamed(stage, 0));
        }
        if (kHasValue) {
          Products::add_weighted_rows(value_gradient, scores, Traits::get_streamed(stage, 1));
        }
        if (kHasKey && kHasValue) return Products::wait(key_gradient, value_gradient);
        Products::wait(kHasKey ? key_gradient : value_gradient);
      });

  index.batch += split * params.outer_count * params.inner_count;
  const auto store = [&](const auto& gradient, float factor, const SequenceArray& array) {
    Products::store(gradient, factor, Traits::get_resident(0, warp_row), array, index, warp_key,
                    mask.key_length);
  };
  if (kHasKey) store(key_gradient, params.dropout_factor * scale, params.key_gradient);
  if (kHasValue) store(value_gradient, params.dropout_factor, params.value_gradient);
}

template <KernelFamily kFamily, Arithmetic kArithmetic, int kHeadDim, Pass kPass>
cudaError_t launch_pass(const Params& params, cudaStream_t stream) {
  using Traits = KernelTraits<kFamily, kPass, kArithmetic, kHeadDim>;
  if constexpr (kPass == Pass::kQuery) {
    return Traits::launch(compute_query_gradient<Traits>, params, stream);
  } else {
    return Traits::launch(compute_key_value_gradients<Traits>, params, stream);
  }
}

template <KernelFamily kFamily, Arithmetic kArithmetic>
cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  return dispatch_head_dim(params, [&]<int kHeadDim>() {
    RETURN_IF_CUDA_FAILED(
        (launch_pass<kFamily, kArithmetic, kHeadDim, Pass::kQuery>(params, stream)));
    if constexpr (kHeadDim < kMaxHeadDim) {
      return launch_pass<kFamily, kArithmetic, kHeadDim, Pass::kKeyValue>(params, stream);
    } else {
      RETURN_IF_CUDA_FAILED(
          (launch_pass<kFamily, kArithmetic, kHeadDim, Pass::kKey>(params, stream)));
      return launch_pass<kFamily, kArithmetic, kHeadDim, Pass::kValue>(params, stream);
    }
  });
}

}  // namespace jaxsoftmax::attention
