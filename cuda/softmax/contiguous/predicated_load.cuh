// Loads a row's unmasked vectors to shared memory with predicated cp.async, for the general kernel.
// Each thread stages only the vectors that it will process, so no barrier is needed.
#pragma once

#include "rowwise/logit_transforms.cuh"
#include "rowwise/operand_load.cuh"
#include "softmax/contiguous/partition.cuh"
#include "softmax/shared_memory.h"

namespace jaxsoftmax {

template <class Traits>
class PredicatedLoader {
  static constexpr int kWidth = Traits::kVectorWidth;
  template <class T>
  using Staged = Vector<T, kWidth>;
  using Output = typename Traits::Output;

 public:
  using Accumulator = typename Traits::Accumulator;
  using Values = Fragment<Accumulator, Traits::kVectorWidth>;

  static constexpr bool kCanSaveLogits = true;

  struct FragmentRef {
    int staging_index;
    int index;  // Of the vector's first element in the tile.
  };

  static constexpr int kWarpScopeAlignment = kVectorsPerSector * Traits::kVectorWidth;

  __device__ PredicatedLoader(const KernelParams& params, int staging_count, int threads_per_row)
      : params_(params), staging_count_(staging_count), threads_per_row_(threads_per_row) {
    // Without the shuffle, the compiler rereads a slow special register for every vector.
    storage_ = __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(get_dynamic_shared_memory())), 0);
  }

  // Calls visit(ref) for each of the thread's vectors in the range last loaded.
  __device__ void for_each_fragment(auto visit) const {
#pragma unroll 1
    for (int staging_index = threadIdx.x, index = get_first_index(); index < range_.stop;
         staging_index += blockDim.x, index += threads_per_row_ * kWidth) {
      visit(FragmentRef{staging_index, index});
    }
  }

  // Loads the vectors of `range` that have a valid element. Elements of adjacent rows are masked.
  __device__ void load_tile(const TileRange& range, const RowIndices& row) {
    range_ = range;
    const int64_t first_column = range.origin - row[kDataRow] * params_.column_count;
    const ColumnRange columns(params_.operands, row);
    const int start = max(range.alignment_offset, saturate_offset(columns.start - first_column));
    const int stop = min(range.stop, saturate_offset(columns.stop - first_column));

    const OperandArray& mask = params_.operands[kMask];
    const bool has_mask = mask.data && !mask.is_per_row;
    if (has_mask) load_mask({mask, row[kMask], params_.column_count, first_column});
    const auto update_mask = [&](FragmentRef ref) {
      PredicateMask is_valid = make_range_mask<kWidth>(start - ref.index, stop - ref.index);
      if (has_mask) is_valid &= get_valid_mask(ref);
      return get_masks()[ref.staging_index] = is_valid;
    };

    const auto* input = static_cast<const Input*>(params_.input) + range.origin;
    const auto* cotangent = static_cast<const Cotangent*>(params_.cotangent) + range.origin;
    const bool vectors_fit = (range.origin + range.stop + kWidth - 1 & -kWidth) <=
                             params_.row_count * params_.column_count;
    if (vectors_fit && is_vector_aligned(params_.input) &&
        (!Traits::Op::kIsGradient || is_vector_aligned(params_.cotangent))) {
      for_each_fragment([&](FragmentRef ref) {
        if (!update_mask(ref)) return;
        start_copy(get_inputs(), input, ref);
        if constexpr (Traits::Op::kIsGradient) start_copy(get_cotangents(), cotangent, ref);
      });
    } else {
      for_each_fragment([&](FragmentRef ref) {
        const auto [staging_index, index] = ref;
        const PredicateMask is_valid = update_mask(ref);
        const auto input_vector = gather_vector<kWidth>(input + index, 1, is_valid);
        if constexpr (Traits::Op::kIsGradient) {
          store_vector(get_cotangents()[staging_index].values,
                       gather_vector<kWidth>(cotangent + index, 1, is_valid));
        }
        store_vector(get_inputs()[staging_index].values, input_vector);
      });
    }
    if (has_bias(params_.operands)) {
      dispatch_bias<Traits>(params_.operands,
                            [&]<class T>(T) { load_bias<T>(row[kBias], first_column); });
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  __device__ PredicateMask get_valid_mask(FragmentRef ref) const {
    return get_masks()[ref.staging_index];
  }
  __device__ Values get_input(FragmentRef ref) const { return load_staged(get_inputs(), ref); }
  __device__ Values get_cotangent(FragmentRef ref) const {
    if constexpr (Traits::Op::kIsGradient) return load_staged(get_cotangents(), ref);
    return {};
  }

  __device__ void add_bias(FragmentRef ref, Values& logits) const {
    if (!has_bias(params_.operands)) return;
    dispatch_bias<Traits>(params_.operands, [&]<class T>(T) {
      const Values bias = load_staged(get_biases<T>(), ref);
      for (int i = 0; i < kWidth; ++i) logits[i] += bias[i];
    });
  }

  // Overwrites the input. With a 16-bit input, the upper half overwrites the bias.
  __device__ void save_logits(FragmentRef ref, const Values& logits) const {
    for_each_chunk(ref.staging_index, [&](Accumulator* address, int first, auto width) {
      Vector<Accumulator, width> chunk;
      for (int i = 0; i < width; ++i) chunk.values[i] = logits[first + i];
      store_vector(address, chunk);
    });
  }

  __device__ Values get_saved_logits(FragmentRef ref) const {
    Values logits;
    for_each_chunk(ref.staging_index, [&](const Accumulator* address, int first, auto width) {
      const auto chunk = load_vector<width>(address);
      for (int i = 0; i < width; ++i) logits[first + i] = chunk.values[i];
    });
    return logits;
  }

  __device__ void write_output(FragmentRef ref, Staged<Output> vector) const {
    store_fragment(params_.output, ref.index, vector);
  }
  __device__ void write_bias_gradient(FragmentRef ref, Staged<Output> vector) const {
    store_fragment(params_.operands[kBias].gradient, ref.index, vector);
  }

 private:
  using Input = typename Traits::Input;
  using Cotangent = typename Traits::Cotangent;
  using Logit = typename Traits::Logit;

  // The start of each array, in bytes per staged vector.
  static constexpr int kCotangentByteOffset = sizeof(Staged<Input>);
  static constexpr int kMaskByteOffset =
      kCotangentByteOffset + (Traits::Op::kIsGradient ? sizeof(Staged<Cotangent>) : 0);
  static constexpr int kBiasByteOffset = kMaskByteOffset + 1;

  __host__ __device__ static bool has_bias(const OperandParams& operands) {
    return Traits::Op::kReadsLogits && operands[kBias].data;
  }

  __device__ void for_each_chunk(int staging_index, auto visit) const {
    constexpr int kChunkWidth = sizeof(Staged<Input>) / sizeof(Accumulator);
    visit(reinterpret_cast<Accumulator*>(get_inputs() + staging_index), 0, Width<kChunkWidth>{});
    if constexpr (kChunkWidth < kWidth) {
      Staged<Input>* const upper =
          get_biases<Input>() + (staging_index << params_.operands.bias_is_wider);
      visit(reinterpret_cast<Accumulator*>(upper), kChunkWidth, Width<kChunkWidth>{});
    }
  }

  template <class T>
  __device__ static Values load_staged(const Staged<T>* staging, FragmentRef ref) {
    return widen_vector<Accumulator>(load_vector<kWidth>(staging[ref.staging_index].values));
  }

  // A vector at either end of the row overlaps an adjacent row, which another thread writes.
  __device__ void store_fragment(void* array, int index, Staged<Output> vector) const {
    Output* const destination = static_cast<Output*>(array) + range_.origin + index;
    if (index >= range_.alignment_offset && index + kWidth <= range_.stop &&
        is_vector_aligned(array)) {
      store_vector(destination, vector);
    } else {
      scatter_vector(destination, 1, vector,
                     make_range_mask<kWidth>(range_.alignment_offset - index, range_.stop - index));
    }
  }

  __device__ int get_first_index() const { return (threadIdx.x & (threads_per_row_ - 1)) * kWidth; }

  template <class T>
  __device__ T* get_array(int byte_offset) const {
    return static_cast<T*>(__cvta_shared_to_generic(storage_ + staging_count_ * byte_offset));
  }
  __device__ auto* get_inputs() const { return get_array<Staged<Input>>(0); }
  __device__ auto* get_cotangents() const {
    return get_array<Staged<Cotangent>>(kCotangentByteOffset);
  }
  __device__ auto* get_masks() const { return get_array<uint8_t>(kMaskByteOffset); }
  template <class T>
  __device__ auto* get_biases() const {
    return get_array<Staged<T>>(kBiasByteOffset);
  }

  template <class T>
  __device__ static void start_copy(Staged<T>* staging, const T* source, FragmentRef ref) {
    copy_async<kWidth>(staging[ref.staging_index].values, source + ref.index);
  }

  // Calls consume(staging_index, read(index)) per vector, with kBatchSize loads in flight.
  template <int kBatchSize, class Read, class Consume>
  __device__ void read_in_batches(Read read, Consume consume) const {
    const int step = threads_per_row_ * kWidth;
#pragma unroll 1
    for (int staging_index = threadIdx.x, first = get_first_index(); first < range_.stop;
         staging_index += kBatchSize * blockDim.x, first += kBatchSize * step) {
      decltype(read(0)) batch[kBatchSize];
      for (int i = 0; i < kBatchSize; ++i)
        batch[i] = read(min(first + i * step, range_.stop - 1 & -kWidth));
      for (int i = 0; i < kBatchSize; ++i) {
        if (first + i * step < range_.stop) consume(staging_index + i * blockDim.x, batch[i]);
      }
    }
  }

  __device__ void load_mask(const OperandRowReader<uint8_t, kWidth>& mask) const {
    mask.dispatch_reader(range_.stop, [&](auto read) {
      read_in_batches<4>(read, [&](int staging_index, auto words) {
        get_masks()[staging_index] = make_nonzero_mask(words);
      });
    });
  }

  template <class T>
  __device__ void load_bias(uint32_t row, int64_t first_column) const {
    const OperandRowReader<T, kWidth> bias(params_.operands[kBias], row, params_.column_count,
                                           first_column);
    if (bias.is_aligned()) {
      for_each_fragment([&](FragmentRef ref) {
        if (get_valid_mask(ref)) start_copy(get_biases<T>(), bias.get_start(), ref);
      });
      return;
    }
    bias.dispatch_reader(range_.stop, [&](auto read) {
      read_in_batches<2>(read, [&](int staging_index, auto words) {
        Staged<T> vector;
        memcpy(&vector, words.data(), sizeof(vector));
        store_vector(get_biases<T>()[staging_index].values, vector);
      });
    });
  }

  const KernelParams& params_;
  int staging_count_;
  int threads_per_row_;
  uint32_t storage_;
  TileRange range_{0, 0};
};

}  // namespace jaxsoftmax
