// The kernels for Ampere and newer: mma.sync and cp.async.
#pragma once

#include "attention/kernel_traits.cuh"
#include "attention/sm80/pipeline.cuh"
#include "attention/sm80/tile_config.h"
#include "attention/sm80/warp_products.cuh"

namespace jaxsoftmax::attention {

template <>
struct FamilyPolicy<KernelFamily::kSm80> {
  static constexpr auto get_tile_config = get_sm80_tile_config;
  template <Arithmetic kArithmetic, int kWarpRows, int kHeadDim, int /*kSharedRows*/>
  using Products = WarpProducts<kArithmetic, kWarpRows, kHeadDim>;
  template <class Traits>
  using Pipeline = AsyncCopyPipeline<Traits>;
};

}  // namespace jaxsoftmax::attention
