// The part of a row that one block of a cluster processes, and access to the other blocks.
#pragma once

#include "common/fast_divmod.h"
#include "common/math.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"
#include "sampling/params.h"

namespace jaxsoftmax::sampling {

// The blocks of one row. Code for an architecture without clusters only runs with a size of 1.
struct RowCluster {
  int size;

  __device__ int get_row() const { return blockIdx.x / size; }
  __device__ int get_rank() const { return blockIdx.x % size; }

  __device__ void synchronize() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cg::cluster_group::sync();
#endif
    __syncthreads();
  }

  // Maps an address in this block's shared memory to block `rank`.
  template <class T>
  __device__ T* map_address(T* address, int rank) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cg::cluster_group::map_shared_rank(address, rank);
#endif
    return address;
  }

  // Combines the blocks' values at `address`. The cluster must synchronize before the call, and
  // again before a block overwrites its value or exits.
  template <class T, class Combine>
  __device__ T all_reduce(T* address, T initial, Combine combine) const {
#pragma unroll 4
    for (int rank = 0; rank < size; ++rank) initial = combine(initial, *map_address(address, rank));
    return initial;
  }
};

// Both are multiples of kMaxSegmentSize, so a warp never holds part of a segment.
struct TileShape {
  int size;
  int cached_size;  // Of the leading part in shared memory. Each pass reloads the rest.
};

template <class T>
class RowTile {
 public:
  using Logits = Vector<T, kFragmentWidth>;

  // Copies the cached part to `cache`. The whole block must call it.
  __device__ RowTile(const T* row, int class_count, TileShape shape, int rank, T* cache)
      : first_column_(rank * shape.size),
        size_(max(min(class_count - first_column_, shape.size), 0)),
        cached_size_(min(get_padded_size(), shape.cached_size)),
        source_(row + first_column_),
        cache_(pin_to_register(cache)) {
    const int stop = min(size_, cached_size_);
    const int vector_stop = is_vector_aligned(source_) ? stop - stop % kFragmentWidth : 0;
    for (int i = threadIdx.x * kCopyWidth; i < vector_stop; i += kThreadCount * kCopyWidth)
      copy_async<kCopyWidth>(cache + i, source_ + i);
    __pipeline_commit();
    copy_elements(cache, source_, vector_stop + threadIdx.x, stop, kThreadCount);
    if (const int i = stop + threadIdx.x; i < cached_size_) cache[i] = T(kMinusInfinity);
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  // Calls visit(first column, logits) with whole warps. Columns past the row's end hold -inf.
  __device__ void for_each_fragment(auto visit) const {
    constexpr int kStep = kThreadCount * kFragmentWidth;
#pragma unroll 1
    for (int i = threadIdx.x * kFragmentWidth; i < get_padded_size(); i += kStep) {
      const Words words = i < cached_size_ ? get_words(cache_[i]) : load_uncached(i);
      visit(first_column_ + i, reinterpret_cast<const Logits&>(words));
    }
  }

 private:
  static constexpr int kCopyWidth = kVectorBytes / sizeof(T);

  // As a Logits, a value that comes from several branches would be unpacked and packed again.
  using Words = Vector<uint32_t, sizeof(Logits) / sizeof(uint32_t)>;

  __device__ static Words get_words(const auto& logits) {
    return reinterpret_cast<const Words&>(logits);
  }

  __device__ int get_padded_size() const {
    return ceil_div(size_, kMaxSegmentSize) * kMaxSegmentSize;
  }

  __device__ Words load_uncached(int index) const {
    if (is_vector_aligned(source_) && index + kFragmentWidth <= size_)
      return get_words(source_[index]);
    Logits logits;
    for (int i = 0; i < kFragmentWidth; ++i)
      logits.values[i] = index + i < size_ ? source_[index + i] : T(kMinusInfinity);
    return get_words(logits);
  }

  int first_column_;
  int size_;
  int cached_size_;
  const T* source_;
  const T* cache_;
};

}  // namespace jaxsoftmax::sampling
