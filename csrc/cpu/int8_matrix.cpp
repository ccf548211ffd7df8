// The int8 product: a tile of 32-bit sums stays in registers over the whole depth. Each step takes
// a few vectors of weights, and four bytes of each row of activations broadcast to every lane.
//
// VNNI does a step's multiply-adds in one instruction, and AMX a whole tile's. Without them,
// products are first summed in 16 bits. That cannot overflow, since the weights were scaled so that
// those which share such a sum add up to at most 128 for either sign, and 128 * 255 < 2^15. So all
// forms give the same sums.

#include "int8_matrix.h"

#include <array>

#include "amx.h"
#include "magnitudes.h"

namespace iq::IQ_ISA {
namespace {

using ShortVec = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShortVec = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class T>
IQ_INLINE T read(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

// Unsigned bytes times signed bytes, summed in neighbouring pairs; then those sums in pairs.
#if defined(__AVX512F__)
IQ_INLINE ShortVec multiply_pairs(IntVec a, IntVec w) {
  return ShortVec(_mm512_maddubs_epi16(__m512i(a), __m512i(w)));
}
IQ_INLINE IntVec add_pairs(ShortVec v) {
  return IntVec(_mm512_madd_epi16(__m512i(v), _mm512_set1_epi16(1)));
}
#define IQ_VPDPBUSD "vpdpbusd"
#elif defined(__AVX2__)
IQ_INLINE ShortVec multiply_pairs(IntVec a, IntVec w) {
  return ShortVec(_mm256_maddubs_epi16(__m256i(a), __m256i(w)));
}
IQ_INLINE IntVec add_pairs(ShortVec v) {
  return IntVec(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1)));
}
#ifdef IQ_ASSEMBLES_AVX_VNNI
#define IQ_VPDPBUSD "%{vex%} vpdpbusd"
#endif
#else
IQ_INLINE ShortVec multiply_pairs(IntVec a, IntVec w) {
  const ShortVec low = ShortVec(UnsignedShortVec(w) << 8) >> 8, high = ShortVec(w) >> 8;
  return (ShortVec(a) & 0xff) * low + ShortVec(UnsignedShortVec(a) >> 8) * high;
}
IQ_INLINE IntVec add_pairs(ShortVec v) { return (IntVec(v) << 16 >> 16) + (IntVec(v) >> 16); }
#endif

// A form adds to each lane of `sum` the products of its four bytes in `a` and in `w`.
struct InPairs {
  static IQ_INLINE void add(IntVec& sum, IntVec a, IntVec w) {
    sum += add_pairs(multiply_pairs(a, w));
  }
};

#ifdef IQ_VPDPBUSD
struct Vnni {  // in assembly, so that it needs no build of its own
  static IQ_INLINE void add(IntVec& sum, IntVec a, IntVec w) {
    asm(IQ_VPDPBUSD " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
  }
};
#else
using Vnni = InPairs;
#endif

constexpr int kTallest = kRegisters == 32 ? kTileRows : kTileRows / 2, kWidest = 8;

// How many vectors wide a tile may be. A single row takes more, to keep eight sums in flight.
constexpr int widest(int rows) { return rows == 1 ? kWidest : kRegisters == 32 ? 4 : 3; }

// Some vectors of outputs. Each points at its lanes of its strip's first line.
struct Panel {
  const int8_t* w[kWidest];
  int64_t quads;
  bool add;
};

// Takes the sums of a vector of outputs back to floats.
struct Scaling {
  Vec scale, bias;

  explicit Scaling(const int8_t* head)
      : scale(read<Vec>(head + offsetof(StripHead, scale))),
        bias(read<Vec>(head + offsetof(StripHead, bias))) {}

  IQ_INLINE void operator()(float* to, IntVec sum, float row_scale, bool add) const {
    const Vec z = __builtin_convertvector(sum, Vec) * (scale * row_scale) + bias;
    store(to, add ? z + load(to) : z);
  }
};

template <class Form, int Height, int Width>
void multiply(const Panel& panel, const float* a, int64_t a_stride, float* c, int64_t c_stride) {
  IntVec sums[Height][Width];
#pragma GCC unroll 8
  for (int v = 0; v < Width; ++v) {
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) sums[r][v] = read<IntVec>(panel.w[v]);
  }
  for (int64_t k = 0; k < panel.quads; ++k) {
    IntVec w[Width];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) w[v] = read<IntVec>(panel.w[v] + sizeof(StripHead) + 64 * k);
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      const IntVec quad = read<int32_t>(a + r * a_stride + kLine + k) + IntVec{};
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) Form::add(sums[r][v], quad, w[v]);
    }
  }
  const bool add = panel.add;
