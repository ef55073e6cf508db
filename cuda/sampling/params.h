// The arguments and limits of the sampling kernel. jaxsoftmax/_ops/sampling/ defines its results.
#pragma once

#include "common/constants.h"

namespace jaxsoftmax::sampling {

constexpr int kThreadCount = 512;
constexpr int kBlocksPerSm = 2;
constexpr size_t kMaxStaticBytes = 22 * 1024;  // Mostly the histogram of radix_select.cuh.
constexpr int kFragmentWidth = 8;              // The adjacent logits of one thread.
constexpr int kMaxSegmentSize = kWarpSize * kFragmentWidth;
constexpr int kMaxClassCount = 1 << 21;  // Bounds the fixed-point sums and the table of segments.

template <class T>
struct RowArray {
  const T* data;       // Null where the call has no such array.
  int64_t row_stride;  // 0 where all rows share the values.

  __device__ const T* get_row(int row) const { return data + row * row_stride; }
  __device__ T get_value(int row, T default_value) const {
    return data ? *get_row(row) : default_value;
  }
};

// A segment is a run of adjacent tokens. With noise, the kernel draws a segment and a token in it.
struct Params {
  DType logit_type;
  const void* logits;  // [row_count, class_count], aligned only to its element size.
  int row_count;
  int class_count;
  int segment_size;  // A power of two from kFragmentWidth to kMaxSegmentSize.
  int segment_count;
  int cluster_size;  // Blocks per row.
  float tolerance;   // Multiplies top_p and min_p.
  RowArray<float> temperature;
  RowArray<int32_t> top_k;
  RowArray<float> top_p;
  RowArray<float> min_p;
  RowArray<float> noise;  // Of the segments, then of a segment's tokens.
  // With noise, each row's token and its log-probability. Without it, the kept set: the logits over
  // values[row], and those equal to it up to indices[row]. An invalid row gives -1 and NaN.
  int32_t* indices;
  float* values;
};

// `shared_budget_bytes` limits a block's dynamic shared memory, unless the segments need more.
cudaError_t launch_sampling(const Params& params, int shared_budget_bytes, cudaStream_t stream);

}  // namespace jaxsoftmax::sampling
