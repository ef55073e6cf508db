// The tile sizes of the mma.sync kernels.
#pragma once

#include "attention/tile_config.h"

namespace jaxsoftmax::attention {

constexpr int get_row_bytes(Arithmetic type, int head_dim) {
  return head_dim * (is_16_bit(type) ? 2 : 4);
}

// With 32 rows, a warp uses each operand that it loads from shared memory twice.
constexpr TileConfig get_sm80_tile_config(Pass pass, Arithmetic type, int head_dim) {
  const int row_bytes = get_row_bytes(type, head_dim);
  if (type == Arithmetic::kTf32x3) return {16, 16, 2};
  if (pass == Pass::kSplitForward) {  // Bound by memory, so it needs many loads in flight.
    if (row_bytes <= 128) return {16, 64, 4};
    return {16, row_bytes == 256 ? 32 : 16, row_bytes == 256 ? 3 : 2};
  }
  if (pass == Pass::kForward) {
    if (row_bytes <= 256) return {32, 64, 2};
    return {16, row_bytes == 512 ? 32 : 16, 2};
  }
  if (head_dim <= 64) return {32, 32, 2};
  if (row_bytes == 256) return {16, 64, 2};
  return {16, 16, 2};
}

constexpr int get_max_shared_bytes(Arithmetic type, int head_dim) {
  head_dim = get_padded_head_dim(head_dim);
  const auto get_bytes = [&](Pass pass) {
    return get_sm80_tile_config(pass, type, head_dim)
        .get_shared_bytes(pass, get_row_bytes(type, head_dim));
  };
  return std::max({get_bytes(Pass::kForward), get_bytes(Pass::kQuery), get_bytes(Pass::kKeyValue)});
}

}  // namespace jaxsoftmax::attention
