// A block's copy of a StridedTile in shared memory. It keeps the dimension order of the array,
// whichever dimensions are reduced, and threads gather their elements from it.
#pragma once

#include <cuda/annotated_ptr>

#include "rowwise/online_softmax.cuh"
#include "softmax/shared_storage.cuh"
#include "softmax/strided/tile_copy.cuh"

namespace jaxsoftmax {

// The location of the first row of a row group.
struct RowGroup {
  int offset;       // In shared memory, from the tile's first element.
  int inner;        // The batch_inner index within the tile.
  int row;          // In the array.
  int64_t element;  // The global index of the row's first element in this tile.
  bool in_bounds;
  bool is_owned;  // Of two overlapping tiles, only the owner writes per-row results.
};

template <class Traits>
class TileBuffer : public SharedArrays<Traits> {
  using Arrays = SharedArrays<Traits>;
  using Output = typename Traits::Output;
  using State = SoftmaxState<Traits>;
  using StagedSource = StridedTile::StagedSource;

 public:
  __device__ TileBuffer(const KernelParams& params, const StridedTile& tile, int tile_index)
      : Arrays(get_dynamic_shared_memory(), tile.capacity),
        params_(params),
        tile_(tile),
        copy_{tile, tile.data} {
    set_origin(kBatchInner, tile.dims[kBatchInner].tile_count.divmod(tile_index));
    set_origin(kBatchMiddle, tile.dims[kBatchMiddle].tile_count.divmod(tile_index));
    set_origin(kBatchOuter, tile_index);
  }

  __device__ Output* get_bias_gradient() const { return this->template get_array<Output>(kBytes); }
  __device__ FragmentEntry* get_fragment_table() const {
    return this->template get_array<FragmentEntry>(kBytes + tile_.extra_bytes);
  }
  // Returns [threads_per_row, reduced_row_count] states, followed by a cluster's receive buffer.
  __device__ State* get_states() const {
    return reinterpret_cast<State*>(get_fragment_table() + tile_.table_size);
  }

  // Returns the index of the tile's first element in each shared-memory array.
  __device__ int get_start_offset() const { return copy_.get_start_offset(); }

  template <class T>
  __device__ const T* get_staged(const StagedSource& operand) const {
    return this->template get_array<T>(kBytes + operand.byte_offset) +
           make_copy(operand).get_start_offset();
  }

  __device__ int get_origin(Dim dim) const { return origin_[dim]; }
  __device__ int get_extent(Dim dim) const { return extent_[dim]; }

  __device__ RowGroup get_row_group(int index, int inner_step) const {
    const int inner = tile_.inner_group_count.divmod(index) * inner_step;
    const int middle = tile_.middle_group_count.divmod(index), outer = index;
    const auto& dims = tile_.dims;
    const uint32_t batch_index =
        (origin_[kBatchOuter] + outer) * uint32_t(dims[kBatchMiddle].size) + origin_[kBatchMiddle] +
        middle;
    const bool in_bounds = inner < extent_[kBatchInner] && middle < extent_[kBatchMiddle] &&
                           outer < extent_[kBatchOuter];
    return {
        .offset = inner + middle * dims[kBatchMiddle].shared_stride +
                  outer * dims[kBatchOuter].shared_stride,
        .inner = inner,
        .row = int(batch_index * dims[kBatchInner].size + origin_[kBatchInner] + inner),
        .element = copy_.origin + inner + uint32_t(middle) * tile_.data.strides[kBatchMiddle] +
                   uint32_t(outer) * tile_.data.strides[kBatchOuter],
        .in_bounds = in_bounds,
        .is_owned = in_bounds && (inner < dims[kBatchInner].step || is_last_inner_tile()),
    };
  }

