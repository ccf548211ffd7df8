// Vectors of floats and their arithmetic, for whichever instruction set this object is built for.
//
// Every kernel source is compiled once for each set, into namespace iq::IQ_ISA.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "sequence.h"

namespace iq::IQ_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kLine = 16;  // floats in a cache line

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
// A typedef, since clang ignores a lowered alignment in `using`.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
using Lanes = std::make_integer_sequence<int, kLanes>;

IQ_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
IQ_INLINE Vec splat(float x) { return x - Vec{}; }
IQ_INLINE Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
IQ_INLINE void store(float* p, Vec v) { *reinterpret_cast<UnalignedVec*>(p) = v; }

template <int... Lane>
IQ_INLINE IntVec lane_numbers(std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...};
}
IQ_INLINE IntVec lane_numbers() { return lane_numbers(Lanes{}); }

// The first n lanes alone, 1 <= n <= kLanes. The others load as zero, and touch no memory.
#if defined(__AVX512F__)
IQ_INLINE __mmask16 first_lanes(int n) { return (1u << n) - 1; }
IQ_INLINE Vec load_some(const float* p, int n) { return _mm512_maskz_loadu_ps(first_lanes(n), p); }
IQ_INLINE void store_some(float* p, Vec v, int n) { _mm512_mask_storeu_ps(p, first_lanes(n), v); }
#else
#if defined(__AVX2__)
IQ_INLINE Vec load_some(const float* p, int n) {
  return _mm256_maskload_ps(p, __m256i(lane_numbers() < n));
}
#else
IQ_INLINE Vec load_some(const float* p, int n) {
  return Vec{p[0], n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, n > 3 ? p[3] : 0};
}
#endif
// In pieces of 4, 2 and 1: AVX2's masked store is microcoded on AMD's cores.
IQ_INLINE void store_some(float* p, Vec v, int n) {
  const float* lanes = reinterpret_cast<const float*>(&v);
#pragma GCC unroll 4
  for (int piece = kLanes; piece > 0; piece /= 2) {
    if (n & piece) {
      std::memcpy(p, lanes, 4 * piece);
      p += piece;
      lanes += piece;
    }
  }
}
#endif

IQ_INLINE Vec load(const float* p, int n) { return n == kLanes ? load(p) : load_some(p, n); }
IQ_INLINE void store(float* p, Vec v, int n) { n == kLanes ? store(p, v) : store_some(p, v, n); }

// Calls body(offset, lanes) over [0, size). For all but the last vector, lanes is a constant.
template <class Body>
IQ_INLINE void for_vectors(int64_t size, Body body) {
  int64_t j = 0;
  for (; j + kLanes <= size; j += kLanes) body(j, kLanes);
  if (j < size) body(j, static_cast<int>(size - j));
}
#define IQ_VECTOR_BODY(j, n) [&](int64_t j, int n) __attribute__((always_inline))

// A null source copies zeros.
IQ_INLINE void copy(float* to, const float* from, int64_t size) {
  for_vectors(size, IQ_VECTOR_BODY(j, n) { store(to + j, from ? load(from + j, n) : Vec{}, n); });
}

// Asks for a cache line, as far as L2.
IQ_INLINE void prefetch(const float* p) { __builtin_prefetch(p, 0, 2); }

// Both return b when either is NaN. Against a constant, GCC would compare and blend.
#if defined(__AVX512F__)
IQ_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
IQ_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
IQ_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
IQ_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
IQ_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
IQ_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

// In the register of `sum`, and in order. GCC would move a tile's sums about, and spill some.
IQ_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#ifdef __AVX2__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

template <int... Index>
IQ_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, IntVec{Index...});
#endif
}

template <int Distance, int... Lane>
IQ_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Distance)...>(v, v);
}

// The reductions leave their result in every lane.
template <int Distance = kLanes / 2>
IQ_INLINE Vec reduce_sum(Vec v) {
  v += swap_lanes<Distance>(v, Lanes{});
  if constexpr (Distance > 1) v = reduce_sum<Distance / 2>(v);
  return v;
}

template <int Distance = kLanes / 2>
IQ_INLINE Vec reduce_max(Vec v) {
  v = max(v, swap_lanes<Distance>(v, Lanes{}));
  if constexpr (Distance > 1) v = reduce_max<Distance / 2>(v);
  return v;
}

IQ_INLINE float dot(const float* a, const float* b, int64_t size) {
  Vec sum = {};
  for_vectors(size, IQ_VECTOR_BODY(j, n) { sum += load(a + j, n) * load(b + j, n); });
  return reduce_sum(sum)[0];
}

