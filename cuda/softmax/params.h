// The interface between ffi.cc and the softmax kernels.
#pragma once

#include "rowwise/params.h"

namespace jaxsoftmax {

// The Op policies, defined in rowwise/online_softmax.cuh and softmax/gradient_ops.cuh.
struct Softmax;
struct LogSoftmax;
struct SoftmaxGrad;
struct SoftmaxGradFromLogits;
struct LogSoftmaxGrad;

struct StridedTile;

// Each function enqueues the kernel of one LoadPath, without allocating or synchronizing. The build
// compiles each definition once per op, named by JAXSOFTMAX_OP, so that they compile in parallel.
template <class Op>
cudaError_t launch_contiguous(const KernelParams&, const LaunchConfig&, cudaStream_t);
template <class Op>
cudaError_t launch_strided(const KernelParams&, const LaunchConfig&, const StridedTile&,
                           cudaStream_t);
template <class Op>
cudaError_t launch_register(const KernelParams&, const LaunchConfig&, cudaStream_t);

}  // namespace jaxsoftmax
