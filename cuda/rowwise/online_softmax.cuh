// Online softmax: the mergeable state of part of a row, and the Op policies that define its sums.
// Every Op accumulates sums over a row, derives a row constant, and maps each element with it:
//
//   accumulate(sums, value, cotangent)          adds one element to the sums
//   rescale_sums(sums, max_delta)               follows row_max; max_delta = old - new
//   get_row_constant(sums)                      returns what every output of the row needs
//   compute_output(value, cotangent, constant)  returns one output element
//
// `value` is the logit minus row_max, or the probability if !kReadsLogits. A masked element enters
// as kMaskedInput with a zero cotangent.
#pragma once

#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace jaxsoftmax {

struct OpDefaults {
  static constexpr bool kReadsLogits = true;
  static constexpr bool kIsGradient = false;
  static constexpr float kMaskedInput = kMinusInfinity;
  static constexpr float kMaskedOutput = 0;
  static constexpr bool kAllowsInfiniteLogits = false;
};

struct Softmax : OpDefaults {
  enum { kSumExp, kSumCount };

  __device__ static void accumulate(auto& sums, auto value, auto) {
    sums[kSumExp] += compute_exp(value);
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    sums[kSumExp] *= compute_exp(max_delta);
  }
  __device__ static auto get_row_constant(const auto& sums) {
    return compute_reciprocal(sums[kSumExp]);
  }
  __device__ static auto compute_output(auto value, auto, auto inverse_sum_exp) {
    return compute_exp(value) * inverse_sum_exp;
  }
};

// If one logit dominates, its output is about minus the sum_exp of the other logits, which adding
// exp(0) = 1 would round away. So the elements equal to row_max are counted separately.
struct LogSoftmax : OpDefaults {
  static constexpr float kMaskedOutput = kMinusInfinity;

  enum { kSumExpBelowMax, kMaxValueCount, kSumCount };

  __device__ static void accumulate(auto& sums, auto value, auto) {
    const auto exp_value = compute_exp(value);
    if (value == 0) {
      sums[kMaxValueCount] += exp_value;
    } else {
      sums[kSumExpBelowMax] += exp_value;
    }
  }
  __device__ static void rescale_sums(auto& sums, auto max_delta) {
    sums[kSumExpBelowMax] = (sums[kSumExpBelowMax] + sums[kMaxValueCount]) * compute_exp(max_delta);
    sums[kMaxValueCount] = 0;
  }
  __device__ static auto get_sum_exp_minus_one(const auto& sums) {
    return sums[kSumExpBelowMax] + (sums[kMaxValueCount] - 1);
  }
  __device__ static auto get_row_constant(const auto& sums) {
    return compute_log1p(get_sum_exp_minus_one(sums));
  }
  __device__ static auto compute_output(auto value, auto, auto log_sum_exp) {
    return value - log_sum_exp;
  }
};

// The compile-time parameters of a kernel.
template <class OpType, class LogitType, class Result>
struct KernelTraits {
  using Op = OpType;
  using Logit = LogitType;
  using Input = conditional_t<Op::kReadsLogits, Logit, Result>;
  using Cotangent = Result;
  using Output = conditional_t<Op::kIsGradient, Logit, Result>;
  using Accumulator = conditional_t<sizeof(Logit) == sizeof(double), double, float>;

  static constexpr int kVectorWidth =
      kVectorBytes / (sizeof(Logit) > sizeof(Result) ? sizeof(Logit) : sizeof(Result));
};

template <class Accumulator, bool kIsStored>
struct RowMax {
  Accumulator row_max;
};

// An op that reads no logits needs no row_max, which makes its state a third smaller.
template <class Accumulator>
struct RowMax<Accumulator, false> {
  static constexpr Accumulator row_max = 0;
};

template <class Traits>
struct SoftmaxState : RowMax<typename Traits::Accumulator, Traits::Op::kReadsLogits> {
  using Op = typename Traits::Op;
  using Accumulator = typename Traits::Accumulator;
  using Sums = cuda::std::array<Accumulator, Op::kSumCount>;

