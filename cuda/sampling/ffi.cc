// The FFI target of filter_logits and sample_tokens.
#include <bit>

#include "common/fast_divmod.h"
#include "ffi/aliasing.h"
#include "ffi/registry.h"
#include "sampling/params.h"

namespace jaxsoftmax {
namespace sampling {
namespace {

// Sent by jaxsoftmax/_ops/sampling/cuda.py.
// Arguments: the logits, and the arrays in operand_mask, with one row or as many as the logits.
// Results: Params::indices and Params::values.
struct SamplingCall {
  cudaStream_t stream;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  int32_t operand_mask;  // One bit for each RowArray of Params, in order.
  int32_t segment_size;
  int32_t cluster_size;
  int32_t shared_budget_bytes;
  float tolerance;
};

auto bind_sampling_call() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<int32_t>("operand_mask")
      .Attr<int32_t>("segment_size")
      .Attr<int32_t>("cluster_size")
      .Attr<int32_t>("shared_budget_bytes")
      .Attr<float>("tolerance");
}

void run_op(const SamplingCall& call) {
  REQUIRE(call.arguments.size() == 1 + std::popcount(unsigned(call.operand_mask)) &&
          call.results.size() == 2);
  BufferReader buffers{call.arguments, call.results};
  const Buffer logits = buffers.read_argument();
  REQUIRE(logits.dimensions().size() == 2 && logits.element_count() > 0);
  const int64_t row_count = logits.dimensions()[0], class_count = logits.dimensions()[1];
  REQUIRE(call.cluster_size > 0 && call.cluster_size <= kMaxClusterSize);
  REQUIRE(class_count <= kMaxClassCount && row_count * call.cluster_size <= kMaxCount);
  REQUIRE(std::has_single_bit(unsigned(call.segment_size)) && call.segment_size >= kFragmentWidth &&
          call.segment_size <= kMaxSegmentSize);
  REQUIRE(call.tolerance > 0 && call.tolerance < 1);

  Params params{.logit_type = decode_dtype(logits.element_type()),
                .logits = logits.untyped_data(),
                .row_count = int(row_count),
                .class_count = int(class_count),
                .segment_size = call.segment_size,
                .segment_count = int(ceil_div(class_count, call.segment_size)),
                .cluster_size = call.cluster_size,
                .tolerance = call.tolerance,
                .indices = get_elements<int32_t>(buffers.read_result(), row_count),
                .values = get_elements<float>(buffers.read_result(), row_count)};
  int operand = 0;
  const auto read_row_array = [&]<class T>(RowArray<T>& array, int64_t length) {
    if (!(call.operand_mask >> operand++ & 1)) return;
    const Buffer buffer = buffers.read_argument();
    const bool is_shared = int64_t(buffer.element_count()) == length;
    array = {get_elements<T>(buffer, is_shared ? length : row_count * length),
             is_shared ? 0 : length};
  };
  read_row_array(params.temperature, 1);
  read_row_array(params.top_k, 1);
  read_row_array(params.top_p, 1);
  read_row_array(params.min_p, 1);
  read_row_array(params.noise, params.segment_count + params.segment_size);
  REQUIRE(params.temperature.data);
  resolve_aliasing(call.arguments, call.results, {}, call.stream);
  check_launch_status(launch_sampling(params, call.shared_budget_bytes, call.stream));
}

}  // namespace
}  // namespace sampling

void register_sampling(HandlerRegistry& registry) {
  register_handler<sampling::bind_sampling_call, sampling::run_op>(registry, "jaxsoftmax_sampling");
}

}  // namespace jaxsoftmax
