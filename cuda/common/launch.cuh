// Kernel launch and dtype dispatch for all operator families.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/constants.h"

namespace jaxsoftmax {

struct LaunchShape {
  int64_t block_count;
  int thread_count;
  size_t shared_bytes;
  int cluster_size = 0;  // 0 for a launch without clusters.
  bool is_cooperative = false;
  size_t static_shared_bytes = kStaticSharedBytes;  // An upper bound.
};

cudaError_t launch_kernel(auto kernel, const LaunchShape& shape, cudaStream_t stream,
                          const auto&... arguments) {
  constexpr int kPortableClusterSize = 8;  // The limit without opting in.
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeIgnore};
  if (shape.cluster_size > 0) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(shape.cluster_size), 1, 1};
    if (shape.cluster_size > kPortableClusterSize) {
      RETURN_IF_CUDA_FAILED(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
  } else if (shape.is_cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  if (shape.shared_bytes + shape.static_shared_bytes > kDefaultSharedBytes) {
    // Opts in to the device limit, not to shared_bytes, so that concurrent launches do not race.
    int device, limit;
    RETURN_IF_CUDA_FAILED(cudaGetDevice(&device));
    RETURN_IF_CUDA_FAILED(
        cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    RETURN_IF_CUDA_FAILED(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               limit - shape.static_shared_bytes));
  }
  const cudaLaunchConfig_t config{.gridDim = unsigned(shape.block_count),
                                  .blockDim = unsigned(shape.thread_count),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = stream,
                                  .attrs = &attribute,
                                  .numAttrs = attribute.id != cudaLaunchAttributeIgnore};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Returns visit(T{}), where T is the C++ type for `dtype`.
cudaError_t dispatch_dtype(DType dtype, auto visit) {
  if (dtype == DType::kFloat16) return visit(__half{});
  if (dtype == DType::kBfloat16) return visit(__nv_bfloat16{});
  return dtype == DType::kFloat32 ? visit(float{}) : visit(double{});
}

// Returns visit(First{}, Second{}), for equal dtypes and for float32 with a 16-bit one.
cudaError_t dispatch_dtype_pair(DType first, DType second, auto visit) {
  return dispatch_dtype(first, [&]<class First>(First) {
    return dispatch_dtype(second, [&]<class Second>(Second) {
      if constexpr (std::is_same_v<First, Second> || sizeof(First) + sizeof(Second) == 4 + 2) {
        return visit(First{}, Second{});
      }
      return cudaErrorNotSupported;
    });
  });
}

}  // namespace jaxsoftmax
