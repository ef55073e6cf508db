// The mergeable state behind RowStatistics: an online softmax with further sums. Each state has
//
//   accumulate_fragment(fragment)    adds logits that follow all earlier ones in the row
//   merge_state(), merge_in_warp()   as in SoftmaxState
//   for_each_field(visit)            calls visit(Statistic, value)
#pragma once

#include "row_statistics/params.h"
#include "rowwise/online_softmax.cuh"

namespace jaxsoftmax {

template <class Values>
struct StatisticsFragment {
  Values logits;
  Values targets;
  PredicateMask is_valid;
  PredicateMask is_label;
  int column;  // Of element 0.
};

// Moves sum(exp(value) * term) to new maxima, which add `value_delta` to each value and
// `term_delta` to each term. Elements whose exponential becomes 0 drop out, even if their term is
// infinite.
template <class T>
__device__ T rescale_weighted_sum(T sum, const auto& old_sums, T value_delta, T term_delta) {
  const T factor = compute_exp(value_delta);
  const T sum_exp = old_sums[LogSoftmax::kSumExpBelowMax] + old_sums[LogSoftmax::kMaxValueCount];
  return factor == 0 || sum_exp == 0 ? 0 : (sum + term_delta * sum_exp) * factor;
}

// An Op without an epilogue. In place of a cotangent, each element passes its weight, 0 or 1.
// BasicState updates kLabelLogit and kWeightSum.
struct LogSumExp : LogSoftmax {
  static constexpr bool kAllowsInfiniteLogits = true;

  enum { kLabelLogit = LogSoftmax::kSumCount, kShiftedLogitSum, kWeightSum, kSumCount };

  __device__ static void accumulate(auto& sums, auto value, auto weight) {
    LogSoftmax::accumulate(sums, value, weight);
    if (weight != 0) sums[kShiftedLogitSum] += value * kShiftedLogitScale;
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    LogSoftmax::rescale_sums(sums, max_delta);
    if (sums[kWeightSum] != 0)
      sums[kShiftedLogitSum] += max_delta * kShiftedLogitScale * sums[kWeightSum];
  }
};

// Takes any weights.
struct WeightedLogSumExp : LogSumExp {
  __device__ static void accumulate(auto& sums, auto value, auto weight) {
    LogSoftmax::accumulate(sums, value, weight);
    if (weight != 0) sums[kShiftedLogitSum] += value * kShiftedLogitScale * weight;
  }
};

struct Entropy : LogSumExp {
  enum { kEntropySum = LogSumExp::kSumCount, kSumCount };

  template <class T>
  __device__ static void accumulate(auto& sums, T value, T weight) {
    LogSumExp::accumulate(sums, value, weight);
    sums[kEntropySum] += compute_exp(value) * fmax(value, cuda::std::numeric_limits<T>::lowest());
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    sums[kEntropySum] = rescale_weighted_sum(sums[kEntropySum], sums, max_delta, max_delta);
    LogSumExp::rescale_sums(sums, max_delta);
  }
};

template <class Op, class Traits>
using OpState = SoftmaxState<KernelTraits<Op, typename Traits::Logit, typename Traits::Logit>>;

// The first five statistics. The weight of a valid element is its soft label, or otherwise 1.
template <class Traits, class Op>
struct BasicState : OpState<Op, Traits> {
  using Base = OpState<Op, Traits>;
  using Base::row_max, Base::sums;

  __device__ static BasicState make_empty() { return {Base::make_empty()}; }

  // Sets the masked logits of `fragment` to -inf.
  __device__ void accumulate_fragment(auto& fragment) {
    constexpr bool kHasWeights = is_same_v<Op, WeightedLogSumExp>;
    auto& [logits, weights, is_valid, is_label, column] = fragment;
    if (!kHasWeights) weights.fill(1);
    if (is_valid == kFullMask<Traits::kVectorWidth> && !is_label) {
      Base::accumulate_values(logits, weights);
      if (!kHasWeights) sums[Op::kWeightSum] += Traits::kVectorWidth;
    } else {
      fill_masked(is_valid, logits, kMinusInfinity);
      fill_masked(is_valid, weights, 0);
      if (is_valid) Base::accumulate_values(logits, weights);
      if (!kHasWeights) sums[Op::kWeightSum] += __popc(is_valid);
      for (int i = 0; i < Traits::kVectorWidth; ++i) {
        if (is_label >> i & 1) sums[Op::kLabelLogit] = logits[i];
      }
    }
    for (int i = 0; kHasWeights && i < Traits::kVectorWidth; ++i)
      sums[Op::kWeightSum] += weights[i];
  }

