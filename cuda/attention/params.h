// The parameters of the attention kernels, and their launch functions.
#pragma once

#include "common/constants.h"
#include "common/fast_divmod.h"

namespace jaxsoftmax::attention {

// Masks are summarized in square cells of this many queries and keys.
constexpr int kCellSize = 64;
constexpr int kWordBits = 32;
constexpr int kFeatureMultiple = 8;  // Of head_dim, so that a row is a whole number of vectors.
constexpr int kMaxHeadDim = 256;
constexpr int kMaxLength = 1 << 24;  // Keeps the offsets within a tile of the bias in 32 bits.

// The arithmetic of the matrix products. kTf32x3 has the accuracy of float32.
enum class Arithmetic : int32_t { kFloat16, kBfloat16, kTf32, kTf32x3 };

constexpr bool is_16_bit(Arithmetic type) { return type < Arithmetic::kTf32; }

// kSm80 runs on every supported GPU. kSm90 needs Hopper and 16 bits.
enum class KernelFamily : int32_t { kSm80, kSm90 };

// Optional arrays of shape [outer batch, inner batch, head, row, column]. Size 1 broadcasts.
enum Operand {
  kScale,        // float32 for each batch entry.
  kBias,         // [query, key], in float32 or the dtype of the query.
  kSink,         // float32 [query, 1].
  kMaskBits,     // [query, word]: bit i of word j keeps key 32 * j + i.
  kMaskAny,      // [query cell, word]: the OR of kMaskBits over the cell's queries.
  kMaskAll,      // Likewise, the AND.
  kKeyBits,      // [1, word]: a mask that is the same for all queries.
  kDropoutBits,  // Like kMaskBits.
  kQueryIds,     // int32 [query, 1] segment ids.
  kKeyIds,       // int32 [1, key].
  kQueryIdMin,   // The range of the ids in each cell.
  kQueryIdMax,
  kKeyIdMin,
  kKeyIdMax,
  kQueryLength,  // int32 for each batch entry, as are the next two.
  kKeyLength,
  kQueryOffset,
  kHasUniformRow,  // int32 [query cell, 1]: whether any RowStatistics::is_uniform is set.
  kIsUniform,      // int32 [query, 1], with split keys: whether the query gives the mean value.
  kOperandCount,
};

// The tensor cores truncate to TF32. This factor first adds half an ulp on average, in one
// instruction that keeps NaN. A value that TF32 can represent is unchanged after the truncation.
constexpr float kTf32RoundingFactor = 1 + 0.7213f / 2048;

struct HeadIndex {
  unsigned batch, outer, inner;  // `batch` is the flat index of the other two.
  unsigned head;

  __device__ HeadIndex with_head(unsigned other) const { return {batch, outer, inner, other}; }
};

struct OperandArray {
  const void* data;
  uint64_t outer_stride, inner_stride, head_stride;
  unsigned row_stride, column_stride;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  template <class T>
  __device__ const T* locate(HeadIndex index, unsigned row, unsigned column) const {
    return static_cast<const T*>(data) + index.outer * outer_stride + index.inner * inner_stride +
           index.head * head_stride + uint64_t{row} * row_stride + column * column_stride;
  }

  template <class T>
  __device__ T load(HeadIndex index, int row = 0, int column = 0) const {
    return *locate<T>(index, row, column);
  }
};

// An array of shape [batch, length, head, feature].
struct SequenceArray {
  void* data;
  unsigned length, row_stride;
  int feature_count;
  bool is_aligned;  // To a vector. XLA may pass a slice at any element offset.

  template <class T>
  __device__ T* locate(HeadIndex index, unsigned row) const {
    return static_cast<T*>(data) + (uint64_t{index.batch} * length + row) * row_stride +
           index.head * feature_count;
  }
};

// What the backward pass needs for one query and head. The probability of a logit z is
// exp(z - row_max) / 2^log2_sum. One logsumexp would lose the sum beside a very large row_max.
struct alignas(kVectorBytes) RowStatistics {
  float row_max, log2_sum;
  float minus_delta;  // Added to the cotangent of each probability, in the VJP of softmax.
  float is_uniform;   // 1 if the query has no key and gives the mean of the values, or else 0.
};

struct Params {
  SequenceArray query, key, value;
  SequenceArray output;  // The cotangent of the output in the backward pass.
  OperandArray operands[kOperandCount];
  int outer_count, inner_count, head_count, key_head_count, query_count, key_count;
  FastDivmod group_size;              // Query heads for each key head.
  int64_t window_left, window_right;  // Position p keeps the keys from p - left to p + right.
  float softcap;                      // 0 for none.
  float dropout_factor;               // 1 / the keep probability.
  bool is_bias_float32;
  bool has_uniform_rows;  // Whether a query with no key gives the mean of the values.

  // Results of the forward pass, of shape [batch, query, head]. A query with
  // no key has a row_max and a row_sum of 0.
  float *row_max, *row_sum;
  SequenceArray output_remainder;  // Optional: what the rounding of a 16-bit output discards.

  const RowStatistics* statistics;  // Of that shape too.
  SequenceArray query_gradient;     // Multiplied by the scale, unless omits_query_scale.
  bool omits_query_scale;
  SequenceArray key_gradient, value_gradient;
  // The gradients of keys and values are partial sums over every split_count-th query tile. If it
  // is not 0, the forward results are likewise over key tiles. The split is a leading dimension.
  FastDivmod split_count;

  __device__ uint64_t get_row_index(HeadIndex index, unsigned query) const {
    return (uint64_t{index.batch} * unsigned(query_count) + query) * unsigned(head_count) +
           index.head;
  }

  __device__ HeadIndex get_key_head(HeadIndex index) const {
    return index.with_head(group_size.divide(index.head));
  }
};

// The gradient of the logits, summed to `shape`: each index is taken modulo the size there.
// The last two sizes are the lengths, or kCellSize.
struct BiasGradient {
  static constexpr int kRank = 5;
  void* data;
  int shape[kRank];
  bool is_float32;
};

// The .cu files of each family instantiate these. Only kSm80 has the last two.
template <KernelFamily kFamily, Arithmetic kArithmetic>
cudaError_t launch_forward(const Params& params, cudaStream_t stream);
template <KernelFamily kFamily, Arithmetic kArithmetic>
cudaError_t launch_backward(const Params& params, cudaStream_t stream);
template <Arithmetic kArithmetic>
cudaError_t launch_split_forward(const Params& params, cudaStream_t stream);
template <Arithmetic kArithmetic>
cudaError_t launch_bias_gradient(const Params& params, const BiasGradient& gradient,
                                 cudaStream_t stream);

}  // namespace jaxsoftmax::attention
