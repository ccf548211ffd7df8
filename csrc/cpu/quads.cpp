// A tile is four of the many rows against some bands. Its sums stay in registers over the depth.

#include "quads.h"

#include <array>

namespace iq::IQ_ISA {
namespace {

constexpr int kMostBands = kRegisters == 32 ? 6 : kLanes > 4 ? 3 : 2;

IQ_INLINE Vec load_quad(const float* p) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(p));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(p));
#else
  return load(p);
#endif
}

template <int... Lane>
IQ_INLINE Vec repeat_first_quad(Vec v, std::integer_sequence<int, Lane...>) {
  return shuffle<Lane % kQuad...>(v, v);
}

// Lane r of each quad of the result is the sum of that quad of the r-th argument.
IQ_INLINE Vec sum_quads(Vec a, Vec b, Vec c, Vec d) {
  interleave(a, c, Lanes{});
  interleave(b, d, Lanes{});
  a += c;
  b += d;
  interleave(a, b, Lanes{});
  return a + b;
}

// Quad k of row r trades places with quad r of row k.
template <int Size = kQuadsPerVector / 2>
IQ_INLINE void transpose_quads(Vec (&rows)[kQuadsPerVector]) {
  if constexpr (Size > 0) {
    for (int r = 0; r < kQuadsPerVector; ++r) {
      if (!(r & Size)) trade_blocks<Size * kQuad>(rows[r], rows[r | Size], Lanes{});
    }
    transpose_quads<Size / 2>(rows);
  }
}

// Some bands against all of the many.
template <int Bands>
void sweep(const Rows& bands, int64_t depth, int64_t cols, const Rows& many, const Rows& c,
           Upcoming::Lines lines) {
  const int64_t whole = depth - depth % kQuad, c_stride = c.stride;
  const int64_t tiles = ceil_div(cols, kQuad), share = ceil_div(lines.end - lines.next, tiles);
  const float* few[Bands];
  for (int b = 0; b < Bands; ++b) few[b] = bands[b];
  for (int64_t first = 0; first < cols; first += kQuad) {
    const int height = std::min<int64_t>(kQuad, cols - first);
    const float* rows[kQuad];
    for (int r = 0; r < kQuad; ++r) rows[r] = many[first + std::min(r, height - 1)];
    Vec sums[Bands][kQuad] = {};
    int64_t k = 0;
    const auto advance = [&](auto quad_at) __attribute__((always_inline)) {
      Vec left[Bands];
#pragma GCC unroll 8
      for (int b = 0; b < Bands; ++b) left[b] = load(few[b] + k * kQuadsPerVector);
#pragma GCC unroll 4
      for (int r = 0; r < kQuad; ++r) {
        const Vec right = quad_at(rows[r] + k);
#pragma GCC unroll 8
        for (int b = 0; b < Bands; ++b) sums[b][r] = multiply_add(left[b], right, sums[b][r]);
      }
      k += kQuad;
    };
    const auto in_full = [](const float* p) { return load_quad(p); };
    const auto last = lines.next + std::min(share, lines.end - lines.next);
    for (; last - lines.next >= 2 && k < whole; lines.next += 2) {
      prefetch(lines.next[0]), prefetch(lines.next[1]);
      advance(in_full);
    }
    while (lines.next != last) prefetch(*lines.next++);
    while (k < whole) advance(in_full);
    if (k < depth) {
      advance([&](const float* p) { return repeat_first_quad(load_some(p, depth - k), Lanes{}); });
    }
    float* to = c.data + first;
#pragma GCC unroll 8
    for (const auto& s : sums) {
      const Vec all = sum_quads(s[0], s[1], s[2], s[3]);
      const Vec totals = lane_numbers() % kQuad < height ? all : Vec{};
#pragma GCC unroll 4
      for (int j = 0; j < kLanes; j += kQuad, to += c_stride) {
        using Quad = float __attribute__((vector_size(4 * kQuad)));
        *reinterpret_cast<Quad*>(to) = Quad{totals[j], totals[j + 1], totals[j + 2], totals[j + 3]};
      }
    }
  }
}

template <int... Bands>
constexpr auto all(std::integer_sequence<int, Bands...>) {
  return std::array{sweep<Bands + 1>...};
}

constexpr auto kSweeps = all(std::make_integer_sequence<int, kMostBands>{});

}  // namespace

void Quads::pack(const Rows& from, int64_t count) const {
  for (int64_t first = 0; first < count; first += kQuadsPerVector) {
    const float* rows[kQuadsPerVector];
    for (int r = 0; r < kQuadsPerVector; ++r)
      rows[r] = first + r < count ? from[first + r] : nullptr;
    float* band = bands_[first / kQuadsPerVector];
    for_vectors(
        depth, IQ_VECTOR_BODY(j, n) {
          Vec square[kQuadsPerVector];
          for (int r = 0; r < kQuadsPerVector; ++r)
            square[r] = rows[r] ? load(rows[r] + j, n) : Vec{};
          transpose_quads(square);
          for (const Vec& v : square) store(std::exchange(band, band + kLanes), v);
        });
  }
}

void Quads::multiply(int64_t count, int64_t cols, const Rows& many, const Rows& c,
                     Upcoming* upcoming) const {
  for (int64_t j = 0; cols % kLanes && j < count; ++j) store(c[j] + cols - cols % kLanes, Vec{});
  const Panels panels(ceil_div(count, kQuadsPerVector), kMostBands);
  for (unsigned p = 0; p < panels.count; ++p) {
    const auto [first, bands] = panels.at(p, Order::kForwards);
    const auto lines =
        upcoming ? upcoming->take(upcoming->share(panels.count - p)) : Upcoming::Lines{};
    kSweeps[bands - 1](bands_.from_row(first), depth, cols, many,
                       c.from_row(first * kQuadsPerVector), lines);
  }
}

}  // namespace iq::IQ_ISA
