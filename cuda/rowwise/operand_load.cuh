// Indexes and loads the operands that broadcast against the logits. An element is valid if it is in
// its row's ColumnRange and its mask byte is nonzero.
#pragma once

#include "common/vector.cuh"
#include "rowwise/params.h"

namespace jaxsoftmax {

using RowIndices = cuda::std::array<uint32_t, kIndexCount>;

__device__ inline RowIndices compute_indices(const IndexDim* index_dims, int dim_count, int index) {
  RowIndices indices{};
#pragma unroll 1
  for (int i = 0; i < dim_count; ++i) {
    const uint32_t coordinate = index_dims[i].size.divmod(index);
    for (int j = 0; j < kIndexCount; ++j) indices[j] += coordinate * index_dims[i].strides[j];
  }
  return indices;
}

// `schedule_index` is the position of the row in the order in which the kernel visits rows.
__device__ inline RowIndices get_row_indices(const OperandParams& operands, int schedule_index) {
  return compute_indices(operands.index_dims + operands.column_dim_count, operands.row_dim_count,
                         schedule_index);
}

// Loads the row's element of an operand that has one element per row.
template <class T>
__device__ T load_row_value(const OperandParams& operands, const RowIndices& row, Operand operand,
                            T default_value) {
  const auto* values = static_cast<const T*>(operands[operand].data);
  return values ? __ldg(values + row[operand]) : default_value;
}

// The columns [start, stop) that causal masks, windows, lengths and per-row masks leave valid.
struct ColumnRange {
  int64_t start;
  int64_t stop;

  __device__ ColumnRange(const OperandParams& operands, const RowIndices& row)
      : start(row[kQuery] - operands.scalars.window_left),
        stop(row[kQuery] + operands.scalars.window_right + 1) {
    if (operands[kLengths].data) {
      stop = min(stop, int64_t{load_row_value(operands, row, kLengths, 0)});
    }
    if (operands[kMask].is_per_row && !load_row_value<uint8_t>(operands, row, kMask, 1)) stop = 0;
  }
};

// Returns one bit per byte, set if the byte is nonzero.
template <size_t kWordCount>
__device__ PredicateMask make_nonzero_mask(cuda::std::array<uint32_t, kWordCount> words) {
  PredicateMask mask = 0;
  for (int i = 0; i < kWordCount; ++i) {
    const uint32_t top_bits = ((words[i] & 0x7f7f7f7f) + 0x7f7f7f7f | words[i]) & 0x80808080;
    mask = __dp4a(top_bits, 0x08040201u << 4 * i, mask);
  }
  return mask >> 7;
}

// Reads the bytes from an aligned vector in memory.
template <int kWidth>
__device__ PredicateMask make_nonzero_mask(const uint8_t* address) {
  using Word = conditional_t<kWidth == 2, uint16_t, uint32_t>;
  constexpr int kWordCount = kWidth / sizeof(Word);
  const auto loaded = load_vector<kWordCount>(reinterpret_cast<const Word*>(address));
  cuda::std::array<uint32_t, kWordCount> words;
  for (int i = 0; i < kWordCount; ++i) words[i] = loaded.values[i];
  return make_nonzero_mask(words);
}

// Loads vectors from one contiguous row of a mask or bias. A row of a sliced array, or of a
// broadcast array with an odd row length, does not have the alignment of the logits, so the reader
// loads whole words and funnel-shifts them.
template <class T, int kWidth>
class OperandRowReader {
  static constexpr int kWordBytes = sizeof(uint32_t);
  static constexpr int kWordCount = (sizeof(T) * kWidth + kWordBytes - 1) / kWordBytes;

 public:
  // A vector in this form stays in whole registers.
  using Words = cuda::std::array<uint32_t, kWordCount>;

  // Index 0 is column `first_column` of the row, which may be slightly negative.
  __device__ OperandRowReader(const OperandArray& array, uint32_t row, int64_t column_count,
                              int64_t first_column)
      : array_(array),
        first_(array.is_per_row ? row : row * column_count + first_column),
        is_aligned_(column_count % kWidth == 0 && !array.is_per_row &&
                    is_vector_aligned(array.data)) {}

  __device__ bool is_aligned() const { return is_aligned_; }
  __device__ const T* get_start() const { return static_cast<const T*>(array_.data) + first_; }

