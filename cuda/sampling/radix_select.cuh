// Weighted radix selection over the tiles of a cluster. The weights are integers, so the result
// depends on neither the order of the atomic additions nor the cluster size.
#pragma once

#include <cub/block/block_scan.cuh>

#include "sampling/kept_set.cuh"
#include "sampling/row_tile.cuh"

namespace jaxsoftmax::sampling {

constexpr int kRadixBits = 8;  // A bin index is a uint8_t.
constexpr int kBinCount = 1 << kRadixBits;

// In shared memory. Most logits of a row fall in a few bins, so the lanes use separate replicas.
class Histogram {
 public:
  __device__ void clear_bin(int bin) { low_[bin] = high_[bin] = {}; }

  // A 64-bit atomicAdd in shared memory would compile to a compare-and-swap loop, so such weights
  // are added as two words with a carry. Skipping zeros would put a branch between the additions.
  template <class Weight, size_t kWidth>
  __device__ void add_weights(const Fragment<uint8_t, kWidth>& bins,
                              Fragment<Weight, kWidth> weights) {
    const int replica = threadIdx.x % kReplicaCount;
    uint64_t all_bits = 0;
    for (int i = 0; i < kWidth; ++i) {
      weights[i] += atomicAdd(low_[bins[i]].values + replica, uint32_t(weights[i]));
      all_bits |= weights[i];
    }
    if (all_bits >> 32 == 0) return;
    for (int i = 0; i < kWidth; ++i)
      atomicAdd(high_[bins[i]].values + replica, uint32_t(uint64_t{weights[i]} >> 32));
  }

  __device__ uint64_t sum_bin(int bin) const {
    const Replicas low = low_[bin], high = high_[bin];
    uint64_t sum = 0;
    for (int i = 0; i < kReplicaCount; ++i) sum += uint64_t{high.values[i]} << 32 | low.values[i];
    return sum;
  }

 private:
  static constexpr int kReplicaCount = 8;
  using Replicas = Vector<uint32_t, kReplicaCount>;

  Replicas low_[kBinCount];
  Replicas high_[kBinCount];
};

struct RadixStorage {
  using BlockScan = cub::BlockScan<uint64_t, kThreadCount, cub::BLOCK_SCAN_WARP_SCANS>;

  Histogram histogram;
  uint64_t bin_sums[2][kBinCount];  // Double-buffered, so a round needs one cluster barrier.
  BlockScan::TempStorage scan;
  uint64_t remaining_target;
  int selected_bin;
};

// Every thread of the cluster must make the same calls.
template <class T>
class RadixSelect {
  using Key = SortKey<T>;

 public:
  __device__ RadixSelect(const RowTile<T>& tile, RowCluster cluster, RadixStorage& storage,
                         int max_key)
      : tile_(tile), cluster_(cluster), storage_(storage), max_key_(max_key) {}

  // Returns the shortest prefix of `kept` whose weight reaches get_target(the weight of `kept`).
  // The target is from 1 to that weight, and get_weight(logit) is a uint32_t or a uint64_t.
  __device__ KeptSet find_prefix(KeptSet kept, auto get_weight, auto get_target) {
    const int bin = threadIdx.x;
    const uint64_t tied_weight = uint64_t{get_weight(Key::decode(kept.threshold))} * kept.tie_count;
    if (bin < kBinCount) storage_.histogram.clear_bin(bin);
    __syncthreads();

    // The new threshold is in [upper_key - span, upper_key]. Bin 0 has the largest keys.
    int upper_key = max_key_, shift;
    uint32_t span = uint32_t(upper_key) - kept.threshold;
    uint64_t target = 0;
    do {
      shift = max(32 - __clz(span) - kRadixBits, 0);
      const bool has_threshold = int(upper_key - span) == kept.threshold;
      fill_histogram(upper_key, span + !has_threshold, shift, get_weight);
      uint64_t weight = merge_histograms(), preceding_weight, total;
      if (has_threshold && bin == span >> shift) weight += tied_weight;
      RadixStorage::BlockScan(storage_.scan).ExclusiveSum(weight, preceding_weight, total);
      if (target == 0) target = get_target(total);
      if (preceding_weight < target && target <= preceding_weight + weight) {
        storage_.selected_bin = bin;
        storage_.remaining_target = target - preceding_weight;
      }
      __syncthreads();
      const uint32_t skipped_keys = uint32_t(storage_.selected_bin) << shift;
      target = storage_.remaining_target;
      upper_key -= skipped_keys;
      span = min(span - skipped_keys, (1u << shift) - 1);
    } while (shift > 0);
    return {upper_key, int((target - 1) / get_weight(Key::decode(upper_key)) + 1)};
  }

 private:
  // Adds the `key_count` keys from `upper_key` down.
  __device__ void fill_histogram(int upper_key, uint32_t key_count, int shift, auto get_weight) {
    const float lower_bound = Key::decode(upper_key - key_count);
    Histogram* const histogram = pin_to_register(&storage_.histogram);
    shift = pin_to_register(shift);
    tile_.for_each_fragment([&](int, const auto& logits) {
      if (find_max<float>(logits) <= lower_bound) return;
      Fragment<uint32_t, kFragmentWidth> distances;
      uint32_t min_distance = key_count;
      for (int i = 0; i < kFragmentWidth; ++i) {
        distances[i] = uint32_t(upper_key) - Key::encode(logits.values[i]);
        min_distance = min(min_distance, distances[i]);
      }
      if (min_distance == key_count) return;
      const auto values = widen_vector<float>(logits);
      Fragment<uint8_t, kFragmentWidth> bins;
      Fragment<decltype(get_weight(0)), kFragmentWidth> weights;
      for (int i = 0; i < kFragmentWidth; ++i) {
        bins[i] = distances[i] >> shift;
        weights[i] = get_weight(values[i]) * (distances[i] < key_count);
      }
      histogram->add_weights(bins, weights);
    });
    __syncthreads();
  }

  // Returns the cluster's sum for bin threadIdx.x, and clears the histogram.
  __device__ uint64_t merge_histograms() {
    const int bin = threadIdx.x;
    uint64_t* const sums = storage_.bin_sums[round_count_++ % 2];
    if (bin < kBinCount) {
      sums[bin] = storage_.histogram.sum_bin(bin);
      storage_.histogram.clear_bin(bin);
    }
    cluster_.synchronize();
    return bin < kBinCount ? cluster_.all_reduce(sums + bin, uint64_t{0}, cuda::std::plus{}) : 0;
  }

  const RowTile<T>& tile_;
  RowCluster cluster_;
  RadixStorage& storage_;
  int max_key_;
  uint32_t round_count_ = 0;
};

}  // namespace jaxsoftmax::sampling
