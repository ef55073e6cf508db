// Finds the kept set of each row and draws a token from it, with one cluster for each row.
// It is compiled without --ftz, so that comparisons tell subnormal logits from 0.
#include <algorithm>

#include "common/launch.cuh"
#include "sampling/draw.cuh"
#include "sampling/radix_select.cuh"

namespace jaxsoftmax::sampling {
namespace {

// The fixed-point value of a weight of 1. A row's sum stays under 2^63.
constexpr float kFixedPointScale = (uint64_t{1} << 62) / kMaxClassCount;
constexpr int kNanKey = INT32_MAX;

struct Filters {
  float temperature;
  int top_k;
  float top_p;
  float min_p;

  __device__ Filters(const Params& params, int row)
      : temperature(*params.temperature.get_row(row)),
        top_k(params.top_k.get_value(row, 0)),
        top_p(params.top_p.get_value(row, 1)),
        min_p(params.min_p.get_value(row, 0)) {}

  __device__ bool is_valid() const {
    return temperature >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
  }
};

// Returns kNanKey for a row with NaN.
template <class T>
__device__ int find_max_key(const RowTile<T>& tile, RowCluster cluster) {
  using BlockReduce = cub::BlockReduce<int, kThreadCount>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ int block_max;
  float thread_max = kMinusInfinity;
  bool has_nan = false;
  tile.for_each_fragment([&](int, const auto& logits) {
    for (const float logit : widen_vector<float>(logits)) {
      thread_max = fmaxf(thread_max, logit);
      has_nan |= isnan(logit);
    }
  });
  const auto get_max = [](int first, int second) { return max(first, second); };
  const int key =
      BlockReduce(storage).Reduce(has_nan ? kNanKey : SortKey<T>::encode(T(thread_max)), get_max);
  if (threadIdx.x == 0) block_max = key;
  cluster.synchronize();
  return cluster.all_reduce(&block_max, INT32_MIN, get_max);
}

// Drops the tokens under `min_weight`, by bisection on the key. The maximum has a weight of 1.
template <class T>
__device__ KeptSet apply_min_weight(KeptSet kept, int max_key, TokenWeights weights,
                                    float min_weight) {
  const auto is_kept = [&](int key) {
    return weights.compute_weight(SortKey<T>::decode(key)) >= min_weight;
  };
  if (is_kept(kept.threshold)) return kept;
  int dropped_key = kept.threshold, kept_key = max_key;
  while (dropped_key + 1 < kept_key) {
    const int middle = (int64_t{dropped_key} + kept_key) >> 1;
    (is_kept(middle) ? kept_key : dropped_key) = middle;
  }
  return {dropped_key, 0};
}

// The row must have a logit over -inf, and no NaN.
template <class T>
__device__ KeptSet find_kept_set(const Params& params, const Filters& filters,
                                 const RowTile<T>& tile, int max_key, TokenWeights weights) {
  if (filters.temperature == 0) return {max_key, 1};
  // Logits of +inf share the probability equally.
  KeptSet kept{isinf(weights.row_max) ? max_key - 1 : SortKey<T>::encode(T(kMinusInfinity)), 0};

  __shared__ RadixStorage storage;
  RadixSelect<T> selection(tile, {params.cluster_size}, storage, max_key);
  if (filters.top_k > 0 && filters.top_k < params.class_count) {
    kept = selection.find_prefix(
        kept, [](float) { return uint32_t{1}; },
        [&](uint64_t count) { return min(count, uint64_t(filters.top_k)); });
  }
  if (filters.top_p < 1) {
    kept = selection.find_prefix(
        kept,
        [&](float logit) {
          return uint64_t(weights.compute_weight(logit) * kFixedPointScale + .5f);
        },
        [&](uint64_t total) {
          return uint64_t(double(filters.top_p * params.tolerance) * double(total)) + 1;
        });
  }
  return apply_min_weight<T>(kept, max_key, weights, filters.min_p * params.tolerance);
}

__device__ Candidate make_candidate(float logit, float threshold, TokenWeights weights) {
  return {logit > threshold ? weights.compute_weight(logit) : 0, logit == threshold};
}

// A segment's sum has a fixed order, so it does not depend on the launch configuration.
template <class T>
__device__ void sum_segments(const Params& params, const RowTile<T>& tile, float threshold,
                             TokenWeights weights, Candidate* segments) {
  tile.for_each_fragment([&](int column, const auto& logits) {
    Candidate sum{};
    if (find_max<float>(logits) >= threshold) {
      for (const float logit : widen_vector<float>(logits))
        sum = sum + make_candidate(logit, threshold, weights);
    }
    sum = reduce_in_warp(sum, params.segment_size / kFragmentWidth, cuda::std::plus{});
    if ((column & (params.segment_size - 1)) == 0 && column < params.class_count)
      segments[column >> (__ffs(params.segment_size) - 1)] = sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreadCount, kBlocksPerSm)
    sampling_kernel(const __grid_constant__ Params params, const TileShape tile_shape) {
  const RowCluster cluster{params.cluster_size};
  const int row = cluster.get_row();
  const Filters filters(params, row);
  const T* const logits = static_cast<const T*>(params.logits) + int64_t{row} * params.class_count;
  T* const cache = reinterpret_cast<T*>(get_dynamic_shared_memory());
  Candidate* const segments = reinterpret_cast<Candidate*>(cache + tile_shape.cached_size);
  const RowTile<T> tile(logits, params.class_count, tile_shape, cluster.get_rank(), cache);

  const int max_key = find_max_key(tile, cluster);
  const TokenWeights weights{SortKey<T>::decode(max_key),
                             fminf(1 / fabsf(filters.temperature), FLT_MAX)};
  const bool is_valid = max_key != kNanKey && filters.is_valid();
  const bool has_tokens = is_valid && weights.row_max > kMinusInfinity;
  float threshold = is_valid ? kMinusInfinity : NAN;
  int tie_count = 0;
  if (has_tokens) {
    const KeptSet kept = find_kept_set(params, filters, tile, max_key, weights);
    threshold = SortKey<T>::decode(kept.threshold);
    tie_count = kept.tie_count;
    sum_segments(params, tile, threshold, weights, cluster.map_address(segments, 0));
  }
  cluster.synchronize();
  if (cluster.get_rank() > 0) return;

  const float* const noise = params.noise.get_row(row);
  const float tie_weight = weights.compute_weight(threshold);
  const Choice segment = choose_candidate(
      has_tokens ? params.segment_count : 0, [&](int index) { return segments[index]; }, tie_count,
      tie_weight, noise);
  int index = -1;
  if (segment.index >= 0) {
    const int first = segment.index * params.segment_size;
    const Choice token = choose_candidate(
        min(params.segment_size, params.class_count - first),
        [&](int offset) { return make_candidate(logits[first + offset], threshold, weights); },
        segment.kept_tie_count, tie_weight, noise ? noise + params.segment_count : nullptr);
    index = first + token.index;
  }
  if (threadIdx.x > 0) return;
  params.indices[row] = index;
  if (!noise) {
    params.values[row] = threshold;
  } else {
    params.values[row] =
        index < 0 ? NAN : weights.compute_log_weight(logits[index]) - logf(segment.total_weight);
  }
}

}  // namespace

cudaError_t launch_sampling(const Params& params, int shared_budget_bytes, cudaStream_t stream) {
  return dispatch_dtype(params.logit_type, [&]<class T>(T) {
    if constexpr (sizeof(T) <= sizeof(float)) {
      const int segment_bytes = params.segment_count * sizeof(Candidate);
      const int capacity = std::max(shared_budget_bytes - segment_bytes, 0) / sizeof(T);
      const int size =
          ceil_div(params.class_count, params.cluster_size * kMaxSegmentSize) * kMaxSegmentSize;
      const TileShape tile_shape{size, std::min(size, capacity - capacity % kMaxSegmentSize)};
      const LaunchShape shape{.block_count = int64_t{params.row_count} * params.cluster_size,
                              .thread_count = kThreadCount,
                              .shared_bytes = tile_shape.cached_size * sizeof(T) + segment_bytes,
                              .cluster_size = params.cluster_size > 1 ? params.cluster_size : 0,
                              .static_shared_bytes = kMaxStaticBytes};
      return launch_kernel(sampling_kernel<T>, shape, stream, params, tile_shape);
    }
    return cudaErrorNotSupported;
  });
}

}  // namespace jaxsoftmax::sampling
