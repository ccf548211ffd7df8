// The matrix product: a tile of accumulators stays in registers over the whole depth, each step
// taking a few vectors of b and one broadcast element from each row of a.
//
// Neither a nor c is packed, so a product can gather real tokens from padded rows and scatter its
// results without a copy.
//
// Two threads of a core share its instruction slots, and then those limit a product before its
// multiply-adds do. So the loop over the depth spends three instructions on four steps.

#include "matrix.h"

#include <algorithm>
#include <array>

#include "amx.h"

namespace iq::IQ_ISA {
namespace {

constexpr int kWidest = 8;
constexpr int kTurn = 4;  // steps in a turn of the loop

struct Float32 {
  static IQ_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return IQ_ISA::multiply_add(a, b, sum);
  }
};

// How many vectors wide a tile may be. Few rows take more, to keep eight sums in flight.
constexpr int widest(int rows) {
  const int spare = kLanes > 4 ? 1 : 2;  // for an element of a, and for an unfused product
  const int fitting = (kRegisters - spare) / (rows + 1);
  return std::min(rows <= 2 ? kWidest : 4, rows == 1 ? kWidest : fitting);
}

struct Tile {
  const float* a[kTileRows];
  const float* addend[kTileRows];
  float* c[kTileRows];
};

// What all the tiles of a block share.
struct Product {
  int64_t cols, depth, a_step;
  Right b;
  Order order;
  Upcoming::Lines lines;  // those that are left
  int64_t burst;          // how many a tile fetches at once, if there are too many to pace
};

// Some tiles of one height, and a run of panels of one width, from the given vector on.
struct Sweep {
  const Tile *first, *last;
  unsigned vector, panels;
};

IQ_INLINE const float* past(const float* p, int64_t bytes) {
  return reinterpret_cast<const float*>(reinterpret_cast<const char*>(p) + bytes);
}

// Hides a counter from the compiler, which would keep a running pointer for each row in its place.
IQ_INLINE void keep_as_index(int64_t& counter) { asm("" : "+r"(counter)); }

// A `Dense` product has a's step of 1 and b's contiguous strips as constants.
template <class Form, bool Dense, int Height, int Width>
IQ_INLINE void accumulate(Vec (&sums)[Height][Width], const Tile& tile,
                          const float* const (&b)[Width], Product& product) {
  const int64_t a_step = 4 * (Dense ? 1 : product.a_step);
  const int64_t b_stride = 4 * (Dense ? kLine : product.b.stride);
  int64_t in_a = 0, in_b = 0;  // in bytes
  const auto advance = [&](int steps) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int k = 0; k < steps; ++k) {
      Vec right[Width];
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) right[v] = load(past(b[v], in_b));
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const Vec left = splat(*past(tile.a[r], in_a));
#pragma GCC unroll 8
        for (int v = 0; v < Width; ++v) sums[r][v] = Form::multiply_add(left, right[v], sums[r][v]);
      }
      in_a += a_step;
      in_b += b_stride;
      if (!Dense || k + 1 == steps) keep_as_index(in_a), keep_as_index(in_b);
    }
  };

  // A line every two dozen cycles is a pace that memory can keep.
  constexpr int kLinesPerTurn = std::clamp(Width * kLanes / kLine, 1, kTurn);
  const int64_t turns = uint64_t(product.depth) / kTurn;
  if (auto [line, end] = product.lines; line != end) {
    const int64_t paced = std::min<int64_t>(uint64_t(end - line) / kLinesPerTurn, turns);
    for (const auto last = line + paced * kLinesPerTurn; line != last;) {
      for (int k = 0; k < kLinesPerTurn; ++k) prefetch(*line++);
      advance(kTurn);
    }
    for (int64_t k = std::min(product.burst, end - line); k; --k) prefetch(*line++);
    product.lines.next = line;
  }
  while (in_a != turns * kTurn * a_step) advance(kTurn);
  while (in_a != product.depth * a_step) advance(1);
}

