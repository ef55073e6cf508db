// The Agent of the general strided kernel: runs GeneralRowAgent on one row of a tile.
#pragma once

#include "softmax/row_agent.cuh"
#include "softmax/strided/tile.cuh"

namespace jaxsoftmax {

// Maps a row's fragments to tile offsets, and loads their validity and bias. A mask or bias that is
// not staged is read from global memory.
template <class Traits>
class TileColumns {
  static constexpr int kWidth = Traits::kVectorWidth;

 public:
  __device__ TileColumns(const OperandParams& operands, const StridedTile& tile,
                         const TileBuffer<Traits>& buffer, const RowIndices& row)
      : operands_(operands), tile_(tile), buffer_(buffer), row_(row) {
    if (!operands.limits_columns) return;
    const ColumnRange columns(operands, row);
    start_ = min(max(columns.start, int64_t{0}), int64_t{INT_MAX});
    stop_ = min(max(columns.stop, int64_t{0}), int64_t{INT_MAX});
  }

  __device__ int count_fragments() const {
    return buffer_.get_extent(kReduceOuter) * tile_.fragment_count.get_value();
  }

  __device__ Position get_position(int fragment) const {
    const int inner = tile_.fragment_count.divmod(fragment) * tile_.fragment_step;
    return {fragment, inner};
  }

  __device__ int get_offset(Position position) const {
    return position.outer * tile_.dims[kReduceOuter].shared_stride +
           position.inner * tile_.dims[kReduceInner].shared_stride;
  }

  __device__ PredicateMask get_bounds_mask(Position position) const {
    return make_prefix_mask(buffer_.get_extent(kReduceInner) - position.inner);
  }

  // The caller applies a staged mask.
  __device__ PredicateMask get_valid_mask(Position position, PredicateMask in_bounds) const {
    PredicateMask is_valid = in_bounds;
    if (operands_.limits_columns) {
      is_valid &= make_prefix_mask(stop_ - get_column(position)) &
                  ~make_prefix_mask(start_ - get_column(position));
    }
    const OperandArray& mask = operands_[kMask];
    if (!mask.data || mask.is_per_row || tile_.mask.is_staged) return is_valid;
    return is_valid & make_gather(position, in_bounds).load_mask(row_[kMask]);
  }

  template <class T>
  __device__ Vector<T, kWidth> load_bias(Position position, PredicateMask in_bounds) const {
    Vector<T, kWidth> bias{};
    make_gather(position, in_bounds)
        .template load_fragment<T>(
            kBias, row_[kBias], [&](const T* address) { bias = load_vector<kWidth>(address); },
            [&](int index, T value) {
              for (int i = 0; i < kWidth; ++i) bias.values[i] = i == index ? value : bias.values[i];
            });
    return bias;
  }

 private:
  // Selects the elements that are fewer than `distance` columns after the fragment's first.
  __device__ PredicateMask make_prefix_mask(int distance) const {
    const FastDivmod& step = tile_.element_step;
    const int clamped = min(max(distance, 0), kWidth * step.get_value());
    return (1 << step.divide(clamped + step.get_value() - 1)) - 1;
  }

  __device__ int get_outer(Position position) const {
    return buffer_.get_origin(kReduceOuter) + position.outer;
  }
  __device__ int get_inner(Position position) const {
    return buffer_.get_origin(kReduceInner) + position.inner;
  }
  __device__ int get_column(Position position) const {
    return get_outer(position) * tile_.dims[kReduceInner].size + get_inner(position);
  }

  __device__ OperandGather<kWidth> make_gather(Position position, PredicateMask in_bounds) const {
    return {operands_,
            get_outer(position),
            get_inner(position),
            get_column(position),
            tile_.element_step.get_value(),
            in_bounds};
  }

  const OperandParams& operands_;
  const StridedTile& tile_;
  const TileBuffer<Traits>& buffer_;
  RowIndices row_;
  int start_;  // start_ and stop_ are set only if OperandParams::limits_columns.
  int stop_;
};

// The Loader of GeneralRowAgent for one row of a tile. The offsets and masks that all rows have in
// common are computed once per tile, in a table with one entry per fragment.
template <class Traits>
class GatherLoader {
  static constexpr int kWidth = Traits::kVectorWidth;
  using Output = typename Traits::Output;

 public:
  using Accumulator = typename Traits::Accumulator;
  using Values = Fragment<Accumulator, kWidth>;

  static constexpr bool kCanSaveLogits = false;

  struct FragmentRef : FragmentEntry {
    int fragment;
  };

