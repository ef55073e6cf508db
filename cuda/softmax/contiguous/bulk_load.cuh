// Loads a range of the flattened arrays to shared memory, by bulk copy (cp.async before sm_90).
// Copying ranges instead of rows keeps global accesses wide and aligned at any row length.
#pragma once

#include <cuda/barrier>
#include <cuda/ptx>
#include <nv/target>

#include "common/vector.cuh"
#include "softmax/contiguous/partition.cuh"
#include "softmax/shared_storage.cuh"

namespace jaxsoftmax {

// The whole block must make each call. Only warp scope allocates memory for get_output().
template <class Traits>
class BulkLoader : public SharedArrays<Traits> {
  using Arrays = SharedArrays<Traits>;

 public:
  using typename Arrays::Output;

  __device__ BulkLoader(const KernelParams& params, const LaunchConfig& config)
      : Arrays(get_dynamic_shared_memory(), get_tile_capacity(config)), params_(params) {
    if (threadIdx.x == 0) init(&get_barrier(), blockDim.x);
    __syncthreads();
  }

  // Starts the asynchronous load of `range`; wait_for_load() completes it.
  __device__ void start_load(const TileRange& range) const {
    load_array(this->get_input(), params_.input, range);
    if constexpr (Traits::Op::kIsGradient)
      load_array(this->get_cotangent(), params_.cotangent, range);
  }

  // start_load() for shared memory that the block has already used.
  __device__ void start_reload(const TileRange& range) const {
    NV_IF_TARGET(NV_PROVIDES_SM_90, (cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);))
    __syncthreads();
    start_load(range);
  }

  __device__ void wait_for_load() const { get_barrier().arrive_and_wait(); }

  // Copies get_output() to `range` in global memory.
  __device__ void store_tile(const TileRange& range) const {
    Output* const destination = static_cast<Output*>(params_.output) + range.origin;
    __syncthreads();
    range.partition_stores<kVectorBytes / sizeof(Output)>(params_.output, [&](auto partition) {
      partition.for_each_vector([&](int index, auto width) {
        store_vector(destination + index, load_vector<width>(this->get_output() + index));
      });
    });
  }

 private:
  using Barrier = cuda::barrier<cuda::thread_scope_block>;

  __device__ static Barrier& get_barrier() {
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ Barrier storage;
    return storage;
  }

  // The vectors of an aligned array are copied asynchronously. They may include elements of the
  // adjacent ranges, but must not pass the end of the array.
  template <class T>
  __device__ void load_array(T* destination, const void* array, const TileRange& range) const {
    constexpr int kWidth = kVectorBytes / sizeof(T);
    const T* const source = static_cast<const T*>(array) + range.origin;
    const int64_t available = params_.row_count * params_.column_count - range.origin;
    const int vector_stop =
        is_vector_aligned(array) ? min(int64_t{range.stop + kWidth - 1}, available) & -kWidth : 0;
    if (vector_stop > 0) copy_vectors(destination, source, vector_stop);
    copy_elements(destination, source, vector_stop + threadIdx.x, range.stop, blockDim.x);
  }

  // cuda::memcpy_async emits the .shared::cluster form of the bulk copy, which sm_120 implements as
  // a driver system call. cuda::ptx has the .shared::cta form from CUDA 12.9.
  template <class T>
  __device__ static void copy_vectors(T* destination, const T* source, int element_count) {
    uint64_t* const handle = cuda::device::barrier_native_handle(get_barrier());
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12090
    if (threadIdx.x == 0) {
      const uint32_t byte_count = element_count * sizeof(T);
      cuda::ptx::cp_async_bulk(cuda::ptx::space_shared, cuda::ptx::space_global, destination,
                               source, byte_count, handle);
      cuda::device::barrier_expect_tx(get_barrier(), byte_count);
    }
#else
    constexpr int kWidth = kVectorBytes / sizeof(T);
    for (int index = threadIdx.x * kWidth; index < element_count; index += blockDim.x * kWidth) {
      copy_async<kWidth>(destination + index, source + index);
    }
    __pipeline_arrive_on(handle);
#endif
  }

  const KernelParams& params_;
};

}  // namespace jaxsoftmax
