// The interface between ffi.cc and the kernels behind logsumexp and the losses. Each pass reads
// a row once, so the row streams through registers and needs no shared-memory tile.
#pragma once

#include <cuda/std/bit>

#include "rowwise/params.h"

namespace jaxsoftmax {

// RowStatistics in Python, which defines the fields. A buffer of statistics holds only those in
// StatisticsParams::field_mask, in this order.
enum class Statistic {
  kRowMax,
  kSumExpMinusOne,
  kLabelLogit,
  kShiftedLogitSum,
  kWeightSum,
  kEntropySum,
  kTargetMax,
  kTargetSumExpMinusOne,
  kDivergenceSum,
};
constexpr float kShiftedLogitScale = 0x1p-32f;  // Keeps kShiftedLogitSum finite.

// What a kernel adds to the first five statistics. All but kBasic apply a scale.
enum class StatisticsKind : int32_t {
  kBasic = 0,
  kEntropy = 1,       // kEntropySum and the argmax.
  kSoftLabels = 2,    // The targets weight kShiftedLogitSum and kWeightSum.
  kTargetLogits = 3,  // The targets are logits, which give the last three statistics.
};

constexpr bool has_targets(StatisticsKind kind) { return kind >= StatisticsKind::kSoftLabels; }

// The launch bounds of the stream kernels.
constexpr int kStreamThreads = 256;
constexpr int kResidentStreamBlocks = 4;

// Keeps the indices of a batch of fragments past the end of a row within 32 bits.
constexpr int64_t kMaxStreamCount = INT32_MAX - (1 << 16);

// Along reduce_inner. A contiguous row is read from the vector boundary below its start.
inline int count_stream_vectors(int64_t size, int element_size, bool is_contiguous) {
  const int width = kVectorBytes / element_size;
  return ceil_div(size + (is_contiguous && size % width ? width - 1 : 0), width);
}

struct StatisticsParams {
  FastDivmod column_count;
  FastDivmod fragment_count;  // Along reduce_inner.
  bool mask_has_full_rows;    // The mask does not broadcast along any reduced dimension.
  StatisticsKind kind;
  uint32_t field_mask;    // One bit per Statistic.
  const int32_t* labels;  // Null without integer labels.
  const void* targets;    // In the shape of the logits, with KernelParams::result_type.
  // The forward pass writes [field, split_count, row_count] to KernelParams::output, and JAX merges
  // the splits.
  int32_t* argmax;  // [split_count, row_count], or null.
  // The backward pass writes the gradient of the logits to KernelParams::output, unless it is null.
  const void* coefficients;  // [field, row_count]: the maxima, and the cotangents of the others.
  void* target_gradient;     // Null unless it is requested.

  // Returns the index of `field` in a buffer of statistics, or -1.
  __device__ int find_field(Statistic field) const {
    const uint32_t bit = 1u << int(field);
    return field_mask & bit ? cuda::std::popcount(field_mask & (bit - 1)) : -1;
  }
};

// Each enqueues one kernel, allocates nothing and does not synchronize.
cudaError_t launch_row_statistics(const KernelParams&, const LaunchConfig&, const StatisticsParams&,
                                  LoadPath, cudaStream_t);
cudaError_t launch_row_statistics_grad(const KernelParams&, const LaunchConfig&,
                                       const StatisticsParams&, cudaStream_t);

}  // namespace jaxsoftmax
