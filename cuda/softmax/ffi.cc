// The FFI targets of softmax, log_softmax and their gradients.
#include <cstring>

#include "ffi/aliasing.h"
#include "ffi/registry.h"
#include "rowwise/decode.h"
#include "softmax/params.h"
#include "softmax/strided/decode.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::Stage);

namespace jaxsoftmax {
namespace {

// Arguments: the input, any cotangent, the operands in operand_mask, and any row states.
// Results: the output, the gradients in gradient_mask, any row states, and any grid workspace.
struct SoftmaxCall : RowwiseCall {
  int32_t gradient_mask;   // One bit per Operand.
  Int64Span strided_tile;  // A TileAttribute for LoadPath::kStrided, and otherwise empty.
  Stage stage;
};

auto bind_softmax_call() {
  return bind_rowwise_call()
      .Attr<int32_t>("gradient_mask")
      .Attr<Int64Span>("strided_tile")
      .Attr<Stage>("stage");
}

enum class Pass { kForward, kGradientFromLogits, kGradientFromResult };

void check_reduction_scope(const LaunchConfig& config) {
  REQUIRE(config.thread_count > 0 && config.thread_count % kWarpSize == 0);
  REQUIRE(config.split_count > 0);
  if (config.scope == ReductionScope::kCluster) {
    REQUIRE(config.split_count <= kMaxClusterSize);
  } else if (config.scope != ReductionScope::kGrid) {
    REQUIRE(unsigned(config.scope) <= unsigned(ReductionScope::kBlock) && config.split_count == 1);
  }
}

void check_contiguous_config(const LaunchConfig& config, const KernelParams& params) {
  REQUIRE(std::has_single_bit(unsigned(config.thread_count)) && config.rows_per_block > 0);
  REQUIRE(config.tile_size > 0 && config.tile_size % kTileAlignment == 0);
  REQUIRE(count_blocks(params, config) <= kMaxCount);

  if (config.scope == ReductionScope::kWarp) {
    REQUIRE(config.threads_per_row > 0 && kWarpSize % config.threads_per_row == 0);
    REQUIRE(config.rows_per_block * params.column_count <= config.tile_size);
    REQUIRE(!config.has_options ||
            config.rows_per_block * config.threads_per_row == config.thread_count);
    return;
  }
  REQUIRE(config.rows_per_block == 1 && config.split_length % kTileAlignment == 0);
  REQUIRE(int64_t{config.split_count} * config.split_length >= params.column_count);
  REQUIRE(int64_t{config.tiles_per_block} * config.tile_size >= config.split_length);
}

void decode_call(const SoftmaxCall& call, Pass pass, KernelParams& params, StridedTile& tile) {
  const LaunchConfig& config = call.config;
  const bool is_gradient = pass != Pass::kForward;
  const bool has_workspace = config.scope == ReductionScope::kGrid;
  REQUIRE(unsigned(call.operand_mask | call.gradient_mask) < 1 << kOperandCount);
  const bool writes_states = call.stage == Stage::kReduce;
  const bool reads_states = call.stage == Stage::kEpilogue;
  REQUIRE(call.stage == Stage::kWhole || (config.has_options && (writes_states || reads_states)));
  REQUIRE(int(call.arguments.size()) ==
          1 + is_gradient + std::popcount(unsigned(call.operand_mask)) + reads_states);
  REQUIRE(int(call.results.size()) ==
          1 + std::popcount(unsigned(call.gradient_mask)) + writes_states + has_workspace);

  BufferReader buffers{call.arguments, call.results};
  const Buffer input = buffers.read_argument();
  const Buffer cotangent = is_gradient ? buffers.read_argument() : input;
  const Buffer output = buffers.read_result();
  const auto shape = input.dimensions();
  REQUIRE(shape.size() > 0 && input.element_count() > 0);
  // In Stage::kReduce, the output only carries its dtype.
  for (const Buffer& array : {input, cotangent, writes_states ? input : output}) {
    REQUIRE(array.dimensions() == shape);
  }
  const bool is_strided = call.load_path == LoadPath::kStrided;
  const bool is_register = call.load_path == LoadPath::kRegister;
  REQUIRE(is_strided || is_register || call.load_path == LoadPath::kContiguous);
  REQUIRE(call.strided_tile.size() * sizeof(int64_t) == (is_strided ? sizeof(TileAttribute) : 0));
  REQUIRE((is_strided || is_register) == (call.column_index_dims.size() > 0));
  params = {
      .row_count = int64_t(input.element_count()) / shape.back(),
      .column_count = shape.back(),
      .input = input.untyped_data(),
      .cotangent = is_gradient ? cotangent.untyped_data() : nullptr,
      .output = output.untyped_data(),
      .stage = call.stage,
  };
  if (is_strided || is_register) decode_dims(input, params);

  const ffi::DataType logit_type = (is_gradient ? output : input).element_type();
  const ffi::DataType result_type = (is_gradient ? cotangent : output).element_type();
  REQUIRE(input.element_type() == (pass == Pass::kGradientFromResult ? result_type : logit_type));
  params.logit_type = decode_dtype(logit_type);
  params.result_type = decode_dtype(result_type);
  check_reduction_scope(config);

  REQUIRE(config.has_options ||
          (call.gradient_mask == 0 && (call.operand_mask & ~(is_strided << kMask)) == 0));
  if (config.has_options || call.operand_mask)
    decode_operands(call, call.gradient_mask, buffers, logit_type, params);
  if (is_strided) {
    TileAttribute attribute;
    std::memcpy(&attribute, call.strided_tile.begin(), sizeof(attribute));
    // In place, a tile would overwrite elements that an overlapping tile has yet to read.
    if (is_overlapping(input, output) || is_overlapping(cotangent, output)) attribute.overlap = 0;
    const ElementSizes sizes{int(ByteWidth(input.element_type())),
                             is_gradient * int(ByteWidth(result_type)),
                             int(ByteWidth(output.element_type()))};
    decode_strided_tile(attribute, shape, params, config, sizes, tile);
  } else {
    (is_register ? check_register_config : check_contiguous_config)(config, params);
  }
  if (writes_states || reads_states) {
    const Buffer states = writes_states ? buffers.read_result() : buffers.read_argument();
    REQUIRE(has_accumulators(states, logit_type, kStateFieldCount * params.row_count));
    params.row_states = states.untyped_data();
  }
  if (has_workspace) {
    const Buffer workspace = buffers.read_result();
    const size_t state_count =
        is_strided ? tile.block_count * tile.reduced_row_count : count_blocks(params, config);
    REQUIRE(workspace.size_bytes() >= state_count * kMaxStateBytes);
    params.partials = workspace.untyped_data();
  }
}

template <class Op, Pass kPass>
void run_op(const SoftmaxCall& call) {
  KernelParams params;
  StridedTile tile{};
  decode_call(call, kPass, params, tile);
  resolve_aliasing(call.arguments, call.results, {&params.input, &params.cotangent}, call.stream);
  if (call.load_path == LoadPath::kStrided) {
    check_launch_status(launch_strided<Op>(params, call.config, tile, call.stream));
  } else if (call.load_path == LoadPath::kRegister) {
    check_launch_status(launch_register<Op>(params, call.config, call.stream));
  } else {
    check_launch_status(launch_contiguous<Op>(params, call.config, call.stream));
  }
}

template <class Op, Pass kPass>
void register_op(HandlerRegistry& registry, const char* target) {
  register_handler<bind_softmax_call, run_op<Op, kPass>>(registry, target);
}

}  // namespace

void register_softmax(HandlerRegistry& registry) {
  using enum Pass;
  register_op<Softmax, kForward>(registry, "jaxsoftmax_softmax");
  register_op<LogSoftmax, kForward>(registry, "jaxsoftmax_log_softmax");
  register_op<SoftmaxGrad, kGradientFromResult>(registry, "jaxsoftmax_softmax_grad");
  register_op<SoftmaxGradFromLogits, kGradientFromLogits>(registry,
                                                          "jaxsoftmax_softmax_grad_from_logits");
  register_op<LogSoftmaxGrad, kGradientFromLogits>(registry, "jaxsoftmax_log_softmax_grad");
}

}  // namespace jaxsoftmax
