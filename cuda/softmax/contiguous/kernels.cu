// LoadPath::kContiguous: two basic kernels and the general kernel for contiguous rows.
#include <cooperative_groups/reduce.h>

#include "rowwise/reduce.cuh"
#include "softmax/contiguous/bulk_load.cuh"
#include "softmax/contiguous/predicated_load.cuh"
#include "softmax/dispatch.cuh"
#include "softmax/row_agent.cuh"

namespace jaxsoftmax {

// At 32 registers an SM holds its maximum of threads, which the basic kernels need to hide latency.
template <class Traits>
constexpr int kBasicRegisterCount = sizeof(typename Traits::Accumulator) == 4 ? 32 : 64;

// One thread's reduce and epilogue code for the elements of a row in a tile. If the epilogue writes
// to the tile, a thread has the same elements in both phases, so no barrier is needed.
template <class Traits, int kVectorWidth = Traits::kVectorWidth>
class BasicRowAgent {
 public:
  using Op = typename Traits::Op;
  using Accumulator = typename Traits::Accumulator;
  using Output = typename Traits::Output;
  using State = SoftmaxState<Traits>;

  __device__ BasicRowAgent(const BulkLoader<Traits>& loader,
                           ThreadPartition<kVectorWidth> partition)
      : loader_(loader), partition_(partition) {}

  // Returns the merged state of `lane_count` adjacent lanes. The whole warp must call it.
  __device__ State reduce_row(int lane_count) const {
    State state = State::make_empty();
    if constexpr (Op::kReadsLogits) {
      state.row_max = State::kLowestMax;
      partition_.for_each_vector([&](int index, auto width) {
        state.row_max = fmax(
            state.row_max, find_max<Accumulator>(load_vector<width>(loader_.get_input() + index)));
      });
      state.row_max = state.reduce_max(lane_count);
    }
    partition_.for_each_vector([&](int index, auto width) {
      for_each_element<width>(index, state, [&](int, Accumulator value, Accumulator cotangent) {
        Op::accumulate(state.sums, value, cotangent);
      });
    });
    state.reduce_sums(lane_count);
    return state;
  }

  // Writes the outputs, given the state of the whole row. `output` is indexed like the tile.
  __device__ void run_epilogue(const State& state, Output* output) const {
    const auto constant = Op::get_row_constant(state.sums);
    partition_.for_each_vector([&](int index, auto width) {
      Fragment<Accumulator, width> results;
      for_each_element<width>(index, state, [&](int i, Accumulator value, Accumulator cotangent) {
        results[i] = Op::compute_output(value, cotangent, constant);
      });
      store_vector(output + index, narrow_vector<Output>(results));
    });
  }

 private:
  template <int kWidth, class Visit>
  __device__ void for_each_element(int index, const State& state, Visit visit) const {
    const auto inputs = widen_vector<Accumulator>(load_vector<kWidth>(loader_.get_input() + index));
    Fragment<Accumulator, kWidth> cotangent{};
    if constexpr (Op::kIsGradient)
      cotangent = widen_vector<Accumulator>(load_vector<kWidth>(loader_.get_cotangent() + index));
    for (int i = 0; i < kWidth; ++i) visit(i, state.shift_input(inputs[i]), cotangent[i]);
  }

