// The matrix product: a tile of accumulators stays in registers over the whole depth, each step
// taking a few vectors of b and one broadcast element from each row of a.
//
// Neither a nor c is packed, so a product can gather real tokens from padded rows and scatter its
// results without a copy.

#include "matrix.h"

#include <algorithm>
#include <array>

namespace iq::IQ_ISA {
namespace {

// How many vectors wide a tile may be. Few rows take more, to keep eight sums in flight.
constexpr int widest(int rows) {
  const int fitting = (kRegisters - 2) / (rows + 1);
  return std::min(rows <= 2 ? 8 : 4, rows == 1 ? 8 : fitting);
}

struct Tile {
  const float* a[kTileRows];
  const float* addend[kTileRows];
  float* c[kTileRows];
  int64_t depth, a_step, b_stride;
};

// The tile's columns from `column` on. Its last vector has `tail` lanes.
template <int Height, int Width>
void multiply(const Tile& tile, const float* b, int64_t column, int tail) {
  const int64_t a_step = tile.a_step, b_stride = tile.b_stride;
  Vec sums[Height][Width] = {};
  b += column;
  for (int64_t k = 0, end = tile.depth * a_step; k != end; k += a_step, b += b_stride) {
    Vec right[Width];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      const Vec left = splat(tile.a[r][k]);
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) sums[r][v] += left * right[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Height; ++r) {
    const float* addend = tile.addend[r];
    float* c = tile.c[r];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) {
      const int64_t j = column + v * kLanes;
      const int lanes = v + 1 < Width ? kLanes : tail;
      store(c + j, addend ? sums[r][v] + load(addend + j, lanes) : sums[r][v], lanes);
    }
  }
}

using Multiply = void (*)(const Tile&, const float*, int64_t, int);

template <int Height, int... Width>
constexpr std::array<Multiply, 8> of_height(std::integer_sequence<int, Width...>) {
  return {multiply<Height, Width + 1>...};
}

template <int... Height>
constexpr std::array<std::array<Multiply, 8>, kTileRows> all(
    std::integer_sequence<int, Height...>) {
  return {of_height<Height + 1>(std::make_integer_sequence<int, widest(Height + 1)>{})...};
}

constexpr auto kMultiply = all(std::make_integer_sequence<int, kTileRows>{});

// At most kBlockRows rows: each panel of b meets all of them while it is in the cache.
void multiply_block(int rows, int64_t cols, int64_t depth, const Left& a, const Rows& b,
                    const Rows& c, const Rows& addend, const Upcoming& upcoming) {
  Tile tiles[kBlockRows / kTileRows];
  const int count = ceil_div(rows, kTileRows);
  for (int t = 0, r = 0; t < count; ++t) {
    Tile& tile = tiles[t];
    tile.depth = depth;
    tile.a_step = a.step;
    tile.b_stride = b.stride;
    for (int i = 0; i < kTileRows && r < rows; ++i, ++r) {
      tile.a[i] = a.rows[r];
      tile.addend[i] = addend[r];
      tile.c[i] = c[r];
    }
  }
  // Panels of nearly equal width: 13 vectors go as 4, 3, 3, 3, since a tile 1 wide is slow.
  int vectors = ceil_div(cols, kLanes);
  int panels = ceil_div(vectors, widest(std::min(rows, kTileRows)));
  const int64_t fetches = upcoming.count && panels ? ceil_div(upcoming.count, panels * count) : 0;
  for (int64_t column = 0, fetched = 0; panels > 0; --panels) {
    const int width = (vectors + panels - 1) / panels;
    const int tail = panels > 1 ? kLanes : cols - column - (width - 1) * kLanes;
    for (int t = 0; t < count; ++t) {
      const int height = std::min(rows - t * kTileRows, kTileRows);
      kMultiply[height - 1][width - 1](tiles[t], b.data, column, tail);
      for (int64_t k = 0; k < fetches && fetched < upcoming.count; ++k) {
        prefetch(upcoming.rows[fetched++], upcoming.cols);
      }
    }
    vectors -= width;
    column += width * kLanes;
  }
}

}  // namespace

void gemm(int64_t rows, int64_t cols, int64_t depth, const Left& a, const Rows& b, const Rows& c,
          const Rows& addend, const Upcoming& upcoming) {
  for (int64_t r = 0; r < rows; r += kBlockRows) {
    const Left block(a.rows.from_row(r), a.step);
    const int height = std::min<int64_t>(rows - r, kBlockRows);
    multiply_block(height, cols, depth, block, b, c.from_row(r), addend.from_row(r),
                   r ? Upcoming() : upcoming);
  }
}

void pack(const Rows& to, const Rows& from, int64_t rows, int64_t cols) {
  for (int64_t r = 0; r < rows; ++r) {
    const float* source = from[r];
    float* target = to[r];
    for_vectors(cols, IQ_VECTOR_BODY(j, n) { store(target + j, load(source + j, n)); });
  }
}

void pack_transposed(const Rows& to, const Rows& from, int64_t rows, int64_t cols) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    const float* sources[kLanes];
    for (int r = 0; r < kLanes; ++r) sources[r] = first + r < rows ? from[first + r] : nullptr;
    float* const target = to.data + first;
    const int64_t stride = to.stride;
    for_vectors(
        cols, IQ_VECTOR_BODY(j, n) {
          Vec square[kLanes];
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r) square[r] = sources[r] ? load(sources[r] + j, n) : Vec{};
          transpose(square);
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r) {
            if (r < n) store(target + (j + r) * stride, square[r]);
          }
        });
  }
}

}  // namespace iq::IQ_ISA
