// The real tokens of a batch, numbered without gaps. CPU kernels work on these alone.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "errors.h"
#include "matrix.h"

namespace iq::IQ_ISA {

class Tokens {
  const IqLayout& layout_;
  std::vector<int64_t> first_, rows_;

  // A mask is nearly always ones and then zeros, which these find without a branch for each token.
  static int64_t count_real(const Sequence& s) {
    if (!s.mask) return s.length;
    if (is_adjacent(s)) {
      return s.length - std::count(s.mask + s.first, s.mask + s.first + s.length, 0);
    }
    int64_t count = 0;
    for (int64_t t = 0; t < s.length; ++t) count += s.is_real(t);
    return count;
  }

  void list_real(const Sequence s, int64_t b) {
    int64_t* const rows = rows_.data() + first_[b];
    const int64_t count = length(b);
    if (is_adjacent(s) && !(s.mask && std::memchr(s.mask + s.first, 0, count))) {
      return std::iota(rows, rows + count, s.first);
    }
    for (int64_t t = 0, n = 0; n < count && t < s.length; ++t) {
      rows[n] = s.row(t);
      n += s.is_real(t);
    }
  }

  static bool is_adjacent(const Sequence& s) { return s.step_stride == 1 && !s.step_offsets; }

 public:
  // Throws unless every row that the layout names is among a matrix's `rows`.
  Tokens(const IqLayout& layout, int64_t rows) : layout_(layout), first_(layout.batch + 1) {
    const int64_t* lengths = row_of<const int64_t>(layout.lengths, 0);
    const auto check = [](bool fits) {
      if (!fits) throw BadLengths{"the sequences do not fit the rows of their matrix"};
    };
    const int64_t* starts = row_of<const int64_t>(layout.starts, 0);
    for (int64_t b = 0; starts && b <= layout.batch; ++b) {
      check(starts[b] >= (b ? starts[b - 1] : 0) && starts[b] <= rows);
    }
    for (int64_t b = 0; b < layout.batch; ++b) {
      const Sequence sequence(layout, b);
      if (lengths && lengths[b] != sequence.length) {
        throw BadLengths{"a length is negative or greater than the padded length"};
      }
      const auto fits = [&](int64_t t) { return sequence.row(t) >= 0 && sequence.row(t) < rows; };
      if (sequence.length) check(fits(0) && fits(sequence.length - 1));
      for (int64_t t = 0; sequence.step_offsets && t < sequence.length; ++t) check(fits(t));
      first_[b + 1] = first_[b] + count_real(sequence);
      check(first_[b + 1] <= rows);
    }
    rows_.resize(first_.back());
    for (int64_t b = 0; b < layout.batch; ++b) list_real(Sequence(layout, b), b);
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

  // Sequence b's padding as a first row and a count, if it is one run of memory after the tokens.
  std::optional<std::pair<int64_t, int64_t>> trailing_padding(const IqTensor& tensor,
                                                              int64_t b) const {
    if (!tensor.data || tensor.stride != tensor.cols) return {};
    const Sequence s(layout_, b);
    const int64_t real = length(b);
    if (!is_adjacent(s) || (real && rows(b)[real - 1] != s.row(real - 1))) return {};
    return std::pair(s.row(real), s.extent - real);
  }

  // Zeroes the padding rows that sequence b owns in a tensor, or all its rows.
  void zero_padding(const IqTensor& tensor, int64_t b, bool everything = false) const {
    if (!tensor.data) return;
    const Sequence s(layout_, b);
    if (const auto run = trailing_padding(tensor, b)) {
      const auto [first, count] = everything ? std::pair(s.first, s.extent) : *run;
      std::fill_n(row_of(tensor, first), count * tensor.cols, 0.0f);
      return;
    }
    for (int64_t t = everything || s.mask ? 0 : s.length; t < s.extent; ++t) {
      if (everything || !s.is_real(t)) std::fill_n(row_of(tensor, s.row(t)), tensor.cols, 0.0f);
    }
  }
};

}  // namespace iq::IQ_ISA
