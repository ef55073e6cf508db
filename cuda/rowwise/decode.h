// Decodes and validates the FFI attributes and operands that all row-wise targets have in common.
// CUDA rejects a launch that exceeds the device's limits; these checks reject a launch that would
// skip elements or access a buffer out of bounds.
#pragma once

#include <algorithm>
#include <bit>

#include "ffi/buffers.h"
#include "rowwise/params.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::ReductionScope);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::LoadPath);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jaxsoftmax::LaunchConfig, StructMember<jaxsoftmax::ReductionScope>("scope"),
    StructMember<int32_t>("thread_count"), StructMember<int32_t>("threads_per_row"),
    StructMember<int32_t>("rows_per_block"), StructMember<int32_t>("adjacent_row_count"),
    StructMember<int32_t>("split_count"), StructMember<int32_t>("split_length"),
    StructMember<int32_t>("tiles_per_block"), StructMember<int32_t>("tile_size"),
    StructMember<int32_t>("has_options"));
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jaxsoftmax::ScalarParams, StructMember<int64_t>("window_left"),
    StructMember<int64_t>("window_right"), StructMember<double>("softcap"),
    StructMember<double>("min_logit"), StructMember<double>("empty_row_output"),
    StructMember<bool>("input_is_scaled"), StructMember<int64_t>("ignored_label"));

namespace jaxsoftmax {

// Sent by jaxsoftmax/_rowwise/kernel_call.py. The members are in the order of bind_rowwise_call().
struct RowwiseCall {
  cudaStream_t stream;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  int32_t operand_mask;      // One bit per Operand that is among the arguments.
  Int64Span row_index_dims;  // For each IndexDim, its size and then its strides.
  Int64Span column_index_dims;
  ScalarParams scalars;
  LaunchConfig config;
  LoadPath load_path;
};

inline auto bind_rowwise_call() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<int32_t>("operand_mask")
      .Attr<Int64Span>("row_index_dims")
      .Attr<Int64Span>("column_index_dims")
      .Attr<ScalarParams>("scalars")
      .Attr<LaunchConfig>("config")
      .Attr<LoadPath>("load_path");
}

inline void decode_dims(const Buffer& array, KernelParams& params) {
  const auto shape = array.dimensions();
  REQUIRE(shape.size() == kDimCount && array.element_count() > 0);
  const auto get_size = [&](Dim dim) { return shape[kDimCount - 1 - dim]; };
  params.column_count = get_size(kReduceOuter) * get_size(kReduceInner);
  params.row_count = array.element_count() / params.column_count;
  REQUIRE(params.column_count <= kMaxCount && params.row_count <= kMaxCount);
  params.dims = {FastDivmod(get_size(kBatchInner)), FastDivmod(get_size(kReduceInner)),
                 FastDivmod(get_size(kBatchMiddle)), int(get_size(kReduceOuter)),
                 get_size(kBatchInner) * get_size(kReduceInner) * get_size(kBatchMiddle)};
}

inline void check_thread_map(const LaunchConfig& config, const KernelParams& params) {
  REQUIRE(std::has_single_bit(unsigned(config.thread_count)) && config.thread_count >= kWarpSize);
  REQUIRE(config.threads_per_row > 0 &&
          int64_t{config.threads_per_row} * config.rows_per_block == config.thread_count);
  REQUIRE(config.adjacent_row_count > 0 && config.rows_per_block % config.adjacent_row_count == 0);
  REQUIRE(count_blocks(params, config) <= kMaxCount);
}

// Call it after decode_operands().
inline void check_register_config(const LaunchConfig& config, const KernelParams& params) {
  REQUIRE(params.row_count * params.column_count <= kMaxRegisterPathSize &&
          params.stage == Stage::kWhole);
  REQUIRE(config.has_options ? params.operands.column_dim_count == 2
                             : params.dims.reduce_outer == 1);
  REQUIRE(config.scope == ReductionScope::kBlock && config.split_count == 1);
  check_thread_map(config, params);
}

