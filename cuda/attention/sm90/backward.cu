// CMake defines JAXSOFTMAX_ARITHMETIC.
#include "attention/backward.cuh"
#include "attention/sm90/family.cuh"

namespace jaxsoftmax::attention {

constexpr Arithmetic kArithmetic = Arithmetic::JAXSOFTMAX_ARITHMETIC;
template cudaError_t launch_backward<KernelFamily::kSm90, kArithmetic>(const Params&, cudaStream_t);

}  // namespace jaxsoftmax::attention
