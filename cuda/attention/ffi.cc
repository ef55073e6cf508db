// The FFI targets of attention and its gradient.
#include "attention/params.h"
#include "ffi/aliasing.h"
#include "ffi/registry.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::attention::Arithmetic);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::attention::KernelFamily);

namespace jaxsoftmax::attention {
namespace {

// The arguments are the query, key and value; in the backward pass the cotangent and the
// statistics; and then each Operand whose bit is set in operand_mask.
struct AttentionCall {
  cudaStream_t stream;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  Arithmetic arithmetic;
  KernelFamily family;
  int32_t operand_mask;
  int64_t window_left, window_right;
  float softcap, dropout_factor;
  bool has_uniform_rows, omits_query_scale, splits_keys;
};

auto bind_attention_call() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<Arithmetic>("arithmetic")
      .Attr<KernelFamily>("family")
      .Attr<int32_t>("operand_mask")
      .Attr<int64_t>("window_left")
      .Attr<int64_t>("window_right")
      .Attr<float>("softcap")
      .Attr<float>("dropout_factor")
      .Attr<bool>("has_uniform_rows")
      .Attr<bool>("omits_query_scale")
      .Attr<bool>("splits_keys");
}

constexpr size_t kRank = 5;
using Shape = std::array<int64_t, kRank>;

Shape get_shape(const Buffer& buffer) {
  REQUIRE(buffer.dimensions().size() == kRank && buffer.element_count() > 0);
  Shape shape;
  std::ranges::copy(buffer.dimensions(), shape.begin());
  return shape;
}

ffi::DataType get_element_type(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kFloat16) return ffi::F16;
  return arithmetic == Arithmetic::kBfloat16 ? ffi::BF16 : ffi::F32;
}

SequenceArray decode_sequence(const Buffer& buffer, ffi::DataType type, const Shape& shape) {
  const auto [outer_count, inner_count, length, head_count, feature_count] = shape;
  REQUIRE(buffer.element_type() == type && get_shape(buffer) == shape);
  REQUIRE(feature_count % kFeatureMultiple == 0 && feature_count <= kMaxHeadDim);
  REQUIRE(head_count * feature_count <= kMaxCount);
  return {.data = buffer.untyped_data(),
          .length = unsigned(length),
          .row_stride = unsigned(head_count * feature_count),
          .feature_count = int(feature_count),
          .is_aligned = is_vector_aligned(buffer.untyped_data())};
}

SequenceArray decode_result(const Buffer& buffer, ffi::DataType type, const Shape& shape) {
  REQUIRE(is_vector_aligned(buffer.untyped_data()));
  return decode_sequence(buffer, type, shape);
}

// Returns the shape that `operand` must broadcast to.
Shape get_operand_shape(Operand operand, const Params& params) {
  const int64_t queries = params.query_count, query_cells = ceil_div(queries, kCellSize);
  const int64_t keys = params.key_count, key_cells = ceil_div(keys, kCellSize);
  const int64_t heads = params.head_count, words = key_cells * (kCellSize / kWordBits);
  const auto make_shape = [&](int64_t head_count, int64_t row_count, int64_t column_count) {
    return Shape{params.outer_count, params.inner_count, head_count, row_count, column_count};
  };
  // clang-format off
  switch (operand) {
    case kBias: return make_shape(heads, queries, keys);
    case kSink: case kIsUniform: return make_shape(heads, queries, 1);
    case kMaskBits: case kDropoutBits: return make_shape(heads, queries, words);
    case kMaskAny: case kMaskAll: return make_shape(heads, query_cells, words);
    case kKeyBits: return make_shape(heads, 1, words);
    case kQueryIds: return make_shape(1, queries, 1);
    case kKeyIds: return make_shape(1, 1, keys);
    case kQueryIdMin: case kQueryIdMax: return make_shape(1, query_cells, 1);
    case kKeyIdMin: case kKeyIdMax: return make_shape(1, 1, key_cells);
    case kHasUniformRow: return make_shape(heads, query_cells, 1);
    default: return make_shape(1, 1, 1);
  }
  // clang-format on
}

OperandArray decode_operand(const Buffer& buffer, const Shape& full_shape) {
  const Shape shape = get_shape(buffer);
  uint64_t strides[kRank];
  for (int64_t dim = kRank - 1, stride = 1; dim >= 0; stride *= shape[dim--]) {
    REQUIRE(shape[dim] == 1 || shape[dim] == full_shape[dim]);
    strides[dim] = shape[dim] == 1 ? 0 : stride;
  }
  return {buffer.untyped_data(), strides[0],          strides[1], strides[2],
          unsigned(strides[3]),  unsigned(strides[4])};
}