// Appends dims whose sizes multiply to `total`, and adds their largest offsets to `max_indices`.
inline void decode_index_dims(Int64Span encoded, int64_t total, OperandParams& operands,
                              int& dim_count, int64_t* max_indices) {
  constexpr int kValuesPerDim = 1 + kIndexCount;
  const int first = operands.column_dim_count;
  dim_count = encoded.size() / kValuesPerDim;
  REQUIRE(first + dim_count <= OperandParams::kMaxIndexDims && total <= kMaxCount);
  int64_t product = 1;
  for (int i = 0; i < dim_count; ++i) {
    const int64_t size = encoded[i * kValuesPerDim];
    REQUIRE(size > 0 && size <= total);
    IndexDim& dim = operands.index_dims[first + i];
    dim.size = FastDivmod(size);
    product *= size;
    for (int index = 0; index < kIndexCount; ++index) {
      dim.strides[index] = encoded[i * kValuesPerDim + 1 + index];
      max_indices[index] += (size - 1) * dim.strides[index];
    }
  }
  REQUIRE(product == total);
}

inline void decode_operands(const RowwiseCall& call, int gradient_mask, BufferReader& buffers,
                            ffi::DataType logit, KernelParams& params) {
  OperandParams& operands = params.operands;
  operands.scalars = call.scalars;
  const bool has_column_dims = call.column_index_dims.size() > 0;
  int64_t last_row[kIndexCount] = {}, last_column[kIndexCount] = {};
  if (has_column_dims) {
    decode_index_dims(call.column_index_dims, params.column_count, operands,
                      operands.column_dim_count, last_column);
  }
  decode_index_dims(call.row_index_dims, params.row_count, operands, operands.row_dim_count,
                    last_row);
  REQUIRE(last_row[kDataRow] == params.row_count - 1);

  const ffi::DataType accumulator = get_accumulator_type(logit);
  for (int operand = 0; operand < kOperandCount; ++operand) {
    OperandArray& array = operands.arrays[operand];
    if (call.operand_mask >> operand & 1) {
      const Buffer buffer = buffers.read_argument();
      const ffi::DataType type = buffer.element_type();
      if (operand == kBias) operands.bias_is_wider = type != logit;
      const ffi::DataType expected = operand == kMask      ? ffi::PRED
                                     : operand == kLengths ? ffi::S32
                                                           : accumulator;
      REQUIRE(type == expected || (operand == kBias && type == logit));
      REQUIRE(buffer.dimensions().size() > 0);
      array.data = buffer.untyped_data();
      array.size = buffer.element_count();
      if (has_column_dims) {
        array.is_per_row = last_column[operand] == 0;
        REQUIRE(last_row[operand] + last_column[operand] < std::min(array.size, kMaxCount));
      } else {
        const int64_t column_count = buffer.dimensions().back();
        array.is_per_row = column_count == 1;
        REQUIRE(array.is_per_row || column_count == params.column_count);
        REQUIRE(last_row[operand] * column_count < array.size);
      }
    }
    if (gradient_mask >> operand & 1) {
      const Buffer buffer = buffers.read_result();
      const int64_t scale_sum_count =
          has_column_dims ? count_row_threads(call.config) : count_row_warps(call.config);
      const int64_t per_row = operand == kBias    ? params.column_count
                              : operand == kScale ? scale_sum_count
                                                  : 1;
      REQUIRE(buffer.element_type() == (operand == kBias ? logit : accumulator));
      REQUIRE(int64_t(buffer.element_count()) == params.row_count * per_row);
      array.gradient = buffer.untyped_data();
    }
  }
  operands.limits_columns =
      operands[kLengths].data || operands[kMask].is_per_row ||
      std::min(call.scalars.window_left, call.scalars.window_right) < ScalarParams::kUnbounded;
}

}  // namespace jaxsoftmax
