// Scalar math functions, with the error bounds of their float32 approximations.
#pragma once

#include <cstring>
#include <cuda/std/limits>

namespace jaxsoftmax {

constexpr float kMinusInfinity = -cuda::std::numeric_limits<float>::infinity();

// In place of cuda::std::bit_cast, which CUDA 12.6 lacks, and which rejects the toolkit's 16-bit
// pairs as not trivially copyable.
template <class To>
__device__ To copy_bits(auto from) {
  static_assert(sizeof(To) == sizeof(from));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

// `x` is at most 0. The error of __expf is below 4e-6 down to x = -60.
__device__ inline float compute_exp(float x) { return __expf(x); }
__device__ inline double compute_exp(double x) { return exp(x); }

// Within 2 ulp for a row's sum_exp, which is 0 or between 1 and the row length.
__device__ inline float compute_reciprocal(float x) { return __fdividef(1, x); }
__device__ inline double compute_reciprocal(double x) { return 1 / x; }

// log1pf would slow down rows of a few elements. The error is 4e-7 or 3 ulp, and far less near 0.
__device__ inline float compute_log1p(float x) {
  const float series = x * (1 + x * (-1 / 2.f + x * (1 / 3.f - x / 4)));
  return fabsf(x) < 1 / 32.f ? series : __logf(1 + x);
}
__device__ inline double compute_log1p(double x) { return log1p(x); }

// Never contracted into an FMA with the subtraction of row_max, which would leave a nonzero
// rounding residue for the maximum itself.
__device__ inline float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double multiply_rounded(double a, double b) { return __dmul_rn(a, b); }

// cap * tanh(x / cap), with an error of 3e-7 * cap.
template <class T>
__device__ T compute_fast_softcap(T x, T cap, T inverse) {
  return fma(compute_reciprocal(exp2(x * (inverse * T(2 * M_LOG2E))) + 1), -2 * cap, cap);
}

// cap * tanh(x / cap) to about one ulp, for |x| < cap.
__device__ inline float compute_small_softcap(float x, float inverse) {
  const float u = x * inverse, s = u * u;
  // A rational fit to 1 - tanh(u) / u, with an error of 3e-9.
  const float fraction = s * (21.2000427f + s * 0.934256852f) *
                         compute_reciprocal(63.6001282f + s * (28.2428112f + s));
  return fma(-x, fraction, x);
}

// For any x. The error of tanhf is 2 ulp and that of the product more, too much at cap = 50.
__device__ inline float compute_softcap(float x, float cap, float inverse) {
  const float small = compute_small_softcap(x, inverse);
  return fabs(x) < cap ? small : copysign(compute_fast_softcap(fabs(x), cap, inverse), x);
}
__device__ inline double compute_softcap(double x, double cap, double) {
  return multiply_rounded(tanh(x / cap), cap);
}

}  // namespace jaxsoftmax
