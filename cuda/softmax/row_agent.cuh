// One thread's reduce and epilogue code in the general kernels. `Loader` provides the thread's
// fragments of a row and their validity masks.
//
// The backward pass applies the logit transforms in both phases. The forward pass has less time per
// element, so it saves the transformed logits if the loader can, unless they are only scaled.
#pragma once

#include "rowwise/logit_transforms.cuh"
#include "rowwise/operand_load.cuh"
#include "softmax/gradient_ops.cuh"

namespace jaxsoftmax {

// kIsMaskOnly applies only FragmentRef::is_valid, and saves a fifth of the forward work.
template <class Traits, class Loader, bool kIsMaskOnly = false>
class GeneralRowAgent {
 public:
  using Op = typename Traits::Op;
  using Accumulator = typename Traits::Accumulator;
  using State = SoftmaxState<Traits>;

  __device__ GeneralRowAgent(const OperandParams& operands,
                             const KernelConstants<Traits>& constants, const Loader& loader,
                             const RowIndices& row)
      : operands_(operands),
        constants_(constants),
        loader_(loader),
        row_(row),
        scale_(load_row_value<Accumulator>(operands, row, kScale, 1)) {}

  // If true, run_epilogue() requires a reduce_row() call since the tile was last loaded.
  __device__ bool saves_logits() const { return kMaySaveLogits && constants_.has_transforms; }

  __device__ State reduce_row() const {
    State state = State::make_empty();
    loader_.for_each_fragment([&](const FragmentRef& ref) {
      const PredicateMask is_valid = get_valid_mask(ref);
      if (!is_valid) return;
      Values inputs = loader_.get_input(ref), cotangents = loader_.get_cotangent(ref);
      if constexpr (Op::kReadsLogits && !kIsMaskOnly) {
        LogitFragment<Traits> logits(inputs, get_input_scale(), constants_);
        if (constants_.has_transforms) {
          apply_transforms(ref, logits);
          if constexpr (kMaySaveLogits) loader_.save_logits(ref, logits.values);
        }
        inputs = logits.values;
      }
      if (is_valid != kFullMask<kWidth>) {
        fill_masked(is_valid, inputs, Op::kMaskedInput);
        fill_masked(is_valid, cotangents, 0);
      }
      state.accumulate_values(inputs, cotangents);
    });
    return state;
  }

  // Adds the sink to the whole row's state as one more logit, whose cotangent is 0.
  __device__ void add_sink(State& state, bool writes_gradient) const {
    if (!Op::kReadsLogits || !operands_[kSink].data) return;
    const Accumulator sink = load_row_value<Accumulator>(operands_, row_, kSink, 0);
    const bool is_empty = state.is_empty();
    if (!is_empty) state.template accumulate_values<1>({sink}, {0});
    auto* const gradient = static_cast<Accumulator*>(operands_[kSink].gradient);
    if (Op::kIsGradient && gradient && writes_gradient) {
      gradient[row_[kDataRow]] = is_empty
                                     ? 0
                                     : Op::compute_output(state.shift_input(sink), Accumulator(0),
                                                          Op::get_row_constant(state.sums));
    }
  }

  // Writes the outputs, given the state of the whole row.
  __device__ void run_epilogue(const State& state) {
    const auto constant = Op::get_row_constant(state.sums);
    const auto compute_results = [&](const FragmentRef& ref, const Values& inputs) {
      return state.compute_outputs(inputs, loader_.get_cotangent(ref), constant);
    };
    const bool has_bias_gradient = Op::kIsGradient && operands_[kBias].gradient;
    Values masked;
    masked.fill(constants_.get_masked_output(state));

    loader_.for_each_fragment([&](const FragmentRef& ref) {
      const PredicateMask is_valid = get_valid_mask(ref);
      auto output = narrow_vector<Output>(masked), bias_gradient = output;
      if (is_valid) {
        Values results;
        if constexpr (!Op::kIsGradient) {
          results = compute_results(ref, reload_logits(ref));
        } else if constexpr (!Op::kReadsLogits) {
          results = compute_results(ref, loader_.get_input(ref));
          if (has_bias_gradient) bias_gradient = narrow_masked(results, is_valid);
        } else {
          const Values inputs = loader_.get_input(ref);
          LogitFragment<Traits> logits(inputs, get_input_scale(), constants_);
          apply_transforms(ref, logits);
          results = compute_results(ref, logits.values);
          logits.backprop_clamp(results);
          if (has_bias_gradient) bias_gradient = narrow_masked(results, is_valid);
          logits.backprop_softcap(results);
          if (get_scale_gradient_buffer()) add_scale_gradient(inputs, results, is_valid);
        }
        if constexpr (Op::kIsGradient) {
          for (Accumulator& result : results) result *= scale_;
        }
        output = narrow_masked(results, is_valid);
      }
      loader_.write_output(ref, output);
      if (has_bias_gradient) loader_.write_bias_gradient(ref, bias_gradient);
    });
  }

