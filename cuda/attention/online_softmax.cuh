// Online softmax over the key tiles of a warp's queries, and its VJP on one tile.
#pragma once

#include "attention/score_tile.cuh"

namespace jaxsoftmax::attention {

constexpr float kLog2E = M_LOG2E;

// The logits are `factor * scores`, for a positive factor that is the same in all tiles.
template <int kRowCount>
class OnlineSoftmax {
 public:
  struct Row {
    float row_max, row_sum;
    float normalizer;  // Multiplies the accumulated output.
  };

  __device__ explicit OnlineSoftmax(float factor) : factor_(factor) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) max_[row] = kMinusInfinity, sum_[row] = 0;
  }

  // Replaces the scores by their exponentials, and rescales `output` to the new maximum.
  __device__ void update(auto& scores, auto& output) {
    const float factor = factor_ * kLog2E;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float new_max = max_[row];
      for (const float score : scores.values[row]) new_max = fmaxf(new_max, score);
      new_max = reduce_quad(new_max, [](float a, float b) { return fmaxf(a, b); });
      const float shift = get_shift(new_max), correction = exp2f((max_[row] - shift) * factor);
      max_[row] = new_max;
      sum_[row] *= correction;
      // One FMA would leave the rounding error of a very large maximum in the exponent.
      for (float& score : scores.values[row]) sum_[row] += score = exp2f((score - shift) * factor);
      fence_register(sum_[row]);  // Delayed past the branch on dropout, it would copy each score.
#pragma unroll
      for (float& value : output.values[row]) value *= correction;
    }
  }

  // `sink` is one more logit, or -inf.
  __device__ Row finish(int row, float sink) const {
    const float logit_max = multiply_rounded(max_[row], factor_);
    const float shift = get_shift(fmaxf(logit_max, sink));
    const float correction = compute_exp(logit_max - shift);
    const float sum = reduce_quad(sum_[row], [](float a, float b) { return a + b; }) * correction +
                      compute_exp(sink - shift);
    return {shift, sum, sum == 0 ? 0 : correction * compute_reciprocal(sum)};
  }

 private:
  static constexpr int kRows = kRowCount / 8;

  __device__ static float get_shift(float maximum) {
    return maximum == kMinusInfinity ? 0 : maximum;
  }

  float factor_;
  float max_[kRows], sum_[kRows];  // Each lane of a quad has a part of the sum.
};

// The statistics of a fragment whose rows are queries. Rows past the array repeat its last one.
template <class Scores>
class FragmentStatistics {
 public:
  __device__ FragmentStatistics(const Params& params, HeadIndex index, int query_begin) {
#pragma unroll
    for (int row = 0; row < Scores::kRows; ++row) {
      const int query = min(query_begin + Scores::get_matrix_row(row), params.query_count - 1);
      rows_[row] = params.statistics[params.get_row_index(index, query)];
    }
  }

  __device__ const RowStatistics& operator()(int row, int) const { return rows_[row]; }

 private:
  RowStatistics rows_[Scores::kRows];
};

// The matrix product then accumulates onto minus_delta, which saves an addition.
__device__ void initialize_score_gradients(const auto& get_statistics, auto& gradients) {
  gradients.for_each(
      [&](float& value, int row, int column) { value = get_statistics(row, column).minus_delta; });
}

// On entry, `scores` are the query-key products, and `gradients` the cotangent-value products plus
// minus_delta. On return, they are the probabilities and the gradient of the scaled products, or
// of the logits if kIsBiasGradient. Both still lack dropout_factor.
template <bool kIsBiasGradient>
__device__ void backpropagate_softmax(const auto& tile, float scale, const auto& get_statistics,
                                      auto& scores, auto& gradients) {
  tile.for_each_dropped([&](int row, int column) {
    gradients.values[row][column] = get_statistics(row, column).minus_delta;
  });
  tile.transform(scores, scale, [&](int row, int column, float slope) {
    if (!kIsBiasGradient) gradients.values[row][column] *= slope;
  });
  // A masked key or value may be NaN, so a probability of 0 does not suffice.
  tile.for_each_masked([&](int row, int column) {
    scores.values[row][column] = kMinusInfinity;
    gradients.values[row][column] = 0;
  });
  scores.for_each([&](float& score, int row, int column) {
    const RowStatistics& statistics = get_statistics(row, column);
    score = exp2f((score - statistics.row_max) * kLog2E - statistics.log2_sum);
    gradients.values[row][column] *= score;
  });
}

}  // namespace jaxsoftmax::attention
