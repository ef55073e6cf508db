// The tiles that a block streams past its resident tile, through the Pipeline of its family.
#pragma once

#include "attention/kernel_traits.cuh"

namespace jaxsoftmax::attention {

// Streams keys and values past the resident queries. With split keys, the splits interleave, so
// that they share a partly filled cache equally.
template <class Traits>
class KeyStream {
 public:
  using Pipeline = Traits::Pipeline;

  __device__ KeyStream(const Params& params, const Pipeline::Descriptors& descriptors,
                       const TileMask& mask, HeadIndex index, int split = 0)
      : params_(params),
        pipeline_(params, descriptors),
        mask_(mask),
        index_(index),
        split_(split) {}

  // Calls compute(key_begin, is_partial, stage) on the tiles that the queries from query_begin
  // keep. Keys that none of them keeps are zeros.
  __device__ void run_kept_tiles(int query_begin, auto compute) {
    run<true>(
        [&](int key_begin) {
          return mask_.classify<Traits::kBlockRows, kRows, RowBits>(index_, query_begin, key_begin);
        },
        compute);
  }

  // Likewise on all values within key_length, without the keys.
  __device__ void run_all_values(auto compute) {
    run<false>(
        [&](int key_begin) {
          // CUDA 12.6's ptxas crashes on a ballot of a constant false, so the tiles are partial.
          return TileClass<RowBits>{make_bit_range<RowBits>(0, mask_.key_length - key_begin), true};
        },
        compute);
  }

 private:
  using RowBits = Traits::RowBits;
  static constexpr int kRows = Traits::kStreamedRows;

  template <bool kLoadsKeys>
  __device__ void run(auto classify, auto compute) {
    const int step = Traits::kSplitsKeys ? params_.split_count.get_value() : 1;
    const auto get_key_begin = [&](int tile) { return (tile * step + split_) * kRows; };
    const int tile_count = Traits::count_streamed_tiles(mask_.key_length);
    pipeline_.template run<kLoadsKeys ? 0 : 1>(
        Traits::kSplitsKeys ? params_.split_count.divide(tile_count + step - 1 - split_)
                            : tile_count,
        1, [&](int tile) { return classify(get_key_begin(tile)); },
        [&](const auto& tile) -> Traits::Range {
          return {params_.get_key_head(index_), get_key_begin(tile.index), tile.mask.key_bits};
        },
        [&](const auto& tile, int stage) {
          compute(get_key_begin(tile.index), tile.mask.is_partial, stage);
        });
  }

  const Params& params_;
  Pipeline pipeline_;
  const TileMask& mask_;
  HeadIndex index_;
  int split_;
};

// Streams every split_count-th tile of queries, cotangents and statistics past the resident keys,
// once for each query head of the key head.
template <class Traits>
class QueryStream {
 public:
  using Pipeline = Traits::Pipeline;

  __device__ QueryStream(const Params& params, const Pipeline::Descriptors& descriptors,
                         const TileMask& mask, HeadIndex key_head, int split)
      : params_(params),
        pipeline_(params, descriptors),
        mask_(mask),
        key_head_(key_head),
        split_(split) {}

  // Calls classify(head, query_begin), and compute(head, query_begin, is_partial, stage).
  // `head_count` is 1 if all heads of the group have the same classes.
  template <bool kLoadsQueries>
  __device__ void run(int head_count, auto classify, auto compute) {
    const int tile_count = Traits::count_streamed_tiles(mask_.query_length);
    pipeline_.template run<kLoadsQueries ? 0 : 1>(
        params_.split_count.divide(tile_count + params_.split_count.get_value() - 1 - split_),
        params_.group_size.get_value(),
        [&](int tile) {
          TileClass<> result;
#pragma unroll 1
          for (int head = 0; head < head_count; ++head) {
            result.merge(classify(get_head(head), get_query_begin(tile)));
          }
          return result;
        },
        [&](const auto& tile) -> Traits::Range {
          const int query_begin = get_query_begin(tile.index);
          return {get_head(tile.repetition), query_begin,
                  make_bit_range<uint64_t>(0, mask_.query_length - query_begin)};
        },
        [&](const auto& tile, int stage) {
          compute(get_head(tile.repetition), get_query_begin(tile.index), tile.mask.is_partial,
                  stage);
        });
  }

 private:
  static_assert(Traits::kStreamedRows <= kCellSize);

  __device__ HeadIndex get_head(int offset) const {
    return key_head_.with_head(key_head_.head * params_.group_size.get_value() + offset);
  }
  __device__ int get_query_begin(int tile) const {
    return (tile * params_.split_count.get_value() + split_) * Traits::kStreamedRows;
  }

  const Params& params_;
  Pipeline pipeline_;
  const TileMask& mask_;
  HeadIndex key_head_;
  int split_;
};

}  // namespace jaxsoftmax::attention
