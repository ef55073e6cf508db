// Combines all masks of one batch entry: per tile for the schedule, and per query as bits.
#pragma once

#include "attention/params.h"

namespace jaxsoftmax::attention {

constexpr unsigned kAllLanes = ~0u;

__device__ inline int get_lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that branches on the result do not diverge.
__device__ inline int get_warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// Returns the bits from `begin` up to `end`. Either may be out of range.
template <class Word>
__device__ Word make_bit_range(int begin, int end) {
  const auto set_from = [](int bit) {
    return bit >= int(8 * sizeof(Word)) ? Word{0} : ~Word{0} << max(bit, 0);
  };
  return set_from(begin) & ~set_from(end);
}

// A tile is empty if key_bits is 0. Only a partial tile needs masking element by element.
template <class KeyBits = uint64_t>
struct TileClass {
  KeyBits key_bits = 0;  // The keys that some query of the tile may keep.
  bool is_partial = false;

  __device__ void merge(TileClass other) {
    key_bits |= other.key_bits;
    is_partial |= other.is_partial;
  }
};

class TileMask {
 public:
  __device__ TileMask(const Params& params, HeadIndex index) : operands_(params.operands) {
    const auto load = [&](Operand operand, int fallback) {
      return operands_[operand] ? operands_[operand].load<int>(index) : fallback;
    };
    const auto clamp = [&](int64_t distance) {
      return int(max(min(distance, int64_t{kMaxLength}), -int64_t{kMaxLength}));
    };
    query_length = max(min(load(kQueryLength, kMaxLength), params.query_count), 0);
    key_length = max(min(load(kKeyLength, kMaxLength), params.key_count), 0);
    const int offset = load(kQueryOffset, 0);
    window_begin_ = clamp(offset - params.window_left);
    window_end_ = clamp(offset + params.window_right + 1);
  }

  // In a tile with more keys than KeyBits has bits, several keys share a bit.
  template <int kQueryCount, int kKeyCount, class KeyBits = uint64_t>
  __device__ TileClass<KeyBits> classify(HeadIndex index, int query_begin, int key_begin) const {
    TileClass<KeyBits> result;
#pragma unroll 1
    for (int query = 0; query < kQueryCount; query += kCellSize) {
#pragma unroll 1
      for (int key = 0; key < kKeyCount; key += kCellSize) {
        const auto cell = classify_in_cell(index, query_begin + query, min(kQueryCount, kCellSize),
                                           key_begin + key, min(kKeyCount, kCellSize));
        const bool is_high = sizeof(KeyBits) > sizeof(cell.key_bits) && key > 0;
        result.merge({KeyBits{cell.key_bits} << is_high * kCellSize, cell.is_partial});
      }
    }
    return result;
  }

  // Returns a bit for each key from key_begin to the end of its word, for all masks but kMaskBits.
  // The lanes of a warp must call it together, with the same key_begin.
  __device__ uint32_t compute_word(HeadIndex index, int query, int key_begin) const {
    const bool is_valid = query < query_length;
    uint32_t word = make_bit_range<uint32_t>(query + window_begin_ - key_begin,
                                             min(query + window_end_, key_length) - key_begin);
    if (operands_[kKeyBits]) {
      const unsigned column = unsigned(min(key_begin, key_length - 1)) / kWordBits;
      word &= operands_[kKeyBits].load<uint32_t>(index, 0, column) >> key_begin % kWordBits;
    }
    if (operands_[kQueryIds]) {
      const int key = key_begin + get_lane();
      const int key_id = key < key_length ? operands_[kKeyIds].load<int>(index, 0, key) : 0;
      const int query_id = is_valid ? operands_[kQueryIds].load<int>(index, query) : 0;
      uint32_t matches = 0;
#pragma unroll 8
      for (int lane = kWarpSize - 1; lane >= 0; --lane) {
        matches = 2 * matches + (__shfl_sync(kAllLanes, key_id, lane) == query_id);
      }
      word &= matches;
    }
    return is_valid ? word : 0;
  }

  int query_length, key_length;

 private:
  __device__ TileClass<> classify_in_cell(HeadIndex index, int query_begin, int query_count,
                                          int key_begin, int key_count) const {
    const int last_query = min(query_begin + query_count, query_length) - 1;
    const auto get_range = [&](int begin, int end) {
      return make_bit_range<uint64_t>(begin - key_begin,
                                      min(min(end, key_length) - key_begin, key_count));
    };
    uint64_t any = get_range(query_begin + window_begin_, last_query + window_end_);
    uint64_t all = get_range(last_query + window_begin_, query_begin + window_end_);
    if (last_query < query_begin || any == 0) return {.is_partial = true};
    if (query_begin + query_count > query_length) all = 0;

    const int row = query_begin / kCellSize, column = key_begin / kCellSize;
    const auto load_bits = [&](Operand operand) {
      const uint64_t low = operands_[operand].load<uint32_t>(index, row, 2 * column);
      const uint64_t high = operands_[operand].load<uint32_t>(index, row, 2 * column + 1);
      return (low | high << kWordBits) >> key_begin % kCellSize;
    };
    if (operands_[kMaskBits]) any &= load_bits(kMaskAny), all &= load_bits(kMaskAll);
    if (operands_[kKeyBits]) any &= load_bits(kKeyBits), all &= any;
    if (operands_[kQueryIds]) {
      const auto load = [&](Operand id) { return operands_[id].load<int>(index, row, column); };
      const int query_min = load(kQueryIdMin), query_max = load(kQueryIdMax);
      const int key_min = load(kKeyIdMin), key_max = load(kKeyIdMax);
      if (query_min > key_max || key_min > query_max) any = 0;
      if (query_min != key_max || key_min != query_max) all = 0;
    }
    return {any, all != make_bit_range<uint64_t>(0, key_count)};
  }

  const OperandArray* operands_;
  int window_begin_, window_end_;  // Query q keeps the keys from q + begin up to q + end.
};

}  // namespace jaxsoftmax::attention
