// The product of a few rows with many, each of which is read where it lies:  c = few manyᵀ.
//
// gemm would need the many transposed first, which costs half as much as a product with a dozen
// rows. Here a vector holds a quad, four neighbouring columns, from each of several of the few.
// One quad of the many is repeated across it, and each quad's four sums are added at the end.
#pragma once

#include "matrix.h"

namespace iq::IQ_ISA {

constexpr int kQuad = 4, kQuadsPerVector = kLanes / kQuad;

// Scratch for the few rows. A row of it is a band of kQuadsPerVector of them, quad by quad.
class Quads {
  const Matrix bands_;

 public:
  const int64_t depth;

  Quads(int64_t rows, int64_t depth)
      : bands_(ceil_div(rows, kQuadsPerVector), ceil_div(depth, kLanes) * kLanes * kQuadsPerVector),
        depth(depth) {}

  // Takes the rows [count, depth], with zeros to the end of the last band.
  void pack(const Rows& from, int64_t count) const;

  // c [count, cols] = the first `count` rows times the transpose of many [cols, depth]. c needs
  // room for whole bands, and gets zeros to the end of each row's last vector. An element's bits
  // depend on its two rows alone. Everything in `upcoming` is fetched along the way.
  void multiply(int64_t count, int64_t cols, const Rows& many, const Rows& c,
                Upcoming* upcoming = nullptr) const;
};

}  // namespace iq::IQ_ISA
