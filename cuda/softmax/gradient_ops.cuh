// The Op policies of the backward passes. rowwise/online_softmax.cuh documents the interface.
#pragma once

#include "rowwise/online_softmax.cuh"

namespace jaxsoftmax {

// Rounded probabilities do not sum to 1. Dividing by their sum keeps an offset in the cotangent
// out of the gradient.
struct SoftmaxGrad : OpDefaults {
  static constexpr bool kReadsLogits = false;
  static constexpr bool kIsGradient = true;
  static constexpr float kMaskedInput = 0;

  enum { kProbabilitySum, kWeightedCotangent, kSumCount };

  __device__ static void accumulate(auto& sums, auto probability, auto cotangent) {
    sums[kProbabilitySum] += probability;
    sums[kWeightedCotangent] += probability * cotangent;
  }
  __device__ static auto get_row_constant(const auto& sums) {
    return sums[kWeightedCotangent] / (sums[kProbabilitySum] == 0 ? 1 : sums[kProbabilitySum]);
  }
  __device__ static auto compute_output(auto probability, auto cotangent, auto mean_cotangent) {
    return probability * (cotangent - mean_cotangent);
  }
};

// For options whose derivative needs the logits, and for long rows with a float16 result, whose
// probabilities are subnormal and have too few bits.
struct SoftmaxGradFromLogits : OpDefaults {
  static constexpr bool kIsGradient = true;

  enum { kSumExp, kWeightedCotangent, kSumCount };

  template <class Accumulator>
  struct RowConstant {
    Accumulator inverse_sum_exp;
    Accumulator mean_cotangent;
  };

  __device__ static void accumulate(auto& sums, auto value, auto cotangent) {
    SoftmaxGrad::accumulate(sums, compute_exp(value), cotangent);
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    for (auto& sum : sums) sum *= compute_exp(max_delta);
  }
  template <class Sums>
  __device__ static RowConstant<typename Sums::value_type> get_row_constant(const Sums& sums) {
    return {compute_reciprocal(sums[kSumExp]), sums[kWeightedCotangent] / sums[kSumExp]};
  }
  __device__ static auto compute_output(auto value, auto cotangent, auto constant) {
    return SoftmaxGrad::compute_output(compute_exp(value) * constant.inverse_sum_exp, cotangent,
                                       constant.mean_cotangent);
  }
};

// A 16-bit log-probability is too coarse to exponentiate, so this op recomputes from the logits.
struct LogSoftmaxGrad : OpDefaults {
  static constexpr bool kIsGradient = true;

  enum { kSumExp, kCotangent, kSumCount };

  __device__ static void accumulate(auto& sums, auto value, auto cotangent) {
    sums[kSumExp] += compute_exp(value);
    sums[kCotangent] += cotangent;
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    sums[kSumExp] *= compute_exp(max_delta);
  }
  __device__ static auto get_row_constant(const auto& sums) {
    return sums[kCotangent] * compute_reciprocal(sums[kSumExp]);
  }
  __device__ static auto compute_output(auto value, auto cotangent, auto exp_weight) {
    return cotangent - compute_exp(value) * exp_weight;
  }
};

}  // namespace jaxsoftmax
