// A swizzled tile of rows in shared memory, and its copies from and to global memory.
#pragma once

#include "attention/sm80/instructions.cuh"
#include "attention/tile_config.h"
#include "attention/tile_mask.cuh"

namespace jaxsoftmax::attention {

// A row consists of panels of up to 128 bytes. The index of a vector within its panel is XORed with
// bits of the row index, so that the same vector of eight adjacent rows is in different banks.
// The same panel of kPanelRows rows is contiguous; with kPanelRows = 1, a whole row is.
template <class Element, int kFeatureCount, int kPanelRows>
struct SharedTile {
  static constexpr int kRowBytes = kFeatureCount * sizeof(Element);
  static constexpr int kRowVectors = kRowBytes / kVectorBytes;
  static constexpr int kVectorWidth = kVectorBytes / sizeof(Element);
  static constexpr int kPanelVectors = kRowVectors < 8 ? kRowVectors : 8;
  static constexpr int kPanelBytes = kPanelVectors * kVectorBytes;
  static constexpr int kRowStride = kPanelRows == 1 ? kRowBytes : kPanelBytes;
  static constexpr int kPanelStride = kPanelRows * kPanelBytes;

  SharedAddress base;

  // Without the swizzle.
  __device__ static unsigned get_offset(unsigned row, unsigned vector) {
    return row * kRowStride + vector * kVectorBytes +
           vector / kPanelVectors * (kPanelStride - kPanelBytes);
  }

  // `row` must be a multiple of 8.
  __device__ SharedTile skip_rows(int row) const { return {base + row * kRowStride}; }

  __device__ SharedAddress locate(unsigned row, unsigned vector) const {
    return base + get_offset(row, vector ^ (row % 8 / (8 / kPanelVectors)));
  }

  // Moves an address by constants, which become immediate offsets of a few registers. `rows` must
  // be a multiple of 8, and `vectors` have no bit in common with the address's vector index.
  __device__ static SharedAddress advance(SharedAddress address, int rows, int vectors) {
    const int swizzled = vectors % kPanelVectors;
    return (address ^ swizzled * kVectorBytes) + get_offset(rows, vectors - swizzled);
  }

  // One warpgroup starts to copy kRowCount rows from `first_feature` on. A row whose bit in
  // `row_bits` is 0 and the features past the array's become zeros.
  template <int kRowCount>
  __device__ void load_async(const SequenceArray& array, HeadIndex index, int first_row,
                             uint64_t row_bits, int first_feature = 0) const {
    if (!array.is_aligned) {
      return load_elements<kRowCount>(array, index, first_row, row_bits, first_feature);
    }
    const unsigned row = get_thread_row(), vector = threadIdx.x % kRowVectors;
    if (kRowCount < kRowStep && row >= kRowCount) return;
    const int feature = first_feature + vector * kVectorWidth;
    const Element* source = array.locate<Element>(index, first_row + row) + feature;
    row_bits = feature < array.feature_count ? row_bits >> row : 0;
#pragma unroll
    for (int offset = 0; offset < kRowCount; offset += kRowStep) {
      const SharedAddress destination = locate(row + offset % 8, vector);
      copy_vector_async(
          advance(destination, offset / 8 * 8, 0), source,
          uint32_t(row_bits >> offset / kWordBits * kWordBits) & 1u << offset % kWordBits);
      source += uint64_t{array.row_stride} * kRowStep;
    }
  }

  // The same copy for any alignment. It is synchronous and slow.
  template <int kRowCount>
  __device__ void load_elements(const SequenceArray& array, HeadIndex index, int first_row,
                                uint64_t row_bits, int first_feature = 0) const {
    const unsigned vector = threadIdx.x % kRowVectors;
    const int feature = first_feature + vector * kVectorWidth;
#pragma unroll 1
    for (unsigned row = get_thread_row(); row < kRowCount; row += kRowStep) {
      const bool is_read = feature < array.feature_count && row_bits >> row & 1;
      const Element* const source = array.locate<Element>(index, first_row + row) + feature;
#pragma unroll 1
      for (int i = 0; i < kVectorWidth; ++i) {
        access_shared<Element>(locate(row, vector) + i * sizeof(Element)) =
            is_read ? source[i] : Element(0.f);
      }
    }
  }

  // load_async() for the rows below `length`.
  template <int kRowCount>
  __device__ void load_prefix_async(const SequenceArray& array, HeadIndex index, int first_row,
                                    int length, int first_feature = 0) const {
    constexpr int kChunkRows = kRowCount < kCellSize ? kRowCount : kCellSize;
#pragma unroll 1
    for (int row = 0; row < kRowCount; row += kChunkRows) {
      const uint64_t row_bits = make_bit_range<uint64_t>(0, length - first_row - row);
      skip_rows(row).template load_async<kChunkRows>(array, index, first_row + row, row_bits,
                                                     first_feature);
    }
  }

  // One warpgroup writes zeros to the rows whose bit in `row_bits` is 1.
  template <int kRowCount>
  __device__ void zero_rows(uint64_t row_bits) const {
#pragma unroll 1
    for (unsigned row = get_thread_row(); row < kRowCount; row += kRowStep) {
      if (row_bits >> row & 1) access_shared<uint4>(locate(row, threadIdx.x % kRowVectors)) = {};
    }
  }

  // One warp copies kRowCount rows, as far as the aligned array has them. Those from `length` on
  // are zeros, as the products give them NaN if any row of the other operand is not finite.
  template <int kRowCount>
  __device__ void store(const SequenceArray& array, HeadIndex index, int first_row,
                        int length) const {
    Element* const destination = array.locate<Element>(index, first_row);
#pragma unroll 4
    for (unsigned i = get_lane(); i < kRowCount * kRowVectors; i += kWarpSize) {
      const unsigned row = i / kRowVectors, vector = i % kRowVectors;
      const int feature = vector * kVectorWidth;
      if (first_row + row >= array.length || feature >= array.feature_count) continue;
      *reinterpret_cast<uint4*>(destination + uint64_t{array.row_stride} * row + feature) =
          first_row + int(row) < length ? access_shared<uint4>(locate(row, vector)) : uint4{};
    }
  }

 private:
  static constexpr int kRowStep = kWarpgroupThreads / kRowVectors;

  __device__ static unsigned get_thread_row() {
    return threadIdx.x % kWarpgroupThreads / kRowVectors;
  }
};

}  // namespace jaxsoftmax::attention
