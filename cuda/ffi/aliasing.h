// Handles results that overlap arguments. XLA fuses `x.at[a].set(op(x[b]))` into one custom call
// whose argument and result are both slices of x, without checking that they are disjoint.
#pragma once

#include <utility>

#include "common/memmove.h"
#include "ffi/buffers.h"

namespace jaxsoftmax {

inline bool is_overlapping(const Buffer& first, const Buffer& second) {
  const auto begin = [](const Buffer& buffer) { return uintptr_t(buffer.untyped_data()); };
  return begin(first) < begin(second) + second.size_bytes() &&
         begin(second) < begin(first) + first.size_bytes();
}

// `inputs` are the kernel's pointers to its leading arguments; those that are not null may equal
// result 0. If one overlaps result 0, moves its data there and updates the pointer, so that the
// kernel runs in place. Any other overlap would need a temporary buffer, and is an error.
inline void resolve_aliasing(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                             const std::vector<const void**>& inputs, cudaStream_t stream) {
  const void** aliased_pointer = nullptr;
  for (size_t result_index = 0; result_index < results.size(); ++result_index) {
    const Buffer result = **results.get<Buffer>(result_index);
    for (size_t index = 0; index < arguments.size(); ++index) {
      const Buffer argument = *arguments.get<Buffer>(index);
      if (!is_overlapping(argument, result)) continue;
      if (aliased_pointer || result_index > 0 || index >= inputs.size() || !*inputs[index] ||
          argument.size_bytes() != result.size_bytes()) {
        throw std::invalid_argument(
            "result " + std::to_string(result_index) + " overlaps argument " +
            std::to_string(index) +
            ", because XLA fused slices of one array into both. Pass the sliced arguments through "
            "jax.lax.optimization_barrier, or use implementation='xla'");
      }
      aliased_pointer = inputs[index];
    }
  }
  const Buffer output = **results.get<Buffer>(0);
  if (!aliased_pointer || *aliased_pointer == output.untyped_data()) return;
  const void* const source = std::exchange(*aliased_pointer, output.untyped_data());
  check_launch_status(launch_memmove(output.untyped_data(), source, output.size_bytes(), stream));
}

}  // namespace jaxsoftmax
