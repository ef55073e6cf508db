// The kernel arguments and launch configuration that all row-wise kernels have in common.
//
// A basic kernel has no run-time options; a general kernel applies those in OperandParams.
#pragma once

#include <cmath>

#include "common/constants.h"
#include "common/fast_divmod.h"

namespace jaxsoftmax {

// Any array, innermost dimension first. A row spans kReduceInner and kReduceOuter.
enum Dim { kBatchInner, kReduceInner, kBatchMiddle, kReduceOuter, kBatchOuter, kDimCount };

struct CanonicalDims {
  FastDivmod batch_inner;
  FastDivmod reduce_inner;
  FastDivmod batch_middle;
  int reduce_outer;
  int64_t reduce_outer_stride;

  bool has_contiguous_rows() const { return batch_inner.get_value() == 1 && reduce_outer == 1; }

  // Returns the index of the row's first element in the flattened array.
  __device__ int64_t get_row_offset(int row) const {
    const int inner_index = batch_inner.divmod(row), middle_index = batch_middle.divmod(row);
    return int64_t{row} * reduce_outer * reduce_outer_stride +
           int64_t{middle_index} * reduce_inner.get_value() * batch_inner.get_value() + inner_index;
  }
};

// The arrays that broadcast against the logits, in FFI argument order.
enum Operand { kMask, kLengths, kScale, kBias, kSink, kOperandCount };

// A row has an index in each operand, one in the full-size arrays, and one among the queries.
enum { kDataRow = kOperandCount, kQuery, kIndexCount };

// One dimension of a mixed-radix row or column index: its size, and its stride in each of the
// kIndexCount indices. Chosen in jaxsoftmax/_rowwise/indexing.py.
struct IndexDim {
  FastDivmod size;
  uint32_t strides[kIndexCount];
};

struct OperandArray {
  const void* data;  // Null where the call has no such operand.
  void* gradient;    // Null unless the gradient is requested.
  int64_t size;
  bool is_per_row;
};

// The logit options that are known at trace time. docs/api.md defines them.
struct ScalarParams {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  int64_t window_left;  // Columns in [query - window_left, query + window_right] are valid.
  int64_t window_right;
  double softcap;    // 0 for none.
  double min_logit;  // -inf for none.
  double empty_row_output;
  bool input_is_scaled;   // True if the input is the output of log_softmax instead of its logits.
  int64_t ignored_label;  // The stream kernels skip the rows with this label.
};

// The mask is uint8 and the lengths are int32. The other operands have the accumulator type, but
// the bias may instead have the logit type.
//
// The caller still has to sum each gradient to its operand's shape. The bias gradient has the shape
// of the logits, the sink gradient one value per row, and the scale gradient several.
struct OperandParams {
  static constexpr int kMaxIndexDims = 19;

  OperandArray arrays[kOperandCount];
  bool bias_is_wider;   // The bias type is wider than the logit type.
  bool limits_columns;  // Whether ColumnRange can exclude a column.
  ScalarParams scalars;
  int row_dim_count;
  int column_dim_count;                // 0 for LoadPath::kContiguous.
  IndexDim index_dims[kMaxIndexDims];  // Column dims, then row dims; each innermost first.

  __host__ __device__ const OperandArray& operator[](Operand i) const { return arrays[i]; }

  // Whether softcap, bias or min_logit follows the scale.
  bool has_transforms() const {
    return scalars.softcap != 0 || arrays[kBias].data || scalars.min_logit != -INFINITY;
  }
};

// For rows sharded across devices, an op is two launches of a general kernel, kReduce and
// kEpilogue, and JAX merges the row states in between.
enum class Stage : int32_t { kWhole = 0, kReduce = 1, kEpilogue = 2 };
constexpr int kStateFieldCount = 3;

// XLA fuses slices into a custom call, so an array is only known to be aligned to its element size.
// `output` may equal `input` or `cotangent`, but overlaps no array in any other way.
struct KernelParams {
  DType logit_type;
  DType result_type;
  int64_t row_count;
  int64_t column_count;
  const void* input;      // The logits; for SoftmaxGrad, the result of softmax.
  const void* cotangent;  // Null in the forward pass.
  void* output;
  CanonicalDims dims;  // Unset for LoadPath::kContiguous: [row_count, column_count].
  void* partials;      // Workspace of ReductionScope::kGrid: one state per row and block.
  Stage stage;
  void* row_states;  // [kStateFieldCount, row_count]: row_max, then the op's sums.
  OperandParams operands;
};

// Which threads reduce one row.
enum class ReductionScope : int32_t { kWarp = 0, kBlock = 1, kCluster = 2, kGrid = 3 };

// How a kernel reads its rows. Host only: it selects the kernel group.
enum class LoadPath : int32_t { kContiguous = 0, kStrided = 1, kRegister = 2, kStream = 3 };

// Chosen in Python; see jaxsoftmax/_rowwise/launch_config.py.
struct LaunchConfig {
  ReductionScope scope;
  int32_t thread_count;     // Per block.
  int32_t threads_per_row;  // Within one block.
  int32_t rows_per_block;
  int32_t adjacent_row_count;  // Rows that consecutive threads interleave; see ThreadMap.
  int32_t split_count;         // Blocks per row.
  int32_t split_length;        // Elements of a row per block; fragments for LoadPath::kStream.
  int32_t tiles_per_block;
  int32_t tile_size;    // Elements that a block holds in shared memory at a time.
  int32_t has_options;  // Selects the general kernel instead of the basic one.
};

inline int64_t count_blocks(const KernelParams& params, const LaunchConfig& config) {
  return ceil_div(params.row_count, config.rows_per_block) * config.split_count;
}

// Tiles start at multiples of this many elements, which is whole cache lines in every dtype.
constexpr int kTileAlignment = 64;
// The register kernels index elements in 32 bits, and may step past the last element.
constexpr int64_t kMaxRegisterPathSize = 1 << 30;
constexpr int kRegisterFragmentWidth = 4;  // Wider fragments would spill registers.
constexpr int kMaxStateBytes = 32;         // Per state in KernelParams::partials.

__host__ __device__ inline int64_t count_row_warps(const LaunchConfig& config) {
  const bool is_warp_scope = config.scope == ReductionScope::kWarp;
  return is_warp_scope ? 1 : int64_t{config.split_count} * config.thread_count / kWarpSize;
}

__host__ __device__ inline int count_row_threads(const LaunchConfig& config) {
  return config.split_count * config.threads_per_row;
}

}  // namespace jaxsoftmax
