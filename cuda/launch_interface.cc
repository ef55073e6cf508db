// Exports the enums, constants and size formulas that Python needs to configure a launch, so that
// each is defined only in C++.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <bit>

#include "attention/sm80/tile_config.h"
#include "row_statistics/params.h"
#include "sampling/params.h"
#include "softmax/strided/decode.h"

namespace nb = nanobind;

namespace jaxsoftmax {
namespace {

template <class Enum>
void export_enum(nb::module_& module, const char* name,
                 std::initializer_list<std::pair<const char*, Enum>> members) {
  nb::enum_<Enum> type(module, name);
  for (const auto& [member, value] : members) type.value(member, value);
}

// Reads the fields that affect the shared memory.
LaunchConfig convert_config(const nb::dict& config) {
  const auto get = [&](const char* name) { return nb::cast<int32_t>(config[name]); };
  return {.scope = ReductionScope(get("scope")),
          .thread_count = get("thread_count"),
          .threads_per_row = get("threads_per_row"),
          .split_count = get("split_count"),
          .tiles_per_block = get("tiles_per_block"),
          .tile_size = get("tile_size"),
          .has_options = get("has_options")};
}

// Returns an upper bound over the ops, or nothing if the kernels cannot take the tile.
std::optional<size_t> query_strided_shared_bytes(
    const nb::dict& fields, std::array<int64_t, sizeof(TileAttribute) / sizeof(int64_t)> encoded,
    std::array<int64_t, kDimCount> shape, ElementSizes sizes) try {
  const LaunchConfig config = convert_config(fields);
  const auto attribute = std::bit_cast<TileAttribute>(encoded);
  StridedTile tile{};
  decode_tile_dims(attribute, {shape.data(), shape.size()}, sizes.get_vector_width(), tile);
  configure_fragments(attribute, config, sizes.get_vector_width(), tile);
  configure_reduction(attribute, config, tile);
  return get_strided_shared_bytes(config, tile, sizes,
                                  kStateFieldCount * sizes.get_accumulator_size());
} catch (const std::invalid_argument&) {
  return std::nullopt;
}

void export_attention_interface(nb::module_ module) {
  using enum attention::Arithmetic;
  export_enum<attention::Arithmetic>(
      module, "Arithmetic",
      {{"float16", kFloat16}, {"bfloat16", kBfloat16}, {"tf32", kTf32}, {"tf32x3", kTf32x3}});
  using enum attention::KernelFamily;
  export_enum<attention::KernelFamily>(module, "KernelFamily", {{"sm80", kSm80}, {"sm90", kSm90}});
  using enum attention::Operand;
  export_enum<attention::Operand>(module, "Operand",
                                  {{"scale", kScale},
                                   {"bias", kBias},
                                   {"sink", kSink},
                                   {"mask_bits", kMaskBits},
                                   {"mask_any", kMaskAny},
                                   {"mask_all", kMaskAll},
                                   {"key_bits", kKeyBits},
                                   {"dropout_bits", kDropoutBits},
                                   {"query_ids", kQueryIds},
                                   {"key_ids", kKeyIds},
                                   {"query_id_min", kQueryIdMin},
                                   {"query_id_max", kQueryIdMax},
                                   {"key_id_min", kKeyIdMin},
                                   {"key_id_max", kKeyIdMax},
                                   {"query_length", kQueryLength},
                                   {"key_length", kKeyLength},
                                   {"query_offset", kQueryOffset},
                                   {"has_uniform_row", kHasUniformRow},
                                   {"is_uniform", kIsUniform}});
  module.attr("cell_size") = attention::kCellSize;
  module.attr("feature_multiple") = attention::kFeatureMultiple;
  module.attr("max_head_dim") = attention::kMaxHeadDim;
  module.attr("tf32_rounding_factor") = attention::kTf32RoundingFactor;
  module.attr("max_length") = attention::kMaxLength;
  module.def("get_max_shared_bytes", &attention::get_max_shared_bytes);
}

void export_sampling_interface(nb::module_ module) {
  module.attr("blocks_per_sm") = sampling::kBlocksPerSm;
  module.attr("static_shared_bytes") = sampling::kMaxStaticBytes;
  module.attr("max_class_count") = sampling::kMaxClassCount;
}

}  // namespace

void export_launch_interface(nb::module_& module) {
  export_attention_interface(module.def_submodule("attention"));
  export_sampling_interface(module.def_submodule("sampling"));
  using Scope = ReductionScope;
  export_enum<Scope>(module, "ReductionScope",
                     {{"warp", Scope::kWarp},
                      {"block", Scope::kBlock},
                      {"cluster", Scope::kCluster},
                      {"grid", Scope::kGrid}});
  using enum LoadPath;
  export_enum<LoadPath>(module, "LoadPath",
                        {{"contiguous", kContiguous},
                         {"strided", kStrided},
                         {"register", kRegister},
                         {"stream", kStream}});
  using enum Stage;
  export_enum<Stage>(module, "Stage",
                     {{"whole", kWhole}, {"reduce", kReduce}, {"epilogue", kEpilogue}});
  export_enum<Operand>(module, "Operand",
                       {{"mask", kMask},
                        {"lengths", kLengths},
                        {"scale", kScale},
                        {"bias", kBias},
                        {"sink", kSink}});
  using enum Statistic;
  export_enum<Statistic>(module, "StatisticsField",
                         {{"row_max", kRowMax},
                          {"sum_exp_minus_one", kSumExpMinusOne},
                          {"label_logit", kLabelLogit},
                          {"shifted_logit_sum", kShiftedLogitSum},
                          {"weight_sum", kWeightSum},
                          {"entropy_sum", kEntropySum},
                          {"target_max", kTargetMax},
                          {"target_sum_exp_minus_one", kTargetSumExpMinusOne},
                          {"divergence_sum", kDivergenceSum}});
  using enum StatisticsKind;
  export_enum<StatisticsKind>(module, "StatisticsKind",
                              {{"basic", kBasic},
                               {"entropy", kEntropy},
                               {"soft_labels", kSoftLabels},
                               {"target_logits", kTargetLogits}});

  nb::module_ constants = module.def_submodule("constants");
  constants.attr("warp_size") = kWarpSize;
  constants.attr("max_thread_count") = kMaxThreads;
  constants.attr("static_shared_bytes") = kStaticSharedBytes;
  constants.attr("vector_bytes") = kVectorBytes;
  constants.attr("sector_bytes") = kSectorBytes;
  constants.attr("min_async_copy_bytes") = kMinAsyncCopyBytes;
  constants.attr("max_rank") = OperandParams::kMaxIndexDims - 2;  // Indexing may add two.
  constants.attr("unbounded_window") = ScalarParams::kUnbounded;
  constants.attr("row_state_field_count") = kStateFieldCount;
  constants.attr("row_state_bytes") = kMaxStateBytes;
  constants.attr("fragment_width") = kRegisterFragmentWidth;
  constants.attr("max_register_elements") = kMaxRegisterPathSize;
  constants.attr("tile_alignment") = kTileAlignment;
  constants.attr("basic_agent_row_count") = kAdjacentRows;
  constants.attr("states_per_message") = kStatesPerMessage;
  constants.attr("stream_thread_count") = kStreamThreads;
  constants.attr("stream_blocks_per_sm") = kResidentStreamBlocks;
  constants.attr("max_stream_count") = kMaxStreamCount;
  constants.attr("shifted_logit_unit") = kShiftedLogitScale;

  nb::class_<ElementSizes>(module, "ElementSizes")
      .def(nb::init<int, int, int, int>())
      .def_prop_ro("tile_bytes", &ElementSizes::get_tile_bytes)
      .def_prop_ro("has_basic_strided_kernel", &ElementSizes::has_basic_strided_kernel)
      .def("get_contiguous_extra_size", &get_contiguous_extra_size);
  module.def("get_contiguous_shared_bytes",
             [](const nb::dict& config, int64_t column_count, ElementSizes sizes) {
               return get_contiguous_shared_bytes(convert_config(config), column_count, sizes);
             });
  module.def("get_strided_shared_bytes", &query_strided_shared_bytes);
  module.def("count_stream_vectors", &count_stream_vectors);
}

}  // namespace jaxsoftmax