  using RowMax<Accumulator, Op::kReadsLogits>::row_max;
  Sums sums;

  // No finite logit is below kLowestMax, and unlike -inf it can be subtracted from -inf. row_max
  // ignores NaN, which reaches the output through the sums.
  static constexpr Accumulator kLowestMax = cuda::std::numeric_limits<Accumulator>::lowest();

  __device__ static SoftmaxState make_empty() {
    SoftmaxState state{};
    if constexpr (Op::kReadsLogits) state.row_max = kMinusInfinity;
    return state;
  }

  // Meaningful only if Op::kReadsLogits.
  __device__ bool is_empty() const { return row_max == kMinusInfinity; }

  __device__ Accumulator get_finite_max() const { return fmax(row_max, Accumulator(kLowestMax)); }

  __device__ static Sums add_sums(Sums left, const Sums& right) {
    for (int i = 0; i < Op::kSumCount; ++i) left[i] += right[i];
    return left;
  }

  __device__ void update_max(Accumulator new_max) {
    if constexpr (Op::kReadsLogits) {
      if (new_max > row_max) {
        Op::rescale_sums(sums, row_max - new_max);
        row_max = new_max;
      }
    }
  }

  // The online softmax update: needs no earlier pass over the row to find row_max.
  template <size_t kWidth>
  __device__ void accumulate_values(const Fragment<Accumulator, kWidth>& inputs,
                                    const Fragment<Accumulator, kWidth>& cotangents) {
    Accumulator fragment_max = kLowestMax;
    for (const Accumulator input : inputs) fragment_max = fmax(fragment_max, input);
    update_max(fragment_max);
    if constexpr (Op::kAllowsInfiniteLogits) {
      // Logits of +inf share the probability equally, so inf - inf counts as 0.
      if (fragment_max == -kMinusInfinity) {
        for (int i = 0; i < kWidth; ++i) {
          Op::accumulate(sums, inputs[i] == fragment_max ? Accumulator(0) : shift_input(inputs[i]),
                         cotangents[i]);
        }
        return;
      }
    }
    for (int i = 0; i < kWidth; ++i) Op::accumulate(sums, shift_input(inputs[i]), cotangents[i]);
  }

  __device__ Accumulator shift_input(Accumulator input) const {
    return Op::kReadsLogits ? input - row_max : input;
  }

  // Requires the state of the whole row.
  template <size_t kWidth, class RowConstant>
  __device__ Fragment<Accumulator, kWidth> compute_outputs(
      const Fragment<Accumulator, kWidth>& inputs, Fragment<Accumulator, kWidth> cotangents,
      RowConstant constant) const {
    for (int i = 0; i < kWidth; ++i)
      cotangents[i] = Op::compute_output(shift_input(inputs[i]), cotangents[i], constant);
    return cotangents;
  }

  __device__ void merge_state(SoftmaxState other) {
    update_max(other.row_max);
    accumulate_state(other);
  }

  // merge_state() for other.row_max <= row_max.
  __device__ void accumulate_state(SoftmaxState other) {
    other.update_max(row_max);
    sums = add_sums(sums, other.sums);
  }

  __device__ Accumulator reduce_max(int lane_count, int step = 1) const {
    return reduce_in_warp(row_max, lane_count, [](auto a, auto b) { return fmax(a, b); }, step);
  }

  // row_max must already be equal in all the lanes.
  __device__ void reduce_sums(int lane_count, int step = 1) {
    // A shuffle takes up to 32 bytes.
    if constexpr (sizeof(Sums) <= 32) {
      sums = reduce_in_warp(sums, lane_count, [](Sums a, Sums b) { return add_sums(a, b); }, step);
    } else {
      for (Accumulator& sum : sums)
        sum = reduce_in_warp(sum, lane_count, [](auto a, auto b) { return a + b; }, step);
    }
  }

  __device__ void merge_in_warp(int lane_count, int step = 1) {
    if constexpr (Op::kReadsLogits) update_max(reduce_max(lane_count, step));
    reduce_sums(lane_count, step);
  }
};

}  // namespace jaxsoftmax