// The last vector has `tail` lanes.
template <int Height, int Width>
IQ_INLINE void finish(const Vec (&sums)[Height][Width], const Tile& tile, int64_t column, int tail,
                      bool adds) {
#pragma GCC unroll 8
  for (int r = 0; r < Height; ++r) {
    const float* addend = tile.addend[r];
    float* c = tile.c[r];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) {
      const int64_t j = column + v * kLanes;
      const int lanes = v + 1 < Width ? kLanes : tail;
      store(c + j, adds ? sums[r][v] + load(addend + j, lanes) : sums[r][v], lanes);
    }
  }
}

// Each panel of b meets all the tiles while it is in the cache.
template <class Form, bool Dense, int Height, int Width>
void multiply(Product& product, const Sweep& sweep) {
  const bool adds = sweep.first->addend[0];
  for (unsigned p = 0; p < sweep.panels; ++p) {
    const unsigned panel = product.order == Order::kForwards ? p : sweep.panels - 1 - p;
    const int64_t column = int64_t{sweep.vector + panel * Width} * kLanes;
    const int64_t tail = product.cols - column - (Width - 1) * kLanes;
    const float* b[Width];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) b[v] = product.b.column(column + v * kLanes);
    for (const Tile* tile = sweep.first; tile != sweep.last; ++tile) {
      Vec sums[Height][Width] = {};
      accumulate<Form, Dense>(sums, *tile, b, product);
      if (tail < kLanes) {
        finish(sums, *tile, column, tail, adds);
      } else {
        adds ? finish(sums, *tile, column, kLanes, true)
             : finish(sums, *tile, column, kLanes, false);
      }
    }
  }
}

using Multiply = void (*)(Product&, const Sweep&);
using Table = std::array<std::array<Multiply, kWidest>, kTileRows>;  // by height and width

template <class Form, bool Dense, int Height, int... Width>
constexpr std::array<Multiply, kWidest> of_height(std::integer_sequence<int, Width...>) {
  return {multiply<Form, Dense, Height, Width + 1>...};
}

template <class Form, bool Dense, int... Height>
constexpr Table all(std::integer_sequence<int, Height...>) {
  return {
      of_height<Form, Dense, Height + 1>(std::make_integer_sequence<int, widest(Height + 1)>{})...};
}

template <class Form, bool Dense>
constexpr Table kTable = all<Form, Dense>(std::make_integer_sequence<int, kTileRows>{});

// At most kBlockRows rows: first the whole tiles, and then a short one with panels to suit it.
void multiply_block(const Table& table, Product& product, int rows, const Rows& a, const Rows& c,
                    const Rows& addend) {
  Tile tiles[kBlockRows / kTileRows];
  for (int t = 0, r = 0; r < rows; ++t) {
    for (int i = 0; i < kTileRows && r < rows; ++i, ++r) {
      tiles[t].a[i] = a[r];
      tiles[t].addend[i] = addend[r];
      tiles[t].c[i] = c[r];
    }
  }
  const auto sweep = [&](const Tile* first, int count, int height) {
    const Panels panels(ceil_div(product.cols, kLanes), widest(height));
    if (const unsigned lines = product.lines.end - product.lines.next; lines && panels.count) {
      const int64_t paced = product.depth / kTurn * std::max(panels.narrow * kLanes / kLine, 1u);
      product.burst = std::max<int64_t>(lines / (panels.count * count) + 1 - paced, 0);
    }
    for (const bool is_first : {true, false}) {
      const bool wide = is_first == (product.order == Order::kForwards);
      const Sweep run{first, first + count, wide ? 0 : panels.wider * (panels.narrow + 1),
                      wide ? panels.wider : panels.count - panels.wider};
      if (run.panels) table[height - 1][panels.narrow + wide - 1](product, run);
    }
  };
  const int whole = rows / kTileRows, rest = rows % kTileRows;
  if (whole) sweep(tiles, whole, kTileRows);
  if (rest) sweep(tiles + whole, 1, rest);
}

