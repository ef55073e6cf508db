// The Agent of the basic strided kernel. A fragment has one element from each of kAdjacentRows
// rows, so it is full however short the rows are. The only supported option is a staged mask.
#pragma once

#include "rowwise/logit_transforms.cuh"
#include "softmax/strided/tile.cuh"

namespace jaxsoftmax {

template <class Traits>
class BasicStridedAgent {
 public:
  static constexpr int kRowCount = kAdjacentRows;
  using Op = typename Traits::Op;
  using Accumulator = typename Traits::Accumulator;
  using State = SoftmaxState<Traits>;
  using States = cuda::std::array<State, kRowCount>;

  __device__ static Stage get_stage(const KernelParams&) { return Stage::kWhole; }
  __device__ static bool stores_to_shared(const KernelParams&, const StridedTile& tile) {
    return !tile.stores_to_global;
  }

  __device__ static void prepare_tile(const KernelParams&, const StridedTile&,
                                      const TileBuffer<Traits>&) {}

  __device__ BasicStridedAgent(const KernelParams& params, const LaunchConfig& config,
                               const StridedTile& tile, const KernelConstants<Traits>& constants,
                               const TileBuffer<Traits>& buffer, int group_index, int thread_in_row)
      : tile_(tile), constants_(constants), buffer_(buffer) {
    const RowGroup group = buffer.get_row_group(group_index, tile.fragment_step);
    const int stride = tile.dims[kReduceInner].shared_stride;
    first_ = pin_to_register(buffer.get_start_offset() + group.offset + thread_in_row * stride);
    end_ = group.in_bounds
               ? buffer.get_start_offset() + group.offset + buffer.get_extent(kReduceInner) * stride
               : 0;
    step_ = config.threads_per_row * stride;
    if (tile.mask.is_staged)
      mask_ = buffer.template get_staged<uint8_t>(tile.mask) - buffer.get_start_offset();
    output_ = buffer.get_output() + first_;
    output_step_ = step_;
    if (tile.stores_to_global) {
      output_ = static_cast<Output*>(params.output) + group.element +
                thread_in_row * tile.data.strides[kReduceInner];
      output_step_ = config.threads_per_row * tile.data.strides[kReduceInner];
    }
    if (tile.is_vectorized) return;
    // A row past the end of the tile recomputes the first row instead.
    for (int i = 0; i < kRowCount; ++i) {
      const int row_offset = i * tile.element_step.get_value();
      row_offsets_[i] = group.inner + row_offset < buffer.get_extent(kBatchInner) ? row_offset : 0;
    }
  }

  __device__ States reduce_row() const {
    States states;
    states.fill(State::make_empty());
    dispatch_loop([&](auto for_each_fragment, bool is_masked) {
      if constexpr (Op::kReadsLogits) {
        // Any valid element raises row_max to at least kLowestMax.
        for (State& state : states) state.row_max = is_masked ? state.row_max : State::kLowestMax;
        for_each_fragment([&](const LoadedFragment& fragment) {
          for (int i = 0; i < kRowCount; ++i) {
            const Accumulator input = is_masked
                                          ? fmax(fragment.inputs[i], Accumulator(State::kLowestMax))
                                          : fragment.inputs[i];
            if (fragment.is_valid[i]) states[i].row_max = fmax(states[i].row_max, input);
          }
        });
      }
      for_each_fragment([&](const LoadedFragment& fragment) {
        for (int i = 0; i < kRowCount; ++i) {
          if (fragment.is_valid[i])
            Op::accumulate(states[i].sums, states[i].shift_input(fragment.inputs[i]),
                           fragment.cotangents[i]);
        }
      });
    });
    return states;
  }

