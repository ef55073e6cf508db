// The dynamic shared memory of the softmax kernels, for their launchers and for Python's
// heuristics.
#pragma once

#include <algorithm>
#include <numeric>

#include "softmax/strided/params.h"

namespace jaxsoftmax {

// In bytes per element.
struct ElementSizes {
  int input;
  int cotangent;  // 0 in the forward pass.
  int output;
  int extra = 0;  // Staged operands, saved logits or a bias gradient.

  constexpr int get_logit_size() const { return cotangent ? output : input; }
  constexpr int get_widest_size() const { return std::max({input, cotangent, output}); }
  constexpr int get_vector_width() const { return kVectorBytes / get_widest_size(); }
  constexpr int get_accumulator_size() const { return std::max(get_widest_size(), 4); }
  // The output overwrites the input if their sizes are equal.
  constexpr int get_tile_bytes() const {
    return input + cotangent + (output == input ? 0 : output) + extra;
  }
  // The rarer dtypes have none, to keep the build short.
  constexpr bool has_basic_strided_kernel() const {
    return input == output && (cotangent == 0 || cotangent == input) && input < 8;
  }
};

// In warp scope, the general kernel reads a row from the start of a sector.
constexpr int kVectorsPerSector = kSectorBytes / kVectorBytes;

// The general contiguous kernel stages any bias. Otherwise its forward pass needs the space to keep
// transformed logits in the accumulator type.
inline int get_contiguous_extra_size(ElementSizes sizes, int bias_size, bool has_transforms) {
  if (bias_size || sizes.cotangent || !has_transforms) return bias_size;
  return sizes.get_accumulator_size() - sizes.input;
}

// Elements per array of a contiguous tile, including the padding for its alignment offset.
__host__ __device__ inline int get_tile_capacity(const LaunchConfig& config) {
  return config.tile_size + kTileAlignment;
}

// Vectors per array of the general contiguous kernel: a multiple of 16, which keeps the array after
// the one-byte predicate masks aligned.
inline int count_staging_vectors(const LaunchConfig& config, int64_t column_count, int width) {
  if (config.scope != ReductionScope::kWarp) return get_tile_capacity(config) / width + 15 & -16;
  const int alignment = kVectorsPerSector * width;
  const int max_offset = alignment - std::gcd(column_count, alignment);
  return ceil_div(max_offset + column_count, config.threads_per_row * width) * config.thread_count;
}

inline size_t get_contiguous_shared_bytes(const LaunchConfig& config, int64_t column_count,
                                          ElementSizes sizes) {
  const int read_bytes = sizes.input + sizes.cotangent, width = sizes.get_vector_width();
  if (config.has_options) {
    const size_t bytes_per_vector = (read_bytes + sizes.extra) * width + 1;
    return count_staging_vectors(config, column_count, width) * bytes_per_vector;
  }
  const bool stages_output = config.scope == ReductionScope::kWarp;
  return get_tile_capacity(config) * (stages_output ? sizes.get_tile_bytes() : read_bytes);
}

inline size_t get_strided_shared_bytes(const LaunchConfig& config, const StridedTile& tile,
                                       ElementSizes sizes, size_t state_bytes) {
  const int received_count =
      config.scope == ReductionScope::kCluster ? config.split_count * tile.rows_per_reducer : 0;
  const int state_count =
      tile.merges_states ? config.threads_per_row * tile.reduced_row_count + received_count : 0;
  return tile.capacity * sizes.get_tile_bytes() + tile.table_size * sizeof(FragmentEntry) +
         state_count * state_bytes;
}

}  // namespace jaxsoftmax