  // Starts to load tile `index` of the block's rows; wait_for_load() completes it. Tiles past the
  // last are empty. The whole block must call it, after its last use of the previous tile.
  __device__ void start_load(int index, bool is_last_read) {
    const bool exists = index < tile_.tiles_per_row;
    if (!exists) index = 0;
    set_origin(kReduceInner, tile_.dims[kReduceInner].tile_count.divmod(index));
    set_origin(kReduceOuter, index);
    if (!exists) extent_[kReduceInner] = extent_[kReduceOuter] = 0;

    copy_.origin = get_source_offset(tile_.data);
    copy_.length =
        select_extent(tile_.contiguous_dim) * tile_.dims[tile_.contiguous_dim].shared_stride;
    copy_.span_count = select_extent(tile_.span_dim);
    copy_.slice_count = exists ? select_extent(tile_.slice_dim) : 0;

    copy_.start_load(this->get_input(), params_.input, get_cache_policy(is_last_read));
    if constexpr (Traits::Op::kIsGradient)
      copy_.start_load(this->get_cotangent(), params_.cotangent, get_cache_policy(is_last_read));
    if constexpr (Traits::kVectorWidth >= kMinAsyncCopyBytes) {
      if (tile_.mask.is_staged) stage_operand<uint8_t>(tile_.mask, params_.operands[kMask].data);
    }
  }

  // Starts to load a staged operand. Call it after start_load().
  template <class T>
  __device__ void stage_operand(const StagedSource& operand, const void* array) const {
    make_copy(operand).start_load(this->template get_array<T>(kBytes + operand.byte_offset), array,
                                  get_cache_policy(false));
  }

  __device__ void wait_for_load() const {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  // Copies get_output() and get_bias_gradient() to global memory.
  __device__ void store_tile() const {
    __syncthreads();
#pragma unroll 1
    for (int array = 0; array <= has_bias_gradient(); ++array) {
      void* const destination = array ? params_.operands[kBias].gradient : params_.output;
      copy_.store_tile(
          array ? get_bias_gradient() : this->get_output(), static_cast<Output*>(destination),
          tile_.overlaps && origin_[kBatchInner] > 0, tile_.overlaps && !is_last_inner_tile());
    }
  }

 private:
  static constexpr int kBytes = Arrays::kReadBytes + Arrays::kExtraOutputBytes;

  __device__ bool has_bias_gradient() const {
    return Traits::Op::kIsGradient && params_.operands[kBias].gradient;
  }

  // If rows are read twice, L2 should keep the tiles that will be read again.
  __device__ static uint64_t get_cache_policy(bool is_last_read) {
    using cuda::access_property;
    return is_last_read ? uint64_t(access_property(access_property::streaming{}))
                        : uint64_t(access_property(access_property::normal{}));
  }

  __device__ int64_t get_source_offset(const StridedTile::Source& source) const {
    int64_t origin = 0;
    for (int dim = 0; dim < kDimCount; ++dim)
      origin += uint32_t(origin_[dim]) * source.strides[dim];
    return origin;
  }

  __device__ TileCopy<Traits::kVectorWidth> make_copy(const StridedTile::Source& source) const {
    return {tile_,        source,           get_source_offset(source),
            copy_.length, copy_.span_count, copy_.slice_count};
  }

  __device__ void set_origin(Dim dim, int index) {
    const auto& tile_dim = tile_.dims[dim];
    origin_[dim] = index * tile_dim.step;
    extent_[dim] = pin_to_register(min(tile_dim.extent, tile_dim.size - origin_[dim]));
  }

  __device__ bool is_last_inner_tile() const {
    return origin_[kBatchInner] + extent_[kBatchInner] == tile_.dims[kBatchInner].size;
  }

  // A dynamic index, or a select compiled to one, would move this object to local memory.
  __device__ int select_extent(int selected_dim) const {
    int extent = 1;
    for (int dim = 0; dim < kDimCount; ++dim) extent += (extent_[dim] - 1) * (dim == selected_dim);
    return extent;
  }

  const KernelParams& params_;
  const StridedTile& tile_;
  int origin_[kDimCount];
  int extent_[kDimCount];
  TileCopy<Traits::kVectorWidth> copy_;
};

}  // namespace jaxsoftmax
