// Copies matrices into the form in which a product takes its right operand.

#include "matrix.h"

namespace iq::IQ_ISA {
namespace {

// Strip by strip: calling `column` for each vector costs attention 1% of its time.
template <class Load>
IQ_INLINE void pack_row(float* target, int64_t strip, int64_t cols, Load load_at) {
  int64_t first = 0;
  const auto copy_line = [&](int64_t size) __attribute__((always_inline)) {
    for_vectors(size, IQ_VECTOR_BODY(j, n) { store(target + j, load_at(first + j, n)); });
  };
  for (; first + kLine <= cols; first += kLine, target += strip) copy_line(kLine);
  copy_line(cols - first);
}

// `load_at(row, j, n)` gives a row's n lanes from lane j on, of `cols` in all.
template <class Load>
IQ_INLINE void transpose_squares(const Right& to, const Rows& from, int64_t rows, int64_t cols,
                                 Load load_at) {
  const int64_t stride = to.stride;
  const auto band = [&](int64_t first, int height) __attribute__((always_inline)) {
    const float* sources[kLanes] = {};
    for (int r = 0; r < height; ++r) sources[r] = from[first + r];
    float* target = to.column(first);
    for_vectors(
        cols, IQ_VECTOR_BODY(j, n) {
          Vec square[kLanes];
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r)
            square[r] = r < height ? load_at(sources[r], j, n) : Vec{};
          transpose(square);
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r, target += stride) {
            if (r < n) store(target, square[r]);
          }
        });
  };
  int64_t first = 0;
  for (; first + kLanes <= rows; first += kLanes) band(first, kLanes);
  if (first < rows) band(first, rows - first);
}

template <class Form>
void transpose_pairs(const Right& to, const Rows& from, int64_t rows, int64_t cols) {
  transpose_squares(to, from, rows, ceil_div(cols, 2), [cols](const float* row, int64_t j, int) {
    return load_pairs<Form>(row + 2 * j, cols - 2 * j);
  });
}

}  // namespace

void pack(const Right& to, const Rows& from, int64_t rows, int64_t cols) {
  for (int64_t r = 0; r < rows; r += to.rows_per_line()) {
    const float* row = from[r];
    float* target = to.from_row(r).data;
    if (to.precision == Precision::kFloat32) {
      pack_row(target, to.strip, cols, IQ_VECTOR_BODY(j, n) { return load(row + j, n); });
      continue;
    }
    const float* next = r + 1 < rows ? from[r + 1] : nullptr;
    pack_row(
        target, to.strip, cols, IQ_VECTOR_BODY(j, n) {
          return PortableBfloat16::pair_lanes(load(row + j, n), next ? load(next + j, n) : Vec{});
        });
  }
}

void pack_transposed(const Right& to, const Rows& from, int64_t rows, int64_t cols) {
  switch (to.precision) {
    case Precision::kPortableBfloat16:
      return transpose_pairs<PortableBfloat16>(to, from, rows, cols);
    case Precision::kNativeBfloat16:
    case Precision::kAmxBfloat16:
      return transpose_pairs<NativeBfloat16>(to, from, rows, cols);
    case Precision::kFloat32:
      transpose_squares(to, from, rows, cols,
                        [](const float* row, int64_t j, int n) { return load(row + j, n); });
  }
}

}  // namespace iq::IQ_ISA
