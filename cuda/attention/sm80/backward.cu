// CMake defines JAXSOFTMAX_ARITHMETIC.
#include "attention/backward.cuh"
#include "attention/sm80/bias_gradient.cuh"
#include "attention/sm80/family.cuh"

namespace jaxsoftmax::attention {

constexpr Arithmetic kArithmetic = Arithmetic::JAXSOFTMAX_ARITHMETIC;
template cudaError_t launch_backward<KernelFamily::kSm80, kArithmetic>(const Params&, cudaStream_t);
template cudaError_t launch_bias_gradient<kArithmetic>(const Params&, const BiasGradient&,
                                                       cudaStream_t);

}  // namespace jaxsoftmax::attention
