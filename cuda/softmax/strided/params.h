// Tiling for rows that are not contiguous; sized in jaxsoftmax/_ops/softmax/strided_config.py.
#pragma once

#include "rowwise/params.h"

namespace jaxsoftmax {

// The number of adjacent rows that a thread of the basic kernel processes at once.
constexpr int kAdjacentRows = 4;

// States are exchanged in multiples of this count, which fill whole vectors.
constexpr int kStatesPerMessage = 4;

// One fragment of the general kernel.
struct alignas(uint32_t) FragmentEntry {
  uint16_t offset;    // From the row's first element in the tile.
  uint8_t in_bounds;  // A PredicateMask.
  uint8_t is_valid;   // A PredicateMask; unused if masks_differ_by_row.
};

// The 5-D tile of the array that a block holds in shared memory at a time.
struct StridedTile {
  struct TileDim {
    int size;           // Of the array.
    int extent;         // Of a full tile.
    int step;           // Between the origins of consecutive tiles.
    int shared_stride;  // Congruent to the global stride modulo the vector width, for alignment.
    FastDivmod tile_count;
  };
  // An array in global memory that is copied to the tile.
  struct Source {
    int64_t strides[kDimCount];
    int64_t span_stride, slice_stride;
    int64_t overrun_limit;  // From this origin on, a vector might pass the end of the array.
  };
  // A mask or bias that varies by row is staged in shared memory if its spans match the data's.
  struct StagedSource : Source {
    bool is_staged;
    int byte_offset;  // Within extra_bytes.
  };

  TileDim dims[kDimCount + 1];  // The last is a placeholder of size 1 for span_dim and slice_dim.
  int capacity;                 // Elements in each array of shared memory.
  int extra_bytes;              // Per element: the bias gradient, then the staged operands.
  Source data;
  StagedSource bias, mask;
  bool masks_differ_by_row;  // Within a tile.
  int tiles_per_row;
  int64_t block_count;
  FastDivmod split_count;

  // A tile is copied as 2-D slices of contiguous spans. A span covers dims [0, contiguous_dim].
  int contiguous_dim, span_dim, slice_dim;
  int span_pitch, slice_pitch;  // In shared memory.
  FastDivmod threads_per_span;
  int spans_per_pass;
  bool has_long_spans;  // A span has more vectors than the block has threads.
  bool has_aligned_spans;
  // A partial 32-byte sector write costs about as much as moving a cache line. So if spans would
  // end inside sectors, tiles overlap along batch_inner and split their stores at a sector
  // boundary.
  bool overlaps;

  // Fragments lie along batch_inner in the basic kernel, and along reduce_inner in the general
  // kernel. Element i of fragment f has index f * fragment_step + i * element_step there.
  FastDivmod fragment_count;
  int fragment_step;
  FastDivmod element_step;
  int shared_element_step;
  int table_size;  // Fragments per row (general kernel), padded to keep the next array aligned.
  bool is_vectorized;
  bool stores_to_global;  // The basic kernel stores from registers, bypassing shared memory.
  int bank_period;        // gcd(fragment_count, 8) if is_vectorized, else 1.

  // A row group is one row in the general kernel, and kAdjacentRows rows in the basic kernel.
  // LaunchConfig::threads_per_row threads process each group.
  FastDivmod inner_group_count, middle_group_count;
  int group_count;
  FastDivmod groups_per_pass;
  bool merges_states;     // If false, a thread reduces whole rows, possibly in several passes.
  int reduced_row_count;  // Rows with a state to merge. A multiple of kStatesPerMessage.
  int rows_per_reducer;   // Rows that each block merges for all blocks. Also such a multiple.
};

}  // namespace jaxsoftmax
