#include <cooperative_groups.h>

#include "common/constants.h"
#include "common/memmove.h"

namespace jaxsoftmax {
namespace {

// The grid moves one chunk at a time, starting from the end where `destination` does not overlap
// `source`. A grid barrier separates the loads of a chunk from its stores.
__global__ void __launch_bounds__(kMaxThreads)
    memmove_kernel(uint16_t* destination, const uint16_t* source, int64_t count) {
  constexpr int kBatchSize = 16;
  const auto grid = cooperative_groups::this_grid();
  const int64_t thread_count = grid.size();
  for (int64_t chunk = 0; chunk < count; chunk += kBatchSize * thread_count) {
    const auto for_each_index = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        const int64_t offset = chunk + i * thread_count + grid.thread_rank();
        if (offset < count) visit(i, destination < source ? offset : count - 1 - offset);
      }
    };
    uint16_t batch[kBatchSize];
    for_each_index([&](int i, int64_t index) { batch[i] = source[index]; });
    grid.sync();
    for_each_index([&](int i, int64_t index) { destination[index] = batch[i]; });
  }
}

}  // namespace

cudaError_t launch_memmove(void* destination, const void* source, size_t byte_count,
                           cudaStream_t stream) {
  int device, sm_count;
  RETURN_IF_CUDA_FAILED(cudaGetDevice(&device));
  RETURN_IF_CUDA_FAILED(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
  int64_t count = byte_count / sizeof(uint16_t);
  void* arguments[] = {&destination, &source, &count};
  return cudaLaunchCooperativeKernel(memmove_kernel, sm_count, kMaxThreads, arguments, 0, stream);
}

}  // namespace jaxsoftmax
