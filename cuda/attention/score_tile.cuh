// Applies the scale, softcap, bias, masks and dropout to one warp's scores.
#pragma once

#include <cuda/std/array>

#include "attention/fragments.cuh"
#include "common/math.cuh"

namespace jaxsoftmax::attention {

// The rows are queries and the columns keys, or the reverse if kIsTransposed. Any part of the tile
// past the lengths is masked. Constructing it before the matrix product hides the latency of its
// loads.
template <class Element, int kRowCount, int kColumnCount, bool kIsTransposed>
class ScoreTile {
 public:
  using Scores = Fragment<kRowCount, kColumnCount>;
  static_assert(kRowCount <= kWordBits);

  __device__ ScoreTile(const Params& params, const TileMask& mask, HeadIndex index, int query_begin,
                       int key_begin, bool is_partial)
      : params_(params),
        mask_(mask),
        index_(index),
        query_begin_(query_begin),
        key_begin_(key_begin),
        is_partial_(is_partial),
        mask_words_(load_words(kMaskBits, is_partial)),
        dropout_words_(load_words(kDropoutBits, true)) {}

  // Converts the products to logits. Calls visit_slope(row, column, slope) under a softcap.
  __device__ void transform(Scores& scores, float scale, auto visit_slope) const {
    scores.for_each([&](float& score, int, int) { score = multiply_rounded(score, scale); });
    if (const float cap = params_.softcap; cap != 0) {
      const float inverse = compute_reciprocal(cap);
      scores.for_each([&](float& score, int row, int column) {
        score = sizeof(Element) == sizeof(float) ? compute_softcap(score, cap, inverse)
                                                 : compute_fast_softcap(score, cap, inverse);
        visit_slope(row, column, 1 - (score * inverse) * (score * inverse));
      });
    }
    if (!params_.operands[kBias]) return;
    if (sizeof(Element) == sizeof(float) || params_.is_bias_float32) return add_bias<float>(scores);
    add_bias<Element>(scores);
  }

  // Calls visit(row, column) for each masked element.
  __device__ void for_each_masked(auto visit) const {
    if (!is_partial_) return;
    Words words;
#pragma unroll
    for (int word = 0; word < kWordCount; ++word) {
      words[word] = mask_words_[word] >> key_begin_ % kWordBits &
                    mask_.compute_word(index_, get_word_query(word), get_word_key(word));
    }
    for_each_zero_bit(words, visit);
  }

  __device__ void for_each_dropped(auto visit) const {
    if (!params_.operands[kDropoutBits]) return;
    Words words = dropout_words_;
    for (uint32_t& word : words) word >>= key_begin_ % kWordBits;
    for_each_zero_bit(words, visit);
  }

 private:
  // Each word of a lane has the bits of one query, for up to 32 keys.
  static constexpr int kWordCount = (kColumnCount + kWordBits - 1) / kWordBits;
  using Words = cuda::std::array<uint32_t, kWordCount>;

  __device__ int get_word_query(int word) const {
    return query_begin_ + get_lane() + (kIsTransposed ? word * kWordBits : 0);
  }
  __device__ int get_word_key(int word) const {
    return key_begin_ + (kIsTransposed ? 0 : word * kWordBits);
  }

  __device__ Words load_words(Operand operand, bool is_needed) const {
    const OperandArray& bits = params_.operands[operand];
    Words words;
    words.fill(~0u);
    if (!is_needed || !bits) return words;
#pragma unroll
    for (int word = 0; word < kWordCount; ++word) {
      const int query = min(get_word_query(word), params_.query_count - 1);
      const unsigned key = min(get_word_key(word), params_.key_count - 1);
      words[word] = bits.load<uint32_t>(index_, query, key / kWordBits);
    }
    return words;
  }

  __device__ static void for_each_zero_bit(const Words& words, auto visit) {
    constexpr int kWordColumns = kWordBits / 4;
    uint32_t bits[kIsTransposed ? 1 : Scores::kRows];
#pragma unroll
    for (int column = 0; column < Scores::kColumns; ++column) {
      const uint32_t word = words[column / kWordColumns];
      if (kIsTransposed) {
        bits[0] = __shfl_sync(kAllLanes, word, Scores::get_matrix_column(column)) >> get_quad();
      }
#pragma unroll
      for (int row = 0; row < Scores::kRows; ++row) {
        if (!kIsTransposed && column % kWordColumns == 0) {
          bits[row] =
              __shfl_sync(kAllLanes, word, Scores::get_matrix_row(row)) >> 2 * get_quad_lane();
        }
        const int bit = kIsTransposed ? 8 * row : column % kWordColumns / 2 * 8 + column % 2;
        if (!(bits[kIsTransposed ? 0 : row] & 1u << bit)) visit(row, column);
      }
    }
  }

  // Elements outside the array are masked afterwards.
  template <class T>
  __device__ void add_bias(Scores& scores) const {
    const OperandArray& bias = params_.operands[kBias];
    const int lane_key = kIsTransposed ? get_quad() : 2 * get_quad_lane();
    const int first_query = min(query_begin_, params_.query_count - 1);
    const T* const origin = bias.locate<T>(index_, first_query, key_begin_ + lane_key);
    const auto locate_query = [&](int row, int column) {
      const int query =
          kIsTransposed ? Scores::get_matrix_column(column) : Scores::get_matrix_row(row);
      const T* address =
          origin + min(query, params_.query_count - 1 - first_query) * bias.row_stride;
      asm("" : "+l"(address));  // Keeps the compiler from recomputing it for each key.
      return address;
    };
    if (bias.column_stride == 0) {
      scores.for_each(
          [&](float& score, int row, int column) { score += float(*locate_query(row, column)); });
      return;
    }
    // With a stride of 1, the offsets of the keys are immediates.
    const int key_count = params_.key_count - key_begin_ - lane_key;
    scores.for_each([&](float& score, int row, int column) {
      const int key = kIsTransposed ? 8 * row : column / 2 * 8 + column % 2;
      const T* const address = locate_query(row, column) + key;
      score += float(key < key_count ? __ldg(address) : T(0.f));
    });
  }

  const Params& params_;
  const TileMask& mask_;
  HeadIndex index_;
  int query_begin_, key_begin_;
  bool is_partial_;
  Words mask_words_, dropout_words_;
};

}  // namespace jaxsoftmax::attention
