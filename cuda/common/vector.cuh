// Vectorized and predicated memory access, and conversion to and from the accumulator type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include <cuda/std/array>
#include <cuda/std/type_traits>

#include "common/constants.h"

namespace jaxsoftmax {

using cuda::std::conditional_t;
using cuda::std::is_same_v;

// The elements that one thread processes at a time, in registers. Need not be adjacent in memory.
template <class T, size_t kWidth>
using Fragment = cuda::std::array<T, kWidth>;

// Adjacent elements that one instruction loads or stores.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < kVectorBytes ? sizeof(T) * kWidth : kVectorBytes) Vector {
  T values[kWidth];
};

template <int kWidth, class T>
__device__ Vector<T, kWidth> load_vector(const T* address) {
  return *reinterpret_cast<const Vector<T, kWidth>*>(address);
}

template <int kWidth, class T>
__device__ void store_vector(T* address, Vector<T, kWidth> vector) {
  *reinterpret_cast<Vector<T, kWidth>*>(address) = vector;
}

// Copies one vector from global to shared memory with cp.async.
template <int kWidth, class T>
__device__ void copy_async(T* destination, const T* source) {
  constexpr int kBytes = alignof(Vector<T, kWidth>);
  for (int i = 0; i < kWidth; i += kBytes / sizeof(T)) {
    __pipeline_memcpy_async(destination + i, source + i, kBytes);
  }
}

// Copies the elements at `index`, `index + step`, ... below `stop`, for arrays that are not
// vector-aligned. Each batch issues all its loads before its first store. Inlined, it would raise
// the kernels' register count from 32 to over 40, and lower their occupancy.
template <class T>
__device__ __noinline__ void copy_elements(T* destination, const T* source, int index, int stop,
                                           int step) {
  constexpr int kBatchSize = sizeof(T) < 8 ? 8 : 4;
#pragma unroll 1
  for (; index < stop; index += kBatchSize * step) {
    T batch[kBatchSize];
    for (int i = 0; i < kBatchSize; ++i) batch[i] = source[min(index + i * step, stop - 1)];
    for (int i = 0; i < kBatchSize; ++i) {
      if (index + i * step < stop) destination[index + i * step] = batch[i];
    }
  }
}

// One predicate bit per element of a vector or fragment.
using PredicateMask = uint32_t;

template <int kWidth>
constexpr PredicateMask kFullMask = (1 << kWidth) - 1;

// Sets the bits of the elements [begin, end). The range may extend outside [0, kWidth).
template <int kWidth>
__device__ PredicateMask make_range_mask(int begin, int end) {
  // Unlike <<, this shift is defined for any distance.
  const auto mask_from = [](int first) { return __funnelshift_lc(0, ~0u, max(first, 0)); };
  return mask_from(begin) & ~mask_from(end) & kFullMask<kWidth>;
}

// Clamps an offset from the start of a tile to [0, 2^30], which contains every tile.
__device__ inline int saturate_offset(int64_t offset) {
  constexpr int kLimit = 1 << 30;
  return uint64_t(offset) < kLimit ? int(offset) : offset < 0 ? 0 : kLimit;
}

template <class T, size_t kWidth>
__device__ void fill_masked(PredicateMask mask, Fragment<T, kWidth>& values,
                            cuda::std::type_identity_t<T> fill) {
  for (int i = 0; i < kWidth; ++i) values[i] = mask >> i & 1 ? values[i] : fill;
}

// Adds bytes, because the compiler would otherwise keep an index and scale it for each element.
template <class T>
__device__ T* advance_pointer(T* address, int64_t element_count) {
  return (T*)((const char*)address + element_count * int64_t{sizeof(T)});
}

// Predicated, strided load and store: element i is at address[i * step].
template <int kWidth, class T>
__device__ Vector<T, kWidth> gather_vector(const T* address, int step, PredicateMask mask) {
  Vector<T, kWidth> vector;
  for (int i = 0; i < kWidth; ++i, address = advance_pointer(address, step))
    vector.values[i] = mask >> i & 1 ? *address : T{};
  return vector;
}

template <int kWidth, class T>
__device__ void scatter_vector(T* address, int step, Vector<T, kWidth> vector, PredicateMask mask) {
  for (int i = 0; i < kWidth; ++i, address = advance_pointer(address, step)) {
    if (mask >> i & 1) *address = vector.values[i];
  }
}

// The 16-bit types compare and convert two at a time.
template <class T, int kWidth>
constexpr bool kIsPaired = sizeof(T) == 2 && kWidth % 2 == 0;

template <class T>
using Pair = conditional_t<is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class Accumulator, class T, int kWidth>
__device__ Fragment<Accumulator, kWidth> widen_vector(const Vector<T, kWidth>& vector) {
  Fragment<Accumulator, kWidth> values;
  if constexpr (kIsPaired<T, kWidth> && is_same_v<T, __nv_bfloat16>) {
    // One instruction for each element; the toolkit's conversion takes two for the upper half.
    const auto* words = reinterpret_cast<const uint32_t*>(vector.values);
    for (int i = 0; i < kWidth / 2; ++i) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
    }
  } else {
    for (int i = 0; i < kWidth; ++i) values[i] = vector.values[i];
  }
  return values;
}

template <class T, class Accumulator, size_t kWidth>
__device__ Vector<T, kWidth> narrow_vector(const Fragment<Accumulator, kWidth>& values) {
  Vector<T, kWidth> vector;
  if constexpr (kIsPaired<T, kWidth>) {
    auto* pairs = reinterpret_cast<Pair<T>*>(vector.values);
    for (int i = 0; i < kWidth / 2; ++i) {
      if constexpr (is_same_v<T, __half>) {
        pairs[i] = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      } else {
        pairs[i] = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
      }
    }
  } else {
    for (int i = 0; i < kWidth; ++i) vector.values[i] = T(values[i]);
  }
  return vector;
}

// Returns the maximum element, ignoring NaN.
template <class Accumulator, class T, int kWidth>
__device__ Accumulator find_max(const Vector<T, kWidth>& vector) {
  if constexpr (kIsPaired<T, kWidth>) {
    const auto* pairs = reinterpret_cast<const Pair<T>*>(vector.values);
    Pair<T> maximum = pairs[0];
    for (int i = 1; i < kWidth / 2; ++i) maximum = __hmax2(maximum, pairs[i]);
    return Accumulator(__hmax(maximum.x, maximum.y));
  } else {
    Accumulator maximum = vector.values[0];
    for (int i = 1; i < kWidth; ++i) maximum = fmax(maximum, Accumulator(vector.values[i]));
    return maximum;
  }
}

__device__ inline char* get_dynamic_shared_memory() {
  extern __shared__ __align__(128) char storage[];
  return storage;
}

// Stops the compiler from rematerializing `value` in every iteration of a loop.
__device__ inline int pin_to_register(int value) {
  asm("" : "+r"(value));
  return value;
}

// Pins a shared-memory pointer, whose base address comes from a slow special register.
template <class T>
__device__ T* pin_to_register(T* pointer) {
  return static_cast<T*>(
      __cvta_shared_to_generic(uint32_t(pin_to_register(int(__cvta_generic_to_shared(pointer))))));
}

}  // namespace jaxsoftmax
