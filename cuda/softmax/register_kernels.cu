// LoadPath::kRegister, for small arrays in any layout. These kernels stage nothing in shared
// memory, so they have lower latency than the others but move fewer bytes per instruction.
#include "rowwise/register_load.cuh"
#include "softmax/dispatch.cuh"
#include "softmax/row_agent.cuh"

namespace jaxsoftmax {

template <class Traits>
__global__ void __launch_bounds__(kMaxThreads)
    register_basic_kernel(const __grid_constant__ KernelParams params,
                          const __grid_constant__ LaunchConfig config) {
  using Op = typename Traits::Op;
  const ThreadMap thread(params, config, blockIdx.x);
  const RowIndices no_operands{};
  RegisterLoader<Traits, false> loader(params, config, thread, no_operands);
  loader.cache_first_fragment(thread.thread_in_row);

  auto state = SoftmaxState<Traits>::make_empty();
  loader.for_each_fragment(
      [&](const auto& ref) { state.accumulate_values(ref.input, ref.cotangent); });
  state = ThreadMap::merge_state(state, config);

  const auto constant = Op::get_row_constant(state.sums);
  loader.for_each_fragment([&](const auto& ref) {
    const auto results = state.compute_outputs(ref.input, ref.cotangent, constant);
    loader.write_output(ref, narrow_vector<typename Traits::Output>(results));
  });
}

template <class Traits>
__global__ void __launch_bounds__(kMaxThreads)
    register_general_kernel(const __grid_constant__ KernelParams params,
                            const __grid_constant__ LaunchConfig config,
                            const __grid_constant__ KernelConstants<Traits> constants) {
  const ThreadMap thread(params, config, blockIdx.x);
  const RowIndices row = get_row_indices(params.operands, thread.row);
  RegisterLoader<Traits, true> loader(params, config, thread, row);
  GeneralRowAgent<Traits, RegisterLoader<Traits, true>> agent(params.operands, constants, loader,
                                                              row);
  // After the agent's constructor, so that its load of the scale is in flight too.
  loader.cache_first_fragment(thread.thread_in_row);

  SoftmaxState<Traits> state = ThreadMap::merge_state(agent.reduce_row(), config);
  agent.add_sink(state, thread.has_row && thread.thread_in_row == 0);
  agent.run_epilogue(state);
  if (auto* const sums = agent.get_scale_gradient_buffer(); sums && thread.has_row) {
    sums[int64_t{thread.row} * config.threads_per_row + thread.thread_in_row] =
        agent.get_scale_gradient();
  }
}

template <class Op>
cudaError_t launch_register(const KernelParams& params, const LaunchConfig& config,
                            cudaStream_t stream) {
  return dispatch_traits<Op>(params, [&]<class BaseTraits>(BaseTraits) {
    using Traits = RegisterTraits<BaseTraits>;
    const size_t shared_bytes = ThreadMap::get_shared_bytes<SoftmaxState<Traits>>(config);
    const int64_t block_count = count_blocks(params, config);
    if (config.has_options) {
      return launch_in_scope(register_general_kernel<Traits>, block_count, shared_bytes, stream,
                             params, config, KernelConstants<Traits>(params.operands));
    }
    if constexpr (kHasBasicKernels<Traits>) {
      return launch_in_scope(register_basic_kernel<Traits>, block_count, shared_bytes, stream,
                             params, config);
    }
    return cudaErrorNotSupported;
  });
}

template decltype(launch_register<JAXSOFTMAX_OP>) launch_register<JAXSOFTMAX_OP>;

}  // namespace jaxsoftmax
