// The PTX instructions of Ampere that CCCL does not wrap.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jaxsoftmax::attention {

// An address in the shared state space.
using SharedAddress = uint32_t;

// The dynamic shared memory. The swizzle of TMA and wgmma repeats every 1024 bytes of address.
__device__ inline SharedAddress get_shared_memory() {
  extern __shared__ __align__(1024) char attention_storage[];
  return __cvta_generic_to_shared(attention_storage);
}

template <class T>
__device__ T& access_shared(SharedAddress address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes. If `is_read` is 0, writes zeros without reading `source`.
__device__ inline void copy_vector_async(SharedAddress destination, const void* source,
                                         uint32_t is_read) {
  asm volatile(
      "{ .reg .pred ignores; setp.eq.u32 ignores, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, ignores; }" ::"r"(destination),
      "l"(source), "r"(is_read)
      : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four matrices of 8 rows of 16 bytes. Lane i gives the address of row i.
template <bool kIsTransposed>
__device__ void load_matrices(uint32_t (&result)[4], SharedAddress address) {
#define JAXSOFTMAX_LDMATRIX(modifier)                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(result[0]), "=r"(result[1]), "=r"(result[2]), "=r"(result[3])        \
               : "r"(address))
  if constexpr (kIsTransposed) {
    JAXSOFTMAX_LDMATRIX(".trans");
  } else {
    JAXSOFTMAX_LDMATRIX("");
  }
#undef JAXSOFTMAX_LDMATRIX
}

// Adds a 16 x 8 product over 32 bytes of elements. `top` and `bottom` point to two accumulators
// each, in the rows `quad` and `quad + 8`. float operands are truncated to TF32.
template <class Element>
__device__ void multiply_add(float* top, float* bottom, const uint32_t (&a)[4], uint32_t b0,
                             uint32_t b1) {
#define JAXSOFTMAX_MMA(shape, type)                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type        \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"   \
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    JAXSOFTMAX_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    JAXSOFTMAX_MMA("m16n8k16", "bf16");
  } else {
    JAXSOFTMAX_MMA("m16n8k8", "tf32");
  }
#undef JAXSOFTMAX_MMA
}

}  // namespace jaxsoftmax::attention