void decode_operands(const AttentionCall& call, BufferReader& buffers, Params& params) {
  const auto mask = unsigned(call.operand_mask);
  REQUIRE(mask < 1u << kOperandCount &&
          call.arguments.size() == buffers.argument_index + std::popcount(mask));
  for (int operand = 0; operand < kOperandCount; ++operand) {
    if (!(mask >> operand & 1)) continue;
    const Buffer buffer = buffers.read_argument();
    const ffi::DataType type = buffer.element_type();
    if (operand == kBias) {
      REQUIRE(type == ffi::F32 || type == get_element_type(call.arithmetic));
      params.is_bias_float32 = type == ffi::F32;
    } else {
      REQUIRE(ByteWidth(type) == sizeof(int32_t));
    }
    params.operands[operand] = decode_operand(buffer, get_operand_shape(Operand(operand), params));
  }
  const auto has_all_or_none = [&](auto... operands) {
    return (bool(params.operands[operands]) + ...) % sizeof...(operands) == 0;
  };
  REQUIRE(params.operands[kScale] && has_all_or_none(kMaskBits, kMaskAny, kMaskAll));
  REQUIRE(has_all_or_none(kQueryIds, kKeyIds, kQueryIdMin, kQueryIdMax, kKeyIdMin, kKeyIdMax));
}

// The shapes of the arrays that both passes have.
struct Shapes {
  Shape query, key, value, output;
};

Params decode_inputs(const AttentionCall& call, BufferReader& buffers, Shapes& shapes) {
  REQUIRE(call.arguments.size() >= 3 && call.results.size() >= 3);
  const Buffer query = buffers.read_argument(), key = buffers.read_argument();
  const Buffer value = buffers.read_argument();
  const auto [outer, inner, queries, heads, head_dim] = get_shape(query);
  const int64_t keys = get_shape(key)[2], key_heads = get_shape(key)[3];
  const int64_t value_head_dim = get_shape(value)[4];
  REQUIRE(std::max(queries, keys) <= kMaxLength && heads % key_heads == 0);
  REQUIRE(outer * inner * heads * ceil_div(std::max(queries, keys), kCellSize) <= kMaxCount);
  REQUIRE(call.window_left >= 0 && call.window_right >= 0);
  shapes = {get_shape(query),
            {outer, inner, keys, key_heads, head_dim},
            {outer, inner, keys, key_heads, value_head_dim},
            {outer, inner, queries, heads, value_head_dim}};
  const ffi::DataType type = get_element_type(call.arithmetic);
  resolve_aliasing(call.arguments, call.results, {}, call.stream);
  return {.query = decode_sequence(query, type, shapes.query),
          .key = decode_sequence(key, type, shapes.key),
          .value = decode_sequence(value, type, shapes.value),
          .outer_count = int(outer),
          .inner_count = int(inner),
          .head_count = int(heads),
          .key_head_count = int(key_heads),
          .query_count = int(queries),
          .key_count = int(keys),
          .group_size = FastDivmod(heads / key_heads),
          .window_left = call.window_left,
          .window_right = call.window_right,
          .softcap = call.softcap,
          .dropout_factor = call.dropout_factor,
          .has_uniform_rows = call.has_uniform_rows,
          .omits_query_scale = call.omits_query_scale};
}

void* decode_rows(const Buffer& buffer, const Params& params, size_t row_bytes) {
  const size_t row_count = size_t(std::max(params.split_count.get_value(), 1)) *
                           params.outer_count * params.inner_count * params.query_count *
                           params.head_count;
  REQUIRE(buffer.element_type() == ffi::F32 && buffer.size_bytes() == row_count * row_bytes &&
          uintptr_t(buffer.untyped_data()) % row_bytes == 0);
  return buffer.untyped_data();
}

void dispatch_arithmetic(Arithmetic arithmetic, auto launch) {
  using enum Arithmetic;
  check_launch_status(arithmetic == kFloat16    ? launch.template operator()<kFloat16>()
                      : arithmetic == kBfloat16 ? launch.template operator()<kBfloat16>()
                      : arithmetic == kTf32     ? launch.template operator()<kTf32>()
                                                : launch.template operator()<kTf32x3>());
}

void dispatch_family(const AttentionCall& call, auto launch) {
  REQUIRE(call.family == KernelFamily::kSm80 || is_16_bit(call.arithmetic));
  dispatch_arithmetic(call.arithmetic, [&]<Arithmetic kArithmetic>() {
    if constexpr (is_16_bit(kArithmetic)) {
      if (call.family == KernelFamily::kSm90) {
        return launch.template operator()<KernelFamily::kSm90, kArithmetic>();
      }
    }
    return launch.template operator()<KernelFamily::kSm80, kArithmetic>();
  });
}