  // Fills the fragment table and starts to load a staged bias. The whole block must call it.
  __device__ static void prepare_tile(const OperandParams& operands, const StridedTile& tile,
                                      const TileBuffer<Traits>& buffer) {
    if (Traits::Op::kReadsLogits && tile.bias.is_staged) {
      dispatch_bias<Traits>(operands, [&]<class T>(T) {
        buffer.template stage_operand<T>(tile.bias, operands[kBias].data);
      });
    }
    if (threadIdx.x >= tile.table_size) return;
    const TileColumns<Traits> columns(operands, tile, buffer,
                                      get_row_indices(operands, buffer.get_row_group(0, 1).row));
#pragma unroll 1
    for (int fragment = threadIdx.x; fragment < columns.count_fragments(); fragment += blockDim.x) {
      const auto position = columns.get_position(fragment);
      const PredicateMask in_bounds = columns.get_bounds_mask(position);
      const PredicateMask is_valid =
          tile.masks_differ_by_row ? 0 : columns.get_valid_mask(position, in_bounds);
      buffer.get_fragment_table()[fragment] = {uint16_t(columns.get_offset(position)),
                                               uint8_t(in_bounds), uint8_t(is_valid)};
    }
  }

  __device__ GatherLoader(const OperandParams& operands, const LaunchConfig& config,
                          const StridedTile& tile, const TileBuffer<Traits>& buffer,
                          const RowGroup& group, const RowIndices& row, int thread_in_row)
      : operands_(operands),
        tile_(tile),
        columns_(operands, tile, buffer, row),
        table_(pin_to_register(buffer.get_fragment_table())),
        input_(pin_to_register(buffer.get_input() + buffer.get_start_offset() + group.offset)),
        cotangent_(
            pin_to_register(buffer.get_cotangent() + buffer.get_start_offset() + group.offset)),
        output_(pin_to_register(buffer.get_output() + buffer.get_start_offset() + group.offset)),
        bias_gradient_(buffer.get_bias_gradient() + buffer.get_start_offset() + group.offset),
        thread_in_row_(thread_in_row),
        threads_per_row_(config.threads_per_row),
        fragment_count_(group.in_bounds ? columns_.count_fragments() : 0),
        swizzle_((group.row & 7) * tile.bank_period >> 3) {
    if (tile.mask.is_staged)
      mask_ = pin_to_register(buffer.template get_staged<uint8_t>(tile.mask) + group.offset);
    if (Traits::Op::kReadsLogits && tile.bias.is_staged) {
      dispatch_bias<Traits>(operands, [&]<class T>(T) {
        bias_ = pin_to_register(buffer.template get_staged<T>(tile.bias) + group.offset);
      });
    }
  }

  __device__ void for_each_fragment(auto visit) const {
#pragma unroll 1
    for (int index = thread_in_row_; index < fragment_count_; index += threads_per_row_) {
      visit(FragmentRef{table_[index ^ swizzle_], index ^ swizzle_});
    }
  }

  __device__ PredicateMask get_valid_mask(const FragmentRef& ref) const {
    if (!tile_.masks_differ_by_row) return ref.is_valid;
    PredicateMask is_valid = ref.in_bounds;
    if (!tile_.mask.is_staged || operands_.limits_columns)
      is_valid = columns_.get_valid_mask(columns_.get_position(ref.fragment), is_valid);
    if (!tile_.mask.is_staged) return is_valid;
    const uint8_t* const first = mask_ + ref.offset;
    if (tile_.is_vectorized) return is_valid & make_nonzero_mask<kWidth>(first);
    const auto bytes = gather_vector<kWidth>(first, tile_.shared_element_step, is_valid);
    is_valid = 0;
    for (int i = 0; i < kWidth; ++i) is_valid |= bytes.values[i] ? 1 << i : 0;
    return is_valid;
  }

  __device__ Values get_input(const FragmentRef& ref) const { return load_fragment(input_, ref); }
  __device__ Values get_cotangent(const FragmentRef& ref) const {
    if constexpr (Traits::Op::kIsGradient) return load_fragment(cotangent_, ref);
    return {};
  }

  __device__ void add_bias(const FragmentRef& ref, Values& logits) const {
    if (!operands_[kBias].data) return;
    dispatch_bias<Traits>(operands_, [&]<class T>(T) {
      const Values bias = tile_.bias.is_staged
                              ? load_fragment(static_cast<const T*>(bias_), ref)
                              : widen_vector<Accumulator>(columns_.template load_bias<T>(
                                    columns_.get_position(ref.fragment), ref.in_bounds));
      for (int i = 0; i < kWidth; ++i) logits[i] += bias[i];
    });
  }

  __device__ void write_output(const FragmentRef& ref, Vector<Output, kWidth> vector) const {
    store_fragment(output_, ref, vector);
  }
  __device__ void write_bias_gradient(const FragmentRef& ref, Vector<Output, kWidth> vector) const {
    store_fragment(bias_gradient_, ref, vector);
  }

