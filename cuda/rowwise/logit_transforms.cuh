// Scale, softcap, bias and min_logit, with derivatives, as in jaxsoftmax/_rowwise/transforms.py.
#pragma once

#include "common/math.cuh"
#include "common/vector.cuh"
#include "rowwise/params.h"

namespace jaxsoftmax {

// ScalarParams in the accumulator type, converted once on the host instead of by every thread.
template <class T>
struct LogitConstants {
  T softcap;
  T inverse_softcap;
  T min_logit;
  T empty_row_output;
  bool has_transforms;

  explicit LogitConstants(const OperandParams& operands)
      : softcap(operands.scalars.softcap),
        inverse_softcap(1 / operands.scalars.softcap),
        min_logit(operands.scalars.min_logit),
        empty_row_output(operands.scalars.empty_row_output),
        has_transforms(operands.has_transforms()) {}

  // Returns the output value for the masked elements of a row.
  template <class State>
  __device__ T get_masked_output(const State& row) const {
    using Op = typename State::Op;
    return !Op::kIsGradient && row.is_empty() ? empty_row_output : Op::kMaskedOutput;
  }
};

template <class Traits>
using KernelConstants = LogitConstants<typename Traits::Accumulator>;

// In most fragments every |value| is below the cap, which halves the work.
template <class T, size_t kWidth>
__device__ void apply_softcap(Fragment<T, kWidth>& values, const LogitConstants<T>& constants) {
  const T cap = constants.softcap, inverse = constants.inverse_softcap;
  if constexpr (is_same_v<T, float>) {
    float max_magnitude = 0;
    for (const float value : values) max_magnitude = fmax(max_magnitude, fabs(value));
    if (max_magnitude < cap) {
      for (float& value : values) value = compute_small_softcap(value, inverse);
      return;
    }
  }
  for (T& value : values) value = compute_softcap(value, cap, inverse);
}

// apply_softcap() at the accuracy that `Result` needs. The error of compute_fast_softcap() changes
// a 16-bit result by less than a fifth of an ulp.
template <class Result, class T, size_t kWidth>
__device__ void apply_softcap_for(Fragment<T, kWidth>& values, const LogitConstants<T>& constants) {
  const T cap = constants.softcap, inverse = constants.inverse_softcap;
  if (sizeof(Result) == 2 && cap <= 128) {
    for (T& value : values) value = compute_fast_softcap(value, cap, inverse);
  } else {
    apply_softcap(values, constants);
  }
}

// 1 - tanh^2, in a form that is exactly 0 at the cap.
template <class T>
__device__ T get_softcap_slope(T capped, const LogitConstants<T>& constants) {
  const T cap = constants.softcap, inverse = constants.inverse_softcap;
  return (cap - capped) * inverse * ((cap + capped) * inverse);
}

// Calls visit(T{}), where T is the element type of the bias.
template <class Traits, class Visit>
__device__ void dispatch_bias(const OperandParams& operands, Visit visit) {
  if (sizeof(typename Traits::Logit) < sizeof(typename Traits::Accumulator) &&
      !operands.bias_is_wider) {
    visit(typename Traits::Logit{});
  } else {
    visit(typename Traits::Accumulator{});
  }
}

// A fragment of logits, with the forward and backward pass of the transforms.
template <class Traits>
class LogitFragment {
 public:
  static constexpr int kWidth = Traits::kVectorWidth;
  using Accumulator = typename Traits::Accumulator;
  using Values = Fragment<Accumulator, kWidth>;

  __device__ LogitFragment(const Values& inputs, Accumulator scale,
                           const KernelConstants<Traits>& constants)
      : constants_(constants) {
    for (int i = 0; i < kWidth; ++i) values[i] = multiply_rounded(inputs[i], scale);
  }

  // Applies softcap, bias and min_logit, in that order.
  __device__ void apply_transforms(auto add_bias) {
    if (constants_.softcap != 0) cap_logits();
    add_bias(values);
    if (constants_.min_logit != kMinusInfinity) clamp_logits();
  }

  // The chain rule in two steps, between which the gradient is that of the bias.
  __device__ void backprop_clamp(Values& gradient) const {
    if (unclamped_ != kFullMask<kWidth>) fill_masked(unclamped_, gradient, 0);
  }
  __device__ void backprop_softcap(Values& gradient) const {
    if (constants_.softcap == 0) return;
    for (int i = 0; i < kWidth; ++i) gradient[i] *= get_softcap_slope(capped_[i], constants_);
  }

  Values values;

 private:
  __device__ void cap_logits() {
    apply_softcap_for<typename Traits::Cotangent>(values, constants_);
    capped_ = values;
  }

  // Unlike fmax, the comparison propagates NaN.
  __device__ void clamp_logits() {
    for (int i = 0; i < kWidth; ++i) {
      if (values[i] < constants_.min_logit) {
        values[i] = constants_.min_logit;
        unclamped_ &= ~(1 << i);
      }
    }
  }

  const KernelConstants<Traits>& constants_;
  Values capped_;
  PredicateMask unclamped_ = kFullMask<kWidth>;
};

}  // namespace jaxsoftmax
