// How large the numbers in a row are. NaN counts as larger than any.
#pragma once

#include "simd.h"

namespace iq::IQ_ISA {

IQ_INLINE IntVec magnitude_bits(Vec v) { return IntVec(v) & INT32_MAX; }

// Whether none is larger than the limit. It stops at the first vector that has one.
IQ_INLINE bool is_within(const float* row, int64_t size, float limit) {
  for (int64_t j = 0; j < size; j += kLanes) {
    const Vec some = load(row + j, std::min<int64_t>(kLanes, size - j));
    const IntVec exceeds = ~(Vec(magnitude_bits(some)) <= limit);
    uint64_t words[kLanes / 2], any = 0;
    std::memcpy(words, &exceeds, sizeof words);
    for (const uint64_t word : words) any |= word;
    if (any) return false;
  }
  return true;
}

IQ_INLINE bool is_zero(const float* row, int64_t size) { return is_within(row, size, 0); }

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

}  // namespace iq::IQ_ISA