  const BulkLoader<Traits>& loader_;
  ThreadPartition<kVectorWidth> partition_;
};

// Warp scope: a block processes several whole rows, with 1 to 32 lanes on each.
template <class Traits>
__global__ void __maxnreg__(kBasicRegisterCount<Traits>)
    contiguous_warp_kernel(const __grid_constant__ KernelParams params, const LaunchConfig config) {
  const int column_count = params.column_count;
  const int64_t first_row = int64_t{blockIdx.x} * config.rows_per_block;
  const int row_count = min(int64_t{config.rows_per_block}, params.row_count - first_row);
  const TileRange range(first_row * column_count, (first_row + row_count) * column_count);

  BulkLoader<Traits> loader(params, config);
  loader.start_load(range);
  const int lane_bits = __ffs(config.threads_per_row) - 1;
  const int lane = threadIdx.x & (config.threads_per_row - 1);
  loader.wait_for_load();

  for (int pass_start = 0; pass_start < row_count; pass_start += blockDim.x >> lane_bits) {
    const int row = pass_start + (threadIdx.x >> lane_bits);
    const int begin = range.alignment_offset + row * column_count;
    // Lanes past the last row get an empty row, because they must take part in the shuffles.
    const int end = row < row_count ? begin + column_count : begin;
    const BasicRowAgent<Traits> agent(loader, {begin, end, lane, config.threads_per_row});
    agent.run_epilogue(agent.reduce_row(config.threads_per_row), loader.get_output());
  }
  // Stored from registers, the ends of short rows would reach memory a few bytes at a time.
  loader.store_tile(range);
}

// Block, cluster and grid scope: each block processes one split of a row. The scopes differ only in
// how the blocks merge their states.
template <class Traits>
__global__ void __maxnreg__(kBasicRegisterCount<Traits>)
    contiguous_block_kernel(const __grid_constant__ KernelParams params,
                            const LaunchConfig config) {
  using State = SoftmaxState<Traits>;
  const int64_t row = blockIdx.x / config.split_count;
  const RowSplit split(params, config, row, blockIdx.x % config.split_count);
  const int first_tile = config.tiles_per_block - 1;

  BulkLoader<Traits> loader(params, config);
  loader.start_load(split.get_tile_from_end(first_tile));
  if (config.scope == ReductionScope::kCluster)
    ClusterAllReduce<State>::init_barriers({config.split_count});
  State state = State::make_empty();
  for (int reverse_index = first_tile;; --reverse_index) {
    const BasicRowAgent<Traits> agent(
        loader, split.get_tile_from_end(reverse_index).partition_block<Traits::kVectorWidth>());
    loader.wait_for_load();
    state.merge_state(agent.reduce_row(kWarpSize));
    if (reverse_index == 0) break;
    loader.start_reload(split.get_tile_from_end(reverse_index - 1));
  }

  state = merge_row_states(state, params, config);

  for (int reverse_index = 0; reverse_index <= first_tile; ++reverse_index) {
    const TileRange range = split.get_tile_from_end(reverse_index);
    if (reverse_index > 0) {
      loader.start_reload(range);
      loader.wait_for_load();
    }
    auto* const output = static_cast<typename Traits::Output*>(params.output) + range.origin;
    range.partition_stores<Traits::kVectorWidth>(params.output, [&](auto partition) {
      BasicRowAgent(loader, partition).run_epilogue(state, output);
    });
  }
}

// For every scope. Warp scope is compiled separately: the other code would slow down short rows.
template <class Traits, bool kIsWarpScope>
__global__ void __launch_bounds__(kMaxThreads)
    contiguous_general_kernel(const __grid_constant__ KernelParams params,
                              const LaunchConfig config,
                              const __grid_constant__ KernelConstants<Traits> constants,
                              int staging_count) {
  using Accumulator = typename Traits::Accumulator;
  using State = SoftmaxState<Traits>;
  const OperandParams& operands = params.operands;

  const int threads_per_row = kIsWarpScope ? config.threads_per_row : blockDim.x;
  const int lane_count = min(threads_per_row, kWarpSize);
  const uint32_t schedule_index = kIsWarpScope ? blockIdx.x * config.rows_per_block +
                                                     (threadIdx.x >> (__ffs(threads_per_row) - 1))
                                               : blockIdx.x / config.split_count;
  const uint32_t split_index = kIsWarpScope ? 0 : blockIdx.x % config.split_count;
  const int tile_count = kIsWarpScope ? 1 : config.tiles_per_block;
  // Threads past the last row get an empty row, because they must take part in the shuffles.
  const bool has_row = !kIsWarpScope || schedule_index < uint32_t(params.row_count);
  // Last row first: the previous op left the end of its output in the L2 cache, and the next op
  // will find the start of this output there.
  const RowIndices row =
      get_row_indices(operands, has_row ? uint32_t(params.row_count) - 1 - schedule_index : 0);
  const int thread_in_row = split_index * threads_per_row + (threadIdx.x & (threads_per_row - 1));
  const auto get_tile_from_end = [&](int reverse_index) {
    if (!kIsWarpScope)
      return RowSplit(params, config, row[kDataRow], split_index).get_tile_from_end(reverse_index);
    const int64_t begin = row[kDataRow] * params.column_count;
    return TileRange(begin, has_row ? begin + params.column_count : begin,
                     PredicatedLoader<Traits>::kWarpScopeAlignment);
  };

  if (!kIsWarpScope && config.scope == ReductionScope::kCluster)
    ClusterAllReduce<State>::init_barriers({config.split_count});
  PredicatedLoader<Traits> loader(params, staging_count, threads_per_row);
  GeneralRowAgent<Traits, PredicatedLoader<Traits>> agent(operands, constants, loader, row);
  State state = State::make_empty();
  // One loop covers both the reduce and the epilogue steps, so the load code is compiled once.
  const StepRange steps(params.stage, tile_count);
  for (int step = steps.first; step <= steps.last; ++step) {
    loader.load_tile(get_tile_from_end(abs(step)), row);
    if (step <= 0 || agent.saves_logits()) {
      const State tile_state = agent.reduce_row();
      if (kIsWarpScope) {
        state = tile_state;
      } else if (step <= 0) {
        state.merge_state(tile_state);
      }
    }
    if (step == 0) {
      state.merge_in_warp(lane_count);
      if (!kIsWarpScope) state = merge_row_states(state, params, config);
      const bool is_writer = has_row && thread_in_row == 0;
      if (!transfer_state(params, row[kDataRow], is_writer, state)) return;
      agent.add_sink(state, is_writer);
    }
    if (step >= 0) agent.run_epilogue(state);
  }

  if (Accumulator* const sums = agent.get_scale_gradient_buffer()) {
    const Accumulator sum =
        reduce_in_warp(agent.get_scale_gradient(), lane_count, cg::plus<Accumulator>());
    if (has_row && thread_in_row % kWarpSize == 0) {
      sums[row[kDataRow] * count_row_warps(config) + thread_in_row / kWarpSize] = sum;
    }
  }
}

template <class Op>
cudaError_t launch_contiguous(const KernelParams& params, const LaunchConfig& config,
                              cudaStream_t stream) {
  const int64_t block_count = count_blocks(params, config);
  const bool is_warp_scope = config.scope == ReductionScope::kWarp;
  return dispatch_traits<Op>(params, [&]<class Traits>(Traits) {
    const OperandParams& operands = params.operands;
    ElementSizes sizes = kElementSizes<Traits>;
    const bool has_bias = Op::kReadsLogits && operands[kBias].data;
    const int bias_size =
        operands.bias_is_wider ? sizes.get_accumulator_size() : sizes.get_logit_size();
    sizes.extra = get_contiguous_extra_size(sizes, has_bias * bias_size, operands.has_transforms());
    if (config.has_options) {
      const auto kernel = is_warp_scope ? contiguous_general_kernel<Traits, true>
                                        : contiguous_general_kernel<Traits, false>;
      return launch_in_scope(
          kernel, block_count, get_contiguous_shared_bytes(config, params.column_count, sizes),
          stream, params, config, KernelConstants<Traits>(operands),
          count_staging_vectors(config, params.column_count, Traits::kVectorWidth));
    }
    if constexpr (kHasBasicKernels<Traits>) {
      const auto kernel =
          is_warp_scope ? contiguous_warp_kernel<Traits> : contiguous_block_kernel<Traits>;
      const size_t shared_bytes =
          get_contiguous_shared_bytes(config, params.column_count, kElementSizes<Traits>);
      return launch_in_scope(kernel, block_count, shared_bytes, stream, params, config);
    }
    return cudaErrorNotSupported;
  });
}

template decltype(launch_contiguous<JAXSOFTMAX_OP>) launch_contiguous<JAXSOFTMAX_OP>;

}  // namespace jaxsoftmax
