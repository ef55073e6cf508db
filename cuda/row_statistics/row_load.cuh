// Streams a thread's fragments of one row from global memory, with its label, mask and targets.
#pragma once

#include "common/math.cuh"
#include "row_statistics/params.h"
#include "rowwise/operand_load.cuh"
#include "rowwise/thread_map.cuh"

namespace jaxsoftmax {

template <class Traits, bool kIsContiguous>
class StreamLoader : public ThreadMap {
  static constexpr int kWidth = Traits::kVectorWidth;
  using Logit = typename Traits::Logit;
  using Target = typename Traits::Target;
  using Accumulator = typename Traits::Accumulator;

 public:
  using Values = Fragment<Accumulator, kWidth>;

  struct FragmentRef {
    int fragment;
    PredicateMask in_bounds;
    PredicateMask is_valid;
    PredicateMask is_label;
  };

  __device__ StreamLoader(const KernelParams& params, const LaunchConfig& config,
                          const StatisticsParams& statistics, uint32_t block)
      : ThreadMap(params, config, block / config.split_count),
        split_index(block % config.split_count),
        params_(params),
        config_(config),
        statistics_(statistics) {
    if (statistics.labels) {
      const int label = __ldg(statistics.labels + row);
      label_ = label == params.operands.scalars.ignored_label ? kIgnored : max(label, kNoLabel);
    }
    if (has_mask()) mask_row_ = get_row_indices(params.operands, row)[kMask];

    if constexpr (kIsContiguous) {
      origin_ = int64_t{row} * get_inner_size();
      alignment_offset_ = origin_ & (kWidth - 1);
      // A vector may overlap the next row, but must not pass the end of the array.
      const int64_t full_vectors =
          (params.row_count * params.column_count - origin_ + alignment_offset_) / kWidth;
      const bool is_aligned = is_vector_aligned(params.input) &&
                              (!Traits::kHasTargets || is_vector_aligned(statistics.targets));
      vector_count_ = is_aligned ? min(full_vectors, int64_t{INT_MAX}) : 0;
    } else {
      origin_ = params.dims.get_row_offset(row);
    }
  }

  // Calls visit(ref, logits, targets) for each fragment, in increasing column order. Fully masked
  // fragments are not loaded.
  __device__ void for_each_fragment(auto visit) const {
    const auto* const logits = static_cast<const Logit*>(params_.input);
    const auto* const targets = static_cast<const Target*>(statistics_.targets);
    const int begin = split_index * config_.split_length;
    const int end = has_row ? min(begin + config_.split_length,
                                  statistics_.fragment_count.get_value() * get_outer_size())
                            : 0;
#pragma unroll 1
    for (int first = begin + thread_in_row; first < end;
         first += kBatchSize * config_.threads_per_row) {
      const FragmentRef batch = get_batch_masks(first, end);
      const auto get_ref = [&](int i) {
        const auto extract_mask = [&](PredicateMask bits) {
          return bits >> i * kWidth & kFullMask<kWidth>;
        };
        return FragmentRef{first + i * config_.threads_per_row, extract_mask(batch.in_bounds),
                           extract_mask(batch.is_valid), extract_mask(batch.is_label)};
      };
      // With no branch between them, the loads are all in flight together.
      Loaded<Logit> loaded[kBatchSize];
      Loaded<Target> loaded_targets[kBatchSize];
      if (!kIsContiguous && batch.is_valid == kFullBatchMask) {
#pragma unroll
        for (int i = 0; i < kBatchSize; ++i)
          loaded[i] = load_fragment(
              logits, {.fragment = get_ref(i).fragment, .is_valid = kFullMask<kWidth>});
      } else {
#pragma unroll
        for (int i = 0; i < kBatchSize; ++i) loaded[i] = load_fragment(logits, get_ref(i));
      }
#pragma unroll
      for (int i = 0; Traits::kHasTargets && i < kBatchSize; ++i)
        loaded_targets[i] = load_fragment(targets, get_ref(i));
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        if (const FragmentRef ref = get_ref(i); ref.in_bounds) {
          visit(ref, widen_fragment(logits, ref, loaded[i]),
                Traits::kHasTargets ? widen_fragment(targets, ref, loaded_targets[i]) : Values{});
        }
      }
    }
  }

  __device__ bool reads_row() const { return label_ != kIgnored; }
  __device__ void ignore_row() { label_ = kIgnored; }

  // Returns the column of the fragment's element 0, which may be out of bounds.
  __device__ int get_column(const FragmentRef& ref) const {
    const auto [outer, inner] = get_position(ref.fragment);
    return outer * get_inner_size() + inner;
  }

  __device__ Accumulator load_scale() const {
    if (!Traits::kHasScale || !params_.operands[kScale].data) return 1;
    return load_row_value(params_.operands, get_row_indices(params_.operands, row), kScale,
                          Accumulator(1));
  }

  // `array` has the shape of the logits.
  template <class T>
  __device__ void store_fragment(T* array, const FragmentRef& ref, const Values& values) const {
    T* const destination = get_address(array, ref.fragment);
    const auto vector = narrow_vector<T>(values);
    if (kIsContiguous && ref.in_bounds == kFullMask<kWidth> && is_vector_aligned(array)) {
      // With a Vector store, the compiler would merge both branches into element stores.
      __stwb(reinterpret_cast<Words<T>*>(destination), copy_bits<Words<T>>(vector));
    } else {
      scatter_vector(destination, get_stride(), vector, ref.in_bounds);
    }
  }

  int split_index;

