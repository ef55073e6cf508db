// The 16-bit kernels for Hopper: wgmma and TMA.
#pragma once

#include "attention/kernel_traits.cuh"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/warpgroup_products.cuh"

namespace jaxsoftmax::attention {

template <>
struct FamilyPolicy<KernelFamily::kSm90> {
  // Each SM has at least two warpgroups, so that one can run its softmax during another's products.
  // With a third stage, the warpgroups of a block can be a whole tile apart.
  static constexpr TileConfig get_tile_config(Pass pass, Arithmetic, int head_dim) {
    if (pass == Pass::kForward) {
      if (head_dim <= 64) return {16, 64, 2, 2, 3};
      return head_dim == 128 ? TileConfig{16, 128, 1, 2, 3} : TileConfig{16, 64, 1, 2, 2};
    }
    if (head_dim <= 64) return {16, 64, 3, 1, 2};
    if (head_dim == 256) return {16, 32, 1, 2, 3};
    return pass == Pass::kQuery ? TileConfig{16, 64, 1, 2, 3} : TileConfig{16, 64, 2, 1, 2};
  }

  template <Arithmetic kArithmetic, int kWarpRows, int kHeadDim, int kSharedRows>
  using Products = WarpgroupProducts<kArithmetic, kWarpRows, kHeadDim, kSharedRows>;
  template <class Traits>
  using Pipeline = TmaPipeline<Traits>;
};

}  // namespace jaxsoftmax::attention
