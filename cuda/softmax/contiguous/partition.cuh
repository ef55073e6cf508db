// Partitions contiguous rows among blocks, tiles and threads.
#pragma once

#include <cuda/std/type_traits>

#include "rowwise/params.h"

namespace jaxsoftmax {

template <int kWidth>
using Width = cuda::std::integral_constant<int, kWidth>;

// One thread's indices of [begin, end). Aligned vectors are assigned round-robin; thread 0 also
// gets the unaligned head and thread 1 the tail. With thread_count = 1, a range that has a head or
// a tail is processed entirely element by element.
template <int kWidth>
class ThreadPartition {
 public:
  __device__ ThreadPartition(int begin, int end, int thread, int thread_count)
      : vector_stride_(thread_count * kWidth) {
    const bool has_vectors = thread_count > 1 || ((begin | end) & (kWidth - 1)) == 0;
    const int vectors_begin = has_vectors ? min((begin + kWidth - 1) & -kWidth, end) : end;
    vectors_end_ = max(end & -kWidth, vectors_begin);
    first_vector_ = vectors_begin + thread * kWidth;
    scalar_begin_ = thread == 0 ? begin : vectors_end_;
    scalar_count_ = thread == 0 ? vectors_begin - begin : thread == 1 ? end - vectors_end_ : 0;
  }

  // Calls visit(index, Width<n>) for each group of n adjacent elements.
  __device__ void for_each_vector(auto visit) const {
    if (scalar_count_ > 0) {
#pragma unroll 4
      for (int i = 0; i < scalar_count_; ++i) visit(scalar_begin_ + i, Width<1>{});
    }
#pragma unroll 1
    for (int index = first_vector_; index < vectors_end_; index += vector_stride_) {
      visit(index, Width<kWidth>{});
    }
  }

 private:
  int vector_stride_;
  int first_vector_;
  int vectors_end_;
  int scalar_begin_;
  int scalar_count_;
};

// Elements [begin, end) of the flattened arrays. A tile holds them at [alignment_offset, stop), so
// that they have the same alignment in shared and global memory.
struct TileRange {
  int64_t origin;
  int alignment_offset;
  int stop;

  __device__ TileRange(int64_t begin, int64_t end, int alignment = kTileAlignment)
      : origin(begin & -alignment), alignment_offset(begin - origin), stop(end - origin) {}

  // Vector v of the tile goes to thread v % blockDim.x, so that warps fill whole cache lines.
  template <int kWidth>
  __device__ ThreadPartition<kWidth> partition_block() const {
    const int first_vector = (alignment_offset + kWidth - 1) / kWidth;
    return {alignment_offset, stop, int((threadIdx.x - first_vector) & (blockDim.x - 1)),
            int(blockDim.x)};
  }

  // Calls visit(partition) for stores to `output`: in vectors if it is aligned, else in elements.
  template <int kWidth, class Visit>
  __device__ void partition_stores(const void* output, Visit visit) const {
    if (is_vector_aligned(output)) {
      visit(partition_block<kWidth>());
    } else {
      visit(partition_block<1>());
    }
  }
};

// One block's split of a row. Boundaries inside the row are multiples of kTileAlignment in the
// flattened arrays.
//
// A split is usually one tile. Otherwise its last tile stays on chip during the merge, and the
// others are reloaded in reverse order, which makes L2 hits most likely.
class RowSplit {
 public:
  __device__ RowSplit(const KernelParams& params, const LaunchConfig& config, int64_t row,
                      int64_t split_index)
      : tile_size_(config.tile_size) {
    const int64_t row_begin = row * params.column_count;
    const auto get_boundary = [&](int64_t column) {
      return column >= params.column_count ? row_begin + params.column_count
                                           : max(row_begin, (row_begin + column) & -kTileAlignment);
    };
    begin_ = get_boundary(split_index * config.split_length);
    end_ = get_boundary((split_index + 1) * config.split_length);
  }

  // Tiles are counted from the end, so that the one that stays on chip is full.
  __device__ TileRange get_tile_from_end(int reverse_index) const {
    const int64_t boundary = (end_ & -kTileAlignment) - int64_t{reverse_index} * tile_size_;
    return {max(begin_, boundary - tile_size_), reverse_index == 0 ? end_ : max(begin_, boundary)};
  }

 private:
  int64_t begin_;
  int64_t end_;
  int tile_size_;
};

}  // namespace jaxsoftmax
