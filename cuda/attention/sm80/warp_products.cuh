// One warp's two kinds of matrix product, on mma.sync.
#pragma once

#include "attention/fragments.cuh"
#include "attention/sm80/shared_tile.cuh"
#include "common/math.cuh"

namespace jaxsoftmax::attention {

template <Arithmetic kArithmetic>
using ElementOf = std::conditional_t<
    kArithmetic == Arithmetic::kFloat16, __half,
    std::conditional_t<kArithmetic == Arithmetic::kBfloat16, __nv_bfloat16, float>>;

template <Arithmetic kArithmetic, int kRowCount, int kFeatureCount, int kPanelRows = 1>
class WarpProducts {
 public:
  using Element = ElementOf<kArithmetic>;
  using Shared = SharedTile<Element, kFeatureCount, kPanelRows>;
  // In float32, its columns are in the order that `store` undoes.
  using Output = Fragment<kRowCount, kFeatureCount>;
  static constexpr int kProductRows = kRowCount;  // Of the `left` operand of one product.

  // Adds left @ right^T to `scores`, or assigns it unless kAdds.
  template <bool kAdds, int kColumnCount>
  __device__ static void multiply_scores(Fragment<kRowCount, kColumnCount>& scores, Shared left,
                                         Shared right) {
    if (!kAdds) scores = {};
    const unsigned lane = get_lane();
    const SharedAddress left_lane = left.locate(lane % 16, lane / 16);
    const SharedAddress right_lane = right.locate(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int vector = 0; vector < Shared::kRowVectors; vector += 2) {
      uint32_t a[kRowTiles][4], b[4];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        load_matrices<false>(a[tile], Shared::advance(left_lane, 16 * tile, vector));
      }
#pragma unroll
      for (int row = 0; row < kColumnCount; row += 16) {
        load_matrices<false>(b, Shared::advance(right_lane, row, vector));
        accumulate(scores, row / 4, a, b[0], b[1]);
        accumulate(scores, row / 4 + 2, a, b[2], b[3]);
      }
    }
  }

  // output += weights @ right. With kIsSanitized, elements of `right` that are not finite are 0.
  template <bool kIsSanitized = false, int kColumnCount>
  __device__ static void add_weighted_rows(Output& output,
                                           const Fragment<kRowCount, kColumnCount>& weights,
                                           Shared right) {
    constexpr int kStepRows = kIsFloat32 ? 8 : 16;
    const auto prepare = [](uint32_t bits) { return kIsSanitized ? zero_nonfinite(bits) : bits; };
#pragma unroll
    for (int row = 0; row < kColumnCount; row += kStepRows) {
      uint32_t a[kRowTiles][4];
      convert_weights(weights, row, a);
      if constexpr (kIsFloat32) {
        // ldmatrix cannot transpose 32-bit elements. The rows of `right` are read in the order in
        // which the lanes hold the weights, and each vector serves four products.
        const SharedAddress even = right.locate(2 * get_quad_lane(), get_quad());
        const SharedAddress odd = right.locate(2 * get_quad_lane() + 1, get_quad());
#pragma unroll
        for (int vector = 0; vector < Shared::kRowVectors; vector += 8) {
          const uint4 b0 = access_shared<uint4>(Shared::advance(even, row, vector));
          const uint4 b1 = access_shared<uint4>(Shared::advance(odd, row, vector));
          accumulate(output, vector, a, prepare(b0.x), prepare(b1.x));
          accumulate(output, vector + 2, a, prepare(b0.y), prepare(b1.y));
          accumulate(output, vector + 4, a, prepare(b0.z), prepare(b1.z));
          accumulate(output, vector + 6, a, prepare(b0.w), prepare(b1.w));
        }
      } else {
        const SharedAddress address = right.locate(get_lane() % 16, get_lane() / 16);
#pragma unroll
        for (int vector = 0; vector < Shared::kRowVectors; vector += 2) {
          uint32_t b[4];
          load_matrices<true>(b, Shared::advance(address, row, vector));
          accumulate(output, 2 * vector, a, prepare(b[0]), prepare(b[1]));
          accumulate(output, 2 * vector + 2, a, prepare(b[2]), prepare(b[3]));
        }
      }
    }
  }

  __device__ static void add_finite_weighted_rows(Output& output, const auto& weights,
                                                  Shared right) {
    add_weighted_rows<true>(output, weights, right);
  }

  // These products are synchronous.
  __device__ static void wait(auto&...) {}