  __device__ void run_epilogue(const States& states, int, bool) const {
    decltype(Op::get_row_constant(states[0].sums)) row_constants[kRowCount];
    for (int i = 0; i < kRowCount; ++i) row_constants[i] = Op::get_row_constant(states[i].sums);
    Output* output = output_;
    dispatch_loop([&](auto for_each_fragment, bool) {
      for_each_fragment([&](const LoadedFragment& fragment) {
        Values results;
        for (int i = 0; i < kRowCount; ++i) {
          const Accumulator result = Op::compute_output(states[i].shift_input(fragment.inputs[i]),
                                                        fragment.cotangents[i], row_constants[i]);
          results[i] = fragment.is_valid[i] ? result : constants_.get_masked_output(states[i]);
        }
        const auto narrowed = narrow_vector<Output>(results);
        if (fragment.is_vector) {
          store_vector(output, narrowed);
          output = advance_pointer(output, output_step_);
        } else {
          for (int i = 0; i < kRowCount; ++i)
            buffer_.get_output()[fragment.offset + row_offsets_[i]] = narrowed.values[i];
        }
      });
    });
  }

 private:
  using Output = typename Traits::Output;
  using Values = cuda::std::array<Accumulator, kRowCount>;

  struct LoadedFragment {
    int offset;
    bool is_vector;
    Values inputs;
    Values cotangents;
    bool is_valid[kRowCount];
  };

  // Calls run(for_each_fragment, is_masked), with separate loops per (is_vector, is_masked).
  __device__ void dispatch_loop(auto run) const {
    // Large tiles limit occupancy, so each warp needs several loads in flight.
    constexpr int kMaxBatchSize = Op::kIsGradient ? 2 : 4;
    const bool is_vector = tile_.is_vectorized;
    if (!tile_.mask.is_staged) {
      is_vector ? run(make_loop<kMaxBatchSize, true, false>(), false)
                : run(make_loop<2, false, false>(), false);
    } else {
      is_vector ? run(make_loop<2, true, true>(), true) : run(make_loop<1, false, true>(), true);
    }
  }

  template <int kBatchSize, bool kIsVector, bool kIsMasked>
  __device__ auto make_loop() const {
    return [this](auto visit) {
      int offset = first_;
      if constexpr (kBatchSize > 1) {
#pragma unroll 1
        for (; offset < end_ - (kBatchSize - 1) * step_; offset += kBatchSize * step_) {
          LoadedFragment batch[kBatchSize];
          for (int i = 0; i < kBatchSize; ++i)
            batch[i] = load_fragment(offset + i * step_, kIsVector, kIsMasked);
          for (const LoadedFragment& fragment : batch) visit(fragment);
        }
      }
#pragma unroll 1
      for (; offset < end_; offset += step_) visit(load_fragment(offset, kIsVector, kIsMasked));
    };
  }

  __device__ LoadedFragment load_fragment(int offset, bool is_vector, bool is_masked) const {
    const auto read = [&](const auto* array) {
      if (is_vector) return widen_vector<Accumulator>(load_vector<kRowCount>(array + offset));
      Values values;
      for (int i = 0; i < kRowCount; ++i) values[i] = array[offset + row_offsets_[i]];
      return values;
    };
    LoadedFragment fragment{
        .offset = offset, .is_vector = is_vector, .inputs = read(buffer_.get_input())};
    if constexpr (Op::kIsGradient) fragment.cotangents = read(buffer_.get_cotangent());
    for (int i = 0; i < kRowCount; ++i) {
      fragment.is_valid[i] =
          !is_masked ||
          (is_vector ? *reinterpret_cast<const uint32_t*>(mask_ + offset) & 0xffu << 8 * i
                     : mask_[offset + row_offsets_[i]]);
    }
    return fragment;
  }

  const StridedTile& tile_;
  const KernelConstants<Traits>& constants_;
  const TileBuffer<Traits>& buffer_;
  int first_;
  int end_;
  int step_;
  int row_offsets_[kRowCount];  // Set only if !is_vectorized.
  const uint8_t* mask_;         // Set only if the mask is staged. Indexed like the tile.
  Output* output_;              // Used if is_vectorized. Points to shared or global memory.
  int64_t output_step_;
};

}  // namespace jaxsoftmax
