// The kernels that compute RowStatistics, as in jaxsoftmax/_ops/row_statistics/xla.py.
#include "row_statistics/dispatch.cuh"
#include "row_statistics/row_load.cuh"
#include "row_statistics/state.cuh"
#include "rowwise/register_load.cuh"

namespace jaxsoftmax {
namespace {

// Writes the statistics of one split of the row. The whole block must call it.
template <class Traits>
__device__ void write_statistics(StatisticsState<Traits> state, const KernelParams& params,
                                 const LaunchConfig& config, const StatisticsParams& statistics,
                                 const ThreadMap& thread, int split_index) {
  using Accumulator = typename Traits::Accumulator;
  state = ThreadMap::merge_state<ReduceMode::kReduce>(state, config);
  if (!thread.has_row || thread.thread_in_row != 0) return;
  const auto get_offset = [&](int64_t field_index) {
    return (field_index * config.split_count + split_index) * params.row_count + thread.row;
  };
  state.for_each_field([&](Statistic field, Accumulator value) {
    if (const int index = statistics.find_field(field); index >= 0)
      static_cast<Accumulator*>(params.output)[get_offset(index)] = value;
  });
  if constexpr (Traits::kKind == StatisticsKind::kEntropy) {
    if (statistics.argmax) statistics.argmax[get_offset(0)] = state.argmax;
  }
}

template <class Traits, bool kIsContiguous, bool kAllowsSoftcap>
__global__ void __launch_bounds__(kStreamThreads, kResidentStreamBlocks)
    statistics_stream_kernel(const __grid_constant__ KernelParams params,
                             const __grid_constant__ LaunchConfig config,
                             const __grid_constant__ StatisticsParams statistics,
                             const __grid_constant__ KernelConstants<Traits> constants) {
  using Accumulator = typename Traits::Accumulator;
  // Last block first: the previous op left the end of its output in the L2 cache. The gradient
  // kernel then starts where this kernel ends.
  const StreamLoader<Traits, kIsContiguous> loader(params, config, statistics,
                                                   gridDim.x - 1 - blockIdx.x);
  const Accumulator scale = loader.load_scale();
  auto state = StatisticsState<Traits>::make_empty();
  if (loader.reads_row()) {
    loader.for_each_fragment([&]<class Values>(const auto& ref, Values logits, Values targets) {
      transform_logits<Traits, kAllowsSoftcap, Accumulator>(logits, scale, constants);
      if constexpr (Traits::kKind == StatisticsKind::kTargetLogits)
        transform_logits<Traits, false, Accumulator>(targets, scale, constants);
      StatisticsFragment<Values> fragment{logits, targets, ref.is_valid, ref.is_label,
                                          loader.get_column(ref)};
      state.accumulate_fragment(fragment);
    });
  }
  write_statistics<Traits>(state, params, config, statistics, loader, loader.split_index);
}

template <class Traits, bool kHasOptions>
__global__ void __launch_bounds__(kMaxThreads)
    statistics_register_kernel(const __grid_constant__ KernelParams params,
                               const __grid_constant__ LaunchConfig config,
                               const __grid_constant__ StatisticsParams statistics,
                               const __grid_constant__ KernelConstants<Traits> constants) {
  const ThreadMap thread(params, config, blockIdx.x);
  const int label = statistics.labels ? __ldg(statistics.labels + thread.row) : -1;
  const RowIndices row = kHasOptions ? get_row_indices(params.operands, thread.row) : RowIndices{};
  RegisterLoader<Traits, kHasOptions> loader(params, config, thread, row);
  loader.cache_first_fragment(thread.thread_in_row);

  auto state = StatisticsState<Traits>::make_empty();
  loader.for_each_fragment([&](auto ref) {
    if (kHasOptions && constants.softcap != 0) apply_softcap(ref.input, constants);
    StatisticsFragment<decltype(ref.input)> fragment{
        .logits = ref.input, .is_valid = ref.is_valid, .is_label = loader.match_column(ref, label)};
    state.accumulate_fragment(fragment);
  });
  write_statistics<Traits>(state, params, config, statistics, thread, 0);
}

}  // namespace

cudaError_t launch_row_statistics(const KernelParams& params, const LaunchConfig& config,
                                  const StatisticsParams& statistics, LoadPath load_path,
                                  cudaStream_t stream) {
  const auto launch = [&]<class Traits, bool kIsContiguous, bool kAllowsSoftcap>() {
    auto kernel = statistics_stream_kernel<Traits, kIsContiguous, kAllowsSoftcap>;
    if constexpr (Traits::kKind == StatisticsKind::kBasic) {
      if (load_path == LoadPath::kRegister) {
        kernel = config.has_options ? statistics_register_kernel<RegisterTraits<Traits>, true>
                                    : statistics_register_kernel<RegisterTraits<Traits>, false>;
      }
    }
    // JAX merges the splits of a row, so ReductionScope::kGrid needs no cooperative launch here.
    const LaunchShape shape{count_blocks(params, config), config.thread_count,
                            ThreadMap::get_shared_bytes<StatisticsState<Traits>>(config)};
    return launch_kernel(kernel, shape, stream, params, config, statistics,
                         KernelConstants<Traits>(params.operands));
  };
  return dispatch_stream_kernel(params, statistics.kind, launch);
}

}  // namespace jaxsoftmax
