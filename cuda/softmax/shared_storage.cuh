// The layout of a tile's input, cotangent and output arrays in shared memory.
#pragma once

#include "softmax/shared_memory.h"

namespace jaxsoftmax {

template <class Traits>
constexpr ElementSizes kElementSizes{
    sizeof(typename Traits::Input),
    Traits::Op::kIsGradient ? sizeof(typename Traits::Cotangent) : 0,
    sizeof(typename Traits::Output)};

template <class Traits>
class SharedArrays {
 public:
  using Input = typename Traits::Input;
  using Cotangent = typename Traits::Cotangent;
  using Output = typename Traits::Output;

  // Bytes per element. The output overwrites the input if their element sizes are equal.
  static constexpr int kReadBytes =
      sizeof(Input) + (Traits::Op::kIsGradient ? sizeof(Cotangent) : 0);
  static constexpr int kExtraOutputBytes = sizeof(Output) == sizeof(Input) ? 0 : sizeof(Output);

  __device__ SharedArrays(char* storage, int capacity) : storage_(storage), capacity_(capacity) {}

  __device__ Input* get_input() const { return get_array<Input>(0); }
  __device__ Cotangent* get_cotangent() const { return get_array<Cotangent>(sizeof(Input)); }
  __device__ Output* get_output() const {
    return get_array<Output>(kExtraOutputBytes ? kReadBytes : 0);
  }

 protected:
  template <class T>
  __device__ T* get_array(int preceding_bytes_per_element) const {
    return reinterpret_cast<T*>(storage_ + capacity_ * preceding_bytes_per_element);
  }

 private:
  char* storage_;
  int capacity_;
};

}  // namespace jaxsoftmax