  // Returns the buffer for partial sums of the scale gradient, or null if it is not requested.
  __device__ Accumulator* get_scale_gradient_buffer() const {
    if (!Op::kIsGradient || !Op::kReadsLogits) return nullptr;
    return static_cast<Accumulator*>(operands_[kScale].gradient);
  }

  // Returns this thread's partial sum over all calls of run_epilogue().
  __device__ Accumulator get_scale_gradient() const { return scale_gradient_; }

 private:
  static constexpr int kWidth = Traits::kVectorWidth;
  using Values = Fragment<Accumulator, kWidth>;
  using Output = typename Traits::Output;
  using FragmentRef = typename Loader::FragmentRef;
  static constexpr bool kMaySaveLogits = !Op::kIsGradient && Loader::kCanSaveLogits;

  __device__ Accumulator get_input_scale() const {
    const bool may_be_result =
        is_same_v<Op, LogSoftmaxGrad> && sizeof(typename Traits::Logit) == sizeof(Accumulator);
    return may_be_result && operands_.scalars.input_is_scaled ? 1 : scale_;
  }

  __device__ PredicateMask get_valid_mask(const FragmentRef& ref) const {
    if constexpr (kIsMaskOnly) return ref.is_valid;
    return loader_.get_valid_mask(ref);
  }

  __device__ Values reload_logits(const FragmentRef& ref) const {
    if constexpr (kIsMaskOnly) return loader_.get_input(ref);
    if constexpr (kMaySaveLogits) {
      if (constants_.has_transforms) return loader_.get_saved_logits(ref);
    }
    LogitFragment<Traits> logits(loader_.get_input(ref), scale_, constants_);
    if (!kMaySaveLogits && constants_.has_transforms) apply_transforms(ref, logits);
    return logits.values;
  }

  __device__ void apply_transforms(const FragmentRef& ref, LogitFragment<Traits>& logits) const {
    logits.apply_transforms([&](Values& values) { loader_.add_bias(ref, values); });
  }

  // A logit of -inf has no weight at any scale, and must not turn the sum into NaN.
  __device__ void add_scale_gradient(const Values& inputs, const Values& gradient,
                                     PredicateMask is_valid) {
    for (int i = 0; i < kWidth; ++i) {
      if (is_valid >> i & 1) scale_gradient_ += gradient[i] * (isinf(inputs[i]) ? 0 : inputs[i]);
    }
  }

  __device__ static Vector<Output, kWidth> narrow_masked(Values values, PredicateMask is_valid) {
    if (is_valid != kFullMask<kWidth>) fill_masked(is_valid, values, Op::kMaskedOutput);
    return narrow_vector<Output>(values);
  }

  const OperandParams& operands_;
  const KernelConstants<Traits>& constants_;
  const Loader& loader_;
  RowIndices row_;
  Accumulator scale_;
  Accumulator scale_gradient_ = 0;
};

// The steps of a block's loop over its tiles. Steps <= 0 reduce a tile, and steps >= 0 run its
// epilogue; the tile of step 0 stays in shared memory in between.
struct StepRange {
  int first;
  int last;

  __device__ StepRange(Stage stage, int tile_count)
      : first(stage == Stage::kEpilogue ? 0 : 1 - tile_count),
        last(stage == Stage::kReduce ? 0 : tile_count - 1) {}
};

// For rows sharded across devices: Stage::kReduce stores the state of the local shard, and
// Stage::kEpilogue loads the state of the whole row. Returns whether to run the epilogue.
template <class State>
__device__ bool transfer_state(const KernelParams& params, uint32_t row, bool is_writer,
                               State& state) {
  using Op = typename State::Op;
  static_assert(Op::kSumCount < kStateFieldCount);
  if (params.stage == Stage::kWhole) return true;
  auto* const fields = static_cast<typename State::Accumulator*>(params.row_states) + row;
  if (params.stage == Stage::kEpilogue) {
    if constexpr (Op::kReadsLogits) state.row_max = fields[0];
    for (int i = 0; i < Op::kSumCount; ++i) state.sums[i] = fields[(1 + i) * params.row_count];
    return true;
  }
  if (is_writer) {
    fields[0] = state.row_max;
    for (int i = 0; i < kStateFieldCount - 1; ++i)
      fields[(1 + i) * params.row_count] = i < Op::kSumCount ? state.sums[i] : 0;
  }
  return false;
}

}  // namespace jaxsoftmax
