#include <algorithm>
#include <cuda/std/bit>
#include <future>
#include <stdexcept>

#include "common/constants.h"
#include "common/device.h"

namespace jaxsoftmax {
namespace {

constexpr int kFirstClusterArchitecture = 900;

// Compiled for the default architectures, so the driver selects its code as for any other kernel.
__global__ void probe_kernel() {}

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int get_attribute(cudaDeviceAttr attribute, int ordinal) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, ordinal));
  return value;
}

// Assumes that each block occupies a whole SM, so the result holds for every launch configuration.
int query_max_cluster_size(int ordinal) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
  if (10 * attributes.ptxVersion < kFirstClusterArchitecture) return 1;
  const int max_bytes = get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
  check_cuda(
      cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_bytes));
  check_cuda(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const cudaLaunchConfig_t config{
      .gridDim = kMaxClusterSize, .blockDim = kMaxThreads, .dynamicSmemBytes = size_t(max_bytes)};
  int cluster_size;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&cluster_size, probe_kernel, &config));
  return cuda::std::bit_floor(unsigned(std::clamp(cluster_size, 1, kMaxClusterSize)));
}

DeviceProperties query_on_this_thread(int ordinal) {
  check_cuda(cudaSetDevice(ordinal));
  return {
      .sm_count = get_attribute(cudaDevAttrMultiProcessorCount, ordinal),
      .shared_memory_bytes = get_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, ordinal),
      .max_cluster_size = query_max_cluster_size(ordinal),
      .compute_capability = 10 * get_attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                            get_attribute(cudaDevAttrComputeCapabilityMinor, ordinal),
  };
}

}  // namespace

DeviceProperties query_device(int ordinal) {
  // On a thread of its own, since setting the caller's device back could create a context on GPU 0.
  return std::async(std::launch::async, query_on_this_thread, ordinal).get();
}

bool has_cluster_code() { return std::max({__CUDA_ARCH_LIST__}) >= kFirstClusterArchitecture; }

}  // namespace jaxsoftmax
