// Selects the compiled softmax kernel for a call's dtypes, and launches it for its ReductionScope.
#pragma once

#include "common/launch.cuh"
#include "softmax/gradient_ops.cuh"
#include "softmax/params.h"

namespace jaxsoftmax {

// Without options, only float16 results compute their gradient from the logits.
template <class Traits>
constexpr bool kHasBasicKernels = !is_same_v<typename Traits::Op, SoftmaxGradFromLogits> ||
                                  is_same_v<typename Traits::Cotangent, __half>;

// Returns visit(KernelTraits{}).
template <class Op, class Visit>
cudaError_t dispatch_traits(const KernelParams& params, Visit visit) {
  return dispatch_dtype_pair(
      params.logit_type, params.result_type, [&]<class Logit, class Result>(Logit, Result) {
        static_assert(sizeof(SoftmaxState<KernelTraits<Op, Logit, Result>>) <= kMaxStateBytes);
        return visit(KernelTraits<Op, Logit, Result>{});
      });
}

cudaError_t launch_in_scope(auto kernel, int64_t block_count, size_t shared_bytes,
                            cudaStream_t stream, const KernelParams& params,
                            const LaunchConfig& config, const auto&... extra) {
  const LaunchShape shape{block_count, config.thread_count, shared_bytes,
                          config.scope == ReductionScope::kCluster ? config.split_count : 0,
                          config.scope == ReductionScope::kGrid};
  return launch_kernel(kernel, shape, stream, params, config, extra...);
}

}  // namespace jaxsoftmax
