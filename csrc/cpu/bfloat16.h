// Floats rounded to bfloat16, two to a lane: the earlier of two neighbours has the lower half.
//
// A matrix of such pairs is a matrix of floats of half the depth, so it goes through the same
// product with another multiply-add. vdpbf16ps is that multiply-add. The portable form gives the
// same bits where there is a fused one, and is for testing: it is slower than float32. AMX takes
// the same pairs (amx.h), and sums them in another order.
#pragma once

#include "extensions.h"
#include "simd.h"

namespace iq::IQ_ISA {

// What a product multiplies. Its sums are always float32.
enum class Precision { kFloat32, kPortableBfloat16, kNativeBfloat16, kAmxBfloat16 };

inline Precision precision_of(const IqRecurrence& call) {
  if (!call.spec.bfloat16) return Precision::kFloat32;
  if (has_amx(call.context.isa)) return Precision::kAmxBfloat16;
  return has_fast_vector_bfloat16(call.context.isa) ? Precision::kNativeBfloat16
                                                    : Precision::kPortableBfloat16;
}

struct PortableBfloat16 {
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  static constexpr uint32_t kUpper = 0xffff0000;

  // To the nearest, and from a tie to the even one. The carry could turn a NaN into a number.
  static IQ_INLINE Bits rounded(Vec v) {
    const Bits bits = Bits(v);
    return (v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & kUpper;
  }

  // Each lane of one vector with the same lane of another.
  static IQ_INLINE Vec pair_lanes(Vec lower, Vec upper) {
    return Vec(rounded(lower) >> 16 | rounded(upper));
  }

  // The neighbours of two consecutive vectors.
  template <int... Lane>
  static IQ_INLINE Vec pair_neighbours(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
    return pair_lanes(shuffle<2 * Lane...>(a, b), shuffle<2 * Lane + 1 ...>(a, b));
  }
  static IQ_INLINE Vec pair_neighbours(Vec a, Vec b) { return pair_neighbours(a, b, Lanes{}); }

  static IQ_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    sum += Vec(Bits(a) & kUpper) * Vec(Bits(b) & kUpper);
    return sum + Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
  }
};

#if defined(__AVX512F__) && defined(IQ_ASSEMBLES_BFLOAT16)
struct NativeBfloat16 {  // in assembly, so that it needs no build of its own
  static IQ_INLINE Vec pair_neighbours(Vec a, Vec b) {
    Vec pairs;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(a), "v"(b));
    return pairs;
  }

  static IQ_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#else
using NativeBfloat16 = PortableBfloat16;
#endif

// The pairs of up to two vectors of floats, of which `size` are there. Zeros follow them.
template <class Form>
IQ_INLINE Vec load_pairs(const float* p, int64_t size) {
  if (size >= 2 * kLanes) return Form::pair_neighbours(load(p), load(p + kLanes));
  const Vec second = size > kLanes ? load_some(p + kLanes, size - kLanes) : Vec{};
  return Form::pair_neighbours(load(p, std::min<int64_t>(size, kLanes)), second);
}

}  // namespace iq::IQ_ISA
