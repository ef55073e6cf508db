// The FFI targets of the row statistics and their gradient.
#include "ffi/aliasing.h"
#include "ffi/registry.h"
#include "row_statistics/params.h"
#include "rowwise/decode.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxsoftmax::StatisticsKind);

namespace jaxsoftmax {
namespace {

// Arguments: the logits, any targets, the coefficients (gradient only), the operands in
// operand_mask, and any labels.
// Results: the statistics and any argmax, or the requested gradients.
struct StatisticsCall : RowwiseCall {
  StatisticsKind kind;
  int32_t field_mask;       // One bit per Statistic.
  bool has_logit_gradient;  // Whether the first result is the gradient of the logits.
};

auto bind_statistics_call() {
  return bind_rowwise_call()
      .Attr<StatisticsKind>("kind")
      .Attr<int32_t>("field_mask")
      .Attr<bool>("has_logit_gradient");
}

void check_stream_config(const LaunchConfig& config, const KernelParams& params,
                         const StatisticsParams& statistics) {
  const int64_t covered_fragments = int64_t{config.split_count} * config.split_length;
  REQUIRE(covered_fragments >=
          int64_t{statistics.fragment_count.get_value()} * params.dims.reduce_outer);
  REQUIRE(config.split_length > 0 && covered_fragments <= kMaxCount &&
          config.thread_count <= kStreamThreads);
  check_thread_map(config, params);
}

// Returns the data of the next result, which must have the type of `array`.
void* read_gradient(BufferReader& buffers, const Buffer& array) {
  const Buffer gradient = buffers.read_result();
  REQUIRE(gradient.element_type() == array.element_type() &&
          gradient.dimensions() == array.dimensions());
  return gradient.untyped_data();
}

template <bool kIsGradient>
void run_op(const StatisticsCall& call) {
  using enum StatisticsKind;
  const LaunchConfig& config = call.config;
  const int has_labels = int(call.arguments.size()) - 1 - has_targets(call.kind) - kIsGradient -
                         std::popcount(unsigned(call.operand_mask));
  const int allowed_operands = 1 << kMask | (call.kind != kBasic) << kScale;
  REQUIRE((call.operand_mask & ~allowed_operands) == 0 && (has_labels == 0 || has_labels == 1));
  REQUIRE(call.results.size() > 0 && call.column_index_dims.size() > 0 && config.split_count > 0);

  BufferReader buffers{call.arguments, call.results};
  const Buffer logits = buffers.read_argument();
  const Buffer targets = has_targets(call.kind) ? buffers.read_argument() : logits;
  const ffi::DataType type = logits.element_type();
  KernelParams params{.logit_type = decode_dtype(type),
                      .result_type = decode_dtype(targets.element_type()),
                      .input = logits.untyped_data()};
  decode_dims(logits, params);
  REQUIRE(params.column_count <= kMaxStreamCount && targets.dimensions() == logits.dimensions());
  REQUIRE(params.dims.has_contiguous_rows() || !has_targets(call.kind));
  StatisticsParams statistics{.column_count = FastDivmod(params.column_count),
                              .fragment_count = FastDivmod(count_stream_vectors(
                                  params.dims.reduce_inner.get_value(),
                                  std::max(ByteWidth(type), ByteWidth(targets.element_type())),
                                  params.dims.has_contiguous_rows())),
                              .kind = call.kind,
                              .field_mask = uint32_t(call.field_mask),
                              .targets = has_targets(call.kind) ? targets.untyped_data() : nullptr};

  const int field_count = std::popcount(statistics.field_mask);
  if (kIsGradient) {
    const Buffer coefficients = buffers.read_argument();
    REQUIRE(has_accumulators(coefficients, type, field_count * params.row_count));
    REQUIRE(call.has_logit_gradient || has_targets(call.kind));
    statistics.coefficients = coefficients.untyped_data();
    if (call.has_logit_gradient) params.output = read_gradient(buffers, logits);
    if (has_targets(call.kind) && buffers.result_index < call.results.size())
      statistics.target_gradient = read_gradient(buffers, targets);
  } else {
    const Buffer output = buffers.read_result();
    const int64_t field_size = params.row_count * config.split_count;
    REQUIRE(has_accumulators(output, type, field_count * field_size));
    params.output = output.untyped_data();
    if (call.kind == kEntropy && buffers.result_index < call.results.size())
      statistics.argmax = get_elements<int32_t>(buffers.read_result(), field_size);
  }
  REQUIRE(buffers.result_index == call.results.size());
  decode_operands(call, /*gradient_mask=*/0, buffers, type, params);
  statistics.mask_has_full_rows =
      params.operands.column_dim_count == 2 && params.operands.index_dims[0].strides[kMask] == 1;
  if (has_labels)
    statistics.labels = get_elements<int32_t>(buffers.read_argument(), params.row_count);
  if (call.load_path == LoadPath::kStream) {
    check_stream_config(config, params, statistics);
  } else {
    REQUIRE(call.load_path == LoadPath::kRegister && call.kind == kBasic && !kIsGradient);
    REQUIRE(config.has_options || (call.operand_mask == 0 && call.scalars.softcap == 0));
    check_register_config(config, params);
  }
  resolve_aliasing(call.arguments, call.results, {&params.input, &statistics.targets}, call.stream);
  check_launch_status(
      kIsGradient ? launch_row_statistics_grad(params, config, statistics, call.stream)
                  : launch_row_statistics(params, config, statistics, call.load_path, call.stream));
}

}  // namespace

void register_row_statistics(HandlerRegistry& registry) {
  register_handler<bind_statistics_call, run_op<false>>(registry, "jaxsoftmax_row_statistics");
  register_handler<bind_statistics_call, run_op<true>>(registry, "jaxsoftmax_row_statistics_grad");
}

}  // namespace jaxsoftmax
