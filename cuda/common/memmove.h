// memmove in device memory. cudaMemcpyAsync does not allow overlapping ranges.
#pragma once

#include <cuda_runtime_api.h>

namespace jaxsoftmax {

// Both addresses and `byte_count` must be even. Allocates nothing, so CUDA graphs can capture it.
cudaError_t launch_memmove(void* destination, const void* source, size_t byte_count,
                           cudaStream_t stream);

}  // namespace jaxsoftmax
