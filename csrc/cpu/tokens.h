// The real tokens of a batch, numbered without gaps. CPU kernels work on these alone.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "matrix.h"

namespace iq::IQ_ISA {

class Tokens {
  const IqLayout& layout_;
  std::vector<int64_t> first_, rows_;

 public:
  explicit Tokens(const IqLayout& layout) : layout_(layout), first_(layout.batch + 1) {
    const int64_t* lengths = row_of<const int64_t>(layout.lengths, 0);
    for (int64_t b = 0; b < layout.batch; ++b) {
      const Sequence sequence(layout, b);
      if (lengths && lengths[b] != sequence.length) {
        throw std::invalid_argument("length");
      }
      for (int64_t t = 0; t < sequence.length; ++t) {
        if (sequence.is_real(t)) rows_.push_back(sequence.row(t));
      }
      first_[b + 1] = rows_.size();
    }
  }

  int64_t batch() const { return layout_.batch; }
  int64_t count() const { return rows_.size(); }
  int64_t first(int64_t b) const { return first_[b]; }
  int64_t length(int64_t b) const { return first_[b + 1] - first_[b]; }

  // The rows of sequence b's tokens, followed by those of the later sequences.
  const int64_t* rows(int64_t b = 0) const { return rows_.data() + first_[b]; }

  int64_t longest() const {
    int64_t most = 0;
    for (int64_t b = 0; b < batch(); ++b) most = std::max(most, length(b));
    return most;
  }

  std::vector<int64_t> longest_first() const {
    std::vector<int64_t> order(batch());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](int64_t a, int64_t b) { return length(a) > length(b); });
    return order;
  }

  // Zeroes the padding rows that sequence b owns in a tensor, or all its rows.
  void zero_padding(const IqTensor& tensor, int64_t b, bool everything = false) const {
    if (!tensor.data) return;
    const Sequence sequence(layout_, b);
    for (int64_t t = everything || sequence.mask ? 0 : sequence.length; t < sequence.extent; ++t) {
      if (everything || !sequence.is_real(t)) {
        copy(row_of(tensor, sequence.row(t)), nullptr, tensor.cols);
      }
    }
  }
};

}  // namespace iq::IQ_ISA