// Two rows trade the blocks of Size lanes that lie off their diagonal.
template <int Size, int... Lane>
IQ_INLINE void trade_blocks(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec upper = shuffle<(Lane & Size ? kLanes + Lane - Size : Lane)...>(a, b);
  b = shuffle<(Lane & Size ? kLanes + Lane : Lane + Size)...>(a, b);
  a = upper;
}

// Within each four lanes, `a` takes the first two of both rows in turn, and `b` the last two.
template <int... Lane>
IQ_INLINE void interleave(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec first = shuffle<(Lane / 4 * 4 + Lane % 4 / 2 + Lane % 2 * kLanes)...>(a, b);
  b = shuffle<(Lane / 4 * 4 + Lane % 4 / 2 + Lane % 2 * kLanes + 2)...>(a, b);
  a = first;
}

// Squares of four go by `interleave`, since trading single lanes takes twice the instructions.
template <int Size = kLanes / 2>
IQ_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (Size > 2) {
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) {
      if (!(r & Size)) trade_blocks<Size>(rows[r], rows[r | Size], Lanes{});
    }
    transpose<Size / 2>(rows);
  } else {
#pragma GCC unroll 4
    for (int r = 0; r < kLanes; r += 4) {
      interleave(rows[r], rows[r + 2], Lanes{});
      interleave(rows[r + 1], rows[r + 3], Lanes{});
      interleave(rows[r], rows[r + 1], Lanes{});
      interleave(rows[r + 2], rows[r + 3], Lanes{});
    }
  }
}

// Lane r of the result is the sum of rows[r]. The rows are used up.
template <int Size = kLanes / 2>
IQ_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int r = 0; r < Size; ++r) {
    trade_blocks<Size>(rows[r], rows[r + Size], Lanes{});
    rows[r] += rows[r + Size];
  }
  if constexpr (Size > 1) return sum_each<Size / 2>(rows);
  return rows[0];
}

// e^(K x) = scale * (1 + r * slope). Zero below 2^-126.5; NaN stays NaN.
template <int K>
struct Exponential {
  Vec scale, r, slope;

  IQ_INLINE explicit Exponential(Vec x) {
    // x is clamped before it is scaled, so that the scaling fuses with both additions.
    constexpr float factor = K * 1.44269504f, low = -127 / factor, high = 126 / factor;
    x = min(splat(std::max(low, high)), max(splat(std::min(low, high)), x));
    // Adding 1.5 * 2^23 rounds the power of two, and leaves it in the low bits with the exponent's
    // bias.
    constexpr float rounder = 12582912.0f + 127;
    const Vec shifted = x * factor + rounder;
    r = x * factor - (shifted - rounder);
    scale = Vec(IntVec(shifted) << 23);
    // A minimax fit of (2^r - 1) / r over [-1/2, 1/2]. It gives 2^r to a relative error of 2e-7.
    slope = 0.693147144f +
            r * (0.240223513f + r * (0.0555050021f + r * (0.00966624576f + r * 0.00133335388f)));
  }

  IQ_INLINE Vec value() const { return scale * (1 + r * slope); }
};

IQ_INLINE Vec exp(Vec x) { return Exponential<1>(x).value(); }
IQ_INLINE Vec sigmoid(Vec x) { return 1 / (1 + Exponential<-1>(x).value()); }

// Through e^2x - 1, which keeps its relative accuracy near zero.
IQ_INLINE Vec tanh(Vec x) {
  const Exponential<2> e(x);
  const Vec minus_one = (e.scale - 1) + (e.scale * e.r) * e.slope;
  return minus_one / (minus_one + 2);
}

// Writes the softmax of the scores, and returns their maximum and their sum of exponentials.
// `size` is a multiple of kLanes, reached by filling with -inf.
IQ_INLINE std::pair<float, float> softmax(const float* scores, float* weights, int64_t size) {
  Vec top = load(scores), sum = {};
  for (int64_t j = kLanes; j < size; j += kLanes) top = max(top, load(scores + j));
  top = reduce_max(top);
  for (int64_t j = 0; j < size; j += kLanes) {
    const Vec e = exp(load(scores + j) - top);
    store(weights + j, e);
    sum += e;
  }
  sum = reduce_sum(sum);
  const Vec share = 1 / sum;
  for (int64_t j = 0; j < size; j += kLanes) store(weights + j, load(weights + j) * share);
  return {float{top[0]}, float{sum[0]}};  // clang binds no reference to a lane
}

}  // namespace iq::IQ_ISA
