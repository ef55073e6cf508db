// The order of the blocks, and of the tiles that each block visits.
#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/tile_mask.cuh"

namespace jaxsoftmax::attention {

// Maps a block to a head and one of its resident tiles. The heads are taken in sections whose
// streamed arrays fit in L2. Within a section, tile 0 of every head comes first, so a kernel that
// numbers its longest tiles first ends with its shortest.
class BlockOrder {
 public:
  // `head_count` is for each batch entry, and `head_bytes` is what each head streams.
  BlockOrder(const Params& params, int head_count, int tile_count, int64_t head_bytes)
      : tile_count_(tile_count), head_count_(head_count), inner_count_(params.inner_count) {
    constexpr int64_t kSectionBytes = 16 << 20;
    const int total_count = params.outer_count * params.inner_count * head_count;
    const int size = std::clamp<int64_t>(kSectionBytes / head_bytes, 1, total_count);
    block_count_ = total_count * tile_count;
    last_section_ = (total_count - 1) / size;
    section_blocks_ = FastDivmod(size * tile_count);
    section_size_ = FastDivmod(size);
    last_section_size_ = FastDivmod(total_count - last_section_ * size);
  }

  int count_blocks() const { return block_count_; }

  // Returns the tile, and sets `index`.
  __device__ int locate(bool is_reversed, HeadIndex& index) const {
    int section = blockIdx.x;
    int tile = section_blocks_.divmod(section);
    const FastDivmod size = section == last_section_ ? last_section_size_ : section_size_;
    int quotient = section * section_size_.get_value() + size.divmod(tile);
    index.head = head_count_.divmod(quotient);
    index.batch = quotient;
    index.inner = inner_count_.divmod(quotient);
    index.outer = quotient;
    return is_reversed ? tile_count_ - 1 - tile : tile;
  }

 private:
  int tile_count_, block_count_, last_section_;
  FastDivmod head_count_, inner_count_, section_blocks_, section_size_, last_section_size_;
};

// Yields each tile that is not empty `repetition_count` times. The lanes classify 32 tiles at once.
// Every warp of a block derives the same sequence, so the warps exchange nothing.
template <class Classify>
class TileIterator {
 public:
  using Class = std::invoke_result_t<Classify, int>;

  struct Tile {
    int index = -1;  // Negative after the last tile.
    int repetition = 0;
    Class mask;

    __device__ explicit operator bool() const { return index >= 0; }
  };

  __device__ TileIterator(int tile_count, int repetition_count, Classify classify)
      : tile_count_(tile_count), repetition_count_(repetition_count), classify_(classify) {}

  __device__ Tile get_next(const Tile& previous) {
    if (previous && previous.repetition + 1 < repetition_count_) {
      return {previous.index, previous.repetition + 1, previous.mask};
    }
    while (pending_lanes_ == 0) {
      first_index_ += kWarpSize;
      if (first_index_ >= tile_count_) return {};
      const int index = first_index_ + get_lane();
      const Class lane_class = index < tile_count_ ? classify_(index) : Class{};
      key_bits_ = lane_class.key_bits;
      pending_lanes_ = __ballot_sync(kAllLanes, key_bits_ != 0);
      partial_lanes_ = __ballot_sync(kAllLanes, lane_class.is_partial);
    }
    const int lane = __ffs(pending_lanes_) - 1;
    pending_lanes_ &= pending_lanes_ - 1;
    const bool is_partial = partial_lanes_ >> lane & 1;
    return {first_index_ + lane, 0, {broadcast(key_bits_, lane), is_partial}};
  }

 private:
  __device__ static uint64_t broadcast(uint64_t bits, int lane) {
    return __shfl_sync(kAllLanes, bits, lane);
  }
  __device__ static __uint128_t broadcast(__uint128_t bits, int lane) {
    return __uint128_t{broadcast(uint64_t(bits >> 64), lane)} << 64 |
           broadcast(uint64_t(bits), lane);
  }

  int tile_count_, repetition_count_, first_index_ = -kWarpSize;
  unsigned pending_lanes_ = 0, partial_lanes_ = 0;
  decltype(Class::key_bits) key_bits_ = 0;
  Classify classify_;
};

}  // namespace jaxsoftmax::attention
