// The kernel for the gradients of RowStatistics, as in jaxsoftmax/_ops/row_statistics/xla.py.
#include "row_statistics/dispatch.cuh"
#include "row_statistics/row_load.cuh"

namespace jaxsoftmax {
namespace {

// The gradients of one row's transformed logits and targets, from its maxima and cotangents.
template <class Traits>
class RowGradient {
  using enum StatisticsKind;
  using Accumulator = typename Traits::Accumulator;
  using Values = Fragment<Accumulator, Traits::kVectorWidth>;

 public:
  __device__ RowGradient(const StatisticsParams& statistics, int64_t row_count, int row) {
    const auto load_coefficient = [&](Statistic field, bool is_used = true) {
      const int index = is_used ? statistics.find_field(field) : -1;
      const auto* const coefficients = static_cast<const Accumulator*>(statistics.coefficients);
      return index < 0 ? 0 : __ldg(coefficients + index * row_count + row);
    };
    using enum Statistic;
    constexpr bool kIsDivergence = Traits::kKind == kTargetLogits;
    row_max_ = load_coefficient(kRowMax);
    sum_exp_ = load_coefficient(kSumExpMinusOne);
    label_ = load_coefficient(kLabelLogit, !Traits::kHasTargets);
    shifted_sum_ = load_coefficient(kShiftedLogitSum, !kIsDivergence) * kShiftedLogitScale;
    weight_sum_ = load_coefficient(kWeightSum, Traits::kKind == kSoftLabels);
    entropy_ = load_coefficient(kEntropySum, Traits::kKind == kEntropy);
    target_max_ = load_coefficient(kTargetMax, kIsDivergence);
    target_sum_exp_ = load_coefficient(kTargetSumExpMinusOne, kIsDivergence);
    divergence_ = load_coefficient(kDivergenceSum, kIsDivergence);
  }

  __device__ bool has_cotangent() const {
    return sum_exp_ != 0 || label_ != 0 || shifted_sum_ != 0 || weight_sum_ != 0 || entropy_ != 0 ||
           target_sum_exp_ != 0 || divergence_ != 0;
  }

  __device__ Values compute_logit_gradient(const Values& logits, const Values& targets,
                                           PredicateMask is_label) const {
    Values gradient, other_terms;
    for (int i = 0; i < Traits::kVectorWidth; ++i) {
      const Accumulator value = shift_logit(logits[i], row_max_), exp_value = compute_exp(value);
      other_terms[i] = shifted_sum_;
      if constexpr (Traits::kKind == kEntropy) {
        other_terms[i] += exp_value == 0 ? 0 : entropy_ * exp_value * (value + 1);
      } else if constexpr (Traits::kKind == kSoftLabels) {
        other_terms[i] *= targets[i];
      } else if constexpr (Traits::kKind == kTargetLogits) {
        other_terms[i] = -divergence_ * compute_exp(shift_logit(targets[i], target_max_));
      }
      gradient[i] = sum_exp_ * exp_value + other_terms[i];
    }
    if (!Traits::kHasTargets && is_label) {
      for (int i = 0; i < Traits::kVectorWidth; ++i) {
        if (is_label >> i & 1) gradient[i] = label_ + other_terms[i];
      }
    }
    return gradient;
  }

  __device__ Accumulator compute_target_gradient(Accumulator logit, Accumulator target) const {
    const Accumulator value = shift_logit(logit, row_max_);
    if constexpr (Traits::kKind == kSoftLabels) {
      return value == kMinusInfinity && target == 0 ? 0 : shifted_sum_ * value + weight_sum_;
    } else {
      const Accumulator target_value = shift_logit(target, target_max_);
      const Accumulator weight = compute_exp(target_value);
      const Accumulator slope = target_sum_exp_ + divergence_ * (target_value - value + 1);
      return weight == 0 ? 0 : weight * slope;
    }
  }

 private:
  // fmin maps inf - inf to 0. In a row with a NaN logit, the cotangents are NaN.
  __device__ static Accumulator shift_logit(Accumulator logit, Accumulator maximum) {
    return fmin(logit - maximum, Accumulator(0));
  }

  Accumulator row_max_, target_max_;
  Accumulator sum_exp_, label_, shifted_sum_, weight_sum_, entropy_, target_sum_exp_, divergence_;
};

template <class Traits, bool kIsContiguous, bool kAllowsSoftcap>
__global__ void __launch_bounds__(kStreamThreads, kResidentStreamBlocks)
    statistics_grad_kernel(const __grid_constant__ KernelParams params,
                           const __grid_constant__ LaunchConfig config,
                           const __grid_constant__ StatisticsParams statistics,
                           const __grid_constant__ KernelConstants<Traits> constants) {
  using Logit = typename Traits::Logit;
  using Target = typename Traits::Target;
  constexpr int kWidth = Traits::kVectorWidth;
  constexpr bool kIsDivergence = Traits::kKind == StatisticsKind::kTargetLogits;
  StreamLoader<Traits, kIsContiguous> loader(params, config, statistics, blockIdx.x);
  const RowGradient<Traits> row(statistics, params.row_count, loader.row);
  const auto scale = loader.load_scale();
  // A zero cotangent gives a zero gradient, also for NaN logits.
  if (!row.has_cotangent()) loader.ignore_row();

  loader.for_each_fragment([&]<class Values>(const auto& ref, Values logits, Values targets) {
    const auto store_gradient = [&]<class T>(T* array, bool is_scaled, auto compute_gradient) {
      Values gradient{};
      if (ref.is_valid) {
        gradient = compute_gradient();
        for (int i = 0; is_scaled && i < kWidth; ++i) gradient[i] *= scale;
        if (ref.is_valid != kFullMask<kWidth>) fill_masked(ref.is_valid, gradient, 0);
      }
      loader.store_fragment(array, ref, gradient);
    };
    if (ref.is_valid) {
      transform_logits<Traits, kAllowsSoftcap, Logit>(logits, scale, constants);
      if (kIsDivergence) transform_logits<Traits, false, Target>(targets, scale, constants);
    }
    if (!Traits::kHasTargets || params.output) {
      store_gradient(static_cast<Logit*>(params.output), Traits::kHasScale, [&] {
        Values gradient = row.compute_logit_gradient(logits, targets, ref.is_label);
        if (has_softcap<Traits, kAllowsSoftcap>(constants)) {
          for (int i = 0; i < kWidth; ++i) gradient[i] *= get_softcap_slope(logits[i], constants);
        }
        return gradient;
      });
    }
    if (Traits::kHasTargets && statistics.target_gradient) {
      store_gradient(static_cast<Target*>(statistics.target_gradient), kIsDivergence, [&] {
        Values gradient;
        for (int i = 0; i < kWidth; ++i)
          gradient[i] = row.compute_target_gradient(logits[i], targets[i]);
        return gradient;
      });
    }
  });
}

}  // namespace

cudaError_t launch_row_statistics_grad(const KernelParams& params, const LaunchConfig& config,
                                       const StatisticsParams& statistics, cudaStream_t stream) {
  const auto launch = [&]<class Traits, bool kIsContiguous, bool kAllowsSoftcap>() {
    return launch_kernel(statistics_grad_kernel<Traits, kIsContiguous, kAllowsSoftcap>,
                         {count_blocks(params, config), config.thread_count, 0}, stream, params,
                         config, statistics, KernelConstants<Traits>(params.operands));
  };
  return dispatch_stream_kernel(params, statistics.kind, launch);
}

}  // namespace jaxsoftmax
