// The forward pass of flash attention, for both kernel families.
#pragma once

#include "attention/tile_streams.cuh"

namespace jaxsoftmax::attention {

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreadCount, Traits::kBlocksPerSm)
    compute_output(const __grid_constant__ Params params, const BlockOrder order,
                   const __grid_constant__ typename Traits::Pipeline::Descriptors descriptors) {
  using Products = Traits::Products;
  using Output = Traits::Output;
  using Element = Traits::Element;
  using WarpTile = Traits::WarpTile;
  const int warp_row = get_warp() * Traits::kWarpRows;
  const int product_row = Traits::get_product_row(warp_row);
  HeadIndex index;
  // Under a causal mask, the last queries have the most keys.
  const int query_begin = order.locate(/*is_reversed=*/true, index) * Traits::kBlockRows;
  const int warp_query = query_begin + warp_row;
  int split = 0;
  if constexpr (Traits::kSplitsKeys) {
    int head = index.head;
    split = params.split_count.divmod(head);
    index.head = head;
  }
  const TileMask mask(params, index);
  KeyStream<Traits> stream(params, descriptors, mask, index, split);
  Traits::load_resident(0, params.query, index, query_begin, mask.query_length);

  // An ordinary scale commutes with the maximum, and joins the factor in the exponent.
  const float scale = params.operands[kScale].load<float>(index);
  const bool is_transformed =
      params.softcap != 0 || params.operands[kBias] || !(scale > 0 && scale <= 1);
  OnlineSoftmax<Traits::kWarpRows> softmax(is_transformed ? 1 : scale);
  Output output{};
  stream.run_kept_tiles(query_begin, [&](int key_begin, bool is_partial, int stage) {
    if (query_begin + product_row >= mask.query_length) return;
    const WarpTile warp_tile(params, mask, index, warp_query, key_begin, is_partial);
    typename Traits::Scores scores;
    Products::template multiply_scores<false>(scores, Traits::get_resident(0, product_row),
                                              Traits::get_streamed(stage, 0));
    Products::wait(scores);
    if (is_transformed) warp_tile.transform(scores, scale, [](int, int, float) {});
    warp_tile.for_each_masked(
        [&](int row, int column) { scores.values[row][column] = kMinusInfinity; });
    softmax.update(scores, output);
    warp_tile.for_each_dropped([&](int row, int column) { scores.values[row][column] = 0; });
    Products::add_weighted_rows(output, scores, Traits::get_streamed(stage, 1));
    Products::wait(output);
  });

  HeadIndex result_index = index;
  result_index.batch += split * params.outer_count * params.inner_count;
  float factors[Output::kRows];
  unsigned uniform_rows = 0;
#pragma unroll
  for (int row = 0; row < Output::kRows; ++row) {
    const int query = warp_query + Output::get_matrix_row(row);
    const bool is_valid = query < mask.query_length;
    const OperandArray& sinks = params.operands[kSink];
    const auto result =
        softmax.finish(row, sinks && is_valid ? sinks.load<float>(index, query) : kMinusInfinity);
    // One split cannot tell whether the others have a key.
    const bool is_uniform =
        params.has_uniform_rows && is_valid &&
        (Traits::kSplitsKeys ? params.operands[kIsUniform].load<int>(index, query) != 0
                             : result.row_sum == 0);
    uniform_rows |= is_uniform << row;
    factors[row] =
        params.dropout_factor *
        (is_uniform ? compute_reciprocal(float(max(mask.key_length, 1))) : result.normalizer);
    if (get_quad_lane() == 0 && query < params.query_count) {
      params.row_max[params.get_row_index(result_index, query)] = result.row_max;
      params.row_sum[params.get_row_index(result_index, query)] = result.row_sum;
    }
  }
  if (params.has_uniform_rows && __syncthreads_or(uniform_rows)) {
    // Those rows get the sum of all values within key_length, after dropout.
    stream.run_all_values([&](int key_begin, bool, int stage) {
      if (!__any_sync(kAllLanes, uniform_rows)) return;
      const WarpTile warp_tile(params, mask, index, warp_query, key_begin, false);
      typename Traits::Scores weights;
      weights.for_each([&](float& weight, int row, int) { weight = uniform_rows >> row & 1; });
      warp_tile.for_each_dropped([&](int row, int column) { weights.values[row][column] = 0; });
      Products::add_finite_weighted_rows(output, weights, Traits::get_streamed(stage, 1));
    });
  }
  output.for_each([&](float& value, int row, int) { value *= factors[row]; });
  const auto staging = Traits::get_resident(0, warp_row);
  Products::store(output, 1, staging, params.output, result_index, warp_query, mask.query_length);
  if (sizeof(Element) < sizeof(float) && params.output_remainder.data) {
    output.for_each([](float& value, int, int) { value -= float(Element(value)); });
    Products::store(output, 1, staging, params.output_remainder, result_index, warp_query,
                    mask.query_length);
  }
}

template <KernelFamily kFamily, Pass kPass, Arithmetic kArithmetic>
cudaError_t launch_output_kernel(const Params& params, cudaStream_t stream) {
  return dispatch_head_dim(params, [&]<int kHeadDim>() {
    using Traits = KernelTraits<kFamily, kPass, kArithmetic, kHeadDim>;
    return Traits::launch(compute_output<Traits>, params, stream);
  });
}

template <KernelFamily kFamily, Arithmetic kArithmetic>
cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  return launch_output_kernel<kFamily, Pass::kForward, kArithmetic>(params, stream);
}

template <Arithmetic kArithmetic>
cudaError_t launch_split_forward(const Params& params, cudaStream_t stream) {
  return launch_output_kernel<KernelFamily::kSm80, Pass::kSplitForward, kArithmetic>(params,
                                                                                     stream);
}

}  // namespace jaxsoftmax::attention
