// Copies a tile between global and shared memory, as slices of contiguous spans. A span has the
// same alignment in both, so all but its head and tail move in aligned vectors. An array that is
// not vector-aligned is copied element by element.
#pragma once

#include "common/vector.cuh"
#include "softmax/strided/params.h"

namespace jaxsoftmax {

template <int kWidth>
struct TileCopy {
  const StridedTile& tile;
  const StridedTile::Source& source;
  int64_t origin;
  int length;
  int span_count;
  int slice_count;

  // Returns the index of the tile's first element in its shared-memory array.
  __device__ int get_start_offset() const { return origin & (kWidth - 1); }

  // If can_overrun, the ends of spans are also loaded as whole vectors, into the padding.
  template <class T>
  __device__ void start_load(T* shared, const void* array, uint64_t policy) const {
    if (!is_vector_aligned(array)) {
      return for_each_span(
          shared, static_cast<const T*>(array), [&](T* to, const T* from, int thread_in_span) {
            copy_elements(to, from, thread_in_span, length, tile.threads_per_span.get_value());
          });
    }
    const bool can_overrun = origin < source.overrun_limit;
    const int rounding = can_overrun ? 0 : kWidth - 1;
    for_each_slice(static_cast<const T*>(array), [&](int first, const T* slice) {
      for_each_vector(
          shared, first, slice, tile.has_aligned_spans,
          [&](int index, const T*) {
            return VectorBounds{get_vector_offset(index, rounding), length - 1 - rounding};
          },
          [=](T* to, const T* from) { prefetch_and_copy(to, from, policy); });
      if (can_overrun || tile.has_aligned_spans) return;
      for_each_unaligned(shared, first, slice, true, true,
                         [](T* to, const T* from) { *to = *from; });
    });
  }

  // If a span overlaps that of the previous or next tile, the two divide it at a sector boundary.
  template <class T>
  __device__ void store_tile(const T* shared, T* array, bool overlaps_prev,
                             bool overlaps_next) const {
    if (!is_vector_aligned(array)) {
      const int stop = overlaps_next ? tile.dims[kBatchInner].step : length;
      return for_each_span(shared, array, [&](const T* from, T* to, int thread_in_span) {
        copy_elements(to, from, thread_in_span, stop, tile.threads_per_span.get_value());
      });
    }
    const auto get_bounds = [&](int index, T* span) {
      const int sector_offset =
          (-uint32_t(reinterpret_cast<uintptr_t>(span)) & (kSectorBytes - 1)) / sizeof(T);
      return VectorBounds{
          overlaps_prev ? sector_offset : get_vector_offset(index, kWidth - 1),
          (overlaps_next ? sector_offset + tile.dims[kBatchInner].step : length) - kWidth};
    };
    for_each_slice(array, [&](int first, T* slice) {
      for_each_vector(shared, first, slice, tile.has_aligned_spans && !tile.overlaps, get_bounds,
                      [](const T* from, T* to) { store_vector(to, load_vector<kWidth>(from)); });
      if (tile.has_aligned_spans || (overlaps_prev && overlaps_next)) return;
      for_each_unaligned(shared, first, slice, !overlaps_prev, !overlaps_next,
                         [](const T* from, T* to) { *to = *from; });
    });
  }

 private:
  // The offset of a span's first vector, and the maximum offset of its last.
  struct VectorBounds {
    int first;
    int last;
  };

  // Returns the offset from `index` to the vector boundary at or below `index + rounding`.
  __device__ static int get_vector_offset(int index, int rounding) {
    return ((index + rounding) & -kWidth) - index;
  }

