// Validates the `strided_tile` attribute, and derives the StridedTile kernel argument from it.
#pragma once

#include "ffi/buffers.h"
#include "softmax/shared_memory.h"

namespace jaxsoftmax {

// The `strided_tile` FFI attribute, encoded in jaxsoftmax/_ops/softmax/strided_tile.py.
struct TileAttribute {
  int64_t extents[kDimCount];
  int64_t shared_strides[kDimCount];
  int64_t contiguous_dim;
  int64_t is_interleaved;
  int64_t overlap;
  int64_t rows_per_reducer;
  int64_t masks_differ_by_row;
  int64_t bias_dim_bits;  // One bit per dimension that the operand has, or 0 if it is not staged.
  int64_t mask_dim_bits;
};

inline void decode_tile_dims(const TileAttribute& attribute, Int64Span shape, int width,
                             StridedTile& tile) {
  constexpr int64_t kMaxCapacity = 1 << 16;  // The range of FragmentEntry::offset.
  REQUIRE(shape.size() == kDimCount && uint64_t(attribute.contiguous_dim) < kDimCount);
  tile.contiguous_dim = attribute.contiguous_dim;
  tile.span_dim = tile.slice_dim = kDimCount;
  tile.dims[kDimCount] = {.size = 1, .extent = 1, .step = 1, .shared_stride = width};
  int64_t stride = 1, footprint = 1;
  for (int dim = 0; dim < kDimCount; ++dim) {
    const int64_t size = shape[kDimCount - 1 - dim], extent = attribute.extents[dim];
    const int64_t shared_stride = attribute.shared_strides[dim];
    REQUIRE(size <= kMaxCount && extent > 0 && extent <= size);
    const int64_t overlap = dim == kBatchInner ? attribute.overlap : 0, step = extent - overlap;
    REQUIRE(overlap >= 0 && step > 0 && (overlap == 0 || tile.contiguous_dim == kBatchInner));
    tile.dims[dim] = {int(size), int(extent), int(step), int(shared_stride),
                      FastDivmod(ceil_div(size - overlap, step))};
    if (dim <= tile.contiguous_dim) {
      REQUIRE(shared_stride == stride && (extent == size || dim == tile.contiguous_dim));
      if (dim == tile.contiguous_dim)
        tile.has_aligned_spans = std::gcd(std::gcd(extent, step), size) * stride % width == 0;
    } else if (extent > 1) {
      const int gap = tile.has_aligned_spans ? 0 : width - 1;
      REQUIRE(shared_stride >= footprint + gap && shared_stride < kMaxCapacity);
      REQUIRE(tile.slice_dim == kDimCount);
      tile.slice_dim = dim;
      // Threads divide the spans among themselves, and loop over the slices.
      if (extent > tile.dims[tile.span_dim].extent) std::swap(tile.span_dim, tile.slice_dim);
    }
    footprint += (extent - 1) * shared_stride;
    REQUIRE(footprint <= kMaxCapacity);
    stride *= size;
  }
  // Padded for whole vectors at both ends, and to keep the next array aligned.
  tile.capacity = ceil_div(footprint + 2 * (width - 1), kVectorBytes) * kVectorBytes;
}

// For an array of `size` elements that broadcasts along the dimensions not in `dim_bits`.
inline void decode_source(const StridedTile& tile, int dim_bits, int64_t size, int width,
                          StridedTile::Source& source) {
  int64_t stride = 1, footprint = 1;
  for (int dim = 0; dim < kDimCount; ++dim) {
    const auto& axis = tile.dims[dim];
    const bool has_dim = dim_bits >> dim & 1;
    source.strides[dim] = has_dim ? stride : 0;
    REQUIRE(has_dim || dim > tile.contiguous_dim);
    REQUIRE(axis.extent == 1 || (source.strides[dim] - axis.shared_stride) % width == 0);
    footprint += (axis.extent - 1) * source.strides[dim];
    stride *= has_dim ? axis.size : 1;
  }
  REQUIRE(stride == size);
  source.span_stride = tile.span_dim < kDimCount ? source.strides[tile.span_dim] : 0;
  source.slice_stride = tile.slice_dim < kDimCount ? source.strides[tile.slice_dim] : 0;
  source.overrun_limit = size % width ? size - footprint - width : size;
}

inline void decode_sources(const TileAttribute& attribute, const KernelParams& params,
                           ElementSizes sizes, StridedTile& tile) {
  const int width = sizes.get_vector_width();
  const OperandParams& operands = params.operands;
  decode_source(tile, ~0, params.row_count * params.column_count, width, tile.data);
  tile.extra_bytes = operands[kBias].gradient ? sizes.output : 0;
  const auto stage_operand = [&](Operand operand, int dim_bits, int element_size,
                                 StridedTile::StagedSource& source) {
    if (!dim_bits) return;
    REQUIRE(element_size * width >= kMinAsyncCopyBytes);
    source.is_staged = true;
    source.byte_offset = tile.extra_bytes;
    tile.extra_bytes += element_size;
    decode_source(tile, dim_bits, operands.arrays[operand].size, width, source);
  };
  stage_operand(kBias, attribute.bias_dim_bits,
                operands.bias_is_wider ? sizeof(float) : sizes.get_logit_size(), tile.bias);
  tile.masks_differ_by_row = attribute.masks_differ_by_row || attribute.mask_dim_bits;
  stage_operand(kMask, attribute.mask_dim_bits, 1, tile.mask);
}

inline void configure_copy(const LaunchConfig& config, int width, StridedTile& tile) {
  const auto& contiguous = tile.dims[tile.contiguous_dim];
  tile.span_pitch = tile.dims[tile.span_dim].shared_stride;
  tile.slice_pitch = tile.dims[tile.slice_dim].shared_stride;
  const int padding = tile.has_aligned_spans ? 0 : width - 1;
  const int vector_count = ceil_div(contiguous.extent * contiguous.shared_stride + padding, width);
  tile.has_long_spans = vector_count > config.thread_count;
  tile.threads_per_span = FastDivmod(std::min(vector_count, config.thread_count));
  tile.spans_per_pass = config.thread_count / tile.threads_per_span.get_value();
}

inline void configure_fragments(const TileAttribute& attribute, const LaunchConfig& config,
                                int vector_width, StridedTile& tile) {
  const auto& axis = tile.dims[config.has_options ? kReduceInner : kBatchInner];
  const int width = config.has_options ? vector_width : kAdjacentRows;
  const int fragment_count = ceil_div(axis.extent, width);
  tile.fragment_count = FastDivmod(fragment_count);
  tile.fragment_step = attribute.is_interleaved ? 1 : width;
  tile.element_step = FastDivmod(attribute.is_interleaved ? fragment_count : 1);
  tile.is_vectorized = !attribute.is_interleaved && axis.shared_stride == 1 &&
                       axis.size % width == 0 && std::gcd(axis.extent, axis.step) % width == 0 &&
                       vector_width % width == 0;
  tile.shared_element_step = tile.element_step.get_value() * axis.shared_stride;
  tile.table_size =
      config.has_options ? ceil_div(fragment_count * tile.dims[kReduceOuter].extent, 4) * 4 : 0;
  tile.bank_period = tile.is_vectorized ? std::gcd(fragment_count, 8) : 1;
  tile.inner_group_count =
      FastDivmod(config.has_options ? tile.dims[kBatchInner].extent : fragment_count);
  tile.middle_group_count = FastDivmod(tile.dims[kBatchMiddle].extent);
  tile.group_count = tile.inner_group_count.get_value() * tile.dims[kBatchMiddle].extent *
                     tile.dims[kBatchOuter].extent;
}

inline void configure_stores(const TileAttribute& attribute, int output_size, StridedTile& tile) {
  const auto& inner = tile.dims[kBatchInner];
  const int sector = kSectorBytes / output_size;
  tile.overlaps = attribute.overlap > 0;
  REQUIRE(!tile.overlaps ||
          (inner.step % sector == 0 && attribute.overlap >= sector - std::gcd(inner.size, sector)));
  constexpr int kMinStepsForGlobalStore = 8;  // Fewer do not amortize the address computation.
  const bool fills_sectors = std::gcd(inner.extent, inner.size) % sector == 0;
  tile.stores_to_global = tile.is_vectorized && fills_sectors && !tile.overlaps &&
                          tile.dims[kReduceInner].extent >= kMinStepsForGlobalStore;
}

inline void configure_reduction(const TileAttribute& attribute, const LaunchConfig& config,
                                StridedTile& tile) {
  tile.merges_states = config.threads_per_row > 1 || config.tiles_per_block > 1 ||
                       config.scope != ReductionScope::kBlock;
  REQUIRE(config.threads_per_row > 0 &&
          (!tile.merges_states ||
           int64_t{config.threads_per_row} * tile.group_count <= config.thread_count));
  tile.groups_per_pass = FastDivmod(std::min(tile.group_count, config.thread_count));
  tile.reduced_row_count =
      ceil_div(tile.group_count * (config.has_options ? 1 : kAdjacentRows), kStatesPerMessage) *
      kStatesPerMessage;
  REQUIRE(attribute.rows_per_reducer % kStatesPerMessage == 0 &&
          attribute.rows_per_reducer <= tile.reduced_row_count &&
          attribute.rows_per_reducer * config.split_count >= tile.reduced_row_count);
  tile.rows_per_reducer = attribute.rows_per_reducer;
}

inline void decode_strided_tile(const TileAttribute& attribute, Int64Span shape,
                                const KernelParams& params, const LaunchConfig& config,
                                ElementSizes sizes, StridedTile& tile) {
  const int width = sizes.get_vector_width();
  decode_tile_dims(attribute, shape, width, tile);
  decode_sources(attribute, params, sizes, tile);
  REQUIRE(config.has_options || tile.mask.is_staged || !params.operands[kMask].data);
  configure_copy(config, width, tile);
  configure_fragments(attribute, config, width, tile);
  configure_stores(attribute, sizes.output, tile);
  tile.stores_to_global &= is_vector_aligned(params.output);
  const auto count_tiles = [&](Dim dim) { return int64_t{tile.dims[dim].tile_count.get_value()}; };
  const int64_t tiles_per_row = count_tiles(kReduceInner) * count_tiles(kReduceOuter);
  const int64_t covered_tiles = int64_t{config.split_count} * config.tiles_per_block;
  REQUIRE(covered_tiles >= tiles_per_row && covered_tiles <= kMaxCount);
  REQUIRE(config.scope != ReductionScope::kWarp &&
          (config.has_options || tile.dims[kReduceOuter].extent == 1));
  tile.tiles_per_row = tiles_per_row;
  tile.split_count = FastDivmod(config.split_count);
  tile.block_count = count_tiles(kBatchInner) * count_tiles(kBatchMiddle) *
                     count_tiles(kBatchOuter) * config.split_count;
  REQUIRE(tile.block_count <= kMaxCount);

  configure_reduction(attribute, config, tile);
}

}  // namespace jaxsoftmax
