// Division by multiply and shift: two instructions instead of twenty, for divisors the host knows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cuda/std/bit>

namespace jaxsoftmax {

__host__ __device__ inline int64_t ceil_div(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

// Exact for divisors and dividends below 2^31.
class FastDivmod {
 public:
  FastDivmod() = default;
  explicit FastDivmod(uint32_t value)
      : value_(value),
        shift_(31 + cuda::std::bit_width(value - 1)),
        multiplier_(((uint64_t{1} << shift_) + value - 1) / value) {}

  __host__ __device__ int get_value() const { return value_; }
  __device__ int divide(uint32_t dividend) const {
    return uint64_t{dividend} * multiplier_ >> shift_;
  }

  // Returns the remainder, and replaces `dividend` with the quotient.
  __device__ int divmod(int& dividend) const {
    const int quotient = divide(dividend), remainder = dividend - quotient * value_;
    dividend = quotient;
    return remainder;
  }

 private:
  int32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace jaxsoftmax
