// Reads and validates the buffers of an XLA FFI call.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/constants.h"
#include "xla/ffi/api/ffi.h"

// register_handler() converts the exception to an FFI error.
#define REQUIRE(condition) \
  if (!(condition)) throw std::invalid_argument("expected " #condition)

namespace jaxsoftmax {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Int64Span = ffi::Span<const int64_t>;

constexpr int64_t kMaxCount = INT32_MAX;

// Returns the buffers of a call in order. The caller must have checked their count.
struct BufferReader {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  size_t argument_index = 0;
  size_t result_index = 0;

  Buffer read_argument() { return *arguments.get<Buffer>(argument_index++); }
  Buffer read_result() { return **results.get<Buffer>(result_index++); }
};

// Returns the data of `buffer`, which must hold `count` elements of type T.
template <class T>
T* get_elements(const Buffer& buffer, size_t count) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t>);
  constexpr ffi::DataType kType = std::is_same_v<T, float> ? ffi::F32 : ffi::S32;
  REQUIRE(buffer.element_type() == kType && buffer.element_count() == count);
  return static_cast<T*>(buffer.untyped_data());
}

inline DType decode_dtype(ffi::DataType type) {
  REQUIRE(type == ffi::F16 || type == ffi::BF16 || type == ffi::F32 || type == ffi::F64);
  if (type == ffi::F16) return DType::kFloat16;
  if (type == ffi::BF16) return DType::kBfloat16;
  return type == ffi::F32 ? DType::kFloat32 : DType::kFloat64;
}

inline ffi::DataType get_accumulator_type(ffi::DataType type) {
  return type == ffi::F64 ? ffi::F64 : ffi::F32;
}

// Whether `buffer` has `count` elements of the accumulator type for `type`.
inline bool has_accumulators(const Buffer& buffer, ffi::DataType type, size_t count) {
  return buffer.element_type() == get_accumulator_type(type) && buffer.element_count() == count;
}

inline void check_launch_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("kernel launch failed: ") + cudaGetErrorString(status));
}

}  // namespace jaxsoftmax
