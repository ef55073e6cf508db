// Describes an array to the Tensor Memory Accelerator (TMA).
#pragma once

#include <cudaTypedefs.h>

#include "attention/params.h"

namespace jaxsoftmax::attention {

// Sets `map` to copy boxes of row_count rows of box_bytes from an aligned array of 16-bit elements.
// The coordinates are (feature, head, row, batch), and elements out of range are read as zeros.
// Rows of 64 and 128 bytes get the swizzle of SharedTile.
inline cudaError_t encode_tensor_map(CUtensorMap& map, const Params& params,
                                     const SequenceArray& array, unsigned row_count,
                                     unsigned box_bytes) {
  // Linking against libcuda would keep the extension from loading on machines without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  if (!encode) return cudaErrorCallRequiresNewerDriver;

  constexpr cuuint64_t kElementBytes = 2;
  const cuuint64_t feature_count = array.feature_count,
                   row_bytes = kElementBytes * array.row_stride;
  const cuuint64_t shape[] = {feature_count, array.row_stride / feature_count, array.length,
                              cuuint64_t(params.outer_count) * params.inner_count};
  const cuuint64_t strides[] = {kElementBytes * feature_count, row_bytes, row_bytes * array.length};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / kElementBytes), 1, row_count, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, std::size(shape), array.data, shape, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jaxsoftmax::attention