  // Writes output * factor through `staging`, which only this warp may be using.
  __device__ static void store(const Output& output, float factor, Shared staging,
                               const SequenceArray& array, HeadIndex index, int first_row,
                               int length) {
    __syncwarp();
#pragma unroll
    for (int row = 0; row < Output::kRows; ++row) {
      const float* const values = output.values[row];
#pragma unroll
      for (int vector = 0; vector < Shared::kRowVectors; ++vector) {
        if constexpr (kIsFloat32) {
          if (vector % 8 >= 2) continue;
          const auto address = staging.locate(get_quad(), 2 * get_quad_lane());
          access_shared<float4>(Shared::advance(address, 8 * row, vector)) = {
              values[vector] * factor, values[vector + 2] * factor, values[vector + 4] * factor,
              values[vector + 6] * factor};
        } else {
          const float pair[] = {values[2 * vector] * factor, values[2 * vector + 1] * factor};
          const auto address = staging.locate(get_quad(), 0) + sizeof(uint32_t) * get_quad_lane();
          access_shared<uint32_t>(Shared::advance(address, 8 * row, vector)) = pack(pair);
        }
      }
    }
    __syncwarp();
    staging.template store<kRowCount>(array, index, first_row, length);
  }

 protected:
  static constexpr int kRowTiles = kRowCount / 16;

  // Gives the left operand of one instruction, from the matrix column `first_column` on.
  __device__ static void convert_weights(const auto& weights, int first_column,
                                         uint32_t (&a)[kRowTiles][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      const float* const values = &weights.values[i / 4 * 2 + i % 2][first_column / 4];
      const int half = i % 4 / 2;
      a[i / 4][i % 4] = kIsFloat32 ? __float_as_uint(values[half]) : pack(values + 2 * half);
    }
  }

 private:
  static constexpr bool kIsFloat32 = std::is_same_v<Element, float>;
  static constexpr bool kIsFloat16 = std::is_same_v<Element, __half>;

  __device__ static uint32_t pack(const float* pair) {
    return kIsFloat16 ? copy_bits<uint32_t>(__floats2half2_rn(pair[0], pair[1]))
                      : copy_bits<uint32_t>(__floats2bfloat162_rn(pair[0], pair[1]));
  }

  __device__ static uint32_t zero_nonfinite(uint32_t bits) {
    if constexpr (kIsFloat32) {
      return isfinite(__uint_as_float(bits)) ? bits : 0;
    } else {
      using Pair = std::conditional_t<kIsFloat16, __half2, __nv_bfloat162>;
      const float infinities[] = {INFINITY, INFINITY};
      const Pair magnitudes = __habs2(copy_bits<Pair>(bits));
      return bits & __hlt2_mask(magnitudes, copy_bits<Pair>(pack(infinities)));
    }
  }

  __device__ static uint32_t round_to_tf32(uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) * kTf32RoundingFactor);
  }

  // What the truncation to TF32 discards.
  __device__ static uint32_t get_tf32_remainder(uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000));
  }

  // Adds to two adjacent columns of `sums`. The compiler converts each operand only once.
  __device__ static void accumulate(auto& sums, int column, const uint32_t (&a)[kRowTiles][4],
                                    uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      float *top = &sums.values[2 * tile][column], *bottom = &sums.values[2 * tile + 1][column];
      const uint32_t (&left)[4] = a[tile];
      if constexpr (kArithmetic == Arithmetic::kTf32) {
        const uint32_t rounded[] = {round_to_tf32(left[0]), round_to_tf32(left[1]),
                                    round_to_tf32(left[2]), round_to_tf32(left[3])};
        multiply_add<float>(top, bottom, rounded, round_to_tf32(b0), round_to_tf32(b1));
      } else if constexpr (kArithmetic == Arithmetic::kTf32x3) {
        const uint32_t remainders[] = {get_tf32_remainder(left[0]), get_tf32_remainder(left[1]),
                                       get_tf32_remainder(left[2]), get_tf32_remainder(left[3])};
        // The tensor cores also truncate their sums, which would bias a long accumulation.
        float terms[4] = {};
        multiply_add<float>(terms, terms + 2, remainders, b0, b1);
        multiply_add<float>(terms, terms + 2, left, get_tf32_remainder(b0), get_tf32_remainder(b1));
        multiply_add<float>(terms, terms + 2, left, b0, b1);
        top[0] += terms[0], top[1] += terms[1], bottom[0] += terms[2], bottom[1] += terms[3];
      } else {
        multiply_add<Element>(top, bottom, left, b0, b1);
      }
    }
  }
};

}  // namespace jaxsoftmax::attention
