// Zeroes a sequence's padding in pieces, each prefetched during a product. Zeroed all at once, it
// would wait for memory at every line.
#pragma once

#include <algorithm>

#include "prefetch.h"
#include "tokens.h"

namespace iq::IQ_ISA {

class Padding {
  static constexpr int64_t kLargestPiece = 16384;  // floats; more would evict the product's own
  float *next_ = nullptr, *end_ = nullptr;
  int64_t piece_ = 0;

 public:
  // Padding that is not one run of memory is zeroed here and now.
  void open(const Tokens& tokens, const IqTensor& tensor, int64_t b, int64_t pieces) {
    const auto run = tokens.trailing_padding(tensor, b);
    next_ = end_ = nullptr;
    if (!run) return tokens.zero_padding(tensor, b);
    next_ = row_of(tensor, run->first);
    end_ = next_ + run->second * tensor.cols;
    piece_ = std::min<int64_t>(ceil_div(end_ - next_, pieces), kLargestPiece);
  }

  // Queues the next piece, and returns the queue.
  Upcoming* fetch(Upcoming& upcoming) const {
    upcoming.add(next_, std::min(piece_, end_ - next_));
    return &upcoming;
  }

  void zero_fetched() {
    volatile float opaque = 0;  // keeps the loop from becoming a memset, which is slower in cache
    const Vec zero = splat(opaque);
    const int64_t size = std::min(piece_, end_ - next_);
    float* const piece = next_;
    for_vectors(size, IQ_VECTOR_BODY(j, n) { store(piece + j, zero, n); });
    next_ += size;
  }

  void zero_the_rest() const { std::fill(next_, end_, 0.0f); }
};

}  // namespace iq::IQ_ISA