  // Calls visit(read), where read(index) returns the Words of a vector below `stop`. Selecting the
  // method once leaves no branch between the loads, so several can be in flight.
  __device__ void dispatch_reader(int stop, auto visit) const {
    const T* const elements = get_start();
    constexpr bool kFillsWords = sizeof(T) * kWidth >= kWordBytes;
    if (kFillsWords && is_aligned_ && first_ >= 0) {
      visit([=](int index) {
        const auto* source = reinterpret_cast<const uint32_t*>(elements + index);
        return cuda::std::to_array(load_vector<kWordCount>(source).values);
      });
    } else if (kFillsWords && first_ >= 0 && first_ + stop + kWidth + kWordBytes <= array_.size &&
               !array_.is_per_row) {
      const int offset = reinterpret_cast<uintptr_t>(elements) % kWordBytes;
      const auto* const words = reinterpret_cast<const char*>(elements) - offset;
      visit([=](int index) {
        const auto* source = reinterpret_cast<const uint32_t*>(words + index * int(sizeof(T)));
        Words vector;
        for (int i = 0; i < kWordCount; ++i) {
          vector[i] = sizeof(T) < kWordBytes ? __funnelshift_r(source[i], source[i + 1], 8 * offset)
                                             : source[i];
        }
        return vector;
      });
    } else {
      // At both ends of the array, the words around a vector would be out of bounds.
      const int min_index = saturate_offset(-first_);
      const int max_index = array_.is_per_row ? 0 : saturate_offset(array_.size - 1 - first_);
      visit([=](int index) {
        Vector<T, kWidth> vector;
        for (int i = 0; i < kWidth; ++i)
          vector.values[i] = elements[min(max(index + i, min_index), max_index)];
        Words words{};
        memcpy(words.data(), &vector, sizeof(vector));
        return words;
      });
    }
  }

 private:
  const OperandArray& array_;
  int64_t first_;
  bool is_aligned_;
};

// The reduce_outer and reduce_inner indices of a fragment's first element, in a row or a tile.
struct Position {
  int outer;
  int inner;
};

// Loads a fragment of a mask or bias from global memory, through the column index dims.
template <int kWidth>
struct OperandGather {
  const OperandParams& operands;
  // The reduce_outer, reduce_inner and column index of element 0, which may be out of bounds.
  int outer;
  int inner;
  int column;
  int element_step;  // In columns.
  PredicateMask in_bounds;

  // Calls visit_vector(address) if the fragment is an aligned vector of the operand, and otherwise
  // visit_element(i, value) for each element. `row` is the row's index in the operand.
  template <class T, class VisitVector, class VisitElement>
  __device__ void load_fragment(Operand operand, uint32_t row, VisitVector visit_vector,
                                VisitElement visit_element) const {
    const T* const data = static_cast<const T*>(operands[operand].data);
    const IndexDim* const index_dims = operands.index_dims;
    if (operands.column_dim_count == 2) {
      // The two column dims are reduce_inner and reduce_outer.
      const int first =
          row + inner * index_dims[0].strides[operand] + outer * index_dims[1].strides[operand];
      const int step = element_step * index_dims[0].strides[operand];
      if (step == 1 && in_bounds == kFullMask<kWidth> && (first & (kWidth - 1)) == 0 &&
          is_vector_aligned(data)) {
        visit_vector(data + first);
      } else {
        const auto vector = gather_vector<kWidth>(data + first, step, in_bounds);
        for (int i = 0; i < kWidth; ++i) visit_element(i, vector.values[i]);
      }
      return;
    }
#pragma unroll 1
    for (PredicateMask remaining = in_bounds; remaining; remaining &= remaining - 1) {
      const int i = __ffs(remaining) - 1;
      const auto indices =
          compute_indices(index_dims, operands.column_dim_count, column + i * element_step);
      visit_element(i, data[row + indices[operand]]);
    }
  }

  __device__ PredicateMask load_mask(uint32_t row) const {
    PredicateMask mask = 0;
    load_fragment<uint8_t>(
        kMask, row, [&](const uint8_t* vector) { mask = make_nonzero_mask<kWidth>(vector); },
        [&](int i, uint8_t byte) { mask |= byte ? 1 << i : 0; });
    return mask;
  }
};

}  // namespace jaxsoftmax