  // copy_async() that also prefetches the rest of the cache line to L2, for the adjacent tile. The
  // pipeline intrinsics have no such hint.
  template <class T>
  __device__ static void prefetch_and_copy(T* to, const T* from, uint64_t policy) {
    if constexpr (sizeof(T) * kWidth == kVectorBytes) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(
                       uint32_t(__cvta_generic_to_shared(to))),
                   "l"(from), "l"(policy)
                   : "memory");
    } else {
      copy_async<kWidth>(to, from);
    }
  }

  template <class Global, class Visit>
  __device__ void for_each_slice(Global* array, Visit visit) const {
    int first = get_start_offset();
    array += origin;
#pragma unroll 1
    for (int slice = 0; slice < slice_count; ++slice) {
      visit(first, array);
      first += tile.slice_pitch;
      array += source.slice_stride;
    }
  }

  // Calls visit(shared_span, global_span, thread_in_span) for each of the thread's spans.
  template <class Shared, class Global, class Visit>
  __device__ void for_each_span(Shared* shared, Global* array, Visit visit) const {
    int first_span = threadIdx.x;
    const int thread_in_span = tile.threads_per_span.divmod(first_span);
    if (first_span >= tile.spans_per_pass) return;
    for_each_slice(array, [&](int first, Global* slice) {
#pragma unroll 1
      for (int span = first_span; span < span_count; span += tile.spans_per_pass) {
        visit(shared + first + span * tile.span_pitch, slice + uint32_t(span) * source.span_stride,
              thread_in_span);
      }
    });
  }

  // `first` is the slice's index in `shared`, and `slice` its global address.
  template <class Shared, class Global, class GetBounds, class Visit>
  __device__ void for_each_vector(Shared* shared, int first, Global* slice, bool is_aligned,
                                  GetBounds get_bounds, Visit visit) const {
    int span = threadIdx.x;
    const int start = tile.threads_per_span.divmod(span) * kWidth;
    if (span >= tile.spans_per_pass) return;

    Global* global = slice + uint32_t(span) * source.span_stride + start;
    int index = first + span * tile.span_pitch + start;
    shared = pin_to_register(shared + index);
    const int pitch = tile.spans_per_pass * tile.span_pitch;
    const int64_t stride = tile.spans_per_pass * source.span_stride;
    const auto loop_over_spans = [&](auto visit_span) {
#pragma unroll 1
      for (; span < span_count; span += tile.spans_per_pass) {
        visit_span();
        global = advance_pointer(global, stride), shared = advance_pointer(shared, pitch),
        index += pitch;
      }
    };
    // The budget is about 350 instructions per vector, so the common cases have their own loops.
    if (tile.has_long_spans) {
      loop_over_spans([&] {
        const VectorBounds bounds = get_bounds(index, global - start);
#pragma unroll 1
        for (int offset = bounds.first; offset <= bounds.last - start;
             offset += blockDim.x * kWidth) {
          visit(shared + offset, global + offset);
        }
      });
    } else if (!is_aligned) {
      loop_over_spans([&] {
        const VectorBounds bounds = get_bounds(index, global - start);
        if (bounds.first <= bounds.last - start)
          visit(shared + bounds.first, global + bounds.first);
      });
    } else if (start < length) {
      loop_over_spans([&] { visit(shared, global); });
    }
  }

  // Adjacent threads copy the unaligned head or tail of a span, as one coalesced request.
  template <class Shared, class Global, class Visit>
  __device__ void for_each_unaligned(Shared* shared, int first, Global* slice, bool copies_head,
                                     bool copies_tail, Visit visit) const {
    const int i = threadIdx.x % kWidth;
#pragma unroll 1
    for (int span = threadIdx.x / kWidth; span < span_count; span += blockDim.x / kWidth) {
      const int index = first + span * tile.span_pitch;
      Global* const global = slice + uint32_t(span) * source.span_stride;
      const int head_length = min(-index & (kWidth - 1), length);
      const int tail_index = length - ((length - head_length) & (kWidth - 1)) + i;
      if (copies_head && i < head_length) visit(shared + index + i, global + i);
      if (copies_tail && tail_index < length)
        visit(shared + index + tail_index, global + tail_index);
    }
  }
};

}  // namespace jaxsoftmax
