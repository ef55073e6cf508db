// The PTX instructions of Hopper that CCCL does not wrap.
#pragma once

#include "attention/sm80/instructions.cuh"

namespace jaxsoftmax::attention {

// True in one lane of the warp, always the same one. Unlike a test of the lane index, this lets the
// compiler issue a TMA copy without a loop over the lanes.
__device__ inline bool elect_lane() {
  uint32_t is_elected;
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xffffffff; selp.u32 %0, 1, 0, elected; }"
      : "=r"(is_elected));
  return is_elected;
}

// Orders earlier accesses to accumulator and operand registers before the next wgmma.
__device__ inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wait_for_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// clang-format off
#define JAXSOFTMAX_SUMS_8(mode, i) mode(top[i]), mode(top[i + 1]), mode(bottom[i]), mode(bottom[i + 1])
#define JAXSOFTMAX_SUMS_16(mode, i) JAXSOFTMAX_SUMS_8(mode, i), JAXSOFTMAX_SUMS_8(mode, i + 2)
#define JAXSOFTMAX_SUMS_32(mode, i) JAXSOFTMAX_SUMS_16(mode, i), JAXSOFTMAX_SUMS_16(mode, i + 4)
#define JAXSOFTMAX_SUMS_64(mode, i) JAXSOFTMAX_SUMS_32(mode, i), JAXSOFTMAX_SUMS_32(mode, i + 8)
#define JAXSOFTMAX_SUMS_128(mode, i) JAXSOFTMAX_SUMS_64(mode, i), JAXSOFTMAX_SUMS_64(mode, i + 16)
#define JAXSOFTMAX_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXSOFTMAX_NAMES_64 JAXSOFTMAX_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXSOFTMAX_NAMES_128 JAXSOFTMAX_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAXSOFTMAX_WGMMA_OF_TYPE(type, columns, mode, operands, ...)                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type  \
               " {" JAXSOFTMAX_NAMES_##columns "}, " operands ";"                     \
               : JAXSOFTMAX_SUMS_##columns(mode, 0) : __VA_ARGS__)
// `mode` is the constraint of the columns / 2 accumulators, after which the inputs are numbered.
// The operands are a, b, whether to add, the signs of a and b, and whether each descriptor is
// transposed.
#define JAXSOFTMAX_WGMMA(columns, ...)                                                \
  if constexpr (kColumnCount == columns && std::is_same_v<Element, __half>)           \
    JAXSOFTMAX_WGMMA_OF_TYPE("f16", columns, __VA_ARGS__);                            \
  else if constexpr (kColumnCount == columns)                                         \
    JAXSOFTMAX_WGMMA_OF_TYPE("bf16", columns, __VA_ARGS__)
// clang-format on

// Starts to add a @ b^T over 16 features, or to assign it unless kAdds. `a` and `b` are descriptors
// of 64 and kColumnCount rows. `top` and `bottom` are the rows of a Fragment.
template <class Element, int kColumnCount, bool kAdds>
__device__ void multiply_shared_async(float* top, float* bottom, uint64_t a, uint64_t b) {
  static_assert(kColumnCount == 32 || kColumnCount == 64 || kColumnCount == 128);
  if constexpr (kAdds) {
    JAXSOFTMAX_WGMMA(32, "+f", "%16, %17, 1, 1, 1, 0, 0", "l"(a), "l"(b));
    JAXSOFTMAX_WGMMA(64, "+f", "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
    JAXSOFTMAX_WGMMA(128, "+f", "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  } else {
    JAXSOFTMAX_WGMMA(32, "=f", "%16, %17, 0, 1, 1, 0, 0", "l"(a), "l"(b));
    JAXSOFTMAX_WGMMA(64, "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b));
    JAXSOFTMAX_WGMMA(128, "=f", "%64, %65, 0, 1, 1, 0, 0", "l"(a), "l"(b));
  }
}

// Starts to add a @ b. Each warp holds 16 x 16 elements of `a`, as for mma.sync, and `b` is a
// descriptor of 16 rows of kColumnCount features.
template <class Element, int kColumnCount>
__device__ void multiply_registers_async(float* top, float* bottom, const uint32_t (&a)[4],
                                         uint64_t b) {
  static_assert(kColumnCount == 32 || kColumnCount == 64 || kColumnCount == 128);
#define JAXSOFTMAX_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  JAXSOFTMAX_WGMMA(32, "+f", "{%16,%17,%18,%19}, %20, 1, 1, 1, 1", JAXSOFTMAX_INPUTS);
  JAXSOFTMAX_WGMMA(64, "+f", "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", JAXSOFTMAX_INPUTS);
  JAXSOFTMAX_WGMMA(128, "+f", "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", JAXSOFTMAX_INPUTS);
}

}  // namespace jaxsoftmax::attention
