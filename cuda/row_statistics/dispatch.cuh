// The compile-time parameters of the stream kernels, and their selection for a call.
#pragma once

#include "common/launch.cuh"
#include "row_statistics/params.h"
#include "rowwise/logit_transforms.cuh"
#include "rowwise/online_softmax.cuh"

namespace jaxsoftmax {

template <StatisticsKind kKindValue, class Logit, class TargetType = Logit>
struct StatisticsTraits : KernelTraits<LogSoftmax, Logit, TargetType> {
  using Target = TargetType;

  static constexpr StatisticsKind kKind = kKindValue;
  static constexpr bool kHasScale = kKind != StatisticsKind::kBasic;
  static constexpr bool kHasTargets = has_targets(kKind);
};

// Only StatisticsKind::kBasic has separate kernels for calls with and without a softcap.
template <class Traits, bool kAllowsSoftcap>
__device__ bool has_softcap(const KernelConstants<Traits>& constants) {
  return kAllowsSoftcap && (Traits::kKind == StatisticsKind::kBasic || constants.softcap != 0);
}

// Applies the scale and the softcap. `Result` is the type whose accuracy the softcap must have.
template <class Traits, bool kAllowsSoftcap, class Result, class T, size_t kWidth>
__device__ void transform_logits(Fragment<T, kWidth>& logits, T scale,
                                 const LogitConstants<T>& constants) {
  if constexpr (Traits::kHasScale) {
    for (T& logit : logits) logit = multiply_rounded(logit, scale);
  }
  if (has_softcap<Traits, kAllowsSoftcap>(constants)) apply_softcap_for<Result>(logits, constants);
}

// Returns visit.operator()<Traits, kIsContiguous, kAllowsSoftcap>().
cudaError_t dispatch_stream_kernel(const KernelParams& params, StatisticsKind kind, auto visit) {
  using enum StatisticsKind;
  if (has_targets(kind)) {
    return dispatch_dtype_pair(
        params.logit_type, params.result_type, [&]<class Logit, class Target>(Logit, Target) {
          using SoftLabels = StatisticsTraits<kSoftLabels, Logit, Target>;
          using TargetLogits = StatisticsTraits<kTargetLogits, Logit, Target>;
          return kind == kSoftLabels ? visit.template operator()<SoftLabels, true, true>()
                                     : visit.template operator()<TargetLogits, true, false>();
        });
  }
  const auto dispatch_layout = [&]<class Traits, bool kAllowsSoftcap>() {
    return params.dims.has_contiguous_rows()
               ? visit.template operator()<Traits, true, kAllowsSoftcap>()
               : visit.template operator()<Traits, false, kAllowsSoftcap>();
  };
  return dispatch_dtype(params.logit_type, [&]<class Logit>(Logit) {
    if (kind == kEntropy)
      return dispatch_layout.template operator()<StatisticsTraits<kEntropy, Logit>, true>();
    using Basic = StatisticsTraits<kBasic, Logit>;
    return params.operands.scalars.softcap != 0
               ? dispatch_layout.template operator()<Basic, true>()
               : dispatch_layout.template operator()<Basic, false>();
  });
}

}  // namespace jaxsoftmax
