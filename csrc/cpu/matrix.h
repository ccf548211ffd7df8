// Rows of floats, scratch matrices, and the one matrix product that every CPU kernel is built on.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.h"

namespace iq::IQ_ISA {

// Evenly spaced rows, or those among them that an index picks. Without data, all rows are null.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
  const int64_t* index = nullptr;

  Rows() = default;
  Rows(float* data, int64_t stride, const int64_t* index = nullptr)
      : data(data), stride(stride), index(index) {}
  Rows(const IqTensor& tensor, const int64_t* index = nullptr)
      : Rows(static_cast<float*>(tensor.data), tensor.stride, index) {}

  explicit operator bool() const { return data; }
  float* operator[](int64_t r) const {
    return data ? data + (index ? index[r] : r) * stride : nullptr;
  }
  Rows from_row(int64_t r) const {
    return index ? Rows(data, stride, index + r) : Rows((*this)[r], stride);
  }
  Rows from_column(int64_t c) const { return {data ? data + c : nullptr, stride, index}; }
  Rows picked(const int64_t* rows) const { return {data, stride, rows}; }
};

// Uninitialised scratch. Rows lie an odd number of cache lines apart, so that a column of them
// spreads over all cache sets, and whole vectors can be read past `cols`.
class Matrix : public Rows {
  struct Free {
    void operator()(float* p) const { std::free(p); }
  };
  std::unique_ptr<float, Free> owner_;

 public:
  Matrix(int64_t rows, int64_t cols) : Rows(nullptr, (ceil_div(cols, 16) | 1) * 16) {
    data = static_cast<float*>(std::aligned_alloc(64, 4 * stride * rows + 64));
    if (!data) throw std::bad_alloc();
    owner_.reset(data);
  }
};

// The left operand of a product: element (r, k) is rows[r][k * step].
struct Left {
  Rows rows;
  int64_t step = 1;

  Left(const Rows& rows, int64_t step = 1) : rows(rows), step(step) {}
};

inline Left transposed(const Rows& evenly_spaced) {
  return {Rows(evenly_spaced.data, 1), evenly_spaced.stride};
}

// The rows that gemm holds in registers at once, and a block of them that shares a pass over b.
constexpr int kTileRows = 6;
constexpr int kBlockRows = 8 * kTileRows;

// Rows that will be needed soon. A product too thin to hide their cache misses can have an
// earlier one ask for them, a few after each of its tiles.
struct Upcoming {
  Rows rows;
  int64_t count = 0, cols = 0;
};

// c = a b + addend, for a [rows, depth] and b [depth, cols]. The addend may be c, or absent.
// b is evenly spaced, and is read in whole vectors. Each element is summed in order of depth, so
// its bits do not depend on the rows beside it.
void gemm(int64_t rows, int64_t cols, int64_t depth, const Left& a, const Rows& b, const Rows& c,
          const Rows& addend = {}, const Upcoming& upcoming = {});

// to = from [rows, cols], with zeros to the end of each row's last vector.
void pack(const Rows& to, const Rows& from, int64_t rows, int64_t cols);

// to [cols, rows] = the transpose of from [rows, cols], with zeros likewise.
void pack_transposed(const Rows& to, const Rows& from, int64_t rows, int64_t cols);

}  // namespace iq::IQ_ISA