 private:
  static constexpr int kNoLabel = -1, kIgnored = -2;  // Labels that match no column.
  static constexpr int kBatchSize = !Traits::kHasTargets && (kIsContiguous || kWidth < 8) ? 4 : 2;
  static constexpr PredicateMask kFullBatchMask = ~0u >> (32 - kBatchSize * kWidth);
  // Loaded data stays in whole registers until it is used: a vector's words, or single elements.
  template <class T>
  using Words = conditional_t<sizeof(T) * kWidth == sizeof(uint4), uint4, uint2>;
  template <class T>
  using Loaded = conditional_t<kIsContiguous, Words<T>, Fragment<T, kWidth>>;

  __device__ bool has_mask() const { return params_.operands[kMask].data; }
  __device__ int get_stride() const {
    return kIsContiguous ? 1 : params_.dims.batch_inner.get_value();
  }
  __device__ int get_inner_size() const { return params_.dims.reduce_inner.get_value(); }
  __device__ int get_outer_size() const { return kIsContiguous ? 1 : params_.dims.reduce_outer; }

  __device__ Position get_position(int fragment) const {
    if (get_outer_size() == 1) return {0, fragment * kWidth - alignment_offset_};
    const int inner = statistics_.fragment_count.divmod(fragment) * kWidth;
    return {fragment, inner};
  }

  template <class T>
  __device__ T* get_address(T* array, int fragment) const {
    if (get_outer_size() == 1) {
      return advance_pointer(array + (origin_ - alignment_offset_),
                             int64_t{fragment * kWidth} * get_stride());
    }
    const auto [outer, inner] = get_position(fragment);
    return array + origin_ + outer * params_.dims.reduce_outer_stride +
           int64_t{inner} * get_stride();
  }

  // Returns the predicate masks of kBatchSize fragments, concatenated.
  __device__ FragmentRef get_batch_masks(int first, int end) const {
    // Most batches touch neither an end of the row nor the label.
    const int last = first + (kBatchSize - 1) * config_.threads_per_row;
    const int from = get_position(first).inner, to = from + (last - first + 1) * kWidth;
    if (last < end && from >= 0 && to <= get_inner_size() && get_outer_size() == 1 &&
        (label_ < from || label_ >= to)) {
      if (!has_mask() || !reads_row())
        return {first, kFullBatchMask, reads_row() ? kFullBatchMask : 0, 0};
      if (kIsContiguous && statistics_.mask_has_full_rows)
        return {first, kFullBatchMask, load_batch_mask(first, last), 0};
    }
    FragmentRef batch{first};
#pragma unroll 1
    for (int fragment = first, shift = 0; fragment < end && shift < kBatchSize * kWidth;
         fragment += config_.threads_per_row, shift += kWidth) {
      const auto [outer, inner] = get_position(fragment);
      const int column = outer * get_inner_size() + inner;
      const PredicateMask in_bounds = make_range_mask<kWidth>(-inner, get_inner_size() - inner);
      PredicateMask is_valid = reads_row() ? in_bounds : 0;
      if (has_mask() && is_valid) {
        is_valid &=
            OperandGather<kWidth>{params_.operands, outer, inner, column, 1, in_bounds}.load_mask(
                mask_row_);
      }
      batch.in_bounds |= in_bounds << shift;
      batch.is_valid |= is_valid << shift;
      // Unlike <<, this shift gives 0 for any distance that is negative or large.
      batch.is_label |= (__funnelshift_lc(0, 1, uint32_t(label_) - column) & in_bounds) << shift;
    }
    return batch;
  }

  __device__ PredicateMask load_batch_mask(int first, int last) const {
    const OperandRowReader<uint8_t, kWidth> mask(params_.operands[kMask],
                                                 statistics_.column_count.divide(mask_row_),
                                                 get_inner_size(), -alignment_offset_);
    PredicateMask bits = 0;
    mask.dispatch_reader((last + 1) * kWidth, [&](auto read) {
      for (int i = 0; i < kBatchSize; ++i)
        bits |= make_nonzero_mask(read((first + i * config_.threads_per_row) * kWidth))
                << i * kWidth;
    });
    return bits;
  }

  template <class T>
  __device__ Loaded<T> load_fragment(const T* array, const FragmentRef& ref) const {
    const T* const source = get_address(array, ref.fragment);
    if constexpr (kIsContiguous) {
      const bool should_load = ref.is_valid && ref.fragment < vector_count_;
      return should_load ? __ldg(reinterpret_cast<const Words<T>*>(source)) : Words<T>{};
    } else {
      return cuda::std::to_array(gather_vector<kWidth>(source, get_stride(), ref.is_valid).values);
    }
  }

  template <class T>
  __device__ Values widen_fragment(const T* array, const FragmentRef& ref, Loaded<T> loaded) const {
    if constexpr (kIsContiguous) {
      if (ref.fragment >= vector_count_) {
        loaded = copy_bits<Words<T>>(
            gather_vector<kWidth>(get_address(array, ref.fragment), 1, ref.is_valid));
      }
      return widen_vector<Accumulator>(copy_bits<Vector<T, kWidth>>(loaded));
    } else {
      Values values;
      for (int i = 0; i < kWidth; ++i) values[i] = loaded[i];
      return values;
    }
  }

  const KernelParams& params_;
  const LaunchConfig& config_;
  const StatisticsParams& statistics_;
  int label_ = kNoLabel;
  uint32_t mask_row_ = 0;
  int64_t origin_;
  int alignment_offset_ = 0;  // From the vector boundary below a contiguous row to its start.
  int vector_count_;
};

}  // namespace jaxsoftmax