// The results are the output, row_max, row_sum and, optionally, the output's remainder.
void run_forward(const AttentionCall& call) {
  BufferReader buffers{call.arguments, call.results};
  Shapes shapes;
  Params params = decode_inputs(call, buffers, shapes);
  decode_operands(call, buffers, params);
  const ffi::DataType type = get_element_type(call.arithmetic);
  const Buffer output = buffers.read_result();
  if (call.splits_keys) {
    REQUIRE(!params.operands[kSink] &&
            params.has_uniform_rows == bool(params.operands[kIsUniform]));
    params.split_count = FastDivmod(ceil_div(get_shape(output)[0], params.outer_count));
    shapes.output[0] *= params.split_count.get_value();
  }
  params.output = decode_result(output, type, shapes.output);
  params.row_max = static_cast<float*>(decode_rows(buffers.read_result(), params, sizeof(float)));
  params.row_sum = static_cast<float*>(decode_rows(buffers.read_result(), params, sizeof(float)));
  if (call.results.size() > buffers.result_index) {
    REQUIRE(ByteWidth(type) < sizeof(float));
    params.output_remainder = decode_result(buffers.read_result(), type, shapes.output);
  }
  if (call.splits_keys) {
    return dispatch_arithmetic(call.arithmetic, [&]<Arithmetic kArithmetic>() {
      return launch_split_forward<kArithmetic>(params, call.stream);
    });
  }
  dispatch_family(call, [&]<KernelFamily kFamily, Arithmetic kArithmetic>() {
    return launch_forward<kFamily, kArithmetic>(params, call.stream);
  });
}

BiasGradient decode_bias_gradient(const Buffer& buffer, ffi::DataType type, const Params& params) {
  const Shape shape = get_shape(buffer), logits = get_operand_shape(kBias, params);
  BiasGradient gradient{.data = buffer.untyped_data(),
                        .is_float32 = buffer.element_type() == ffi::F32};
  REQUIRE(gradient.is_float32 || buffer.element_type() == type);
  int64_t cell_count = 1;
  for (size_t dim = 0; dim < kRank; ++dim) {
    const int unit = dim < kRank - 2 ? 1 : kCellSize;
    REQUIRE(shape[dim] == logits[dim] || (shape[dim] < logits[dim] && shape[dim] % unit == 0));
    gradient.shape[dim] = shape[dim];
    cell_count *= ceil_div(logits[dim], unit);
  }
  REQUIRE(cell_count <= kMaxCount);
  return gradient;
}

// The results are the gradients of the query, key, value and, optionally, bias.
void run_backward(const AttentionCall& call) {
  BufferReader buffers{call.arguments, call.results};
  Shapes shapes;
  Params params = decode_inputs(call, buffers, shapes);
  const ffi::DataType type = get_element_type(call.arithmetic);
  REQUIRE(call.arguments.size() >= 5);
  params.output = decode_sequence(buffers.read_argument(), type, shapes.output);
  params.statistics = static_cast<const RowStatistics*>(
      decode_rows(buffers.read_argument(), params, sizeof(RowStatistics)));
  decode_operands(call, buffers, params);
  REQUIRE(!params.has_uniform_rows || params.operands[kHasUniformRow]);

  params.query_gradient = decode_result(buffers.read_result(), type, shapes.query);
  const Buffer key_gradient = buffers.read_result();
  const int64_t split_count = ceil_div(get_shape(key_gradient)[0], params.outer_count);
  params.split_count = FastDivmod(split_count);
  shapes.key[0] = shapes.value[0] = split_count * params.outer_count;
  params.key_gradient = decode_result(key_gradient, type, shapes.key);
  params.value_gradient = decode_result(buffers.read_result(), type, shapes.value);
  if (call.results.size() > buffers.result_index) {
    const BiasGradient gradient = decode_bias_gradient(buffers.read_result(), type, params);
    dispatch_arithmetic(call.arithmetic, [&]<Arithmetic kArithmetic>() {
      return launch_bias_gradient<kArithmetic>(params, gradient, call.stream);
    });
  }
  dispatch_family(call, [&]<KernelFamily kFamily, Arithmetic kArithmetic>() {
    return launch_backward<kFamily, kArithmetic>(params, call.stream);
  });
}

}  // namespace
}  // namespace jaxsoftmax::attention

namespace jaxsoftmax {

void register_attention(HandlerRegistry& registry) {
  using namespace attention;
  register_handler<bind_attention_call, run_forward>(registry, "jaxsoftmax_attention");
  register_handler<bind_attention_call, run_backward>(registry, "jaxsoftmax_attention_grad");
}

}  // namespace jaxsoftmax