#pragma GCC unroll 8
  for (int v = 0; v < Width; ++v) {
    const Scaling scaling(panel.w[v]);
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      scaling(c + r * c_stride + v * kLanes, sums[r][v], a[r * a_stride], add);
    }
  }
}

using Multiply = void (*)(const Panel&, const float*, int64_t, float*, int64_t);
using Table = std::array<std::array<Multiply, kWidest>, kTallest>;

template <class Form, int Height, int... Width>
constexpr std::array<Multiply, kWidest> of_height(std::integer_sequence<int, Width...>) {
  return {multiply<Form, Height, Width + 1>...};
}

template <class Form, int... Height>
constexpr Table all(std::integer_sequence<int, Height...>) {
  return {of_height<Form, Height + 1>(std::make_integer_sequence<int, widest(Height + 1)>{})...};
}

constexpr Table kMultiply[] = {all<InPairs>(std::make_integer_sequence<int, kTallest>{}),
                               all<Vnni>(std::make_integer_sequence<int, kTallest>{})};

#ifdef IQ_AMX
void multiply_tiles(int rows, const Rows& a, const Int8Weights& w, const Rows& c, bool add,
                    Order order, Upcoming::Lines lines) {
  const float* words = reinterpret_cast<const float*>(w.data + sizeof(StripHead));
  const amx::Operands operands{rows,  w.quads,      w.strips, a.from_column(kLine),
                               words, w.stride / 4, order,    lines};
  amx::multiply<amx::Int8>(operands, [=](int64_t strip, const Vec* sums) {
    const int8_t* head = w.data + strip * w.stride;
    const IntVec start = read<IntVec>(head);
    const Scaling scaling(head);
    for (int r = 0; r < rows; ++r) {
      scaling(c.data + r * c.stride + strip * kLine, start + IntVec(sums[r]), a.data[r * a.stride],
              add);
    }
  });
}
#endif

// On x86, GCC would move them one by one.
IQ_INLINE void store_low_bytes(char* to, IntVec v) {
#if defined(__AVX512F__)
  const __m128i low = _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  const __m128i low =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  using ByteVec = uint8_t __attribute__((vector_size(kLanes)));
  const ByteVec low = __builtin_convertvector(v, ByteVec);
#endif
  std::memcpy(to, &low, kLanes);
}

}  // namespace

void round_rows(const Rows& to, const Rows& from, int rows, int64_t cols) {
  constexpr float kLeast = 1e-30f;               // stands in for the magnitude of a row of zeros
  constexpr float kRounder = 12582912.0f + 128;  // 1.5 * 2^23 leaves a whole number in the low bits
  for (int r = 0; r < rows; ++r) {
    const float* x = from[r];
    const float top = largest(x, cols, kLeast), factor = 127 / top;
    to[r][0] = top * (1.0f / 127) + (top - top);
    char* bytes = reinterpret_cast<char*>(to[r] + kLine);
    for_vectors(
        cols, IQ_VECTOR_BODY(j, n) {
          // The minimum keeps the product out of a fused multiply-add, which would round otherwise.
          const Vec rounded = min(load(x + j, n) * factor, splat(127)) + kRounder;
          store_low_bytes(bytes + j, IntVec(rounded));
        });
  }
}

void int8_gemm(int rows, const Rows& a, const Int8Weights& w, const Rows& c, bool add, Order order,
               Upcoming& upcoming) {
#ifdef IQ_AMX
  constexpr int kWorthTiles = 4;  // rows
  if (w.form == Int8Form::kAmx && rows >= kWorthTiles && w.quads) {
    return multiply_tiles(rows, a, w, c, add, order, upcoming.take(upcoming.size()));
  }
#endif
  constexpr unsigned kPerStrip = kLine / kLanes;
  const Panels panels(w.strips * kPerStrip, widest(std::min(rows, kTallest)));
  const int lines = upcoming.share(panels.count * ceil_div(rows, kTallest));
  for (unsigned p = 0; p < panels.count; ++p) {
    const auto [first, width] = panels.at(p, order);
    Panel panel;
    panel.quads = w.quads;
    panel.add = add;
    for (unsigned v = first; v < first + width; ++v) {
      panel.w[v - first] = w.data + v / kPerStrip * w.stride + v % kPerStrip * sizeof(Vec);
    }
    for (int r = 0; r < rows; r += kTallest) {
      for (auto ahead = upcoming.take(lines); ahead.next != ahead.end;) prefetch(*ahead.next++);
      kMultiply[w.form != Int8Form::kPairs][std::min(rows - r, kTallest) - 1][width - 1](
          panel, a.data + r * a.stride, a.stride, c.data + r * c.stride + first * kLanes, c.stride);
    }
  }
}

}  // namespace iq::IQ_ISA
