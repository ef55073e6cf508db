// Loads a thread's fragments of one row from global memory to registers, with scalar loads. The
// first fragment stays in registers; the reduce and epilogue phases each reload the others.
#pragma once

#include "rowwise/logit_transforms.cuh"
#include "rowwise/operand_load.cuh"
#include "rowwise/thread_map.cuh"

namespace jaxsoftmax {

template <class Traits>
struct RegisterTraits : Traits {
  static constexpr int kVectorWidth = kRegisterFragmentWidth;
};

template <class Traits, bool kHasOptions>
class RegisterLoader {
  static constexpr int kWidth = Traits::kVectorWidth;
  using Output = typename Traits::Output;

 public:
  using Accumulator = typename Traits::Accumulator;
  using Values = Fragment<Accumulator, kWidth>;

  static constexpr bool kCanSaveLogits = false;

  // Element i is in column `first + i * threads_per_row`.
  struct FragmentRef {
    int first;
    PredicateMask is_valid;
    Values input;
    Values cotangent;
    Values bias;
  };

  __device__ RegisterLoader(const KernelParams& params, const LaunchConfig& config,
                            const ThreadMap& thread, const RowIndices& row)
      : params_(params),
        row_(row),
        origin_(params.dims.get_row_offset(thread.row)),
        column_count_(thread.has_row ? params.column_count : 0),
        threads_per_row_(config.threads_per_row) {}

  __device__ void cache_first_fragment(int thread_in_row) {
    cached_fragment_ = load_fragment(thread_in_row);
  }

  __device__ void for_each_fragment(auto visit) const {
#pragma unroll 1
    for (FragmentRef ref = cached_fragment_;;
         ref = load_fragment(ref.first + kWidth * threads_per_row_)) {
      visit(ref);
      if (ref.first + kWidth * threads_per_row_ >= column_count_) return;
    }
  }

  __device__ PredicateMask get_valid_mask(const FragmentRef& ref) const { return ref.is_valid; }
  __device__ Values get_input(const FragmentRef& ref) const { return ref.input; }
  __device__ Values get_cotangent(const FragmentRef& ref) const { return ref.cotangent; }

  __device__ PredicateMask match_column(const FragmentRef& ref, int column) const {
    PredicateMask mask = 0;
    for (int i = 0; i < kWidth; ++i)
      mask |= ref.first + i * threads_per_row_ == column ? 1 << i : 0;
    return column < column_count_ ? mask : 0;
  }

  __device__ void add_bias(const FragmentRef& ref, Values& logits) const {
    for (int i = 0; i < kWidth; ++i) logits[i] += ref.bias[i];
  }

  __device__ void write_output(const FragmentRef& ref, Vector<Output, kWidth> vector) const {
    store_fragment(params_.output, ref, vector);
  }
  __device__ void write_bias_gradient(const FragmentRef& ref, Vector<Output, kWidth> vector) const {
    store_fragment(params_.operands[kBias].gradient, ref, vector);
  }

 private:
  // Calls visit(i, offset) for each in-bounds element, in an array with the given strides.
  __device__ void for_each_element(int first, int origin, int inner_stride, int outer_stride,
                                   auto visit) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int column = first + i * threads_per_row_;
      int outer = kHasOptions ? column : 0;
      const int inner = kHasOptions ? params_.dims.reduce_inner.divmod(outer) : column;
      if (column < column_count_) visit(i, origin + inner * inner_stride + outer * outer_stride);
    }
  }

  __device__ void for_each_data_element(int first, auto visit) const {
    const CanonicalDims& dims = params_.dims;
    for_each_element(first, origin_, dims.batch_inner.get_value(), dims.reduce_outer_stride, visit);
  }

  template <class T>
  __device__ Fragment<T, kWidth> load_operand(Operand operand, int first) const {
    const OperandParams& operands = params_.operands;
    const T* const data = static_cast<const T*>(operands[operand].data);
    Fragment<T, kWidth> values{};
    for_each_element(first, row_[operand], operands.index_dims[0].strides[operand],
                     operands.index_dims[1].strides[operand],
                     [&](int i, int offset) { values[i] = __ldg(data + offset); });
    return values;
  }

  // No load depends on another, not even on the mask, so all are in flight together.
  __device__ FragmentRef load_fragment(int first) const {
    using Input = typename Traits::Input;
    using Cotangent = typename Traits::Cotangent;
    Fragment<Input, kWidth> input;
    input.fill(Input(Traits::Op::kMaskedInput));
    Fragment<Cotangent, kWidth> cotangent{};
    FragmentRef ref{first};
    for_each_data_element(first, [&](int i, int offset) {
      ref.is_valid |= 1 << i;
      input[i] = __ldg(static_cast<const Input*>(params_.input) + offset);
      if (Traits::Op::kIsGradient)
        cotangent[i] = __ldg(static_cast<const Cotangent*>(params_.cotangent) + offset);
    });
    if constexpr (kHasOptions) load_operands(ref);
    for (int i = 0; i < kWidth; ++i) {
      ref.input[i] = input[i];
      ref.cotangent[i] = cotangent[i];
    }
    return ref;
  }

  __device__ void load_operands(FragmentRef& ref) const {
    const OperandParams& operands = params_.operands;
    Fragment<uint8_t, kWidth> mask;
    mask.fill(1);
    if (operands[kMask].data) mask = load_operand<uint8_t>(kMask, ref.first);
    if (Traits::Op::kReadsLogits && operands[kBias].data) {
      dispatch_bias<Traits>(operands, [&]<class T>(T) {
        const Fragment<T, kWidth> bias = load_operand<T>(kBias, ref.first);
        for (int i = 0; i < kWidth; ++i) ref.bias[i] = bias[i];
      });
    }
    if (operands.limits_columns) {
      const ColumnRange range(operands, row_);
      const int start = saturate_offset(range.start), stop = saturate_offset(range.stop);
      for (int i = 0; i < kWidth; ++i) {
        const int column = ref.first + i * threads_per_row_;
        if (column < start || column >= stop) ref.is_valid &= ~(1 << i);
      }
    }
    for (int i = 0; i < kWidth; ++i) ref.is_valid &= mask[i] ? ~0 : ~(1 << i);
  }

  __device__ void store_fragment(void* array, const FragmentRef& ref,
                                 Vector<Output, kWidth> vector) const {
    for_each_data_element(ref.first, [&](int i, int offset) {
      static_cast<Output*>(array)[offset] = vector.values[i];
    });
  }

  const KernelParams& params_;
  const RowIndices& row_;
  int origin_;
  int column_count_;
  int threads_per_row_;
  FragmentRef cached_fragment_;
};

}  // namespace jaxsoftmax