// The same for rows of pairs, on AMX.
void multiply_tiles(Product& product, int rows, const Rows& a, const Rows& c, const Rows& addend) {
#ifdef IQ_AMX
  float* to[kBlockRows];
  const float* added[kBlockRows];
  for (int r = 0; r < rows; ++r) to[r] = c[r], added[r] = addend[r];
  const amx::Operands operands{rows,
                               product.depth,
                               ceil_div(product.cols, kLine),
                               a,
                               product.b.data,
                               product.b.strip,
                               product.order,
                               std::exchange(product.lines, {})};
  amx::multiply<amx::Bfloat16>(operands, [&, rows](int64_t strip, const Vec* sums) {
    const int64_t j = strip * kLine;
    const int n = std::min<int64_t>(kLine, product.cols - j);
    if (addend) {
      for (int r = 0; r < rows; ++r) store_some(to[r] + j, sums[r] + load_some(added[r] + j, n), n);
    } else {
      for (int r = 0; r < rows; ++r) store_some(to[r] + j, sums[r], n);
    }
  });
#endif
}

// Rounds the block's rows, a stretch of the depth at a time.
template <class Form>
void multiply_pairs(Product& product, int rows, const Rows& a, const Rows& c, Rows addend) {
  constexpr int64_t kStretch = 512, kStride = kStretch / 2 + kLine;
  alignas(64) float buffer[kBlockRows * kStride];
  const Rows pairs(buffer, kStride);
  const int64_t depth = product.depth;
  int64_t first = 0;
  do {
    const int64_t size = std::min(kStretch, depth - first);
    for (int r = 0; r < rows; ++r) {
      const float* row = a[r] + first;
      for (int64_t k = 0; k < size; k += 2 * kLanes) {
        store(buffer + r * kStride + k / 2, load_pairs<Form>(row + k, size - k));
      }
    }
    product.depth = ceil_div(size, 2);
    if (product.b.precision == Precision::kAmxBfloat16 && size && product.cols) {
      multiply_tiles(product, rows, pairs, c, addend);
    } else {
      multiply_block(kTable<Form, true>, product, rows, pairs, c, addend);
    }
    addend = c;
    product.b = product.b.from_row(size);
    first += size;
  } while (first < depth);
}

}  // namespace

void gemm(int64_t rows, int64_t cols, int64_t depth, const Left& a, const Right& b, const Rows& c,
          const Rows& addend, Upcoming* upcoming, Order order) {
  if (upcoming && !rows) upcoming->take(upcoming->size());  // they would only go stale
  const bool dense = a.step == 1 && b.stride == kLine;
  for (int64_t r = 0; r < rows; r += kBlockRows) {
    const int height = std::min<int64_t>(rows - r, kBlockRows);
    Product product{cols, depth, a.step, b, order};
    if (upcoming) product.lines = upcoming->take(upcoming->share(ceil_div(rows - r, kBlockRows)));
    const Rows left = a.rows.from_row(r), out = c.from_row(r), added = addend.from_row(r);
    switch (b.precision) {
      case Precision::kFloat32:
        multiply_block(dense ? kTable<Float32, true> : kTable<Float32, false>, product, height,
                       left, out, added);
        break;
      case Precision::kPortableBfloat16:
        multiply_pairs<PortableBfloat16>(product, height, left, out, added);
        break;
      case Precision::kNativeBfloat16:
      case Precision::kAmxBfloat16:
        multiply_pairs<NativeBfloat16>(product, height, left, out, added);
    }
  }
}

void dot_products(int64_t rows, int64_t cols, int64_t depth, const Rows& a, const Rows& b,
                  const Rows& c, const Rows& addend) {
  for_vectors(
      cols, IQ_VECTOR_BODY(j, n) {
        const float* right[kLanes];
        for (int v = 0; v < kLanes; ++v) right[v] = b[j + std::min(v, n - 1)];
        for (int64_t r = 0; r < rows; ++r) {
          const float* left = a[r];
          Vec sums[kLanes] = {};
          for_vectors(
              depth, IQ_VECTOR_BODY(k, lanes) {
                const Vec some = load(left + k, lanes);

#pragma GCC unroll 16
                for (int v = 0; v < kLanes; ++v) sums[v] += some * load(right[v] + k, lanes);
              });
          const Vec totals = sum_each(sums);
          store(c[r] + j, addend ? totals + load(addend[r] + j, n) : totals, n);
        }
      });
}

}  // namespace iq::IQ_ISA