  __device__ void for_each_field(auto visit) const {
    visit(Statistic::kRowMax, Base::get_finite_max());
    visit(Statistic::kSumExpMinusOne, Op::get_sum_exp_minus_one(sums));
    visit(Statistic::kLabelLogit, sums[Op::kLabelLogit]);
    visit(Statistic::kShiftedLogitSum, sums[Op::kShiftedLogitSum]);
    visit(Statistic::kWeightSum, sums[Op::kWeightSum]);
  }
};

template <class Traits>
struct EntropyState : BasicState<Traits, Entropy> {
  using Base = BasicState<Traits, Entropy>;
  using Base::row_max;

  static constexpr uint32_t kNoColumn = ~0u;  // -1 as an int32.
  uint32_t argmax;                            // The first column that holds row_max.

  __device__ static EntropyState make_empty() { return {Base::make_empty(), kNoColumn}; }

  __device__ void accumulate_fragment(auto& fragment) {
    const auto old_max = row_max;
    Base::accumulate_fragment(fragment);
    if (fragment.is_valid && (row_max > old_max || argmax == kNoColumn)) {
      for (int i = Traits::kVectorWidth - 1; i >= 0; --i) {
        if (fragment.logits[i] == row_max) argmax = fragment.column + i;
      }
    }
  }

  __device__ void merge_state(const EntropyState& other) {
    if (other.row_max >= row_max)
      argmax = other.row_max > row_max ? other.argmax : min(argmax, other.argmax);
    Base::merge_state(other);
  }

  __device__ void merge_in_warp(int lane_count, int step) {
    const auto old_max = row_max;
    Base::merge_in_warp(lane_count, step);
    argmax = reduce_in_warp(
        old_max == row_max ? argmax : kNoColumn, lane_count,
        [](uint32_t a, uint32_t b) { return min(a, b); }, step);
  }

  __device__ void for_each_field(auto visit) const {
    Base::for_each_field(visit);
    visit(Statistic::kEntropySum, Base::sums[Entropy::kEntropySum]);
  }
};

// Two online softmaxes, and the sum that couples them.
template <class Traits>
struct DivergenceState {
  using Part = OpState<LogSoftmax, Traits>;
  using Accumulator = typename Traits::Accumulator;

  Part logits;
  Part targets;
  Accumulator divergence_sum;

  __device__ static DivergenceState make_empty() {
    return {Part::make_empty(), Part::make_empty(), 0};
  }

  __device__ void accumulate_fragment(auto& fragment) {
    if (fragment.is_valid != kFullMask<Traits::kVectorWidth>) {
      fill_masked(fragment.is_valid, fragment.logits, kMinusInfinity);
      fill_masked(fragment.is_valid, fragment.targets, kMinusInfinity);
    }
    const DivergenceState old = *this;
    logits.accumulate_values(fragment.logits, {});
    targets.accumulate_values(fragment.targets, {});
    divergence_sum = rescale_divergence(old);
    for (int i = 0; i < Traits::kVectorWidth; ++i) {
      const Accumulator target = targets.shift_input(fragment.targets[i]);
      if (const Accumulator weight = compute_exp(target); weight != 0)
        divergence_sum += weight * (target - logits.shift_input(fragment.logits[i]));
    }
  }

  __device__ void merge_state(const DivergenceState& other) {
    const DivergenceState old = *this;
    logits.merge_state(other.logits);
    targets.merge_state(other.targets);
    divergence_sum = rescale_divergence(old) + rescale_divergence(other);
  }

  __device__ void merge_in_warp(int lane_count, int step) {
    const DivergenceState old = *this;
    logits.merge_in_warp(lane_count, step);
    targets.merge_in_warp(lane_count, step);
    divergence_sum = reduce_in_warp(
        rescale_divergence(old), lane_count, [](auto a, auto b) { return a + b; }, step);
  }

  __device__ void for_each_field(auto visit) const {
    visit(Statistic::kRowMax, logits.get_finite_max());
    visit(Statistic::kSumExpMinusOne, LogSoftmax::get_sum_exp_minus_one(logits.sums));
    visit(Statistic::kTargetMax, targets.get_finite_max());
    visit(Statistic::kTargetSumExpMinusOne, LogSoftmax::get_sum_exp_minus_one(targets.sums));
    visit(Statistic::kDivergenceSum, divergence_sum);
  }

 private:
  // Returns the divergence_sum of `part`, relative to the maxima of this state.
  __device__ Accumulator rescale_divergence(const DivergenceState& part) const {
    const Accumulator target_delta = part.targets.row_max - targets.row_max;
    return rescale_weighted_sum(part.divergence_sum, part.targets.sums, target_delta,
                                target_delta - (part.logits.row_max - logits.row_max));
  }
};

template <class Traits>
using StatisticsState = conditional_t<
    Traits::kKind == StatisticsKind::kTargetLogits, DivergenceState<Traits>,
    conditional_t<
        Traits::kKind == StatisticsKind::kEntropy, EntropyState<Traits>,
        BasicState<Traits, conditional_t<Traits::kHasTargets, WeightedLogSumExp, LogSumExp>>>>;

}  // namespace jaxsoftmax
