// How large the numbers in a row are. NaN counts as larger than any.
#pragma once

#include "simd.h"

namespace iq::IQ_ISA {

IQ_INLINE IntVec magnitude_bits(Vec v) { return IntVec(v) & INT32_MAX; }

IQ_INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }

template <int Distance = kLanes / 2>
IQ_INLINE IntVec reduce_larger(IntVec v) {
  v = larger(v, IntVec(swap_lanes<Distance>(Vec(v), Lanes{})));
  if constexpr (Distance > 1) v = reduce_larger<Distance / 2>(v);
  return v;
}

// The largest magnitude, or `least` if that is larger. They are compared as integers.
IQ_INLINE float largest(const float* row, int64_t size, float least = 0) {
  IntVec bits = IntVec(splat(least));
  for_vectors(
      size, IQ_VECTOR_BODY(j, n) { bits = larger(bits, magnitude_bits(load(row + j, n))); });
  return Vec(reduce_larger(bits))[0];
}

// Most rows that are not all zeros show it in their first vector.
IQ_INLINE bool is_zero(const float* row, int64_t size) {
  return largest(row, std::min<int64_t>(kLanes, size)) == 0 && largest(row, size) == 0;
}

}  // namespace iq::IQ_ISA
