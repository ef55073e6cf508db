// The two kinds of matrix product on wgmma. The four warps of a warpgroup start each product
// together, and must call wait() before they touch its accumulators or release its shared memory.
#pragma once

#include "attention/sm80/warp_products.cuh"
#include "attention/sm90/instructions.cuh"

namespace jaxsoftmax::attention {

// The base class keeps what needs no wgmma: the store, and the product with finite elements only.
template <Arithmetic kArithmetic, int kRowCount, int kFeatureCount, int kSharedRows>
class WarpgroupProducts : public WarpProducts<kArithmetic, kRowCount, kFeatureCount, kSharedRows> {
  using Base = WarpProducts<kArithmetic, kRowCount, kFeatureCount, kSharedRows>;
  static_assert(is_16_bit(kArithmetic) && kRowCount == 16);

 public:
  using typename Base::Element;
  using typename Base::Output;
  using typename Base::Shared;
  static constexpr int kProductRows = kWarpgroupWarps * kRowCount;

  template <bool kAdds, int kColumnCount>
  __device__ static void multiply_scores(Fragment<kRowCount, kColumnCount>& scores, Shared left,
                                         Shared right) {
    const uint64_t a = make_descriptor(left, kVectorBytes),
                   b = make_descriptor(right, kVectorBytes);
    auto& [top, bottom] = scores.values;
    if (kAdds) scores.fence_registers();
    begin_wgmma();
    multiply_shared_async<Element, kColumnCount, kAdds>(top, bottom, a, b);
#pragma unroll
    for (int feature = kStep; feature < kFeatureCount; feature += kStep) {
      multiply_shared_async<Element, kColumnCount, true>(top, bottom, advance(a, 0, feature),
                                                         advance(b, 0, feature));
    }
  }

  template <int kColumnCount>
  __device__ static void add_weighted_rows(Output& output,
                                           const Fragment<kRowCount, kColumnCount>& weights,
                                           Shared right) {
    constexpr int kWidth = kFeatureCount < 128 ? kFeatureCount : 128;
    const uint64_t b = make_descriptor(right, Shared::kPanelStride);
    uint32_t a[kColumnCount / kStep][1][4];
#pragma unroll
    for (int row = 0; row < kColumnCount; row += kStep) {
      Base::convert_weights(weights, row, a[row / kStep]);
      for (uint32_t& pair : a[row / kStep][0]) fence_register(pair);
    }
    output.fence_registers();
    begin_wgmma();
#pragma unroll
    for (int row = 0; row < kColumnCount; row += kStep) {
#pragma unroll
      for (int feature = 0; feature < kFeatureCount; feature += kWidth) {
        multiply_registers_async<Element, kWidth>(&output.values[0][feature / 4],
                                                  &output.values[1][feature / 4], a[row / kStep][0],
                                                  advance(b, row, feature));
      }
    }
  }

  // Completes all products that the warpgroup has started. `results` are their accumulators.
  __device__ static void wait(auto&... results) {
    wait_for_wgmma();
    (results.fence_registers(), ...);
  }

 private:
  static constexpr int kStep = 16;  // The contracted elements of one instruction.

  // The matrix descriptor of the PTX ISA, which counts in vectors. Its leading dimension byte
  // offset separates the panels of an MN-major operand (rows contracted), and is unused for a
  // K-major one (features contracted). Its stride dimension byte offset separates groups of eight
  // rows.
  __device__ static uint64_t make_descriptor(Shared tile, uint32_t leading_offset) {
    constexpr uint64_t kSwizzleMode = Shared::kPanelBytes == 128 ? 1 : 2;  // 2 is 64 bytes.
    constexpr uint64_t kStrideOffset = 8 * Shared::kRowStride / kVectorBytes;
    const uint32_t low = tile.base / kVectorBytes % (1 << 14) | leading_offset / kVectorBytes << 16;
    return low | kStrideOffset << 32 | kSwizzleMode << 62;
  }

  // The hardware applies the swizzle to the final address. The sum has no carry into the high word.
  __device__ static uint64_t advance(uint64_t descriptor, int rows, int features) {
    const uint32_t offset = Shared::get_offset(rows, features / Shared::kVectorWidth);
    return descriptor >> 32 << 32 | (uint32_t(descriptor) + offset / kVectorBytes);
  }
};

}  // namespace jaxsoftmax::attention
