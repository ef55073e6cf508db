// How a kernel divides its work into tiles, and the shared memory that follows from that.
#pragma once

#include <algorithm>
#include <bit>

#include "attention/params.h"

namespace jaxsoftmax::attention {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kMinHeadDim = 32;

// kSplitForward divides the keys of a few queries among several blocks, as in Flash-Decoding.
// kKeyValue gives both gradients. kKey and kValue give one, where registers cannot hold both.
enum class Pass { kForward, kSplitForward, kQuery, kKeyValue, kKey, kValue };

constexpr bool is_forward(Pass pass) {
  return pass == Pass::kForward || pass == Pass::kSplitForward;
}
constexpr bool is_key_resident(Pass pass) { return !is_forward(pass) && pass != Pass::kQuery; }

// The kernels exist for powers of two, and fill the remaining features with zeros.
constexpr int get_padded_head_dim(int head_dim) {
  return std::bit_ceil(unsigned(std::max(head_dim, kMinHeadDim)));
}

// A block keeps a resident tile of queries in shared memory and streams tiles of keys, or the
// reverse for the gradients of keys and values.
struct TileConfig {
  int warp_rows;      // The resident rows of each warp.
  int streamed_rows;  // In each stage.
  int blocks_per_sm;  // Limits the registers.
  int warpgroup_count = 1;
  int stage_count = 2;

  constexpr int count_block_rows() const { return warpgroup_count * kWarpgroupWarps * warp_rows; }

  // Of all streamed and resident arrays.
  constexpr int count_shared_rows(Pass pass) const {
    return 2 * stage_count * streamed_rows + (is_forward(pass) ? 1 : 2) * count_block_rows();
  }

  constexpr int get_shared_bytes(Pass pass, int row_bytes) const {
    const int statistics_bytes = is_key_resident(pass) ? sizeof(RowStatistics) : 0;
    return count_shared_rows(pass) * row_bytes + stage_count * streamed_rows * statistics_bytes;
  }
};

}  // namespace jaxsoftmax::attention
