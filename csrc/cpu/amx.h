// Products on Intel's AMX unit, in bfloat16 and in int8.
//
// One instruction multiplies a tile of 16 rows by 16 words with a tile of 16 lines, where a word is
// two bfloat16 or four bytes. A strip of packed weights is a run of such lines already, so both
// products keep their operands as they are for the vector units.
#pragma once

#include "extensions.h"
#include "matrix.h"

#if defined(__AVX512F__) && defined(IQ_ASSEMBLES_AMX)
#define IQ_AMX

namespace iq::IQ_ISA::amx {

// In assembly, so that they need no build of their own.
struct Bfloat16 {
  template <int Sum, int A, int B>
  static IQ_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  }
};

struct Int8 {  // unsigned bytes on the left, and signed ones on the right
  template <int Sum, int A, int B>
  static IQ_INLINE void multiply_add() {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  }
};

template <int Tile>
IQ_INLINE void load_tile(const float* p, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(p), "r"(4 * stride) : "memory");
}

// For lines that are read once, and should not push the others out of L1.
template <int Tile>
IQ_INLINE void stream_tile(const float* p) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(p), "r"(64L) : "memory");
}

// Leaves the tile zero.
template <int Tile>
IQ_INLINE void take_tile(Vec* to) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)\n\ttilezero %%tmm%c0"
               :
               : "i"(Tile), "r"(to), "r"(64L)
               : "memory");
}

// Calls body(k) for k below Count, with k as a constant: a tile's number is part of the opcode.
template <int Count, class Body>
IQ_INLINE void unrolled(Body body) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(body);
    body(std::integral_constant<int, Count - 1>{});
  }
}

// Gives the eight tiles their shapes, and zeros. They are released after each product, since
// torch's own kernels shape them on the same threads.
class Tiles {
 public:
  static constexpr int kFirstLeft = 4, kLastRight = 7;  // the sums come first

  Tiles(int lefts, int rows, int words) {
    struct {
      uint8_t palette = 1, unused[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int t = 0; t <= kLastRight; ++t) {
      const bool is_right = t >= kFirstLeft + lefts;
      shapes.bytes[t] = t < kFirstLeft || is_right ? 64 : 4 * words;
      shapes.rows[t] = is_right ? words : rows;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }
};

// All in words. `a` has room for kBlockRows rows, and `depth` is at least 1.
struct Operands {
  int rows;
  int64_t depth, strips;
  Rows a;
  const float* b;
  int64_t strip;  // from one strip of b to the next
  Order order;
  Upcoming::Lines lines;  // to fetch along the way
};

// `Height` tiles of rows, against `Width` strips at a time.
template <class Form, int Height, int Width, class Finish>
void sweep(const Operands& in, const Finish& finish) {
  const int rows = ceil_div(in.rows, Height), words = std::min<int64_t>(in.depth, kLine);
  const int64_t steps = ceil_div(in.depth, kLine), last = in.depth - words;

  // The last step ends where b does. The words of a that it would take again are zeros for it,
  // so an infinity in those lines of b gives NaN.
  Vec ends[Height * kLine];
  const int again = steps * words - in.depth;
  for (int r = 0; r < Height * rows; ++r) {
    ends[r] = _mm512_maskz_loadu_ps(first_lanes(words) >> again << again, in.a[r] + last);
  }

  // A panel's sums are finished during the next panel, so that the vector units work beside AMX.
  Vec sums[Width][Height * kLine];
  int64_t done_first = 0, done_width = 0;
  const auto finish_done = [&] {
    for (int v = 0; v < done_width; ++v) finish(done_first + v, sums[v]);
  };

  const Tiles tiles(Height, rows, words);
  const Panels panels(in.strips, Width);
  auto [line, end] = in.lines;
  const int64_t lines_per_step = ceil_div(end - line, panels.count * steps);
  for (unsigned p = 0; p < panels.count; ++p) {
    const auto panel = panels.at(p, in.order);
    const int64_t first = panel.first, width = panel.second;
    for (int64_t step = 0; step < steps; ++step) {
      const bool is_last = step + 1 == steps;
      const float* a = is_last ? reinterpret_cast<float*>(ends) : in.a.data + step * kLine;
      const float* b = in.b + first * in.strip + (is_last ? last : step * kLine) * kLine;
      const int64_t stride = is_last ? kLine : in.a.stride;
      unrolled<Width>([&](auto v) {
        if (v >= width) return;
        stream_tile<Tiles::kLastRight - v>(b + v * in.strip);
        unrolled<Height>([&](auto t) {
          if (v == 0) load_tile<Tiles::kFirstLeft + t>(a + t * rows * stride, stride);
          Form::template multiply_add<v * Height + t, Tiles::kFirstLeft + t,
                                      Tiles::kLastRight - v>();
        });
      });
      for (int64_t k = std::min(lines_per_step, end - line); k; --k) prefetch(*line++);
    }
    finish_done();
    unrolled<Width>([&](auto v) {
      unrolled<Height>([&](auto t) { take_tile<v * Height + t>(sums[v] + t * rows); });
    });
    done_first = first, done_width = width;
  }
  finish_done();
}

// Calls finish(strip, sums) for each strip, with a vector of sums for each row.
template <class Form, class Finish>
void multiply(const Operands& in, const Finish& finish) {
  static_assert(kBlockRows == 3 * kLine);
  if (in.rows > 2 * kLine) return sweep<Form, 3, 1>(in, finish);
  in.rows > kLine ? sweep<Form, 2, 2>(in, finish) : sweep<Form, 1, 2>(in, finish);
}

}  // namespace iq::IQ_ISA::amx
#endif
