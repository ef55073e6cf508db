// CMake defines JAXSOFTMAX_ARITHMETIC.
#include "attention/forward.cuh"
#include "attention/sm80/family.cuh"

namespace jaxsoftmax::attention {

constexpr Arithmetic kArithmetic = Arithmetic::JAXSOFTMAX_ARITHMETIC;
template cudaError_t launch_forward<KernelFamily::kSm80, kArithmetic>(const Params&, cudaStream_t);

template cudaError_t launch_split_forward<kArithmetic>(const Params&, cudaStream_t);

}  // namespace jaxsoftmax::attention
