// One level of the draw: a segment of a row, or a token of a segment.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/fast_divmod.h"
#include "sampling/params.h"

namespace jaxsoftmax::sampling {

// A token or a segment. Its ties are counted apart, since only the row's first ones are kept.
struct alignas(8) Candidate {
  float weight;   // Of the logits over the threshold.
  int tie_count;  // The logits that equal the threshold.

  __device__ Candidate operator+(Candidate other) const {
    return {weight + other.weight, tie_count + other.tie_count};
  }
};

struct Choice {
  float score;
  int index;           // -1 if no candidate has a positive score.
  int kept_tie_count;  // Of that candidate.
  float total_weight;  // Of all candidates.

  __device__ static Choice merge_choices(Choice first, Choice second) {
    const bool is_better =
        second.score > first.score || (second.score == first.score && second.index < first.index);
    Choice merged = is_better ? second : first;
    merged.total_weight = first.total_weight + second.total_weight;
    return merged;
  }
};

// Chooses among get_candidate(0) to get_candidate(count - 1), of whose ties the first
// `kept_tie_count` are kept. With exponential `noise` this is the Gumbel-max trick; without it, the
// choice is the candidate with the last kept tie. The whole block must call it.
__device__ Choice choose_candidate(int count, auto get_candidate, int kept_tie_count,
                                   float tie_weight, const float* noise) {
  using BlockScan = cub::BlockScan<int, kThreadCount, cub::BLOCK_SCAN_WARP_SCANS>;
  using BlockReduce = cub::BlockReduce<Choice, kThreadCount>;
  __shared__ typename BlockScan::TempStorage scan_storage;
  __shared__ typename BlockReduce::TempStorage reduce_storage;
  __shared__ Choice result;

  const int run_length = ceil_div(count, kThreadCount);
  const int begin = threadIdx.x * run_length, end = min(begin + run_length, count);
  int tie_count = 0;
  for (int i = begin; i < end; ++i) tie_count += get_candidate(i).tie_count;
  BlockScan(scan_storage).ExclusiveSum(tie_count, tie_count);

  Choice best{.index = -1};
  for (int i = begin; i < end; ++i) {
    const Candidate candidate = get_candidate(i);
    const int kept = max(min(kept_tie_count - tie_count, candidate.tie_count), 0);
    const float weight = fmaf(kept, tie_weight, candidate.weight);
    const float score = noise ? weight / noise[i] : kept > 0 ? i + 1 : 0;
    best = Choice::merge_choices(best, {score, i, kept, weight});
    tie_count += candidate.tie_count;
  }
  best = BlockReduce(reduce_storage).Reduce(best, [](Choice first, Choice second) {
    return Choice::merge_choices(first, second);
  });
  if (threadIdx.x == 0) result = best;
  __syncthreads();
  return result;
}

}  // namespace jaxsoftmax::sampling
