// LoadPath::kStrided: the kernel for rows that are not contiguous, in block, cluster and grid
// scope. `Agent` makes it the basic or the general kernel.
#include "softmax/dispatch.cuh"
#include "softmax/strided/basic_agent.cuh"
#include "softmax/strided/general_agent.cuh"
#include "softmax/strided/reduce.cuh"

namespace jaxsoftmax {

template <class Traits, class Agent>
__global__ void __launch_bounds__(kMaxThreads)
    strided_kernel(const __grid_constant__ KernelParams params,
                   const __grid_constant__ LaunchConfig config,
                   const __grid_constant__ StridedTile tile,
                   const __grid_constant__ KernelConstants<Traits> constants) {
  using State = SoftmaxState<Traits>;
  int tile_index = blockIdx.x, thread_in_row = threadIdx.x;
  const int split_index = tile.split_count.divmod(tile_index);
  const int first_group = pin_to_register(tile.groups_per_pass.divmod(thread_in_row));
  thread_in_row = pin_to_register(thread_in_row);
  const int row_count = tile.reduced_row_count, tile_count = config.tiles_per_block;

  if (config.scope == ReductionScope::kCluster)
    init_cluster_barriers<State>(config, tile, split_index);
  TileBuffer<Traits> buffer(params, tile, tile_index);
  const StepRange steps(Agent::get_stage(params), tile_count);
  for (int step = steps.first; step <= steps.last; ++step) {
    if (step > steps.first) __syncthreads();
    buffer.start_load((split_index + 1) * tile_count - 1 - abs(step), tile_count > 1 && step >= 0);
    Agent::prepare_tile(params, tile, buffer);
    buffer.wait_for_load();
    // With merges_states there is one pass, and every thread must reach its barriers.
    for (int pass_start = 0; pass_start < tile.group_count;
         pass_start += tile.groups_per_pass.get_value()) {
      const bool has_group = thread_in_row < config.threads_per_row;
      Agent agent(params, config, tile, constants, buffer,
                  has_group ? pass_start + first_group : tile.group_count, thread_in_row);
      typename Agent::States states;
      if (step <= 0) states = agent.reduce_row();
      if (tile.merges_states) {
        State* const table = buffer.get_states() + first_group;
        for (int i = 0; i < Agent::kRowCount && step <= 0 && has_group; ++i) {
          State& accumulated = table[thread_in_row * row_count + i * tile.group_count];
          if (step > steps.first) states[i].merge_state(accumulated);
          accumulated = states[i];
        }
        if (step == 0) merge_tile_states(params, config, tile, split_index, buffer.get_states());
        if (step < 0) break;
        for (int i = 0; i < Agent::kRowCount; ++i) states[i] = table[i * tile.group_count];
      }
      agent.run_epilogue(states, split_index * config.threads_per_row + thread_in_row, step == 0);
    }
    if (step >= 0 && Agent::stores_to_shared(params, tile)) buffer.store_tile();
  }
}

template <class Op>
cudaError_t launch_strided(const KernelParams& params, const LaunchConfig& config,
                           const StridedTile& tile, cudaStream_t stream) {
  return dispatch_traits<Op>(params, [&]<class Traits>(Traits) {
    auto kernel = strided_kernel<Traits, GeneralStridedAgent<Traits>>;
    if constexpr (kHasBasicKernels<Traits> && kElementSizes<Traits>.has_basic_strided_kernel()) {
      if (!config.has_options) kernel = strided_kernel<Traits, BasicStridedAgent<Traits>>;
    } else if (!config.has_options) {
      return cudaErrorNotSupported;
    }
    ElementSizes sizes = kElementSizes<Traits>;
    sizes.extra = tile.extra_bytes;
    const size_t shared_bytes =
        get_strided_shared_bytes(config, tile, sizes, sizeof(SoftmaxState<Traits>));
    return launch_in_scope(kernel, tile.block_count, shared_bytes, stream, params, config, tile,
                           KernelConstants<Traits>(params.operands));
  });
}

template decltype(launch_strided<JAXSOFTMAX_OP>) launch_strided<JAXSOFTMAX_OP>;

}  // namespace jaxsoftmax
