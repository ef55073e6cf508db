// Hardware constants, element types and CUDA error propagation, for host and device code.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#define RETURN_IF_CUDA_FAILED(call) \
  if (const cudaError_t status = (call); status != cudaSuccess) return status

namespace jaxsoftmax {

enum class DType { kFloat16, kBfloat16, kFloat32, kFloat64 };

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kDefaultSharedBytes = 48 * 1024;  // The limit per block without opting in.
constexpr size_t kStaticSharedBytes = 2 * 1024;    // More than any row kernel declares.
constexpr int kMaxClusterSize = 16;
constexpr int kVectorBytes = 16;
constexpr int kSectorBytes = 32;
constexpr int kMinAsyncCopyBytes = 4;

__host__ __device__ inline bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

}  // namespace jaxsoftmax
