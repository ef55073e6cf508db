// Sort keys, token weights, and the representation of a row's kept set.
#pragma once

#include <cfloat>

#include "common/vector.cuh"

namespace jaxsoftmax::sampling {

// Converts between logits and integers in the same order, which are equal for 0 and -0.
template <class T>
struct SortKey {
  using Bits = conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  static constexpr int kSignBit = cuda::std::numeric_limits<Bits>::min();

  __device__ static int encode(T logit) { return flip_negative(reinterpret_cast<Bits&>(logit)); }
  __device__ static float decode(int key) {
    Bits bits = flip_negative(key);
    return float(reinterpret_cast<T&>(bits));
  }

 private:
  // Converts sign and magnitude to two's complement, and back.
  __device__ static int flip_negative(int bits) { return bits < 0 ? kSignBit - bits : bits; }
};

// The tokens with a key over `threshold`, and the first `tie_count` with that key. Every filter
// keeps such a prefix of the row in descending order.
struct KeptSet {
  int threshold;
  int tie_count;
};

// A token's probability relative to that of the row's maximum. Neither result is ever NaN.
struct TokenWeights {
  float row_max;
  float inverse_temperature;  // Finite.

  __device__ float compute_log_weight(float logit) const {
    return fmaxf(fminf(logit - row_max, 0), -FLT_MAX) * inverse_temperature;
  }
  __device__ float compute_weight(float logit) const {
    // Without --ftz, __expf would take three more instructions for subnormal results.
    float weight = compute_log_weight(logit) * float(M_LOG2E);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(weight));
    return weight;
  }
};

}  // namespace jaxsoftmax::sampling