 private:
  template <class T>
  __device__ Values load_fragment(const T* row, const FragmentRef& ref) const {
    if (tile_.is_vectorized)
      return widen_vector<Accumulator>(load_vector<kWidth>(row + ref.offset));
    const auto vector =
        gather_vector<kWidth>(row + ref.offset, tile_.shared_element_step, ref.in_bounds);
    Values values;
    for (int i = 0; i < kWidth; ++i) values[i] = vector.values[i];
    return values;
  }

  __device__ void store_fragment(Output* row, const FragmentRef& ref,
                                 Vector<Output, kWidth> vector) const {
    if (tile_.is_vectorized) {
      store_vector(row + ref.offset, vector);
    } else {
      scatter_vector(row + ref.offset, tile_.shared_element_step, vector, ref.in_bounds);
    }
  }

  const OperandParams& operands_;
  const StridedTile& tile_;
  TileColumns<Traits> columns_;
  const FragmentEntry* table_;
  const typename Traits::Input* input_;
  const typename Traits::Cotangent* cotangent_;
  Output* output_;
  Output* bias_gradient_;
  const uint8_t* mask_;  // mask_ and bias_ are set only if they are staged.
  const void* bias_;
  int thread_in_row_;
  int threads_per_row_;
  int fragment_count_;
  int swizzle_;  // XORed into the fragment index, to avoid bank conflicts between adjacent rows.
};

template <class Traits>
class GeneralStridedAgent {
 public:
  static constexpr int kRowCount = 1;
  using Accumulator = typename Traits::Accumulator;
  using States = cuda::std::array<SoftmaxState<Traits>, kRowCount>;

  __device__ static Stage get_stage(const KernelParams& params) { return params.stage; }
  __device__ static bool stores_to_shared(const KernelParams& params, const StridedTile&) {
    return params.stage != Stage::kReduce;
  }

  __device__ static void prepare_tile(const KernelParams& params, const StridedTile& tile,
                                      const TileBuffer<Traits>& buffer) {
    GatherLoader<Traits>::prepare_tile(params.operands, tile, buffer);
  }

  __device__ GeneralStridedAgent(const KernelParams& params, const LaunchConfig& config,
                                 const StridedTile& tile, const KernelConstants<Traits>& constants,
                                 const TileBuffer<Traits>& buffer, int group_index,
                                 int thread_in_row)
      : params_(params),
        tile_(tile),
        constants_(constants),
        row_thread_count_(count_row_threads(config)),
        group_(buffer.get_row_group(group_index, 1)),
        row_(get_row_indices(params.operands, group_.in_bounds ? group_.row : 0)),
        loader_(params.operands, config, tile, buffer, group_, row_, thread_in_row) {}

  __device__ States reduce_row() const {
    States states;
    dispatch_agent([&](auto agent) { states[0] = agent.reduce_row(); });
    return states;
  }

  __device__ void run_epilogue(States states, int thread_in_row, bool is_first_tile) const {
    const bool is_writer = group_.is_owned && thread_in_row == 0;
    if (!transfer_state(params_, row_[kDataRow], is_writer, states[0])) return;
    dispatch_agent([&](auto agent) {
      agent.add_sink(states[0], is_writer);
      agent.run_epilogue(states[0]);
      if (Accumulator* const sums = agent.get_scale_gradient_buffer(); sums && group_.is_owned) {
        Accumulator& sum = sums[int64_t{group_.row} * row_thread_count_ + thread_in_row];
        sum = agent.get_scale_gradient() + (is_first_tile ? 0 : sum);
      }
    });
  }

 private:
  // As a member, the agent's reference to loader_ would move both to local memory.
  __device__ void dispatch_agent(auto visit) const {
    const OperandParams& operands = params_.operands;
    // Only the 16-bit forward pass is limited by instruction count.
    if constexpr (!Traits::Op::kIsGradient && Traits::kVectorWidth == 8) {
      if (!constants_.has_transforms && !operands[kScale].data && !tile_.masks_differ_by_row) {
        return visit(GeneralRowAgent<Traits, GatherLoader<Traits>, true>(operands, constants_,
                                                                         loader_, row_));
      }
    }
    visit(GeneralRowAgent<Traits, GatherLoader<Traits>>(operands, constants_, loader_, row_));
  }

  const KernelParams& params_;
  const StridedTile& tile_;
  const KernelConstants<Traits>& constants_;
  int row_thread_count_;
  RowGroup group_;
  RowIndices row_;
  GatherLoader<Traits> loader_;
};

}  // namespace jaxsoftmax
